"""Running ops on a GPU. Importing this loads nothing of CuPy."""

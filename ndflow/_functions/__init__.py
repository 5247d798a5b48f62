"""The NumPy-style functions: their signatures, and the checks of their arguments."""

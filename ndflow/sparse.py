"""Arrays with the storage types "csr" and "row_sparse"."""

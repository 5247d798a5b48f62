"""Sparse storage: which kernel serves a call, and the dense fallback."""

"""Devices, memory pools and lazy chunks. Knows nothing of scheduling.

This package is private: its public names are exported by `ndflow`.
"""

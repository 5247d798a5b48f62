"""What operations mean and how they run: the registry, graphs, fusion and control flow.

This package is private: its public names are exported by `ndflow`.
"""

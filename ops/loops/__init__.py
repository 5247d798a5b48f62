"""Loops of small ops as native code, on any device: a graph becomes statements, then a kernel."""

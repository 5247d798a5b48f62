"""Graphs as users hold them: inference, text and files."""

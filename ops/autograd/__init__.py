"""Reverse-mode differentiation: the tape, and the pass back over it."""

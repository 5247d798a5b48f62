"""Diagonals and triangles."""

from __future__ import annotations

from ndflow._convert import ArrayLike, DTypeLike
from ndflow._functions.creation import arange, eye, zeros
from ndflow._functions.elementwise import where
from ndflow._functions.extents import larger, length, positions, smaller
from ndflow._functions.shaping import moveaxis
from ndflow._ndarray import NDArray, known_dtype, read_only, to_array
from ndflow.storage.device import Device

__all__ = ["diag", "diagonal", "identity", "matrix_transpose", "trace", "tril", "triu"]


def identity(n: int, dtype: DTypeLike = None, *, device: Device | None = None) -> NDArray:
    """Return the identity matrix of size `n`."""
    return eye(n, dtype=dtype, device=device)


def matrix_transpose(x: ArrayLike, /) -> NDArray:
    """Exchange the last two axes."""
    return to_array(x).mT


def _triangle(m: ArrayLike, k: int, *, lower: bool) -> NDArray:
    array = to_array(m)
    columns = positions(array, -1)
    rows = positions(array, -2) if array.ndim > 1 else columns[:, None]
    kept = columns - rows <= k if lower else columns - rows >= k
    return where(kept, array, False)


def tril(m: ArrayLike, k: int = 0) -> NDArray:
    """Return a copy with zeros above diagonal `k` of the last two axes."""
    return _triangle(m, k, lower=True)


def triu(m: ArrayLike, k: int = 0) -> NDArray:
    """Return a copy with zeros below diagonal `k` of the last two axes."""
    return _triangle(m, k, lower=False)


def diagonal(a: ArrayLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> NDArray:
    """Return a diagonal of two axes as the last axis, in a read-only copy."""
    array = moveaxis(a, (axis1, axis2), (-2, -1))
    row, column = max(-offset, 0), max(offset, 0)
    count = larger(smaller(length(array, -2) - row, length(array, -1) - column), 0)
    steps = arange(count, device=array.device)
    return read_only(array[..., row:, column:][..., steps, steps])


def trace(
    a: ArrayLike, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: DTypeLike = None
) -> NDArray:
    """Return the sum along a diagonal."""
    return diagonal(a, offset, axis1, axis2).sum(-1, dtype)


def diag(v: ArrayLike, k: int = 0) -> NDArray:
    """Return diagonal `k` of a matrix, or the matrix that has a vector as that diagonal."""
    array = to_array(v)
    if array.ndim == 2:
        return diagonal(array, k)
    if array.ndim != 1:
        raise ValueError(f"diag: the array must be 1-D or 2-D, got shape {array.known_shape}")
    size, steps = length(array, 0) + abs(k), positions(array, 0)
    result = zeros((size, size), known_dtype(array), device=array.device)
    result[steps + max(-k, 0), steps + max(k, 0)] = array
    return result

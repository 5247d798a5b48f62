"""From class numbers to arrays, and back."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ndflow._convert import ArrayLike, device_of
from ndflow._functions.creation import arange, asarray
from ndflow._functions.selection import sort
from ndflow._functions.shaping import concat, moveaxis
from ndflow._ndarray import NDArray
from ndflow.ops.families.like import extent_of
from ndflow.ops.shapes import as_integer

# A line this many times longer than `k` is not sorted whole.
_LONG = 256


def embedding(indices: ArrayLike, weight: ArrayLike) -> NDArray:
    """Return the rows of `weight` at `indices`. Its gradient can be `row_sparse`."""
    device = device_of([indices, weight])
    return asarray(asarray(weight, device=device)[integers("embedding", indices, device)])


def one_hot(indices: ArrayLike, depth: int, dtype: Any = np.float64) -> NDArray:
    """Add a last axis of `depth` elements, which are 1 at each index and else 0."""
    positions = integers("one_hot", indices, device_of([indices]))
    if as_integer(depth, "one_hot: depth") < 0:
        raise ValueError(f"one_hot: depth must be 0 or more, got {depth}")
    classes = arange(depth, device=positions.device)
    return (asarray(classes[positions])[..., None] == classes).astype(dtype)  # That checks them.


def top_k(x: ArrayLike, k: int, axis: int = -1) -> tuple[NDArray, NDArray]:
    """Return the `k` greatest elements along an axis, the greatest first, and their indices.

    NaN counts as the greatest, and of equal elements the earlier comes first.
    """
    lines, k = moveaxis(asarray(x), axis, -1), as_integer(k, "top_k: k")
    length = lines.known_shape and lines.known_shape[-1]
    if k < 0 or (isinstance(length, int) and k > length):
        raise ValueError(f"top_k: k must be from 0 to the axis's length, {length}, got {k}")
    keys = lines.detach()
    if k and isinstance(length, int) and length >= _LONG * k:
        candidates = _candidates(keys, k, length)
        indices = pick(candidates, _greatest(pick(keys, candidates), k))
    else:
        indices = _greatest(keys, k)
    return moveaxis(pick(lines, indices), -1, axis), moveaxis(indices, -1, axis)


def pick(lines: NDArray, indices: NDArray) -> NDArray:
    """Index the last axis of each line with that line's own indices."""
    others = range(lines.ndim - 1)
    ranges = [arange(extent_of(lines, axis), device=lines.device) for axis in others]
    grid = (ranges[axis][(..., *[None] * (len(others) - axis))] for axis in others)
    return lines[(*grid, indices)]


def integers(name: str, indices: ArrayLike, device: Any) -> NDArray:
    array = asarray(indices, device=device)
    if array.dtype is not None and array.dtype.kind not in "iu":
        raise TypeError(f"{name}: indices must be integers, got {array.dtype}")
    return array


def _greatest(lines: NDArray, k: int) -> NDArray:
    order = lines[..., ::-1].argsort(stable=True)  # So that the earlier of two ends up last.
    from_the_end = order[..., arange(-1, -1 - k, -1, device=lines.device)]
    return asarray(extent_of(lines, -1) - 1 - from_the_end)


def _candidates(lines: NDArray, k: int, length: int) -> NDArray:
    """Return the indices of the `k` blocks with the greatest maxima, and of what fills no block."""
    size, leading = math.isqrt(length // k), [extent_of(lines, i) for i in range(lines.ndim - 1)]
    blocks, device = length // size, lines.device
    maxima = lines[..., : blocks * size].reshape(*leading, blocks, size).max(-1)
    starts = sort(_greatest(maxima, k)) * size
    inside = (starts[..., None] + arange(size, device=device)).reshape(*leading, k * size)
    rest = arange(blocks * size, length, device=device) + 0 * starts[..., :1]
    return concat([inside, rest], -1)

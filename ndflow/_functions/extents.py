"""Arithmetic on extents that never waits. Each is an int or, while unknown, a 0-d array."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias, cast

from ndflow._functions.creation import arange
from ndflow._functions.elementwise import maximum, minimum
from ndflow._ndarray import NDArray
from ndflow.ops.families.like import extent_of
from ndflow.ops.shapes import check_axis

Extent: TypeAlias = Any


def has_axes(item: Any) -> bool:
    """Unlike `np.ndim`, this does not read the arrays in a list."""
    return isinstance(item, Sequence) or getattr(item, "ndim", 0) > 0


def length(array: NDArray, axis: int) -> Extent:
    return extent_of(array, check_axis(axis, array.ndim))


def extents(array: NDArray, axes: Iterable[int] | None = None) -> tuple[Extent, ...]:
    return tuple(length(array, axis) for axis in (range(array.ndim) if axes is None else axes))


def count(array: NDArray, axes: Iterable[int] | None = None) -> Extent:
    return math.prod(extents(array, axes))


def are_equal(first: Sequence[Extent], second: Sequence[Extent]) -> NDArray | bool:
    """Compare two shapes. The answer is a plain bool if the known extents settle it."""
    answer: Any = len(first) == len(second)
    for m, n in zip(first, second, strict=False):
        if answer is False or (is_equal := m == n) is False:
            return False
        answer = answer & is_equal
    return cast("NDArray | bool", answer)


def larger(a: Extent, b: Extent) -> Extent:
    return maximum(a, b) if isinstance(a, NDArray) or isinstance(b, NDArray) else max(a, b)


def smaller(a: Extent, b: Extent) -> Extent:
    return minimum(a, b) if isinstance(a, NDArray) or isinstance(b, NDArray) else min(a, b)


def positions(array: NDArray, axis: int) -> NDArray:
    """Count along an axis, in a shape that broadcasts against the array."""
    later = array.ndim - 1 - check_axis(axis, array.ndim)
    return arange(length(array, axis), device=array.device)[(..., *[None] * later)]


def sliced(array: NDArray, axis: int, start: Extent = None, stop: Extent = None) -> NDArray:
    return array[(*[slice(None)] * check_axis(axis, array.ndim), slice(start, stop))]

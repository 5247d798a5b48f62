"""Joining, splitting, repeating and padding."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ndflow._convert import ArrayLike, holds_array
from ndflow._functions.creation import arange, full, zeros_like
from ndflow._functions.elementwise import clip, minimum
from ndflow._functions.extents import Extent, extents, has_axes, larger, length, sliced
from ndflow._functions.selection import take
from ndflow._functions.shaping import broadcast_to, concat, expand_dims, moveaxis
from ndflow._ndarray import NDArray, compute, to_array, to_arrays
from ndflow.ops.families.counting import REPEATED_POSITIONS
from ndflow.ops.families.like import broadcast_like, reshape_like
from ndflow.ops.shapes import Axes, broadcast, check_axis, is_fixed, replace_axis

__all__ = [
    "append",
    "array_split",
    "atleast_1d",
    "atleast_2d",
    "broadcast_arrays",
    "column_stack",
    "hstack",
    "meshgrid",
    "pad",
    "repeat",
    "roll",
    "split",
    "tile",
    "unstack",
    "vstack",
]


def _with_rank(a: ArrayLike, rank: int) -> NDArray:
    array = to_array(a)
    return expand_dims(array, tuple(range(rank - array.ndim))) if array.ndim < rank else array


def atleast_1d(*arys: ArrayLike) -> Any:
    """Give each array at least one axis. Several come back as a tuple."""
    arrays = tuple(_with_rank(array, 1) for array in to_arrays(*arys))
    return arrays[0] if len(arrays) == 1 else arrays


def atleast_2d(*arys: ArrayLike) -> Any:
    """Give each array at least two axes. Several come back as a tuple."""
    arrays = tuple(_with_rank(array, 2) for array in to_arrays(*arys))
    return arrays[0] if len(arrays) == 1 else arrays


def vstack(tup: Sequence[ArrayLike]) -> NDArray:
    """Join along the first axis, with vectors as rows."""
    return concat([_with_rank(array, 2) for array in to_arrays(*tup)])


def hstack(tup: Sequence[ArrayLike]) -> NDArray:
    """Join along the second axis, or vectors end to end."""
    parts = [_with_rank(array, 1) for array in to_arrays(*tup)]
    return concat(parts, 1 if parts and parts[0].ndim > 1 else 0)


def column_stack(tup: Sequence[ArrayLike]) -> NDArray:
    """Join along the second axis, with vectors as columns."""
    return concat([x if x.ndim > 1 else x.reshape(-1, 1) for x in to_arrays(*tup)], 1)


def append(arr: ArrayLike, values: ArrayLike, axis: int | None = None) -> NDArray:
    """Return `arr` with `values` after it. Without an axis, both are flattened."""
    return concat([arr, values], axis)


def unstack(x: ArrayLike, /, *, axis: int = 0) -> tuple[NDArray, ...]:
    """Return the slices along an axis. Like `len`, it waits while their number is unknown."""
    return tuple(moveaxis(x, axis, 0))


def array_split(ary: ArrayLike, indices_or_sections: Any, axis: int = 0) -> list[NDArray]:
    """Cut into views: at the given positions, or into so many nearly equal parts."""
    array = to_array(ary)
    if has_axes(indices_or_sections):
        cuts = list(indices_or_sections)
    elif (sections := operator.index(indices_or_sections)) < 1:
        raise ValueError(f"split: the number of sections must be 1 or more, got {sections}")
    else:
        each, extras = divmod(length(array, axis), sections)
        cuts = [i * each + i - larger(i - extras, 0) for i in range(1, sections)]
    return [sliced(array, axis, *ends) for ends in itertools.pairwise([None, *cuts, None])]


def split(ary: ArrayLike, indices_or_sections: Any, axis: int = 0) -> list[NDArray]:
    """Like `array_split`, but a number of sections must divide the axis equally."""
    array = to_array(ary)
    parts = array_split(array, indices_or_sections, axis)
    if has_axes(indices_or_sections):
        return parts
    total = length(array, axis)
    if isinstance(total, int):
        if total % len(parts):
            raise ValueError(f"split: {total} has no equal division in {len(parts)} sections")
        return parts
    # If the length turns out not to divide, this reshape fails, and with it every part.
    axis = check_axis(axis, array.ndim)
    grouped = array.reshape(replace_axis(extents(array), axis, len(parts), total // len(parts)))
    return list(unstack(grouped, axis=axis))


def broadcast_arrays(*args: ArrayLike) -> tuple[NDArray, ...]:
    """Return the arrays in their common shape. Those that had to stretch are read-only."""
    arrays = to_arrays(*args)
    shapes = [array.known_shape for array in arrays]
    if all(map(is_fixed, shapes)):
        shape = broadcast(*(array.shape for array in arrays))
        return tuple(x if x.shape == shape else broadcast_to(x, shape) for x in arrays)
    model = functools.reduce(operator.or_, (zeros_like(array, bool) for array in arrays))
    return tuple(broadcast_like(array, model) for array in arrays)


def meshgrid(*xi: ArrayLike, sparse: bool = False, indexing: str = "xy") -> tuple[NDArray, ...]:
    """Return coordinate grids from coordinate vectors."""
    if indexing not in ("xy", "ij"):
        raise ValueError(f"meshgrid: indexing must be 'xy' or 'ij', got {indexing!r}")
    axes = list(range(len(xi)))
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    lines = [
        vector.reshape([-1 if other == axis else 1 for other in range(len(axes))])
        for vector, axis in zip(to_arrays(*xi), axes, strict=True)
    ]
    return tuple(grid.copy() for grid in (lines if sparse else broadcast_arrays(*lines)))


def _stretch(array: NDArray, axis: int, times: Extent, *, whole: bool) -> NDArray:
    """Repeat an axis as a whole, or each element along it."""
    shape = extents(array)
    pair = (times, shape[axis]) if whole else (shape[axis], times)
    copies = broadcast_to(expand_dims(array, axis + (not whole)), replace_axis(shape, axis, *pair))
    return copies.copy().reshape(replace_axis(shape, axis, shape[axis] * times))


def tile(A: ArrayLike, reps: Any) -> NDArray:
    """Repeat the whole array, so many times along each axis."""
    times = tuple(reps) if has_axes(reps) else (reps,)
    result = _with_rank(to_array(A).copy(), len(times))
    for axis, count in enumerate(times, result.ndim - len(times)):
        if isinstance(count, NDArray) or count != 1:
            result = _stretch(result, axis, count, whole=True)
    return result


def repeat(a: ArrayLike, repeats: ArrayLike, axis: int | None = None) -> NDArray:
    """Repeat each element. If `repeats` is an ndflow array, the shape depends on data."""
    array, counts = to_arrays(a, repeats)
    if axis is None or array.ndim == 0:
        array = array.reshape(-1)
    axis = check_axis(axis or 0, array.ndim)
    total = length(array, axis)
    if isinstance(repeats, int | np.integer):
        if repeats < 0:
            raise ValueError(f"repeat: repeats must be 0 or more, got {repeats}")
        return _stretch(array, axis, repeats, whole=False)
    if isinstance(total, int) and not (isinstance(repeats, NDArray) or holds_array(repeats)):
        return take(array, np.repeat(np.arange(total), repeats), axis)
    return take(array, compute(REPEATED_POSITIONS, [broadcast_to(counts, (total,))]), axis)


def roll(a: ArrayLike, shift: Any, axis: Axes = None) -> NDArray:
    """Shift the elements along axes. Those that leave at one end come back at the other."""
    result = array = to_array(a)
    if axis is None:
        rolled: NDArray = reshape_like(roll(array.reshape(-1), shift, 0), array)
        return rolled
    shifts, axes = (list(x) if has_axes(x) else [x] for x in (shift, np.asarray(axis).tolist()))
    for i, j in np.broadcast(np.arange(len(shifts)), np.arange(len(axes))):
        total, along = length(array, axes[j]), axes[j]
        steps = shifts[i] if isinstance(shifts[i], NDArray) else operator.index(shifts[i])
        cut = total - steps % larger(total, 1)
        result = concat([sliced(result, along, cut), sliced(result, along, None, cut)], along)
    return array.copy() if result is array else result


def _mirrored(index: NDArray, period: Extent, turn: Extent) -> NDArray:
    return minimum(index % period, turn - index % period)


# From a position, which may lie outside the axis, and the axis's length to the one that is read.
_SOURCES: dict[str, Callable[[NDArray, Extent], NDArray]] = {
    "edge": lambda index, n: clip(index, 0, n - 1),
    "wrap": lambda index, n: index % n,
    "reflect": lambda index, n: _mirrored(index, larger(2 * n - 2, 1), 2 * n - 2),
    "symmetric": lambda index, n: _mirrored(index, 2 * n, 2 * n - 1),
}


def pad(
    array: ArrayLike, pad_width: Any, mode: str = "constant", *, constant_values: ArrayLike = 0
) -> NDArray:
    """Extend each axis. The modes are "constant", "edge", "wrap", "reflect" and "symmetric"."""
    if mode != "constant" and mode not in _SOURCES:
        raise NotImplementedError(f"pad: mode must be 'constant' or one of {list(_SOURCES)}")
    result = source = to_array(array)
    widths = np.broadcast_to(pad_width, (source.ndim, 2))
    if widths.dtype.kind not in "iu" or (widths < 0).any():
        raise ValueError(f"pad: the widths must be integers, 0 or more, got {pad_width}")
    values = broadcast_to(to_arrays(source, constant_values)[1], widths.shape)
    for axis, (before, after) in enumerate(widths.tolist()):
        shape = extents(result)
        if (before or after) and mode == "constant":
            first, last = (
                full(replace_axis(shape, axis, width), values[axis, side], source.dtype)
                for side, width in enumerate((before, after))
            )
            result = concat([first, result, last], axis)
        elif before or after:
            index = arange(-before, shape[axis] + after, device=source.device)
            result = take(result, _SOURCES[mode](index, shape[axis]), axis)
    return source.copy() if result is source else result

"""The norms of `ndflow.linalg`."""

from __future__ import annotations

import math
from typing import Any

from ndflow._convert import ArrayLike
from ndflow._functions.creation import zeros
from ndflow._functions.datatypes import inexact
from ndflow._functions.elementwise import sqrt, where
from ndflow._functions.extents import extents
from ndflow._functions.shaping import expand_dims, moveaxis
from ndflow._ndarray import NDArray, compute
from ndflow.ops.families.linalg import SVDVALS
from ndflow.ops.shapes import Axes, check_axes


def _greatest(magnitudes: NDArray, axes: tuple[int, ...], keepdims: bool = False) -> NDArray:
    """The greatest of no magnitudes is 0."""
    if all(type(n) is int and n for n in extents(magnitudes, axes)):
        return magnitudes.max(axes, keepdims=keepdims)
    shape = [n + (axis in axes) for axis, n in enumerate(extents(magnitudes))]
    padded = zeros(shape, magnitudes.dtype, device=magnitudes.device)
    padded[tuple(slice(-1 if axis in axes else None) for axis in range(len(shape)))] = magnitudes
    return padded.max(axes, keepdims=keepdims)


def vector_norm(
    x: ArrayLike, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2
) -> NDArray:
    """Return the `ord`-norm of the elements along axes, or of all."""
    if isinstance(ord, str):
        raise ValueError(f"norm: invalid order {ord!r} for vectors")
    array = inexact(x)
    axes = check_axes(axis, array.ndim)
    if ord == 2:
        squares = array.real**2 + array.imag**2 if array.dtype.kind == "c" else array**2
        total = squares.sum(axes, keepdims=keepdims)
        # As for `abs`, the gradient at zero is zero.
        return sqrt(where(total == 0, 1, total)) * (total != 0)
    magnitudes = abs(array)
    if ord == math.inf:
        return _greatest(magnitudes, axes, keepdims)
    if ord == -math.inf:
        return magnitudes.min(axes, keepdims=keepdims)
    if ord == 0:
        return (magnitudes != 0).sum(axes, magnitudes.dtype, keepdims=keepdims)
    if ord == 1:
        return magnitudes.sum(axes, keepdims=keepdims)
    return (magnitudes ** float(ord)).sum(axes, keepdims=keepdims) ** (1 / float(ord))


def matrix_norm(x: ArrayLike, /, *, keepdims: bool = False, ord: float | str = "fro") -> NDArray:
    """Return a norm of each matrix: "fro", "nuc", or 1, 2, infinity or their negatives."""
    array = inexact(x)
    if ord in ("fro", "f"):
        return vector_norm(array, axis=(-2, -1), keepdims=keepdims)
    if ord in ("nuc", 2, -2):
        values = compute(SVDVALS, [array], hermitian=False)
    elif ord in (1, -1, math.inf, -math.inf):
        values = abs(array).sum(-2 if ord in (1, -1) else -1)
    else:
        raise ValueError(f"norm: invalid order {ord!r} for matrices")
    order = 1 if isinstance(ord, str) else math.copysign(math.inf, ord)
    result = vector_norm(values, axis=-1, ord=order)
    return expand_dims(result, (-2, -1)) if keepdims else result


def norm(x: ArrayLike, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> NDArray:
    """Return a vector norm along one axis, or a matrix norm along two."""
    array = inexact(x)
    axes = check_axes(axis, array.ndim)
    if ord is None or len(axes) == 1:
        return vector_norm(array, axis=axes, keepdims=keepdims, ord=2 if ord is None else ord)
    if len(axes) != 2:
        raise ValueError(f"norm: an order needs one axis or two, got {len(axes)}")
    result = matrix_norm(moveaxis(array, axes, (-2, -1)), ord=ord)
    return expand_dims(result, axes) if keepdims else result

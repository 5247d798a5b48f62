"""Convolution and pooling of (batch, channel, height, width) arrays, from shifted views."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from ndflow._convert import ArrayLike, device_of
from ndflow._functions.creation import asarray, full_like
from ndflow._functions.elementwise import maximum
from ndflow._functions.precision import narrowed, widened
from ndflow._functions.shaping import broadcast_to, concat, stack
from ndflow._ndarray import NDArray
from ndflow.ops.families.like import extent_of
from ndflow.ops.shapes import as_integer

Pair: TypeAlias = int | tuple[int, int]

_AXES = 2, 3


def conv2d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike = None,
    *,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> NDArray:
    """Correlate images with filters of shape (out, channels / groups, height, width)."""
    device = device_of([x, weight, bias])
    images, filters = _images("conv2d", asarray(x, device=device)), asarray(weight, device=device)
    shape: Any = filters.known_shape
    if shape is None or len(shape) != 4 or not all(shape):
        raise ValueError(f"conv2d: weight must have four known extents, none 0, got shape {shape}")
    count, channels, *window = shape
    groups, given = as_integer(groups, "conv2d: groups"), _known(images, 1)
    if groups < 1 or count % groups or given not in (None, channels * groups):
        raise ValueError(
            f"conv2d: images of shape {images.known_shape} and weight of shape {shape} do not make "
            f"{groups} groups; weight must be (groups * n, channels / groups, height, width)"
        )
    strides, gaps = _pair("conv2d: stride", stride, 1), _pair("conv2d: dilation", dilation, 1)
    padded = _padded(images, _pair("conv2d: padding", padding, 0), 0)
    shifts = [
        shifted
        for row in _shifts("conv2d", padded, 2, window[0], strides[0], gaps[0])
        for shifted in _shifts("conv2d", row, 3, window[1], strides[1], gaps[1])
    ]
    batch, _, height, width = (extent_of(shifts[0], axis) for axis in range(4))
    terms = channels * len(shifts)
    patches = shifts[0] if len(shifts) == 1 else stack(shifts, 2)
    columns = patches.reshape(batch, groups, terms, height * width)
    result = (filters.reshape(groups, -1, terms) @ columns).reshape(batch, count, height, width)
    return result if bias is None else result + asarray(bias, device=device).reshape(count, 1, 1)


def max_pool2d(
    x: ArrayLike, size: Pair, *, stride: Pair | None = None, padding: Pair = 0
) -> NDArray:
    """Return the maximum of each window. The stride is by default the window's size."""
    images = _images("max_pool2d", x)
    kind = "f" if images.dtype is None else images.dtype.kind
    lowest = np.iinfo(images.dtype).min if kind in "iu" else -np.inf if kind == "f" else False
    return _pool("max_pool2d", maximum, lowest, images, size, stride, padding)


def avg_pool2d(
    x: ArrayLike, size: Pair, *, stride: Pair | None = None, padding: Pair = 0
) -> NDArray:
    """Return the mean of each window, in which padding counts as zeros."""
    height, width = _pair("avg_pool2d: size", size, 1)
    images = _images("avg_pool2d", x)
    shares = widened(images) / (height * width)  # Dividing first overflows nothing.
    return narrowed(_pool("avg_pool2d", operator.add, 0, shares, size, stride, padding), images)


def _pool(
    name: str,
    combine: Callable[[NDArray, NDArray], NDArray],
    neutral: float,
    images: NDArray,
    size: Pair,
    stride: Pair | None,
    padding: Pair,
) -> NDArray:
    sizes, margins = _pair(f"{name}: size", size, 1), _pair(f"{name}: padding", padding, 0)
    strides = sizes if stride is None else _pair(f"{name}: stride", stride, 1)
    if any(margin >= extent for margin, extent in zip(margins, sizes, strict=True)):
        raise ValueError(f"{name}: padding {padding} would fill a window of size {size}")
    result = _padded(images, margins, neutral)
    for axis, extent, step in zip(_AXES, sizes, strides, strict=True):
        result = functools.reduce(combine, _shifts(name, result, axis, extent, step))
    return result.copy() if sizes == (1, 1) else result


def _images(name: str, x: ArrayLike) -> NDArray:
    images = asarray(x)
    if images.known_shape is not None and len(images.known_shape) != 4:
        raise ValueError(
            f"{name}: expected (batch, channel, height, width), got shape {images.known_shape}"
        )
    return images


def _pair(name: str, given: Pair, least: int) -> tuple[int, ...]:
    items = given if isinstance(given, tuple | list) else (given, given)
    pair = tuple(as_integer(item, name) for item in items)
    if len(pair) != 2 or min(pair) < least:
        raise ValueError(f"{name} must be one integer or two, each {least} or more, got {given}")
    return pair


def _known(images: NDArray, axis: int) -> int | None:
    return None if images.known_shape is None else images.known_shape[axis]


def _padded(images: NDArray, margins: tuple[int, ...], value: float) -> NDArray:
    for axis, margin in zip(_AXES, margins, strict=True):
        if margin:
            shape = tuple(margin if i == axis else extent_of(images, i) for i in range(4))
            border = broadcast_to(full_like(images[:0].sum(), value, images.dtype), shape)
            images = concat([border, images, border], axis)
    return images


def _shifts(
    name: str, images: NDArray, axis: int, size: int, stride: int, gap: int = 1
) -> Iterator[NDArray]:
    """Yield, for each position in a window, that position of every window along an axis."""
    reach = (size - 1) * gap
    if (extent := _known(images, axis)) is not None and extent <= reach:
        raise ValueError(
            f"{name}: a window that spans {reach + 1} does not fit axis {axis}, which has "
            f"{extent} elements with its padding"
        )
    for start in range(0, reach + 1, gap):
        yield images[(*[slice(None)] * axis, slice(start, start - reach or None, stride))]

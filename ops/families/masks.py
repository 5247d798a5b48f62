"""Ops whose result's size depends on the values: masks, `nonzero` and `unique`."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ndflow.ops.families.indexing import Mask, along
from ndflow.ops.families.like import known_like
from ndflow.ops.families.samples import sample
from ndflow.ops.gradients import (
    CONSTANT,
    Array,
    Gradient,
    Pull,
    Scattered,
    keeps_inputs,
    nd,
    partials,
)
from ndflow.ops.inference import Known, like_first
from ndflow.ops.registry import MaskError, Op
from ndflow.ops.shapes import Shape, check_axis, differ, replace_axis
from ndflow.storage.pool import Buffer

_INDEX = np.dtype(np.intp)


def _mask_shape(inputs: Known, outputs: Known, *, axis: int) -> tuple[Known, Known]:
    data, mask = inputs
    if mask is not None and len(mask) != 1:
        raise MaskError(f"the mask must be 1-D, got shape {mask}; for more axes, use x[mask]")
    result = outputs[0]
    if data is None and result is None:
        return [None, (None,)], outputs
    if data is None:
        data = (None,) * len(result)
    axis = check_axis(axis, len(data))
    if mask is not None and differ(mask[0], data[axis]):
        raise MaskError(
            f"the mask has length {mask[0]}, but axis {axis} of the data, of shape {data}, has "
            f"length {data[axis]}; the mask needs one element for each slice"
        )
    kept = result if result is not None and len(result) == len(data) else data
    length = None if mask is None else mask[0]
    return [replace_axis(kept, axis, length), (data[axis],)], [replace_axis(data, axis, None)]


def _mask(data: Buffer, mask: Buffer, *, axis: int) -> Buffer:
    kept = np.flatnonzero(mask)
    if data.flags.c_contiguous:
        return data.take(kept, axis)  # Faster than indexing, but would copy strided data whole.
    key: list[Any] = [slice(None)] * (axis % data.ndim)
    return np.asarray(data[*key, kept])


def _mask_gradient(g: Array, b: Array, axis: int) -> Scattered:
    return Scattered(g, along(axis, Mask()), [b.astype(bool, copy=False)])


BOOLEAN_MASK = Op(
    "boolean_mask",
    _mask,
    _mask_shape,
    like_first,
    gradient=partials(_mask_gradient, None),
    selects=_mask,
    samples=lambda: [
        sample((3, 2), [2, 0, 1], axis=0),
        sample((2, 3), [False, True, True], axis=-1),
        sample((2, 2), [False, False], axis=0),
    ],
)


@functools.cache
def nonzero_op(rank: int) -> Op:
    """Return the op for arrays of one rank: it has a result for each axis."""
    return Op(
        "nonzero",
        np.nonzero,
        lambda inputs, outputs: ([(None,) * rank], [(None,)] * rank),
        lambda inputs, outputs: (inputs, [_INDEX] * rank),
        gradient=CONSTANT,
        num_outputs=rank,
        samples=lambda: [sample(np.arange(n**rank).reshape([n] * rank) % 3) for n in (0, 3)],
    )


def _unique(source: Buffer, *, index: bool, inverse: bool, counts: bool, **others: Any) -> Any:
    return np.unique(source, index, inverse, counts, **others)  # type: ignore[call-overload]


def _unique_shapes(
    inputs: Known,
    outputs: Known,
    *,
    axis: int | None,
    index: bool,
    inverse: bool,
    counts: bool,
    equal_nan: bool = True,
) -> tuple[Known, Known]:
    (source,) = inputs
    if axis is None and inverse and (shape := outputs[1 + index]) is not None:
        inputs = [shape]
    elif axis is not None and (shape := outputs[0]) is not None:
        inputs = [replace_axis(shape, check_axis(axis, len(shape)), None)]
    values: Shape
    if axis is None:
        values, positions = (None,), source
    elif source is None:
        values, positions = None, (None,)
    else:
        axis = check_axis(axis, len(source))
        values, positions = replace_axis(source, axis, None), (source[axis],)
    return inputs, [values, *[(None,)] * index, *[positions] * inverse, *[(None,)] * counts]


def _unique_dtypes(inputs: Known, outputs: Known, /, **attributes: Any) -> tuple[Known, Known]:
    inputs, values = like_first(inputs, outputs)
    return inputs, values + [_INDEX] * (len(outputs) - 1)


def _unique_gradient(pull: Pull) -> list[Array]:
    """Equal elements share their value's gradient equally."""
    g, (a,), axis = pull.grads[0], pull.inputs, pull.attributes["axis"]
    equal_nan = pull.attributes.get("equal_nan", True)
    _, inverse, counts = nd.unique(a, False, True, True, axis, equal_nan=equal_nan)
    shares = (g.swapaxes(axis or 0, -1) / counts).swapaxes(axis or 0, -1)
    return [known_like(nd.take(shares, inverse, axis or 0), a)]


@functools.cache
def unique_op(extras: int) -> Op:
    """Return the op that gives the unique values, and so many of the extra results."""
    return Op(
        "unique",
        _unique,
        _unique_shapes,
        _unique_dtypes,
        gradient=Gradient(_unique_gradient, keeps_inputs),
        num_outputs=1 + extras,
        samples=lambda: [
            sample(shape, axis=axis, index=extras > 2, inverse=extras > 0, counts=extras > 1)
            for shape, axis in [((2, 3), None), ((3, 2), 0), ((2, 3), -1), ((0,), None)]
        ],
    )

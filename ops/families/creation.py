"""Ops that make arrays out of numbers and shapes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ndflow.ops.families.elementwise import requested_shape
from ndflow.ops.families.like import broadcasting, extent_of
from ndflow.ops.families.samples import PAIRS, of_any_shape, sample
from ndflow.ops.gradients import CONSTANT, Array, nd
from ndflow.ops.inference import Known, always, given_dtype, like_first, no_extents, shape_rule
from ndflow.ops.registry import Late, Op
from ndflow.ops.shapes import Extents, broadcast, check_axis, unbroadcast
from ndflow.storage.pool import Buffer, DType

_FLOAT = np.dtype(float)


def _arange_shape(*, start: Any, stop: Any, step: Any, dtype: DType) -> Extents:
    if step == 0:
        raise ZeroDivisionError("the step of arange must not be zero")
    if any(isinstance(number, Late) for number in (start, stop, step)):
        return (None,)
    length = (stop - start) / step
    if not math.isfinite(length):
        raise ValueError(f"cannot count from {start} to {stop} in steps of {step}")
    return (max(math.ceil(length), 0),)


def _extent(source: Buffer, *, axis: int) -> Buffer:
    return np.array(source.shape[check_axis(axis, source.ndim)], np.int64)


def _zeros_dtype(inputs: Known, outputs: Known, *, dtype: DType | None) -> tuple[Known, Known]:
    return like_first(inputs, outputs) if dtype is None else (inputs, [dtype])


def _weighted_sum(g: Array, first: int, last: int, endpoint: bool) -> Array:
    """Add up the rows, with weights that run evenly from `first` to `last`."""
    weights = nd.linspace(first, last, extent_of(g, 0), endpoint, dtype=g.dtype, device=g.device)
    return nd.moveaxis(g, 0, -1) @ weights


ARANGE = Op(
    "arange",
    lambda start, stop, step, dtype: np.arange(start, stop, step, dtype=dtype),
    shape_rule(_arange_shape),
    given_dtype,
    gradient=CONSTANT,
    takes_late=True,
    samples=lambda: [sample(start=1, stop=stop, step=2, dtype=_FLOAT) for stop in (0, 8)],
)
LINSPACE = Op(
    "linspace",
    lambda start, stop, **attributes: np.linspace(start[()], stop[()], **attributes),
    shape_rule(
        lambda *ends, num, **attributes: (*requested_shape((num,)), *broadcast(*ends)),
        lambda result, *ends, **attributes: unbroadcast(result[1:], *ends),
    ),
    given_dtype,
    gradient=broadcasting(
        lambda g, endpoint: _weighted_sum(g, 1, 0, endpoint),
        lambda g, endpoint: _weighted_sum(g, 0, 1, endpoint),
    ),
    takes_late=True,
    samples=lambda: [
        sample(*ends, num=num, endpoint=num != 3, dtype=_FLOAT)
        for ends, num in zip([*PAIRS, ((), ())], [1, 3, 4, 2, 0], strict=True)
    ],
)
EYE = Op(
    "eye",
    lambda shape, k, dtype: np.eye(shape[0], shape[1], k, dtype),
    shape_rule(lambda shape, **attributes: requested_shape(shape)),
    given_dtype,
    gradient=CONSTANT,
    takes_late=True,
    samples=lambda: [sample(shape=(rows, 3), k=1, dtype=_FLOAT) for rows in (0, 2)],
)
ZEROS_LIKE = Op(
    "zeros_like",
    lambda source, out, dtype: out.fill(0),
    like_first,
    _zeros_dtype,
    gradient=CONSTANT,
    fills_out=True,
    shape_only=True,
    samples=lambda: [*of_any_shape(dtype=_FLOAT), sample([1, 2], dtype=None)],
)
EXTENT = Op(
    "extent",
    _extent,
    no_extents,
    always(np.int64),
    gradient=CONSTANT,
    returns_scalar=True,
    shape_only=True,
    work=lambda inputs, outputs: 1,
    samples=lambda: [sample((2, 3), axis=-1), sample((0,), axis=0)],
)

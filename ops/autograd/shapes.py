"""Remembering a shape that depends on data, without keeping the array that has it."""

from __future__ import annotations

import numpy as np

from ndflow.ops.gradients import CONSTANT
from ndflow.ops.inference import Known, given_dtype
from ndflow.ops.registry import Op
from ndflow.ops.shapes import FixedShape, Shape, compatible
from ndflow.storage.pool import Buffer, DType

MOST_AXES = 64


def _describe(source: Buffer, *, length: int) -> Buffer:
    if source.ndim > length:
        raise ValueError(f"describe: the shape {source.shape} has more than {length} axes")
    return np.array([*source.shape, *[-1] * (length - source.ndim)], np.int64)


def described(description: Buffer, shape: Shape) -> FixedShape:
    """Return the shape that a description gives, which must fit `shape`."""
    extents = tuple(description[description >= 0].tolist())
    if not compatible(extents, shape):  # Only in a graph from a file; kernels trust `shape`.
        raise ValueError(f"blank: the shape {extents} was described, where {shape} was expected")
    return extents


def _blank(description: Buffer, *, shape: Shape, dtype: DType) -> Buffer:
    return np.zeros(described(description, shape), dtype)


def _blank_shape(
    inputs: Known, outputs: Known, *, shape: Shape, dtype: DType
) -> tuple[Known, Known]:
    return inputs, [shape]


# A shape as a vector, padded with -1 to a known length so that a loop can stack it.
DESCRIBE = Op(
    "describe",
    _describe,
    lambda inputs, outputs, length: (inputs, [(length,)]),
    lambda inputs, outputs, length: (inputs, [np.dtype(np.int64)]),
    gradient=CONSTANT,
    shape_only=True,
    work=lambda inputs, outputs: 1,
)
# Zeros of the shape described. The attribute has what is known of that shape beforehand.
BLANK = Op(
    "blank",
    _blank,
    _blank_shape,
    given_dtype,
    gradient=CONSTANT,
    work=lambda inputs, outputs: np.inf,
)

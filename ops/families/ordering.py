"""Ops that put elements in an order: sorting and joining."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ndflow.ops.inference import forward, like_first
from ndflow.ops.registry import Op
from ndflow.ops.shapes import Extents, check_axis, compatible, intersect, replace_axis
from ndflow.storage.pool import Buffer


def _sort_shape(source: Extents, *, axis: int, kind: Any, stable: bool | None) -> Extents:
    check_axis(axis, len(source))
    np.empty(0).sort(kind=kind, stable=stable)  # NumPy's own check of these two
    return source


def _sort(source: Buffer, *, out: Buffer, **attributes: Any) -> None:
    out[...] = source
    out.sort(**attributes)


def _common_shape(shapes: tuple[Extents, ...], compared: list[Extents], rule: str) -> Extents:
    def merge(first: Extents, second: Extents) -> Extents:
        if not compatible(first, second):
            raise ValueError(f"got shapes {', '.join(map(str, shapes))}; {rule}")
        return intersect(first, second)

    return functools.reduce(merge, compared)


def _concat_shape(*shapes: Extents, axis: int) -> Extents:
    if not all(shapes):
        raise ValueError("zero-dimensional arrays cannot be concatenated; use stack")
    axis = check_axis(axis, len(shapes[0]))
    if len(set(map(len, shapes))) > 1:
        raise ValueError(f"got shapes {', '.join(map(str, shapes))}; all must have one rank")
    rule = f"all must match exactly, except along axis {axis}"
    common = _common_shape(shapes, [replace_axis(shape, axis, None) for shape in shapes], rule)
    lengths = [shape[axis] for shape in shapes]
    return replace_axis(common, axis, None if None in lengths else sum(filter(None, lengths)))


def _stack_shape(*shapes: Extents, axis: int) -> Extents:
    common = _common_shape(shapes, list(shapes), "all must have the same shape")
    axis = check_axis(axis, len(common) + 1)
    return (*common[:axis], len(shapes), *common[axis:])


_promoted = forward(lambda *dtypes, axis: np.result_type(*dtypes))

SORT = Op("sort", _sort, forward(_sort_shape), like_first, fills_out=True)
ARGSORT = Op(
    "argsort", np.argsort, forward(_sort_shape), forward(lambda source, **_: np.dtype(np.intp))
)
CONCAT = Op(
    "concat",
    lambda *buffers, out, axis: np.concatenate(buffers, axis, out),
    forward(_concat_shape),
    _promoted,
    fills_out=True,
)
STACK = Op(
    "stack",
    lambda *buffers, out, axis: np.stack(buffers, axis, out),
    forward(_stack_shape),
    _promoted,
    fills_out=True,
)

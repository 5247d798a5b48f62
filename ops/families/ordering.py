"""Ops that put elements in an order: sorting and joining."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ndflow.ops.families.indexing import along, numpy_key
from ndflow.ops.families.like import extent_of, known_like
from ndflow.ops.gradients import CONSTANT, Array, Gradient, Pull, keeps_nothing, nd, partials
from ndflow.ops.inference import forward, like_first
from ndflow.ops.registry import Op, Slice
from ndflow.ops.shapes import Extents, check_axis, compatible, intersect, replace_axis
from ndflow.storage.pool import Buffer


def _sort_shape(source: Extents, *, axis: int, kind: Any, stable: bool | None) -> Extents:
    check_axis(axis, len(source))
    np.empty(0).sort(kind=kind, stable=stable)  # NumPy's own check of these two
    return source


def _sort(source: Buffer, *, out: Buffer, **attributes: Any) -> None:
    out[...] = source
    out.sort(**attributes)


def _sort_gradient(g: Array, a: Array, axis: int) -> Array:
    """Equal elements count as sorted stably."""
    return g._apply(PERMUTE, nd.argsort(a, axis, stable=True), axis=axis, inverse=True)


def _permute(source: Buffer, order: Buffer, *, out: Buffer, axis: int, inverse: bool) -> None:
    if inverse:
        np.put_along_axis(out, order, source, axis)
    else:
        out[...] = np.take_along_axis(source, order, axis)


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


def _part(pull: Pull, position: int, entry: Any) -> Array:
    if not pull.wanted[position]:
        return None
    key = numpy_key(along(pull.attributes["axis"], entry), ())
    return known_like(pull.grads[0][key], pull.like(position))


def _concat_gradient(pull: Pull) -> list[Array]:
    parts, start = [], 0
    for position in range(len(pull.wanted)):
        stop = start + extent_of(pull.like(position), pull.attributes["axis"])
        parts.append(_part(pull, position, Slice(start, stop)))
        start = stop
    return parts


def _stack_gradient(pull: Pull) -> list[Array]:
    return [_part(pull, position, position) for position in range(len(pull.wanted))]


_promoted = forward(lambda *dtypes, axis: np.result_type(*dtypes))

SORT = Op(
    "sort",
    _sort,
    forward(_sort_shape),
    like_first,
    gradient=partials(_sort_gradient),
    fills_out=True,
)
ARGSORT = Op(
    "argsort",
    np.argsort,
    forward(_sort_shape),
    forward(lambda source, **_: np.dtype(np.intp)),
    gradient=CONSTANT,
)
# Puts each line along an axis in the `order` that `argsort` gave, or takes it back out of it.
PERMUTE: Op = Op(
    "permute",
    _permute,
    like_first,
    like_first,
    gradient=partials(
        lambda g, b, axis, inverse: g._apply(PERMUTE, b, axis=axis, inverse=not inverse), None
    ),
    fills_out=True,
)
CONCAT = Op(
    "concat",
    lambda *buffers, out, axis: np.concatenate(buffers, axis, out),
    forward(_concat_shape),
    _promoted,
    gradient=Gradient(_concat_gradient, keeps_nothing),
    fills_out=True,
)
STACK = Op(
    "stack",
    lambda *buffers, out, axis: np.stack(buffers, axis, out),
    forward(_stack_shape),
    _promoted,
    gradient=Gradient(_stack_gradient, keeps_nothing),
    fills_out=True,
)

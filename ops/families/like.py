"""Giving one array the shape of another, which may be unknown. Gradient rules are made of these.

A `_like` op's first input lends only its shape. Where shapes are known, public ops do the work.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ndflow.ops.families.samples import sample
from ndflow.ops.gradients import IDENTITY, Array, Gradient, nd, partials
from ndflow.ops.inference import Known, Rule, like_first, like_second
from ndflow.ops.registry import Op
from ndflow.ops.shapes import FixedShape, Shape, compatible, intersect, is_fixed
from ndflow.storage.pool import Buffer


def sum_like(array: Array, like: Array) -> Array:
    """Undo a broadcast from the shape of `like`, by adding up the copies."""
    shape, wanted = array.known_shape, like.known_shape
    if wanted == ():
        return array if shape == () else array.sum()
    if not (is_fixed(shape) and is_fixed(wanted)):
        return like._apply(SUM_LIKE, array)
    if shape == wanted:
        return array
    axes = stretched(shape, wanted)
    return reshape_like(array.sum(axes) if axes else array, like)


def broadcast_like(array: Array, like: Array) -> Array:
    wanted = like.known_shape
    return (
        nd.broadcast_to(array, wanted) if is_fixed(wanted) else like._apply(BROADCAST_LIKE, array)
    )


def reshape_like(array: Array, like: Array) -> Array:
    wanted = like.known_shape
    if not is_fixed(wanted):
        return like._apply(RESHAPE_LIKE, array)
    return array if array.known_shape == wanted else array.reshape(wanted)


def known_like(array: Array, like: Array) -> Array:
    """Return an array that has the shape of `like`, with as much known of it."""
    return array if array.known_shape == like.known_shape else reshape_like(array, like)


def extent_of(array: Array, axis: int) -> Any:
    """Return an extent without waiting: an integer if it is known, and else a 0-d array."""
    shape = array.known_shape
    return nd.extent(array, axis) if shape is None or shape[axis] is None else shape[axis]


def broadcasting(*functions: Callable[..., Array] | None) -> Gradient:
    """Like `partials`, for an op that broadcasts its inputs."""
    return partials(*functions, fit=sum_like)


def stretched(shape: FixedShape, source: FixedShape) -> tuple[int, ...]:
    """Return the axes of `shape` along which `source` was repeated."""
    padded = (1,) * (len(shape) - len(source)) + source
    return tuple(axis for axis, extent in enumerate(shape) if extent != padded[axis - len(shape)])


def _sum(like: Buffer, array: Buffer) -> Any:
    return np.add.reduce(array, stretched(array.shape, like.shape)).reshape(like.shape)


def _define(
    name: str,
    kernel: Callable[..., Any],
    undo: Callable[[Array, Array], Array],
    shapes: Iterable[tuple[FixedShape, FixedShape]],
) -> Op:
    return Op(
        name,
        kernel,
        like_first,
        like_second,
        gradient=partials(None, lambda g, like: undo(g, like)),
        shape_only=True,
        samples=lambda: [sample(*pair) for pair in shapes],
    )


def _check_input(
    inputs: Known, outputs: Known, *, name: str, shape: Shape = None, **others: Any
) -> tuple[Known, Known]:
    if shape is None:
        return like_first(inputs, outputs)
    for known in *inputs, *outputs:
        if not compatible(known, shape):
            raise ValueError(f"the graph's input {name!r} must have shape {shape}, got {known}")
        shape = shape if known is None else intersect(known, shape)
    return [shape], [shape]


def _check_field(field: str, noun: str) -> Rule:
    def rule(inputs: Known, outputs: Known, *, name: str, **wanted: Any) -> tuple[Known, Known]:
        if field not in wanted:
            return like_first(inputs, outputs)
        if inputs[0] is not None and inputs[0] != wanted[field]:
            raise TypeError(
                f"the graph's input {name!r} must have {noun} {wanted[field]}, got {inputs[0]}"
            )
        return [wanted[field]], [wanted[field]]

    return rule


_STRETCHES = [((2, 1), (3, 2, 2)), ((), (2,)), ((2,), (2,)), ((1,), (0,))]

SUM_LIKE = _define("sum_like", _sum, broadcast_like, _STRETCHES)
BROADCAST_LIKE = _define(
    "broadcast_like",
    lambda like, x: np.broadcast_to(x, like.shape),
    sum_like,
    [pair[::-1] for pair in _STRETCHES],
)
RESHAPE_LIKE = _define(
    "reshape_like",
    lambda like, x: x.reshape(like.shape),
    reshape_like,
    [((2, 3), (6,)), ((0, 2), (0,))],
)
# Copies an argument of a graph, once its type turns out to be the one that the graph relies on.
CHECK_INPUT = Op(
    "check_input",
    lambda source, **attributes: source.copy(),
    _check_input,
    _check_field("dtype", "dtype"),
    _check_field("stype", "storage type"),
    gradient=IDENTITY,
    samples=lambda: [sample((rows, 3), name="x", shape=(None, 3)) for rows in (0, 2)],
)

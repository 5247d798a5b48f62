"""Shape ops, which are views: each has a shape rule, and a kernel that works on layouts."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ndflow.ops.families.elementwise import requested_shape
from ndflow.ops.families.samples import of_any_shape, sample
from ndflow.ops.inference import Known, carrying, like_first, shape_rule
from ndflow.ops.registry import Late, ViewOp, known_extent
from ndflow.ops.shapes import (
    Axes,
    Extents,
    FixedShape,
    Shape,
    broadcasts_to,
    check_axes,
    check_axis,
    differ,
    size_of,
)
from ndflow.storage.layout import Layout


def _reshaped(layout: Layout, result: FixedShape, **attributes: Any) -> Layout | None:
    return layout.reshape(result)


def _reshape_shape(
    inputs: Known, outputs: Known, *, shape: tuple[int | Late, ...]
) -> tuple[Known, Known]:
    extents = [known_extent(extent) for extent in shape]
    free = [axis for axis, extent in enumerate(extents) if extent is not None and extent < 0]
    if len(free) > 1:
        raise ValueError(f"can only specify one unknown dimension, got shape {shape}")
    size = size_of(inputs[0])
    given = size_of(tuple(extent for axis, extent in enumerate(extents) if axis not in free))
    if free and given != 0:
        extents[free[0]] = None if size is None or given is None else size // given
    if (free and given == 0) or differ(size, size_of(tuple(extents))):
        raise ValueError(
            f"cannot reshape an array of shape {inputs[0]} into shape {shape}; "
            "the number of elements must stay the same"
        )
    source = inputs[0]
    if outputs[0] is not None and source is not None and source.count(None) == 1:
        size, rest = size_of(outputs[0]), size_of(tuple(n for n in source if n is not None))
        if size is not None and rest:
            if size % rest:
                raise ValueError(
                    f"no array of shape {source} has the {size} elements of {outputs[0]}"
                )
            inputs = [tuple(size // rest if n is None else n for n in source)]
    return inputs, [tuple(extents)]


def _expand_dims_shape(source: Extents, *, axis: int | tuple[int, ...]) -> Extents:
    rank = len(source) + (len(axis) if isinstance(axis, Sequence) else 1)
    added, kept = check_axes(axis, rank), iter(source)
    return tuple(1 if position in added else next(kept) for position in range(rank))


def _squeeze_shape(source: Extents, *, axis: Axes) -> Shape:
    if axis is None:
        return None if None in source else tuple(extent for extent in source if extent != 1)
    dropped = check_axes(axis, len(source))
    if any(differ(source[position], 1) for position in dropped):
        raise ValueError(f"cannot squeeze axis {axis} of shape {source}; its extent must be 1")
    return tuple(extent for position, extent in enumerate(source) if position not in dropped)


def _unsqueezed(result: Extents, source: Shape, *, axis: Axes) -> Known:
    return [None if axis is None else _expand_dims_shape(result, axis=axis)]


def _broadcast_shape(
    inputs: Known, outputs: Known, *, shape: tuple[int | Late, ...]
) -> tuple[Known, Known]:
    extents = requested_shape(shape)
    if inputs[0] is not None and not broadcasts_to(inputs[0], extents):
        raise ValueError(f"cannot broadcast shape {inputs[0]} to {extents}; only 1 can stretch")
    return inputs, [extents]


def _flip_shape(source: Extents, *, axis: Axes) -> Extents:
    check_axes(axis, len(source))
    return source


def _flipped(layout: Layout, result: FixedShape, *, axis: Axes) -> Layout:
    flipped = check_axes(axis, len(result))
    return layout.select([slice(None, None, -1 if i in flipped else 1) for i in range(len(result))])


def _permutation(name: str, order: Callable[..., Sequence[int]], **sampled: Any) -> ViewOp:
    """Define an op whose result has the source's axes in `order(rank, **attributes)`."""
    return ViewOp(
        name,
        kernel=lambda layout, result, **named: layout.transpose(order(len(result), **named)),
        infer_shape=carrying(
            lambda shape, /, **named: tuple(shape[axis] for axis in order(len(shape), **named))
        ),
        samples=lambda: [sample(shape, **sampled) for shape in [(2, 3, 4), (2, 0, 1)]],
    )


def _transposed(rank: int, *, axes: Sequence[int] | None) -> Sequence[int]:
    if axes is None:
        return range(rank)[::-1]
    if len(axes) != rank:
        raise ValueError(f"axes {axes} do not match an array of dimension {rank}; name each once")
    return check_axes(axes, rank)


def _swapped(rank: int, *, first: int, second: int) -> Sequence[int]:
    order = list(range(rank))
    first, second = check_axis(first, rank), check_axis(second, rank)
    order[first], order[second] = second, first
    return order


def _moved(rank: int, *, source: Axes, destination: Axes) -> Sequence[int]:
    sources, destinations = check_axes(source, rank), check_axes(destination, rank)
    if len(sources) != len(destinations):
        raise ValueError(f"source {source} and destination {destination} must be equally long")
    placed = dict(zip(destinations, sources, strict=True))
    others = (axis for axis in range(rank) if axis not in sources)
    return [placed[axis] if axis in placed else next(others) for axis in range(rank)]


def _strided_shape(inputs: Known, outputs: Known, *, window: Layout) -> tuple[Known, Known]:
    """A window may come from a file, so this is what keeps it inside its buffer."""
    if (size := size_of(inputs[0])) is not None and 0 not in window.shape:
        reaches = [(n - 1) * stride for n, stride in zip(window.shape, window.strides, strict=True)]
        first = window.offset + sum(reach for reach in reaches if reach < 0)
        if first < 0 or first + sum(map(abs, reaches)) >= size:
            raise ValueError(f"the window {window} lies outside an array of shape {inputs[0]}")
    return inputs, [window.shape]


def _strided(layout: Layout, result: FixedShape, *, window: Layout) -> Layout | None:
    return window._replace(offset=layout.offset + window.offset) if layout.is_contiguous() else None


_in_order = functools.partial(ViewOp, keeps_contiguous=lambda **attributes: True)

RESHAPE = _in_order(
    "reshape",
    kernel=_reshaped,
    infer_shape=_reshape_shape,
    takes_late=True,
    needs_contiguous=True,
    samples=lambda: [
        sample((2, 3), shape=(3, -1)),
        sample((), shape=(1,)),
        sample((0, 2), shape=(2, 0)),
    ],
)
EXPAND_DIMS = _in_order(
    "expand_dims",
    kernel=_reshaped,
    infer_shape=carrying(_expand_dims_shape),
    samples=lambda: of_any_shape(axis=(0, -1)),
)
SQUEEZE = _in_order(
    "squeeze",
    kernel=_reshaped,
    infer_shape=shape_rule(_squeeze_shape, _unsqueezed),
    samples=lambda: [
        sample((1, 2, 1), axis=None),
        sample((1, 2, 1), axis=-1),
        sample((0, 1), axis=1),
    ],
)
BROADCAST_TO = ViewOp(
    "broadcast_to",
    kernel=lambda layout, result, shape: layout.broadcast(result),
    infer_shape=_broadcast_shape,
    takes_late=True,
    read_only=True,
    samples=lambda: [sample((2, 1), shape=(2, 2, 3)), sample((1,), shape=(0,))],
)
FLIP = ViewOp(
    "flip",
    kernel=_flipped,
    infer_shape=carrying(_flip_shape),
    samples=lambda: [*of_any_shape(axis=None), sample((2, 3), axis=-1)],
)
TRANSPOSE = _permutation("transpose", _transposed, axes=(1, -1, 0))
SWAPAXES = _permutation("swapaxes", _swapped, first=0, second=-1)
MOVEAXIS = _permutation("moveaxis", _moved, source=(0, 1), destination=(-1, 0))
# In a graph, any chain of the ops above and of slices, collapsed into a `window` of its source.
STRIDED = ViewOp(
    "strided",
    kernel=_strided,
    infer_shape=_strided_shape,
    needs_contiguous=True,
    keeps_contiguous=lambda window: window.is_contiguous(),
    samples=lambda: [sample((2, 3), window=Layout(1, (rows, 2), (2, 1))) for rows in (0, 2)],
)
# In a graph, where `detach` was called.
DETACH = _in_order(
    "detach", kernel=lambda layout, result: layout, infer_shape=like_first, samples=of_any_shape
)

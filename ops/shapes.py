"""Shapes that may be partly unknown. An unknown extent, or an unknown rank, is None, never 0."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias, TypeGuard

from numpy.exceptions import AxisError

Extents: TypeAlias = tuple[int | None, ...]
Shape: TypeAlias = Extents | None
FixedShape: TypeAlias = tuple[int, ...]
Axes: TypeAlias = int | tuple[int, ...] | None


def is_fixed(shape: Shape) -> TypeGuard[FixedShape]:
    return shape is not None and None not in shape


def size_of(shape: Shape) -> int | None:
    if is_fixed(shape):
        return math.prod(shape)
    return 0 if shape is not None and 0 in shape else None


def may_be_one_element(shape: Shape) -> bool:
    return all(extent in (1, None) for extent in shape or ())


def differ(first: int | None, second: int | None) -> bool:
    """Tell whether two extents are certainly different."""
    return first is not None and second is not None and first != second


def compatible(first: Shape, second: Shape) -> bool:
    """Tell whether two shapes may turn out to be equal."""
    if first is None or second is None:
        return True
    return len(first) == len(second) and not any(map(differ, first, second))


def intersect(first: Extents, second: Extents) -> Extents:
    """Return all that is known of a shape that equals both of these compatible ones."""
    return tuple(b if a is None else a for a, b in zip(first, second, strict=True))


def generalize(first: Shape, second: Shape) -> Shape:
    """Return what is known of a shape that is either of these two, of one rank."""
    if first is None or second is None:
        return None
    return tuple(a if a == b else None for a, b in zip(first, second, strict=True))


def broadcast(*shapes: Extents) -> Extents:
    result: list[int | None] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, extent in enumerate(shape, start=len(result) - len(shape)):
            if result[axis] == 1 or (result[axis] is None and extent != 1):
                result[axis] = extent
            elif extent not in (1, None, result[axis]):
                listed = " ".join(map(str, shapes))
                raise ValueError(
                    f"operands could not be broadcast together with shapes {listed}; "
                    "counted from the last axis, extents must be equal or 1"
                )
    return tuple(result)


def unbroadcast(result: Extents, *shapes: Shape) -> list[Shape]:
    """Return what is forced on each of the shapes that broadcast to `result`."""
    return [
        _forced(result, shape, shapes[:position] + shapes[position + 1 :])
        for position, shape in enumerate(shapes)
    ]


def _forced(result: Extents, shape: Shape, others: Sequence[Shape]) -> Shape:
    def is_only_source(axis: int) -> bool:
        return all(x is not None and (len(x) < -axis or x[axis] == 1) for x in others)

    rank = len(result)
    if shape is not None:
        rank = min(len(shape), rank)
    elif rank:
        is_longest = all(other is not None and len(other) < rank for other in others)
        if not (is_longest or (result[0] not in (1, None) and is_only_source(-rank))):
            return None  # It may lack the first axis.
    axes = range(-rank, 0)
    return tuple(result[i] if result[i] == 1 or is_only_source(i) else None for i in axes)


def broadcasts_to(source: Extents, target: Extents) -> bool:
    """Tell whether `source` may stretch to `target`."""
    pairs = zip(reversed(source), reversed(target), strict=False)
    return len(source) <= len(target) and not any(a != 1 and differ(a, b) for a, b in pairs)


def as_integer(value: Any, what: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{what} must be an integer, got {value!r}")
    return operator.index(value)


def check_axis(axis: Any, rank: int) -> int:
    """Return `axis` counted from the front."""
    axis = as_integer(axis, "axis")
    if not -rank <= axis < rank:
        choices = f"; choose one from {-rank} to {rank - 1}" if rank else ""
        raise AxisError(f"axis {axis} is out of bounds for array of dimension {rank}{choices}")
    return int(axis % rank)


def check_axes(axes: Axes | Sequence[int], rank: int) -> tuple[int, ...]:
    """Return one, several or (for None) all axes, counted from the front."""
    if axes is None:
        return tuple(range(rank))
    given = axes if isinstance(axes, Sequence) else (axes,)
    checked = tuple(check_axis(axis, rank) for axis in given)
    if len(set(checked)) < len(checked):
        raise ValueError(f"repeated axis in {axes}; name each axis once")
    return checked


def replace_axis(shape: Extents, axis: int, *extents: int | None) -> Extents:
    return (*shape[:axis], *extents, *shape[axis + 1 :])

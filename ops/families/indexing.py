"""Indexing, for reading and for writing.

A `key` attribute is a NumPy index in which each slice is replaced by a `Slice`, and each array by
an `Indices` or a `Mask`. The arrays themselves are the op's last inputs, in the same order.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import attrs
import numpy as np

from ndflow.ops.families.elementwise import convert_into
from ndflow.ops.inference import forward, like_first
from ndflow.ops.registry import Late, MaskError, Op, Slice, ViewOp, WriteOp
from ndflow.ops.shapes import (
    Extents,
    FixedShape,
    broadcast,
    broadcasts_to,
    check_axis,
    compatible,
    replace_axis,
    size_of,
)
from ndflow.storage.layout import Layout
from ndflow.storage.pool import Buffer, DType

Key: TypeAlias = tuple[Any, ...]


@attrs.frozen
class Indices:
    """An array of integers. For host data, `extremes` lets the call check its range."""

    extremes: tuple[int, ...] = ()


@attrs.frozen
class Mask:
    """An array of bools."""


def check_index(index: int, extent: int | None, axis: int) -> None:
    if extent is not None and not -extent <= index < extent:
        raise IndexError(f"index {index} is out of bounds for axis {axis} with size {extent}")


def _slice_extent(entry: Slice, extent: int | None) -> int | None:
    if entry.step == 0:
        raise ValueError("slice step cannot be zero")
    if extent is None or Late in map(type, entry):
        return None
    return len(range(extent)[slice(*entry)])


def free_axes(key: Key, rank: int, mask_ranks: Sequence[int] = ()) -> int:
    """Return how many axes the key leaves to its ellipsis, or else to the end."""
    named = sum(mask_ranks)
    named += sum(
        entry is not None and entry is not ... and type(entry) is not Mask for entry in key
    )
    if named > rank:
        raise IndexError(
            f"too many indices for array: array is {rank}-dimensional, but {named} were indexed"
        )
    return rank - named


def broadcast_indices(shapes: Sequence[Extents]) -> Extents:
    try:
        return broadcast(*shapes)
    except ValueError:
        listed = " ".join(map(str, shapes))
        raise IndexError(f"index arrays of shapes {listed} do not broadcast together") from None


def _index_shape(source: Extents, *arrays: Extents, key: Key) -> Extents:
    """NumPy's rule. Index arrays broadcast together, and their shape takes the place of the axes
    that they index if those are neighbours, and otherwise goes first."""
    entries = [entry for entry in key if isinstance(entry, Indices | Mask)]
    mask_ranks = [len(a) for a, entry in zip(arrays, entries, strict=True) if type(entry) is Mask]
    free = free_axes(key, len(source), mask_ranks)
    remaining = iter(arrays)
    kept: list[int | None] = []
    picked: list[Extents] = []
    places = []  # of the picking entries: their positions in the key and in the result
    axis = 0
    for position, entry in enumerate(key):
        if entry is None:
            kept.append(1)
        elif entry is ...:
            kept += source[axis : axis + free]
            axis += free
        elif type(entry) is Slice:
            kept.append(_slice_extent(entry, source[axis]))
            axis += 1
        elif type(entry) is Mask:
            mask = next(remaining)
            if not compatible(mask, source[axis : axis + len(mask)]):
                raise MaskError(
                    f"a boolean index of shape {mask} does not match the array of shape {source} "
                    f"from axis {axis}; it needs one element for each position"
                )
            picked.append((None,))
            places.append((position, len(kept)))
            axis += len(mask)
        else:
            if type(entry) is Indices:
                picked.append(next(remaining))
            for index in (entry,) if type(entry) is int else getattr(entry, "extremes", ()):
                check_index(index, source[axis], axis)
            places.append((position, len(kept)))
            axis += 1
    kept += source[axis:]
    if not picked:
        return tuple(kept)
    together = broadcast_indices(picked)
    place = places[0][1] if places[-1][0] - places[0][0] == len(places) - 1 else 0
    return (*kept[:place], *together, *kept[place:])


def _sliced(layout: Layout, result: FixedShape, *, key: Key) -> Layout:
    place = key.index(...) if ... in key else len(key)
    everything = [slice(None)] * free_axes(key, len(layout.shape))
    key = _numpy_key(key, ())
    return layout.select([*key[:place], *everything, *key[place + 1 :]])


def _picks_one_block(*, key: Key) -> bool:
    """Tell whether a key is integers, then one unbroken range, and then only whole axes."""
    entries = (entry for entry in key if entry is not None)
    first, *rest = [
        *itertools.dropwhile(lambda entry: type(entry) in (int, Late), entries),
        Slice(),
    ]
    return (first is ... or first.step in (None, 1)) and all(e in (..., Slice()) for e in rest)


def _numpy_key(key: Key, arrays: Sequence[Buffer]) -> Key:
    remaining = iter(arrays)
    entries = (next(remaining) if type(entry) in (Indices, Mask) else entry for entry in key)
    return tuple(slice(*entry) if type(entry) is Slice else entry for entry in entries)


def _gather(source: Buffer, *arrays: Buffer, key: Key) -> Buffer:
    return source[_numpy_key(key, arrays)]


def _gather_work(inputs: Sequence[FixedShape], outputs: Sequence[FixedShape]) -> float:
    """A look-up costs what it picks, however large its source; a mask may pick everything."""
    return max(map(math.prod, (*inputs[1:], *outputs) if outputs else inputs))


def check_fits(value: Extents, target: Extents) -> None:
    extra = max(len(value) - len(target), 0)  # NumPy drops leading axes of extent 1.
    if not broadcasts_to(value, (1,) * extra + target):
        raise ValueError(f"could not broadcast a value of shape {value} into shape {target}")


Fit: TypeAlias = Literal["assign", "broadcast", "exact"]


def _assign_shape(target: Extents, value: Extents, *, fit: Fit, of: str = "") -> Extents:
    if fit == "assign":
        check_fits(value, target)
    elif not (broadcasts_to(value, target) if fit == "broadcast" else compatible(value, target)):
        raise ValueError(
            f"the result of {of}, of shape {value}, does not fit an output of shape {target}; "
            "give out= the result's shape, or compute a new array instead of updating in place"
        )
    return target


def _scatter_shape(target: Extents, value: Extents, *arrays: Extents, key: Key) -> Extents:
    check_fits(value, _index_shape(target, *arrays, key=key))
    return target


def _scatter(target: Buffer, value: Buffer, *arrays: Buffer, key: Key) -> None:
    # Copies, so that overlap with the target acts as if the sources were read first.
    converted = np.empty(value.shape, target.dtype)
    convert_into(value, out=converted)
    arrays = tuple(a.copy() if np.may_share_memory(a, target) else a for a in arrays)
    target[_numpy_key(key, arrays)] = converted


def _assign(target: Buffer, value: Buffer, **attributes: Any) -> None:
    convert_into(value.copy() if np.may_share_memory(value, target) else value, out=target)


def _take_shape(
    source: Extents, indices: Extents, *, axis: int | None, extremes: tuple[int, ...]
) -> Extents:
    if axis is None:
        source, axis = (size_of(source),), 0
    axis = check_axis(axis, len(source))
    for index in extremes:
        check_index(index, source[axis], axis)
    return replace_axis(source, axis, *indices)


def _take_dtype(source: DType, indices: DType, **attributes: Any) -> DType:
    if indices.kind not in "iub":
        raise TypeError(f"indices must be integers, got {indices}; convert them with astype")
    return source


def _take(source: Buffer, indices: Buffer, *, axis: int | None, **attributes: Any) -> Any:
    return np.take(source, indices.astype(np.intp, copy=False), axis)


INDEX = ViewOp(
    "index",
    kernel=_sliced,
    infer_shape=forward(_index_shape),
    takes_late=True,
    keeps_contiguous=_picks_one_block,
)
GATHER = Op(
    "index",
    _gather,
    forward(_index_shape),
    like_first,
    returns_scalar=True,
    takes_late=True,
    work=_gather_work,
    selects=_gather,
)
TAKE = Op(
    "take",
    _take,
    forward(_take_shape),
    forward(_take_dtype),
    returns_scalar=True,
    selects=_take,
)
ASSIGN = WriteOp("assign", _assign, forward(_assign_shape), like_first)
SCATTER = WriteOp(
    "assign",
    _scatter,
    forward(_scatter_shape),
    like_first,
    takes_late=True,
    selects=_gather,
)

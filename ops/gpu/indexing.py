"""GPU kernels that pick elements by index or by mask.

CuPy would wait for a mask's count, wrap an index that is out of range, and let any of several
writes to one element win. So it is given only checked, flat indices of the leading axes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ndflow.ops.families import indexing
from ndflow.ops.families.indexing import Indices, Key, Mask
from ndflow.ops.gpu.elementwise import apply, choose, converted, copy, packed, sortable
from ndflow.ops.gpu.runs import Run, Steps
from ndflow.ops.registry import Slice
from ndflow.ops.shapes import FixedShape
from ndflow.storage.cuda import DeviceBuffer

_INDEX = np.dtype(np.intp)


def nonzero(run: Run, source: DeviceBuffer) -> Steps[tuple[DeviceBuffer, ...]]:
    card, cupy = run.card, run.cupy
    positions = cupy.empty((0,), _INDEX)
    if source.size:
        counts = cupy.cumsum(packed(card, source, np.dtype(bool)).reshape(-1))
        (total,) = yield from run.read(counts[-1:])
        if total.item():
            positions = cupy.searchsorted(counts, cupy.arange(1, total.item() + 1))
    indices = []
    for extent in source.shape[:0:-1]:
        indices.append(apply(card, np.remainder, positions, extent))
        positions = apply(card, np.floor_divide, positions, extent)
    return positions, *reversed(indices)


class _Picked(NamedTuple):
    view: DeviceBuffer  # of the source, with the picked axes first
    indices: tuple[DeviceBuffer, ...]  # one for each of those axes, all flat and equally long
    together: FixedShape  # the shape that they had
    place: int  # where that goes among the other axes

    @property
    def kept(self) -> FixedShape:
        return tuple(self.view.shape[len(self.indices) :])

    def arranged(self, rows: DeviceBuffer) -> DeviceBuffer:
        """Return a view, in the shape that NumPy gives, of one row for each index."""
        count, rank = len(self.together), len(self.together) + len(self.kept)
        order = [*range(count, count + self.place), *range(count), *range(count + self.place, rank)]
        return rows.reshape(self.together + self.kept).transpose(order)


def _pick(
    run: Run, source: DeviceBuffer, arrays: Sequence[DeviceBuffer], key: Key
) -> Steps[_Picked]:
    entries = [entry for entry in key if type(entry) in (Indices, Mask)]
    ranks = [a.ndim for a, entry in zip(arrays, entries, strict=True) if type(entry) is Mask]
    free = indexing.free_axes(key, source.ndim, ranks)
    remaining = iter(arrays)
    basic: list[Any] = []
    indices: dict[int, DeviceBuffer] = {}  # by the axis of the view
    unchecked: dict[int, DeviceBuffer] = {}  # by the axis of the source
    for entry in key:
        axis = sum(type(item) is not int for item in basic)
        if type(entry) is Mask:
            mask = next(remaining)
            found = yield from nonzero(run, mask if mask.ndim else mask[None])
            indices.update(enumerate(found, axis))
            basic += [slice(None)] * mask.ndim or [None]
        elif type(entry) is Indices:
            indices[axis] = packed(run.card, next(remaining), _INDEX)
            if not entry.extremes:
                unchecked[sum(item is not None for item in basic)] = indices[axis]
            basic.append(slice(None))
        elif entry is ...:
            basic += [slice(None)] * free
        else:
            basic.append(slice(*entry) if type(entry) is Slice else entry)
    together: Any = indexing.broadcast_indices([array.shape for array in indices.values()])
    if math.prod(together):
        for axis, array in unchecked.items():
            yield from _check_range(run, array, source.shape[axis], axis)
    view = source[tuple(basic)]
    picking = [i for i, entry in enumerate(key) if type(entry) in (int, Indices, Mask)]
    return _Picked(
        view.transpose([*indices, *(axis for axis in range(view.ndim) if axis not in indices)]),
        tuple(converted(run.card, a, shape=together).reshape(-1) for a in indices.values()),
        together,
        min(indices) if picking[-1] - picking[0] == len(picking) - 1 else 0,
    )


def _check_range(run: Run, indices: DeviceBuffer, extent: int, axis: int) -> Steps[None]:
    least, greatest = yield from run.read(indices.min(), indices.max())
    if least < -extent or greatest >= extent:
        (host,) = yield from run.read(indices)
        indexing.check_index(host[(host < -extent) | (host >= extent)][0], extent, axis)


def gather(run: Run, source: DeviceBuffer, *arrays: DeviceBuffer, key: Key) -> Steps[DeviceBuffer]:
    picked = yield from _pick(run, source, arrays, key)
    shape = (picked.indices[0].size, *picked.kept)
    is_empty = 0 in shape
    return picked.arranged(
        run.cupy.empty(shape, source.dtype) if is_empty else picked.view[picked.indices]
    )


def scatter(
    run: Run, target: DeviceBuffer, value: DeviceBuffer, *arrays: DeviceBuffer, key: Key
) -> Steps[None]:
    picked = yield from _pick(run, target, arrays, key)
    if (rows := _as_rows(run, picked, value)).size:
        if value.size > 1 and Indices in map(type, key):
            rows = rows[_last_of_each(run, picked)]
        picked.view[picked.indices] = rows


def scatter_add(
    run: Run, target: DeviceBuffer, value: DeviceBuffer, *arrays: DeviceBuffer, key: Key
) -> Steps[None]:
    picked = yield from _pick(run, target, arrays, key)
    if (rows := _as_rows(run, picked, value)).size:
        if Indices in map(type, key):
            rows = _total_of_each(run, picked, rows)
        picked.view[picked.indices] = apply(run.card, np.add, picked.view[picked.indices], rows)


def _as_rows(run: Run, picked: _Picked, value: DeviceBuffer) -> DeviceBuffer:
    """Return a copy of the value to be written, with one row for each index."""
    rows = run.cupy.empty((picked.indices[0].size, *picked.kept), picked.view.dtype)
    arranged = picked.arranged(rows)
    indexing.check_fits(value.shape, arranged.shape)
    copy(run.card, value, arranged)
    return rows


def _total_of_each(run: Run, picked: _Picked, rows: DeviceBuffer) -> DeviceBuffer:
    """Return, for each index, the sum of the rows of all that are equal to it.

    Atomic additions would round differently on each run, so this sorts and adds in a fixed tree.
    """
    card, flat = run.card, _flat_indices(run, picked)
    order = run.cupy.argsort(flat)
    ordered, sums = flat[order], rows[order]
    for doubling in range((flat.size - 1).bit_length()):
        early, late = slice(-(1 << doubling)), slice(1 << doubling, None)
        same = apply(card, np.equal, ordered[late], ordered[early])[:, *[None] * len(picked.kept)]
        added = apply(card, np.add, sums[late], sums[early])
        copy(card, choose(card, same, added, sums[late]), sums[late])
    return sums[apply(card, np.subtract, run.cupy.searchsorted(ordered, flat, "right"), 1)]


def last_writes(run: Run, like: Any, *arrays: DeviceBuffer, key: Key) -> Steps[DeviceBuffer]:
    picked = yield from _pick(run, like, arrays, key)
    rows = run.cupy.empty((count := picked.indices[0].size, *picked.kept), bool)
    if rows.size:
        is_last = apply(run.card, np.equal, _last_of_each(run, picked), run.cupy.arange(count))
        copy(run.card, is_last[:, *[None] * len(picked.kept)], rows)
    return picked.arranged(rows)


def _flat_indices(run: Run, picked: _Picked) -> DeviceBuffer:
    flat: Any = np.zeros((), _INDEX)
    for indices, extent in zip(picked.indices, picked.view.shape, strict=False):
        earlier = apply(run.card, np.multiply, flat, extent)
        flat = apply(run.card, np.add, earlier, apply(run.card, np.remainder, indices, extent))
    return flat


def _last_of_each(run: Run, picked: _Picked) -> DeviceBuffer:
    """Return, for each index, the position of the last that is equal to it: NumPy's winner."""
    card, cupy, flat = run.card, run.cupy, _flat_indices(run, picked)
    order = cupy.argsort(flat)  # It is stable.
    return order[apply(card, np.subtract, cupy.searchsorted(flat[order], flat, "right"), 1)]


def take(
    run: Run, source: DeviceBuffer, indices: DeviceBuffer, *, axis: int | None, extremes: Key
) -> Any:
    if not source.size:
        return NotImplemented  # Whether an index is then checked is NumPy's to say.
    if axis is None:
        source, axis = packed(run.card, source).reshape(-1), 0
    return gather(run, source, indices, key=(*[Slice()] * (axis % source.ndim), Indices(extremes)))


def boolean_mask(
    run: Run, source: DeviceBuffer, mask: DeviceBuffer, *, axis: int
) -> Steps[DeviceBuffer]:
    return gather(run, source, mask, key=(*[Slice()] * (axis % source.ndim), Mask()))


def unique(
    run: Run,
    source: DeviceBuffer,
    *,
    axis: int | None,
    index: bool,
    inverse: bool,
    counts: bool,
    equal_nan: bool = True,
) -> Steps[Any]:
    card, cupy = run.card, run.cupy
    if axis is not None or source.dtype.kind == "c" or source.size < 2:
        return NotImplemented
    flat = packed(card, sortable(card, source)).reshape(-1)
    order = cupy.argsort(flat)
    ordered = flat[order]
    is_first = converted(card, np.array(True), shape=flat.shape)
    differs = apply(card, np.not_equal, ordered[1:], ordered[:-1])
    if equal_nan:  # NaNs come last, and count as one value.
        differs = apply(card, np.greater, differs, apply(card, np.isnan, ordered[:-1]))
    copy(card, differs, is_first[1:])
    (starts,) = yield from nonzero(run, is_first)
    results = [ordered[starts]]
    if index:
        results.append(order[starts])
    if inverse:
        results.append(cupy.empty(source.shape, _INDEX))
        results[-1].reshape(-1)[order] = apply(card, np.subtract, cupy.cumsum(is_first), 1)
    if counts:
        ends = converted(card, np.array(flat.size, _INDEX), shape=starts.shape)
        copy(card, starts[1:], ends[:-1])
        results.append(apply(card, np.subtract, ends, starts))
    return tuple(results)

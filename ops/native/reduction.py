"""Large reductions, of an array or of a formula that is never stored whole.

The terms are cut into boxes. A kernel computes one box into a buffer that stays in the cache, or
finds it in a stored array, and then folds it into the states of that box's results. Boxes with the
same results are a group, which workers take in runs; whoever ends the last merges them in order.

Boxes and runs follow from the shape and dtype alone. So the bits depend neither on where the terms
come from nor on the workers.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ndflow.ops.families import reductions
from ndflow.ops.native import nests
from ndflow.ops.native.functions import DTYPES, converts
from ndflow.ops.native.nests import Formula, Geometry, Launch, Nest, address_of, count_pieces
from ndflow.ops.native.program import VECTOR_BYTES, Fold, Spread, merge_axes
from ndflow.ops.registry import Call, Op
from ndflow.ops.shapes import Axes, FixedShape, check_axes
from ndflow.storage.pool import Buffer, DType, Pool

SEARCHES = (reductions.ARGMAX, reductions.ARGMIN)
_ARITHMETIC = (reductions.SUM, reductions.PROD, reductions.MEAN)
OPS = frozenset(
    (*SEARCHES, *_ARITHMETIC, reductions.MAX, reductions.MIN, reductions.ANY, reductions.ALL)
)

_BOX_BYTES = 1 << 13  # Beside what streams through the first cache, more would not stay in it.
_MOST_RESULTS = 1 << 10  # in a box
_FEWEST_ROWS = 8  # in a box, to pay for loading and storing its results' states
_LANES = 16
# With fewer terms to a result, merging the lanes costs more than strided loads do.
_FEWEST_TERMS_ALONG = 32
_RUNS = 128  # Groups are cut until there are about this many runs,
_SHORTEST_RUN = 8  # or until those have this few boxes.
_BOXES_PER_JOB = 32
_WIDEST = 8  # bytes, of a term, a result or a part of a state


class _Axis(NamedTuple):
    number: int  # counted from the end
    extent: int
    is_reduced: bool
    size: int = 0  # of a box


class _Plan(NamedTuple):
    launch: Launch
    buffer_bytes: int  # for each worker
    plane_bytes: int  # A slot has two planes, which hold the states of a run's results.
    slots: int  # one for each run, or 0 if no group is cut, so that one for each worker will do
    kept_shape: FixedShape  # of the results, as they are computed
    order: Sequence[int] | None  # of those axes in the output, if it is another


def computes(op: Op, source: DType, result: DType) -> bool:
    if op in _ARITHMETIC:
        return converts(source, result) and result.kind in ("f" if op is reductions.MEAN else "fiu")
    return source in DTYPES


def run(
    call: Call,
    terms: Formula,
    inputs: Sequence[Buffer],
    shape: FixedShape,
    is_view: bool,
    out: Buffer,
    pool: Pool,
) -> None:
    """Reduce `terms`, which have `shape`, into new memory.

    They are taken in C order, as a call's result would be stored, unless they are a view.
    """
    plan = _plan(call.op, call.attributes["axis"], terms, shape, is_view, out.dtype)
    results = out if plan.order is None else pool.allocate(plan.kept_shape, out.dtype)
    workers = nests.workers_for(math.prod(shape))
    buffers = _workspace(workers * plan.buffer_bytes)
    states = _workspace((plan.slots or workers) * 2 * plan.plane_bytes)
    plan.launch.run([*inputs, buffers, states, results], workers)
    if plan.order is not None:
        np.copyto(out.squeeze(), results.transpose(plan.order))


def _workspace(size: int) -> Buffer:
    """Return aligned bytes. Like NumPy's own buffers they are few, and no pool counts them."""
    memory = np.empty(size + VECTOR_BYTES, np.uint8)
    return memory[-address_of(memory) % VECTOR_BYTES :]


@functools.lru_cache(maxsize=nests.MOST_PLANS)
def _plan(
    op: Op, axis: Axes, terms: Formula, shape: FixedShape, is_view: bool, dtype: DType
) -> _Plan:
    numbers = check_axes(axis, len(shape))
    axes = [_Axis(i - len(shape), n, i in numbers) for i, n in enumerate(shape) if n > 1]
    if is_view and not (op in SEARCHES and axis is None):  # That one counts in C order.
        axes.sort(key=lambda axis: -abs(terms.arrays[0].strides[axis.number]))
    axes = _with_sizes(axes, terms.dtype)
    kept, reduced = _split(axes)
    # In another order, one part of a product could overflow while another underflows.
    is_in_order = op is reductions.PROD and dtype.kind == "f"
    if axes[-1].is_reduced and _size(reduced) >= _FEWEST_TERMS_ALONG and not is_in_order:
        spread, width = Spread.TERMS, _lanes_along(op, terms.dtype, _size(reduced))
    else:
        spread = Spread.STRIDED_RESULTS if axes[-1].is_reduced else Spread.RESULTS
        width = min(_LANES, 1 << (_size(kept) - 1).bit_length())
    buffered = reduced + kept if spread is Spread.RESULTS else kept + reduced
    nest, reduced_loops = _nest(terms, axes, buffered)
    program, words = nests.bind(terms, nest)

    groups, boxes = _count_boxes(kept), _count_boxes(reduced)
    run_length = max(count_pieces(boxes, count_pieces(_RUNS, groups)), _SHORTEST_RUN)
    runs = 1 if is_in_order else count_pieces(boxes, run_length)
    batch = count_pieces(_BOXES_PER_JOB * runs, boxes)  # of runs, in one job
    # Both have room for the idle lanes of a last vector, so that no load or store needs a mask.
    buffer_bytes, plane_bytes = (
        count_pieces(_WIDEST * (elements + width), VECTOR_BYTES) * VECTOR_BYTES
        for elements in (2 * _size(axes), _size(kept))
    )
    words += [_period(kept), _size(kept), _period(reduced), _size(reduced)]
    words += [math.prod(axis.extent for axis in reduced), boxes, runs, batch, groups * runs]
    words += [buffer_bytes, plane_bytes]
    words += _in_place(terms, axes, spread, width) or [False, 0, 0, 0]
    words += [0] * (1 + groups if runs > 1 else 1)
    program = program._replace(fold=Fold(op, dtype, reduced_loops, spread, width))
    return _Plan(
        Launch(program, count_pieces(groups * runs, batch), words),
        buffer_bytes,
        plane_bytes,
        slots=groups * runs if runs > 1 else 0,
        kept_shape=tuple(axis.extent for axis in kept),
        order=None if kept == sorted(kept) else [kept.index(axis) for axis in sorted(kept)],
    )


def _in_place(terms: Formula, axes: Sequence[_Axis], spread: Spread, width: int) -> list[int]:
    """Return the words that fold boxes where they are stored, or none if that cannot be done.

    The last is the offset beyond which a box's idle lanes would leave the array.
    """
    if terms.instructions or terms.gathered:
        return []
    (source,) = terms.arrays
    sizes, strides = [], []
    for part in _split(axes):
        steps = source.strides_along([axis.number for axis in part])
        (size, *others), ((stride, *_),) = merge_axes([axis.size for axis in part], [steps])
        if others or stride < 0:
            return []
        sizes.append(size)
        strides.append(stride)
    in_lanes = spread is Spread.TERMS
    if spread is not Spread.STRIDED_RESULTS and strides[in_lanes] != source.dtype.itemsize:
        return []
    sizes[in_lanes] += width
    start, end = source.bounds()
    last = end - Geometry(tuple(sizes), tuple(strides), source.dtype).bounds()[1]
    return [True, *strides, last] if last >= start else []


def _lanes_along(op: Op, source: DType, terms: int) -> int:
    """A comparison's result comes late, so a long row has two vectors of them under way."""
    if op in _ARITHMETIC:
        return _LANES
    most = min(2 * VECTOR_BYTES // source.itemsize, VECTOR_BYTES)
    return most if terms >= _LANES * most else _LANES


def _split(axes: Sequence[_Axis]) -> tuple[list[_Axis], list[_Axis]]:
    """Return the kept axes, and the reduced ones."""
    return [x for x in axes if not x.is_reduced], [x for x in axes if x.is_reduced]


def _with_sizes(axes: Sequence[_Axis], dtype: DType) -> list[_Axis]:
    """Fill a box from the innermost axis. Its results are consecutive, and so are their terms."""
    room = _BOX_BYTES // dtype.itemsize
    if not axes[-1].is_reduced:
        room = max(room, _FEWEST_ROWS * min(axes[-1].extent, _MOST_RESULTS))
    rooms = {False: _MOST_RESULTS, True: room}
    sized = []
    for axis in reversed(axes):
        size = min(axis.extent, room, rooms[axis.is_reduced])
        rooms[axis.is_reduced] = rooms[axis.is_reduced] // size if size == axis.extent else 1
        room //= size
        sized.append(axis._replace(size=size))
    return sized[::-1]


def _size(axes: Sequence[_Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def _count_boxes(axes: Sequence[_Axis]) -> int:
    return math.prod(count_pieces(axis.extent, axis.size) for axis in axes)


def _period(axes: Sequence[_Axis]) -> int:
    """Return the elements up to the end of the innermost axis that is cut. A box ends there."""
    period = 1
    for axis in reversed(axes):
        period *= axis.extent
        if axis.size < axis.extent:
            break
    return period


def _nest(
    terms: Formula, axes: Sequence[_Axis], buffered: Sequence[_Axis]
) -> tuple[Nest, tuple[bool, ...]]:
    """Return the loops that fill the buffer, and for each whether it is cut by terms."""
    packed = nests.packed_strides([axis.size for axis in buffered], terms.dtype.itemsize)
    strides = [x.strides_along([axis.number for axis in axes]) for x in terms.arrays]
    strides.append([packed[buffered.index(axis)] for axis in axes])
    extents, tile, reduced_loops = [], [], []
    merged: list[list[int]] = [[] for _ in strides]
    # An axis that is cut may merge only with the whole ones inside it.
    cuts = [i for i, axis in enumerate(axes) if i == 0 or axis.size < axis.extent]
    for first, end in itertools.pairwise([*cuts, len(axes)]):
        head, shape = axes[first], [axis.extent for axis in axes[first:end]]
        loops, steps = merge_axes(shape, [whole[first:end] for whole in strides])
        extents += loops
        tile += [loops[0] // head.extent * head.size, *loops[1:]]
        reduced_loops += [head.is_reduced] * len(loops)
        for whole, part in zip(merged, steps, strict=True):
            whole += part
    return Nest(extents, tile, merged), tuple(reduced_loops)

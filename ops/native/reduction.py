"""Large reductions, of an array or of a formula that is never stored whole.

The terms are cut into boxes. A kernel computes one box into a buffer that stays in the cache, or
finds it in a stored array, and then folds it into the states of that box's results. Boxes with the
same results are a group, which workers take in runs; whoever ends the last merges them in order.

Boxes and runs follow from the shape and dtype alone. So the bits depend neither on where the terms
come from nor on the workers.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ndflow.ops.families import reductions
from ndflow.ops.native import nests
from ndflow.ops.native.functions import DTYPES, converts
from ndflow.ops.native.nests import Formula, Nest, count_pieces
from ndflow.ops.native.program import VECTOR_BYTES, Fold, Spread, merge_axes
from ndflow.ops.registry import Call, Op
from ndflow.ops.shapes import FixedShape, check_axes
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
_WORD = np.dtype(np.int64)


class _Axis(NamedTuple):
    number: int  # counted from the end
    extent: int
    is_reduced: bool
    size: int = 0  # of a box


def computes(op: Op, source: DType, result: DType) -> bool:
    if op in _ARITHMETIC:
        return converts(source, result) and result.kind in ("f" if op is reductions.MEAN else "fiu")
    return source in DTYPES


def run(
    call: Call,
    terms: Formula,
    shape: FixedShape,
    strides: Sequence[int] | None,
    out: Buffer,
    pool: Pool,
) -> None:
    """Reduce `terms` into new memory. They are taken in the order of `strides`, or in C order."""
    reduced = check_axes(call.attributes["axis"], len(shape))
    axes = [_Axis(i - len(shape), n, i in reduced) for i, n in enumerate(shape) if n > 1]
    is_flat_search = call.op in SEARCHES and len(reduced) > 1  # Its result counts in C order.
    if strides and not is_flat_search:
        axes.sort(key=lambda axis: -abs(strides[axis.number]))
    kept, _ = _split(axes)
    if kept == sorted(kept):
        _reduce(call.op, terms, axes, out)
        return
    permuted = pool.allocate(tuple(axis.extent for axis in kept), out.dtype)
    _reduce(call.op, terms, axes, permuted)
    np.copyto(out.squeeze(), permuted.transpose([kept.index(axis) for axis in sorted(kept)]))


def _reduce(op: Op, terms: Formula, axes: Sequence[_Axis], out: Buffer) -> None:
    axes = _with_sizes(axes, terms.dtype)
    kept, reduced = _split(axes)
    # In another order, one part of a product could overflow while another underflows.
    is_in_order = op is reductions.PROD and out.dtype.kind == "f"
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
    count = math.prod(axis.extent for axis in reduced)
    workers = nests.workers_for(out.size * count)
    # Both have room for the idle lanes of a last vector, so that no load or store needs a mask.
    buffers = _workspace(workers, 2 * _size(axes) + width)
    states = _workspace(2 * (groups * runs if runs > 1 else workers), _size(kept) + width)
    counters = np.zeros(1 + (groups if runs > 1 else 0), _WORD)

    words += [_period(kept), _size(kept), _period(reduced), _size(reduced), boxes, runs, count]
    words += [batch, groups * runs]
    words += [buffers.ctypes.data, buffers.strides[0], states.ctypes.data, states.strides[0]]
    words += [counters.ctypes.data, out.ctypes.data, *_in_place(terms, axes, spread, width)]
    fold = Fold(op, out.dtype, reduced_loops, spread, width)
    nests.start(program._replace(fold=fold), count_pieces(groups * runs, batch), words, workers)


def _in_place(terms: Formula, axes: Sequence[_Axis], spread: Spread, width: int) -> list[int]:
    """Return the strides of a stored box's results and terms, and the last address for one.

    Beyond it, idle lanes would leave the array. It is 0 if no box can be folded where it is.
    """
    if terms.instructions or terms.pitches:
        return [0, 0, 0]
    (source,) = terms.arrays
    sizes, strides = [], []
    for part in _split(axes):
        steps = nests.strides_along(source, [axis.number for axis in part])
        (size, *others), ((stride, *_),) = merge_axes([axis.size for axis in part], [steps])
        if others or stride < 0:
            return [0, 0, 0]
        sizes.append(size)
        strides.append(stride)
    in_lanes = spread is Spread.TERMS
    if spread is not Spread.STRIDED_RESULTS and strides[in_lanes] != source.itemsize:
        return [0, 0, 0]
    sizes[in_lanes] += width
    reach = sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    return [*strides, max(byte_bounds(source)[1] - source.itemsize - reach, 0)]


def _lanes_along(op: Op, source: DType, terms: int) -> int:
    """A comparison's result comes late, so a long row has two vectors of them under way."""
    if op in _ARITHMETIC:
        return _LANES
    most = min(2 * VECTOR_BYTES // source.itemsize, VECTOR_BYTES)
    return most if terms >= _LANES * most else _LANES


def _workspace(rows: int, words: int) -> Buffer:
    """Return aligned rows. Like NumPy's own buffers they are small, and no pool counts them."""
    pitch = count_pieces(words * _WORD.itemsize, VECTOR_BYTES) * VECTOR_BYTES
    memory = np.empty(rows * pitch + VECTOR_BYTES, np.uint8)
    return np.ndarray((rows, pitch), np.uint8, memory, -memory.ctypes.data % VECTOR_BYTES)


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
    strides = [nests.strides_along(x, [axis.number for axis in axes]) for x in terms.arrays]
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

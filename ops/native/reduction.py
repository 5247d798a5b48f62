"""Large reductions, of an array or of a formula that is never stored whole.

The terms are cut into boxes. A kernel computes one box into a buffer that stays in the cache, and
then folds the buffer into the states of that box's results. A job is a run of boxes that have the
same results, and whoever ends their last run merges the runs in order.

Boxes and runs follow from the shape alone, and the fold sees only the buffer. So the bits depend
neither on where the terms come from nor on the workers.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ndflow.ops.families import reductions
from ndflow.ops.native import nests
from ndflow.ops.native.functions import DTYPES, converts
from ndflow.ops.native.nests import Formula, Nest, count_pieces
from ndflow.ops.native.program import VECTOR_BYTES, Fold, Spread, merge_axes
from ndflow.ops.registry import Call, Op
from ndflow.ops.shapes import FixedShape, check_axes
from ndflow.storage.pool import Buffer, DType, Pool

_SEARCHES = (reductions.ARGMAX, reductions.ARGMIN)
_ARITHMETIC = (reductions.SUM, reductions.PROD, reductions.MEAN)
OPS = frozenset(
    (*_SEARCHES, *_ARITHMETIC, reductions.MAX, reductions.MIN, reductions.ANY, reductions.ALL)
)

_BOX_ELEMENTS = 1 << 13
_MOST_RESULTS = 1 << 10  # in a box
_LANES = 16
# With fewer terms to a result, merging the lanes costs more than strided loads do.
_FEWEST_TERMS_ALONG = 32
_JOBS = 128  # Runs are cut until there are about this many,
_SHORTEST_RUN = 8  # or until they have this few boxes.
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
    is_flat_search = call.op in _SEARCHES and len(reduced) > 1  # Its result counts in C order.
    if strides and not is_flat_search:
        axes.sort(key=lambda axis: -abs(strides[axis.number]))
    kept = [axis for axis in axes if not axis.is_reduced]
    if kept == sorted(kept):
        _reduce(call.op, terms, axes, out)
        return
    permuted = pool.allocate(tuple(axis.extent for axis in kept), out.dtype)
    _reduce(call.op, terms, axes, permuted)
    np.copyto(out.squeeze(), permuted.transpose([kept.index(axis) for axis in sorted(kept)]))


def _reduce(op: Op, terms: Formula, axes: Sequence[_Axis], out: Buffer) -> None:
    axes = _with_sizes(axes)
    kept = [axis for axis in axes if not axis.is_reduced]
    reduced = [axis for axis in axes if axis.is_reduced]
    # In another order, one part of a product could overflow while another underflows.
    is_in_order = op is reductions.PROD and out.dtype.kind == "f"
    if not axes[-1].is_reduced:
        spread, buffered = Spread.RESULTS, reduced + kept
    elif is_in_order or _size(reduced) < _FEWEST_TERMS_ALONG:
        spread, buffered = Spread.STRIDED_RESULTS, kept + reduced
    else:
        spread, buffered = Spread.TERMS, kept + reduced
    nest, reduced_loops = _nest(terms, axes, buffered)
    width = _LANES if spread is Spread.TERMS else min(_LANES, 1 << (_size(kept) - 1).bit_length())

    groups, boxes = _count_boxes(kept), _count_boxes(reduced)
    run_length = max(count_pieces(boxes, count_pieces(_JOBS, groups)), _SHORTEST_RUN)
    runs = 1 if is_in_order else count_pieces(boxes, run_length)
    count = math.prod(axis.extent for axis in reduced)
    workers = nests.workers_for(out.size * count)
    # Both have room for the idle lanes of a last vector, so that no load or store needs a mask.
    buffers = _workspace(workers, 2 * _BOX_ELEMENTS)
    plane = count_pieces(_size(kept), _LANES) * _LANES
    states = _workspace(2 * (groups * runs if runs > 1 else workers), plane)
    counters = np.zeros(1 + (groups if runs > 1 else 0), _WORD)

    program, words = nests.bind(terms, nest)
    words += [_period(kept), _size(kept), _period(reduced), _size(reduced), boxes, runs, count]
    words += [buffers.ctypes.data, buffers.strides[0], states.ctypes.data, states.strides[0]]
    words += [counters.ctypes.data, out.ctypes.data]
    fold = Fold(op, out.dtype, reduced_loops, spread, width)
    nests.start(program._replace(fold=fold), groups * runs, words, workers)


def _workspace(rows: int, words: int) -> Buffer:
    """Return aligned memory. Like NumPy's own buffers it is small, and no pool counts it."""
    memory = np.empty(rows * words * _WORD.itemsize + VECTOR_BYTES, np.uint8)
    return np.ndarray((rows, words), _WORD, memory, -memory.ctypes.data % VECTOR_BYTES)


def _with_sizes(axes: Sequence[_Axis]) -> list[_Axis]:
    """Fill a box from the innermost axis. Its results are consecutive, and so are their terms."""
    room = _BOX_ELEMENTS
    rooms = {False: _MOST_RESULTS, True: _BOX_ELEMENTS}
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

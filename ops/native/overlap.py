"""Writes whose target overlaps their sources, which must act as if those were copied first.

Where each row of the result needs only nearby rows of the target, as in a stencil, a tile of rows
waits in a small buffer until the tiles on both sides of it have been computed, and is then written
back. A job is a band of tiles, so all but its first and last are written while still in the cache.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ndflow.ops.native import nests
from ndflow.ops.native.nests import Formula, Nest, count_pieces
from ndflow.ops.native.program import TILES_HELD
from ndflow.storage.pool import Buffer, Pool

_TILE_BYTES = 1 << 14
_FEWEST_BANDS = 4
_LONGEST_BAND = 64


def write(formula: Formula, out: Buffer, pool: Pool) -> None:
    """Compute a formula into memory that it may read."""
    shared = [i for i, source in enumerate(formula.arrays) if _overlaps(source, out)]
    if not shared:
        nests.fill(formula, out)
        return
    extents, strides = nests.loops_of([*formula.arrays, out])
    reach = max(_reach(formula.arrays[i], strides[i], out, strides[-1], extents) for i in shared)
    rows = max(reach, count_pieces(_TILE_BYTES, out.nbytes // extents[0]))
    nest = Nest(extents, [rows, *extents[1:]], strides)
    if nest.count_tiles() >= _FEWEST_BANDS * TILES_HELD:
        _write_lagging(formula, out, nest, pool)
    else:
        scratch = pool.allocate(out.shape, out.dtype)
        nests.fill(formula, scratch)
        nests.fill(Formula((), [scratch], out.dtype), out)


def _overlaps(source: Buffer, out: Buffer) -> bool:
    """Tell whether storing one element might change another that is yet to be read."""
    if not np.may_share_memory(source, out):
        return False
    geometry = [(a.ctypes.data, a.shape, a.strides, a.itemsize) for a in (source, out)]
    return geometry[0] != geometry[1]


def _reach(
    source: Buffer,
    source_strides: Sequence[int],
    out: Buffer,
    out_strides: Sequence[int],
    extents: Sequence[int],
) -> int:
    """Return how far from a row, a step of the outermost loop, are the target's that it reads."""
    if source_strides[0] != out_strides[0]:
        return extents[0]
    source_start, source_end = _first_row(source, source_strides, extents)
    out_start, out_end = _first_row(out, out_strides, extents)
    return (max(source_end - out_start, out_end - source_start) - 1) // abs(out_strides[0])


def _first_row(array: Buffer, strides: Sequence[int], extents: Sequence[int]) -> tuple[int, int]:
    """Return the range of addresses that the inner loops cover."""
    moves = [(extent - 1) * stride for extent, stride in zip(extents[1:], strides[1:], strict=True)]
    address = array.ctypes.data
    return (
        address + sum(move for move in moves if move < 0),
        address + sum(move for move in moves if move > 0) + array.itemsize,
    )


def _write_lagging(formula: Formula, out: Buffer, nest: Nest, pool: Pool) -> None:
    tiles = nest.count_tiles()
    band = min(tiles // _FEWEST_BANDS, _LONGEST_BAND)
    bands = count_pieces(tiles, band)
    held = pool.allocate((bands * TILES_HELD, math.prod(nest.tile)), out.dtype)
    # For each tile, and one more at each end: how many of it and its neighbours are to come.
    awaited = np.full(tiles + 2, 3, np.int64)
    awaited[1] = awaited[tiles] = 2

    *sources, target = nest.strides
    packed = nests.packed_strides(nest.tile, out.itemsize)
    program, words = nests.bind(formula, nest._replace(strides=[*sources, packed]))
    write_back, more_words = nests.bind(
        Formula((), [held], out.dtype), nest._replace(strides=[packed, target]), out.ctypes.data
    )
    words += [*more_words, tiles, band, held.ctypes.data, held.strides[0], awaited.ctypes.data]
    nests.start(program._replace(write_back=write_back), bands, words, nests.workers_for(out.size))

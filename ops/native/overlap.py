"""Writes whose target overlaps their sources, which must act as if those were copied first.

Where each row of the result needs only nearby rows of the target, as in a stencil, a tile of rows
waits in a small buffer until the tiles on both sides of it have been computed, and is then written
back. A job is a band of tiles, so all but its first and last are written while still in the cache.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ndflow.ops.native import nests
from ndflow.ops.native.nests import Formula, Geometry, Launch, Nest, address_of, count_pieces
from ndflow.ops.native.program import TILES_HELD
from ndflow.storage.pool import Buffer, Pool

_TILE_BYTES = 1 << 14
_FEWEST_BANDS = 4
_LONGEST_BAND = 64


class _Lag(NamedTuple):
    launch: Launch
    tiles: int
    tile_elements: int


def write(formula: Formula, inputs: Sequence[Buffer], out: Buffer, pool: Pool) -> None:
    """Compute a formula into memory that it may read."""
    target, start = Geometry.of(out), address_of(out)
    offsets = tuple(
        (position, offset)
        for position, source in enumerate(inputs)
        if np.may_share_memory(source, out)
        and ((offset := address_of(source) - start) or formula.arrays[position] != target)
    )
    if not offsets:
        nests.fill(formula, inputs, out)
    elif lag := _plan_lag(formula, target, offsets):
        held = pool.allocate((lag.launch.jobs * TILES_HELD, lag.tile_elements), out.dtype)
        # For each tile, and one more at each end: how many of it and its neighbours are to come.
        awaited = np.full(lag.tiles + 2, 3, np.int64)
        awaited[1] = awaited[-2] = 2
        # Each of the two programs has the held tiles as one of its arrays.
        lag.launch.run([*inputs, held, held, out, awaited], nests.workers_for(out.size))
    else:
        scratch = pool.allocate(out.shape, out.dtype)
        nests.fill(formula, inputs, scratch)
        nests.fill(Formula((), (Geometry.of(scratch),), out.dtype), [scratch], out)


@functools.lru_cache(maxsize=nests.MOST_PLANS)
def _plan_lag(formula: Formula, out: Geometry, offsets: tuple[tuple[int, int], ...]) -> _Lag | None:
    """`offsets` has the inputs that overlap the target, each with its distance in bytes.

    A row is a step of the outermost loop, and a tile has as many as any row reaches over.
    """
    extents, (*sources, target) = nests.loops_of([*formula.arrays, out])
    rows = count_pieces(_TILE_BYTES, math.prod(extents[1:]) * out.dtype.itemsize)
    start, end = nests.bounds(extents[1:], target[1:], out.dtype)
    for position, offset in offsets:
        if sources[position][0] != target[0]:
            return None
        low, high = nests.bounds(extents[1:], sources[position][1:], formula.arrays[position].dtype)
        rows = max(rows, (max(offset + high - start, end - offset - low) - 1) // abs(target[0]))
    tiles, tile = count_pieces(extents[0], rows), [rows, *extents[1:]]
    band = min(tiles // _FEWEST_BANDS, _LONGEST_BAND)
    if band < TILES_HELD:
        return None
    packed = nests.packed_strides(tile, out.dtype.itemsize)
    program, words = nests.bind(formula, Nest(extents, tile, [*sources, packed]))
    copy, copy_words = nests.bind(
        Formula((), (out,), out.dtype), Nest(extents, tile, [packed, target])
    )
    words += [*copy_words, tiles, band, rows * packed[0]]
    launch = Launch(program._replace(write_back=copy), count_pieces(tiles, band), words)
    return _Lag(launch, tiles, math.prod(tile))

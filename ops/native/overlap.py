"""Writes whose target overlaps their sources, which must act as if those were copied first.

Where each row of the result needs only nearby rows of the target, as in a stencil, a tile of rows
waits in a small buffer until the tiles on both sides of it have been computed, and is then written
back. A job is a band of tiles, so all but its first and last are written while still in the cache.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from ndflow.ops.native import nests
from ndflow.ops.native.nests import (
    Allocate,
    Formula,
    Geometry,
    Launch,
    Nest,
    Pass,
    address_of,
    count_pieces,
)
from ndflow.ops.native.program import TILES_HELD, VECTOR_BYTES
from ndflow.storage.pool import Buffer

_TILE_BYTES = 1 << 14
_FEWEST_BANDS = 4
_LONGEST_BAND = 64
_FEWEST_PADDED_VECTORS = 8


def writing(
    formula: Formula, inputs: Sequence[Buffer], out: Buffer, allocate: Allocate
) -> list[Pass]:
    """Return the passes that compute a formula into memory that it may read."""
    target, start = Geometry.of(out), address_of(out)
    offsets = tuple(
        (position, offset)
        for position, source in enumerate(formula.arrays)
        if _overlaps(source, target, offset := address_of(inputs[position]) - start)
    )
    if not offsets:
        return [nests.filling(formula, inputs, out)]
    if plan := _plan_lag(formula, target, offsets):
        launch, tile = plan
        held = allocate((launch.jobs * TILES_HELD, *tile), out.dtype)
        # It is the output of the first program, and the input of the write-back.
        return [Pass(launch, [*inputs, held, held, out])]
    scratch = allocate(out.shape, out.dtype)
    copy = Formula((), (Geometry.of(scratch),), out.dtype)
    return [nests.filling(formula, inputs, scratch), nests.filling(copy, [scratch], out)]


def _overlaps(source: Geometry, out: Geometry, offset: int) -> bool:
    """Tell whether storing one element might change another that is yet to be read.

    NumPy's test lets go of the GIL, which costs 5 ms while the caller runs Python.
    """
    (low, high), (start, end) = source.bounds(), out.bounds()
    return offset + low < end and start < offset + high and (offset != 0 or source != out)


@functools.lru_cache(maxsize=nests.MOST_PLANS)
def _plan_lag(
    formula: Formula, out: Geometry, offsets: tuple[tuple[int, int], ...]
) -> tuple[Launch, list[int]] | None:
    """Return the launch and a buffer's extents, unless there would be too few tiles.

    `offsets` has the inputs that overlap the target, each with its distance in bytes.
    A row is a step of the outermost loop, and a tile has as many as any row reaches over.
    """
    extents, (*sources, target) = nests.loops_of([*formula.arrays, out])
    row = tuple(extents[1:])
    rows = count_pieces(_TILE_BYTES, math.prod(row) * out.dtype.itemsize)
    start, end = Geometry(row, target[1:], out.dtype).bounds()
    for position, offset in offsets:
        if sources[position][0] != target[0]:
            return None
        low, high = Geometry(row, sources[position][1:], formula.arrays[position].dtype).bounds()
        rows = max(rows, (max(offset + high - start, end - offset - low) - 1) // abs(target[0]))
    tiles, tile = count_pieces(extents[0], rows), [rows, *row]
    band = min(tiles // _FEWEST_BANDS, _LONGEST_BAND)
    if band < TILES_HELD:
        return None
    padded = _padded(tile, out.dtype.itemsize)
    packed = nests.packed_strides(padded, out.dtype.itemsize)
    program, words = nests.bind(formula, Nest(extents, tile, [*sources, packed]))
    copy, copy_words = nests.bind(
        Formula((), (out,), out.dtype), Nest(extents, tile, [packed, target])
    )
    words += [*copy_words, tiles, band, rows * packed[0]]
    # For each tile, and one more at each end: how many of it and its neighbours are to come.
    words += [3, 2, *[3] * (tiles - 2), 2, 3]
    foremost, _ = max(offsets, key=lambda pair: pair[1])
    trailing = tuple(position for position, _ in offsets if position != foremost)
    program = program._replace(write_back=copy, trailing=trailing)
    return Launch(program, count_pieces(tiles, band), words), padded


def _padded(tile: list[int], itemsize: int) -> list[int]:
    """Lengthen long rows to whole vectors, so that no store to a buffer straddles cache lines."""
    *outer, length = tile
    lanes = VECTOR_BYTES // itemsize
    is_long = outer and length >= _FEWEST_PADDED_VECTORS * lanes
    return [*outer, count_pieces(length, lanes) * lanes] if is_long else tile

"""The CPU's kernel of `sort`.

Where a line is cut decides the order of -0.0 and 0.0 in it. So that follows the shape and the
machine, as NumPy's own order does, and never the number of workers.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ndflow.engine._parallel import run_pieces
from ndflow.engine._settings import settings
from ndflow.storage.pool import Buffer

_LEAST_PIECE = 1 << 16  # elements
_LEAST_PART_OF_LINE = 1 << 20
_ENOUGH_PIECES = 16


def sort(source: Buffer, *, out: Buffer, axis: int, **options: Any) -> None:
    count = min(out.size // _LEAST_PIECE, _ENOUGH_PIECES)
    if count < 2:
        out[...] = source
        out.sort(axis, **options)
        return
    source, out = source.swapaxes(axis, -1), out.swapaxes(axis, -1)
    pieces = _whole_lines(out, count)
    run_pieces(np.copyto, zip(pieces, _whole_lines(source, count), strict=True), count)
    # A cut would reorder equal elements, and break up the runs that make a stable sort quick.
    may_swap = not (options["stable"] or _is_stable(options["kind"]))
    # A cut takes a few more passes than a sort's own first step, so it pays only for another core.
    enough = min(count, settings.cores) if may_swap else 0
    while len(pieces) < enough and pieces[0].shape[-1] >= 2 * _LEAST_PART_OF_LINE:
        pieces = _smaller_and_larger(pieces)
    run_pieces(lambda piece: piece.sort(**options), zip(pieces), len(pieces))


def _is_stable(kind: str | None) -> bool:
    """NumPy goes by the first letter."""
    return kind is not None and kind[0] not in "qQhH"


def _whole_lines(array: Buffer, count: int) -> list[Buffer]:
    if array.ndim == 1:
        return [array]
    axis = int(np.argmax(array.shape[:-1]))
    return np.array_split(array, min(count, array.shape[axis]), axis)


def _smaller_and_larger(pieces: list[Buffer]) -> list[Buffer]:
    """Move each line's smaller elements to its first half, and return the halves."""
    run_pieces(lambda piece: piece.partition(piece.shape[-1] // 2), zip(pieces), len(pieces))
    return [half for piece in pieces for half in np.split(piece, [piece.shape[-1] // 2], -1)]

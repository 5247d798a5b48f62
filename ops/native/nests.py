"""Loop nests over real buffers: from arrays to a `Program` and the words that it takes."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ndflow.engine._parallel import run_together
from ndflow.engine._settings import settings
from ndflow.ops.native.cache import kernel_for
from ndflow.ops.native.program import VECTOR_BYTES, Instruction, Program, Stride, merge_axes
from ndflow.storage.pool import Buffer, DType

_TILE_ELEMENTS = 1 << 15
# A helper takes about as long to arrive as this many elements take to compute.
_ELEMENTS_PER_WORKER = 1 << 17


class Formula(NamedTuple):
    """Elementwise instructions, and the arrays that they read. With none, it is its one array.

    An array that a mask picks rows from is given as its first row, and has the bytes from row to
    row in `pitches`. The numbers of the rows are then one more array, which comes last.
    """

    instructions: tuple[Instruction, ...]
    arrays: Sequence[Buffer]
    dtype: DType
    pitches: Mapping[int, int] = {}


class Nest(NamedTuple):
    extents: Sequence[int]
    tile: Sequence[int]
    strides: Sequence[Sequence[int]]  # of each input and then of the output, for each loop

    def count_tiles(self) -> int:
        return math.prod(map(count_pieces, self.extents, self.tile))


def count_pieces(extent: int, size: int) -> int:
    return -(-extent // size)


def strides_along(array: Buffer, axes: Sequence[int]) -> list[int]:
    """Return the strides that broadcast an array. `axes` count from the end."""
    return [array.strides[a] if -a <= array.ndim and array.shape[a] > 1 else 0 for a in axes]


def loops_of(arrays: Sequence[Buffer]) -> tuple[list[int], list[tuple[int, ...]]]:
    """Return the fewest loops that walk the output in memory order, and each array's strides."""
    out = arrays[-1]
    axes = sorted(range(-out.ndim, 0), key=lambda axis: -abs(out.strides[axis]))
    return merge_axes([out.shape[axis] for axis in axes], [strides_along(a, axes) for a in arrays])


def packed_strides(extents: Sequence[int], itemsize: int) -> list[int]:
    return [itemsize * math.prod(extents[axis + 1 :]) for axis in range(len(extents))]


def fill(formula: Formula, out: Buffer) -> None:
    """Compute a formula into memory that it does not read."""
    extents, strides = loops_of([*formula.arrays, out])
    nest = Nest(extents, _tile(extents), strides)
    program, words = bind(formula, nest, out.ctypes.data)
    start(program, nest.count_tiles(), words, workers_for(out.size))


def bind(formula: Formula, nest: Nest, output: int = 0) -> tuple[Program, list[int]]:
    """Return a nest's program and its words. `output` is an address, unless the kernel picks it."""
    instructions, arrays, dtype, pitches = formula
    words = [word for pair in zip(nest.extents, nest.tile, strict=True) for word in pair]
    addresses = [*(array.ctypes.data for array in arrays), output]
    for address, strides in zip(addresses, nest.strides, strict=True):
        words += [address, *strides]
    dtypes = [*(array.dtype for array in arrays), dtype]
    computed = [dtype, *(x for instruction in instructions for x in instruction.dtypes)]
    computed += dtypes[: len(arrays) - bool(pitches)]
    widest = max(4, *(x.itemsize for x in computed))
    program = Program(
        instructions,
        tuple((x, _kind(x, strides)) for x, strides in zip(dtypes, nest.strides, strict=True)),
        loops=len(nest.extents),
        width=min(VECTOR_BYTES // widest, 1 << (nest.tile[-1].bit_length() - 1)),
        gathered=tuple(pitches),
    )
    return program, [*words, *pitches.values()]


def workers_for(elements: int) -> int:
    return max(min(elements // _ELEMENTS_PER_WORKER, settings.workers_per_queue), 1)


def start(program: Program, jobs: int, words: Sequence[int], workers: int) -> None:
    """Run a kernel to its end, on at most so many workers."""
    arguments = (ctypes.c_int64 * (2 + len(words)))(0, jobs, *words)
    kernel = kernel_for(program)
    run_together(lambda: kernel(arguments), min(workers, jobs))


def _tile(extents: Sequence[int]) -> list[int]:
    """Return a tile's extents: whole inner loops, and a part of the first that does not fit."""
    tile = []
    room = _TILE_ELEMENTS
    for extent in reversed(extents):
        tile.append(min(extent, room))
        room = max(room // extent, 1)
    return tile[::-1]


def _kind(dtype: DType, strides: Sequence[int]) -> Stride:
    if strides[-1] == 0:
        return Stride.REPEATED if any(strides) else Stride.CONSTANT
    return Stride.CONTIGUOUS if strides[-1] == dtype.itemsize else Stride.SCATTERED

"""Loop nests: from the geometry of some arrays to a `Program` and the words that it takes.

Working that out takes as long as a kernel on a million elements. So it never looks at an address,
and can be remembered.
"""

from __future__ import annotations

import ctypes
import functools
import math
from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from ndflow.engine._parallel import run_together
from ndflow.engine._settings import settings
from ndflow.ops.native.cache import kernel_for
from ndflow.ops.native.functions import BY_LANE
from ndflow.ops.native.program import VECTOR_BYTES, Instruction, Program, Stride, merge_axes
from ndflow.storage.pool import Buffer, DType

Allocate: TypeAlias = Callable[[tuple[int, ...], DType], Buffer]

MOST_PLANS = 256  # of each kind, that are remembered

_TILE_ELEMENTS = 1 << 15
# A helper takes about as long to arrive as this many elements take to compute.
_ELEMENTS_PER_WORKER = 1 << 17
# Roughly, in nanoseconds: for a byte of an array or of a plain instruction, for one of a function
# of floats such as `tanh`, and for an element that is handled by itself.
_PER_BYTE, _PER_FUNCTION_BYTE, _PER_LANE = 0.01, 0.15, 10


class Geometry(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType

    @staticmethod
    def of(array: Buffer) -> Geometry:
        return Geometry(array.shape, array.strides, array.dtype)

    @functools.lru_cache(maxsize=MOST_PLANS)  # noqa: B019 - a geometry is only numbers
    def bounds(self) -> tuple[int, int]:
        """Return the range of bytes that holds it, counted from its first element."""
        moves = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        back, forth = sum(min(move, 0) for move in moves), sum(max(move, 0) for move in moves)
        return back, forth + self.dtype.itemsize

    def strides_along(self, axes: Sequence[int]) -> list[int]:
        """Return the strides that broadcast it. `axes` count from the end."""
        shape, strides, _ = self
        return [strides[axis] if -axis <= len(shape) and shape[axis] > 1 else 0 for axis in axes]


class Formula(NamedTuple):
    """Elementwise instructions, and the arrays that they read. With none, it is its one array.

    A mask picks the rows of the first `gathered` arrays. Each of those is given as its first row,
    and the numbers of the rows are one more array, which comes last.
    """

    instructions: tuple[Instruction, ...]
    arrays: tuple[Geometry, ...]
    dtype: DType
    gathered: int = 0


class Nest(NamedTuple):
    extents: Sequence[int]
    tile: Sequence[int]
    strides: Sequence[Sequence[int]]  # of each input and then of the output, for each loop

    def count_tiles(self) -> int:
        return math.prod(map(count_pieces, self.extents, self.tile))


class Launch:
    """A kernel's last `words` may be counters, of which each run gets a fresh copy."""

    def __init__(self, program: Program, jobs: int, words: Sequence[int]) -> None:
        self.program, self.jobs = program, jobs
        self._words = array("q", [0, jobs, 3 + len(words), *words])

    @functools.cached_property
    def nanoseconds_per_element(self) -> float:
        total = 0.0
        for dtype, stride in self.program.arrays:
            total += _PER_LANE if stride is Stride.SCATTERED else _PER_BYTE * dtype.itemsize
        for op, _, dtypes in self.program.instructions:
            per_byte = _PER_FUNCTION_BYTE if op.native_kinds == "f" else _PER_BYTE
            total += _PER_LANE if op in BY_LANE else per_byte * dtypes[-1].itemsize
        return total

    def words_for(self, arrays: Sequence[Buffer]) -> array[int]:
        return self._words + array("q", map(address_of, arrays))

    def run(self, arrays: Sequence[Buffer], workers: int) -> None:
        """Run the kernel to its end, on at most so many workers."""
        arguments = (ctypes.c_int64 * 1).from_buffer(self.words_for(arrays))
        kernel = kernel_for(self.program)
        run_together(lambda: kernel(arguments), min(workers, self.jobs))


class Pass(NamedTuple):
    """A launch with its arrays, of which it fills the last."""

    launch: Launch
    arrays: Sequence[Buffer]

    @property
    def workers(self) -> int:
        return min(workers_for(self.arrays[-1].size), self.launch.jobs)

    def nanoseconds(self) -> float:
        return self.launch.nanoseconds_per_element * self.arrays[-1].size / self.workers

    def run(self) -> None:
        self.launch.run(self.arrays, self.workers)


def address_of(buffer: Buffer) -> int:
    return buffer.ctypes.data


def count_pieces(extent: int, size: int) -> int:
    return -(-extent // size)


def loops_of(arrays: Sequence[Geometry]) -> tuple[list[int], list[tuple[int, ...]]]:
    """Return the fewest loops that walk the output in memory order, and each array's strides."""
    out = arrays[-1]
    axes = sorted(range(-len(out.shape), 0), key=lambda axis: -abs(out.strides[axis]))
    return merge_axes([out.shape[axis] for axis in axes], [x.strides_along(axes) for x in arrays])


def packed_strides(extents: Sequence[int], itemsize: int) -> list[int]:
    return [itemsize * math.prod(extents[axis + 1 :]) for axis in range(len(extents))]


def filling(formula: Formula, inputs: Sequence[Buffer], out: Buffer) -> Pass:
    """Return the pass that computes a formula into memory that it does not read."""
    return Pass(_plan_fill(formula, Geometry.of(out)), [*inputs, out])


@functools.lru_cache(maxsize=MOST_PLANS)
def _plan_fill(formula: Formula, out: Geometry) -> Launch:
    extents, strides = loops_of([*formula.arrays, out])
    nest = Nest(extents, _tile(extents), strides)
    program, words = bind(formula, nest)
    return Launch(program, nest.count_tiles(), words)


def bind(formula: Formula, nest: Nest) -> tuple[Program, list[int]]:
    """Return a nest's program and its words."""
    instructions, arrays, dtype, gathered = formula
    words = [word for pair in zip(nest.extents, nest.tile, strict=True) for word in pair]
    words += [stride for strides in nest.strides for stride in strides]
    words += [geometry.strides[0] for geometry in arrays[:gathered]]
    dtypes = [*(geometry.dtype for geometry in arrays), dtype]
    computed = [dtype, *(x for instruction in instructions for x in instruction.dtypes)]
    computed += dtypes[: len(arrays) - bool(gathered)]
    widest = max(4, *(x.itemsize for x in computed))
    program = Program(
        instructions,
        tuple((x, _kind(x, strides)) for x, strides in zip(dtypes, nest.strides, strict=True)),
        loops=len(nest.extents),
        width=min(VECTOR_BYTES // widest, 1 << (nest.tile[-1].bit_length() - 1)),
        gathered=gathered,
    )
    return program, words


def workers_for(elements: int) -> int:
    return max(min(elements // _ELEMENTS_PER_WORKER, settings.workers_per_queue), 1)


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

"""What a native kernel depends on. Sizes, strides and scalar values are its arguments instead."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple

from ndflow.ops.graph import Graph, remembered
from ndflow.ops.registry import ElementwiseOp, Op
from ndflow.storage.pool import DType

VECTOR_BYTES = 64
GATE_CLOSED = 1  # the lowest bit of a gate: see `relay`
TILES_HELD = 3  # by each band of a write that overlaps its sources


class Stride(enum.Enum):
    """How an array's elements follow each other along the innermost loop."""

    CONSTANT = enum.auto()  # one element serves all the loops
    REPEATED = enum.auto()
    CONTIGUOUS = enum.auto()
    SCATTERED = enum.auto()


class Instruction(NamedTuple):
    op: ElementwiseOp
    sources: tuple[int, ...]  # Registers: first the inputs, then each instruction's result.
    dtypes: tuple[DType, ...]  # that the sources are converted to


@remembered
def instructions_of(graph: Graph) -> tuple[Instruction, ...]:
    """Return a graph of elementwise ops as instructions. The last gives its output."""
    registers = {slot: register for register, slot in enumerate(graph.inputs)}
    instructions = []
    for call, inputs, (output,) in graph.nodes:
        assert isinstance(call.op, ElementwiseOp)
        dtypes = call.op.promote(*(graph.types[slot].dtype for slot in inputs), **call.attributes)
        instructions.append(Instruction(call.op, tuple(registers[slot] for slot in inputs), dtypes))
        registers[output] = len(registers)
    return tuple(instructions)


def merge_axes(
    shape: Sequence[int], strides: Sequence[Sequence[int]]
) -> tuple[list[int], list[tuple[int, ...]]]:
    """Return the fewest loops, but at least one, that walk some arrays, and each one's strides."""
    loops: list[tuple[int, list[int]]] = []
    for extent, *steps in zip(shape, *strides, strict=True):
        if extent == 1:
            continue
        if loops and loops[-1][1] == [extent * step for step in steps]:
            extent *= loops.pop()[0]
        loops.append((extent, steps))
    extents, by_loop = zip(*loops or [(1, [0] * len(strides))], strict=True)
    return list(extents), list(zip(*by_loop, strict=True))


class Spread(enum.Enum):
    """What the lanes of a reduction's vector are."""

    TERMS = enum.auto()  # of one result
    RESULTS = enum.auto()
    STRIDED_RESULTS = enum.auto()  # whose terms are side by side


class Fold(NamedTuple):
    op: Op
    dtype: DType  # of the result
    reduced: tuple[bool, ...]  # For each loop: whether its tiles have the same results.
    spread: Spread
    width: int


class Program(NamedTuple):
    """A kernel's arguments are one array of int64:

    - the next job to take, which the threads increment, the number of jobs, and where the
      addresses begin;
    - for each loop, its extent and the extent of a tile;
    - for each array and each loop, the stride in bytes;
    - for each gathered array, the bytes from row to row;
    - the words of the write-back, which `overlap` gives, or of the fold, which `reduction` gives;
    - the address of each array, and then those of the write-back or the fold.
    """

    instructions: tuple[Instruction, ...]
    arrays: tuple[tuple[DType, Stride], ...]  # the inputs, then the output
    loops: int
    width: int  # of a vector, in elements
    gathered: int = 0  # The rows of so many first inputs are picked by the last input.
    # With one of these, the output is a buffer for one tile, which is then copied or reduced.
    write_back: Program | None = None
    fold: Fold | None = None
    trailing: tuple[int, ...] = ()  # inputs whose memory another has just brought into the cache


class RelayProgram(NamedTuple):
    """Its words are the number of kernels, and then each one's address, words and gate."""


class Epilogue(NamedTuple):
    """Elementwise ops on a convolution's result, which is register 0. The operands follow it."""

    # Each has an element for each of the result's, or one repeated for each filter, or just one.
    operands: tuple[Stride, ...] = ()
    instructions: tuple[Instruction, ...] = ()


class CorrelationProgram(NamedTuple):
    """See `correlation`."""

    dtype: DType
    lanes: int
    filters: int  # in a tile
    stride: int  # along a row
    epilogue: Epilogue


class Pooling(NamedTuple):
    op: ElementwiseOp  # that combines two terms
    fill: float  # of the padding


class PlaneProgram(NamedTuple):
    """See `planes`. Unless it is a pooling, each channel has a filter."""

    dtype: DType
    lanes: int
    size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    pooling: Pooling | None
    epilogue: Epilogue

"""What a native kernel depends on. Sizes, strides and scalar values are its arguments instead."""

from __future__ import annotations

import enum
from typing import NamedTuple

from ndflow.ops.graph import Graph
from ndflow.ops.registry import ElementwiseOp
from ndflow.storage.pool import DType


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


class Program(NamedTuple):
    """A kernel's arguments are one array of int64:

    - the next tile to take, which the threads increment, and the number of tiles;
    - for each loop, its extent and the extent of a tile;
    - for each array, its address and, for each loop, its stride in bytes.
    """

    instructions: tuple[Instruction, ...]
    arrays: tuple[tuple[DType, Stride], ...]  # the inputs, then the output
    loops: int
    width: int  # of a vector, in elements

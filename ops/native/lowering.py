"""Lowering a `Program` to LLVM IR: nested loops over tiles, with a vector loop innermost."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from ndflow.ops.native.lanes import Lanes
from ndflow.ops.native.memory import INDEX, Function
from ndflow.ops.native.program import Program, Stride


def lower(program: Program) -> str:
    function = Function()
    _Lowering(program, function).emit()
    return str(function.module)


class _Lowering:
    def __init__(self, program: Program, function: Function) -> None:
        self._program, self._function, self._builder = program, function, function.builder
        positions = itertools.count(1)
        words = map(function.word, positions)
        self._tiles = next(words)
        self._extents = [(next(words), next(words)) for _ in range(program.loops)]
        self._addresses, self._strides = [], []
        for _ in program.arrays:
            self._addresses.append(function.pointer(next(positions)))
            self._strides.append([next(words) for _ in range(program.loops)])
        # Loaded once: LLVM cannot know that the stores leave them alone.
        self._constants = {
            array: function.load_element(self._addresses[array], dtype)
            for array, (dtype, stride) in enumerate(program.arrays)
            if stride is Stride.CONSTANT
        }

    def emit(self) -> None:
        builder, width = self._builder, self._program.width
        take, work, finish = (builder.append_basic_block() for _ in range(3))
        builder.branch(take)
        builder.position_at_end(take)
        tile = builder.atomic_rmw("add", self._function.words, INDEX(1), "monotonic")
        builder.cbranch(builder.icmp_signed("<", tile, self._tiles), work, finish)

        builder.position_at_end(work)
        *outer, (start, stop) = self._ranges(tile)
        with ExitStack() as nest:
            rows = self._addresses
            for loop, bounds in enumerate(outer):
                index = nest.enter_context(self._function.loop(*bounds, 1))
                rows = [
                    self._function.advance(row, index, strides[loop])
                    for row, strides in zip(rows, self._strides, strict=True)
                ]
            if width > 1:
                tail = builder.sub(stop, builder.urem(builder.sub(stop, start), INDEX(width)))
                with self._function.loop(start, tail, width) as index:
                    self._body(rows, index, width)
                start = tail
            with self._function.loop(start, stop, 1) as index:
                self._body(rows, index, 1)
        builder.branch(take)

        builder.position_at_end(finish)
        builder.ret_void()

    def _ranges(self, tile: Any) -> list[tuple[Any, Any]]:
        """Return the range of each loop within a tile. Tiles are numbered in row-major order."""
        builder = self._builder
        ranges = []
        for extent, size in reversed(self._extents):
            count = builder.udiv(builder.add(extent, builder.sub(size, INDEX(1))), size)
            start = builder.mul(builder.urem(tile, count), size)
            stop = builder.add(start, size)
            ranges.append(
                (start, builder.select(builder.icmp_signed("<", stop, extent), stop, extent))
            )
            tile = builder.udiv(tile, count)
        return ranges[::-1]

    def _body(self, rows: Sequence[Any], index: Any, width: int) -> None:
        output = len(rows) - 1
        registers = [self._load(array, rows[array], index, width) for array in range(output)]
        for op, sources, dtypes in self._program.instructions:
            assert op.lanes is not None
            pairs = zip(sources, dtypes, strict=True)
            registers.append(
                op.lanes(*(registers[source].astype(dtype) for source, dtype in pairs))
            )
        result = registers[-1]
        if result.is_float:
            # Which NaN an instruction gives depends on how LLVM arranged its operands.
            result = result.is_nan().select(math.nan, result)
        address, kind, stride = self._locate(output, rows[output], index)
        self._function.store(address, result.astype(self._program.arrays[output][0]), kind, stride)

    def _load(self, array: int, row: Any, index: Any, width: int) -> Lanes:
        dtype = self._program.arrays[array][0]
        if array in self._constants:
            return self._function.repeat(self._constants[array], dtype, width)
        address, kind, stride = self._locate(array, row, index)
        return self._function.load(address, dtype, kind, stride, width)

    def _locate(self, array: int, row: Any, index: Any) -> tuple[Any, Stride, Any]:
        dtype, kind = self._program.arrays[array]
        stride = self._strides[array][-1]
        if kind is not Stride.SCATTERED:
            stride = INDEX(dtype.itemsize if kind is Stride.CONTIGUOUS else 0)
        return self._function.advance(row, index, stride), kind, stride

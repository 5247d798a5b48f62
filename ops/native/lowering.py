"""Lowering a `Program` to LLVM IR: nested loops over tiles, with a vector loop innermost."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from llvmlite import ir

from ndflow.ops.native.lanes import Lanes, element_type
from ndflow.ops.native.program import Program, Stride
from ndflow.storage.pool import DType

ENTRY = "kernel"

_INDEX = ir.IntType(64)
_LANE = ir.IntType(32)
_BYTE = np.dtype(np.uint8)


def lower(program: Program) -> str:
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [ir.PointerType()]), ENTRY)
    _Lowering(program, ir.IRBuilder(function.append_basic_block()), function.args[0]).emit()
    return str(module)


def _in_memory(dtype: DType) -> DType:
    return _BYTE if dtype.kind == "b" else dtype


class _Lowering:
    def __init__(self, program: Program, builder: Any, arguments: Any) -> None:
        self._program = program
        self._builder = builder
        self._next_tile = arguments
        words = (
            builder.load(builder.gep(arguments, [_INDEX(i)], source_etype=_INDEX), typ=_INDEX)
            for i in itertools.count(1)
        )
        self._tiles = next(words)
        self._extents = [(next(words), next(words)) for _ in range(program.loops)]
        self._addresses, self._strides = [], []
        for _ in program.arrays:
            self._addresses.append(builder.inttoptr(next(words), ir.PointerType()))
            self._strides.append([next(words) for _ in range(program.loops)])
        # Loaded once: LLVM cannot know that the stores leave them alone.
        self._constants = {
            array: self._load_element(array, self._addresses[array])
            for array, (_, stride) in enumerate(program.arrays)
            if stride is Stride.CONSTANT
        }

    def emit(self) -> None:
        builder, width = self._builder, self._program.width
        take, work, finish = (builder.append_basic_block() for _ in range(3))
        builder.branch(take)
        builder.position_at_end(take)
        tile = builder.atomic_rmw("add", self._next_tile, _INDEX(1), "monotonic")
        builder.cbranch(builder.icmp_signed("<", tile, self._tiles), work, finish)

        builder.position_at_end(work)
        *outer, (start, stop) = self._ranges(tile)
        with ExitStack() as nest:
            rows = self._addresses
            for loop, bounds in enumerate(outer):
                index = nest.enter_context(self._loop(*bounds, 1))
                rows = [
                    self._advance(row, index, strides[loop])
                    for row, strides in zip(rows, self._strides, strict=True)
                ]
            if width > 1:
                tail = builder.sub(stop, builder.urem(builder.sub(stop, start), _INDEX(width)))
                with self._loop(start, tail, width) as index:
                    self._body(rows, index, width)
                start = tail
            with self._loop(start, stop, 1) as index:
                self._body(rows, index, 1)
        builder.branch(take)

        builder.position_at_end(finish)
        builder.ret_void()

    def _ranges(self, tile: Any) -> list[tuple[Any, Any]]:
        """Return the range of each loop within a tile. Tiles are numbered in row-major order."""
        builder = self._builder
        ranges = []
        for extent, size in reversed(self._extents):
            count = builder.udiv(builder.add(extent, builder.sub(size, _INDEX(1))), size)
            start = builder.mul(builder.urem(tile, count), size)
            stop = builder.add(start, size)
            ranges.append(
                (start, builder.select(builder.icmp_signed("<", stop, extent), stop, extent))
            )
            tile = builder.udiv(tile, count)
        return ranges[::-1]

    @contextmanager
    def _loop(self, start: Any, stop: Any, step: int) -> Iterator[Any]:
        builder = self._builder
        before = builder.block
        body, after = builder.append_basic_block(), builder.append_basic_block()
        builder.cbranch(builder.icmp_signed("<", start, stop), body, after)
        builder.position_at_end(body)
        index = builder.phi(_INDEX)
        index.add_incoming(start, before)
        yield index
        following = builder.add(index, _INDEX(step))
        index.add_incoming(following, builder.block)
        builder.cbranch(builder.icmp_signed("<", following, stop), body, after)
        builder.position_at_end(after)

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
        self._store(output, rows[output], index, result)

    def _load(self, array: int, row: Any, index: Any, width: int) -> Lanes:
        builder = self._builder
        dtype, stride = self._program.arrays[array]
        vector = ir.VectorType(element_type(_in_memory(dtype)), width)
        if stride is Stride.CONTIGUOUS:
            address = self._advance(row, index, _INDEX(dtype.itemsize))
            value = builder.load(address, align=1, typ=vector)
        elif stride is Stride.SCATTERED:
            value = vector(ir.Undefined)
            for lane, address in enumerate(self._lane_addresses(array, row, index, width)):
                value = builder.insert_element(
                    value, self._load_element(array, address), _LANE(lane)
                )
        else:
            element = self._constants.get(array) or self._load_element(array, row)
            value = builder.insert_element(vector(ir.Undefined), element, _LANE(0))
            value = builder.shuffle_vector(value, value, ir.VectorType(_LANE, width)([0] * width))
        return Lanes(builder, value, _in_memory(dtype)).astype(dtype)

    def _store(self, array: int, row: Any, index: Any, result: Lanes) -> None:
        builder = self._builder
        dtype, stride = self._program.arrays[array]
        value = result.astype(_in_memory(dtype)).value
        if stride is Stride.CONTIGUOUS:
            builder.store(value, self._advance(row, index, _INDEX(dtype.itemsize)), align=1)
            return
        for lane, address in enumerate(self._lane_addresses(array, row, index, value.type.count)):
            builder.store(builder.extract_element(value, _LANE(lane)), address, align=1)

    def _load_element(self, array: int, address: Any) -> Any:
        dtype = _in_memory(self._program.arrays[array][0])
        return self._builder.load(address, align=1, typ=element_type(dtype))

    def _lane_addresses(self, array: int, row: Any, index: Any, width: int) -> list[Any]:
        stride = self._strides[array][-1]
        first = self._advance(row, index, stride)
        return [self._advance(first, _INDEX(lane), stride) for lane in range(width)]

    def _advance(self, address: Any, count: Any, stride: Any) -> Any:
        offset = self._builder.mul(count, stride)
        return self._builder.gep(address, [offset], source_etype=ir.IntType(8))

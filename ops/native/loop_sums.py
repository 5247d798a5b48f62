"""The statements of a `Routine` that combine many terms, products and reductions, in LLVM IR."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from ndflow.ops.loops.numbers import INTEGER
from ndflow.ops.loops.statements import (
    Fold,
    Place,
)
from ndflow.ops.native import folds
from ndflow.ops.native.cursors import Cursor, Walker
from ndflow.ops.native.lanes import Lanes
from ndflow.ops.native.memory import INDEX
from ndflow.ops.native.panels import tile_of
from ndflow.ops.native.program import VECTOR_BYTES, merge_axes

# A product adds this many terms in turn, and then adds such sums, which keeps rounding small.
_RUN = 256
_STREAMS = 8  # rows of a large matrix, read side by side
_LANES = 8  # of the float64 that a sum is kept in


def fold(walker: Walker, statement: Fold) -> None:
    target, source, _ = statement
    rank = len(target.shape)
    extents, (strides,) = merge_axes(source.shape[rank:], [walker.strides(source)[rank:]])
    if strides == (source.dtype.itemsize,) and extents[0] >= 2 * _LANES:
        for (out, first), _ in walker.vectors(target.shape, [target, source], width=1):
            walker.store(
                out, _along_terms(walker, statement, first._replace(strides=strides), *extents)
            )
        return
    for (out, first), width in walker.vectors(target.shape, [target, source], _LANES):
        walker.store(out, _across_results(walker, statement, first, width, extents, strides))


def _across_results(
    walker: Walker,
    statement: Fold,
    first: Cursor,
    width: int,
    extents: Sequence[int],
    strides: Sequence[int],
) -> Lanes:
    """Each lane has a result of its own."""
    builder, count = walker.builder, math.prod(extents)

    def term(number: Any) -> Lanes:
        address = first.address
        for axis in reversed(range(len(extents))):
            extent = INDEX(extents[axis])
            index = builder.urem(number, extent) if axis else number
            address = walker.moved(address, strides[axis], index)
            number = builder.udiv(number, extent) if axis else None
        return walker.load(first._replace(address=address), width)

    rule = folds.rule_of(statement.op, term(INDEX(0)), statement.target.dtype, count)

    def step(number: Any, state: list[Lanes]) -> list[Lanes]:
        return rule.step(term(number), walker.function.repeat(number, INTEGER, width), *state)

    return rule.finish(*walker.carry(1, count, rule.start, step))


def _along_terms(walker: Walker, statement: Fold, first: Cursor, count: int) -> Lanes:
    """The lanes share one result's terms, which lie side by side."""
    builder, (target, source, op) = walker.builder, statement
    nothing = walker.constant(folds.neutral(op, source.dtype), source.dtype, _LANES)
    rule = folds.rule_of(op, nothing, target.dtype, count)

    def step(start: Any, state: list[Lanes]) -> list[Lanes]:
        width = state[0].value.type.count
        offsets = Lanes(builder, ir.VectorType(INDEX, width)([*range(width)]), INTEGER)
        positions = walker.function.repeat(start, INTEGER, width) + offsets
        return rule.step(walker.load(walker.at(first, start), width), positions, *state)

    whole = count // _LANES
    state = walker.carry(0, whole, rule.start, lambda i, x: step(builder.mul(i, INDEX(_LANES)), x))
    while (half := state[0].value.type.count // 2) > 0:
        state = rule.merge(*([x.part(start, half) for x in state] for start in (0, half)))
    return rule.finish(*walker.carry(whole * _LANES, count, state, step))


def product(walker: Walker, target: Place, left: Place, right: Place) -> None:
    (stack, rows, columns), (height, width) = target.shape, tile_of(target)
    out, a, b = map(walker.cursor, (target, left, right))
    with walker.loop(stack) as layer:
        if stack > 1:  # To and fro, so that a step begins with what the last one left in the cache.
            is_odd = walker.builder.trunc(walker.turn, ir.IntType(1))
            layer = walker.builder.select(
                is_odd, walker.builder.sub(INDEX(stack - 1), layer), layer
            )
        for column, lanes in walker.pieces(columns, width):
            for row, count in walker.pieces(rows, height):
                sums = _tile(
                    walker,
                    walker.at(a, layer, row),
                    walker.at(b, layer, None, column),
                    left.shape[2],
                    [walker.constant(0, left.dtype, lanes)] * count,
                )
                corner = walker.at(out, layer, row, column)
                for number, total in enumerate(sums):
                    walker.store(walker.at(corner, None, INDEX(number)), total)


def streamed_product(walker: Walker, target: Place, left: Place, right: Place) -> None:
    """Add a few rows of the right factor at a time to the target, which stays in the cache."""
    stack, rows, columns = target.shape
    out, a, b = map(walker.cursor, (target, left, right))
    width = VECTOR_BYTES // target.dtype.itemsize

    def sweep(layer: Any, k: Any, count: int, *, is_first: bool) -> None:
        starts = [walker.at(walker.at(a, layer, INDEX(row)), None, None, k) for row in range(rows)]
        for column, lanes in walker.pieces(columns, width):
            corner = walker.at(b, layer, k, column)
            terms = [walker.load(walker.at(corner, None, INDEX(i)), lanes) for i in range(count)]
            for i in range(count):  # The processor would not foresee the next sweep's rows.
                walker.function.prefetch(walker.at(corner, None, INDEX(count + i)).address)
            for row, start in enumerate(starts):
                place = walker.at(out, layer, INDEX(row), column)
                total = walker.constant(0, left.dtype, lanes)
                for i, term in enumerate(terms):
                    factor = walker.at(start, None, None, INDEX(i))._replace(strides=())
                    total = _add_product(walker.load(factor, lanes), term, total)
                walker.store(place, total if is_first else walker.load(place, lanes) + total)

    count = left.shape[2]
    first = count % _STREAMS or _STREAMS
    with walker.loop(stack) as layer:
        sweep(layer, INDEX(0), first, is_first=True)
        if count > first:
            with walker.loop(count - first, _STREAMS) as k:
                sweep(layer, walker.builder.add(k, INDEX(first)), _STREAMS, is_first=False)


def _add_product(a: Lanes, b: Lanes, total: Lanes) -> Lanes:
    return a.multiply_add(b, total) if a.is_float else a * b + total


def _tile(walker: Walker, a: Cursor, b: Cursor, count: int, zeros: list[Lanes]) -> list[Lanes]:
    """Return the sums of `count` terms, as a vector for each row of the tile."""
    rows, width, size = len(zeros), zeros[0].value.type.count, 1
    while size * _RUN < count:
        size *= _RUN

    def add_run(number: Any, sums: list[Lanes], length: int = size) -> list[Lanes]:
        k = walker.builder.mul(number, INDEX(size))
        run = _tile(walker, walker.at(a, None, None, k), walker.at(b, None, k), length, zeros)
        return [total + part for total, part in zip(sums, run, strict=True)]

    def step(k: Any, sums: list[Lanes]) -> list[Lanes]:
        row = walker.load(walker.at(b, None, k), width)
        starts = (walker.at(a, None, INDEX(number), k) for number in range(rows))
        factors = (walker.load(start._replace(strides=()), width) for start in starts)
        pairs = zip(factors, sums, strict=True)
        return [_add_product(x, row, total) for x, total in pairs]

    sums = walker.carry(0, count // size, zeros, step if size == 1 else add_run)
    return add_run(INDEX(count // size), sums, count % size) if count % size else sums

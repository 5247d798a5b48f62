"""Lowering a loop's `Routine` to LLVM IR. Shapes and strides are constants in it.

The words that the kernel takes are the first step, the end of the steps, whether to run the
prologue, and the addresses of the report, of the temporaries and of each argument.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from llvmlite import ir

from ndflow.ops.loops.numbers import BOOL, INTEGER
from ndflow.ops.loops.statements import (
    STEP,
    Apply,
    Block,
    Branch,
    Constant,
    Expression,
    Fold,
    Guard,
    Map,
    Place,
    Product,
    Repeat,
    Routine,
    Test,
    places_in,
    scratch_offsets,
    terms,
)
from ndflow.ops.native import folds
from ndflow.ops.native.functions import lanes_in_loop
from ndflow.ops.native.lanes import Lanes, element_type
from ndflow.ops.native.memory import INDEX, Function
from ndflow.ops.native.panels import tile_of
from ndflow.ops.native.program import VECTOR_BYTES, Stride, merge_axes
from ndflow.storage.pool import DType

# A product adds this many terms in turn, and then adds such sums, which keeps rounding small.
_RUN = 256


class _Cursor(NamedTuple):
    """An address, with a stride in bytes for each of the loops that are yet to move it."""

    address: Any
    strides: Sequence[int]
    dtype: DType


def lower(routine: Routine) -> str:
    function = Function()
    _Lowering(routine, function).emit()
    return str(function.module)


class _Lowering:
    def __init__(self, routine: Routine, function: Function) -> None:
        self._routine, self._function, self._builder = routine, function, function.builder
        self._report, scratch = function.pointer(3), function.pointer(4)
        self._memories = {
            memory: function.pointer(5 + memory) for memory in range(routine.arguments)
        }
        for memory, offset in scratch_offsets(routine, VECTOR_BYTES)[0].items():
            self._memories[memory] = self._moved(scratch, offset)

    def emit(self) -> None:
        function, builder = self._function, self._builder
        with builder.if_then(builder.icmp_signed("!=", function.word(2), INDEX(0))):
            self._block(self._routine.prologue)
        last = function.word(1)
        with function.loop(function.word(0), last) as self._step:
            self._block(self._routine.step)
        self._finish(last)

    def _finish(self, steps: Any, check: int = 0) -> None:
        self._builder.store(steps, self._report, align=1)
        self._builder.store(INDEX(check), self._moved(self._report, 8), align=1)
        self._builder.ret_void()

    def _block(self, block: Block) -> None:
        builder = self._builder
        for statement in block:
            match statement:
                case Map():
                    self._map(*statement)
                case Product():
                    self._product(*statement)
                case Fold():
                    self._fold(statement)
                case Guard(condition, check, values):
                    with builder.if_then(self._truth(condition), likely=False):
                        for position, place in enumerate(values, start=2):
                            word = _Cursor(self._moved(self._report, 8 * position), (), place.dtype)
                            self._store(word, self._load(self._cursor(place), 1))
                        self._finish(self._step, check)
                case Test(condition):
                    with builder.if_then(builder.not_(self._truth(condition)), likely=False):
                        self._finish(self._step)
                case Branch(condition, blocks):
                    with builder.if_else(self._truth(condition)) as arms:
                        for arm, branch in zip(arms, blocks, strict=True):
                            with arm:
                                self._block(branch)
                case Repeat(counter, times, (body,)):
                    with self._function.loop(INDEX(0), INDEX(times)) as index:
                        builder.store(index, self._memories[counter.memory], align=1)
                        self._block(body)

    # Statements.

    def _map(self, target: Place, value: Expression) -> None:
        places = list(dict.fromkeys([*places_in(value), target]))
        widest = max(term.dtype.itemsize for term in (target, *terms(value)))
        for cursors, width in self._vectors(target.shape, places, widest):
            by_place = dict(zip(places, cursors, strict=True))
            result = self._value(value, by_place, width).astype(target.dtype)
            self._store(by_place[target], result)

    def _fold(self, statement: Fold) -> None:
        target, source, op = statement
        rank = len(target.shape)
        extents, (strides,) = merge_axes(source.shape[rank:], [self._strides(source)[rank:]])
        for (out, first), width in self._vectors(target.shape, [target, source], 8):

            def term(number: Any, first: _Cursor = first, width: int = width) -> Lanes:
                address = first.address
                for axis in reversed(range(len(extents))):
                    extent = INDEX(extents[axis])
                    index = self._builder.urem(number, extent) if axis else number
                    address = self._moved(address, strides[axis], index)
                    number = self._builder.udiv(number, extent) if axis else None
                return self._load(first._replace(address=address), width)

            rule = folds.rule_of(op, term(INDEX(0)), target.dtype, math.prod(extents))

            def step(number: Any, state: list[Lanes], rule: Any = rule, term: Any = term) -> Any:
                position = self._function.repeat(number, INTEGER, state[0].value.type.count)
                return rule.step(term(number), position, *state)

            self._store(out, rule.finish(*self._carry(1, math.prod(extents), rule.start, step)))

    def _product(self, target: Place, left: Place, right: Place) -> None:
        (stack, rows, columns), (height, width) = target.shape, tile_of(target)
        out, a, b = map(self._cursor, (target, left, right))
        with self._loop(stack) as layer:
            for column, lanes in self._pieces(columns, width):
                for row, count in self._pieces(rows, height):
                    sums = self._tile(
                        self._at(a, layer, row),
                        self._at(b, layer, None, column),
                        left.shape[2],
                        [self._constant(0, left.dtype, lanes)] * count,
                    )
                    corner = self._at(out, layer, row, column)
                    for number, total in enumerate(sums):
                        self._store(self._at(corner, None, INDEX(number)), total)

    def _tile(self, a: _Cursor, b: _Cursor, count: int, zeros: list[Lanes]) -> list[Lanes]:
        """Return the sums of `count` terms, as a vector for each row of the tile."""
        rows, width, size = len(zeros), zeros[0].value.type.count, 1
        while size * _RUN < count:
            size *= _RUN

        def add_run(number: Any, sums: list[Lanes], length: int = size) -> list[Lanes]:
            k = self._builder.mul(number, INDEX(size))
            run = self._tile(self._at(a, None, None, k), self._at(b, None, k), length, zeros)
            return [total + part for total, part in zip(sums, run, strict=True)]

        def step(k: Any, sums: list[Lanes]) -> list[Lanes]:
            row = self._load(self._at(b, None, k), width)
            starts = (self._at(a, None, INDEX(number), k) for number in range(rows))
            factors = (self._load(start._replace(strides=()), width) for start in starts)
            pairs = zip(factors, sums, strict=True)
            return [
                x.multiply_add(row, total) if x.is_float else x * row + total for x, total in pairs
            ]

        sums = self._carry(0, count // size, zeros, step if size == 1 else add_run)
        return add_run(INDEX(count // size), sums, count % size) if count % size else sums

    # Expressions.

    def _truth(self, condition: Expression) -> Any:
        cursors = {place: self._cursor(place) for place in places_in(condition)}
        truth = self._value(condition, cursors, 1).astype(BOOL)
        return self._builder.extract_element(truth.value, INDEX(0))

    def _value(self, value: Expression, cursors: dict[Place, _Cursor], width: int) -> Lanes:
        match value:
            case Constant(number, dtype):
                return self._constant(number, dtype, width)
            case Apply(op, operands, computed):
                pairs = zip(operands, computed, strict=True)
                function, _ = lanes_in_loop(op)
                assert function is not None
                return function(*[self._value(x, cursors, width).astype(to) for x, to in pairs])
        return self._load(cursors[value], width)

    def _constant(self, number: int, dtype: DType, width: int) -> Lanes:
        return Lanes(
            self._builder, ir.VectorType(element_type(dtype), width)(None), dtype
        ).constant(number)

    # Loops.

    @contextmanager
    def _loop(self, count: int, step: int = 1) -> Iterator[Any]:
        if count <= step:
            yield INDEX(0)
        else:
            with self._function.loop(INDEX(0), INDEX(count), step) as index:
                yield index

    def _pieces(self, extent: int, size: int) -> Iterator[tuple[Any, int]]:
        """Yield a start and a size: in a loop over the full pieces, and again for what is left."""
        if whole := extent // size * size:
            with self._loop(whole, size) as start:
                yield start, size
        if whole < extent:
            yield INDEX(whole), extent - whole

    def _vectors(
        self, shape: Sequence[int], places: Sequence[Place], itemsize: int
    ) -> Iterator[tuple[list[_Cursor], int]]:
        """Go over the first axes of some places, and yield where each vector is, and its width."""
        extents, strides = merge_axes(shape, [self._strides(x)[: len(shape)] for x in places])
        cursors = [
            self._cursor(x)._replace(strides=s) for x, s in zip(places, strides, strict=True)
        ]
        with ExitStack() as nest:
            outer = [nest.enter_context(self._loop(extent)) for extent in extents[:-1]]
            for start, width in self._pieces(extents[-1], VECTOR_BYTES // max(itemsize, 4)):
                yield [self._at(cursor, *outer, start) for cursor in cursors], width

    def _carry(
        self, start: int, stop: int, state: list[Lanes], step: Callable[..., list[Lanes]]
    ) -> list[Lanes]:
        """Loop with some vectors in registers, and return their last values."""
        if start >= stop:
            return state
        builder = self._builder
        before, body, after = builder.block, *(builder.append_basic_block() for _ in range(2))
        builder.branch(body)
        builder.position_at_end(body)
        firsts = [INDEX(start), *(lanes.value for lanes in state)]
        index, *values = phis = [builder.phi(first.type) for first in firsts]
        state = step(
            index, [Lanes(builder, x, y.dtype) for x, y in zip(values, state, strict=True)]
        )
        nexts = [builder.add(index, INDEX(1)), *(lanes.value for lanes in state)]
        for phi, first, following in zip(phis, firsts, nexts, strict=True):
            phi.add_incoming(first, before)
            phi.add_incoming(following, builder.block)
        builder.cbranch(builder.icmp_signed("<", nexts[0], INDEX(stop)), body, after)
        builder.position_at_end(after)
        return state

    # Memory.

    def _strides(self, place: Place) -> list[int]:
        return [stride * place.dtype.itemsize for stride in place.layout.strides]

    def _cursor(self, place: Place) -> _Cursor:
        size = place.dtype.itemsize
        address = self._moved(self._memories[place.memory], place.layout.offset * size)
        for memory, stride in place.moves:
            index = (
                self._step
                if memory == STEP
                else self._function.load_element(self._memories[memory], INTEGER)
            )
            address = self._moved(address, stride * size, index)
        return _Cursor(address, self._strides(place), place.dtype)

    def _moved(self, address: Any, stride: int, count: Any = INDEX(1)) -> Any:  # noqa: B008
        return self._function.advance(address, count, INDEX(stride)) if stride else address

    def _at(self, cursor: _Cursor, *indices: Any) -> _Cursor:
        address = cursor.address
        for index, stride in zip(indices, cursor.strides, strict=False):
            address = address if index is None else self._moved(address, stride, index)
        return cursor._replace(address=address)

    def _load(self, cursor: _Cursor, width: int) -> Lanes:
        return self._function.load(cursor.address, cursor.dtype, *_along(cursor, width), width)

    def _store(self, cursor: _Cursor, lanes: Lanes) -> None:
        self._function.store(cursor.address, lanes, *_along(cursor, lanes.value.type.count))


def _along(cursor: _Cursor, width: int) -> tuple[Stride, Any]:
    """Return how a vector's elements follow each other, along the cursor's last axis."""
    stride = cursor.strides[-1] if cursor.strides else 0
    if width == 1 or stride == cursor.dtype.itemsize:
        return Stride.CONTIGUOUS, None
    return Stride.SCATTERED if stride else Stride.REPEATED, INDEX(stride)

"""CUDA source for the statements of a loop of small ops.

One block of threads takes every step. It shares out the elements of each statement, and meets at a
barrier before the next. Shapes and strides are constants in the source.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from ndflow.ops.families import reductions
from ndflow.ops.gpu.source import cast, expression, has_function, may_raise
from ndflow.ops.loops.numbers import BOOL, FLOAT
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
    Test,
    Unsuitable,
)
from ndflow.storage.layout import Layout
from ndflow.storage.pool import DType

THREADS = 256

# Costs are rough times, in units of 10 ns. Beyond this, an op is better off with its own launch.
_MOST_COST = 4000
_ELEMENT_COST, _TERM_COST, _BARRIER_COST = 30, 3, 10

# How a reduction combines two elements, and what it starts from: by default, the first.
_FOLDS = {
    reductions.SUM: ("add", "0"),
    reductions.MEAN: ("add", "0"),
    reductions.PROD: ("multiply", "1"),
    reductions.MAX: ("maximum", None),
    reductions.MIN: ("minimum", None),
    reductions.ARGMAX: ("is_new_maximum", "0"),
    reductions.ARGMIN: ("is_new_minimum", "0"),
    reductions.ANY: ("logical_or", None),
    reductions.ALL: ("logical_and", None),
}


class Writer:
    """Writes the lines that all the threads of the block run together."""

    def __init__(self, pointers: Mapping[int, str]) -> None:
        self.lines: list[str] = []
        self.cost = 0
        self._pointers = pointers  # by memory

    def write(self, block: Block) -> None:
        for statement in block:
            match statement:
                case Map(target, value):
                    self._fill(target, self._value(value))
                case Product():
                    self._product(*statement)
                case Fold():
                    self._reduce(statement)
                case Guard(condition, check, values):
                    with self._block(f"if ({self._truth(condition)})"):
                        self.lines.append(f"report[1] = {check};")
                        for position, place in enumerate(values, start=2):
                            word = f"*({place.dtype.name}*)(report + {position})"
                            self.lines.append(f"{word} = {self._element(place)};")
                        self.lines.append("return;")
                case Test(condition):
                    self.lines.append(f"if (!{self._truth(condition)}) break;")
                case Branch(condition, blocks):
                    heads = f"if ({self._truth(condition)})", "else"
                    for head, branch in zip(heads, blocks, strict=True):
                        with self._block(head):
                            self.write(branch)
                case Repeat(counter, times, (body,)):
                    name, before = f"round{len(self.lines)}", self.cost
                    with self._block(f"for (int {name} = 0; {name} < {times}; ++{name})"):
                        self._fill(counter, name)
                        self.write(body)
                    self.cost = before + max(times, 1) * (self.cost - before)

    @contextmanager
    def _block(self, head: str) -> Iterator[None]:
        self.lines.append(f"{head} {{")
        yield
        self.lines.append("}")

    def _barrier(self) -> None:
        self.cost += _BARRIER_COST
        self.lines.append("__syncthreads();")

    def _truth(self, condition: Expression) -> str:
        """Return a variable with a condition's value, which later writes cannot change."""
        name = f"truth{len(self.lines)}"
        self.lines.append(f"const bool {name} = {cast(self._value(condition), BOOL)};")
        self._barrier()
        return name

    def _element(self, place: Place, counter: str = "i", offset: str = "0") -> str:
        """Return the `counter`th element of a place."""
        terms = [offset, str(place.layout.offset)]
        for memory, stride in place.moves:
            index = "step" if memory == STEP else f"*(int64*){self._pointers[memory]}"
            terms.append(f"{index} * {stride}LL")
        inner = 1
        for extent, stride in zip(place.shape[::-1], place.layout.strides[::-1], strict=True):
            if extent > 1 and stride:
                terms.append(f"{counter} / {inner} % {extent} * {stride}LL")
            inner *= extent
        return f"(({place.dtype.name}*){self._pointers[place.memory]})[{' + '.join(terms)}]"

    def _value(self, value: Expression) -> str:
        match value:
            case Constant(number, dtype):
                return cast(f"int64({number}LL)", dtype)
            case Apply(op, operands, computed, dtype):
                if not has_function(op, computed) or may_raise(op, computed):
                    raise Unsuitable(f"a GPU's loops have no {op.name} of {computed[-1]}")
                return cast(expression(op, list(map(self._value, operands)), computed), dtype)
        return self._element(value)

    def _fill(self, target: Place, value: str, setup: str = "", terms: int = 0) -> None:
        cost = -(-target.size // THREADS) * (_ELEMENT_COST + terms * _TERM_COST)
        if cost > _MOST_COST:
            raise Unsuitable("it is large")
        self.cost += cost
        with self._block(f"for (int i = threadIdx.x; i < {target.size}; i += blockDim.x)"):
            self.lines.append(f"{setup}{self._element(target)} = {cast(value, target.dtype)};")
        self._barrier()

    def _product(self, target: Place, left: Place, right: Place) -> None:
        def term(factor: Place, axis: int) -> str:
            """Return the `k`th term of each sum, from an array of the result's shape."""
            offset, _, strides = factor.layout
            held = tuple(0 if i == axis else stride for i, stride in enumerate(strides))
            first = factor.viewed(Layout(offset, target.shape, held))
            return self._element(first, offset=f"k * {strides[axis]}LL")

        step = f"add(total, multiply({term(left, 2)}, {term(right, 1)}))"
        self._fold(target, target.dtype, left.shape[2], step, "0")

    def _reduce(self, statement: Fold) -> None:
        target, source, op = statement
        (offset, extents, strides), rank = source.layout, len(target.shape)
        count, dtype = math.prod(extents[rank:]), target.dtype

        def term(number: str) -> str:
            inner, moves = 1, ["0"]
            for extent, stride in zip(extents[rank:][::-1], strides[rank:][::-1], strict=True):
                moves.append(f"{number} / {inner} % {extent} * {stride}LL")
                inner *= extent
            first = source.viewed(Layout(offset, extents[:rank], strides[:rank]))
            return self._element(first, offset=" + ".join(moves))

        # One thread adds in turn, which in float64 is as accurate as NumPy's pairwise float32.
        total = FLOAT if dtype.kind == "f" else dtype
        function, start = _FOLDS[op]
        if op in (reductions.ARGMAX, reductions.ARGMIN):
            compared = FLOAT if source.dtype.kind == "f" else source.dtype
            new, best = (cast(term(index), compared) for index in ("k", "total"))
            step = f"{function}({new}, {best}) ? k : total"
        else:
            step = f"{function}(total, {cast(cast(term('k'), dtype), total)})"
        result = f"total / {count}" if op is reductions.MEAN else "total"
        self._fold(target, total, count, step, start or term("0"), result)

    def _fold(
        self, target: Place, total: DType, count: int, step: str, start: str, result: str = "total"
    ) -> None:
        setup = (
            f"auto total = {cast(start, total)};\n#pragma unroll 16\n"
            f"for (int k = 0; k < {count}; ++k) total = {step};\n"
        )
        self._fill(target, result, setup, count)

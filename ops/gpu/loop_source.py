"""CUDA source for the graphs of a loop of small ops.

One block of threads takes every step. It shares out the elements of each op, and meets at a barrier
before the next. Shapes and strides are constants in the source.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from ndflow.ops.families import numbers, reductions
from ndflow.ops.families.indexing import ASSIGN, INDEX, free_axes
from ndflow.ops.families.ordering import CONCAT, STACK
from ndflow.ops.families.products import MATMUL
from ndflow.ops.gpu.source import cast, expression, has_function, may_raise
from ndflow.ops.graph import UPDATE, Graph
from ndflow.ops.registry import Call, ElementwiseOp, Late, Op, ViewOp
from ndflow.ops.shapes import FixedShape, check_axes, is_fixed
from ndflow.ops.values import Type, with_operands
from ndflow.storage.device import Device
from ndflow.storage.layout import Layout
from ndflow.storage.pool import Buffer, DType

THREADS = 256

# Costs are rough times, in units of 10 ns. Beyond this, an op is better off with its own launch.
_MOST_COST = 4000
_ELEMENT_COST, _TERM_COST, _BARRIER_COST = 30, 3, 10

_BOOL, _INTEGER, _FLOAT = map(np.dtype, (bool, np.int64, np.float64))


class Unsuitable(Exception):
    """The loop has an op that is too large, or that has no form in this kind of kernel."""


class Place(NamedTuple):
    """Where a value's elements are."""

    pointer: str
    layout: Layout
    dtype: DType
    base: str  # Places with different bases never overlap.

    @property
    def shape(self) -> FixedShape:
        return self.layout.shape

    def at(self, shape: FixedShape, counter: str = "i", offset: str = "0") -> str:
        """Return the element that the `counter`th of `shape` broadcasts from."""
        terms = [offset, str(self.layout.offset)]
        inner = 1
        own = zip(self.shape[::-1], self.layout.strides[::-1], strict=True)
        for extent, (own_extent, stride) in zip(shape[::-1], own, strict=False):
            if own_extent > 1:
                terms.append(f"{counter} / {inner} % {extent} * {stride}LL")
            inner *= max(extent, 1)
        return f"{self.pointer}[{' + '.join(terms)}]"

    def viewed(self, layout: Layout) -> Place:
        return self._replace(layout=layout)


class Check(NamedTuple):
    """A condition on which the kernel stops, and how the host raises the error."""

    call: Call
    dtypes: tuple[DType, ...]  # of the numbers that the kernel reports
    explain: Callable[..., object]


class Writer:
    """Writes statements that all the threads of the block run together."""

    def __init__(self, device: Device, branching: Op) -> None:
        self.lines: list[str] = []
        self.checks: list[Check] = []
        self.scratch_bytes = 0
        self.cost = 0
        self._device = device
        self._branching = branching

    def temporary(self, shape: FixedShape, dtype: DType) -> Place:
        pointer = f"(({dtype.name}*)(scratch + {self.scratch_bytes}))"
        self.scratch_bytes += -(-max(math.prod(shape), 1) * dtype.itemsize // 16) * 16
        return Place(pointer, Layout.contiguous(shape), dtype, pointer)

    def assign(self, *pairs: tuple[Place, Place]) -> None:
        """Copy sources to targets, as if all the sources were read first."""
        targets = {target.base for target, _ in pairs}
        moves = [
            (target, self.copy(source) if source.base in targets else source)
            for target, source in pairs
            if target != source
        ]
        for target, source in moves:
            self._fill(target, cast(source.at(target.shape), target.dtype), barrier=False)
        self.barrier()

    def copy(self, source: Place) -> Place:
        return self._compute(source.shape, source.dtype, source.at(source.shape))

    def convert(self, call: Call, value: Place, dtype: DType) -> Place:
        """Give a Python number another dtype. As in NumPy, an integer must fit."""
        if value.dtype == dtype:
            return value
        number = value.at(())
        if dtype.kind in "iu" and value.dtype.kind == "i":
            returned = cast(cast(number, dtype), _INTEGER)
            fails = f"{returned} != {number}" + f" || {number} < 0" * (dtype.kind == "u")
            self._check(call, fails, [value], lambda host: np.array(host.item(), dtype))
        elif dtype.kind in "iu" and value.dtype != _BOOL:
            raise Unsuitable
        return self._compute((), dtype, number)

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.lines.append(f"{head} {{")
        yield
        self.lines.append("}")

    def barrier(self) -> None:
        self.cost += _BARRIER_COST
        self.lines.append("__syncthreads();")

    def truth(self, predicate: Place) -> str:
        """Return a variable with a predicate's value, which later writes cannot change."""
        name = f"truth{len(self.lines)}"
        self.lines.append(f"const bool {name} = {cast(predicate.at(()), _BOOL)};")
        self.barrier()
        return name

    def graph(self, graph: Graph, inputs: Sequence[Place]) -> list[Place]:
        if not all(is_fixed(type.shape) and type.device is self._device for type in graph.types):
            raise Unsuitable
        slots = dict(zip(graph.inputs, inputs, strict=True))
        for call, sources, outputs in graph.nodes:
            types = [graph.types[slot] for slot in outputs]
            places = self._node(call, [slots[slot] for slot in sources], types)
            slots.update(zip(outputs, places, strict=True))
        return [slots[slot] for slot in graph.outputs]

    def _node(self, call: Call, inputs: list[Place], types: Sequence[Type]) -> list[Place]:
        op = call.op
        if op is self._branching:
            return self._cond(call, inputs, types)
        if isinstance(op, ViewOp):
            return [self._view(call, inputs[0], inputs[1:])]
        if op is UPDATE:
            self._update(inputs[0], inputs[1:], **call.attributes)
            return inputs[:1]
        if call.late or not types:
            raise Unsuitable
        shape: Any = types[0].shape
        dtype = types[0].dtype
        if isinstance(op, ElementwiseOp):
            return [self._elementwise(op, call, inputs, shape, dtype)]
        if op is numbers.CONVERT_NUMBER:
            return [self.convert(call, inputs[0], dtype)]
        if op in numbers.OPERATORS.values():
            return [self._number(call, inputs, dtype)]
        if op in (CONCAT, STACK):
            return [self._join(call, inputs, self.temporary(shape, dtype))]
        if op is MATMUL:
            return [self._matmul(inputs[0], inputs[1], shape, dtype)]
        if op in _FOLDS:
            return [self._reduce(call, inputs[0], shape, dtype)]
        raise Unsuitable

    def _compute(self, shape: FixedShape, dtype: DType, value: str, **how: Any) -> Place:
        result = self.temporary(shape, dtype)
        self._fill(result, cast(value, dtype), **how)
        return result

    def _fill(
        self, target: Place, value: str, setup: str = "", terms: int = 0, barrier: bool = True
    ) -> None:
        size = math.prod(target.shape)
        cost = -(-size // THREADS) * (_ELEMENT_COST + terms * _TERM_COST)
        if cost > _MOST_COST:
            raise Unsuitable
        self.cost += cost
        if size:
            with self.block(f"for (int i = threadIdx.x; i < {size}; i += blockDim.x)"):
                self.lines.append(f"{setup}{target.at(target.shape)} = {value};")
        if barrier:
            self.barrier()

    def _check(
        self, call: Call, fails: str, values: Sequence[Place], explain: Callable[..., object]
    ) -> None:
        self.checks.append(Check(call, tuple(value.dtype for value in values), explain))
        with self.block(f"if ({fails})"):  # The same for every thread.
            self.lines.append(f"report[1] = {len(self.checks)};")
            for position, value in enumerate(values, start=2):
                self.lines.append(f"*({value.dtype.name}*)(report + {position}) = {value.at(())};")
            self.lines.append("return;")

    def _elementwise(
        self, op: ElementwiseOp, call: Call, inputs: list[Place], shape: FixedShape, dtype: DType
    ) -> Place:
        dtypes = op.promote(*(place.dtype for place in inputs), **call.attributes)
        if not has_function(op, dtypes) or may_raise(op, dtypes):
            raise Unsuitable
        return self._compute(shape, dtype, expression(op, [x.at(shape) for x in inputs], dtypes))

    def _number(self, call: Call, inputs: list[Place], dtype: DType) -> Place:
        name, kinds = call.op.name, {place.dtype.kind for place in inputs}
        if name not in _NUMBER_FUNCTIONS or "c" in kinds:
            raise Unsuitable
        is_float = "f" in kinds or name == "divide"
        computed = _FLOAT if is_float else _BOOL if name == "invert" and "b" in kinds else _INTEGER
        operands = [cast(place.at(()), computed) for place in inputs]
        fails = _NUMBER_FUNCTIONS[name][is_float]
        if fails:
            out = np.zeros((), dtype)
            explain = lambda *hosts: call.op.kernel(*hosts, out=out)  # noqa: E731
            self._check(call, fails.format(*operands), inputs, explain)
        return self._compute((), dtype, f"{name}({', '.join(operands)})")

    def _view(self, call: Call, source: Place, late: Sequence[Place]) -> Place:
        if late:
            source, call = self._rows(call, source, late)
        (shape,) = call.shapes([source.shape])
        layout = call.op.kernel(source.layout, shape, **call.attributes)
        return self._view(call, self.copy(source), ()) if layout is None else source.viewed(layout)

    def _rows(self, call: Call, source: Place, late: Sequence[Place]) -> tuple[Place, Call]:
        """Move the pointer to the rows that late integers pick, which then are the first ones."""
        key = call.attributes.get("key", ())
        if call.op is not INDEX or sum(type(entry) is Late for entry in key) != len(late):
            raise Unsuitable
        axis, moves, failures = 0, [], []
        for entry in key:
            if type(entry) is Late:
                place, extent = late[entry.number], source.shape[axis]
                if not extent or place.dtype == np.uint64:
                    raise Unsuitable
                index = f"index{len(self.lines)}"
                self.lines.append(f"const int64 {index} = {place.at(())};")
                failures.append(f"{index} < -{extent} || {index} >= {extent}")
                moves.append(
                    f"({index} + ({index} < 0) * {extent}) * {source.layout.strides[axis]}"
                )
            axis += free_axes(key, len(source.shape)) if entry is ... else entry is not None

        def explain(*hosts: Buffer) -> None:
            call.bind(hosts).shapes([source.shape])

        self._check(call, " || ".join(failures), late, explain)
        self.barrier()  # The end of the step overwrites a counter.
        moved = source._replace(pointer=f"({source.pointer} + {' + '.join(moves)})")
        return moved, call.bind([np.zeros((), int)] * len(late))

    def _update(self, target: Place, others: list[Place], *, steps: Any, write: Call) -> None:
        if write.op is not ASSIGN:
            raise Unsuitable
        for step, operands in with_operands(steps, others):
            target = self._view(step.call, target, operands)
        self.assign((target, others[-1]))

    def _cond(self, call: Call, inputs: list[Place], types: Sequence[Type]) -> list[Place]:
        predicate, *closures = inputs
        interface = call.attributes["interface"]
        shapes: list[Any] = [type.shape for type in interface.results]
        results = [self.temporary(n, type.dtype) for n, type in zip(shapes, types, strict=False)]
        heads = f"if ({self.truth(predicate)})", "else"
        for head, branch in zip(heads, call.attributes["branches"], strict=True):
            with self.block(head):
                pairs = zip(results, self.graph(branch, closures), strict=False)
                self.assign(*[(to, self.convert(call, value, to.dtype)) for to, value in pairs])
        return results + [closures[position] for position in interface.written]

    def _join(self, call: Call, inputs: list[Place], out: Place) -> Place:
        axis = call.attributes["axis"] % len(out.shape)
        start, pairs = 0, []
        for source in inputs:
            key: list[Any] = [slice(None)] * len(out.shape)
            stop = start + (source.shape[axis] if call.op is CONCAT else 1)
            key[axis], start = slice(start, stop) if call.op is CONCAT else start, stop
            pairs.append((out.viewed(out.layout.select(key)), source))
        self.assign(*pairs)
        return out

    def _matmul(self, left: Place, right: Place, shape: FixedShape, dtype: DType) -> Place:
        if max(len(left.shape), len(right.shape)) > 2 or dtype == np.float16:
            raise Unsuitable
        # The first term of each sum, as an array that broadcasts to the result.
        (offset, extents, strides), count = left.layout, left.shape[-1]
        padding = (1,) * (len(right.shape) - 1)
        rows = left.viewed(Layout(offset, extents[:-1] + padding, strides[:-1] + padding))
        offset, extents, steps = right.layout
        columns = right.viewed(Layout(offset, extents[1:], steps[1:]))
        a = cast(rows.at(shape, offset=f"k * {strides[-1]}LL"), dtype)
        b = cast(columns.at(shape, offset=f"k * {steps[0]}LL"), dtype)
        return self._fold(shape, dtype, dtype, count, f"add(total, multiply({a}, {b}))", "0")

    def _reduce(self, call: Call, source: Place, shape: FixedShape, dtype: DType) -> Place:
        axes = check_axes(call.attributes["axis"], len(source.shape))
        others = [axis for axis in range(len(source.shape)) if axis not in axes]
        offset, extents, strides = source.layout.transpose([*others, *axes])
        kept, folded = extents[: len(others)], extents[len(others) :]
        count = math.prod(folded)
        is_mean = call.op is reductions.MEAN
        if not count or "c" in (source.dtype.kind, dtype.kind) or (is_mean and dtype.kind != "f"):
            raise Unsuitable
        first = source.viewed(Layout(offset, kept, strides[: len(others)])).at(kept)
        terms = Place(f"(&{first})", Layout(0, folded, strides[len(others) :]), source.dtype, "")
        # One thread adds in turn, which in float64 is as accurate as NumPy's pairwise float32.
        total = _FLOAT if dtype.kind == "f" else dtype
        function, start = _FOLDS[call.op]
        if call.op in (reductions.ARGMAX, reductions.ARGMIN):
            compared = _FLOAT if source.dtype.kind == "f" else source.dtype
            term, best = (cast(terms.at(folded, index), compared) for index in ("k", "total"))
            step = f"{function}({term}, {best}) ? k : total"
        else:
            step = f"{function}(total, {cast(cast(terms.at(folded, 'k'), dtype), total)})"
        result = f"total / {count}" if is_mean else "total"
        folding = self._fold(kept, dtype, total, count, step, start or terms.at(()), result)
        return folding.viewed(Layout.contiguous(shape))

    def _fold(
        self,
        shape: FixedShape,
        dtype: DType,
        total: DType,
        count: int,
        step: str,
        start: str,
        result: str = "total",
    ) -> Place:
        setup = (
            f"auto total = {cast(start, total)};\n#pragma unroll 16\n"
            f"for (int k = 0; k < {count}; ++k) total = {step};\n"
        )
        return self._compute(shape, dtype, result, setup=setup, terms=count)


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

# The operators on Python numbers that a kernel has, and when each raises: on integers, on floats.
_NUMBER_FUNCTIONS = {
    "add": ("add_overflows({}, {})", None),
    "subtract": ("subtract_overflows({}, {})", None),
    "multiply": ("multiply_overflows({}, {})", None),
    "square": ("multiply_overflows({0}, {0})", "isinf(square({0})) && !isinf({0})"),
    "negative": ("subtract_overflows(0, {})", None),
    "divide": (None, "{1} == 0"),
    "floor_divide": ("{1} == 0 || ({1} == -1 && subtract_overflows(0, {0}))", "{1} == 0"),
    "remainder": ("{1} == 0", "{1} == 0"),
    **dict.fromkeys(
        ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"), (None, None)
    ),
    **dict.fromkeys(("bitwise_and", "bitwise_or", "bitwise_xor", "invert"), (None, None)),
}

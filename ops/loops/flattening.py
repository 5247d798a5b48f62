"""From a loop's graphs to statements. Views become places, and every other op a store."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ndflow.ops.compiler.batching import batching_of
from ndflow.ops.compiler.simplification import simplified
from ndflow.ops.control.driver import ControlOp
from ndflow.ops.families import reductions
from ndflow.ops.families.elementwise import UFUNCS
from ndflow.ops.families.indexing import ASSIGN, INDEX, free_axes
from ndflow.ops.families.numbers import CONVERT_NUMBER, OPERATORS
from ndflow.ops.families.ordering import CONCAT, STACK
from ndflow.ops.families.products import MATMUL
from ndflow.ops.graph import UPDATE, Graph, Node
from ndflow.ops.inference import DENSE
from ndflow.ops.loops import numbers
from ndflow.ops.loops.numbers import BOOL, INTEGER
from ndflow.ops.loops.statements import (
    STEP,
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
    Statement,
    Temporaries,
    Test,
    Unsuitable,
    apply,
    store,
)
from ndflow.ops.registry import Call, ElementwiseOp, Late, ViewOp
from ndflow.ops.shapes import FixedShape, check_axes, is_fixed
from ndflow.ops.values import Type, with_operands
from ndflow.storage.layout import Layout
from ndflow.storage.pool import Buffer, DType

_FOLDS = (
    *(reductions.SUM, reductions.MEAN, reductions.PROD, reductions.MAX, reductions.MIN),
    *(reductions.ARGMAX, reductions.ARGMIN, reductions.ANY, reductions.ALL),
)


class Check(NamedTuple):
    """How the host raises the error of a `Guard`, from the values that it reported."""

    call: Call
    dtypes: tuple[DType, ...]
    explain: Callable[..., object]


class Flat(NamedTuple):
    routine: Routine
    checks: Sequence[Check]
    row_shapes: Sequence[FixedShape]  # of the step outputs


def check_static(call: Call, data: Sequence[Type] = ()) -> None:
    """Raise unless the values of an op's graphs are dense, of fixed shapes and on one device."""
    graphs = Node(call, (), ()).subgraphs
    types = [graph.types[slot] for graph in graphs for slot in graph.slots]
    if not all(is_fixed(type.shape) for type in types):
        raise Unsuitable("a shape depends on data")
    if any(type.stype != DENSE for type in (*types, *data)):
        raise Unsuitable("an array is sparse")
    if len({type.device for type in (*types, *data)}) > 1:
        raise Unsuitable("it uses several devices")


def flatten(call: Call, data: list[Place], variables: list[Place], closures: list[Place]) -> Flat:
    """Flatten a loop, or a group as a loop of one step. The places are its first arguments."""
    body, test = call.attributes["body"], call.attributes.get("test")
    first = len(data) + len(variables) + len(closures)
    rows: list[Any] = [body.types[slot] for slot in body.outputs]
    rows = rows[: len(call.attributes["interface"].results) - len(variables)]
    stacks = [
        Place(memory, memory, Layout.contiguous((1, *row.shape)), row.dtype)
        for memory, row in enumerate(rows, start=first)
    ]
    arguments = first + len(stacks)
    writer = _Writer(arguments)
    if test is not None:
        predicate = writer.graph(test, [*variables, *closures])[0]
        writer.statements.append(Test(predicate.broadcast(())))
    writer.step(call, STEP, data, variables, closures, stacks)
    routine = Routine(arguments, tuple(writer.temporaries.sizes), (), tuple(writer.statements))
    return Flat(routine, writer.checks, [row.shape for row in rows])


class _Writer:
    def __init__(self, arguments: int) -> None:
        self.statements: list[Statement] = []
        self.checks: list[Check] = []
        self.temporaries = Temporaries(arguments)

    def step(
        self,
        call: Call,
        counter: int,
        data: Sequence[Place],
        variables: Sequence[Place],
        closures: Sequence[Place],
        stacks: Sequence[Place],
    ) -> None:
        if call.attributes.get("joined"):
            raise Unsuitable("a shape depends on data")
        # A slice of 1-D data is a scalar, which later writes to the data leave alone.
        slices = [row if row.shape else self._copy(row) for row in (x.row(counter) for x in data)]
        results = self.graph(call.attributes["body"], [*slices, *variables, *closures])
        self._give(call, [*(stack.row(counter) for stack in stacks), *variables], results)

    def graph(self, graph: Graph, inputs: Sequence[Place]) -> list[Place]:
        graph = simplified(graph)
        slots = dict(zip(graph.inputs, inputs, strict=True))
        for call, sources, outputs in graph.nodes:
            types = [graph.types[slot] for slot in outputs]
            places = self._node(call, [slots[slot] for slot in sources], types)
            slots.update(zip(outputs, places, strict=True))
        return [slots[slot] for slot in graph.outputs]

    def _node(self, call: Call, inputs: list[Place], types: Sequence[Any]) -> list[Place]:
        op = call.op
        if isinstance(op, ControlOp):
            return self._control(call, inputs)
        if isinstance(op, ViewOp):
            return [self._view(call, inputs[0], inputs[1:])]
        if op is UPDATE:
            self._update(inputs[0], inputs[1:], **call.attributes)
            return inputs[:1]
        if call.late:
            raise Unsuitable(f"{op.name} takes an array for an integer")
        if op is CONVERT_NUMBER:
            return [self._convert(call, inputs[0], types[0].dtype)]
        out = self.temporaries.add(types[0].shape, types[0].dtype)
        if isinstance(op, ElementwiseOp):
            self._map(out, op, *inputs, **call.attributes)
        elif op in OPERATORS.values():
            result, fails = numbers.operate(op.name, inputs)
            if fails:
                self._guard(call, fails, inputs, partial(op.kernel, out=np.zeros((), out.dtype)))
            self.statements.append(Map(out, result))
        elif op in (CONCAT, STACK):
            self._join(call, out, inputs)
        elif op is MATMUL:
            self._matmul(out, *inputs)
        elif op in _FOLDS:
            self._reduce(call, out, inputs[0])
        else:
            raise Unsuitable(f"native code has no {op.name}")
        return [out]

    def _map(self, out: Place, op: ElementwiseOp, /, *inputs: Place, **attributes: Any) -> None:
        value = apply(op, *(place.broadcast(out.shape) for place in inputs), **attributes)
        if out.size:
            self.statements.append(Map(out.broadcast(out.shape), value))

    def _copy(self, source: Place, dtype: DType | None = None) -> Place:
        out = self.temporaries.add(source.shape, source.dtype if dtype is None else dtype)
        self._assign((out, source))
        return out

    def _assign(self, *pairs: tuple[Place, Place]) -> None:
        """Copy sources to targets, as if all the sources were read first."""
        moves = [(target, source) for target, source in pairs if target != source and target.size]
        bases = {target.base for target, _ in moves}
        moves = [(to, self._copy(value) if value.base in bases else value) for to, value in moves]
        self.statements += (store(*pair) for pair in moves)

    def _give(self, call: Call, targets: Sequence[Place], results: Sequence[Place]) -> None:
        """Store the first of a function's results. The rest are closures, written already."""
        pairs = list(zip(targets, results, strict=False))
        if any(target.shape != result.shape for target, result in pairs):
            raise Unsuitable("a shape changes")
        self._assign(*[(to, self._convert(call, result, to.dtype)) for to, result in pairs])

    def _convert(self, call: Call, value: Place, dtype: DType) -> Place:
        """Give a Python number another dtype. As in NumPy, an integer must fit."""
        if value.dtype == dtype:
            return value
        if dtype.kind in "iu" and value.dtype.kind == "i":
            fails = numbers.misfits(value, dtype)
            self._guard(call, fails, [value], lambda host: np.array(host.item(), dtype))
        elif dtype.kind in "iu" and value.dtype != BOOL:
            raise Unsuitable(f"native code does not convert {value.dtype} to {dtype}")
        return self._copy(value, dtype)

    def _guard(
        self, call: Call, fails: Expression, values: Sequence[Place], explain: Callable[..., object]
    ) -> None:
        self.checks.append(Check(call, tuple(value.dtype for value in values), explain))
        self.statements.append(Guard(fails, len(self.checks), tuple(values)))

    def _block(self, write: Callable[[], None]) -> Block:
        outer, self.statements = self.statements, []
        write()
        block, self.statements = tuple(self.statements), outer
        return block

    def _control(self, call: Call, inputs: list[Place]) -> list[Place]:
        attributes, interface = call.attributes, call.attributes["interface"]
        operands, closures = inputs[: interface.operands], inputs[interface.operands :]
        check_static(call)
        if count := attributes.get("data_count"):
            length, bases = inputs[0].shape[0], [x.base for x in (*operands[:count], *closures)]
            if (batching := batching_of(call, length, bases)) and length <= batching.block:
                return self.graph(batching.graph(length), inputs)
        elif "test" in attributes:  # A kernel can stop only between its own steps.
            raise Unsuitable("a while_loop may be endless, so it cannot be inside a kernel")
        results = [self.temporaries.add(type.shape, type.dtype) for type in interface.results]

        def take(branch: Graph) -> Block:
            return self._block(lambda: self._give(call, results, self.graph(branch, closures)))

        if "branches" in attributes:
            first, second = map(take, attributes["branches"])
            self.statements.append(Branch(operands[0].broadcast(()), (first, second)))
        else:
            data, initial = (
                operands[: attributes["data_count"]],
                operands[attributes["data_count"] :],
            )
            split, counter = len(results) - len(initial), self.temporaries.add((), INTEGER)
            parts = data, results[split:], closures, results[:split]
            self._give(call, results[split:], initial)
            block = self._block(lambda: self.step(call, counter.memory, *parts))
            self.statements.append(Repeat(counter, data[0].shape[0], (block,)))
        return results + [closures[position] for position in interface.written]

    def _view(self, call: Call, source: Place, late: Sequence[Place]) -> Place:
        if late:
            source, call = self._rows(call, source, late)
        (shape,) = call.shapes([source.shape])
        layout = call.op.kernel(source.layout, shape, **call.attributes)
        return self._view(call, self._copy(source), ()) if layout is None else source.viewed(layout)

    def _rows(self, call: Call, source: Place, late: Sequence[Place]) -> tuple[Place, Call]:
        """Move a place to the rows that late integers pick, which then are the first ones."""
        key = call.attributes.get("key", ())
        if call.op is not INDEX or sum(type(entry) is Late for entry in key) != len(late):
            raise Unsuitable("a view takes an array for a bound or an extent")

        def explain(*hosts: Buffer) -> None:
            call.bind(hosts).shapes([source.shape])

        axis, moves = 0, []
        for entry in key:
            if type(entry) is Late:
                if not source.shape[axis]:
                    raise Unsuitable("it indexes an empty axis")
                counted, fails = numbers.position(late[entry.number], source.shape[axis])
                self._guard(call, fails, late, explain)
                index = self.temporaries.add((), INTEGER)
                self.statements.append(Map(index, counted))
                moves.append((index.memory, source.layout.strides[axis]))
            axis += free_axes(key, len(source.shape)) if entry is ... else entry is not None
        moved = source._replace(moves=(*source.moves, *moves))
        return moved, call.bind([np.zeros((), int)] * len(late))

    def _update(self, target: Place, others: list[Place], *, steps: Any, write: Call) -> None:
        if write.op is not ASSIGN:
            raise Unsuitable(f"native code has no {write.op.name} of this kind")
        for step, operands in with_operands(steps, others):
            target = self._view(step.call, target, operands)
        self._assign((target, others[-1]))

    def _join(self, call: Call, out: Place, inputs: list[Place]) -> None:
        axis, start = call.attributes["axis"] % len(out.shape), 0
        for source in inputs:
            key: list[Any] = [slice(None)] * len(out.shape)
            stop = start + (source.shape[axis] if call.op is CONCAT else 1)
            key[axis], start = slice(start, stop) if call.op is CONCAT else start, stop
            self._assign((out.viewed(out.layout.select(key)), source))

    def _matmul(self, out: Place, *factors: Place) -> None:
        if max(len(factor.shape) for factor in factors) > 3 or out.dtype == np.float16:
            raise Unsuitable("native code has no matmul of float16, or of more than three axes")
        left, right = (x if x.dtype == out.dtype else self._copy(x, out.dtype) for x in factors)
        if len(right.shape) == 1:
            right = right.viewed(right.layout.select([slice(None), None]))
        (rows, count), columns = (1, *left.shape)[-2:], right.shape[-1]
        if not (out.size and count):
            self.statements += [Map(out, Constant(0, out.dtype))] * bool(out.size)
            return
        stack = out.size // (rows * columns)
        left, right = left.broadcast((stack, rows, count)), right.broadcast((stack, count, columns))
        target = out.viewed(Layout.contiguous((stack, rows, columns)))
        if count > 1:
            self.statements.append(Product(target, left, right))
        else:  # An outer product is elementwise, and so may fuse.
            sides = (side.broadcast(target.shape) for side in (left, right))
            flat = [side.viewed(side.layout.reshape(out.shape) or side.layout) for side in sides]
            self._map(out, UFUNCS[np.multiply], *flat)

    def _reduce(self, call: Call, out: Place, source: Place) -> None:
        axes = check_axes(call.attributes["axis"], len(source.shape))
        kept = [axis for axis in range(len(source.shape)) if axis not in axes]
        source = source.viewed(source.layout.transpose([*kept, *sorted(axes)]))
        is_rounded = call.op is reductions.MEAN and out.dtype.kind != "f"
        is_empty = not math.prod(source.shape[len(kept) :])
        if is_empty or is_rounded or "c" in (source.dtype.kind, out.dtype.kind):
            raise Unsuitable(f"native code has no {call.op.name} of this shape and dtype")
        if out.size:
            target = out.viewed(Layout.contiguous(source.shape[: len(kept)]))
            self.statements.append(Fold(target, source, call.op))

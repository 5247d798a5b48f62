"""From a loop's graphs to statements. Views become places, and every other op a store."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ndflow.ops.compiler.batching import batching_of
from ndflow.ops.compiler.simplification import simplified
from ndflow.ops.control.driver import ControlOp
from ndflow.ops.families.indexing import (
    ASSIGN,
    GATHER,
    SCATTER,
    SCATTER_ADD,
    TAKE,
)
from ndflow.ops.families.numbers import CONVERT_NUMBER, OPERATORS
from ndflow.ops.families.ordering import CONCAT, STACK
from ndflow.ops.families.products import MATMUL
from ndflow.ops.graph import UPDATE, Graph, Node
from ndflow.ops.inference import DENSE
from ndflow.ops.loops import forms, numbers
from ndflow.ops.loops.statements import (
    STEP,
    Block,
    Branch,
    Map,
    Place,
    Routine,
    Test,
    Unsuitable,
)
from ndflow.ops.loops.writer import Check, Writer
from ndflow.ops.registry import Call, ElementwiseOp, ViewOp
from ndflow.ops.shapes import FixedShape, is_fixed
from ndflow.ops.values import Type, with_operands
from ndflow.storage.layout import Layout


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
    writer = _Flattener(arguments, body.types[body.slots[0]].device)
    if test is not None:
        predicate = writer.graph(test, [*variables, *closures])[0]
        writer.statements.append(Test(predicate.broadcast(())))
    writer.step(call, STEP, data, variables, closures, stacks)
    routine = Routine(arguments, tuple(writer.temporaries.sizes), (), tuple(writer.statements))
    return Flat(routine, writer.checks, [row.shape for row in rows])


class _Flattener(Writer):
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
        slices = [row if row.shape else self.copy(row) for row in (x.row(counter) for x in data)]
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
            return [self.view(call, inputs[0], inputs[1:])]
        if op is UPDATE:
            self._update(inputs[0], inputs[1:], **call.attributes)
            return inputs[:1]
        if call.late and op is not GATHER:
            raise Unsuitable(f"{op.name} takes an array for an integer")
        if op is CONVERT_NUMBER:
            return [self.convert(call, inputs[0], types[0].dtype)]
        out = self.temporaries.add(types[0].shape, types[0].dtype)
        if isinstance(op, ElementwiseOp):
            self.map(out, op, *inputs, **call.attributes)
        elif op in OPERATORS.values():
            result, fails = numbers.operate(op.name, inputs)
            if fails:
                self.guard(call, fails, inputs, partial(op.kernel, out=np.zeros((), out.dtype)))
            self.statements.append(Map(out, result))
        elif op in (CONCAT, STACK):
            forms.join(self, call, out, inputs)
        elif op in (GATHER, TAKE):
            forms.gather(self, call, out, *inputs)
        elif op is MATMUL:
            forms.matmul(self, out, *inputs)
        elif op in forms.FOLDS:
            forms.reduce(self, call, out, inputs[0])
        else:
            raise Unsuitable(f"native code has no {op.name}")
        return [out]

    def _give(self, call: Call, targets: Sequence[Place], results: Sequence[Place]) -> None:
        """Store the first of a function's results. The rest are closures, written already."""
        pairs = list(zip(targets, results, strict=False))
        if any(target.shape != result.shape for target, result in pairs):
            raise Unsuitable("a shape changes")
        self.assign(*[(to, self.convert(call, result, to.dtype)) for to, result in pairs])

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
            return self.block(lambda: self._give(call, results, self.graph(branch, closures)))

        if "branches" in attributes:
            first, second = map(take, attributes["branches"])
            self.statements.append(Branch(operands[0].broadcast(()), (first, second)))
        else:
            data, initial = (
                operands[: attributes["data_count"]],
                operands[attributes["data_count"] :],
            )
            split = len(results) - len(initial)
            parts = data, results[split:], closures, results[:split]
            self._give(call, results[split:], initial)
            self.repeat(data[0].shape[0], lambda counter: self.step(call, counter, *parts))
        return results + [closures[position] for position in interface.written]

    def _update(self, target: Place, others: list[Place], *, steps: Any, write: Call) -> None:
        for step, operands in with_operands(steps, others):
            target = self.view(step.call, target, operands)
        rest = others[sum(step.call.late for step in steps) :]
        if write.op is ASSIGN:
            self.assign((target, rest[0]))
        elif write.op in (SCATTER, SCATTER_ADD):
            forms.scatter(self, write, target, *rest)
        else:
            raise Unsuitable(f"native code has no {write.op.name}")

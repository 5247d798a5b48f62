"""What the nodes of `cond`, `foreach` and `while_loop` share.

Forwards, the op also returns its residuals. Backwards, it is an ordinary call of `cond` or
`foreach`, so it returns at once, and can be compiled and differentiated again.

The gradient of a closure is an array that the backward function in turn closes over, and adds to.
If the op writes the closure, that array holds the gradient of one version after another.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ndflow.ops import capture, dispatch
from ndflow.ops.autograd.backward import Pass
from ndflow.ops.autograd.history import Node, Outline, Restore, Saved, history_of, set_maker
from ndflow.ops.autograd.subgraphs import Taped
from ndflow.ops.autograd.totals import Total, wrap
from ndflow.ops.control.binding import Binding, Signature
from ndflow.ops.registry import Call
from ndflow.ops.values import Value


class ControlNode(Node):
    """Its results are the op's own, then its residuals, then the closures that it writes."""

    def __init__(self, binding: Binding, call: Call, operands: Sequence[Value]) -> None:
        super().__init__(call.op.name, call.where, [*operands, *binding.closures])
        # These go by position in the functions' graphs, whose last inputs and outputs are closures.
        graph = binding.graphs[-1]
        first = len(graph.inputs) - len(binding.closures)
        self.inputs = [*self.uses[:first], *self.uses[len(operands) :]]
        self.closures = range(first, len(graph.inputs))
        self.count = len(graph.outputs) - len(binding.written)  # of the op's own results
        self.written = {
            first + closure: self.count + number
            for number, closure in enumerate(binding.written_positions)
        }
        self.kept: list[Saved] = []
        self.residuals: list[Saved] = []
        self.outlines: list[Outline] = []  # by output of the graphs
        self.invariants: dict[Saved, Saved] = {}

    def forward(
        self, binding: Binding, call: Call, operands: Sequence[Value], results: Sequence[Signature]
    ) -> tuple[Sequence[Value], Sequence[Value]]:
        """Apply the op so that it can be differentiated. Return its results and its residuals."""
        raise NotImplementedError

    def apply(
        self, binding: Binding, call: Call, operands: Sequence[Value], results: Sequence[Signature]
    ) -> Sequence[Value]:
        written = [binding.closures[position] for position in binding.written_positions]
        if self.is_constant:
            values, residuals = run(binding, call, operands, results), []
        else:
            values, residuals = map(list, self.forward(binding, call, operands, results))
            self.residuals = [Saved(value.clone(), self.label) for value in residuals]
            self.outlines = list(map(Outline.of, [*values, *written]))
        set_maker([*values, *residuals], self)
        for index, closure in enumerate(written, start=len(values) + len(residuals)):
            history_of(closure).set_origin(self, index)
        return values

    def saved(self) -> Iterator[Saved]:
        yield from super().saved()
        yield from (*self.kept, *self.residuals, *self.invariants.values())
        yield from (outline.description for outline in self.outlines if outline.description)

    def split(self, totals: Mapping[int, Total]) -> tuple[dict[int, Total], dict[int, Total]]:
        """Return the gradients of the graphs' outputs, and those of the residuals, by position."""
        end = self.count + len(self.residuals)
        outputs = {i: total for i, total in totals.items() if i < self.count}
        outputs |= {i - len(self.residuals): total for i, total in totals.items() if i >= end}
        return outputs, {i - self.count: t for i, t in totals.items() if self.count <= i < end}


class ClosureGradients:
    """The arrays that hold the gradients of an op's closures, by position among its inputs."""

    def __init__(
        self, node: ControlNode, backward: Pass, outputs: Mapping[int, Total], reached: set[int]
    ) -> None:
        self._node, self._backward = node, backward
        self.buffers: dict[int, Value] = {}
        for position in node.closures:
            use, output = node.inputs[position], node.written.get(position)
            if output is None:
                if use and backward.wants(use) and position in reached:
                    self.buffers[position] = backward.total(use).accumulator()
            elif output in outputs or position in reached:
                total = outputs.get(output) or Total(node.outlines[output], backward.restore)
                self.buffers[position] = total.buffer()

    def start_pass(self, taped: Taped, goals: Sequence[int], restore: Restore) -> Pass:
        """In the backward function, begin the pass. `goals` are the other wanted inputs."""
        inner = taped.start_pass(taped.sources.keys() & {*goals, *self.buffers}, restore)
        for position, buffer in self.buffers.items():
            if (output := self._node.written.get(position)) is not None:
                inner.add(taped.results[output], buffer, is_gift=True)
            elif position in taped.sources:
                inner.total(taped.sources[position]).pin(buffer)
        return inner

    def finish_pass(self, taped: Taped, inner: Pass) -> None:
        inner.run()
        for position, buffer in self.buffers.items():
            if position in self._node.written and position in taped.sources:
                total = inner.collected(taped.sources[position].node)
                if not (total and total.value is buffer):
                    wrap(buffer)[...] = wrap(dispatch.copy(total.share())) if total else 0

    def pass_on(self) -> None:
        """After the backward op, give each written closure's gradient to its earlier version."""
        for position, buffer in self.buffers.items():
            if position in self._node.written:
                self._backward.add(self._node.inputs[position], buffer, is_gift=True)


def run(
    binding: Binding,
    call: Call,
    operands: Sequence[Value],
    results: Sequence[Signature],
    **changes: Any,
) -> list[Value]:
    """Apply an op off the tape, with some attributes changed."""
    with capture.taped(None):
        return binding.apply(call.op, operands, results, call.attributes | changes)

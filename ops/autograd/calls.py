"""The nodes of ordinary calls, which apply their ops' gradient rules."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ndflow.engine._site import describe
from ndflow.ops import capture, dispatch
from ndflow.ops.autograd.backward import Pass
from ndflow.ops.autograd.history import Node, Outline, Saved, Use, is_inexact, use_of
from ndflow.ops.autograd.totals import Total, bind, fit, follow, template, wrap, zeros
from ndflow.ops.families.indexing import ASSIGN
from ndflow.ops.gradients import CONSTANT, Array, Gradient, Pull, Scattered
from ndflow.ops.registry import Call, Late, WriteOp, substitute
from ndflow.ops.shapes import compatible
from ndflow.ops.values import Step, Value
from ndflow.ops.view import constant


@functools.lru_cache(maxsize=1024)
def kept_by(rule: Gradient | None, wanted: tuple[bool, ...], outputs: int) -> tuple[int, ...]:
    """Return the positions, among inputs and then outputs, that the wanted gradients read."""
    if rule is None:
        return ()
    positions = itertools.compress(range(len(wanted)), wanted)
    return tuple(sorted({i for at in positions for i in rule.keeps(at, len(wanted), outputs)}))


class CallNode(Node):
    def __init__(self, call: Call, inputs: Sequence[Value], results: Sequence[Value]) -> None:
        flows = call.op.gradient is not CONSTANT and any(map(is_inexact, results))
        super().__init__(call.op.name, call.where, inputs, flows=flows)
        if not self.is_constant:
            self._save(call, inputs, results)

    def _save(self, call: Call, inputs: Sequence[Value], results: Sequence[Value]) -> None:
        self._call = call
        self._count = count = len(inputs) - call.late
        # Clones, which will not have this node as their maker.
        values = [*inputs[:count], *(result.clone() for result in results)]
        self._kept = {i: Saved(values[i], self.label) for i in self._keeps(len(results))}
        self._late = [Saved(value, self.label) for value in inputs[count:]]
        self._outlines = list(map(Outline.of, values))

    def _keeps(self, outputs: int) -> Sequence[int]:
        return kept_by(self._call.op.gradient, tuple(map(bool, self.uses[: self._count])), outputs)

    def saved(self) -> Iterator[Saved]:
        yield from super().saved()
        yield from self._kept.values()
        yield from self._late
        yield from (outline.description for outline in self._outlines if outline.description)

    def pull(self, backward: Pass, totals: Mapping[int, Total]) -> None:
        grads = [
            wrap(totals[index].share() if index in totals else zeros(outline, backward.restore))
            for index, outline in enumerate(self._outlines[self._count :])
        ]
        wanted = list(map(backward.wants, self.uses[: self._count]))
        for use, gradient in zip(self.uses, self._gradients(backward, grads, wanted), strict=False):
            if gradient is not None:
                backward.add(use, gradient)

    def _gradients(
        self, backward: Pass, grads: Sequence[Array], wanted: list[bool]
    ) -> list[Value | Scattered | None]:
        call, count, restore = self._call, self._count, backward.restore
        rule = call.op.gradient
        if rule is None:
            advice = "give register_op a gradient" if call.op.is_opaque else "use detach()"
            raise NotImplementedError(f"there is no gradient for {describe(*self.label)}\n{advice}")
        if any(outline.type.dtype.kind == "c" for outline in self._outlines):
            raise NotImplementedError(
                f"gradients do not flow through complex numbers, as in {describe(*self.label)}"
            )
        values: list[Array] = [None] * len(self._outlines)
        for position in kept_by(rule, tuple(wanted), len(values) - count):
            values[position] = wrap(restore(self._kept[position]))

        def fill(item: Any) -> Any:
            return restore(self._late[item.number]) if isinstance(item, Late) else item

        attributes = call.attributes
        if call.late:
            attributes = {name: substitute(item, fill) for name, item in attributes.items()}

        def like(position: int) -> Array:
            return template(self._outlines[position], restore)

        returned = rule.pull(Pull(grads, values[:count], values[count:], attributes, wanted, like))
        return [
            self._fitted(backward, position, gradient) if is_wanted else None
            for position, (gradient, is_wanted) in enumerate(zip(returned, wanted, strict=True))
        ]

    def _fitted(self, backward: Pass, position: int, gradient: Any) -> Value | Scattered | None:
        outline = self._outlines[position]
        if gradient is None or isinstance(gradient, Scattered):
            return gradient
        if not compatible(gradient.known_shape, outline.type.shape):
            raise ValueError(
                f"the gradient of input {position} has shape {gradient.known_shape}, but that "
                f"input has shape {outline.type.shape}, for {describe(*self.label)}"
            )
        return fit(gradient, outline, backward.restore)


class WriteNode(CallNode):
    """Makes the next version of a base. The gradient of that is passed back in place."""

    def __init__(self, call: Call, target: Value, inputs: Sequence[Value]) -> None:
        base = capture.whole(capture.base_of(target))
        replaces = call.op is ASSIGN and target.is_whole()
        earlier = base.detached() if replaces else base
        Node.__init__(self, call.op.name, call.where, [earlier, *inputs], flows=is_inexact(base))
        if not self.is_constant:
            self._save(call, [target, *inputs], ())
            self._steps = capture.path_of(target)
            self._operands = [Saved(operand, self.label) for operand in target.operands]

    def _keeps(self, outputs: int) -> Sequence[int]:
        return sorted({*super()._keeps(outputs), *range(2, self._count)})  # and the indices

    def saved(self) -> Iterator[Saved]:
        yield from super().saved()
        yield from self._operands

    def pull(self, backward: Pass, totals: Mapping[int, Total]) -> None:
        call, restore = self._call, backward.restore
        earlier, source, *others = self.uses[: self._count]
        goes_on = backward.wants(earlier)
        whole = totals[0].buffer() if goes_on else totals[0].share()
        part = follow(whole, bind(self._steps, list(map(restore, self._operands))))
        if backward.wants(source):
            wanted = [False, True, *(False for _ in others)]
            gradient = self._gradients(backward, [wrap(part)], wanted)[1]
            assert isinstance(gradient, Value)
            if capture.memory_of(gradient) is capture.memory_of(whole):  # which may change
                gradient = dispatch.copy(gradient)
            backward.add(source, gradient)
        if goes_on:
            if not (isinstance(call.op, WriteOp) and call.op.accumulates):
                indices = [*(self._kept[i] for i in range(2, self._count)), *self._late]
                clearing = Call(ASSIGN, {"fit": "assign"}) if call.op is ASSIGN else call
                zero = constant(0, part.dtype, part.device)
                dispatch.start_write(clearing, part, [zero, *map(restore, indices)])
            backward.add(earlier, whole, is_gift=True)


class SparseViewNode(Node):
    """A view op makes a new array of a sparse one, but its gradient is that of a view."""

    def __init__(self, call: Call, inputs: Sequence[Value], result: Value) -> None:
        super().__init__(call.op.name, call.where, inputs)
        if use := use_of(inputs[0]):
            operands = tuple(Saved(value, self.label) for value in inputs[1:])
            self.uses[0] = Use(*use[:3], (Step(call, result.shape),), operands)

    def pull(self, backward: Pass, totals: Mapping[int, Total]) -> None:
        backward.add(self.uses[0], totals[0].share())

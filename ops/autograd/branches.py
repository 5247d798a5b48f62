"""The gradient of `cond`: a `cond` on the same predicate."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

from ndflow.ops import dispatch
from ndflow.ops.autograd.backward import Pass
from ndflow.ops.autograd.control import ClosureGradients, ControlNode, run
from ndflow.ops.autograd.history import Saved
from ndflow.ops.autograd.subgraphs import RESIDUAL, Recapture
from ndflow.ops.autograd.totals import Total
from ndflow.ops.control import calls
from ndflow.ops.control.binding import Binding, Signature
from ndflow.ops.gradients import nd
from ndflow.ops.inference import DENSE
from ndflow.ops.registry import Call
from ndflow.ops.values import Kind, Type, Value


class BranchNode(ControlNode):
    """Its residuals are those of one branch and then the other's. Each gives zeros for the rest."""

    def forward(
        self, binding: Binding, call: Call, operands: Sequence[Value], results: Sequence[Signature]
    ) -> tuple[Sequence[Value], Sequence[Value]]:
        active = [position for position, use in enumerate(self.inputs) if use]
        branches = [Recapture(binding, number, active, self) for number in range(2)]
        self._places = [branch.place_residuals(branch.emit) for branch in branches]
        self._tapes = [branch.taped for branch in branches]
        self._starts = 0, len(branches[0].extras)
        self.kept = [Saved(dispatch.copy(operands[0].detached()), self.label)]

        extras = [(branch, value) for branch in branches for value in branch.extras]
        for branch in branches:
            with branch.recording.recording():
                own = [x if owner is branch else _stand_in(x.type) for owner, x in extras]
            branch.finish([*branch.results, *own])
        kinds = [Kind.SCALAR if value.shape == () else Kind.WRITABLE for _, value in extras]
        signatures = [Signature(x.type, kind) for (_, x), kind in zip(extras, kinds, strict=True)]
        taped = Binding([branch.recording for branch in branches])
        names = (*call.attributes["names"], *[RESIDUAL] * len(extras))
        values = run(
            taped, call, operands, [*results, *signatures], branches=(*taped.graphs,), names=names
        )
        return values[: self.count], values[self.count :]

    def pull(self, backward: Pass, totals: Mapping[int, Total]) -> None:
        outputs, residuals = self.split(totals)
        extras = [
            {
                i: residuals[start + i].share()
                for i in range(len(tape.extras))
                if start + i in residuals
            }
            for tape, start in zip(self._tapes, self._starts, strict=True)
        ]
        first, second = (
            t.reaching(outputs, own) for t, own in zip(self._tapes, extras, strict=True)
        )
        closures = ClosureGradients(self, backward, outputs, first | second)
        grads = {index: total.share() for index, total in outputs.items() if index < self.count}

        def pull_branch(number: int, parameters: Sequence[Value]) -> list[Value]:
            taped, start, places = self._tapes[number], self._starts[number], self._places[number]

            def restore(saved: Saved) -> Value:
                outer = self.invariants.get(saved) or self.residuals[start + places[saved]]
                return backward.restore(outer)

            inner = closures.start_pass(taped, (), restore)
            for index, gradient in grads.items():
                inner.add(taped.results[index], gradient)
            for index, gradient in extras[number].items():
                inner.add(taped.extras[index], gradient)
            closures.finish_pass(taped, inner)
            return []

        if closures.buffers:
            branches = [partial(pull_branch, number) for number in range(2)]
            calls.cond(backward.restore(self.kept[0]), branches, list, self.label[1])
            closures.pass_on()


def _stand_in(type: Type) -> Value:
    shape = tuple(extent or 0 for extent in type.shape or ())
    make = nd.zeros if type.stype == DENSE else partial(nd.sparse.zeros, type.stype)
    value: Value = make(shape, type.dtype, device=type.device)._value
    return value

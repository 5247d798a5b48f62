"""The gradient of a loop: a `foreach` over the steps that ran, from the last to the first.

A residual of known shape is stacked. One whose shape may change is flattened, and joined end to
end; the sizes and shapes are stacked beside it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from ndflow.ops import capture, dispatch
from ndflow.ops.autograd.backward import Pass
from ndflow.ops.autograd.control import ClosureGradients, ControlNode, run
from ndflow.ops.autograd.history import Outline, Restore, Saved, is_inexact
from ndflow.ops.autograd.subgraphs import RESIDUAL, Recapture, depending
from ndflow.ops.autograd.totals import Total, fit, stored_as, wrap
from ndflow.ops.capture import Capture, Cell
from ndflow.ops.control import calls
from ndflow.ops.control.binding import Binding, Signature, record
from ndflow.ops.control.kernels import check_lengths
from ndflow.ops.evaluation import as_function
from ndflow.ops.families.like import reshape_like
from ndflow.ops.gradients import nd
from ndflow.ops.inference import DENSE
from ndflow.ops.registry import Call
from ndflow.ops.shapes import is_fixed
from ndflow.ops.sparse import fallback
from ndflow.ops.values import Kind, Value
from ndflow.ops.view import constant
from ndflow.storage.device import Device

# Picks one step's value from the backward body's parameters.
_Getter: TypeAlias = Callable[[Sequence[Value]], Value]


class _Flattened(NamedTuple):
    """A residual that changes shape: the positions of its elements and of its description."""

    elements: int
    description: int
    outline: Outline


class _Slice(NamedTuple):
    """A slice of the loop's data, which need not be stacked again."""

    position: int


# Where a saved value is. An integer is its position among the residuals.
_Place: TypeAlias = int | _Slice | _Flattened


class LoopNode(ControlNode):
    def forward(
        self, binding: Binding, call: Call, operands: Sequence[Value], results: Sequence[Signature]
    ) -> tuple[Sequence[Value], Sequence[Value]]:
        attributes = call.attributes
        self._data = attributes.get("data_count", 0)
        self._stacks = stacks = self.count - (self.closures.start - self._data)
        self._keep_shapes = attributes.get("keep_shapes", False)
        self._device = operands[0].device
        variables = range(self._data, self.closures.start)
        # From the inputs that the next step gets, to the outputs that they come from.
        self._carried = {i: stacks + i - self._data for i in variables} | self.written
        _refuse_hidden_writes(binding, call, operands[: self._data])

        body = Recapture(binding, len(binding.graphs) - 1, self._active(binding), self)
        self._taped = body.taped
        self._operands = {i: Outline.of(operands[i]) for i in range(variables.stop) if self.uses[i]}
        # For each joined output or residual, the residual that has its sizes.
        self._output_sizes: dict[int, int] = {}
        self._residual_sizes: dict[int, int] = {}
        with body.reopened():
            for position in attributes["joined"]:
                self._output_sizes[position] = body.emit(dispatch.extent(body.results[position], 0))
        slices = [parameter.cell for parameter in body.recording.parameters[: self._data]]

        def place(value: Value) -> _Place:
            if (cell := capture.base_of(value)) in slices and not capture.path_of(value):
                return _Slice(slices.index(cell))
            if value.stype != DENSE:  # The stack of all the steps' values is dense.
                fallback.warn(call.op.name, call.where)
                value = stored_as(value, DENSE)._value
            return body.emit(value) if is_fixed(value.shape) else self._flatten(body, value)

        graph = binding.graphs[-1]
        unchanged = [i for i in variables if graph.outputs[self._carried[i]] == graph.inputs[i]]
        # Copies, since the caller may write to an initial value. Scalars are stacked instead.
        constants = {i: dispatch.copy(operands[i]) for i in unchanged if operands[i].shape}
        self._places = body.place_residuals(place, constants)
        self._slices = list(dict.fromkeys(p for p in self._places.values() if type(p) is _Slice))
        self.kept = [Saved(operands[place.position], self.label) for place in self._slices]
        if not (body.extras or self.kept):  # Something must count the steps.
            body.extras.append(constant(False, np.dtype(bool), self._device))
            body.taped.extras.append(None)
        body.finish([*body.results[:stacks], *body.extras, *body.results[stacks:]])
        return self._run(binding, call, operands, results, body)

    def _active(self, binding: Binding) -> set[int]:
        """Return the inputs that need a gradient at some step."""
        active = {position for position, use in enumerate(self.inputs) if use}
        while True:
            outputs = depending(binding.graphs[-1], active)
            carried = {position for position, output in self._carried.items() if output in outputs}
            if carried <= active:
                return active
            active |= carried

    def _flatten(self, body: Recapture, value: Value) -> _Flattened:
        outline, flat = Outline.of(value), wrap(value).reshape(-1)._value
        assert outline.description is not None
        elements = body.emit(flat)
        self._residual_sizes[elements] = body.emit(dispatch.extent(flat, 0))
        return _Flattened(elements, body.emit(outline.description.get()), outline)

    def _run(
        self,
        binding: Binding,
        call: Call,
        operands: Sequence[Value],
        results: Sequence[Signature],
        body: Recapture,
    ) -> tuple[Sequence[Value], Sequence[Value]]:
        stacks, end = self._stacks, self._stacks + len(body.extras)
        tests = [
            record(
                as_function(graph, binding.closures, 1),
                _parameters(test),
                binding.site,
                self._device,
            )
            for test, graph in zip(binding.recordings[:-1], binding.graphs, strict=False)
        ]
        taped = Binding([*tests, body.recording])
        shapes = [value.shape for value in operands[: self._data]]
        steps = check_lengths(shapes)
        extras = [
            calls.stack_of(value, steps, joined=position in self._residual_sizes)
            for position, value in enumerate(body.extras)
        ]
        names = call.attributes["names"]
        changes = {
            "body": taped.graphs[-1],
            "names": (*names[:stacks], *[RESIDUAL] * len(extras), *names[stacks:]),
            "joined": (*self._output_sizes, *(stacks + i for i in self._residual_sizes)),
        } | ({"test": taped.graphs[0]} if tests else {})
        values = run(
            taped, call, operands, [*results[:stacks], *extras, *results[stacks:]], **changes
        )
        return [*values[:stacks], *values[end:]], values[stacks:end]

    def saved(self) -> Iterator[Saved]:
        yield from super().saved()
        yield from (x.description for x in self._operands.values() if x.description)

    def pull(self, backward: Pass, totals: Mapping[int, Total]) -> None:
        taped, restore = self._taped, backward.restore
        outputs, residuals = self.split(totals)
        reached = self._reached(outputs, residuals)
        closures = ClosureGradients(self, backward, outputs, reached)
        data = [i for i in range(self._data) if i in reached and backward.wants(self.inputs[i])]
        variables = [i for i in range(self._data, self.closures.start) if i in reached]

        steps = _Steps(self._device)
        stacks = list(map(restore, self.residuals))

        def rows(stack: Value, sizes: int | None) -> _Getter:
            return steps.of_stack(stack) if sizes is None else steps.of_chain(stack, stacks[sizes])

        saved: dict[_Place, _Getter] = {
            i: rows(stack, self._residual_sizes.get(i)) for i, stack in enumerate(stacks)
        }
        for place, kept in zip(self._slices, self.kept, strict=True):
            saved[place] = steps.of_stack(restore(kept))
        seeds = [
            (taped.results[i], rows(total.share(), self._output_sizes.get(i)))
            for i, total in outputs.items()
            if i < self._stacks
        ]
        seeds += [
            (taped.extras[i], rows(total.share(), self._residual_sizes.get(i)))
            for i, total in residuals.items()
        ]

        def step(parameters: Sequence[Value]) -> list[Value]:
            def restore_step(name: Saved) -> Value:
                if name in self.invariants:
                    return restore(self.invariants[name])
                place = self._places[name]
                if not isinstance(place, _Flattened):
                    return saved[place](parameters)
                like = place.outline.blank(lambda _: saved[place.description](parameters))
                value: Value = reshape_like(
                    wrap(saved[place.elements](parameters)), wrap(like)
                )._value
                return value

            inner = closures.start_pass(taped, [*data, *variables], restore_step)
            for i, gradient in zip(variables, parameters[len(steps.data) :], strict=True):
                inner.add(taped.results[self._carried[i]], gradient, is_gift=True)
            for use, getter in seeds:
                inner.add(use, getter(parameters))
            closures.finish_pass(taped, inner)
            grads = [
                _dense(inner.total(taped.sources[i]), restore_step) for i in (*data, *variables)
            ]
            return grads[: len(data)] + _unshared(grads[len(data) :], parameters[: len(steps.data)])

        finals = [self._carried[i] for i in variables]
        last = [_dense(outputs.get(i) or Total(self.outlines[i], restore), restore) for i in finals]
        names = [f"the gradient of input {i}" for i in (*data, *variables)]
        form = calls.Form(lambda: names, self.label[1])
        grads = calls.foreach(step, steps.data, last, form, self._keep_shapes)
        for i, gradient in zip((*data, *variables), grads, strict=True):
            if backward.wants(use := self.inputs[i]):
                array = nd.flip(wrap(gradient), 0) if i < self._data else wrap(gradient)
                backward.add(use, fit(array, self._operands[i], restore))
        closures.pass_on()

    def _reached(self, outputs: Mapping[int, Total], residuals: Mapping[int, Total]) -> set[int]:
        """Return the inputs that a gradient reaches at some step.

        The others must not get zeros instead, which an infinite derivative would make NaN.
        """
        seeded = set(outputs)
        while True:
            reached = self._taped.reaching(seeded, residuals)
            carried = {output for position, output in self._carried.items() if position in reached}
            if carried <= seeded:
                # After no steps, a result's gradient goes straight to the initial value.
                passed = {i for i in self._taped.sources if self._carried.get(i) in outputs}
                return reached | passed
            seeded |= carried


class _Steps:
    """The data of the backward loop."""

    def __init__(self, device: Device) -> None:
        self.data: list[Value] = []
        self._device = device

    def of_stack(self, stack: Value) -> _Getter:
        position, home = len(self.data), stack.device
        self.data.append(nd.flip(wrap(stack).to_device(self._device), 0)._value)
        return lambda parameters: wrap(parameters[position]).to_device(home)._value

    def of_chain(self, chain: Value, sizes: Value) -> _Getter:
        ends = wrap(sizes).cumsum()
        start, end = self.of_stack((ends - wrap(sizes))._value), self.of_stack(ends._value)
        return lambda parameters: (
            wrap(chain)[wrap(start(parameters)) : wrap(end(parameters))]._value
        )


def _parameters(recording: Capture) -> list[Signature]:
    return [Signature(parameter.type, parameter.kind) for parameter in recording.parameters]


def _dense(total: Total, restore: Restore) -> Value:
    """Return a gradient with exactly its array's type, so that a loop's signature is stable."""
    return fit(stored_as(total.share(), DENSE), total.outline, restore).with_kind(Kind.WRITABLE)


def _unshared(variables: Sequence[Value], slices: Sequence[Value]) -> list[Value]:
    """Copy the new loop variables that lack memory of their own, since a step may write to them."""
    taken = set(map(capture.base_of, slices))
    results = []
    for value in variables:
        cell = capture.base_of(value)
        is_own = isinstance(cell, Cell) and cell.outer is None and cell not in taken
        results.append(value if is_own and value.is_whole() else dispatch.copy(value))
        taken.add(cell)
    return results


def _refuse_hidden_writes(binding: Binding, call: Call, data: Sequence[Value]) -> None:
    """Refuse the writes that change what a step reads, but that its tape would not see."""
    for test in binding.recordings[:-1]:
        cells = [*(parameter.cell for parameter in test.parameters), *test.closures.values()]
        if any(cell.is_written and is_inexact(cell.type) for cell in cells):
            raise NotImplementedError(
                f"{call.op.name}: cond is not differentiated, so while recording it must not write "
                "to an array of floats; move that write into func"
            )
    written = set(map(capture.origin, binding.written))
    if any(capture.memory_of(value) in written for value in data):
        raise NotImplementedError(
            f"{call.op.name}: while recording, the body must not write to the array that it loops "
            "over; loop over a copy() of it, or over its indices"
        )

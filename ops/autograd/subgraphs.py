"""A control-flow op's function, captured again with a tape, and the pass back over that tape.

The values that the tape saves are the function's *residuals*. Those that change from call to call
become extra results, and the backward function is given them in place of what was saved.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

from ndflow.ops import capture
from ndflow.ops.autograd.backward import Pass, behind
from ndflow.ops.autograd.history import Node, Restore, Saved, Use, is_inexact, use_of, watch
from ndflow.ops.capture import Capture, Cell, Placeholder
from ndflow.ops.control.binding import Binding
from ndflow.ops.evaluation import evaluate, view_of
from ndflow.ops.graph import Graph
from ndflow.ops.inference import DENSE
from ndflow.ops.registry import ElementwiseOp, ViewOp
from ndflow.ops.shapes import is_fixed
from ndflow.ops.values import Value

if TYPE_CHECKING:
    from ndflow.ops.autograd.control import ControlNode

Place = TypeVar("Place")

RESIDUAL = "a value saved for gradients"  # its name in messages


def depending(graph: Graph, active: Collection[int]) -> set[int]:
    """Return which outputs a gradient may flow back from, to the inputs at `active`."""
    slots = {graph.inputs[position] for position in active}
    for _, inputs, outputs in graph.nodes:
        if not slots.isdisjoint(inputs):
            slots.update(slot for slot in outputs if is_inexact(graph.types[slot]))
    return {position for position, slot in enumerate(graph.outputs) if slot in slots}


class Taped:
    """The tape of one function. Positions are those of its graph's inputs and outputs."""

    def __init__(self) -> None:
        self.sources: dict[int, Use] = {}
        self.results: list[Use | None] = []
        # For each residual that changes, the use at which a second derivative enters the tape.
        self.extras: list[Use | None] = []

    def reaching(self, results: Collection[int], extras: Collection[int]) -> set[int]:
        """Return the inputs that the gradients of these results and extra results reach."""
        uses = [*(self.results[i] for i in results), *(self.extras[i] for i in extras)]
        nodes = set(behind(use.node for use in uses if use))
        return {position for position, use in self.sources.items() if use.node in nodes}

    def start_pass(self, goals: Collection[int], restore: Restore) -> Pass:
        heads = [use.node for use in (*self.results, *self.extras, *self.sources.values()) if use]
        nodes = {self.sources[position].node for position in goals}
        return Pass(behind(heads), nodes.__contains__, restore)


class Recapture:
    """Makes a `Taped`, and the function's new recording, which lacks only its results."""

    def __init__(
        self, binding: Binding, number: int, active: Collection[int], node: ControlNode
    ) -> None:
        self.taped = taped = Taped()
        self.recording = Capture(binding.site)
        self.extras: list[Value] = []
        self._tape = capture.taping.get()
        self._node = node
        self._changing = set(map(capture.origin, binding.written))
        for parameter in binding.recordings[number].parameters:
            self.recording.add_parameter(parameter.type, parameter.kind)
        inputs = [*self.recording.parameters, *binding.closures]
        with self.reopened():
            taped.sources = {position: watch(inputs[position]) for position in sorted(active)}
            outputs = evaluate(binding.graphs[number], inputs)
            taped.results = list(map(use_of, outputs))
        self.results = outputs[: len(outputs) - len(binding.written)]

    @contextmanager
    def reopened(self) -> Iterator[None]:
        with self.recording.recording(), capture.taped(self._tape):
            yield

    def emit(self, value: Value) -> int:
        """Make an extra result of a value, and return its position among those."""
        self.extras.append(value)
        self.taped.extras.append(use_of(value))
        return len(self.extras) - 1

    def place_residuals(
        self, place: Callable[[Value], Place], constants: Mapping[int, Value] | None = None
    ) -> dict[Saved, Place]:
        """Call `place` once for each residual that changes, which may `emit` and save more.

        A loop gives `constants`, the outside values of the parameters that are the same at every
        step. Its stacks are dense, so a sparse residual that never changes is computed outside.
        """
        parameters = self.recording.parameters
        same: dict[capture.Base, Value] = {
            parameters[position].cell: value
            for position, value in (constants or {}).items()
            if value.type == parameters[position].type
            and capture.memory_of(value) not in self._changing
        }
        places: dict[Saved, Place] = {}
        by_memory: dict[object, Place] = {}
        outside: dict[Saved, Value] = {}
        recipes: dict[capture.Base, tuple[Graph, list[Value]]] = {}
        with self.reopened():
            while fresh := [s for s in self._saved() if s not in places and s not in outside]:
                for saved in fresh:
                    value = saved.get()
                    if self._is_invariant(value) or (
                        capture.base_of(value) in same and not value.operands
                    ):
                        outside[saved] = value
                        continue
                    is_stacked_sparse = constants is not None and value.stype != DENSE
                    if is_stacked_sparse and (recipe := self._recipe(value, same)):
                        outside[saved], recipes[capture.base_of(value)] = value, recipe
                        continue
                    key = capture.base_of(value), value.layout, id(value.steps), value.is_detached
                    if key not in by_memory:
                        by_memory[key] = place(value)
                    places[saved] = by_memory[key]
        same |= {cell: evaluate(*recipe)[0] for cell, recipe in recipes.items()}
        for saved, value in outside.items():
            if isinstance(value, Placeholder) and value.cell in same:
                value = view_of(same[value.cell], capture.path_of(value), ())
            self._node.invariants[saved] = Saved(value, self._node.label)
        for saved in *places, *outside:
            saved.value = None  # From here on, it is only a name.
        return places

    def finish(self, results: Sequence[Value]) -> None:
        with self.recording.recording():
            for result in results:
                self.recording.add_result(result)

    def _saved(self) -> dict[Saved, None]:
        taped = self.taped
        uses = list(filter(None, (*taped.results, *taped.extras, *taped.sources.values())))
        holders: list[Use | Node] = [*uses, *behind(use.node for use in uses)]
        return dict.fromkeys(saved for holder in holders for saved in holder.saved())

    def _recipe(
        self, value: Value, same: Mapping[capture.Base, Value]
    ) -> tuple[Graph, list[Value]] | None:
        """Return how to compute a value's base from what never changes, by ops that cannot fail."""
        known = {cell.first_slot: outer for cell, outer in same.items() if isinstance(cell, Cell)}
        for base, closure in self.recording.closures.items():
            if capture.origin(base) not in self._changing:
                known[closure.first_slot] = capture.whole(base)
        graph, cell = self.recording.graph([], []), capture.base_of(value)
        assert isinstance(cell, Cell)
        needed, nodes = {cell.slot}, []
        for node in reversed(graph.nodes):
            if needed.isdisjoint(node.outputs):
                continue
            is_plain = isinstance(node.call.op, ViewOp | ElementwiseOp) and not node.call.late
            if not (is_plain and all(is_fixed(graph.types[slot].shape) for slot in node.inputs)):
                return None
            needed = needed.difference(node.outputs).union(node.inputs)
            nodes.append(node)
        if not needed <= known.keys():
            return None
        inputs = tuple(sorted(needed))
        recipe = Graph(graph.types, inputs, tuple(nodes[::-1]), (cell.slot,), graph.kinds)
        return recipe, [known[slot] for slot in inputs]

    def _is_invariant(self, value: Value) -> bool:
        is_own = isinstance(value, Placeholder) and value.cell.capture() is self.recording
        return not is_own and capture.memory_of(value) not in self._changing

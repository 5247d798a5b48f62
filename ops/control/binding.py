"""The one routine that captures a control-flow op's functions and binds them to their inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from ndflow.engine._site import Site
from ndflow.ops import capture, dispatch
from ndflow.ops.capture import Base, Capture, Footprint
from ndflow.ops.control.driver import ControlOp, Driver, Interface
from ndflow.ops.dispatch import Operand
from ndflow.ops.graph import Graph
from ndflow.ops.registry import Attributes, Call
from ndflow.ops.values import Kind, Type, Value
from ndflow.ops.view import TrackedChunk, View
from ndflow.storage.device import Device

# A user's function, with its nested arguments and results flattened.
Function: TypeAlias = Callable[[Sequence[Value]], Sequence[Operand]]


class SignatureError(TypeError, ValueError):
    """Values that must match in structure, dtype, shape or device do not."""


class Signature(NamedTuple):
    """All that captured code may depend on, of a parameter or a result."""

    type: Type
    kind: Kind


def record(
    function: Function, parameters: Sequence[Signature], site: Site, device: Device
) -> Capture:
    """Capture a function. Python numbers among its results are placed on `device`."""
    recording = Capture(site)
    for parameter in parameters:
        recording.add_parameter(*parameter)
    with recording.recording():
        for result in function(recording.parameters):
            recording.add_result(dispatch.as_value(result, device))
    return recording


class Binding:
    """The captured functions of one op. All their graphs take the same closures."""

    def __init__(self, recordings: Sequence[Capture]) -> None:
        self._site = recordings[0].site
        cells = [item for recording in recordings for item in recording.closures.items()]
        self._closures = list(dict.fromkeys(base for base, _ in cells))
        self.written: list[Base] = list(dict.fromkeys(b for b, cell in cells if cell.is_written))
        self.graphs: list[Graph] = [r.graph(self._closures, self.written) for r in recordings]
        self._footprints: dict[Footprint, bool] = {}
        self._read_by_python: set[TrackedChunk] = set()
        for recording in recordings:
            _merge(self._footprints, recording.footprints)
            self._read_by_python |= recording.read_by_python

    def apply(
        self,
        op: ControlOp,
        operands: Sequence[Value],
        results: Sequence[Signature],
        attributes: Attributes,
    ) -> list[Value]:
        """Push the op, or add it to the function that is being captured around it."""
        if self._read_by_python.intersection(self.written):
            raise RuntimeError(
                f"{op.name}: a function both writes to an array and converts it to a Python value, "
                "which would be frozen at capture; keep it as an array, and branch with nd.cond"
            )
        written = tuple(map(self._closures.index, self.written))
        interface = Interface(len(operands), tuple(result.type for result in results), written)
        call = Call(op, {**attributes, "interface": interface}, self._site)
        outer = capture.active.get()
        values = self._push(call, operands) if outer is None else self._add(call, operands, outer)
        return [value.with_kind(r.kind) for value, r in zip(values, results, strict=True)]

    def _push(self, call: Call, operands: Sequence[Value]) -> Sequence[Value]:
        closures = [View(c, c.shape) for c in self._closures if isinstance(c, TrackedChunk)]
        reads: list[View] = []
        writes: list[View] = []
        for (chunk, layout), is_written in self._footprints.items():
            view = View(chunk, layout.shape if layout else chunk.shape)
            view.layout = layout
            (writes if is_written else reads).append(view)
        return Driver(call, [*dispatch.as_views([*operands]), *closures]).push(reads, writes)

    def _add(self, call: Call, operands: Sequence[Value], outer: Capture) -> Sequence[Value]:
        _merge(outer.footprints, self._footprints)
        outer.read_by_python |= self._read_by_python
        inputs = [*map(outer.read, operands), *(outer.cell_for(b).slot for b in self._closures)]
        types = call.attributes["interface"].results
        updated = [outer.cell_for(base) for base in self.written]
        outputs = outer.record(call, inputs, [*types, *(cell.type for cell in updated)])
        for cell, version in zip(updated, outputs[len(types) :], strict=True):
            cell.slot = version.cell.slot
        return outputs[: len(types)]


def _merge(footprints: dict[Footprint, bool], others: dict[Footprint, bool]) -> None:
    for footprint, is_written in others.items():
        footprints[footprint] = footprints.get(footprint, False) or is_written

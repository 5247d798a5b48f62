"""The one routine that captures a control-flow op's functions and binds them to their inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from ndflow.engine._site import Site
from ndflow.ops import capture, dispatch
from ndflow.ops.capture import Base, Capture, Footprint
from ndflow.ops.control.driver import Driver
from ndflow.ops.dispatch import Operand
from ndflow.ops.graph import Graph, Interface
from ndflow.ops.registry import Attributes, Call, Op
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
        self.recordings = recordings
        self.site = recordings[0].site
        cells = [item for recording in recordings for item in recording.closures.items()]
        bases = list(dict.fromkeys(base for base, _ in cells))
        self.closures = list(map(capture.whole, bases))
        self.written: list[Base] = list(dict.fromkeys(b for b, cell in cells if cell.is_written))
        self.written_positions = tuple(map(bases.index, self.written))
        self.graphs: list[Graph] = [r.graph(bases, self.written) for r in recordings]
        self._bases = bases
        self._footprints: dict[Footprint, bool] = {}
        self.read_by_python: set[TrackedChunk] = set()
        for recording in recordings:
            _merge(self._footprints, recording.footprints)
            self.read_by_python |= recording.read_by_python

    def regions(self, *, written: bool) -> list[View]:
        """Return the real memory that the functions write, or else that which they only read."""
        views = []
        for (chunk, layout), is_written in self._footprints.items():
            if is_written == written:
                views.append(View(chunk, layout.shape if layout else chunk.shape))
                views[-1].layout = layout
        return views

    def apply(
        self,
        op: Op,
        operands: Sequence[Value],
        results: Sequence[Signature],
        attributes: Attributes,
    ) -> list[Value]:
        """Push the op, or add it to the function that is being captured around it."""
        if self.read_by_python.intersection(self.written):
            raise RuntimeError(
                f"{op.name}: a function both writes to an array and converts it to a Python value, "
                "which would be frozen at capture; keep it as an array, and branch with nd.cond"
            )
        types = tuple(result.type for result in results)
        interface = Interface(len(operands), types, self.written_positions)
        call = Call(op, {**attributes, "interface": interface}, self.site)
        inputs = [*operands, *self.closures]
        outer = capture.current(inputs)
        tape = capture.taping.get()
        if tape and tape.follows(inputs):
            return list(tape.record_control(self, call, operands, results))
        values: Sequence[Value]
        if outer is None:
            reads, writes = self.regions(written=False), self.regions(written=True)
            for view in writes:
                dispatch.announce_write(view, op.name, self.site, is_whole=False)
            values = Driver(call, dispatch.as_views(inputs)).push(reads, writes)
        else:
            values = self._add(call, operands, outer)
        return [value.with_kind(r.kind) for value, r in zip(values, results, strict=True)]

    def _add(self, call: Call, operands: Sequence[Value], outer: Capture) -> Sequence[Value]:
        updated = [outer.writable(outer.cell_for(base)) for base in self.written]
        for base in self.written:
            dispatch.announce_write(capture.whole(base), call.op.name, self.site, is_whole=False)
        _merge(outer.footprints, self._footprints)
        outer.read_by_python |= self.read_by_python
        inputs = [*map(outer.read, operands), *(outer.cell_for(b).slot for b in self._bases)]
        types = call.attributes["interface"].results
        outputs = outer.record(call, inputs, [*types, *(cell.type for cell in updated)])
        for cell, version in zip(updated, outputs[len(types) :], strict=True):
            cell.slot = version.cell.slot
        return outputs[: len(types)]


def _merge(footprints: dict[Footprint, bool], others: dict[Footprint, bool]) -> None:
    for footprint, is_written in others.items():
        footprints[footprint] = footprints.get(footprint, False) or is_written

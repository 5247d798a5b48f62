"""A program as people read it: names for its values, and a line for each node, with its types."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ndflow.ops.control.binding import SignatureError
from ndflow.ops.graph import Program
from ndflow.ops.graphs.inference import Inference
from ndflow.ops.graphs.network import Region
from ndflow.ops.graphs.spelling import quoted, spell
from ndflow.ops.values import Type


class Variable(NamedTuple):
    number: int  # unique in the listing
    name: str
    type: str
    is_number: bool = False  # Then its name is its value.


class Line(NamedTuple):
    call: str
    operands: list[Variable]
    results: list[Variable]
    falls_back: bool
    functions: dict[str, Function]


class Function(NamedTuple):
    """What it closes over goes by the name that it has outside."""

    parameters: list[Variable]
    lines: list[Line]
    results: list[Variable]


class Listing:
    """It never waits, and never raises: after a conflict, it shows the types as recorded."""

    def __init__(self, program: Program) -> None:
        self._inference = inference = Inference(program)
        self._types: Sequence[Type] = inference.network.types
        self._count = 0
        self.conflict = ""
        try:
            rows = zip(
                self._types, inference.shapes, inference.dtypes, inference.stypes, strict=True
            )
            self._types = [Type(shape, dtype, x.device, stype) for x, shape, dtype, stype in rows]
        except SignatureError as error:
            self.conflict = str(error)
        root = inference.network.root
        self._device = self._types[root.inputs[0]].device if root.inputs else None
        slots = iter(root.inputs)
        inputs = [self._variable(next(slots), quoted(name)) for name in program.names]
        self.bound = [
            self._variable(slot)
            if view.chunk.number is None
            else self._variable(slot, repr(view.chunk.number))._replace(is_number=True)
            for slot, view in zip(slots, program.bound, strict=True)
        ]
        self.main = self._function(root, inputs, self.bound)

    def _variable(self, slot: int, name: str = "") -> Variable:
        shape, dtype, device, stype = self._types[slot]
        facts = " ".join("?" if fact is None else str(fact) for fact in (shape, dtype, stype))
        self._count += not name
        place = "" if self._device in (None, device) else f" on {device}"
        return Variable(slot, name or f"%{self._count}", facts + place)

    def _function(
        self, region: Region, parameters: list[Variable], closures: Sequence[Variable]
    ) -> Function:
        graph = region.graph
        variables = dict(zip(graph.inputs, [*parameters, *closures], strict=True))
        lines = []
        for position, node in enumerate(graph.nodes):
            operands = [variables[slot] for slot in node.inputs]
            results = [self._variable(region.first + slot) for slot in node.outputs]
            variables.update(zip(node.outputs, results, strict=True))
            functions = {}
            if inner := region.inner.get(position):
                split = node.call.attributes["interface"].operands
                operands, closed = operands[:split], operands[split:]
                for name, body in inner.items():
                    own = body.inputs[: len(body.inputs) - len(closed)]
                    functions[name] = self._function(body, list(map(self._variable, own)), closed)
            source = graph.types[node.inputs[0]].shape if node.inputs else None
            call = spell(node, [operand.name for operand in operands], source)
            falls_back = not self.conflict and self._inference.falls_back(region, position)
            lines.append(Line(call, operands, results, falls_back, functions))
        return Function(parameters, lines, [variables[slot] for slot in graph.outputs])

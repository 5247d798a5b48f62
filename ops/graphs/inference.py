"""All that is forced of a program's types, given something of its named inputs."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from ndflow.ops.graph import Program
from ndflow.ops.graphs.aspects import Aspect, Dtypes, Shapes, ShapesAtCall, Stypes, held_as
from ndflow.ops.graphs.network import Network, Region
from ndflow.ops.graphs.solver import Solver
from ndflow.ops.inference import Known


class Inference:
    """Each list is by slot of the `network`, and is worked out, or raises, on first use."""

    def __init__(
        self,
        program: Program,
        *,
        shapes: Mapping[str, Any] = {},
        dtypes: Mapping[str, Any] = {},
        stypes: Mapping[str, Any] = {},
    ) -> None:
        graph, names, _ = program
        self._slots = dict(zip(names, graph.inputs, strict=False))
        self._shapes, self._dtypes, self._stypes = shapes, dtypes, stypes
        self.network = Network(graph, dynamic=set(graph.inputs[len(names) :]))

    @cached_property
    def shapes(self) -> Known:
        network = self.network
        shapes = self._solve(Shapes(network), self._shapes)
        rows = (link.slots[1] for link in network.links if link.relation == "stacks")
        if any(network.dynamism[row] for row in rows):
            # After no steps, a stack has 0 for each extent that was unknown at the call.
            return self._solve(ShapesAtCall(network), self.ends(shapes)[0])
        return shapes

    @cached_property
    def dtypes(self) -> Known:
        return list(map(held_as, self._solve(Dtypes(self.network), self._dtypes)))

    @cached_property
    def stypes(self) -> Known:
        return self._solve(self._storage, self._stypes)

    def falls_back(self, region: Region, position: int) -> bool:
        """Tell whether a node is sure to make a sparse array dense."""
        return any(self._storage.falls_back(link, self.stypes) for link in region.links[position])

    def ends(self, facts: Known) -> tuple[dict[str, Any], Known]:
        """Pick out the named inputs and the outputs."""
        inputs = {name: facts[slot] for name, slot in self._slots.items()}
        return inputs, [facts[slot] for slot in self.network.root.outputs]

    @cached_property
    def _storage(self) -> Stypes:
        return Stypes(self.network, self.shapes)

    def _solve(self, aspect: Aspect, known: Mapping[str, Any]) -> Known:
        given = {self._slots[name]: fact for name, fact in known.items() if fact is not None}
        return Solver(aspect, {slot: name for name, slot in self._slots.items()}).solve(given)

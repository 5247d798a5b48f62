"""All that is forced of a program's types, given something of its named inputs."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from ndflow.ops.graph import Program
from ndflow.ops.graphs.aspects import Aspect, Dtypes, Shapes, Stypes, held_as
from ndflow.ops.graphs.network import Link, Network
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
        self._given = {Shapes: shapes, Dtypes: dtypes, Stypes: stypes}
        self.network = Network(graph, dynamic=set(graph.inputs[len(names) :]))

    @cached_property
    def shapes(self) -> Known:
        return self._solve(Shapes(self.network))

    @cached_property
    def dtypes(self) -> Known:
        return list(map(held_as, self._solve(Dtypes(self.network))))

    @cached_property
    def stypes(self) -> Known:
        return self._solve(self._storage)

    def falls_back(self, link: Link) -> bool:
        """Tell whether an op is sure to make its sparse inputs dense."""
        stypes = [self.stypes[slot] for slot in link.slots[: -link.call.op.num_outputs]]
        return None not in stypes and all(c.falls_back for c in self._storage.choices(link, stypes))

    def ends(self, facts: Known) -> tuple[dict[str, Any], Known]:
        """Pick out the named inputs and the outputs."""
        inputs = {name: facts[slot] for name, slot in self._slots.items()}
        return inputs, [facts[slot] for slot in self.network.root.outputs]

    @cached_property
    def _storage(self) -> Stypes:
        return Stypes(self.network, self.shapes)

    def _solve(self, aspect: Aspect) -> Known:
        given = {self._slots[name]: fact for name, fact in self._given[type(aspect)].items()}
        return Solver(aspect, {slot: name for name, slot in self._slots.items()}).solve(given)

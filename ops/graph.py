"""The one graph form, which eager fusion and control flow both go through.

A graph is in single assignment: values are numbered slots, each made by one node or given as an
input. An in-place write is an `UPDATE` node that makes the next version of a value. The version
that it replaces is never used again, so running the nodes in order may update in place.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import attrs

from ndflow.ops.registry import Call, Op
from ndflow.ops.values import Kind, Type
from ndflow.ops.view import View

# Its inputs are the base, the late inputs of the view `steps` that lead to the part written, and
# the other inputs of `write`, which is the call of a write op. Whoever runs the graph applies it.
UPDATE = Op("update", NotImplemented)


class Node(NamedTuple):
    call: Call
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @property
    def subgraphs(self) -> list[Graph]:
        """The functions of a control-flow op."""
        items = self.call.attributes.values()
        flat = [x for item in items for x in (item if type(item) is tuple else (item,))]
        return [item for item in flat if isinstance(item, Graph)]

    @property
    def written(self) -> Sequence[int]:
        """The inputs that it updates in place. Their next versions are its last outputs."""
        if self.call.op is UPDATE:
            return self.inputs[:1]
        if self.call.op.is_opaque or not (interface := self.call.attributes.get("interface")):
            return ()
        return [self.inputs[interface.operands + position] for position in interface.written]


@attrs.frozen(eq=False, slots=False)
class Graph:
    types: tuple[Type, ...]  # by slot
    inputs: tuple[int, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]
    # The slots that are read as scalars, or as Python numbers.
    kinds: Mapping[int, Kind] = attrs.Factory(dict)

    @cached_property
    def notes(self) -> dict[object, Any]:
        """What a compiler has worked out about it, to be found again."""
        return {}

    @cached_property
    def is_random(self) -> bool:
        return any(
            node.call.op.is_random or any(graph.is_random for graph in node.subgraphs)
            for node in self.nodes
        )

    @cached_property
    def written(self) -> set[int]:
        """The slots that are updated in place."""
        return {slot for node in self.nodes for slot in node.written}

    @cached_property
    def expiries(self) -> list[list[int]]:
        """For each node, the slots that nothing needs after it."""
        last_use = {
            slot: position
            for position, node in enumerate(self.nodes)
            for slot in (*node.inputs, *node.outputs)
        }
        expiries: list[list[int]] = [[] for _ in self.nodes]
        for slot, position in last_use.items():
            if slot not in self.outputs:
                expiries[position].append(slot)
        return expiries


class GraphBuilder:
    def __init__(self) -> None:
        self.types: list[Type] = []
        self._nodes: list[Node] = []
        self._kinds: dict[int, Kind] = {}

    def add_slot(self, type: Type) -> int:
        self.types.append(type)
        return len(self.types) - 1

    def add_node(self, call: Call, inputs: Sequence[int], types: Sequence[Type]) -> tuple[int, ...]:
        outputs = tuple(map(self.add_slot, types))
        self._nodes.append(Node(call, tuple(inputs), outputs))
        return outputs

    def mark(self, slot: int, kind: Kind) -> None:
        self._kinds[slot] = kind

    def build(self, inputs: Sequence[int], outputs: Sequence[int]) -> Graph:
        types, nodes = tuple(self.types), tuple(self._nodes)
        return Graph(types, tuple(inputs), nodes, tuple(outputs), self._kinds)


class Program(NamedTuple):
    """A graph whose first inputs are named, and whose others are `bound` to arrays."""

    graph: Graph
    names: tuple[str, ...]
    bound: tuple[View, ...]

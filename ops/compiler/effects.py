"""What a pass must know before it drops, merges or moves a node."""

from __future__ import annotations

import numpy as np

from ndflow.ops.families import creation, ordering, reductions
from ndflow.ops.families.indexing import ASSIGN
from ndflow.ops.families.products import MATMUL
from ndflow.ops.graph import UPDATE, Graph, Node
from ndflow.ops.inference import DENSE
from ndflow.ops.registry import ElementwiseOp, ViewOp
from ndflow.ops.shapes import is_fixed

# Once shapes have been checked, these take any values.
_TOTAL = frozenset(
    (
        *(reductions.SUM, reductions.MEAN, reductions.PROD, reductions.MAX, reductions.MIN),
        *(reductions.ARGMAX, reductions.ARGMIN, reductions.ANY, reductions.ALL),
        *(reductions.VAR, reductions.STD, reductions.CUMSUM),
        *(ordering.CONCAT, ordering.STACK, ordering.SORT, ordering.ARGSORT),
        *(creation.ARANGE, creation.LINSPACE, creation.EYE, MATMUL),
    )
)


def is_view(node: Node) -> bool:
    return isinstance(node.call.op, ViewOp)


class Effects:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._viewed: dict[int, int] = {}
        self._earlier: dict[int, int] = {}
        # Views that are checked only as they are read.
        self._unchecked: set[int] = set()
        for node in graph.nodes:
            if is_view(node):
                self._viewed[node.outputs[0]] = self.version(node.inputs[0])
                if not self._is_checked(node):
                    self._unchecked.update(node.outputs)
            for before, after in zip(node.written[::-1], node.outputs[::-1], strict=False):
                self._earlier[after] = self.memory(before)
        self._returned = set(map(self.version, graph.outputs))

    def version(self, slot: int) -> int:
        """Return the slot that this one is a view of, or else itself."""
        return self._viewed.get(slot, slot)

    def memory(self, slot: int) -> int:
        """Return the input or the new array that a slot's elements lie in."""
        slot = self.version(slot)
        return self._earlier.get(slot, slot)

    def is_overwritten(self, slot: int) -> bool:
        return self.version(slot) in self._graph.written

    def must_be_own(self, slot: int) -> bool:
        """Tell whether a value may be written to, here or by whoever gets the results."""
        return self.is_overwritten(slot) or self.version(slot) in self._returned

    def writes_input(self, node: Node) -> bool:
        """Inputs may share memory, so such a write may change any of them."""
        return any(self.memory(slot) in self._graph.inputs for slot in node.written)

    def cannot_fail(self, node: Node) -> bool:
        """Tell whether a node does nothing but give its outputs, short of running out of memory."""
        op = node.call.op
        if not self._is_checked(node):
            return False
        if op is UPDATE:
            steps, write = node.call.attributes["steps"], node.call.attributes["write"]
            is_plain = write.op is ASSIGN and not any(step.call.late for step in steps)
            return is_plain and not self.writes_input(node)
        if op.kernel is np.power:  # An integer has no negative powers.
            return self._graph.types[node.outputs[0]].dtype.kind in "fc"
        return isinstance(op, ElementwiseOp | ViewOp) or op in _TOTAL

    def _is_checked(self, node: Node) -> bool:
        types = (self._graph.types[slot] for slot in (*node.inputs, *node.outputs))
        return (
            not node.call.late
            and self._unchecked.isdisjoint(node.inputs)
            and all(is_fixed(type.shape) and type.stype == DENSE for type in types)
        )

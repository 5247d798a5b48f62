"""`dense += sparse` in a graph, which holds it as a dense sum and then a write of that sum."""

from __future__ import annotations

from ndflow.ops.families.indexing import ASSIGN
from ndflow.ops.graph import UPDATE, Graph, Node, remembered
from ndflow.ops.registry import Call
from ndflow.ops.shapes import is_fixed
from ndflow.ops.sparse.choice import is_sparse_update
from ndflow.ops.sparse.kernels import COMBINE_INTO


@remembered
def merged(graph: Graph) -> list[tuple[Node, list[int]]]:
    """Return the nodes with their expiries, but each such pair as one write of what is stored."""
    schedule: list[tuple[Node, list[int]]] = []
    for node, expired in zip(graph.nodes, graph.expiries, strict=True):
        if schedule and _writes_sum(graph, schedule[-1][0], node, expired):
            (call, operands, (total,)), earlier = schedule.pop()
            write = Call(COMBINE_INTO, {"ufunc": call.op.kernel}, call.site)
            update = node.call._replace(attributes=node.call.attributes | {"write": write})
            node = Node(update, (node.inputs[0], *operands), node.outputs)
            expired = [*earlier, *(slot for slot in expired if slot != total)]
        schedule.append((node, expired))
    return schedule


def _writes_sum(graph: Graph, addition: Node, node: Node, expired: list[int]) -> bool:
    if node.call.op is not UPDATE or node.call.attributes["write"].op is not ASSIGN:
        return False
    if node.inputs[1:] != addition.outputs or node.inputs[1] not in expired:
        return False
    types = [graph.types[slot] for slot in addition.inputs]
    if not (is_sparse_update(addition.call, types) and is_fixed(types[0].shape)):
        return False
    slot, makers = addition.inputs[0], graph.makers  # It must be the very view that is written.
    for step in reversed(node.call.attributes["steps"]):
        if slot not in makers or makers[slot].call[:2] != step.call[:2]:
            return False
        slot = makers[slot].inputs[0]
    # An assignment may cast in ways that `+=` does not.
    is_cast = graph.types[node.inputs[1]].dtype != types[0].dtype
    return slot == node.inputs[0] and not (
        is_cast and "of" not in node.call.attributes["write"].attributes
    )

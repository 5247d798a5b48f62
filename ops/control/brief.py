"""A compiled function that is one brief kernel, with ready inputs, runs at once in the caller."""

from __future__ import annotations

from collections.abc import Sequence

from ndflow.engine._settings import settings
from ndflow.ops import inline
from ndflow.ops.compiler.grouping import GROUP, grouped
from ndflow.ops.compiler.invariants import LITERAL
from ndflow.ops.graph import Graph, remembered
from ndflow.ops.native.loops import CpuGroup
from ndflow.ops.view import View


def try_inline(graph: Graph, count: int, inputs: Sequence[View]) -> list[View] | None:
    """Return a graph's first `count` outputs, or None with nothing changed."""
    if not (settings.native and _is_one_group(graph, count)):
        return None
    *literals, (call, sources, outputs) = grouped(graph).nodes
    slots = dict(zip(graph.inputs, inputs, strict=True))
    for literal in literals:
        slots[literal.outputs[0]] = View.of(**literal.call.attributes)
    group = CpuGroup.if_brief(call, [slots[slot] for slot in sources])
    results = inline.try_brief(group, inputs) if group else None
    if results is None:
        return None
    return [results[outputs.index(slot)] for slot in graph.outputs[:count]]


@remembered
def _is_one_group(graph: Graph, count: int) -> bool:
    """Tell whether a kernel does all the work, and gives each result an array of its own."""
    nodes, returned = grouped(graph).nodes, set(graph.outputs[:count])
    if not nodes or [node.call.op for node in nodes] != [*[LITERAL] * (len(nodes) - 1), GROUP]:
        return False
    made = nodes[-1].outputs[: len(nodes[-1].call.attributes["interface"].results)]
    return len(returned) == count and returned.issubset(made)

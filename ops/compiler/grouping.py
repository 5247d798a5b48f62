"""Joining each run of small ops into one native *group*. The other nodes stay as they are."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import attrs

from ndflow.ops.compiler.effects import Effects, is_view
from ndflow.ops.graph import UPDATE, Graph, Interface, Node, PlannedOp, remembered
from ndflow.ops.loops.statements import Unsuitable
from ndflow.ops.native.estimates import MOST_FOR_A_STEP, estimate
from ndflow.ops.native.loops import CpuGroup
from ndflow.ops.plans import plan_for
from ndflow.ops.registry import Call
from ndflow.ops.view import View

if TYPE_CHECKING:
    from ndflow.ops.control.driver import Driver

# Fewer ops than this take no longer as NumPy calls than as one launch.
LEAST_OPS = 3
# The time to compile grows faster than the number of statements.
_MOST_STATEMENTS = 250


class Member(NamedTuple):
    """A node, and the views that it reads."""

    node: Node
    views: list[Node]
    cost: float = 0
    statements: int = 0
    obstacle: str = ""  # why it can be in no group


def _start(driver: Driver, call: Call, inputs: Sequence[View]) -> list[View]:
    return CpuGroup(call, inputs).compute(driver.fail)


GROUP = PlannedOp("native", _start)


@remembered
def grouped(graph: Graph) -> Graph:
    runs, nodes = list(runs_of(graph)), []
    returned = _views_behind(graph, graph.outputs)
    last_reads = {
        slot: number
        for number, reader in enumerate([*map(_nodes_of, runs), returned])
        for node in reader
        for slot in node.inputs
    } | dict.fromkeys(graph.outputs, len(runs))
    for number, run in enumerate(runs):
        if is_group(run):
            made = (slot for member in run for slot in member.node.outputs)
            live = [slot for slot in made if last_reads.get(slot, 0) > number]
            nodes.append(_group(graph, _nodes_of(run), live))
        else:
            nodes += _nodes_of(run)
    return attrs.evolve(graph, nodes=(*nodes, *returned)) if any(map(is_group, runs)) else graph


def runs_of(graph: Graph) -> Iterator[list[Member]]:
    """Yield the nodes in order: together those that can share a kernel, and the others alone."""
    run: list[Member] = []
    cost = statements = 0.0
    for member in _members(graph):
        cost, statements = cost + member.cost, statements + member.statements
        is_full = cost > MOST_FOR_A_STEP or statements > _MOST_STATEMENTS
        if run and (is_full or member.obstacle or run[-1].obstacle):
            yield run
            run, cost, statements = [], member.cost, member.statements
        run.append(member)
    if run:
        yield run


def is_group(run: Sequence[Member]) -> bool:
    is_worth = len(run) >= LEAST_OPS or any(member.node.subgraphs for member in run)
    return is_worth and not run[0].obstacle


def is_large(graph: Graph, node: Node) -> bool:
    """Tell whether a node is fused with its neighbours as it is pushed, and uses all workers."""
    if node.call.op is UPDATE or node.subgraphs or node.call.op.is_opaque:
        return False
    inputs = [View.new(graph.types[slot]) for slot in node.inputs]
    return plan_for(node.call, inputs, graph.types[node.outputs[0]].device, warns=False).is_native


def _members(graph: Graph) -> Iterator[Member]:
    for node in graph.nodes:
        if is_view(node):
            continue
        member = Member(node, _views_behind(graph, node.inputs))
        try:
            if isinstance(node.call.op, PlannedOp):
                raise Unsuitable("it is planned apart")
            alone = _group(graph, [*member.views, node], node.outputs)
            cost, statements = estimate(alone.call, [graph.types[slot] for slot in alone.inputs])
            if is_large(graph, node):
                raise Unsuitable("it is large")
            yield member._replace(cost=cost, statements=statements)
        except Unsuitable as reason:
            yield member._replace(obstacle=str(reason))


def _views_behind(graph: Graph, slots: Iterable[int]) -> list[Node]:
    """A view's slot is made after those that it reads, so their numbers give the order."""
    views: dict[int, Node] = {}
    frontier = list(slots)
    while frontier:
        slot = frontier.pop()
        if slot not in views and (maker := graph.makers.get(slot)) and is_view(maker):
            views[slot] = maker
            frontier += maker.inputs
    return [views[slot] for slot in sorted(views)]


def _nodes_of(run: Sequence[Member]) -> list[Node]:
    return [node for member in run for node in (*member.views, member.node)]


def _group(graph: Graph, nodes: Sequence[Node], live: Sequence[int]) -> Node:
    """Return a node that stands for some nodes, of whose outputs the `live` ones are needed."""
    made = {slot for node in nodes for slot in node.outputs}
    inputs = tuple(dict.fromkeys(x for node in nodes for x in node.inputs if x not in made))
    effects = Effects(Graph(graph.types, inputs, tuple(nodes), ()))
    latest = {effects.memory(x): x for node in nodes if node.written for x in node.outputs}
    written = [position for position, slot in enumerate(inputs) if slot in latest]
    results = [slot for slot in live if effects.memory(slot) not in inputs]
    outputs = (*results, *(latest[inputs[position]] for position in written))
    attributes = {
        "body": Graph(graph.types, inputs, tuple(nodes), outputs),
        "interface": Interface(0, tuple(graph.types[slot] for slot in results), tuple(written)),
    }
    site = next(node.call.site for node in nodes if not is_view(node))
    return Node(Call(GROUP, attributes, site), inputs, outputs)

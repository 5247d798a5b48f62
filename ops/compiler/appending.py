"""Appending to a loop variable in place, in memory that doubles when it is full."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import attrs

from ndflow.ops import eager
from ndflow.ops.compiler.effects import Effects
from ndflow.ops.families.indexing import ASSIGN, INDEX, along
from ndflow.ops.families.ordering import CONCAT
from ndflow.ops.graph import Graph, Node, PlannedOp, remembered
from ndflow.ops.inference import DENSE
from ndflow.ops.plans import plan_for
from ndflow.ops.registry import Call, Slice
from ndflow.ops.shapes import is_fixed, replace_axis
from ndflow.ops.view import View

if TYPE_CHECKING:
    from ndflow.ops.control.driver import Driver


class Appending(NamedTuple):
    body: Graph
    growing: frozenset[int]  # the variables, by position, that are the start of a larger array


@remembered
def with_appends(body: Graph, test: Graph, first: int, count: int) -> Appending:
    """Rewrite a `while_loop`'s body, whose outputs have `count` variables from `first` on.

    A variable's new value shares memory with its old one, so nothing may write to either.
    """
    effects, following = Effects(body), body.outputs[first : first + count]
    appends: dict[int, Node] = {}
    growing = set()
    for position, (old, new) in enumerate(zip(body.inputs, following, strict=False)):
        chain = _concats(body, old, new)
        versions = {old, *(node.outputs[0] for node in chain)}
        holders = sum(effects.version(slot) in versions for slot in following)
        is_written = test.inputs[position] in test.written or any(
            map(effects.is_overwritten, versions)
        )
        if chain and holders == 1 and not is_written:
            growing.add(position)
            for node in chain:
                call = Call(APPEND, node.call.attributes | {"variable": position}, node.call.site)
                appends[node.outputs[0]] = node._replace(call=call)
    nodes = tuple(appends.get(x.outputs[0], x) if x.outputs else x for x in body.nodes)
    return Appending(attrs.evolve(body, nodes=nodes) if appends else body, frozenset(growing))


def _concats(body: Graph, old: int, new: int) -> list[Node]:
    """Return the nodes that lead from one slot to another, if they all append along one axis."""
    chain: list[Node] = []
    if is_fixed(body.types[old].shape):
        return []
    while new != old:
        node = body.makers.get(new)
        if node is None or node.call.op is not CONCAT:
            return []
        types = [body.types[slot] for slot in (*node.inputs, new)]
        is_alike = all(x.stype == DENSE and x.device is types[0].device for x in types)
        is_alike = is_alike and types[0].dtype == types[-1].dtype
        if not is_alike or (chain and node.call.attributes != chain[0].call.attributes):
            return []
        chain.append(node)
        new = node.inputs[0]
    return chain


def _append(driver: Driver, call: Call, inputs: Sequence[View]) -> list[View]:
    axis, variable = call.attributes["axis"], call.attributes["variable"]
    shapes: list[Any] = [view.shape for view in inputs]
    shape: Any = plan_for(Call(CONCAT, {"axis": axis}), inputs, inputs[0].device).types[0].shape

    def part(whole: View, start: int, stop: int) -> View:
        return eager.view(Call(INDEX, {"key": along(axis, Slice(start, stop))}, call.site), whole)

    reserve: Any = driver.reserves.get(variable)
    start, pieces = shapes[0][axis], list(zip(inputs, shapes, strict=True))
    if reserve is not None and shape[axis] <= reserve.shape[axis]:
        del pieces[0]  # It is the start of the reserve.
    else:
        start, roomy = 0, replace_axis(shape, axis % len(shape), 2 * shape[axis])
        reserve = driver.reserves[variable] = View.new(inputs[0].type._replace(shape=roomy))
    assignment = Call(ASSIGN, {"fit": "exact"}, call.site)
    for view, extents in pieces:
        eager.write(assignment, part(reserve, start, start + extents[axis]), [view])
        start += extents[axis]
    return [part(reserve, 0, start)]


APPEND = PlannedOp(CONCAT.name, _append, needs_shapes=True)

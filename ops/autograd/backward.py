"""The backward pass: a walk from the youngest node to the oldest, which only pushes work."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from operator import attrgetter

from ndflow.ops.autograd.history import Node, Restore, Saved, Source, Use
from ndflow.ops.autograd.totals import Path, Total, bind
from ndflow.ops.gradients import Scattered
from ndflow.ops.inference import ROW_SPARSE
from ndflow.ops.values import Value


def behind(heads: Iterable[Node], *, touching: bool = False, since: int = -1) -> list[Node]:
    """Return `heads` and the nodes that they use, oldest first, but none older than `since`."""
    found = {node for node in heads if node.age >= since}
    frontier = list(found)
    while frontier:
        node = frontier.pop()
        for other, *_ in node.reads if touching else filter(None, node.uses):
            if other.age >= since and other not in found:
                found.add(other)
                frontier.append(other)
    return sorted(found, key=attrgetter("age"))


class Pass:
    """Goes over `nodes`, and computes only the gradients that lead to a goal."""

    def __init__(
        self, nodes: list[Node], is_goal: Callable[[Node], bool], restore: Restore = Saved.get
    ) -> None:
        self.restore = restore
        self._nodes = nodes
        self.goals = {node: None for node in nodes if is_goal(node)}
        self._wanted: set[Node] = set()
        for node in nodes:
            if node.is_spent or node in self.goals or any(map(self.wants, node.uses)):
                self._wanted.add(node)
        self._totals: dict[Node, dict[int, Total]] = {}

    def wants(self, use: Use | None) -> bool:
        return use is not None and use.node in self._wanted

    def total(self, use: Use) -> Total:
        """Return the gradient so far of the base that is used."""
        totals = self._totals.setdefault(use.node, {})
        if use.result not in totals:
            leaves = use.node.leaves if isinstance(use.node, Source) else []
            stypes = [use.base.type.stype, *(x.gradient.stype for x in leaves if not x.path)]
            totals[use.result] = Total(use.base, self.restore, prefers_rows=ROW_SPARSE in stypes)
        return totals[use.result]

    def collected(self, goal: Node) -> Total | None:
        return self._totals.get(goal, {}).get(0)

    def path(self, use: Use) -> Path:
        return bind(use.path, list(map(self.restore, use.operands)))

    def add(self, use: Use | None, gradient: Value | Scattered, *, is_gift: bool = False) -> None:
        if use and self.wants(use):
            self.total(use).add(gradient, self.path(use), is_gift=is_gift)

    def run(self, *, release: bool = False) -> None:
        """With `release`, each node's saved values go as soon as their readers are pushed."""
        for node in reversed(self._nodes):
            totals = self._totals.get(node) if node in self.goals else self._totals.pop(node, None)
            if totals and node.is_spent:
                raise node.refusal()
            if totals and any(map(self.wants, node.uses)):
                node.pull(self, totals)
            if release and (totals or node.is_constant):
                node.release()

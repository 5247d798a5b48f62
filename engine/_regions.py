"""Regions of a variable, and an index of the claims on them.

A new claim must find those that it overlaps, at a cost that does not grow with their number. So
the index is a B-tree, sorted by box, whose nodes know two things about the boxes below them:

- the *hull*, which holds them all. A box that misses it misses them all.
- the *core*: the greatest low and the least high on each axis. A box that overlaps it, by the usual
  test, overlaps them all. It then waits for one *summary*, which in turn waits for them.

A box that cuts across the order, such as a column among cells, has its answer kept, and the next
look-up skips the nodes that have not changed since.

A summary never adds a dependency that is not there. Every change may be repeated after Ctrl-C.
"""

from __future__ import annotations

import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from operator import attrgetter
from typing import TypeAlias, TypeVar

# A half-open range of indices for each axis.
Bounds: TypeAlias = tuple[tuple[int, int], ...]
# None is the whole variable.
Box: TypeAlias = Bounds | None

Claimant = TypeVar("Claimant")
# Returns one claimant that stands for several.
Join: TypeAlias = Callable[[list[Claimant]], Claimant]

FAN_OUT = 12

_MOST_ANSWERS = 1024

_clock = itertools.count()
_first = attrgetter("first")


def overlap(first: Bounds, second: Bounds) -> bool:
    for (low, high), (other_low, other_high) in zip(first, second):  # noqa: B905 - twice as fast
        if low >= other_high or other_low >= high:
            return False
    return True


class Group(dict[Claimant, Claimant | None]):
    """The claimants of one region. Each maps to the summary that there was when it came."""

    __slots__ = ("summary",)

    def __init__(self) -> None:
        self.summary: Claimant | None = None

    def stand_ins(self, join: Join[Claimant]) -> list[Claimant]:
        """Return a few claimants, such that waiting for those is waiting for all."""
        if len(self) <= FAN_OUT:
            return list(self)
        found = [] if self.summary is None else [self.summary]
        for claimant in reversed(self):
            if self[claimant] is not self.summary:
                break
            found.append(claimant)
        if len(found) > FAN_OUT:
            self.summary = join(found)
            return [self.summary]
        return found


class _Leaf(Group[Claimant]):
    __slots__ = ("changed", "core", "first", "hull")

    def __init__(self, box: Bounds) -> None:
        self.changed = next(_clock)
        self.summary = None
        self.first = self.hull = self.core = box


class _Branch(list["_Node[Claimant]"]):
    """Hull and core cover all that has ever been below. That errs on the side of looking inside."""

    __slots__ = ("changed", "core", "first", "hull", "summary")

    def __init__(self, children: list[_Node[Claimant]]) -> None:
        super().__init__(children)
        self.changed: int = next(_clock)
        self.summary: Claimant | None = None
        self.first: Bounds = children[0].first
        self.hull: Bounds = children[0].hull
        self.core: Bounds = children[0].core
        for child in children[1:]:
            self.cover(child.hull, child.core)

    def cover(self, hull: Bounds, core: Bounds) -> None:
        hulls, cores = zip(self.hull, hull, strict=True), zip(self.core, core, strict=True)
        self.hull = tuple([(a if a < c else c, b if b > d else d) for (a, b), (c, d) in hulls])
        self.core = tuple([(a if a > c else c, b if b < d else d) for (a, b), (c, d) in cores])
        self.summary = None
        self.changed = next(_clock)

    def stand_ins(self, join: Join[Claimant]) -> list[Claimant]:
        if self.summary is None:
            below = [claimant for child in self for claimant in child.stand_ins(join)]
            if len(below) <= FAN_OUT // 2:
                return below
            self.summary = join(below)
        return [self.summary]


_Node: TypeAlias = _Leaf[Claimant] | _Branch[Claimant]


class RegionIndex(list[_Node[Claimant]]):
    """Claimants by box. This list is the root of the tree, and is empty when there are none."""

    __slots__ = ("_answers",)

    def __init__(self) -> None:
        # For boxes that took long to look up: a summary of what was found, and when.
        self._answers: dict[Box, tuple[Claimant, int]] = {}

    def overlapping(self, box: Box, join: Join[Claimant]) -> list[Claimant]:
        """Return stand-ins for the claimants whose boxes overlap `box`."""
        answer, since = self._answers.get(box, (None, -1))
        found = [] if answer is None else [answer]
        nodes = list(self)
        for node in nodes:
            if node.changed > since and (box is None or overlap(box, node.hull)):
                if box is None or isinstance(node, _Leaf) or overlap(box, node.core):
                    found += node.stand_ins(join)
                else:
                    nodes += node
        if len(found) <= 2 * FAN_OUT:
            return found
        if len(self._answers) > _MOST_ANSWERS:
            self._answers.clear()
        summary = join(found)
        self._answers[box] = summary, next(_clock)
        return [summary]

    def add(self, claimant: Claimant, box: Bounds, *, alone: bool) -> None:
        """Record a claim. One that is `alone` replaces the others of the same box."""
        path, leaves = self._path(box)
        for siblings, position in path:
            branch = siblings[position]
            assert isinstance(branch, _Branch)
            branch.cover(box, box)
        position = bisect_left(leaves, box, key=_first)
        leaf = leaves[position] if position < len(leaves) else None
        is_there = isinstance(leaf, _Leaf) and leaf.first == box
        if is_there and not alone:
            assert isinstance(leaf, _Leaf)
            leaf[claimant] = leaf.summary
            leaf.changed = next(_clock)
            return
        fresh: _Leaf[Claimant] = _Leaf(box)
        fresh[claimant] = None
        leaves[position : position + is_there] = [fresh]
        for siblings, position in reversed(path):
            branch = siblings[position]
            if isinstance(branch, _Branch) and len(branch) > FAN_OUT:
                halves = _halves(branch)
                halves[0].first = branch.first  # Its first child may hold boxes below its own.
                siblings[position : position + 1] = halves
        if len(self) > FAN_OUT:
            self[:] = _halves(self)

    def discard(self, claimant: Claimant, box: Bounds) -> None:
        """Forget a claim, if it is on record."""
        path, leaves = self._path(box)
        position = bisect_left(leaves, box, key=_first)
        if position < len(leaves) and isinstance(leaf := leaves[position], _Leaf):
            if leaf.first == box:
                leaf.pop(claimant, None)
            path.append((leaves, position))
        for siblings, position in reversed(path):
            if siblings[position]:
                break
            del siblings[position]

    def _path(
        self, box: Bounds
    ) -> tuple[list[tuple[list[_Node[Claimant]], int]], list[_Node[Claimant]]]:
        """Return the way down to the list of leaves that `box` belongs in, and that list."""
        path = []
        nodes: list[_Node[Claimant]] = self
        while nodes and isinstance(nodes[0], _Branch):
            position = bisect_right(nodes, box, 1, key=_first) - 1
            path.append((nodes, position))
            nodes = nodes[position]  # type: ignore[assignment]
        return path, nodes


def _halves(nodes: list[_Node[Claimant]]) -> list[_Node[Claimant]]:
    middle = len(nodes) // 2
    halves: list[_Branch[Claimant]] = [_Branch(nodes[:middle]), _Branch(nodes[middle:])]
    return [*halves]

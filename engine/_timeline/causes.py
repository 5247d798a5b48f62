"""Which operations had to follow which, whether or not that made them wait.

The recorded claims go through ledgers again, as if nothing had ended in between.
"""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

from ndflow.engine._ledger import AFTER_WRITE, REASONS, Edge, Ledger
from ndflow.engine._recorder import Claims, Event, Interval
from ndflow.engine._regions import Box
from ndflow.engine._variable import ALL, SOME, Claim, mark_of

# The number of an event, or those of the few events that stand in for a great many.
_Claimant: TypeAlias = int | tuple[int, ...]

_MOST_STAND_INS = 8


class Use(NamedTuple):
    """A claim, with all its fields."""

    variable: int  # the identity of the mark, which lasts as long as the records
    shape: tuple[int | None, ...] | None
    dtype: Any  # None for what is no array
    box: Box
    coverage: int


class Dependency(NamedTuple):
    kind: str
    variable: int


def unpacked(claims: Claims) -> list[Use]:
    return list(map(_use_of, claims))


def _use_of(claim: Claim) -> Use:
    whole, dtype, _ = mark = mark_of(claim)
    if not isinstance(claim, tuple):
        return Use(id(mark), whole, dtype, None, ALL)
    _, shape, window, extents, coverage = claim
    box = window.bounds(extents) if window and all(extents) else None
    return Use(id(mark), shape, dtype, box, coverage)


class History:
    """Takes events in the order of their pushes, and numbers them from 0."""

    def __init__(self) -> None:
        self._ledgers: dict[int, Ledger[_Claimant]] = {}
        self._finishes: list[float] = []
        self._depths: list[float] = []  # the time that the longest chain up to each takes

    def add(self, event: Event) -> dict[int, Dependency]:
        """Return the earlier events that this one depends on."""
        reads, writes = unpacked(event.reads), unpacked(event.writes)
        # A write that may leave some values as they were passes those on, and so needs them.
        needed = reads + [use for use in writes if use.coverage == SOME]
        found = self._find(writes, writing=True) | self._find(needed, writing=False)
        number = len(self._depths)
        for uses, writing in (reads, False), (writes, True):
            for use in uses:
                if (ledger := self._ledgers.get(use.variable)) is None:
                    ledger = self._ledgers[use.variable] = Ledger()
                ledger.add(number, use.box, writing)
        length = max(event.finished - event.started, 0) if event.started else 0
        self._depths.append(max(map(self._depths.__getitem__, found), default=0) + length)
        self._finishes.append(event.finished or float("inf"))
        return found

    def awaited_by(self, wait: Interval) -> list[int]:
        reads, writes = unpacked(wait.reads), unpacked(wait.writes)
        return [*self._find(reads, writing=False), *self._find(writes, writing=True)]

    def _find(self, uses: list[Use], *, writing: bool) -> dict[int, Dependency]:
        found = {}
        for use in uses:
            if ledger := self._ledgers.get(use.variable):
                edges: dict[_Claimant, Edge] = {}
                ledger.find(use.box, writing, edges, self._stand_ins)
                for claimant, edge in edges.items():
                    dependency = Dependency(REASONS[edge], use.variable)
                    for number in (claimant,) if isinstance(claimant, int) else claimant:
                        found[number] = dependency
        return found

    def _stand_ins(self, edge: Edge, claimants: list[_Claimant]) -> _Claimant:
        """Keep a trace linear in size, and yet right about the last wait and the longest path."""
        numbers = {n for each in claimants for n in ((each,) if isinstance(each, int) else each)}
        latest = sorted(numbers, key=self._finishes.__getitem__)[1 - _MOST_STAND_INS :]
        return tuple({*latest, max(numbers, key=self._depths.__getitem__)})


READ_AFTER_WRITE = REASONS[AFTER_WRITE]

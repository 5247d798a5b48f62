"""Sharing a loop among workers, if no row of its arrays ever depends on another.

That holds for a batch of sequences through a recurrent network. Each worker then takes every step
for some of the rows, with temporaries of its own, and never waits for another. A row gets the same
bits however the rows are shared.
"""

from __future__ import annotations

from typing import Any

from ndflow.ops.loops.statements import (
    PART,
    STEP,
    Apply,
    Expression,
    Fold,
    Map,
    Place,
    Product,
    Routine,
    Statement,
    sources,
    targets,
)

# Fewer rows than this would make a product wait for memory.
_LEAST_ROWS = 4


def share_rows(routine: Routine, most_parts: int) -> tuple[Routine, int]:
    """Return the routine of one part, and how many parts there are. Its invariants are hoisted."""
    if not routine.step or not all(isinstance(x, Map | Product | Fold) for x in routine.step):
        return routine, 1
    rows = _independent_rows(routine)
    choices = range(1, min(most_parts, rows // _LEAST_ROWS) + 1)
    parts = max((count for count in choices if rows % count == 0), default=1)
    if parts == 1:
        return routine, 1
    return routine._replace(step=tuple(_part(x, rows // parts) for x in routine.step)), parts


def _independent_rows(routine: Routine) -> int:
    """Return the number of rows, if each statement works row by row on all that changes, or 0."""
    changing = {place.base for place in targets(routine.step)}
    counts: set[int] = set()
    pitches: dict[int, int] = {}  # the elements from one row to the next
    statement: Any
    for statement in routine.step:
        axis, places = 0, [statement.target, *sources(statement)]
        if isinstance(statement, Product):
            axis, right = 1, places.pop()
            if right.base in changing:
                return 0
        if not statement.target.shape:
            return 0
        counts.add(statement.target.shape[axis])
        for place in (place for place in places if place.base in changing):
            pitch = place.layout.strides[axis]
            if pitches.setdefault(place.base, pitch) != pitch or not _stays_in_row(place, axis):
                return 0
    return counts.pop() if len(counts) == 1 else 0


def _stays_in_row(place: Place, axis: int) -> bool:
    offset, shape, strides = place.layout
    reaches = [(n - 1) * stride for n, stride in zip(shape, strides, strict=True)]
    pitch, _ = strides[axis], reaches.pop(axis)
    first, last = (offset + sum(bound(x, 0) for x in reaches) for bound in (min, max))
    skips_rows = all(x == STEP and stride == shape[axis] * pitch for x, stride in place.moves)
    return place.memory == place.base and skips_rows and 0 <= first <= last < pitch


def _part(statement: Any, rows: int) -> Statement:
    def cut(place: Place, axis: int = 0) -> Place:
        _, shape, strides = place.layout
        layout = place.layout._replace(shape=(*shape[:axis], rows, *shape[axis + 1 :]))
        return place._replace(layout=layout, moves=(*place.moves, (PART, rows * strides[axis])))

    def cut_all(term: Expression) -> Expression:
        if isinstance(term, Apply):
            return term._replace(operands=tuple(map(cut_all, term.operands)))
        return cut(term) if isinstance(term, Place) else term

    match statement:
        case Product(target, left, right):
            return Product(cut(target, 1), cut(left, 1), right)
        case Fold(target, source, op):
            return Fold(cut(target), cut(source), op)
    return Map(cut(statement.target), cut_all(statement.value))

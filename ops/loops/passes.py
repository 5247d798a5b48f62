"""Rewrites of a routine that leave its results as they are, to the bit."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

from ndflow.ops.loops.numbers import cast
from ndflow.ops.loops.statements import (
    Apply,
    Block,
    Expression,
    Fold,
    Map,
    Place,
    Product,
    Repeat,
    Routine,
    Statement,
    accesses,
    expression_of,
    places_in,
    sources,
    targets,
    terms,
)

# Lowering an expression recurses over it.
_MOST_TERMS = 64


def in_every_block(block: Block, rewrite: Callable[[Block], Block]) -> Block:
    def inner(statement: Any) -> Any:
        blocks = tuple(in_every_block(x, rewrite) for x in getattr(statement, "blocks", ()))
        return statement._replace(blocks=blocks) if blocks else statement

    return rewrite(tuple(map(inner, block)))


def hoist(routine: Routine) -> Routine:
    """Move what every step would compute alike to the prologue."""
    before, step = _invariant_part(routine, routine.step)
    return routine._replace(prologue=(*routine.prologue, *before), step=step)


def hoist_inner(routine: Routine) -> Routine:
    """Do the same for each loop inside the step."""

    def split(statement: Statement) -> Block:
        if not isinstance(statement, Repeat):
            return (statement,)
        before, body = _invariant_part(routine, *statement.blocks)
        return *before, statement._replace(blocks=(body,))

    def rewrite(block: Block) -> Block:
        return tuple(part for statement in block for part in split(statement))

    return routine._replace(step=in_every_block(routine.step, rewrite))


def _invariant_part(routine: Routine, body: Block) -> tuple[Block, Block]:
    """Return the statements that may go before a loop, and those that remain."""
    writes = Counter(place.base for place in targets(body))
    anywhere = Counter(place.base for place in targets(routine.step))
    before, rest = [], []
    for statement in body:
        if (
            isinstance(statement, Map | Product | Fold)
            and statement.target.memory >= routine.arguments
            and anywhere[statement.target.base] == 1
            # A place that moves is in range only behind its guard.
            and not any(x.moves or writes[x.base] for x in sources(statement))
            and not statement.target.moves
        ):
            writes[statement.target.base] = 0
            before.append(statement)
        else:
            rest.append(statement)
    return tuple(before), tuple(rest)


def fuse(routine: Routine) -> Routine:
    """Compute each elementwise temporary that is read once in the expression that reads it."""
    places = accesses((*routine.prologue, *routine.step))
    uses = Counter(place.base for place in places)
    uses.update(memory for place in places for memory, _ in place.moves)
    single = {base for base, count in uses.items() if count == 2 and base >= routine.arguments}
    prologue, step = (
        in_every_block(block, lambda block: _fuse_block(block, single))
        for block in (routine.prologue, routine.step)
    )
    return routine._replace(prologue=prologue, step=step)


def _fuse_block(block: Block, single: set[int]) -> Block:
    kept: dict[int, Statement] = {}
    # The stores that could still be put off until now: their positions, values and sources.
    waiting: dict[Place, tuple[int, Expression, list[Place]]] = {}
    for position, statement in enumerate(block):
        for place in places_in(expression_of(statement)):
            if place in waiting and _may_take(statement, *waiting[place][1:]):
                earlier, value, _ = waiting.pop(place)
                statement = _substitute(statement, place, cast(value, place.dtype))
                del kept[earlier]
        kept[position] = statement
        changed = {place.base for place in targets([statement])}
        for place, (_, _, inputs) in list(waiting.items()):
            if any(source.base in changed for source in inputs):
                del waiting[place]
        if isinstance(statement, Map) and statement.target.base in single:
            waiting[statement.target] = position, statement.value, places_in(statement.value)
    return tuple(kept.values())


def _may_take(statement: Any, value: Expression, inputs: list[Place]) -> bool:
    size = sum(1 for part in (value, expression_of(statement)) if part for _ in terms(part))
    target = statement.target if isinstance(statement, Map) else None
    overwrites = target and any(x.base == target.base and x != target for x in inputs)
    return size <= _MOST_TERMS and not overwrites


def _substitute(statement: Any, place: Place, value: Expression) -> Any:
    def replace(term: Expression) -> Expression:
        if isinstance(term, Apply):
            return term._replace(operands=tuple(map(replace, term.operands)))
        return value if term == place else term

    field = "value" if isinstance(statement, Map) else "condition"
    return statement._replace(**{field: replace(getattr(statement, field))})

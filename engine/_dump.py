"""A text that shows what the engine has yet to finish, and why."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from ndflow.engine._ledger import AFTER_WRITE, BEFORE_WRITE, BY_NAME, Edge
from ndflow.engine._monitor import locked
from ndflow.engine._operation import (
    DROPPED,
    JOIN,
    READY,
    RUNNING,
    SERVICE,
    SPARED,
    TOLERATED,
    UNDECIDED,
    Operation,
)
from ndflow.engine._scheduler import scheduler
from ndflow.engine._site import describe

_MOST_LISTED = 8

_REASONS = {
    BY_NAME: "",
    AFTER_WRITE: " (read after write)",
    BEFORE_WRITE: " (write after read)",
    AFTER_WRITE | BEFORE_WRITE: " (write after write)",
}
_FATES = {
    SPARED: "its scope is cancelled, but it is spared",
    TOLERATED: "its scope is cancelled, but it runs for now",
    UNDECIDED: "its scope is cancelled",
    DROPPED: "its scope is cancelled, and it is dropped",
}


def dump() -> str:
    """Return a text of every unfinished operation, where it was pushed, and what it waits for.

    It never waits, so it may be called from any thread, or a signal handler, of a stuck program.
    """
    scheduler.release_held()
    entries = locked(_entries)
    lines = [f"{len(entries)} unfinished operation{'' if len(entries) == 1 else 's'}"]
    for operation, details in entries:  # Reading the source lines must not hold up the engine.
        lines.append(f"#{operation.age} {describe(operation.name, operation.site)}")
        lines += [f"  {detail}" for detail in details]
    return "\n".join(lines)


def _entries() -> list[tuple[Operation, list[str]]]:
    return [
        (operation, list(_details(operation)))
        for operation in sorted(scheduler.pending, key=lambda operation: operation.age)
        if operation.role != JOIN and not _is_ending(operation)
    ]


def _is_ending(operation: Operation) -> bool:
    """A step of the engine's own is retired only just after it has woken its waiter."""
    return operation.state == RUNNING and operation.role == SERVICE and not operation.asynchronous


def _details(operation: Operation) -> Iterator[str]:
    place = "" if operation.device is None else f" on {operation.device}"
    if operation.state == READY:
        yield f"ready, and waits for a worker{place}"
    elif operation.state == RUNNING:
        yield _activity(operation) + place
    if operation.fate in _FATES:
        yield _FATES[operation.fate]
    for verb, accesses in ("reads", operation.reads), ("writes", operation.writes):
        if names := [repr(a.variable.name) for a in accesses if a.variable.name is not None]:
            yield f"{verb} {', '.join(names)}"
    awaited = _awaited(operation)
    for other, edge in itertools.islice(awaited, _MOST_LISTED):
        yield f"waits for #{other.age} '{other.name}'{_REASONS[edge]}"
    if next(awaited, None):
        yield "waits for more"


def _activity(operation: Operation) -> str:
    if operation.launch and operation.launch.has_returned:
        return "launched"
    if operation.awaits_done():
        return "started, and waits for done()"
    return "held until its block ends" if operation.device is None else "running"


def _awaited(operation: Operation) -> Iterator[tuple[Operation, Edge]]:
    """Yield what an operation waits for, looking through joins."""
    frontier = [
        (other, operation.blockers.get(other, BY_NAME)) for other in operation.prerequisites()
    ]
    while frontier:
        other, edge = frontier.pop()
        if other.role == JOIN:
            frontier += [
                (earlier, edge) for earlier in itertools.islice(other.blockers, _MOST_LISTED + 1)
            ]
        elif other.is_live() and not _is_ending(other):
            yield other, edge

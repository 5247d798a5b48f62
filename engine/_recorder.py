"""Recording what the engine does while a trace is open.

Whatever can be worked out later is, so that tracing adds little to a small operation.

Invariants: the engine's lock guards the recorder. An event's times are written by the one
thread that runs or ends its operation, and `finished` is written last.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from time import perf_counter_ns
from typing import Any

from ndflow.engine._failure import Cancelled, Failure
from ndflow.engine._ledger import Edge, Ledger
from ndflow.engine._operation import Operation
from ndflow.engine._site import Site
from ndflow.engine._streams import Span
from ndflow.engine._variable import Access


class Event:
    """The life of one operation, in nanoseconds. It keeps none of the operation's memory."""

    # The defaults are class attributes, which cost nothing to set.
    asynchronous = inline = False
    spans: Sequence[Span] = ()  # of its work on a device's streams
    thread: threading.Thread | None = None
    outcome = "unfinished"
    # An asynchronous operation's function has `ended` before the operation has `finished`.
    pushed = started = ended = finished = 0
    # For each access, its variable's mark, its box and whether it writes. It is flat for the sake
    # of the garbage collector, which visits every object of a trace over and over.
    claims: Sequence[Any] = ()

    def __init__(self, name: str, site: Site, device: Hashable) -> None:
        self.name = name
        self.site = site
        self.device = device

    def begin(self) -> None:
        self.thread = threading.current_thread()
        self.started = perf_counter_ns()

    def end(self) -> None:
        self.ended = perf_counter_ns()

    def finish(self, failure: Failure | None) -> None:
        if failure is None:
            self.outcome = "ok"
        else:
            self.outcome = "cancelled" if isinstance(failure.error, Cancelled) else "failed"
        self.finished = perf_counter_ns()


class InlineEvent(Event):
    """An operation that this thread has just run without pushing it."""

    inline, outcome = True, "ok"

    def __init__(self, name: str, site: Site, device: Hashable, started: int) -> None:
        self.name, self.site, self.device = name, site, device
        self.pushed = self.started = started
        self.ended = self.finished = perf_counter_ns()
        self.thread = threading.current_thread()


class Recorder:
    """Adds an event for each operation to the list of every open trace."""

    def __init__(self) -> None:
        self.lists: dict[object, list[Event]] = {}

    def add(self, operation: Operation) -> Event:
        event = Event(operation.name, operation.site, operation.device)
        event.pushed = perf_counter_ns()
        event.asynchronous = operation.asynchronous
        if operation.launch:
            event.spans = operation.launch.spans = []
        self.enter(event, operation.reads, operation.writes)
        return event

    def enter(self, event: Event, reads: Iterable[Access], writes: Iterable[Access]) -> None:
        claims: list[Any] = []
        for access in reads:
            claims += access.variable.mark, access.box, False
        for access in writes:
            claims += access.variable.mark, access.box, True
        event.claims = tuple(claims)
        self.append(event)

    def append(self, event: Event) -> None:
        for events in self.lists.values():
            events.append(event)


def dependencies(events: Iterable[Event]) -> Iterator[tuple[Event, Event]]:
    """Yield each earlier and later event that conflict, whether or not that caused a wait."""
    history: dict[object, Ledger[Event]] = defaultdict(Ledger)
    for event in events:
        claims = list(zip(*[iter(event.claims)] * 3, strict=True))
        found: dict[Event, Edge] = {}
        for mark, box, writing in claims:
            history[mark].find(box, writing, found, _youngest)
        for mark, box, writing in claims:
            history[mark].add(event, box, writing)
        yield from ((earlier, event) for earlier in found)


def _youngest(edge: Edge, events: list[Event]) -> Event:
    """Of a great many dependencies only some are drawn, so that a trace grows linearly."""
    return max(events, key=lambda event: event.pushed)

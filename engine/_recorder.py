"""Recording what the engine does while a trace is open.

Invariants: the engine's lock guards the recorder. An event's times are written by the one
thread that runs or ends its operation, and `finished` is written last.
"""

from __future__ import annotations

import threading
from time import perf_counter_ns

from ndflow.engine._failure import Cancelled, Failure
from ndflow.engine._ledger import Edge, Ledger
from ndflow.engine._operation import Operation
from ndflow.engine._streams import Span
from ndflow.engine._variable import Variable


class Event:
    """The life of one operation, in nanoseconds. It keeps none of the operation's memory."""

    __slots__ = (
        "asynchronous",
        "dependencies",
        "device",
        "ended",
        "finished",
        "inline",
        "name",
        "outcome",
        "pushed",
        "site",
        "spans",
        "started",
        "thread",
    )

    def __init__(self, operation: Operation) -> None:
        self.name = operation.name
        self.site = operation.site
        self.device = operation.device
        self.asynchronous = operation.asynchronous
        self.inline = False
        self.dependencies: list[Event] = []
        self.spans: list[Span] = []  # of its work on a device's streams
        if operation.launch:
            operation.launch.spans = self.spans
        self.thread: threading.Thread | None = None
        self.outcome = "unfinished"
        self.pushed = perf_counter_ns()
        # An asynchronous operation's function has `ended` before the operation has `finished`.
        self.started = self.ended = self.finished = 0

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


def _youngest(edge: Edge, events: list[Event]) -> Event:
    """Of a great many dependencies only some are drawn, so that a trace grows linearly."""
    return max(events, key=lambda event: event.pushed)


class Recorder:
    """Adds an event for each operation to the list of every open trace."""

    def __init__(self) -> None:
        self.lists: dict[object, list[Event]] = {}
        # The scheduler forgets an operation once it ends. These ledgers do not, so a dependency
        # is drawn whether or not it caused a wait.
        self._history: dict[Variable, Ledger[Event]] = {}

    def add(self, operation: Operation) -> Event:
        event = Event(operation)
        claims = [
            (self._history.setdefault(access.variable, Ledger()), access.box, writing)
            for accesses, writing in ((operation.reads, False), (operation.writes, True))
            for access in accesses
        ]
        earlier: dict[Event, Edge] = {}
        for ledger, box, writing in claims:
            ledger.find(box, writing, earlier, _youngest)
        event.dependencies = list(earlier)
        for ledger, box, writing in claims:
            ledger.add(event, box, writing)
        for events in self.lists.values():
            events.append(event)
        return event

    def add_inline(self, operation: Operation, started: int) -> None:
        """Record an operation that this thread has just run without pushing it."""
        ended = perf_counter_ns()
        event = self.add(operation)
        event.begin()
        event.finish(None)
        event.inline = True
        event.pushed = event.started = started
        event.ended = event.finished = ended

"""Recording what the engine does while a trace is open.

Whatever can be worked out later is, in `_timeline`, so that tracing adds little to a small
operation. No record keeps an array's memory alive.

Invariants:
- The engine's lock guards the opening and closing of logs, and is held to record an operation, so
  operations are in the order of their pushes. Other records may come from any thread at any time.
- An event's times are written by the one thread that runs or ends its operation.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Hashable, Iterable, Mapping, Sequence
from time import perf_counter_ns
from types import CodeType
from typing import Any, NamedTuple, TypeAlias

from ndflow.engine._failure import Cancelled, Failure
from ndflow.engine._handoff import Span
from ndflow.engine._operation import Operation, current_span
from ndflow.engine._site import Lines, Site, user_frame
from ndflow.engine._variable import Access, Claim

Claims: TypeAlias = tuple[Claim, ...]

_span = current_span.get
_NO_DETAILS: Mapping[str, Any] = {}


class Event:
    """The life of one operation, in nanoseconds. A time of 0 has not come."""

    __slots__ = (
        "age",
        "asynchronous",
        "details",
        "device",
        "ended",
        "finished",
        "name",
        "outcome",
        "pushed",
        "pusher",
        "reads",
        "ready",
        "role",
        "site",
        "span",
        "spans",
        "started",
        "thread",
        "writes",
    )

    inline = False

    def __init__(self, operation: Operation, is_blocked: bool) -> None:
        self.name, self.site, self.device = operation.name, operation.site, operation.device
        self.age, self.role, self.pusher = operation.age, operation.role, operation.pusher
        self.span, self.asynchronous = operation.span, operation.asynchronous
        reads: Claims = ()
        writes: Claims = ()
        for access in operation.reads:
            reads += (access.claim(),)
        for access in operation.writes:
            writes += (access.claim(),)
        self.reads, self.writes = reads, writes
        self.thread: threading.Thread | None = None
        self.outcome = "ok"
        self.details = _NO_DETAILS  # what a higher layer has to add, in values that JSON has
        self.spans: Sequence[Span] = ()  # of its work on a device's streams
        if operation.launch:
            self.spans = operation.launch.spans = []
        self.pushed = perf_counter_ns()
        self.ready = 0 if is_blocked else self.pushed  # It stays 0 if it never sits in a queue.
        # An asynchronous operation's function has `ended` before the operation has `finished`.
        self.started = self.ended = self.finished = 0

    def fail(self, failure: Failure) -> None:
        self.outcome = "cancelled" if isinstance(failure.error, Cancelled) else "failed"


class InlineEvent(Event):
    """An operation that a thread ran without pushing it.

    It is recorded as a plain tuple of these arguments, less the first. The user's line is a code
    with an offset in it, or a file with a line. The first `reads` of the claims are of reads.
    """

    __slots__ = ()

    inline = True

    def __init__(
        self,
        lines: Lines,
        name: str,
        source: CodeType | str,
        position: int,
        device: Hashable,
        thread: threading.Thread,
        span: str | None,
        started: int,
        ended: int,
        reads: int,
        *claims: Claim,
    ) -> None:
        self.name, self.device, self.thread, self.span = name, device, thread, span
        self.site = (source, position) if isinstance(source, str) else lines.site(source, position)
        self.pushed = self.ready = self.started = started
        self.ended = self.finished = ended
        self.reads, self.writes = claims[:reads], claims[reads:]
        self.age = self.role = self.pusher = -1
        self.asynchronous, self.outcome, self.details, self.spans = False, "ok", _NO_DETAILS, ()


class Interval:
    """A stretch of a thread's or a task's time that is no operation, such as a wait."""

    ended = 0
    released: int | None = None  # when the engine let a waiter go, which may run only much later

    def __init__(self, kind: str, name: str, site: Site, reads: Claims, writes: Claims) -> None:
        self.kind, self.name, self.site = kind, name, site
        self.reads, self.writes = reads, writes  # of a wait
        self.thread = calling.thread
        self.started = perf_counter_ns()


class Sample(NamedTuple):
    """The bytes that a device's arrays take from a time on."""

    device: str
    time: int
    size: int


Record: TypeAlias = Event | tuple[Any, ...] | Interval | Sample


class _Calling(threading.local):
    def __init__(self) -> None:
        self.thread = threading.current_thread()


calling = _Calling()


def claims_of(accesses: Iterable[Access]) -> Claims:
    return tuple(access.claim() for access in accesses)


class _Logs(tuple[deque[Record], ...]):
    """Several logs, or none, used as one. So the usual single log takes no loop."""

    def append(self, record: Record) -> None:
        for log in self:
            log.append(record)


class Recorder:
    """Adds each record to the log of every open trace. A full log drops its oldest.

    `add` and `add_inline` spell out their helpers, since each call adds a tenth to their cost.
    """

    def __init__(self) -> None:
        self.count = 0
        # The last code that was found to be the user's. The next op is likely to come from it.
        self.user_code: CodeType | None = None
        self.record_to(())

    def record_to(self, logs: tuple[deque[Record], ...]) -> None:
        self.logs = logs
        self.log = logs[0] if len(logs) == 1 else _Logs(logs)

    def add(self, operation: Operation, is_blocked: bool) -> Event:
        event = Event(operation, is_blocked)
        self.count += 1
        self.log.append(event)
        return event

    def add_inline(
        self,
        name: str,
        site: Site | None,
        device: Hashable,
        started: int,
        reads: Sequence[Access],
        writes: Sequence[Access],
        depth: int = 1,
    ) -> int:
        """Return the time at which it ended. With no `site`, `depth` is for `user_frame`."""
        ended = perf_counter_ns()
        source: CodeType | str
        if site is None:
            frame = user_frame(depth)
            source, position = frame.f_code, frame.f_lasti
        else:
            source, position = site
        record: tuple[Any, ...]
        record = name, source, position, device, calling.thread, _span(), started, ended, len(reads)
        for access in reads:
            record += (access.claim(),)
        for access in writes:
            record += (access.claim(),)
        self.count += 1
        self.log.append(record)
        return ended

    def append(self, record: Record) -> None:
        self.count += 1
        self.log.append(record)


def expanded(records: Iterable[Record]) -> list[Event | Interval | Sample]:
    lines = Lines()
    return [InlineEvent(lines, *x) if type(x) is tuple else x for x in records]  # type: ignore[misc]

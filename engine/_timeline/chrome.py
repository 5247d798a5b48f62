"""A trace's records as Chrome trace events, in the form that Perfetto reads.

docs/trace-files.md describes them. Work goes on after a trace has closed, and goes on writing to
its records, so a time after the closing counts as one that has not come.
"""

from __future__ import annotations

import bisect
import functools
import gc
import itertools
import linecache
import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

from ndflow.engine._intervals import AWAITED, BLOCKED, COMPILE
from ndflow.engine._operation import BRANCH, LOOP, SERVICE
from ndflow.engine._recorder import Claims, Event, Interval, Record, Sample, expanded
from ndflow.engine._timeline import counters
from ndflow.engine._timeline.causes import READ_AFTER_WRITE, Dependency, History, Use, unpacked
from ndflow.engine._variable import SHAPE, mark_of

FORMAT, VERSION = "ndflow-trace", 1

Json: TypeAlias = dict[str, Any]

_PROCESS = 1
_NOT_RUN = 0  # the track of operations that never started
_LONGEST_SOURCE = 200
_MOST_WITH_ARROWS = 100_000  # They take a third of a file, and only repeat what `args` says.


@contextmanager
def without_collections() -> Iterator[None]:
    """Millions of new objects set off the garbage collector again and again, for nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Recording:
    def __init__(
        self, records: Iterable[Record], opened: int, closed: int, dropped: int, workers: int
    ) -> None:
        self._opened, self._closed, self._dropped, self._workers = opened, closed, dropped, workers
        everything = expanded(records)
        self._samples = [x for x in everything if isinstance(x, Sample)]
        self._records = [
            x for x in everything if isinstance(x, Event | Interval) and self._shows(x)
        ]
        self._events = [x for x in self._records if isinstance(x, Event)]
        self._numbers = {event.age: n for n, event in enumerate(self._events) if not event.inline}
        self._tracks: dict[threading.Thread | str, int] = {}
        self._variables: dict[int, str] = {}
        self._owners: dict[int, int] = {}  # for each helper or resumption, whose part it is
        self._waited_for: dict[int, int | None] = {}  # by each turn
        self._ids = itertools.count()  # of arrows, and of pairs of events

    def header(self) -> Json:
        start = self._opened
        if self._dropped:
            start = min((_beginning(x) for x in self._records[:1]), default=self._closed)
        sites = sorted({record.site for record in self._records})
        texts = ((*site, linecache.getline(*site).strip()[:_LONGEST_SOURCE]) for site in sites)
        return {
            "format": FORMAT,
            "version": VERSION,
            "start": self._time(start),
            "end": self._time(self._closed),
            "dropped": self._dropped,
            "workers": self._workers,
            "sources": [list(source) for source in texts if source[-1]],
        }

    def events(self) -> Iterator[Json]:
        yield from self._name_tracks()
        self._name_variables()
        finishes = sorted((x.finished, n) for n, x in enumerate(self._events) if _is_work(x))
        history, numbers = History(), itertools.count()
        for record in self._records:
            if isinstance(record, Event):
                yield from self._operation(next(numbers), record, history.add(record))
            else:
                yield from self._interval(record, self._awaited(record, history, finishes))
        for counter in *counters.memory(self._samples), *counters.queues(self._events):
            for time, value in counter.points:
                if time <= self._closed:
                    fields = {"ts": self._time(time), "args": {counter.key: value}}
                    yield {"ph": "C", "name": counter.name, "pid": _PROCESS, **fields}

    def _shows(self, record: Event | Interval) -> bool:
        """A helper that had not begun, or a turn that was never taken, says nothing."""
        return isinstance(record, Interval) or record.role != SERVICE or self._came(record.started)

    def _came(self, time: int) -> bool:
        return 0 < time <= self._closed

    def _until(self, time: int) -> int:
        return time if self._came(time) else self._closed

    def _time(self, nanoseconds: int) -> float:
        return (nanoseconds - self._opened) / 1000 if nanoseconds > self._opened else 0.0

    def _name_tracks(self) -> Iterator[Json]:
        ran = [record for record in self._records if self._came(record.started)]
        threads = sorted({x.thread for x in ran if x.thread}, key=_thread_order)
        streams = sorted({span[0] for event in self._events for span in self._spans(event)})
        self._tracks = dict(zip([*threads, *streams], itertools.count(1), strict=False))
        yield _metadata("process_name", 0, "ndflow")
        if len(ran) < len(self._records):
            yield _metadata("thread_name", _NOT_RUN, "not run")
        for owner, track in self._tracks.items():
            name = owner if isinstance(owner, str) else owner.name.removeprefix("ndflow ")
            yield _metadata("thread_name", track, name)

    def _name_variables(self) -> None:
        """A variable that was named late has its name from the start."""
        for record in self._records:
            for mark in map(mark_of, record.reads + record.writes):
                if id(mark) not in self._variables:
                    _, _, name = mark
                    number = f"#{len(self._variables)}"
                    self._variables[id(mark)] = number if name is None else str(name)

    def _spans(self, event: Event) -> Iterable[tuple[str, int, int]]:
        return event.spans if self._came(event.finished) else ()

    def _operation(self, number: int, event: Event, found: dict[int, Dependency]) -> Iterator[Json]:
        details = self._details(number, event) | self._causes(number, event, found)
        if not self._came(event.started):
            fields = {"cat": "operation", "pid": _PROCESS, "tid": _NOT_RUN, "args": details}
            yield {"ph": "i", "name": event.name, "ts": self._time(event.pushed), **fields}
            return
        yield self._slice(
            "operation", event.name, event.thread, event.started, event.ended, details
        )
        for stream, start, end in self._spans(event):
            yield self._slice("device", event.name, stream, start, end, details)
        if event.asynchronous:  # It outlives its slice, and may overlap the worker's later ones.
            yield from self._pair("asynchronous", event, event.finished, {"id": number})
        if number < len(self._events) - _MOST_WITH_ARROWS:
            return
        for earlier in map(self._events.__getitem__, found):
            if self._came(earlier.ended) and earlier.ended <= event.started:
                yield from self._arrow(earlier, event)

    def _details(self, number: int, event: Event) -> Json:
        details = {
            "id": number,
            "file": event.site[0],
            "line": event.site[1],
            "device": "caller" if event.device is None else str(event.device),
            "inline": event.inline,
            "outcome": event.outcome if self._came(event.finished) else "unfinished",
        }
        if not event.inline:
            details["pushed"] = self._time(event.pushed)
            if self._came(ready := event.ready or event.started):
                details["ready"] = self._time(ready)
        if event.asynchronous or event.spans or not event.started:
            details["finished"] = self._time(self._until(event.finished))
        for key, claims in ("reads", event.reads), ("writes", event.writes):
            if claims:
                details[key] = self._described(claims)
        if event.span:
            details["span"] = event.span
        return {**details, **event.details} if event.details else details

    def _described(self, claims: Claims) -> list[str]:
        texts = [_describe(self._variables[use.variable], use) for use in unpacked(claims)]
        return [*dict.fromkeys(filter(None, texts))]

    def _causes(self, number: int, event: Event, found: dict[int, Dependency]) -> Json:
        causes: Json = {}
        if needs := [n for n, x in found.items() if x.kind == READ_AFTER_WRITE]:
            causes["needs"] = needs
        if len(needs) < len(found):
            causes["follows"] = [
                [n, x.kind, self._variables[x.variable]] for n, x in found.items() if n not in needs
            ]
        if event.ready != event.pushed:
            causes["waited_for"] = last = self._last_blocker(event, found)
            if event.device is None:
                self._waited_for[number] = last
            if last is not None:
                causes["dependency"] = found[last].kind
                causes["variable"] = self._variables[found[last].variable]
        if (pusher := self._numbers.get(event.pusher)) is not None:
            causes["pushed_by"] = pusher
            owner = self._owners.get(pusher, pusher)
            if event.role == SERVICE and not event.asynchronous and event.device != "copy":
                causes["part_of"] = self._owners[number] = owner
            if self._events[owner].role in (LOOP, BRANCH):
                causes["within"] = owner
        return causes

    def _last_blocker(self, event: Event, candidates: Iterable[int]) -> int | None:
        """None stands for work that is not in the trace."""
        ready = self._until(event.ready or event.started or event.finished)

        def release(number: int) -> int:
            earlier = self._events[number]
            # Work on a GPU frees its successors when it has been launched.
            is_overtaken = earlier.spans and not 0 < earlier.finished <= ready
            return self._until(earlier.ended if is_overtaken else earlier.finished)

        last = max(candidates, key=release, default=None)
        return last if last is not None and release(last) >= event.pushed else None

    def _awaited(
        self, wait: Interval, history: History, finishes: list[tuple[int, int]]
    ) -> int | None:
        """Return the operation whose end ended a wait, or that still holds it up."""
        if wait.kind not in (BLOCKED, AWAITED):
            return None
        if wait.reads or wait.writes:
            ends = [(self._until(self._events[n].finished), n) for n in history.awaited_by(wait)]
        elif self._came(released := wait.ended if wait.released is None else wait.released):
            position = bisect.bisect(finishes, (released, 0))
            ends = finishes[max(position - 1, 0) : position]
        else:
            return None  # Whatever has ended meanwhile is not what it is stuck behind.
        time, number = max(ends, default=(0, None))
        if number in self._waited_for and not 0 < self._events[number].started < self._until(
            wait.ended
        ):
            return self._waited_for[number]  # It is the very turn that the wait is for.
        return number if time >= wait.started else None

    def _interval(self, interval: Interval, awaited: int | None) -> Iterator[Json]:
        if not self._came(interval.started):
            return
        details: Json = {"file": interval.site[0], "line": interval.site[1]}
        if claims := interval.reads + interval.writes:
            details["reads"] = self._described(claims)
        if awaited is not None:
            details["waited_for"] = awaited
        kind, name, thread = interval.kind, interval.name, interval.thread
        if kind in (BLOCKED, COMPILE):
            yield self._slice(kind, name, thread, interval.started, interval.ended, details)
        else:
            details["ended"] = self._time(self._until(interval.ended))
            yield from self._pair(kind, interval, interval.ended, details)

    def _slice(self, kind: str, name: str, owner: Any, start: int, end: int, details: Json) -> Json:
        return {
            "ph": "X",
            "name": name,
            "cat": kind,
            "pid": _PROCESS,
            "tid": self._tracks[owner],
            "ts": self._time(start),
            "dur": max(self._until(end) - start, 0) / 1000,
            "args": details,
        }

    def _pair(self, kind: str, record: Event | Interval, end: int, details: Json) -> Iterator[Json]:
        shared = {"name": record.name, "cat": kind, **self._place(record), "id": next(self._ids)}
        yield {"ph": "b", **shared, "ts": self._time(record.started), "args": details}
        yield {"ph": "e", **shared, "ts": self._time(self._until(end))}

    def _arrow(self, earlier: Event, later: Event) -> Iterator[Json]:
        """An arrow binds to the slices that hold its two ends, so both lie just inside."""
        arrow = {"name": "after", "cat": "order", "id": next(self._ids)}
        start, end = earlier.ended - self._inset(earlier), later.started + self._inset(later)
        yield {"ph": "s", **arrow, **self._place(earlier), "ts": self._time(start)}
        yield {"ph": "f", **arrow, **self._place(later), "ts": self._time(end), "bp": "e"}

    def _place(self, record: Event | Interval) -> Json:
        return {"pid": _PROCESS, "tid": self._tracks[record.thread] if record.thread else _NOT_RUN}

    def _inset(self, event: Event) -> int:
        return min(100, (self._until(event.ended) - event.started) // 3)


def _is_work(event: Event) -> bool:
    return bool(event.finished) and not event.inline and event.role != SERVICE


def _beginning(record: Event | Interval) -> int:
    return record.pushed if isinstance(record, Event) else record.started


def _thread_order(thread: threading.Thread) -> tuple[bool, bool, str]:
    """The program's own threads come first, copy workers last, and worker 10 after worker 9."""
    name = re.sub("[0-9]+", lambda number: number[0].zfill(20), thread.name)
    return name.startswith("ndflow "), name.startswith("ndflow copy"), name


def _describe(variable: str, use: Use) -> str | None:
    """The variable of an array's shape is the engine's own business."""
    if use.dtype is None:
        return None if use.coverage == SHAPE else variable
    region = f"[{', '.join(f'{low}:{high}' for low, high in use.box)}]" if use.box else ""
    return f"{variable}{region}: {_type_text(use.dtype, use.shape)}"


@functools.lru_cache(maxsize=1024)
def _type_text(dtype: Any, shape: tuple[int | None, ...] | None) -> str:
    extents = ["..."] if shape is None else ["?" if n is None else str(n) for n in shape]
    return f"{dtype}[{', '.join(extents)}]"


def _metadata(name: str, track: int, value: str) -> Json:
    return {"ph": "M", "name": name, "pid": _PROCESS, "tid": track, "args": {"name": value}}

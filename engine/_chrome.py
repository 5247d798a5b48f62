"""Chrome trace JSON, in the form that Perfetto reads."""

from __future__ import annotations

import itertools
import json
import os
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ndflow.engine._recorder import Event, dependencies

FORMAT_VERSION = 1

_PROCESS = 1
_UNFINISHED_TRACK = 0


def write_chrome_trace(path: Path, events: Sequence[Event], epoch: int) -> None:
    """Write the file whole or not at all. Times count from `epoch`, in nanoseconds."""
    document = {
        "otherData": {"format": "ndflow-trace", "version": FORMAT_VERSION},
        "displayTimeUnit": "ms",
        "traceEvents": list(_Encoder(events, epoch).records()),
    }
    partial = path.with_name(f".{path.name}.{os.getpid()}.{threading.get_ident()}.partial")
    try:
        partial.write_text(json.dumps(document), encoding="utf-8")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


class _Encoder:
    def __init__(self, events: Sequence[Event], epoch: int) -> None:
        self._epoch = epoch
        self._numbers = {event: number for number, event in enumerate(events)}
        self._ran = dict.fromkeys(event for event in events if event.ended)
        threads = {event.thread for event in self._ran if event.thread}
        ordered = sorted(threads, key=lambda thread: thread.name)
        self._tracks = {thread: track for track, thread in enumerate(ordered, start=1)}
        streams = sorted({stream for event in self._ran for stream, _, _ in event.spans})
        self._streams = {name: track for track, name in enumerate(streams, len(ordered) + 1)}
        self._arrows = itertools.count()

    def records(self) -> Iterator[dict[str, Any]]:
        yield _metadata("process_name", 0, "ndflow")
        for thread, track in self._tracks.items():
            yield _metadata("thread_name", track, thread.name.removeprefix("ndflow "))
        for stream, track in self._streams.items():
            yield _metadata("thread_name", track, stream)
        if len(self._ran) < len(self._numbers):
            yield _metadata("thread_name", _UNFINISHED_TRACK, "unfinished")
        for event in self._numbers:
            if event in self._ran:
                yield from self._slices(event)
            else:
                yield self._record("i", event, event.pushed, args=self._details(event))
        for earlier, later in dependencies(self._numbers):
            if earlier in self._ran and later in self._ran:
                yield from self._arrow(earlier, later)

    def _slices(self, event: Event) -> Iterator[dict[str, Any]]:
        duration = (event.ended - event.started) / 1000
        yield self._record("X", event, event.started, dur=duration, args=self._details(event))
        for stream, start, end in event.spans:
            if stream in self._streams:  # Else it has ended only since the tracks were listed.
                fields = {"cat": "device", "tid": self._streams[stream], "dur": (end - start) / 1e3}
                yield self._record("X", event, start, **fields, args=self._details(event))
        if event.asynchronous and event.finished:
            # It outlives its slice, and may overlap the worker's later ones.
            number = self._numbers[event]
            yield self._record("b", event, event.started, cat="asynchronous", id=number)
            yield self._record("e", event, event.finished, cat="asynchronous", id=number)

    def _arrow(self, earlier: Event, later: Event) -> Iterator[dict[str, Any]]:
        # An arrow binds to the slices that hold its two ends, so both lie just inside.
        arrow = {"name": "dependency", "cat": "dependency", "id": next(self._arrows)}
        yield self._record("s", earlier, earlier.ended - _inset(earlier), **arrow)
        yield self._record("f", later, later.started + _inset(later), bp="e", **arrow)

    def _record(self, phase: str, event: Event, time: int, **fields: Any) -> dict[str, Any]:
        ran = event.thread and event in self._ran
        return {
            "ph": phase,
            "name": event.name,
            "cat": "operation",
            "pid": _PROCESS,
            "tid": self._tracks[event.thread] if ran and event.thread else _UNFINISHED_TRACK,
            "ts": (time - self._epoch) / 1000,
            **fields,
        }

    def _details(self, event: Event) -> dict[str, Any]:
        file, line = event.site
        return {
            "file": file,
            "line": line,
            "device": str(event.device),
            "outcome": event.outcome,
            "inline": event.inline,
        }


def _inset(event: Event) -> int:
    return min(100, (event.ended - event.started) // 3)


def _metadata(name: str, track: int, value: str) -> dict[str, Any]:
    return {"ph": "M", "name": name, "pid": _PROCESS, "tid": track, "args": {"name": value}}

"""Traces: the engine's timeline, as a file and as a short report."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter_ns

from ndflow.engine._recorder import Event, Recorder
from ndflow.engine._scheduler import scheduler


class Trace:
    """The operations pushed, by any thread, inside a `tracing` block."""

    def __init__(self) -> None:
        self._events: list[Event] = []
        self._opened = perf_counter_ns()
        self._closed: int | None = None

    def summary(self) -> str:
        """Return a text report: how many operations ran, and where the time went."""
        events = list(self._events)
        wall = ((self._closed or perf_counter_ns()) - self._opened) / 1e6
        outcomes = Counter(event.outcome for event in events)
        counts = Counter(event.name for event in events)
        times: Counter[str] = Counter()
        for event in events:
            on_device = sum(end - start for _, start, end in event.spans)
            times[event.name] += on_device or (event.ended - event.started if event.ended else 0)
        tally = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common())
        lines = [
            f"{len(events)} operations in {wall:.1f} ms" + (f": {tally}" if tally else ""),
            f"{'ms':>10} {'count':>8}  operation",
        ]
        lines += [
            f"{time / 1e6:10.2f} {counts[name]:8}  {name}" for name, time in times.most_common()
        ]
        return "\n".join(lines)


@contextmanager
def tracing(path: str | os.PathLike[str] | None = None) -> Iterator[Trace]:
    """Record the engine, and write Chrome trace JSON to `path`, even if the block raises.

    Leaving the block does not wait, so wait for your results inside it: an operation that has
    not run by then is marked as unfinished.
    """
    from ndflow.engine._chrome import write_chrome_trace  # It brings in `json`.

    file = None if path is None else Path(path).absolute()
    if file and not file.parent.is_dir():
        raise FileNotFoundError(f"tracing: cannot write {path}: its folder does not exist")
    if file and file.is_dir():
        raise IsADirectoryError(f"tracing: cannot write {path}: it is a folder")
    process = os.getpid()
    scheduler.release_held()
    trace = Trace()
    scheduler.atomically(_open, trace)
    try:
        yield trace
    finally:
        scheduler.release_held()
        scheduler.atomically(_close, trace)
        trace._closed = perf_counter_ns()
        if file and os.getpid() == process:  # A forked child leaves the file to its parent.
            write_chrome_trace(file, trace._events, trace._opened)


def _open(trace: Trace) -> None:
    scheduler.recorder = scheduler.recorder or Recorder()
    scheduler.recorder.lists[trace] = trace._events


def _close(trace: Trace) -> None:
    if scheduler.recorder:  # A forked child has none.
        scheduler.recorder.lists.pop(trace, None)
        if not scheduler.recorder.lists:
            scheduler.recorder = None

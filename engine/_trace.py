"""Opening and closing traces. What is made of them afterwards is in `_timeline`."""

from __future__ import annotations

import operator
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from time import perf_counter_ns
from typing import TYPE_CHECKING

from ndflow.engine._recorder import Event, Record, Recorder, expanded
from ndflow.engine._scheduler import scheduler
from ndflow.engine._settings import settings

if TYPE_CHECKING:
    from ndflow.engine._timeline.chrome import Recording

DEFAULT_MAX_EVENTS = 1_000_000

# Called once a trace has opened and before one closes, for a higher layer to record its samples.
watchers: list[Callable[[], None]] = []


class Trace:
    """What the engine did, for any thread, inside a `tracing` block."""

    def __init__(self, path: Path | None, max_events: int | None) -> None:
        self._path = path
        self._log: deque[Record] = deque(maxlen=max_events and min(max_events, sys.maxsize))
        self._opened = perf_counter_ns()
        self._closed: int | None = None
        # The recorder's count as the trace opened, and once it has closed, its own.
        self._counted = 0

    def summary(self) -> str:
        """Return the text that `ndflow report` prints, with the names that arrays have now."""
        from ndflow.engine._timeline import analysis, chrome, model, text

        with chrome.without_collections():
            recording = self._recording()
            timeline = model.build(recording.header(), recording.events())
            return text.render(analysis.analyse(timeline).report)

    @property
    def _events(self) -> list[Event]:
        return [record for record in expanded(self._log.copy()) if isinstance(record, Event)]

    def _recording(self) -> Recording:
        from ndflow.engine._timeline.chrome import Recording

        records, count = self._log.copy(), self._counted
        if self._closed is None and scheduler.recorder:
            count = scheduler.recorder.count - count
        dropped = max(count - len(records), 0) if len(records) == records.maxlen else 0
        closed = self._closed or perf_counter_ns()
        return Recording(records, self._opened, closed, dropped, settings.workers_per_queue)

    def _open(self) -> None:
        recorder = scheduler.recorder = scheduler.recorder or Recorder()
        self._counted = recorder.count
        recorder.record_to((*self._other_logs(recorder), self._log))

    def _close(self) -> None:
        recorder = scheduler.recorder  # A forked child has none.
        if recorder and self._closed is None:
            recorder.record_to(self._other_logs(recorder))
            scheduler.recorder = recorder if recorder.logs else None
            self._counted, self._closed = recorder.count - self._counted, perf_counter_ns()

    def _other_logs(self, recorder: Recorder) -> tuple[deque[Record], ...]:
        return tuple(log for log in recorder.logs if log is not self._log)


@contextmanager
def tracing(
    path: str | os.PathLike[str] | None = None, *, max_events: int | None = DEFAULT_MAX_EVENTS
) -> Iterator[Trace]:
    """Record the engine, and write Chrome trace JSON to `path`, even if the block raises.

    A name that ends in `.gz` is compressed. Only the newest `max_events` are kept; None keeps all.
    Leaving the block does not wait, so wait for your results inside it: an operation that has
    not ended by then is marked as unfinished.
    """
    if max_events is not None and operator.index(max_events) < 1:
        raise ValueError(f"tracing: max_events must be 1 or more, or None, got {max_events}")
    if path is not None:
        # Now, since at exit it is too late to import, and a bad path should not cost a long run.
        from ndflow.engine._timeline.files import check_destination, write_trace

        check_destination(path)
    process = os.getpid()
    scheduler.release_held()
    trace = Trace(None if path is None else Path(path).absolute(), max_events)
    try:
        scheduler.atomically(trace._open)
        _notify()
        yield trace
    finally:
        try:
            scheduler.release_held()
            _notify()
        finally:
            scheduler.atomically(trace._close)
        if trace._path and os.getpid() == process:  # A forked child leaves it to its parent.
            write_trace(trace._path, trace._recording())


def _notify() -> None:
    for watcher in watchers:
        watcher()


class ProcessTrace:
    """The one trace that lasts until the process has finished its work, and then leaves this."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._trace: Trace | None = None

    def begin(self, path: str, max_events: int = DEFAULT_MAX_EVENTS) -> None:
        self._trace = self._stack.enter_context(tracing(path, max_events=max_events))

    def abandon(self) -> None:
        if self._trace:
            self._trace._path = None
        self._stack.close()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        """The rest of the exit must go on, since it reports the program's own failures."""
        try:
            self._stack.close()
        except OSError as error:
            print(f"ndflow: the trace was not written: {error}", file=sys.stderr)


process_trace = ProcessTrace()

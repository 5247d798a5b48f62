"""Holding back a caller that runs far ahead of the workers.

Invariant: holding back never causes a hang. The work in the queue may be waiting for something
that the caller will do later, so a queue that makes no progress gets more room.
"""

from __future__ import annotations

import threading

from ndflow.engine._event_loops import runs_event_loop
from ndflow.engine._load import STALL_SECONDS, load
from ndflow.engine._operation import Operation, ages, root_scope
from ndflow.engine._scheduler import scheduler
from ndflow.engine._settings import settings
from ndflow.engine._site import user_site
from ndflow.engine._workers import this_thread


class _Room:
    """How many times over the limits may be filled. It is 1 again once the queue moves."""

    def __init__(self) -> None:
        self._times = 1
        self._granted_at = 0

    def times(self) -> int:
        return self._times if self._granted_at == load.progress else 1

    def grow(self) -> None:
        self._times = self.times() + 1
        self._granted_at = load.progress


_room = _Room()


def _fill(uploading: bool) -> float:
    fill = root_scope.pending / settings.max_pending_ops
    return max(fill, load.uploaded / settings.max_pending_bytes) if uploading else fill


def hold_back(*, uploading: bool = False) -> None:
    """Block while too many operations wait, or before an upload, too many uploaded bytes."""
    if _fill(uploading) < _room.times() or this_thread.queue or runs_event_loop():
        return
    scheduler.release_held()
    load.mark = next(ages)  # Others may go on pushing and ending work: that is not progress.
    # Waiting for half the room to clear spares a thread switch per operation.
    emptied = threading.Event()
    watcher = Operation("backpressure", user_site(), None, emptied.set, owned=False)
    scheduler.push_when(root_scope, lambda: _fill(uploading) <= 0.5, watcher)
    try:
        while _fill(uploading) >= _room.times():
            progress = load.progress
            if scheduler.is_busy() and emptied.wait(STALL_SECONDS):
                return
            if load.progress == progress:
                _room.grow()
    finally:
        with scheduler.lock:
            root_scope.watchers.pop(watcher, None)

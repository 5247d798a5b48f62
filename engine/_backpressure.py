"""Holding back a caller that runs far ahead of the workers.

Invariants:
- Holding back a thread never causes a hang. The work in the queue may be waiting for something
  that the thread will do later, so a queue that makes no progress gets more room.
- All who are held back for one reason wait for one watcher, so that their number costs nothing.
"""

from __future__ import annotations

from contextlib import suppress
from functools import partial

from ndflow.engine._event_loops import runs_event_loop
from ndflow.engine._ledger import BY_NAME, Edge
from ndflow.engine._load import load
from ndflow.engine._monitor import is_inside, lock
from ndflow.engine._operation import KERNEL, RUNNING, SERVICE, Operation, ages
from ndflow.engine._scheduler import scheduler
from ndflow.engine._scope import root_scope
from ndflow.engine._settings import settings
from ndflow.engine._waits import Wait, held_by_caller, nothing
from ndflow.engine._workers import this_thread

# How long a thread waits for progress: while workers run functions, which may be blocked, and
# while they are idle, and so only a `done` can move the queue.
BUSY_PATIENCE_SECONDS = 1.0
IDLE_PATIENCE_SECONDS = 0.05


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
_watchers: dict[bool, Operation] = {}
_pending = root_scope.operations


def _fill(counting_bytes: bool) -> float:
    fill = (len(_pending) - len(scheduler.triage.undecided)) / settings.max_pending_ops
    return max(fill, load.uploaded / settings.max_pending_bytes) if counting_bytes else fill


def _until_half_empty(counting_bytes: bool) -> dict[Operation, Edge]:
    """Waiting for half the room to clear spares a thread switch per operation."""
    watcher = _watchers.get(counting_bytes)
    if watcher is None or watcher not in root_scope.watchers:
        watcher = Operation("room in the queue", ("", 0), None, None, role=SERVICE)
        _watchers[counting_bytes] = watcher
        scheduler.link_when(root_scope, lambda: _fill(counting_bytes) <= 0.5, watcher)
    return {watcher: BY_NAME}


def _wait_for_room(name: str, *, counting_bytes: bool) -> Wait[None]:
    return Wait((), nothing, after=partial(_until_half_empty, counting_bytes), name=name)


def hold_back(uploading: bool = False) -> None:
    """Block while too many operations wait, or before an upload, too many uploaded bytes."""
    if len(_pending) < settings.max_pending_ops and not uploading:
        return
    if _fill(uploading) < _room.times() or this_thread.queue or is_inside():
        return
    if runs_event_loop() or held_by_caller(blocking=True):
        return
    load.mark = next(ages)  # Others may go on pushing and ending work: that is not progress.
    idle_patience = IDLE_PATIENCE_SECONDS if _room.times() == 1 else 0
    while _fill(uploading) >= _room.times():
        progress = load.progress
        patience = BUSY_PATIENCE_SECONDS if scheduler.is_busy() else idle_patience
        with suppress(TimeoutError):
            _wait_for_room("backpressure", counting_bytes=uploading).block(patience)
            return
        if load.progress == progress and not _is_sure_to_move():
            _room.grow()


def _is_sure_to_move() -> bool:
    with lock:
        return any(
            operation.state == RUNNING and operation.role == KERNEL and operation.age < load.mark
            for operation in _pending
        )


async def throttle() -> None:
    """Return once the engine has room for more work. It always yields to the event loop.

    A push never blocks an event loop, so call this before each batch of work, such as a request.
    """
    await Wait((), nothing, name="throttle").suspend()
    # Tasks wake together, and those that run first may take all the room.
    while _fill(counting_bytes=True) >= 1 and not held_by_caller(blocking=False):
        await _wait_for_room("throttle", counting_bytes=True).suspend()

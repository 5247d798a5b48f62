"""Holding back a caller that runs far ahead of the workers.

Invariants:
- Holding back a thread never causes a hang. The work in the queue may be waiting for something
  that the thread will do later, so a queue that makes no progress gets more room.
- All who are held back for one reason wait for one watcher, so that their number costs nothing.
"""

from __future__ import annotations

import time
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
_LOOK_SECONDS = 0.025


class _Room:
    """How many times over the limits may be filled. It shrinks as the queue does."""

    def __init__(self) -> None:
        self.times = 1
        self.granted_at = -1  # the progress then

    def is_full(self, uploading: bool) -> bool:
        self.times = min(self.times, int(_fill(uploading=True)) + 1)
        return _fill(uploading) >= self.times

    def grow(self, uploading: bool) -> None:
        self.times = int(_fill(uploading)) + 1
        self.granted_at = load.progress


_room = _Room()
_watchers: dict[bool, Operation] = {}
_pending = root_scope.operations


def _fill(uploading: bool) -> float:
    """Return how full the engine is, where 1 is full."""
    operations = (len(_pending) - len(scheduler.triage.undecided)) / settings.max_pending_ops
    memory = load.retained / settings.max_pending_bytes
    if memory <= operations:
        return operations
    if uploading:
        return memory
    # The program may be keeping those arrays anyway, so it is held back only by a backlog.
    return max(operations, min(memory, len(load.blocked) / (settings.workers_per_queue + 1)))


def _until_half_empty(uploading: bool) -> dict[Operation, Edge]:
    """Waiting for half the room to clear spares a thread switch per operation."""
    watcher = _watchers.get(uploading)
    if watcher is None or watcher not in root_scope.watchers:
        watcher = Operation("room in the queue", ("", 0), None, None, role=SERVICE)
        _watchers[uploading] = watcher
        scheduler.link_when(root_scope, lambda: _fill(uploading) <= 0.5, watcher)
    return {watcher: BY_NAME}


def _wait_for_room(name: str, *, uploading: bool) -> Wait[None]:
    return Wait((), nothing, after=partial(_until_half_empty, uploading), name=name)


def hold_back(uploading: bool = False) -> None:
    """Block while too many operations wait, or too many bytes wait for them."""
    if len(_pending) < settings.max_pending_ops and load.retained < settings.max_pending_bytes:
        _room.times = 1
        return
    if not _room.is_full(uploading) or this_thread.queue or is_inside():
        return
    if runs_event_loop() or held_by_caller(blocking=True):
        return
    load.mark = next(ages)  # Others may go on pushing and ending work: that is not progress.
    progress, since = load.progress, time.monotonic()
    while _room.is_full(uploading):
        if load.progress != progress:
            progress, since = load.progress, time.monotonic()
        if scheduler.is_busy():
            patience = BUSY_PATIENCE_SECONDS
        else:
            is_stuck_still = _room.times > 1 and _room.granted_at == progress
            patience = 0 if is_stuck_still else IDLE_PATIENCE_SECONDS
        if time.monotonic() - since >= patience and not _is_sure_to_move():
            _room.grow(uploading)
            return
        with suppress(TimeoutError):
            _wait_for_room("backpressure", uploading=uploading).block(_LOOK_SECONDS)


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
    while _fill(uploading=True) >= 1 and not held_by_caller(blocking=False):
        await _wait_for_room("throttle", uploading=True).suspend()

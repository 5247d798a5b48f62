"""The engine across reconfiguration, fork and exit."""

from __future__ import annotations

import atexit
import os
import sys
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, Literal

from ndflow.engine._failure import is_control_c
from ndflow.engine._monitor import is_inside, lock, locked
from ndflow.engine._operation import RUNNING, WAITING, Operation, ages
from ndflow.engine._scheduler import scheduler
from ndflow.engine._scope import open_scopes, root_scope
from ndflow.engine._settings import checked, settings
from ndflow.engine._site import describe
from ndflow.engine._trace import tracing
from ndflow.engine._waits import Wait, disown_turns, nothing, waits_for_all, work_before
from ndflow.engine._workers import this_thread

# At exit, how long a missing `done` is waited for, and how long before a slow exit is explained.
_GRACE_SECONDS = 2.0
_QUIET_ROUNDS = 5

_process_trace = ExitStack()


def configure(
    *,
    workers: int | None = None,
    engine: Literal["threaded", "serial"] | None = None,
    native: bool | None = None,
    max_pending_ops: int | None = None,
    max_pending_bytes: int | None = None,
) -> None:
    """Wait for all work pushed so far, then change the settings that are given.

    `workers` is the number of threads per CPU device. The serial `engine` runs one operation at a
    time, oldest first. With `native=False`, NumPy's kernels do all the work. A caller is held
    back beyond `max_pending_ops` operations, or `max_pending_bytes` of new data that they hold.
    """
    changes = checked(
        workers=workers,
        engine=engine,
        native=native,
        max_pending_ops=max_pending_ops,
        max_pending_bytes=max_pending_bytes,
    )
    for wait in waits_for_all("configure"):
        wait.block()
    scheduler.atomically(_apply, changes)


def _apply(changes: dict[str, Any]) -> None:
    settings.update(changes)
    scheduler.refresh_shortcut()


def install() -> None:
    atexit.register(_exit)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=_prepare_fork, after_in_parent=lock.release, after_in_child=_start_child
        )
    _exit_with_multiprocessing()
    if path := os.environ.get("NDFLOW_TRACE"):
        _process_trace.enter_context(tracing(path))


def _prepare_fork() -> None:
    """Take the lock at a moment when every call so far is an operation, for the child to fail."""
    while not is_inside():
        scheduler.release_held()
        lock.acquire()
        if not (scheduler.held or scheduler.postponed):
            return
        lock.release()
    lock.acquire()


def _start_child() -> None:
    this_thread.queue = None
    scheduler.restart_after_fork()
    for scope in root_scope, *open_scopes:
        scope.unseen.clear()  # They are the parent's to report.
    lock.release()
    _exit_with_multiprocessing()


def _exit_with_multiprocessing() -> None:
    """A process that `multiprocessing` has forked ends without running Python's exit handlers."""
    if util := sys.modules.get("multiprocessing.util"):

        def register(_: object) -> None:
            util.Finalize(None, _exit, exitpriority=100)  # while its queues still work

        util.register_after_fork(scheduler, register)
        if sys.modules["multiprocessing"].parent_process():
            register(None)


def _exit() -> None:
    """Finish the queued work while Python is still whole, then report what is left over."""
    if scheduler.closing:
        return
    scheduler.closing = True
    disown_turns()
    with _process_trace:
        _finish_work(hurried=is_control_c(getattr(sys, "last_value", None)))
    for scope in root_scope, *list(open_scopes):
        scope.unseen.report()


def _finish_work(*, hurried: bool) -> None:
    """Wait while the work moves. Daemon threads may go on pushing, and that does not count."""
    scheduler.release_held()
    earlier = partial(work_before, next(ages))
    quiet_rounds = 0
    while before := locked(earlier):
        with suppress(TimeoutError):
            Wait((), nothing, after=earlier, name="exit").block(0.1 if hurried else _GRACE_SECONDS)
            scheduler.release_held()
            continue
        left = locked(earlier)
        is_busy = scheduler.is_busy() or any(operation.launch for operation in left)
        can_move = is_busy and any(map(_moves_by_itself, left))
        if hurried or not (can_move or before.keys() - left.keys()):
            _name_running("at exit, this had not ended")
            return
        quiet_rounds += 1
        if quiet_rounds == _QUIET_ROUNDS:
            _name_running("waiting to exit until this ends")


def _moves_by_itself(operation: Operation) -> bool:
    is_waiting = any(wait.state == WAITING for wait in operation.awaited) and not operation.inner
    return operation.state > WAITING and not (is_waiting or operation.awaits_done())


def _name_running(headline: str) -> None:
    for operation in locked(lambda: list(scheduler.pending)):
        if operation.state == RUNNING and (operation.scope or operation.asynchronous):
            detail = " (done() was not called)" if operation.awaits_done() else ""
            where = describe(operation.name, operation.site)
            print(f"ndflow: {headline}{detail}: {where}", file=sys.stderr)

"""The engine across reconfiguration, fork and exit."""

from __future__ import annotations

import atexit
import itertools
import os
import sys
import time
from contextlib import ExitStack
from typing import Any, Literal

from ndflow.engine._monitor import is_inside, lock
from ndflow.engine._operation import RUNNING
from ndflow.engine._scheduler import scheduler
from ndflow.engine._scope import open_scopes, root_scope
from ndflow.engine._settings import checked, settings
from ndflow.engine._site import describe
from ndflow.engine._trace import tracing
from ndflow.engine._waits import disown_turns, waits_for_all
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

    `workers` is the number of threads per device. The serial `engine` runs one operation at a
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
    interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    scheduler.closing = True
    disown_turns()
    with _process_trace:
        for round in itertools.count(1):
            if _drain(0.1 if interrupted else _GRACE_SECONDS):
                break
            if interrupted or not scheduler.is_busy():
                _name_running("at exit, this had not ended")
                break
            if round == _QUIET_ROUNDS:
                _name_running("waiting to exit until this ends")
    for scope in root_scope, *open_scopes:
        scope.unseen.report()


def _name_running(headline: str) -> None:
    with lock:
        running = [other for other in scheduler.pending if other.state == RUNNING]
    for operation in running:
        if not (operation.scope or operation.asynchronous):
            continue
        lacks_done = operation.asynchronous and operation.scope and not operation.inner
        detail = " (done() was not called)" if lacks_done else ""
        where = describe(operation.name, operation.site)
        print(f"ndflow: {headline}{detail}: {where}", file=sys.stderr)


def _drain(seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    try:
        for wait in waits_for_all("exit"):
            wait.block(max(deadline - time.monotonic(), 0))
    except TimeoutError:
        return False
    return True

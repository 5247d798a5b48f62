"""The engine across reconfiguration, fork and exit."""

from __future__ import annotations

import atexit
import itertools
import os
import sys
import time
from contextlib import ExitStack
from typing import Literal

from ndflow.engine._failure import report_unseen, unseen
from ndflow.engine._operation import RUNNING
from ndflow.engine._scheduler import scheduler
from ndflow.engine._settings import checked, settings
from ndflow.engine._site import describe
from ndflow.engine._trace import tracing
from ndflow.engine._waits import waits_for_all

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
    back beyond `max_pending_ops` operations, or `max_pending_bytes` of host data that they hold.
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
    with scheduler.lock:
        vars(settings).update(changes)
        scheduler.refresh_shortcut()


def install() -> None:
    atexit.register(_exit)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=scheduler.lock.acquire,
            after_in_parent=scheduler.lock.release,
            after_in_child=_start_child,
        )
    if path := os.environ.get("NDFLOW_TRACE"):
        _process_trace.enter_context(tracing(path))


def _start_child() -> None:
    scheduler.restart_after_fork()
    unseen.clear()  # They are the parent's to report.
    scheduler.lock.release()


def _exit() -> None:
    """Finish the queued work while Python is still whole, then report what is left over."""
    interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    scheduler.closing = True
    with _process_trace:
        for round in itertools.count(1):
            if _drain(0.1 if interrupted else _GRACE_SECONDS):
                break
            if interrupted or not scheduler.is_busy():
                _name_running("at exit, this had not ended")
                break
            if round == _QUIET_ROUNDS:
                _name_running("waiting to exit until this ends")
    report_unseen()


def _name_running(headline: str) -> None:
    with scheduler.lock:
        running = [other for other in scheduler.pending if other.state == RUNNING and other.scope]
    for operation in running:
        detail = " (done() was not called)" if operation.asynchronous else ""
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

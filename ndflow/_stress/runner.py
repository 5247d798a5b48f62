"""The process that plays rounds, and its watchdog.

Invariants:
- Rounds run on a daemon thread. The main thread only watches, and never takes the engine's lock,
  so it notices a hang whatever state the engine is in.
- The process never drains its engine, which a failure may have left stuck.
"""

from __future__ import annotations

import faulthandler
import os
import queue
import signal
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import ndflow as nd
from ndflow._stress.leaks import Baseline
from ndflow._stress.rounds import Round
from ndflow.engine._settings import settings

Result = TypeVar("Result")

_DUMP_SECONDS = 5.0
_DUMP_LINES = 200
_STACK_FRAMES = 6


def serve(connection: Connection, timeout: float) -> None:
    """Answer each seed with the counts of its round, or with the text of its failure."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the supervisor's to answer.
    faulthandler.enable()
    settings.cache_folder = None  # Its random kernels would crowd out those of real programs.
    baseline = Baseline()

    def play(seed: int) -> Counter[str]:
        counts = Round.of(seed).play()
        baseline.check()
        return counts

    with suppress(EOFError, OSError):  # The supervisor has gone.
        while True:
            connection.send(watch(partial(play, connection.recv()), timeout))
    os._exit(0)


def watch(function: Callable[[], Result], timeout: float) -> Result | str:
    """Return the result of a function, or explain its hang or the first error on any thread."""
    with suppress(queue.Empty):
        return _outcome(function, timeout)
    try:
        lines = _outcome(nd.engine.dump, _DUMP_SECONDS).splitlines()
    except queue.Empty:
        lines = ["The engine's lock is stuck."]
    if len(lines) > _DUMP_LINES:  # The oldest operations come first, and hold up the rest.
        lines[_DUMP_LINES:] = [f"... and {len(lines) - _DUMP_LINES:,} more lines"]
    return "\n".join([_stacks(), *lines, f"hang: the round did not end within {timeout:g} s\n"])


def _outcome(function: Callable[[], Result], timeout: float) -> Result | str:
    outcomes: queue.SimpleQueue[Result | str] = queue.SimpleQueue()

    def report(uncaught: Any) -> None:
        outcomes.put("".join(traceback.format_exception(uncaught.exc_value)))

    hooks = threading.excepthook, sys.unraisablehook
    threading.excepthook = sys.unraisablehook = report
    try:
        threading.Thread(target=lambda: outcomes.put(function()), name="round", daemon=True).start()
        return outcomes.get(timeout=min(timeout, threading.TIMEOUT_MAX))
    finally:
        threading.excepthook, sys.unraisablehook = hooks


def _stacks() -> str:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    return "\n".join(
        f"Thread '{names.get(identity)}':\n{''.join(traceback.format_stack(frame, _STACK_FRAMES))}"
        for identity, frame in sys._current_frames().items()
        if identity != threading.get_ident()
    )

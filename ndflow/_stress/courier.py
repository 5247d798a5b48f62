"""Calls that arrive from another thread, and gates that keep operations unfinished.

Invariant: a gate's lock guards its list and its flag, and no callback runs under it.
"""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from typing import Any


class Courier:
    """Makes calls in order, on the thread that calls `run`."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()

    def send(self, call: Callable[[], object]) -> None:
        self._calls.put(call)

    def close(self) -> None:
        self._calls.put(None)

    def run(self) -> None:
        for call in iter(self._calls.get, None):
            call()


class Gate:
    """`arrive` is a function for `push_async`, whose operation ends once the gate is open."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: list[Callable[[], None]] = []
        self._is_open = False

    def arrive(self, *arguments: Any) -> None:
        done = arguments[-1]
        with self._lock:
            if not self._is_open:
                self._waiting.append(done)
                return
        done()

    def open(self) -> None:
        with self._lock:
            self._is_open = True
            waiting, self._waiting = self._waiting, []
        for done in waiting:
            done()

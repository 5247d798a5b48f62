"""Keeping workers from running far ahead of the freeing of memory, where there is no GIL.

There, what one thread has made and another has dropped is freed only when the first one next runs.
So the arrays of finished operations *linger* while the thread that pushed them sleeps or lacks a
core, and workers that went on would take new memory at every step.

Invariants:
- A worker waits for a thread only briefly, and then not again until that thread has run.
- Only single dict operations touch the records, so there is no lock. Not `dict.copy`, though:
  without the GIL, CPython 3.14 can hang in it while another thread deletes from the dict.
"""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Callable

from ndflow.engine._event_loops import current_loop, wake_loop
from ndflow.engine._operation import Operation
from ndflow.engine._system import SHORTEST_NAP_SECONDS, shorten_naps
from ndflow.engine._workers import this_thread

PATIENCE_SECONDS = 0.1
# A worker waits once more than both of these linger, so that waits are rare next to the work.
MOST_OPERATIONS = 3
_MOST_BYTES = 1 << 20
_NEGLIGIBLE_BYTES = 4096


class _Pusher:
    """The functions of one thread that have run but still exist, with the bytes they allocated."""

    def __init__(self) -> None:
        self._sizes: dict[weakref.ref[_Paced], int] = {}
        self._waited_in_vain: weakref.ref[_Paced] | None = None

    def add(self, function: _Paced, size: int) -> None:
        if self._waited_in_vain not in self._sizes:
            # The callback is not Python code, in which Ctrl-C would be lost.
            self._sizes[weakref.ref(function, self._sizes.pop)] = size

    def let_catch_up(self, loop: object) -> None:
        if not self._is_behind():
            return
        shorten_naps()
        wake_loop(loop)
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self._is_behind():
            if time.monotonic() > deadline:
                self._waited_in_vain = next(iter(list(self._sizes)), None)
                return
            time.sleep(SHORTEST_NAP_SECONDS)

    def _is_behind(self) -> bool:
        sizes = list(self._sizes.values())
        is_much = len(sizes) > MOST_OPERATIONS and sum(sizes) > _MOST_BYTES
        return is_much and self._waited_in_vain not in self._sizes


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.pusher = _Pusher()


_this_thread = _ThisThread()


class _Paced:
    """An operation's function. The thread that pushed it frees it, along with its arrays."""

    def __init__(self, function: Callable[..., object], size: int) -> None:
        self._function = function
        self._size = size
        self._pusher = _this_thread.pusher
        self._loop = current_loop()

    def __call__(self, *arguments: object) -> None:
        self._pusher.let_catch_up(self._loop)
        self._function(*arguments)
        self._pusher.add(self, self._size)


def pace(operation: Operation) -> None:
    """Have an operation that allocates wait until the calling thread has freed earlier ones.

    Workers are not waited for: one may be in a long kernel, and loops limit their own lead.
    """
    if operation.size > _NEGLIGIBLE_BYTES and operation.function and not this_thread.queue:
        operation.function = _Paced(operation.function, operation.size)

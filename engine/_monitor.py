"""The engine's one lock, and how to change what it guards.

Invariants:
- A *step* runs under the lock. It may be repeated, so one that Ctrl-C interrupts is completed,
  never left half made.
- A step never waits and calls no user's code. Work that must follow it outside the lock is an
  *errand*, which the same thread runs as soon as it has let go.
- A finalizer or a signal handler can interrupt the thread that holds the lock, and use ndflow. Its
  steps are postponed, and run in order before any later step. That is why the lock is an `RLock`,
  which knows its owner: no step ever runs inside another.
"""

from __future__ import annotations

import _thread
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar, TypeVarTuple

from ndflow.engine._system import HAS_GIL

Arguments = TypeVarTuple("Arguments")
Errand = TypeVar("Errand")
Result = TypeVar("Result")

_MOST_YIELDS = 8 if HAS_GIL else 0

lock = threading.RLock()
# Tells whether the caller has interrupted its own thread in the middle of the engine's work.
is_inside: Callable[[], bool] = lock._is_owned  # type: ignore[attr-defined]


def acquire_contended() -> None:
    """Take the lock from a holder that has most likely lost the GIL.

    A thread that blocks on the lock gets it while another has the GIL. That one soon blocks in
    turn, and from then on they switch twice per operation, at five times the cost.
    """
    for _ in range(_MOST_YIELDS):
        time.sleep(0)
        if lock.acquire(False):
            return
    lock.acquire()


def locked(function: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
    """Call a function under the lock. Unlike a step, it is never postponed or repeated."""
    was_inside = is_inside()
    try:
        with lock:
            return function(*arguments)
    except BaseException:
        if not was_inside:
            let_go()
        raise


def let_go() -> None:
    """From Python 3.14, Ctrl-C can come after `with` has taken a lock but before its block."""
    while is_inside():
        lock.release()


def start_thread(target: Callable[[], object]) -> bool:
    """Start a thread in one call that neither waits nor takes a lock. Tell whether it worked."""
    with suppress(RuntimeError):
        _thread.start_new_thread(target, ())
        return True
    return False


def run_as_daemon(name: str, target: Callable[[], object]) -> None:
    """From a bare thread, hand `target` to one that debuggers and profilers know."""
    try:
        threading.Thread(target=target, name=name, daemon=True).start()
    except RuntimeError:  # The interpreter is exiting, and refuses new threads.
        target()


class Monitor(Generic[Errand]):
    def __init__(self) -> None:
        self.errands: list[Errand] = []  # of the step that is running
        self.postponed: deque[tuple[Callable[..., Any], tuple[Any, ...]]] = deque()

    def atomically(
        self, step: Callable[[*Arguments], Result], *arguments: *Arguments
    ) -> Result | None:
        """Run a step and then its errands. A step that is postponed returns None."""
        if is_inside():
            self._postpone(step, arguments)
            return None
        errands = None
        try:
            if not lock.acquire(False):
                acquire_contended()
            if self.postponed:
                self._catch_up()
            result = step(*arguments)
            if self.errands:
                errands = deque(self.errands)
                self.errands.clear()
            lock.release()
            if errands:
                self._run_errands(errands)
        except BaseException:
            errands = errands or deque()
            if is_inside():
                try:
                    self._catch_up()
                    step(*arguments)
                finally:
                    errands += self.errands
                    self.errands.clear()
                    lock.release()
            self._run_errands(errands)
            raise
        return result

    def _run_errand(self, errand: Errand) -> None:
        """Do an errand's work, outside the lock."""
        raise NotImplementedError

    def _end_errand(self, errand: Errand) -> None:
        """The step that follows an errand's work."""
        raise NotImplementedError

    def _run_errands(self, errands: deque[Errand]) -> None:
        while errands:
            self._run_errand(errands[0])
            locked(self._finish_first, errands)
            errands.popleft()

    def _finish_first(self, errands: deque[Errand]) -> None:
        try:
            self._end_errand(errands[0])
        except BaseException:
            self._end_errand(errands[0])
            raise
        finally:
            errands += self.errands
            self.errands.clear()

    def _postpone(self, step: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self.postponed.append((step, arguments))
        if len(self.postponed) == 1:  # No later step may come.
            start_thread(lambda: self.atomically(self._catch_up))

    def _catch_up(self) -> None:
        while self.postponed:
            step, arguments = self.postponed[0]
            step(*arguments)
            self.postponed.popleft()

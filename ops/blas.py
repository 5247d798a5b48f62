"""Who may call BLAS, and with how many of its threads.

Those threads would fight the workers, and their number changes a result's bits. So any number of
*holders* (products, small factorisations, workers that run users' functions) call BLAS with one
thread each, or else one large factorisation runs *alone*, with all that the process had set.

Invariants:
- The thread count is process-wide. It is 1 while there are holders and nothing runs alone, and
  otherwise as it was found. The engine's lock guards it, and all the state here.
- Whatever cannot start at once takes its turn in `_line`. A factorisation stays at the head of the
  line until it ends.
- Every wait here ends. Built-in holders wait for nothing that has not started. A user's function
  gives up its hold while it waits for ndflow, and is waited for only so long: see `_Patience`.
- A fork waits for a factorisation, since OpenBLAS hangs if its threads are busy then.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from typing import Any, TypeVar

from ndflow.engine._monitor import is_inside, lock
from ndflow.engine._scheduler import scheduler
from ndflow.engine._workers import Worker, this_thread
from ndflow.ops.loading import importing

Result = TypeVar("Result")

_MOST_IDLE_SECONDS = 1.0
_MOST_BUSY_SECONDS = 10.0
_POLL_SECONDS = 0.05


class _Patience:
    """How long factorisations wait for a user's function, which may itself be waiting for one."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._since, self._used = time.monotonic(), worker.processor_seconds()

    def is_spent(self) -> bool:
        busy = min(self._worker.processor_seconds() - self._used, _MOST_BUSY_SECONDS)
        return time.monotonic() - self._since - busy > _MOST_IDLE_SECONDS


_holders: set[Hashable] = set()
_line: deque[object] = deque()
_patience: dict[Hashable, _Patience] = {}
_found: dict[str, tuple[Any, int]] = {}
_changed = threading.Condition(lock)
_threads_busy = threading.RLock()


def run_shared(function: Callable[[], Result]) -> Result:
    """Call a function while BLAS has one thread."""
    holder = object()
    try:
        _hold(holder)
        return function()
    finally:
        _release(holder)


def run_alone(function: Callable[[], Result]) -> Result:
    """On a worker, call a function with all of BLAS's threads, while no other starts a call."""
    libraries = _libraries(len(sys.modules))
    with lock:
        _take_turn()
    try:
        with lock:
            _wait_for_holders()
            _restore_threads()
        with _threads_busy:
            return function()
    finally:
        with lock:
            _end_turn()
            if _holders:
                _limit_threads(libraries)


def _hold(holder: Hashable) -> None:
    libraries, is_inline = _libraries(len(sys.modules)), is_inside()
    with lock:
        if _line:
            if is_inline:
                raise BlockingIOError("a caller must not wait for BLAS, so push this call")
            _take_turn()
            _end_turn()
        _holders.add(holder)
        _limit_threads(libraries)


def _release(holder: Hashable) -> None:
    """This may be repeated, as a step is."""
    with lock:
        _holders.discard(holder)
        if not _holders:
            _restore_threads()
        if _line or _patience:
            _patience.pop(holder, None)
            _announce()


def _take_turn() -> None:
    _line.append(ticket := object())
    _announce()
    _wait_until(lambda: _line[0] is ticket)


def _end_turn() -> None:
    _line.popleft()
    _announce()


def _announce() -> None:
    scheduler.separates_functions = bool(_line or _patience)
    _changed.notify_all()


def _wait_for_holders() -> None:
    for holder in _holders - _patience.keys():
        if isinstance(holder, Worker):
            _patience[holder] = _Patience(holder)
    _wait_until(
        lambda: all(x in _patience and _patience[x].is_spent() for x in _holders), _POLL_SECONDS
    )


def _wait_until(condition: Callable[[], bool], poll: float | None = None) -> None:
    """Meanwhile a spare thread takes this worker's place, for the work that needs no BLAS."""
    if not condition():
        with this_thread.queue.standing_aside() if this_thread.queue else nullcontext():
            while not condition():
                _changed.wait(poll)


@functools.lru_cache(maxsize=1)
def _libraries(module_count: int) -> list[Any]:
    """An import may load another BLAS, as SciPy's does, so the list is as old as the last one."""
    return list(_controller_type()().select(user_api="blas").lib_controllers)


@functools.cache
def _controller_type() -> Any:
    if is_inside():
        raise BlockingIOError("nothing is imported under the engine's lock, so push this call")
    with importing:
        from threadpoolctl import ThreadpoolController

    return ThreadpoolController


def _limit_threads(libraries: list[Any]) -> None:
    for library in libraries:
        if library.filepath not in _found:
            _found[library.filepath] = library, library.num_threads
            _set_threads(library, 1)


def _restore_threads() -> None:
    for library, threads in _found.values():
        _set_threads(library, threads)
    _found.clear()


def _set_threads(library: Any, count: int) -> None:
    # From 3.8, threadpoolctl silently ignores all threads but the first that set OpenBLAS's count.
    disown = getattr(library, "clear_controlling_thread", lambda force: None)
    disown(force=True)
    library.set_num_threads(count)
    disown(force=True)


def _after_fork_in_child() -> None:
    _threads_busy.release()
    with lock:
        _holders.clear()
        _line.clear()
        _patience.clear()
        _restore_threads()
        _announce()


scheduler.begin_functions, scheduler.end_functions = _hold, _release
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_threads_busy.acquire,
        after_in_parent=_threads_busy.release,
        after_in_child=_after_fork_in_child,
    )

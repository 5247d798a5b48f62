"""Splitting one operation across the workers of its device.

Invariant: the worker that splits waits only for helpers that are already running, never for one
that is still queued. So a split cannot deadlock, and works with one worker.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from ndflow.engine._operation import SERVICE, Operation, current_operation
from ndflow.engine._scheduler import scheduler
from ndflow.engine._settings import settings


class _Team:
    def __init__(self, work: Callable[[], object]) -> None:
        self._work: Callable[[], object] | None = work
        self._changed = threading.Condition()
        self._helping = 0
        self.error: BaseException | None = None

    def help(self) -> None:
        with self._changed:
            work = self._work
            self._helping += 1
        try:
            if work is not None:
                work()
        except BaseException as error:
            self.error = error
        finally:
            del work  # It holds the operation's buffers.
            with self._changed:
                self._helping -= 1
                self._changed.notify()

    def disband(self) -> None:
        with self._changed:
            self._work = None
            self._changed.wait_for(lambda: not self._helping)


def run_together(work: Callable[[], object], most: int) -> None:
    """Call `work` here, and on whichever workers come free meanwhile, `most` times at most.

    `work` takes pieces from a shared supply until none are left, so one call alone does it all.
    """
    if current_operation.get() is None or min(most, settings.workers_per_queue) < 2:
        work()
        return
    team = _Team(work)
    invite(team.help, most)
    try:
        work()
    finally:
        team.disband()
    if team.error:
        raise team.error


def invite(work: Callable[[], object], most: int) -> None:
    """Have other workers call `work` as they come free, which may be after the caller has ended."""
    operation = current_operation.get()
    if operation is None:
        return
    for _ in range(min(most, settings.workers_per_queue) - 1):
        helper = Operation(
            f"{operation.name} (helper)",
            operation.site,
            operation.device,
            work,
            priority=operation.priority,
            role=SERVICE,
        )
        scheduler.push(helper)


def run_pieces(function: Callable[..., object], pieces: Iterable[Any], most: int) -> None:
    """Call `function(*piece)` for every piece, on up to `most` workers."""
    left = deque(pieces)

    def work() -> None:
        while True:
            try:
                piece = left.popleft()
            except IndexError:
                return
            function(*piece)

    run_together(work, min(len(left), most))

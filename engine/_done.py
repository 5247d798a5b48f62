"""The `done` of an asynchronous operation.

Invariant: `note` is a step of the scheduler. The rest runs on any thread, outside the lock.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from ndflow.engine._failure import Failure
from ndflow.engine._operation import KERNEL, Operation
from ndflow.engine._variable import Progress

if TYPE_CHECKING:
    from ndflow.engine._scheduler import Scheduler


class Done:
    """The callback of an asynchronous operation.

    The operation ends when its function has both returned and called this, or when it raises.
    So an error raised after `done()` is still its outcome.
    """

    __slots__ = ("_calls", "_last_word", "_operation", "_raised", "_returned", "_scheduler")

    def __init__(self, scheduler: Scheduler, operation: Operation) -> None:
        self._scheduler = scheduler
        self._operation = operation
        self._calls: list[Failure | None] = []
        self._raised: Failure | None = None
        self._returned = False

    def __call__(self, error: BaseException | Failure | None = None) -> None:
        operation = self._operation
        if error is not None and not isinstance(error, BaseException | Failure):
            error = TypeError(f"done() takes an exception or nothing, got {error!r}")
        if isinstance(error, BaseException):
            error = Failure(error, operation.name, operation.site)
        if self._calls:
            raise RuntimeError(f"done() was called twice for operation '{operation.name}'")
        if error:
            operation.make_room_for_failure()
        self._scheduler.atomically(self.note, error, True)

    def __del__(self) -> None:
        # A finalizer in the same garbage may yet call this. A new object outlasts them all.
        if hasattr(self, "_returned") and self._operation.awaits_done() and not self._raised:
            self._last_word = _Abandonment(self._scheduler, self._operation)

    def note(self, failure: Failure | None, is_call: bool) -> None:
        """The step for a call of `done`, or for the function's return."""
        if is_call:
            self._calls.append(failure)
            self._operation.asynchronous = False  # It needs nothing more from outside.
        else:
            self._returned, self._raised = True, failure
        operation = self._operation
        outcome = (self._calls[0] if self._calls else None) or self._raised
        if self._returned and (self._calls or outcome):
            # An operation that has ended already, or was failed by a fork, writes nothing more.
            is_untouched = outcome and operation.role == KERNEL
            self._scheduler.retire(
                operation, outcome, Progress.UNTOUCHED if is_untouched else Progress.TOUCHED
            )
            if failure and failure is not outcome and operation.scope:
                operation.scope.nearest_open().keep(failure, operation.age)


class _Abandonment:
    """As it dies, it fails an operation whose `done` nobody can call any more."""

    def __init__(self, scheduler: Scheduler, operation: Operation) -> None:
        self._scheduler = scheduler
        self._operation = operation

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        operation = self._operation
        # Once Python is going down, a worker may be frozen with the lock.
        if not is_finalizing() and operation.awaits_done():
            error = RuntimeError("done() was not called, and nothing refers to it any more")
            failure = Failure(error, operation.name, operation.site)
            operation.make_room_for_failure()
            self._scheduler.atomically(self._scheduler.retire, operation, failure, Progress.TOUCHED)

"""Waiting for the engine, from a thread or from an async task.

Invariants:
- A wait is an operation that reads what it waits for, so it has a place in the order, and its
  action (such as a copy to the host) never sees half of a write.
- Each wait has its own waker. The engine never depends on the waiter: one that has timed out,
  been cancelled or lost its event loop holds nothing up.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from typing import Generic, TypeVar

from ndflow.engine._event_loops import new_signal
from ndflow.engine._failure import Failure, take_unseen
from ndflow.engine._operation import FINISHED, Operation, ages, running_operation
from ndflow.engine._scheduler import scheduler
from ndflow.engine._site import user_site
from ndflow.engine._variable import Access, failure_in
from ndflow.engine._workers import this_thread

Result = TypeVar("Result")


def nothing() -> None:
    """The action of a wait, or the function of an operation, that only waits."""


class Wait(Generic[Result]):
    """One wait for `reads` and for the operations `after`, which then takes `action`.

    The action runs on the thread that ends the wait, or on a worker of `queue` if one is named.
    """

    _result: Result

    def __init__(
        self,
        reads: Sequence[Access],
        action: Callable[[], Result],
        *,
        after: Sequence[Operation] = (),
        queue: str | None = None,
    ) -> None:
        self._reads = reads
        self._action = action
        self._after = after
        self._queue = queue
        self._failure: Failure | None = None
        self._error: Exception | None = None

    def block(self, timeout: float | None = None) -> Result:
        """Wait on this thread."""
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout must be None or 0 seconds or more, got {timeout!r}")
        seconds = -1 if timeout is None else min(timeout, threading.TIMEOUT_MAX)
        alarm = threading.Lock()
        alarm.acquire()
        operation = self._operation(alarm.release)
        try:
            self._push(operation)
            if not alarm.acquire(blocking=False):
                queue = this_thread.queue
                with queue.stand_aside() if queue else nullcontext():
                    if not alarm.acquire(timeout=seconds):
                        raise TimeoutError(f"not ready after {timeout} s; the work goes on")
        except BaseException:
            scheduler.withdraw(operation)
            raise
        return self._outcome()

    async def suspend(self) -> Result:
        """Wait in this trio or asyncio task. It yields to the event loop even if all is ready."""
        signal = new_signal()
        operation = self._operation(signal.set)
        try:
            self._push(operation)
            await signal.wait()
        except GeneratorExit:
            raise  # The garbage collector closes an abandoned task, perhaps under the lock.
        except BaseException:
            scheduler.withdraw(operation)
            raise
        return self._outcome()

    def _operation(self, wake: Callable[[], None]) -> Operation:
        def act() -> None:
            try:
                self._failure = failure_in(self._reads)
                if self._failure is None:
                    self._result = self._action()
            except Exception as error:
                self._error = error
            with suppress(RuntimeError):  # Woken already, if Ctrl-C made this run twice.
                wake()

        return Operation(
            "read", user_site(), self._queue, act, self._reads, sources=(), owned=False
        )

    def _push(self, operation: Operation) -> None:
        scheduler.release_held()
        waiting = operation.holds_up = running_operation()
        scheduler.push(operation, self._after)
        if waiting is None:
            return
        with scheduler.lock:
            endless = operation.state != FINISHED and waiting.leads_to(operation)
        if endless:
            raise RuntimeError(
                f"operation '{waiting.name}' waits for work that is ordered behind it, which "
                "would never end; use the buffers that it was given, or push a second function"
            )

    def _outcome(self) -> Result:
        if self._failure:
            self._failure.throw()
        if self._error:
            raise self._error
        return self._result


def wait_to_write(
    target: Access, reads: Sequence[Access], action: Callable[[], Result], timeout: float | None
) -> Result:
    """Wait as a writer of `target` would, without standing in the way of later readers."""
    scheduler.release_held()
    return Wait(reads, action, after=scheduler.conflicts([target], writing=True)).block(timeout)


def waits_for_all(name: str) -> Iterator[Wait[None]]:
    """Yield waits until all work pushed so far, and all that it pushes in turn, has ended."""
    if running := running_operation():
        raise RuntimeError(
            f"{name} inside operation '{running.name}' would wait for that operation itself; "
            "wait for the arrays that you need instead"
        )
    now = next(ages)
    while True:
        scheduler.release_held()
        with scheduler.lock:
            earlier = [other for other in scheduler.pending if other.origin < now and other.scope]
        yield Wait((), nothing, after=earlier)
        if not earlier:
            return


def _raise_unseen() -> None:
    errors = take_unseen()
    if len(errors) == 1:
        raise errors[0]
    if errors:
        raise BaseExceptionGroup(f"{len(errors)} operations failed", errors)


def waitall() -> None:
    """Wait for all work pushed so far, then raise the failures that nobody has seen.

    One failure is raised as itself, several as an `ExceptionGroup`.
    """
    for wait in waits_for_all("waitall"):
        wait.block()
    _raise_unseen()


async def drain() -> None:
    """The awaitable `waitall`."""
    for wait in waits_for_all("drain"):
        await wait.suspend()
    _raise_unseen()

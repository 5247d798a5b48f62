"""Failures: exceptions kept as the value of whatever an operation would have written."""

from __future__ import annotations

import inspect
import sys
import traceback
from contextlib import suppress
from typing import NoReturn

from ndflow.engine._site import Site, describe

# A program that never looks at its failures must not grow with them.
MOST_UNSEEN = 1000


RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def add_note(error: BaseException, text: str) -> None:
    """Add a note once. Unlike the method, this also works on a frozen exception."""
    notes = vars(error).setdefault("__notes__", [])
    if isinstance(notes, list) and f"ndflow: {text}" not in notes:
        notes.append(f"ndflow: {text}")


class Cancelled(Exception):
    """Raised on reading the result of an operation that was dropped or stopped."""

    __module__ = "ndflow"


def cancellation() -> Cancelled:
    return Cancelled("its scope was cancelled")


def is_control_c(error: BaseException | None) -> bool:
    """A trio nursery or a task group delivers Ctrl-C in a group."""
    if isinstance(error, BaseExceptionGroup):
        return error.subgroup(KeyboardInterrupt) is not None
    return isinstance(error, KeyboardInterrupt)


def _clear_frames(error: BaseException) -> None:
    """Their locals would keep the operation's buffers alive."""
    errors, known = [error], {id(error)}
    for item in errors:
        for frame, _ in traceback.walk_tb(item.__traceback__):
            # Clearing the frame of a suspended generator or coroutine would end it.
            if not frame.f_code.co_flags & RESUMABLE:
                with suppress(RuntimeError):  # It is still running.
                    frame.clear()
        members = item.exceptions if isinstance(item, BaseExceptionGroup) else ()
        for other in (item.__cause__, item.__context__, *members):
            if other is not None and id(other) not in known:
                known.add(id(other))
                errors.append(other)


def _is_task_cancellation(error: BaseException) -> bool:
    names = ("asyncio", "CancelledError"), ("trio", "Cancelled")
    return any(isinstance(error, getattr(sys.modules.get(m), name, ())) for m, name in names)


class Failure:
    """One exception, shared by every result that it flows to."""

    __slots__ = ("error", "escaped", "kept_in", "seen", "site", "traceback")

    def __init__(self, error: BaseException, name: str, site: Site) -> None:
        if _is_task_cancellation(error):  # As itself, it would cancel whichever task reads it.
            cause, error = error, RuntimeError("the task that did this work was cancelled")
            error.__cause__ = cause
        self.error = error
        self.site = site
        self.traceback = error.__traceback__
        self.seen = isinstance(error, Cancelled)
        self.kept_in: list[Unseen] = []
        self.escaped = False  # from the loop or branch in which it arose, if any
        add_note(error, f"raised by {describe(name, site)}")
        _clear_frames(error)

    def observe(self) -> BaseException:
        """Return the exception for a reader, without the tracebacks of earlier readers."""
        self.seen = True
        for unseen in self.kept_in:
            unseen.pop(self, None)
        if type(self.error) is Cancelled:
            # A copy. The original would tie the reader's frames to the arrays in them, and keep a
            # dropped request's memory until the garbage collector came.
            fresh = Cancelled(*self.error.args)
            fresh.__notes__ = list(self.error.__notes__)
            return fresh
        return self.error.with_traceback(self.traceback)

    def throw(self) -> NoReturn:
        raise self.observe()


class Unseen(dict[Failure, bool]):
    """Failures that nobody has read, oldest first. Only single dict operations touch it."""

    __slots__ = ()

    def add(self, failure: Failure) -> None:
        failure.escaped = True
        if not failure.seen and failure not in self:
            failure.kept_in = [self, *(other for other in failure.kept_in if failure in other)]
            self[failure] = True
            if failure.seen:  # Another thread has read it meanwhile.
                self.pop(failure, None)

    def take(self, keep: int = 0) -> list[BaseException]:
        """Return the oldest failures, all but `keep`. They now count as seen."""
        oldest = list(self)[: len(self) - keep] if len(self) > keep else []
        # Popping is the claim, in case another thread is taking them too.
        return [failure.observe() for failure in oldest if self.pop(failure, False)]

    def report(self, keep: int = 0) -> None:
        for error in self.take(keep):
            with suppress(Exception):  # A worker must outlive a closed stderr.
                print("ndflow: an operation failed, and nobody read its result:", file=sys.stderr)
                traceback.print_exception(error)

    def report_excess(self) -> None:
        """Leave room for one more."""
        self.report(keep=MOST_UNSEEN - 1)


def raise_together(errors: list[BaseException]) -> None:
    """Raise one error as itself, and several as a group."""
    if len(errors) == 1:
        raise errors[0]
    if errors:
        raise BaseExceptionGroup(f"{len(errors)} operations failed", errors)

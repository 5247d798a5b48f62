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


_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def add_note(error: BaseException, text: str) -> None:
    """Add a note once. Unlike the method, this also works on a frozen exception."""
    notes = vars(error).setdefault("__notes__", [])
    if isinstance(notes, list) and f"ndflow: {text}" not in notes:
        notes.append(f"ndflow: {text}")


class Cancelled(Exception):
    """Raised on reading the result of an operation that was dropped or stopped."""

    __module__ = "ndflow"


class Failure:
    """One exception, shared by every result that it flows to."""

    __slots__ = ("error", "escaped", "seen", "site", "traceback")

    def __init__(self, error: BaseException, name: str, site: Site) -> None:
        self.error = error
        self.site = site
        self.traceback = error.__traceback__
        self.seen = isinstance(error, Cancelled)
        self.escaped = False  # from the loop or branch in which it arose, if any
        add_note(error, f"raised by {describe(name, site)}")
        # The frames' locals would keep the operation's buffers alive. Clearing the frame of a
        # suspended generator or coroutine would end it.
        for frame, _ in traceback.walk_tb(self.traceback):
            if not frame.f_code.co_flags & _RESUMABLE:
                with suppress(RuntimeError):  # It is still running.
                    frame.clear()

    def observe(self) -> BaseException:
        """Return the exception for a reader, without the tracebacks of earlier readers."""
        self.seen = True
        unseen.pop(self, None)
        return self.error.with_traceback(self.traceback)

    def throw(self) -> NoReturn:
        raise self.observe()


# Oldest first. Only single dict operations touch it, so it needs no lock.
unseen: dict[Failure, bool] = {}


def remember(failure: Failure) -> None:
    """Keep a failure until somebody reads it, waits for everything, or exits."""
    failure.escaped = True
    if not failure.seen:
        unseen[failure] = True


def take_unseen(keep: int = 0) -> list[BaseException]:
    """Return the oldest failures that nobody has read, all but `keep`. They now count as seen."""
    oldest = list(unseen)[: len(unseen) - keep] if len(unseen) > keep else []
    # Popping is the claim, in case another thread is taking them too.
    return [failure.observe() for failure in oldest if unseen.pop(failure, False)]


def report_unseen(keep: int = 0) -> None:
    for error in take_unseen(keep):
        print("ndflow: an operation failed, and nobody read its result:", file=sys.stderr)
        traceback.print_exception(error)

"""Failures: exceptions kept as the value of whatever an operation would have written."""

from __future__ import annotations

import sys
import traceback
from typing import NoReturn

from ndflow.engine._site import Site, describe

# A program that never looks at its failures must not grow with them.
_MAX_UNSEEN = 1000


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
        error.add_note(f"ndflow: raised by {describe(name, site)}")
        # The frames' locals would keep the operation's buffers alive.
        traceback.clear_frames(self.traceback)

    def observe(self) -> BaseException:
        """Return the exception for a reader, without the tracebacks of earlier readers."""
        self.seen = True
        unseen.pop(self, None)
        return self.error.with_traceback(self.traceback)

    def throw(self) -> NoReturn:
        raise self.observe()


# Oldest first. Only single dict operations touch it, so it needs no lock.
unseen: dict[Failure, None] = {}


def remember(failure: Failure) -> None:
    """Keep a failure until somebody reads it, waits for everything, or exits."""
    failure.escaped = True
    if not failure.seen:
        unseen[failure] = None


def take_unseen() -> list[BaseException]:
    return [failure.observe() for failure in list(unseen) if not failure.seen]


def report_unseen(*, overflow_only: bool = False) -> None:
    """Print the failures that nobody has read: all, or those that no longer fit."""
    excess = len(unseen) - (_MAX_UNSEEN if overflow_only else 0)
    if excess <= 0:
        return
    for failure in list(unseen)[:excess]:
        was_seen, error = failure.seen, failure.observe()
        if not was_seen:
            print("ndflow: an operation failed, and nobody read its result:", file=sys.stderr)
            traceback.print_exception(error)

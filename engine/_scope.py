"""Scopes: the owners of operations, and of the failures that nobody has read.

Invariant: the engine's lock guards every change to a scope, but for those to `unseen`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING

from ndflow.engine._failure import Failure, Unseen

if TYPE_CHECKING:
    from ndflow.engine._operation import Operation


class Scope:
    """Owns the operations pushed in it, and in the scopes nested in it, until they end."""

    __slots__ = (
        "ancestors",
        "cancelled",
        "closed",
        "leaving",
        "operations",
        "rank",
        "unseen",
        "watchers",
    )

    def __init__(self, parent: Scope | None = None) -> None:
        # Without those that no longer matter, or tasks that each start the next would add up.
        around = (parent, *parent.ancestors) if parent else ()
        self.ancestors: tuple[Scope, ...] = tuple(s for s in around if s.cancelled or not s.closed)
        self.operations: dict[Operation, None] = {}
        self.unseen = Unseen()
        # Operations that are pushed as soon as their condition on this scope holds.
        self.watchers: dict[Operation, Callable[[], bool]] = {}
        self.rank: int | None = None  # in the ready queue, if all its operations share one
        self.cancelled: bool = False
        self.leaving = False  # Its block has ended, so the program pushes nothing more in it.
        self.closed: bool = False

    def outside(self) -> Scope:
        """Return the program's scope that work of this one is part of."""
        return self

    def is_within(self, other: Scope) -> bool:
        return self is other or other in self.ancestors

    def cancelled_by(self) -> Scope | None:
        """Return the outermost scope, of this one and those around it, that is cancelled."""
        for ancestor in reversed(self.ancestors):
            if ancestor.cancelled:
                return ancestor
        return self if self.cancelled else None

    def nearest_open(self) -> Scope:
        """Return the scope that stands in for this one. A task may outlive the one it inherited."""
        return next(s for s in self.ancestors if not s.closed) if self.closed else self

    def keep(self, failure: Failure, age: int) -> None:
        """Take the failure of an operation of this age."""
        self.unseen.add(failure)


class InnerScope(Scope):
    """The inner work of one operation, such as a loop's body.

    It stops at a failure as a sequential program would: older work still runs, and the oldest
    failure, whichever happens first, is the owner's to report. Users' code never pushes into it:
    the owner would wait for that work, which may be ordered behind the owner.
    """

    __slots__ = ("cutoff", "failure", "owner")

    def __init__(self, owner: Operation) -> None:
        super().__init__()
        self.owner = owner
        self.rank = owner.rank
        self.failure: Failure | None = None
        self.cutoff = math.inf  # Operations younger than this age do not start.

    def outside(self) -> Scope:
        assert self.owner.scope is not None
        return self.owner.scope.outside()

    def keep(self, failure: Failure, age: int) -> None:
        if age < self.cutoff:
            self.failure = failure
            self.cutoff = age


root_scope = Scope()
current_scope: ContextVar[Scope] = ContextVar("ndflow.scope", default=root_scope)
# The program's own scopes, from entry to exit.
open_scopes: dict[Scope, None] = {}

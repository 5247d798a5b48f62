"""Operations, and the scopes that own them.

Invariant: once an operation is pushed, the scheduler's lock guards its links and its state, and
the counts and watchers of its scope.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING

from ndflow.engine._failure import Failure
from ndflow.engine._ledger import Box
from ndflow.engine._site import Site
from ndflow.engine._variable import Access, Variable

if TYPE_CHECKING:
    from ndflow.engine._recorder import Event

NEW, WAITING, READY, RUNNING, FINISHED = range(5)

ages = itertools.count()


class Scope:
    """Owns operations. Once it is cancelled, those that have not started end as `Cancelled`.

    A scope with an `owner` holds the inner work of that operation, such as a loop's body. Its
    oldest failure, whichever happens first, is the owner's to report.
    """

    __slots__ = ("cutoff", "failure", "owner", "pending", "rank", "watchers")

    def __init__(self, owner: Operation | None = None) -> None:
        self.owner = owner
        self.rank = owner.rank if owner else None  # that its operations take
        self.failure: Failure | None = None
        self.pending = 0
        # Operations that are pushed as soon as their condition on this scope holds.
        self.watchers: dict[Operation, Callable[[], bool]] = {}
        self.cutoff = math.inf  # Operations younger than this age are cancelled.

    def cancel(self) -> None:
        self.cutoff = -math.inf

    def fail(self, failure: Failure, age: int) -> None:
        """Stop at a failure as a sequential program would: older work still runs."""
        if age < self.cutoff:
            self.failure = failure
            self.cutoff = age


root_scope = Scope()
current_scope: ContextVar[Scope] = ContextVar("ndflow.scope", default=root_scope)
current_operation: ContextVar[Operation | None] = ContextVar("ndflow.operation", default=None)


def running_operation() -> Operation | None:
    """Return the operation that the caller is part of. A task that it started may outlive it."""
    operation = current_operation.get()
    return None if operation is None or operation.state == FINISHED else operation


class Operation:
    """A function with the accesses that order it.

    - `device` names the queue whose workers run it. With None, it is run by whichever thread
      makes it ready, so it must be brief, never wait, and bear being run twice.
    - A failure in `sources` (by default, the reads) becomes its outcome, and it does not run.
      A successful write ends the failures of the elements written.
    - An `asynchronous` function gets a `done` callback, and holds its accesses until it calls it.
    - The engine's own errands are not `owned`: no scope counts or cancels them.
    - `size` is the bytes that it will allocate. `uploaded` and `parked` are bytes that wait in
      memory for it to run: host data, and results that were computed early.
    """

    __slots__ = (
        "age",
        "asynchronous",
        "blockers",
        "claims",
        "device",
        "event",
        "function",
        "holds_up",
        "name",
        "origin",
        "parked",
        "priority",
        "rank",
        "reads",
        "scope",
        "site",
        "size",
        "sources",
        "state",
        "successors",
        "uploaded",
        "writes",
    )

    def __init__(
        self,
        name: str,
        site: Site,
        device: Hashable | None,
        function: Callable[..., object] | None,
        reads: Sequence[Access] = (),
        writes: Sequence[Access] = (),
        *,
        sources: Sequence[Access] | None = None,
        priority: int = 0,
        asynchronous: bool = False,
        owned: bool = True,
    ) -> None:
        self.name = name
        self.site = site
        self.device = device
        self.function = function
        self.reads = reads
        self.writes = writes
        self.sources = sources
        self.priority = priority
        self.asynchronous = asynchronous
        scope, parent = current_scope.get(), running_operation()
        self.scope = scope if owned else None
        self.age = next(ages)
        # For `waitall`, work pushed by an operation counts as pushed when that operation was.
        self.origin: int = parent.origin if parent else self.age
        # Its place in the ready queue. What an operation pushes goes ahead of younger work, so
        # that started work ends before more begins.
        self.rank: int = (parent or self).age if scope.rank is None else scope.rank
        self.state = NEW
        self.size = self.uploaded = self.parked = 0
        self.blockers: set[Operation] = set()
        self.successors: list[Operation] = []
        self.claims: list[tuple[Variable, Box]] = []
        self.holds_up: Operation | None = None  # for a wait: the operation that is waiting
        self.event: Event | None = None

    def is_cancelled(self) -> bool:
        operation: Operation | None = self
        while operation is not None and operation.scope is not None:
            if operation.age > operation.scope.cutoff:
                return True
            operation = operation.scope.owner
        return False

    def is_early(self, depth: int = 3) -> bool:
        """Tell whether its result would only sit in memory, behind work that is not yet ready.

        It looks a few steps on, and samples wide fans, so that its cost is bounded.
        """
        if not self.size or not 0 < len(self.successors) <= 4:
            return False
        for successor in self.successors:
            others = itertools.islice(successor.blockers, 8)
            held_up = any(other.state == WAITING and other is not self for other in others)
            if not (held_up or (depth and successor.is_early(depth - 1))):
                return False
        return True

    def leads_to(self, target: Operation) -> bool:
        """Tell whether `target` cannot finish before this operation has."""
        reached = {self}
        frontier = [self]
        while frontier and target not in reached:
            operation = frontier.pop()
            owner = operation.scope.owner if operation.scope else None
            for later in (*operation.successors, operation.holds_up, owner):
                if later is not None and later not in reached:
                    reached.add(later)
                    frontier.append(later)
        return target in reached

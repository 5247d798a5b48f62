"""Cancellation: deciding which operations of a cancelled scope run all the same.

An operation is *spared* if it writes to something made outside the scope, or if work that is going
to run needs its result. Any other is *undecided*: it does not start, but while the scope's block is
still running, a write that needs it may yet be pushed. It is *dropped* when the block is left, or
as soon as somebody reads its result or it stands in an outsider's way. Loops are dropped at once.

Invariants:
- Everything here is part of a step of the scheduler, and may be repeated.
- Nothing that is going to run waits for an undecided operation.
- A dropped operation becomes an errand that keeps only its writes, and fails them in their turn.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from ndflow.engine._ledger import AFTER_WRITE, BEFORE_WRITE
from ndflow.engine._load import load
from ndflow.engine._operation import (
    DROPPED,
    JOIN,
    LOOP,
    READY,
    RUNNING,
    SERVICE,
    SPARED,
    UNDECIDED,
    WAITING,
    Operation,
)
from ndflow.engine._scope import Scope
from ndflow.engine._settings import settings

# However low the limits, a statement's temporaries must last until its write is pushed.
_LEAST_KEPT = 64


class Triage:
    """`make_ready` queues an operation that has no blockers left."""

    def __init__(self, make_ready: Callable[[Operation], None]) -> None:
        self._make_ready = make_ready
        self.undecided: dict[Operation, None] = {}
        # The undecided ones that were pushed after the cancellation, with the bytes they retain.
        self._late: dict[Operation, int] = {}
        self._late_bytes = 0

    def cancel(self, scope: Scope) -> None:
        scope.cancelled = True
        self._judge([operation for operation in scope.operations if operation.fate != DROPPED])

    def admit(self, operation: Operation) -> None:
        """Judge a new operation. Nothing holds back a block that goes on, so old work must go."""
        if operation not in self._late:
            self._late_bytes += operation.retained
            self._late[operation] = operation.retained
        self._judge([operation])
        while len(self._late) > _LEAST_KEPT and (
            len(self._late) > settings.max_pending_ops
            or self._late_bytes > settings.max_pending_bytes
        ):
            oldest = next(iter(self._late))
            self.drop([oldest])
            self.forget(oldest)

    def forget(self, operation: Operation) -> None:
        self._late_bytes -= self._late.pop(operation, 0)
        self.undecided.pop(operation, None)

    def _judge(self, operations: list[Operation]) -> None:
        """Decide what can be decided, of operations whose scope is cancelled."""
        # An errand that has been handed to a thread is as good as done.
        operations = [
            item for item in operations if item.device is not None or item.state != RUNNING
        ]
        for operation in operations:
            self.undecided[operation] = None
            operation.fate = UNDECIDED
            load.release(operation)  # It must hold back nobody else.
            if operation.state == READY:
                operation.state = WAITING  # Its queue skips it.
        self._settle(list(filter(_must_run, operations)), _waiting_for(operations))
        self.drop([operation for operation in operations if operation.role == LOOP])
        for operation in operations:
            if operation.inner is not None:
                self._hurry(operation)

    def make_way(self, operation: Operation) -> None:
        """Decide on what a new operation, which is going to run, waits for."""
        self._settle([], [operation])

    def drop(self, operations: Iterable[Operation]) -> None:
        """Drop those of `operations` that are undecided, and what they would still wait for."""
        doomed = [item for item in dict.fromkeys(operations) if self._is_open(item)]
        known = set(doomed)
        for operation in doomed:
            for blocker, edge in operation.blockers.items():
                stays = edge & BEFORE_WRITE or operation.role == JOIN
                if stays and blocker not in known and self._is_open(blocker):
                    known.add(blocker)
                    doomed.append(blocker)
        for operation in reversed(doomed):
            if operation.role != JOIN:
                operation.fate = DROPPED
                if operation.state == WAITING:
                    self.hollow_out(operation)
                self.forget(operation)

    def hollow_out(self, operation: Operation) -> None:
        """Turn a waiting operation into an errand that does nothing and reads nothing.

        Its writes keep their place, because they stand in for the claims that they replaced.
        """
        operation.device = operation.function = None
        operation.asynchronous = False
        operation.size = 0
        for access in operation.reads:
            ledger = access.variable.ledger
            ledger.remove(operation, any(w.variable.ledger is ledger for w in operation.writes))
        operation.reads = operation.sources = ()
        for successor in list(operation.successors):
            if successor.blockers.get(operation, BEFORE_WRITE) == BEFORE_WRITE:
                self._unlink(operation, successor)
        for blocker, edge in list(operation.blockers.items()):
            if not (edge & BEFORE_WRITE and operation.writes):
                blocker.successors.pop(operation, None)
                del operation.blockers[blocker]
        self._release(operation)

    def _settle(self, needed: list[Operation], outsiders: list[Operation]) -> None:
        """Spare `needed`, and what they and `outsiders` need. Drop what is in their way."""
        # Each with whether it also needs the readers ahead of it. Within a block that is still
        # running it does: the next write may need their results.
        found = {operation: _is_block_running(operation) for operation in needed}
        in_the_way = []
        frontier = [*found.items(), *((operation, False) for operation in outsiders)]
        for operation, needs_readers in frontier:
            for blocker, edge in list(operation.blockers.items()):
                if not edge and blocker.fate == UNDECIDED and blocker.state == WAITING:
                    self._unlink(blocker, operation)  # `waitall` waits only for what will run.
            wanted = [
                (blocker, bool(edge & AFTER_WRITE) or needs_readers)
                for blocker, edge in operation.blockers.items()
                if edge or blocker.role == JOIN
            ]
            if operation.state == RUNNING:
                wanted += [(child, True) for child in self.undecided if child.parent is operation]
            for other, is_needed in wanted:
                if other in found or not self._is_open(other):
                    continue
                if is_needed and operation.role != SERVICE and other.role != LOOP:
                    found[other] = needs_readers
                    frontier.append((other, needs_readers))
                else:
                    in_the_way.append(other)
        for operation in reversed(found):
            if operation.role != JOIN:
                operation.fate = SPARED
                self._release(operation)
                self.forget(operation)
        self.drop(other for other in in_the_way if other not in found)

    def _is_open(self, operation: Operation) -> bool:
        """Tell whether it is undecided, or a join that may lead to some that are."""
        return operation in self.undecided or operation.role == JOIN

    def _unlink(self, earlier: Operation, later: Operation) -> None:
        later.blockers.pop(earlier, None)
        self._release(later)
        del earlier.successors[later]

    def _release(self, operation: Operation) -> None:
        if not operation.blockers and operation.state in (WAITING, READY):
            self._make_ready(operation)

    def _hurry(self, control: Operation) -> None:
        """Move running control flow to the head of the queue: it needs a turn in order to stop."""
        frontier = [control]
        for operation in frontier:
            operation.rank = -1
            if operation.state == READY:
                self._make_ready(operation)
            if operation.inner is not None:
                operation.inner.rank = -1
                frontier += [*operation.awaited, *operation.inner.operations]


def _cancelled_by(operation: Operation) -> Scope:
    scope = operation.scope and operation.scope.cancelled_by()
    assert scope is not None
    return scope


def _is_block_running(operation: Operation) -> bool:
    return not _cancelled_by(operation).leaving


def _must_run(operation: Operation) -> bool:
    if operation.role == LOOP:
        return False
    scope, parent = _cancelled_by(operation), operation.parent
    # An asynchronous operation that has started may rely on what it pushed to call its `done`.
    is_sponsored = (
        parent is not None
        and parent.is_live()
        and (parent.asynchronous or parent.fate == SPARED)
        and parent.scope is not None
        and parent.scope.is_within(scope)
    )
    return is_sponsored or not all(
        access.variable.home.is_within(scope) for access in operation.writes
    )


def _waiting_for(operations: list[Operation]) -> list[Operation]:
    """Return what waits for `operations`, perhaps through joins, and is not in doubt itself."""
    reached = dict.fromkeys(later for operation in operations for later in operation.successors)
    joins = [later for later in reached if later.role == JOIN]
    for join in joins:
        joins += [later for later in join.successors if later.role == JOIN and later not in reached]
        reached.update(join.successors)
    return [later for later in reached if later.role != JOIN and later.fate < UNDECIDED]

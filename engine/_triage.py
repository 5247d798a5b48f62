"""Cancellation: deciding which operations of a cancelled scope run all the same.

An operation is *spared* if it writes to something made outside the scope, or if work that is going
to run needs its result. Any other is *dropped*, but only once the code that pushed it has ended:
until then, a write that needs it may yet come. Meanwhile it is *undecided*, and does not start, or
*tolerated*, and runs because other work is queued behind it, or because too much has piled up.
Reading its result raises `Cancelled` either way. Loops are dropped at once.

Invariants:
- Everything here is part of a step of the scheduler, and may be repeated.
- Nothing that is going to run waits for an undecided operation.
- A dropped operation becomes an errand that keeps only its writes, and fails them in their turn.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator

from ndflow.engine._finalizers import releaser
from ndflow.engine._ledger import AFTER_WRITE, BEFORE_WRITE, BY_NAME, Edge
from ndflow.engine._load import Tally, load
from ndflow.engine._operation import (
    DROPPED,
    JOIN,
    LOOP,
    READY,
    RUNNING,
    SERVICE,
    SPARED,
    TOLERATED,
    UNAFFECTED,
    UNDECIDED,
    WAITING,
    Operation,
)
from ndflow.engine._scope import Scope
from ndflow.engine._settings import settings

_IN_DOUBT = UNDECIDED, TOLERATED


class Triage:
    """`make_ready` queues an operation that has no blockers left."""

    def __init__(self, make_ready: Callable[[Operation], None]) -> None:
        self._make_ready = make_ready
        self.in_doubt: dict[Operation, None] = {}
        self.undecided: set[Operation] = set()
        # The undecided ones that were pushed after the cancellation, with the bytes they retain.
        self._late: OrderedDict[Operation, None] = OrderedDict()
        self._late_bytes = Tally()
        # Relays with no writer in doubt behind them, and with nothing undecided. Only a new verdict
        # on old work changes that, so a push need not look through them again.
        self._sure: set[Operation] = set()
        self._clear: set[Operation] = set()

    def judge(self, operations: Collection[Operation], *, are_new: bool = False) -> None:
        """Decide afresh on operations whose scope is cancelled."""
        # An errand that has been handed to a thread is as good as done.
        judged = [
            operation
            for operation in operations
            if operation.fate != DROPPED
            and (operation.device is not None or operation.state != RUNNING)
        ]
        if not are_new:
            self._sure.clear()
            self._clear.clear()
        for operation in judged:
            self._decide(operation, UNDECIDED)
        must_run, outsiders = list(filter(_must_run, judged)), _waiting_for(judged)
        spared = self._spare(must_run, outsiders)
        running = {operation.origin for operation in operations if operation.state == RUNNING}
        for operation in reversed(judged):
            # Whoever pushes a new one is still running, even if the block is not.
            if operation.fate == UNDECIDED and (
                operation.role == LOOP or (not are_new and _is_final(operation, running))
            ):
                self._decide(operation, DROPPED)
            if operation.inner is not None:
                self._hurry(operation)
        self._make_way([*outsiders, *spared, *(item for item in judged if item.fate == DROPPED)])

    def admit(self, operation: Operation) -> None:
        """Judge a new operation. Nothing holds back a block that goes on, so its old work runs."""
        self.judge([operation], are_new=True)
        if operation.fate == UNDECIDED and operation not in self._late:
            self._late_bytes.add(operation)
            self._late[operation] = None
        while (
            len(self._late) > settings.max_pending_ops
            or self._late_bytes.total > settings.max_pending_bytes
        ):
            self._decide(oldest := next(iter(self._late)), TOLERATED)
            self._make_way([oldest])

    def admit_outsider(self, operation: Operation) -> None:
        """Decide on what a new operation, whose own scope is not cancelled, waits for."""
        self._make_way([operation, *self._spare([], [operation])])

    def forget(self, operation: Operation) -> None:
        self._late_bytes.remove(operation)
        self._late.pop(operation, None)
        self.undecided.discard(operation)
        if operation.fate != TOLERATED or not operation.is_live():
            self.in_doubt.pop(operation, None)

    def forget_relay(self, operation: Operation) -> None:
        self._sure.discard(operation)
        self._clear.discard(operation)

    def hollow_out(self, operation: Operation) -> None:
        """Turn a waiting operation into an errand that does nothing and reads nothing.

        Its writes keep their place, because they stand in for the claims that they replaced. A
        turn's have replaced none, and go.
        """
        if operation.role == SERVICE:
            for access in operation.writes:
                access.variable.ledger.remove(operation)
            operation.writes = ()
        else:  # Users' finalizers must not run under the lock.
            self._do_outside(releaser(operation.function))
        operation.device = operation.function = None
        operation.asynchronous = False
        operation.size = 0
        written = {access.variable for access in operation.writes}
        for access in operation.reads:
            access.variable.ledger.remove(operation, reads_only=access.variable in written)
        operation.reads = operation.sources = ()
        for successor in list(operation.successors):
            if successor.blockers.get(operation, BEFORE_WRITE) == BEFORE_WRITE:
                self.unlink(operation, successor)
        for blocker, edge in list(operation.blockers.items()):
            if not (edge & BEFORE_WRITE and written):
                blocker.successors.pop(operation, None)
                del operation.blockers[blocker]
        self._release(operation)

    def unlink(self, earlier: Operation, later: Operation) -> None:
        later.blockers.pop(earlier, None)
        self._release(later)
        del earlier.successors[later]

    def _decide(self, operation: Operation, fate: int) -> None:
        operation.fate = fate
        if fate == UNDECIDED:
            self.in_doubt[operation] = None
            self.undecided.add(operation)
            load.release(operation)  # It must hold back nobody else.
            if operation.state == READY:
                operation.state = WAITING  # Its queue skips it.
            return
        if fate == DROPPED and operation.state == WAITING:
            self.hollow_out(operation)
        elif fate != DROPPED:
            load.count(operation)
        self._release(operation)
        self.forget(operation)

    def _spare(self, must_run: list[Operation], outsiders: list[Operation]) -> list[Operation]:
        """Spare those that must run, and the results that they and the outsiders need."""
        found = dict.fromkeys(must_run)
        frontier = [*must_run, *(other for other in outsiders if _needs_results(other))]
        seen: set[Operation] = set()
        for operation in frontier:
            needed = self._writers_for(operation, seen)
            if operation.state == RUNNING and operation.role != SERVICE:
                needed += [child for child in self.in_doubt if child.parent is operation]
                frontier += operation.awaited
            for other in needed:
                if other.role != LOOP and other not in found:
                    found[other] = None
                    frontier.append(other)
        for operation in reversed(found):  # So the rest can still be found after Ctrl-C.
            self._decide(operation, SPARED)
        self._sure |= seen
        return list(found)

    def _writers_for(self, operation: Operation, seen: set[Operation]) -> list[Operation]:
        blockers = _blockers(operation, seen, self._sure)
        return [other for other, edge in blockers if edge & AFTER_WRITE and other.fate in _IN_DOUBT]

    def _make_way(self, operations: list[Operation]) -> None:
        """See to it that `operations`, which are going to run, wait for nothing undecided."""
        found: dict[Operation, None] = {}
        seen: set[Operation] = set()
        for operation in operations:
            if operation.role == SERVICE and self._excuse(operation):
                continue
            for other, _ in _blockers(operation, seen, self._clear):
                if other.fate == UNDECIDED and other not in found:
                    found[other] = None
                    operations.append(other)
        for operation in reversed(found):
            self._decide(operation, TOLERATED)
        self._clear |= seen

    def _excuse(self, wait: Operation) -> bool:
        """Free a wait from what may never run. Tell whether that has ended it."""
        for blocker, edge in list(wait.blockers.items()):
            if edge == BY_NAME and blocker.fate == UNDECIDED and blocker.state == WAITING:
                self.unlink(blocker, wait)
        seen: set[Operation] = set()
        if not (writers := self._writers_for(wait, seen)):
            self._sure |= seen
        if not any(_is_given_up(writer, wait) for writer in writers):
            return False
        wait.fate = DROPPED
        self._do_outside(wait.function)
        self.hollow_out(wait)
        return True

    def _do_outside(self, function: Callable[[], object] | None) -> None:
        self._make_ready(Operation("errand", ("", 0), None, function, role=SERVICE))

    def _release(self, operation: Operation) -> None:
        is_free = not operation.blockers and operation.fate != UNDECIDED
        if is_free and operation.state in (WAITING, READY):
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
        and parent.scope.outside().is_within(scope)
    )
    return is_sponsored or not all(
        access.variable.home.is_within(scope) for access in operation.writes
    )


def _needs_results(operation: Operation) -> bool:
    if operation.role == SERVICE:
        return operation.parent is not None and operation.parent.fate == SPARED
    return operation.fate in (UNAFFECTED, SPARED)


def _is_left(operation: Operation) -> bool:
    """Tell whether all the cancelled blocks around an operation have ended."""
    assert operation.scope is not None
    around = operation.scope, *operation.scope.ancestors
    return all(scope.leaving for scope in around[: around.index(_cancelled_by(operation)) + 1])


def _is_final(operation: Operation, running: set[int]) -> bool:
    """Tell whether no write can come any more that might need an operation.

    `running` has the origins of the scope's running operations, which may still push one.
    """
    may_follow = operation.state != RUNNING and operation.origin in running
    return _is_left(operation) and (not may_follow or _cancelled_by(operation).closed)


def _is_given_up(writer: Operation, wait: Operation) -> bool:
    if writer.state == RUNNING and writer.inner is None:
        return False
    # A function that has started goes on while its result may yet be needed.
    return wait.parent is None or _is_left(writer)


def _blockers(
    operation: Operation, seen: set[Operation], known: set[Operation]
) -> Iterator[tuple[Operation, Edge]]:
    """Yield what an operation waits for, looking through the relays that are in neither set."""
    frontier = [operation]
    for later in frontier:
        for blocker, edge in later.blockers.items():
            if not _is_relay(blocker):
                yield blocker, edge
            elif blocker not in seen and blocker not in known:
                seen.add(blocker)
                frontier.append(blocker)


def _waiting_for(operations: list[Operation]) -> list[Operation]:
    """Return what waits for `operations`, perhaps through relays, and is not undecided itself."""
    reached = dict.fromkeys(later for operation in operations for later in operation.successors)
    relays = list(filter(_is_relay, reached))
    for relay in relays:
        relays += [later for later in relay.successors if _is_relay(later) and later not in reached]
        reached.update(relay.successors)
    return [later for later in reached if later.role != JOIN and later.fate != UNDECIDED]


def _is_relay(operation: Operation) -> bool:
    """Tell whether it only stands in for what it waits for: a join, or a turn to write."""
    return operation.role == JOIN or (operation.role == SERVICE and bool(operation.writes))

"""How much memory pending work holds, for the two limits on running ahead.

The engine cannot see whether the program has dropped an array, so it counts all that pending work
uses, until an array has outlived several waits for room.

Invariant: the engine's lock guards the counts, and every change to them may be repeated.
"""

from __future__ import annotations

from ndflow.engine._operation import Operation
from ndflow.engine._scope import InnerScope
from ndflow.engine._settings import settings

# An array that the program still uses after this many waits for room is one that it keeps anyway.
_MOST_WAITS = 3


class Charge:
    """The bytes of one array, which may be in memory only because pending operations use it."""

    __slots__ = ("last_wait", "size", "waits")

    def __init__(self, size: int) -> None:
        self.size = size
        self.last_wait = load.waits
        self.waits = 0

    def renew(self) -> bool:
        """Note a new use, and tell whether it counts. A race costs one use too many or too few."""
        if self.last_wait != load.waits:
            self.last_wait = load.waits
            self.waits += 1
        return self.waits < _MOST_WAITS


class Tally:
    """The bytes that some operations retain, with each array counted once."""

    def __init__(self) -> None:
        self.total = 0
        self._users: dict[Charge, tuple[int, set[Operation]]] = {}

    def __contains__(self, charge: Charge) -> bool:
        return charge in self._users

    # No call comes between a change to `_users` and that to `total`, so Ctrl-C cannot either.

    def add(self, operation: Operation) -> None:
        for charge in operation.retained:
            if charge in self._users:
                self._users[charge][1].add(operation)
            else:
                self._users[charge] = charge.size, {operation}
                self.total += charge.size

    def remove(self, operation: Operation) -> None:
        for charge in operation.retained:
            if charge in self._users:
                size, users = self._users[charge]
                users.discard(operation)
                if not users:
                    del self._users[charge]
                    self.total -= size


class Load:
    def __init__(self) -> None:
        self.waits = 0  # how often callers have had to wait for room
        self.clear()

    def clear(self) -> None:
        self.retained = Tally()  # It holds back callers.
        # What keeps bytes waiting behind other work: arrays, and operations with parked results.
        self.blocked: set[Charge | Operation] = set()
        self.parked = 0  # It holds back workers.
        self.parked_inside = 0  # the part of it that is within control flow, and no caller's doing
        # How many owned operations older than `mark` have ended.
        self.progress = 0
        self.mark = 0

    def should_defer(self, operation: Operation) -> bool:
        """Tell whether running this now would add to too many results computed early."""
        return self.parked > settings.max_pending_bytes and operation.is_early()

    def count(self, operation: Operation) -> None:
        """Count the bytes that an operation retains, or count them again."""
        self.retained.add(operation)
        if operation.blockers:
            self.blocked.update(operation.retained)

    def release(self, operation: Operation) -> None:
        self.retained.remove(operation)
        self.blocked.discard(operation)
        for charge in operation.retained:
            if charge not in self.retained:
                self.blocked.discard(charge)

    def discount(self, operation: Operation) -> None:
        """A loop that has started may never end, and must not by itself shut others out."""
        size = operation.parked + sum(charge.size for charge in operation.retained)
        self._let_go(operation)
        operation.retained = (Charge(_share(size)),)
        self.count(operation)

    def end(self, operation: Operation) -> None:
        """Release what waited for an operation, and park its result if that came early."""
        parks = operation.size if operation.is_early() else 0
        self._let_go(operation)
        operation.size = 0
        if parks:
            successor = next(iter(operation.successors))
            self._park(successor, parks)
            if type(successor.scope) is not InnerScope:
                self.blocked.add(successor)

    def _let_go(self, operation: Operation) -> None:
        self.release(operation)
        for charge in operation.retained:
            charge.size = _share(charge.size)  # If it is used again, the program may be keeping it.
        operation.retained = ()
        if operation.parked:
            self._park(operation, -operation.parked)

    def _park(self, operation: Operation, size: int) -> None:
        if type(operation.scope) is InnerScope:
            self.parked_inside += size
        self.parked += size
        operation.parked += size


def _share(size: int) -> int:
    """Return what counts of bytes that must never fill the queue by themselves."""
    return min(size, settings.max_pending_bytes // 4)


load = Load()

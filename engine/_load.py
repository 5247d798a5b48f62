"""How much memory pending work holds, for the two limits on running ahead.

Invariant: the engine's lock guards the counts.
"""

from __future__ import annotations

from ndflow.engine._operation import Operation
from ndflow.engine._settings import settings


class Load:
    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.retained = 0  # It holds back callers.
        self.blocked: set[Operation] = set()  # those that keep bytes waiting, and had to wait
        self._counted: dict[Operation, int] = {}
        self.parked = 0  # It holds back workers.
        # How many owned operations older than `mark` have ended.
        self.progress = 0
        self.mark = 0

    def should_defer(self, operation: Operation) -> bool:
        """Tell whether running this now would add to too many results computed early."""
        return self.parked > settings.max_pending_bytes and operation.is_early()

    def count(self, operation: Operation) -> None:
        """Count the bytes that an operation retains, or count them again."""
        if operation.retained and operation not in self._counted:
            if operation.blockers:
                self.blocked.add(operation)
            self.retained += operation.retained
            self._counted[operation] = operation.retained

    def release(self, operation: Operation) -> None:
        self.retained -= self._counted.pop(operation, 0)
        self.blocked.discard(operation)

    def discount(self, operation: Operation) -> None:
        """A loop that has started may never end, and must not by itself shut others out."""
        self.release(operation)
        operation.retained = min(operation.retained, settings.max_pending_bytes // 4)
        self.count(operation)

    def end(self, operation: Operation) -> None:
        """Release what waited for an operation, and park its result if that came early."""
        parks = operation.size if operation.is_early() else 0
        self.release(operation)
        self.parked += parks - operation.parked
        operation.size = operation.retained = operation.parked = 0
        if parks:
            successor = next(iter(operation.successors))
            successor.parked += parks
            self.blocked.add(successor)


load = Load()

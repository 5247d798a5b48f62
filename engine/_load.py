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
        self.blocked: set[Operation] = set()  # those that retain some, and were not ready at once
        self.parked = 0  # It holds back workers.
        # How many owned operations older than `mark` have ended.
        self.progress = 0
        self.mark = 0

    def should_defer(self, operation: Operation) -> bool:
        """Tell whether running this now would add to too many results computed early."""
        return self.parked > settings.max_pending_bytes and operation.is_early()

    def begin(self, operation: Operation) -> None:
        if operation.blockers:
            self.blocked.add(operation)
        self.retained += operation.retained

    def discount(self, operation: Operation) -> None:
        """A loop that has started may never end, and must not shut everybody else out."""
        excess = max(operation.retained - settings.max_pending_bytes // 4, 0)
        self.retained -= excess
        operation.retained -= excess

    def release(self, operation: Operation) -> None:
        self.retained -= operation.retained
        operation.retained = 0
        self.blocked.discard(operation)

    def end(self, operation: Operation) -> None:
        """Release what waited for an operation, and park its result if that came early."""
        parks = operation.size if operation.is_early() else 0
        self.release(operation)
        self.parked += parks - operation.parked
        operation.size = operation.parked = 0
        if parks:
            next(iter(operation.successors)).parked += parks


load = Load()

"""A device's ready queue and its worker threads.

Invariants:
- The scheduler's lock guards every field. Only `_work` and `stand_aside` take it themselves.
- `_awake` counts the workers that are neither asleep nor standing aside. While operations are
  ready and there is room, one more is woken or started, so no wake-up is lost.
- Workers are daemon threads: Python joins the other kind before exit handlers can drain them.
"""

from __future__ import annotations

import heapq
import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ndflow.engine._operation import READY, RUNNING, Operation
from ndflow.engine._settings import settings


class _ThisThread(threading.local):
    queue: ReadyQueue | None = None


this_thread = _ThisThread()


class ReadyQueue:
    """Ready operations, by priority and then by age.

    `execute` runs one, and may return a successor for the same worker to run next.
    """

    def __init__(
        self, name: str, lock: threading.Lock, execute: Callable[[Operation], Operation | None]
    ) -> None:
        self._name = name
        self._lock = lock
        self._execute = execute
        self._heap: list[tuple[int, int, Operation]] = []
        self._sleepers: list[threading.Lock] = []
        self._awake = 0
        self._numbers = itertools.count()
        # One starts now, because an interpreter that is exiting may refuse new threads.
        self._rouse()

    def is_busy(self) -> bool:
        return self._awake > 0

    def has_priority_over(self, operation: Operation) -> bool:
        return bool(self._heap) and -self._heap[0][0] > operation.priority

    def put(self, operation: Operation) -> None:
        priority = 0 if settings.serial else operation.priority
        heapq.heappush(self._heap, (-priority, operation.age, operation))
        self._rouse()

    @contextmanager
    def stand_aside(self) -> Iterator[None]:
        """Let a spare thread take this worker's place while it waits."""
        with self._lock:
            self._awake -= 1
            if self._heap:
                self._rouse()
        try:
            yield
        finally:
            with self._lock:
                self._awake += 1

    def _rouse(self) -> None:
        if self._awake >= settings.workers_per_queue:
            return
        if self._sleepers:
            # No call comes between these steps, so Ctrl-C cannot either.
            alarm = self._sleepers[-1]
            del self._sleepers[-1]
            self._awake += 1
            alarm.release()
            return
        name = f"ndflow {self._name} worker {next(self._numbers)}"
        thread = threading.Thread(target=self._work, name=name, daemon=True)
        self._awake += 1
        try:
            thread.start()
        except RuntimeError:
            self._awake -= 1  # No more threads are to be had: those that exist do the work.

    def _take(self) -> Operation | None:
        while self._heap and self._awake <= settings.workers_per_queue:
            operation = heapq.heappop(self._heap)[2]
            if operation.state == READY:  # An interrupted push may have queued it twice.
                operation.state = RUNNING
                return operation
        return None

    def _work(self) -> None:
        this_thread.queue = self
        alarm = threading.Lock()
        alarm.acquire()
        while True:
            with self._lock:
                operation = self._take()
                if operation is None:
                    self._awake -= 1
                    if len(self._sleepers) >= settings.workers_per_queue:
                        return
                    self._sleepers.append(alarm)
            if operation is None:
                alarm.acquire()
            while operation is not None:
                operation = self._execute(operation)

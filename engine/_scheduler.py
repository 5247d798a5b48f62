"""The scheduler: orders operations by their accesses, and hands the ready ones to workers.

Invariants:
- One lock guards all ledgers, stains, links between operations, scopes and ready queues.
- Users' code never runs under it. Only inline kernels do, which are brief, built in, and never
  call back into the engine.
- An operation waits only for operations linked before it, so the links have no cycle.
- `_link`, `_retire` and `_run_errands` may be repeated, so whatever Ctrl-C interrupts is
  completed, not left half made.
- An operation drops its references before its successors are released, so memory is back in
  the pool by the time that a wait for it returns.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextvars import Context
from typing import TypeVar

from ndflow.engine._failure import MOST_UNSEEN, Cancelled, Failure, remember, report_unseen
from ndflow.engine._load import load
from ndflow.engine._operation import (
    FINISHED,
    NEW,
    READY,
    RUNNING,
    WAITING,
    Operation,
    Scope,
    current_operation,
    current_scope,
)
from ndflow.engine._recorder import Recorder
from ndflow.engine._settings import settings
from ndflow.engine._variable import Access, failure_in, record_write
from ndflow.engine._workers import ReadyQueue, this_thread

Result = TypeVar("Result")


class Scheduler:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.pending: dict[Operation, None] = {}
        self.recorder: Recorder | None = None
        # Whether a small, ready operation may run inline with no `Operation` to show for it.
        self.allows_shortcut = not settings.serial
        # Pushes the work that a higher layer is holding back in order to fuse it.
        self.release_held: Callable[[], None] = lambda: None
        # Every operation starts with these context variables. Only enter it under the lock.
        self.context = Context()
        # Set at exit: operations that could go on for ever must stop.
        self.closing = False
        self._queues: dict[Hashable, ReadyQueue] = {}

    def push(self, operation: Operation, after: Iterable[Operation] = ()) -> None:
        """Order an operation behind those it conflicts with, and behind `after`."""
        errands: list[Operation] = []
        try:
            with self.lock:
                _complete(self._link, operation, after, errands)
            if errands:
                self._run_errands(errands)
        except BaseException:
            self._run_errands(errands)
            raise

    def push_when(self, scope: Scope, condition: Callable[[], bool], operation: Operation) -> None:
        """Push an operation as soon as `condition`, on the counts of `scope`, holds."""
        with self.lock:
            if not condition():
                scope.watchers[operation] = condition
                return
        self.push(operation)

    def conflicts(self, accesses: Sequence[Access], *, writing: bool) -> list[Operation]:
        """Return the operations that a read or a write of `accesses` would now wait for."""
        with self.lock:
            return [
                operation
                for access in accesses
                for operation in access.variable.ledger.conflicts(access.box, writing=writing)
            ]

    def withdraw(self, operation: Operation) -> None:
        """Take back an operation that writes nothing, unless it is already on its way."""
        errands: list[Operation] = []
        with self.lock:
            if operation.state != WAITING:
                return
            for blocker in operation.blockers:
                blocker.successors.remove(operation)
            operation.blockers.clear()
            self._retire(operation, None, errands, None)
        self._run_errands(errands)

    def is_busy(self) -> bool:
        """Tell whether any worker has something to do."""
        with self.lock:
            return any(queue.is_busy() for queue in self._queues.values())

    def refresh_shortcut(self) -> None:
        self.allows_shortcut = not settings.serial and self.recorder is None

    def restart_after_fork(self) -> None:
        """Fail all unfinished work in a forked child, whose workers stayed with the parent."""
        self._queues = {}
        self.recorder = None
        self.refresh_shortcut()
        for operation in self.pending:
            error = Cancelled("the process forked before this operation had finished")
            failure = Failure(error, operation.name, operation.site)
            for access in operation.writes:
                record_write(access, failure)
            for variable, _ in operation.claims:
                variable.ledger.clear()
            operation.state = FINISHED
            if operation.scope:
                operation.scope.pending = 0
                operation.scope.watchers.clear()
        self.pending = {}
        load.clear()

    def _link(
        self, operation: Operation, after: Iterable[Operation], errands: list[Operation]
    ) -> None:
        if operation.state == NEW:
            earlier = {other for other in after if other.state != FINISHED}
            claims = []
            for accesses, writing in (operation.reads, False), (operation.writes, True):
                for access in accesses:
                    variable, box = access.variable, access.box
                    recorded = variable.ledger.fit(box)
                    claims.append((variable, recorded))
                    # A writer stands in for all claims in its recorded region, so it waits for all.
                    earlier.update(
                        variable.ledger.conflicts(recorded if writing else box, writing=writing)
                    )
            if operation.device is not None:
                self._queue_of(operation)
                if self.recorder:
                    operation.event = self.recorder.add(operation)
            operation.blockers = earlier
            operation.claims = claims
            if operation.scope:
                operation.scope.pending += 1
            load.uploaded += operation.uploaded
            operation.state = WAITING
        self.pending[operation] = None
        for blocker in operation.blockers:
            if not blocker.successors or blocker.successors[-1] is not operation:
                blocker.successors.append(operation)
        read_count = len(operation.reads)
        for variable, box in operation.claims[:read_count]:
            variable.ledger.add_reader(operation, box)
        for variable, box in operation.claims[read_count:]:
            variable.ledger.add_writer(operation, box)
        if not operation.blockers:
            self._make_ready(operation, errands)

    def _queue_of(self, operation: Operation) -> ReadyQueue:
        name = "serial" if settings.serial else operation.device
        queue = self._queues.get(name)
        if queue is None:
            queue = self._queues[name] = ReadyQueue(str(name), self.lock, self._execute)
        return queue

    def _make_ready(self, operation: Operation, errands: list[Operation]) -> None:
        operation.state = READY
        if operation.device is None:
            errands.append(operation)
        else:
            self._queue_of(operation).put(operation)

    def _run_errands(self, errands: list[Operation]) -> None:
        """Run the ready operations that have no device, and those that they release."""
        while errands:
            operation = errands[0]
            if operation.function is not None:
                operation.function()
                operation.function = None
            with self.lock:
                _complete(self._retire, operation, None, errands, None)
            del errands[0]

    def _execute(self, operation: Operation) -> Operation | None:
        """Run an operation on this worker, and return the one that it should run next."""
        if operation.event:
            operation.event.begin()
        failure = failure_in(operation.reads if operation.sources is None else operation.sources)
        if failure is None and operation.is_cancelled():
            failure = Failure(Cancelled("its scope was cancelled"), operation.name, operation.site)
        done = None
        if failure is None:
            done = _Done(self, operation) if operation.asynchronous else None
            # A context of its own: no mode leaks from one operation to the next.
            failure = self.context.copy().run(_call, operation, done)
        operation.function = None
        if operation.event:
            operation.event.end()
        if done is not None:
            done.returned(failure)
            return None
        return self.finish(operation, failure, None if settings.serial else this_thread.queue)

    def finish(
        self, operation: Operation, failure: Failure | None, queue: ReadyQueue | None = None
    ) -> Operation | None:
        """End an operation. A worker passes its `queue` to get a successor to run next."""
        if failure:
            report_unseen(keep=MOST_UNSEEN - 1)
        errands: list[Operation] = []
        try:
            with self.lock:
                if operation.state == FINISHED:  # It was failed by a fork.
                    return None
                successor = _complete(self._retire, operation, failure, errands, queue)
            if errands:
                self._run_errands(errands)
        except BaseException:
            self._run_errands(errands)
            raise
        return successor

    def _retire(
        self,
        operation: Operation,
        failure: Failure | None,
        errands: list[Operation],
        queue: ReadyQueue | None,
    ) -> Operation | None:
        for access in operation.writes:
            record_write(access, failure)
        for variable, box in operation.claims:
            variable.ledger.remove(operation, box)
        if operation.event:
            operation.event.finish(failure)
        had_parked = operation.parked
        load.end(operation)
        if operation.scope and operation.state != FINISHED:
            operation.scope.pending -= 1
        operation.state = FINISHED
        operation.reads = operation.writes = operation.sources = ()
        operation.claims = []
        self.pending.pop(operation, None)
        if operation.scope:
            self._tell_scope(operation, operation.scope, failure, errands)
        if had_parked and queue is not None:
            queue.resume()

        kept = None
        for successor in operation.successors:
            successor.blockers.discard(operation)
            if successor.blockers:
                continue
            if kept is None and queue is not None and self._may_follow(successor, queue):
                kept = successor  # Its input is still in this core's cache.
            else:
                self._make_ready(successor, errands)
        operation.successors = []
        if kept is not None and queue is not None:
            if queue.lets_pass(kept):
                kept.state = RUNNING
                return kept
            self._make_ready(kept, errands)
        return None

    def _may_follow(self, successor: Operation, queue: ReadyQueue) -> bool:
        return successor.device is not None and self._queue_of(successor) is queue

    def _tell_scope(
        self, operation: Operation, scope: Scope, failure: Failure | None, errands: list[Operation]
    ) -> None:
        if failure and scope.owner is None:
            remember(failure)
        elif failure:
            scope.fail(failure, operation.age)
        if scope.watchers:
            for watcher in [watcher for watcher, holds in scope.watchers.items() if holds()]:
                self._link(watcher, (), errands)
                del scope.watchers[watcher]


def _complete(step: Callable[..., Result], *arguments: object) -> Result:
    """Run a repeatable step to its end, even if Ctrl-C interrupts it."""
    try:
        return step(*arguments)
    except BaseException:
        step(*arguments)
        raise


def _call(operation: Operation, done: _Done | None) -> Failure | None:
    current_operation.set(operation)
    if operation.scope:
        current_scope.set(operation.scope)
    assert operation.function is not None
    try:
        if done is None:
            operation.function()
        else:
            operation.function(done)
    except BaseException as error:
        return Failure(error, operation.name, operation.site)
    return None


class _Done:
    """The callback of an asynchronous operation.

    The operation ends when its function has both returned and called this, or when it raises.
    So an error raised after `done()` is still its outcome.
    """

    __slots__ = ("_called", "_failure", "_operation", "_returned", "_scheduler")

    def __init__(self, scheduler: Scheduler, operation: Operation) -> None:
        self._scheduler = scheduler
        self._operation = operation
        self._called = self._returned = False
        self._failure: Failure | None = None

    def __call__(self, error: BaseException | Failure | None = None) -> None:
        operation = self._operation
        if error is not None and not isinstance(error, BaseException | Failure):
            error = TypeError(f"done() takes an exception or nothing, got {error!r}")
        if isinstance(error, BaseException):
            error = Failure(error, operation.name, operation.site)
        with self._scheduler.lock:
            if self._called:
                raise RuntimeError(f"done() was called twice for operation '{operation.name}'")
            self._called = True
            self._failure = error
            ended = self._returned
        if ended:
            self._scheduler.finish(operation, error)

    def returned(self, failure: Failure | None) -> None:
        with self._scheduler.lock:
            self._returned = True
            ended = self._called or failure is not None
        if ended:
            self._scheduler.finish(self._operation, self._failure or failure)


scheduler = Scheduler()

"""The life of a scope that the program opens: entering, cancelling and leaving it.

Invariants:
- A scope is closed however its block is left, and nothing in it is undecided afterwards.
- Its unseen failures are raised by a normal exit, and pass to the scope around it otherwise.
"""

from __future__ import annotations

from collections.abc import Iterator

from ndflow.engine._event_loops import shielded
from ndflow.engine._failure import raise_together
from ndflow.engine._ledger import BY_NAME, Edge
from ndflow.engine._monitor import is_inside, lock
from ndflow.engine._operation import RUNNING, WAITING, Operation, ages
from ndflow.engine._scheduler import scheduler
from ndflow.engine._scope import Scope, current_scope, open_scopes
from ndflow.engine._waits import Wait, nothing

# For each scope whose normal exit is waiting: the join that it waits for.
_exits: dict[Scope, Operation] = {}


class Block:
    """A scope, from the moment that it is entered."""

    def __init__(self) -> None:
        self._outer = current_scope.get()
        self._scope = scope = Scope(self._outer.nearest_open())
        open_scopes[scope] = None
        current_scope.set(scope)

    def is_cancelled(self) -> bool:
        return self._scope.cancelled_by() is not None

    def cancel(self) -> None:
        scheduler.release_held()  # Work that is held outside may need some of this scope's.
        scheduler.atomically(self._cancel)

    def leave(self, error: BaseException | None) -> None:
        """Leave the block, which has raised `error` if that is not None."""
        try:
            for wait in self._waits(error):
                wait.block()
        except BaseException as interruption:
            error = interruption
            raise
        finally:
            self._close(error)

    async def leave_async(self, error: BaseException | None) -> None:
        try:
            if error is None:
                try:
                    for wait in self._waits(None):
                        await wait.suspend()
                except BaseException as interruption:
                    error = interruption
                    raise
        finally:
            await self._give_up(error)

    async def _give_up(self, error: BaseException | None) -> None:
        try:
            for wait in self._waits(error) if error is not None else ():
                with shielded():
                    await wait.suspend()
        finally:
            self._close(error)

    def _waits(self, error: BaseException | None) -> Iterator[Wait[None]]:
        self._scope.leaving = True
        if error is not None or self._scope.cancelled:
            self.cancel()  # Again, now that no more writes can come to need anything.
        # Ctrl-C must be prompt, and a task that the garbage collector closes cannot wait.
        if isinstance(error, KeyboardInterrupt | GeneratorExit) or is_inside():
            return
        while True:
            yield Wait((), nothing, after=self._prepare_exit, name="scope exit")
            scheduler.release_held()
            with lock:
                if not self._awaited():
                    return

    def _close(self, error: BaseException | None) -> None:
        scope = self._scope
        # The garbage collector closes an abandoned task in some other task's context.
        if current_scope.get().is_within(scope):
            current_scope.set(self._outer)
        scope.leaving = True
        if error is not None:
            self.cancel()
        unseen = scope.unseen.take() if error is None else []
        scheduler.atomically(self._hand_over)
        scope.nearest_open().unseen.report_excess()
        raise_together(unseen)

    # Under the lock.

    def _awaited(self) -> list[Operation]:
        operations = self._scope.operations
        if self.is_cancelled():
            return [operation for operation in operations if operation.state == RUNNING]
        return list(operations)

    def _prepare_exit(self) -> dict[Operation, Edge]:
        if self.is_cancelled():
            scheduler.triage.drop(self._scope.operations)
            return dict.fromkeys(self._awaited(), BY_NAME)
        _exits[self._scope] = join = scheduler.join(BY_NAME, self._awaited())
        return {join: BY_NAME}

    def _cancel(self) -> None:
        if self._scope.closed:
            return
        # An exit that is waiting for everything starts again, to wait for less.
        for scope, join in _exits.items():
            if join.state == WAITING and scope.is_within(self._scope):
                scheduler.withdraw(join)
        scheduler.cancel(self._scope)

    def _hand_over(self) -> None:
        scope = self._scope
        scheduler.triage.drop(scope.operations)
        scope.closed = True
        for failure in list(scope.unseen):
            scope.nearest_open().keep(failure, next(ages))
        scope.unseen.clear()
        _exits.pop(scope, None)
        open_scopes.pop(scope, None)

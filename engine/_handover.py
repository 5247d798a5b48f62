"""Ending an operation that has a `Launch`: from its function's return to its fence.

Invariants:
- `begin` and the methods that it leads to are steps of the scheduler, but for `_submit`, an errand.
- An operation is launched only if it has no failure to record and none to end, since those that
  overtake it look for failures at once. What follows any other waits for it to end.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from ndflow.engine._failure import Failure, add_note
from ndflow.engine._ledger import Edge
from ndflow.engine._operation import SERVICE, Operation
from ndflow.engine._streams import Fence, Launch
from ndflow.engine._variable import Progress

if TYPE_CHECKING:
    from ndflow.engine._scheduler import Scheduler


def overtake(launch: Launch, blockers: dict[Operation, Edge]) -> dict[Operation, Edge]:
    """Return the blockers that a new operation cannot leave to the device."""
    left = {}
    for blocker, edge in blockers.items():
        if blocker.launch and launch.may_overtake(blocker.launch):
            launch.overtaken.append(blocker.launch)
        else:
            left[blocker] = edge
    return left


class Handover:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        # A fault fails all that is pending on its device, and is reported once.
        self._faults: dict[object, Failure] = {}

    def begin(self, operation: Operation, failure: Failure | None, progress: Progress) -> None:
        """Take an operation whose part on the host has ended."""
        launch = operation.launch
        if launch and not launch.has_returned:
            submit = partial(self._submit, operation, launch, failure, progress, [])
            self._scheduler.errands.append(Operation("submit", ("", 0), None, submit, role=SERVICE))
            launch.has_returned = True

    def _submit(
        self,
        operation: Operation,
        launch: Launch,
        failure: Failure | None,
        progress: Progress,
        marked: list[Fence | None],
    ) -> None:
        """`marked` keeps the fence, in case Ctrl-C makes this run twice."""
        end = partial(self._end, operation, launch, failure, progress)
        try:
            if not marked:
                marked.append(launch.mark())
        except Exception as fault:
            end(fault)
            return
        if (fence := marked[0]) is None:
            end(None)
            return
        if failure is None:
            self._scheduler.atomically(self._launch, operation, launch, fence)
        launch.after(fence, end)

    def _launch(self, operation: Operation, launch: Launch, fence: Fence) -> None:
        if any(access.variable.stains for access in operation.writes):
            return
        launch.fence = fence
        for successor in list(operation.successors):
            # A dropped successor has no device, and nothing to gain.
            if successor.device and successor.launch and successor.launch.may_overtake(launch):
                successor.launch.overtaken.append(launch)
                self._scheduler.triage.unlink(operation, successor)

    def _end(
        self,
        operation: Operation,
        launch: Launch,
        failure: Failure | None,
        progress: Progress,
        fault: Exception | None,
    ) -> None:
        if fault and not failure:
            add_note(fault, "the device has failed, perhaps in earlier work; restart the process")
            fresh = Failure(fault, operation.name, operation.site)
            failure = self._faults.setdefault(launch.stream.card, fresh)
        elif launch.fence:
            progress = Progress.OVERTAKEN
        launch.kept.clear()
        self._scheduler.atomically(self._retire, operation, failure, progress)

    def _retire(self, operation: Operation, failure: Failure | None, progress: Progress) -> None:
        operation.launch = None
        self._scheduler.retire(operation, failure, progress)

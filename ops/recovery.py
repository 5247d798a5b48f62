"""`clear_error`: giving failed elements their last good values back."""

from __future__ import annotations

from contextlib import suppress

from ndflow.engine._failure import Failure, add_note
from ndflow.engine._monitor import locked
from ndflow.engine._operation import Operation
from ndflow.engine._scheduler import scheduler
from ndflow.engine._site import user_site
from ndflow.engine._variable import Progress, failure_in
from ndflow.engine._waits import Wait, nothing
from ndflow.ops.stains import Stains
from ndflow.ops.view import Part, View, reads_of


class _Recovery(Part):
    """A write that changes no value, and ends the failures of writes that never started."""

    def record(self, failure: Failure | None, progress: Progress) -> None:
        view = self.view
        stains: Stains | None = view.variable.stains
        if failure or not stains or failure_in(view.prerequisites()):
            return
        elements = view.elements()
        with suppress(MemoryError):
            for stain in stains.among(elements):
                if stain.intact:
                    stain.failure.observe()
        view.restain(stains.where(elements, lambda stain: bool(stain and stain.intact)), None)


def clear_error(view: View) -> None:
    is_ready = Wait(reads_of([view]), nothing).is_needless()
    lost = locked(_lost, view) if is_ready else None
    scheduler.push(
        Operation("clear_error", user_site(), None, None, view.prerequisites(), [_Recovery(view)])
    )
    if lost:
        error = lost.observe()
        add_note(error, "clear_error found no good values to give back; assign new ones")
        raise error


def _lost(view: View) -> Failure | None:
    stains: Stains | None = view.variable.stains
    found = stains.among(view.elements()) if stains else []
    return next((stain.failure for stain in found if not stain.intact), None)

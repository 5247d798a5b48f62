"""The inline path: a small call whose inputs are ready runs at once, in the caller.

Invariants:
- The check and the kernel both happen under the engine's lock, so the call is as atomic as a
  push. Its results are finished when they appear, and need no variable.
- Anything unusual is declined with nothing changed, errors included. The caller then pushes the
  call, so that only the time shows the difference.
"""

from __future__ import annotations

from collections.abc import Sequence
from time import perf_counter_ns
from typing import Protocol

from ndflow.engine._monitor import is_inside, locked
from ndflow.engine._scheduler import scheduler
from ndflow.engine._scope import current_scope
from ndflow.engine._settings import settings
from ndflow.engine._variable import Access
from ndflow.ops.plans import INLINE_WORK as INLINE_WORK
from ndflow.ops.tasks import Task
from ndflow.ops.view import Part, View

# From the recorder, a task's way up to the user's line is at least this many calls long.
_LEAST_DEPTH = 8

_scope = current_scope.get
_run = scheduler.context.run


def try_tasks(group: list[Task]) -> bool:
    """Run tasks now if that is possible and quick. Only the last may be a write."""
    for task in group:
        if task.plan.work > INLINE_WORK:
            return False
    return may_inline() and locked(_run_if_free, group)


class Brief(Protocol):
    """Built-in work that is known to take less time than a push of it."""

    written: list[View]

    def name(self) -> str: ...

    def compute_or_decline(self) -> list[View] | None: ...


def try_brief(work: Brief, inputs: Sequence[View]) -> list[View] | None:
    """Do the work now if its arrays are free, and return its new arrays. None declines."""
    return locked(_do_if_free, work, inputs) if may_inline() else None


def may_inline() -> bool:
    return not (settings.serial or scheduler.postponed or is_inside() or _scope().cancelled_by())


def _do_if_free(work: Brief, inputs: Sequence[View]) -> list[View] | None:
    is_free = [_is_free(x, False) for x in inputs] + [_is_free(x, True) for x in work.written]
    if not all(is_free) or (work.written and scheduler.held):
        return None
    started = perf_counter_ns()
    try:
        results = work.compute_or_decline()
    except MemoryError:
        return None
    if scheduler.recorder and results is not None:
        device = [*results, *inputs][0].device
        writes = [*results, *work.written]
        scheduler.recorder.add_inline(work.name(), None, device, started, inputs, writes)
    return results


def _run_if_free(group: list[Task]) -> bool:
    for task in group:
        writing = not task.outputs
        if writing and scheduler.held:
            return False
        for view in task.inputs:
            if not _is_free(view, writing):
                return False
            writing = False
    started = perf_counter_ns() if scheduler.recorder else 0
    try:
        for task in group:
            if not _run(task.run, INLINE_WORK):
                return False
    except Exception:
        return False
    if recorder := scheduler.recorder:
        for task in group:
            # All is ready, so the variables of shapes do not matter.
            call, reads = task.call, task.inputs
            writes: Sequence[Access]
            if writes := task.outputs:
                device = task.outputs[0].chunk.device
            else:
                target, *reads = reads
                device, writes = target.chunk.device, [Part(target) if call.op.selects else target]
            started = recorder.add_inline(
                call.op.name, call.site, device, started, reads, writes, _LEAST_DEPTH
            )
    return True


def _is_free(view: View, writing: bool) -> bool:
    chunk = view.chunk
    if chunk.held or not (chunk.variable is None or chunk.variable.is_free(writing)):
        return False
    if chunk.buffer is None and (chunk.shape_variable or view.element_count() > INLINE_WORK):
        return False  # Allocating it could take long.
    return not view.operands or all(_is_free(operand, False) for operand in view.operands)

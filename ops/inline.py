"""The inline path: a small call whose inputs are ready runs at once, in the caller.

Invariants:
- The check and the kernel both happen under the engine's lock, so the call is as atomic as a
  push. Its results are finished when they appear, and need no variable.
- Anything unusual is declined with nothing changed, errors included. The caller then pushes the
  call, so that only the time shows the difference.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from time import perf_counter_ns
from typing import TypeVar

from ndflow.engine._monitor import is_inside, locked
from ndflow.engine._recorder import InlineEvent, Recorder
from ndflow.engine._scheduler import scheduler
from ndflow.engine._scope import current_scope
from ndflow.engine._settings import settings
from ndflow.ops.tasks import Task
from ndflow.ops.view import View, creations_of, reads_of

Result = TypeVar("Result")

# Handing more work than this to a worker takes no longer than doing it.
INLINE_WORK = 8192

_scope = current_scope.get
_run = scheduler.context.run


def try_tasks(group: list[Task]) -> bool:
    """Run tasks now if that is possible and quick. Only the last may be a write."""
    for task in group:
        if task.plan.work > INLINE_WORK:
            return False
    if settings.serial or scheduler.postponed or is_inside() or _scope().cancelled_by():
        return False
    return locked(_run_if_free, group)


def try_function(
    function: Callable[[], Result | None], reads: Sequence[View], writes: Sequence[View]
) -> Result | None:
    """Call a brief, built-in function now, if its arrays are free. None declines."""

    def call_if_free() -> Result | None:
        is_free = all([_is_free(x, False) for x in reads] + [_is_free(x, True) for x in writes])
        with suppress(MemoryError):
            return function() if is_free and not (writes and scheduler.held) else None
        return None

    if not scheduler.allows_shortcut or is_inside() or _scope().cancelled_by():
        return None
    return locked(call_if_free)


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
    if scheduler.recorder:
        for task in group:
            _record(scheduler.recorder, task, started)
            started = perf_counter_ns()
    return True


def _is_free(view: View, writing: bool) -> bool:
    chunk = view.chunk
    if chunk.held or not (chunk.variable is None or chunk.variable.is_free(writing)):
        return False
    if chunk.buffer is None and (chunk.shape_variable or view.element_count() > INLINE_WORK):
        return False  # Allocating it could take long.
    return not view.operands or all(_is_free(operand, False) for operand in view.operands)


def _record(recorder: Recorder, task: Task, started: int) -> None:
    call, inputs, outputs = task.call, task.inputs, task.outputs
    event = InlineEvent(call.op.name, call.where, task.plan.types[0].device, started)
    if outputs:
        recorder.enter(event, reads_of(inputs), creations_of(outputs))
    else:
        recorder.enter(event, reads_of(inputs[1:]), inputs[:1])

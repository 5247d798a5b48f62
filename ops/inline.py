"""The inline path: a small call whose inputs are ready runs at once, in the caller.

Invariants:
- The check and the kernel both happen under the engine's lock, so the call is as atomic as a
  push. Its results are finished when they appear, and need no variable.
- Anything unusual is declined with nothing changed, errors included. The caller then pushes the
  call, so that only the time shows the difference.
"""

from __future__ import annotations

from time import perf_counter_ns
from typing import Any

import numpy as np

from ndflow.engine._monitor import is_inside, let_go, lock, locked
from ndflow.engine._scheduler import scheduler
from ndflow.engine._scope import current_scope, root_scope
from ndflow.engine._settings import settings
from ndflow.ops import capture
from ndflow.ops.tasks import Task
from ndflow.ops.values import Kind, Value
from ndflow.ops.view import TrackedChunk, View
from ndflow.storage.device import Gpu
from ndflow.storage.pool import UNPOOLED_ELEMENTS, Buffer

# Handing more work than this to a worker takes no longer than doing it.
INLINE_WORK = 8192

_scope = current_scope.get
_run = scheduler.context.run
_capture = capture.active.get
_tape = capture.taping.get
_new = object.__new__
_SCALAR = Kind.SCALAR


def try_tasks(group: list[Task]) -> bool:
    """Run tasks now if that is possible and quick. Only the last may be a write."""
    for task in group:
        if task.plan.work > INLINE_WORK:
            return False
    if settings.serial or scheduler.postponed or is_inside() or _scope().cancelled_by():
        return False
    return locked(_run_if_free, group)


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
            scheduler.recorder.add_inline(task.operation(), started)
            started = perf_counter_ns()
    return True


def _is_free(view: View, writing: bool) -> bool:
    chunk = view.chunk
    if chunk.held or not (chunk.variable is None or chunk.variable.is_free(writing)):
        return False
    if chunk.buffer is None and (chunk.shape_variable or view.element_count() > INLINE_WORK):
        return False  # Allocating it could take long.
    return not view.operands or all(_is_free(operand, False) for operand in view.operands)


def try_ufunc(
    ufunc: Any, first: Any, second: Any = None, reflected: bool = False, in_place: bool = False
) -> Any:
    """Apply `ufunc` to a value and, if given, a value or a Python number. None declines.

    This is `try_tasks` for the commonest call of all, on whole small arrays. The ufunc takes half
    a microsecond, so here every call and object counts, and NumPy's own checks stand in for a
    plan. Such an array is never the result of a held call, though it may be an input of one.
    """
    if not scheduler.allows_shortcut or _capture() is not None or _tape() is not None:
        return None
    home = _scope()
    if home is not root_scope and home.cancelled_by():
        return None
    right: Any
    left = first.small_buffer
    if left is None and (left := _find_small_buffer(first)) is None:
        return None
    chunk = first.chunk
    if type(second) is View:
        right, other = second.small_buffer, second.chunk
        if right is None and (right := _find_small_buffer(second)) is None:
            return None
        if other.device is not chunk.device:
            return None
        if first.shape != second.shape and left.size * right.size > INLINE_WORK:
            return None  # Broadcasting could make the result large.
    elif second is None or type(second) is float or type(second) is int:
        right, other = second, chunk
    else:
        return None
    try:
        with lock:
            if (variable := chunk.variable) is not None and (variable.ledger or variable.stains):
                return None
            if (variable := other.variable) is not None and (variable.ledger or variable.stains):
                return None
            if in_place:
                if scheduler.held or chunk.history:
                    return None
                _run(ufunc, left, right, left)
                return first
            if right is None:
                result = _run(ufunc, left)
            else:
                result = _run(ufunc, right, left) if reflected else _run(ufunc, left, right)
    except Exception:
        return None
    except BaseException:
        let_go()
        raise
    view = _new(View)
    view.chunk = made = _new(TrackedChunk)
    view.shape = made.shape = shape = result.shape
    if not shape:
        result = np.array(result)
        view.kind = _SCALAR
    made.home = home
    made.device = chunk.device
    made.dtype = result.dtype
    if result.size <= UNPOOLED_ELEMENTS:
        view.small_buffer = made.buffer = result
    else:
        made.adopt(result)
    return view


def _find_small_buffer(value: Value) -> Buffer | None:
    if isinstance(value, View) and value.is_whole() and value.chunk.shape_variable is None:
        buffer = value.chunk.buffer
        is_on_host = isinstance(buffer, np.ndarray) and type(value.device) is not Gpu
        if is_on_host and buffer is not None and buffer.size <= INLINE_WORK:
            value.small_buffer = buffer
    return value.small_buffer

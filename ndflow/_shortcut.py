"""The shortest way through the commonest call of all: a ufunc on whole, small arrays.

It is the inline path of `ops.inline`, with the same invariants. But the ufunc takes a quarter of a
microsecond, so here every call and object counts: NumPy's own checks stand in for a plan, and a
result gets a value only when something else asks for it. Such an array is never the result of a
held call, though it may be an input of one.
"""

from __future__ import annotations

from time import perf_counter_ns
from typing import Any, TypeVar

import numpy as np

from ndflow._convert import Handle
from ndflow.engine._monitor import let_go, lock
from ndflow.engine._recorder import InlineEvent
from ndflow.engine._scheduler import scheduler
from ndflow.engine._scope import current_scope, root_scope
from ndflow.engine._site import user_site
from ndflow.ops import capture
from ndflow.ops.inline import INLINE_WORK
from ndflow.ops.values import Kind
from ndflow.ops.view import TrackedChunk, View
from ndflow.storage.device import Device, Gpu
from ndflow.storage.pool import UNPOOLED_ELEMENTS, Buffer

Array = TypeVar("Array", bound=Handle)

_scope = current_scope.get
_capture = capture.active.get
_tape = capture.taping.get
_run = scheduler.context.run
_new = object.__new__
_NUMPY_ARRAY = np.ndarray


def try_ufunc(
    ufunc: Any, first: Array, second: Any = None, reflected: bool = False, in_place: bool = False
) -> Array | None:
    """Apply `ufunc` to an array and, if given, an array or a Python number. None declines."""
    if not scheduler.allows_shortcut or _capture() is not None or _tape() is not None:
        return None
    home = _scope()
    if home is not root_scope and home.cancelled_by():
        return None
    right: Any
    left = first._small
    if left is None and (left := _find_small_buffer(first)) is None:
        return None
    if type(second) is type(first):
        right, other = second._small, second
        if right is None and (right := _find_small_buffer(second)) is None:
            return None
        if second._small_device is not first._small_device:
            return None
        if left.size * right.size > INLINE_WORK and left.shape != right.shape:
            return None  # Broadcasting could make the result large.
    elif second is None or type(second) is float or type(second) is int:
        right, other = second, first
    else:
        return None
    view: Any
    try:
        lock.acquire()  # `with` takes twice as long.
        try:
            view = first._known
            if view and (variable := view.chunk.variable) and (variable.ledger or variable.stains):
                return None
            if in_place and (scheduler.held or view.chunk.history):
                return None
            view = other._known
            if view and (variable := view.chunk.variable) and (variable.ledger or variable.stains):
                return None
            started = perf_counter_ns() if (recorder := scheduler.recorder) else 0
            try:
                if in_place:
                    result = _run(ufunc, left, right, left)
                elif right is None:
                    result = _run(ufunc, left)
                else:
                    result = _run(ufunc, right, left) if reflected else _run(ufunc, left, right)
            except Exception:
                return None
            if in_place:
                array = first
            elif type(result) is _NUMPY_ARRAY and result.size <= UNPOOLED_ELEMENTS:
                array = _new(type(first))
                array._known = None
                array._small = result
                array._small_device = first._small_device
                array._home = home
                array._mark = recorder and object()
            else:
                array = _new(type(first))
                array._value = _view_of(result, first._small_device)
            if recorder:
                event = InlineEvent(ufunc.__name__, user_site(3), first._small_device, started)
                # `Recorder.enter`, for arrays that may have no variable to give it.
                reads = _mark(first), None, False, _mark(other), None, False
                event.claims = (*reads, _mark(array), None, True)
                recorder.append(event)
        finally:
            lock.release()
    except BaseException:
        let_go()
        raise
    return array


def _find_small_buffer(array: Handle) -> Buffer | None:
    value = array._value
    if isinstance(value, View) and value.is_whole() and value.chunk.shape_variable is None:
        buffer, device = value.chunk.buffer, value.chunk.device
        is_on_host = isinstance(buffer, np.ndarray) and type(device) is not Gpu
        if is_on_host and buffer is not None and buffer.size <= INLINE_WORK:
            array._small_device, array._small = device, buffer
    return array._small


def _view_of(result: Buffer | np.generic, device: Device) -> View:
    view = View(TrackedChunk(device, result.dtype, result.shape), result.shape)
    if isinstance(result, np.generic):
        view.chunk.buffer, view.kind = np.array(result), Kind.SCALAR
    else:
        view.chunk.adopt(result)
    return view


def _mark(array: Any) -> object:
    return (array._known is None and array._mark) or array._value.variable.mark

"""The shortest way through the commonest call of all: a ufunc on whole, small arrays.

It is the inline path of `ops.inline`, with the same invariants. But the ufunc takes a quarter of a
microsecond, so here every call and object counts: NumPy's own checks stand in for a plan, and a
result gets a value only when something else asks for it. Such an array is never the result of a
held call, though it may be an input of one.
"""

from __future__ import annotations

from collections.abc import Callable
from sys import _getframe
from time import perf_counter_ns
from types import NoneType
from typing import Any

import numpy as np

from ndflow._convert import Handle
from ndflow.engine._monitor import let_go, lock
from ndflow.engine._operation import current_span
from ndflow.engine._recorder import calling
from ndflow.engine._scheduler import scheduler
from ndflow.engine._scope import current_scope, root_scope
from ndflow.engine._site import is_ours, user_frame
from ndflow.engine._variable import Mark
from ndflow.ops import capture
from ndflow.ops.inline import INLINE_WORK
from ndflow.ops.values import Kind
from ndflow.ops.view import TrackedChunk, View
from ndflow.storage.device import Device
from ndflow.storage.pool import UNPOOLED_ELEMENTS, Buffer

_scope = current_scope.get
_capture = capture.active.get
_tape = capture.taping.get
_run = scheduler.context.run
_span = current_span.get
_new = object.__new__
_NUMPY_ARRAY = np.ndarray


class _Declined(Exception):
    """Leaves the lock, with nothing changed."""


def _decline(first: Any, second: Any) -> None:
    return None


def shortcut(
    ufunc: Any,
    otherwise: Callable[[Any, Any], Any] = _decline,
    *,
    reflected: bool = False,
    in_place: bool = False,
) -> Callable[..., Any]:
    """Return a function that applies `ufunc` to an array and any second operand.

    Where it cannot, it returns what `otherwise` does. So it can itself be an operator's method.
    """
    name = ufunc.__name__
    depth = 2 if otherwise is _decline else 1  # What may decline is never called by the user.
    numbers = (float, int) if ufunc.nin == 2 else (NoneType,)

    def apply(first: Any, second: Any = None) -> Any:
        if not scheduler.allows_shortcut or _capture() is not None or _tape() is not None:
            return otherwise(first, second)
        home = _scope()
        if home is not root_scope and home.cancelled_by():
            return otherwise(first, second)
        left = first._small
        if left is None and (left := _find_small_buffer(first)) is None:
            return otherwise(first, second)
        if type(second) is type(first):
            right, other = second._small, second
            if (
                (right is None and (right := _find_small_buffer(second)) is None)
                or second._device is not first._device
                # Broadcasting could make the result large.
                or (first._size * second._size > INLINE_WORK and left.shape != right.shape)
            ):
                return otherwise(first, second)
        elif type(second) in numbers:
            right, other = second, first
        else:
            return otherwise(first, second)
        try:
            lock.acquire()  # `with` takes twice as long.
            try:
                view = other._known
                if view and (used := view.chunk.variable) and (used.ledger or used.stains):
                    raise _Declined
                view = first._known
                if view and (used := view.chunk.variable) and (used.ledger or used.stains):
                    raise _Declined
                started = perf_counter_ns() if (recorder := scheduler.recorder) else 0
                try:
                    if in_place:
                        if scheduler.held or view.chunk.history:
                            raise _Declined
                        result = _run(ufunc, left, right, left)
                    elif right is None:
                        result = _run(ufunc, left)
                    else:
                        result = _run(ufunc, right, left) if reflected else _run(ufunc, left, right)
                except Exception:
                    raise _Declined from None
                if in_place:
                    array = first
                elif type(result) is _NUMPY_ARRAY and (size := result.size) <= UNPOOLED_ELEMENTS:
                    array = _new(type(first))
                    array._known = None
                    array._small = result
                    array._size = size
                    array._device = first._device
                    array._home = home
                    array._mark = [result.shape, result.dtype, None] if recorder else None
                else:
                    array = _new(type(first))
                    array._value = _view_of(result, first._device)
                    array._mark = None
                if recorder:  # This is `add_inline`, for arrays that may have no view to give it.
                    ended = perf_counter_ns()
                    try:
                        frame = _getframe(depth)
                    except ValueError:  # A thread or an exit handler began here.
                        frame = _getframe()
                    if (code := frame.f_code) is not recorder.user_code:
                        frame = user_frame(depth)
                        code = frame.f_code
                        recorder.user_code = None if is_ours(frame) else code
                    record = (
                        name,
                        code,
                        frame.f_lasti,
                        first._device,
                        calling.thread,
                        _span(),
                        started,
                        ended,
                        2,  # reads: with one array, both are of that
                        first._mark or _find_mark(first),
                        other._mark or _find_mark(other),
                        array._mark or _find_mark(array),
                    )
                    recorder.count += 1
                    recorder.log.append(record)
                return array
            finally:
                lock.release()
        except _Declined:
            pass
        except BaseException:
            let_go()
            raise
        return otherwise(first, second)

    return apply


def _find_small_buffer(array: Handle) -> Buffer | None:
    value = array._value
    if isinstance(value, View) and value.is_whole() and value.chunk.shape_variable is None:
        buffer, device = value.chunk.buffer, value.chunk.device
        is_on_host = isinstance(buffer, np.ndarray) and type(device) is Device
        if is_on_host and buffer is not None and buffer.size <= INLINE_WORK:
            array._mark = None
            array._device, array._size, array._small = device, buffer.size, buffer
    return array._small


def _view_of(result: Buffer | np.generic, device: Device) -> View:
    view = View(TrackedChunk(device, result.dtype, result.shape), result.shape)
    if isinstance(result, np.generic):
        view.chunk.buffer, view.kind = np.array(result), Kind.SCALAR
    else:
        view.chunk.adopt(result)
    return view


def _find_mark(array: Any) -> Mark:
    view, small = array._known, array._small
    array._mark = mark = view.chunk.marked() if view else [small.shape, small.dtype, None]
    return mark

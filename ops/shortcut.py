"""The inline path of the commonest calls, with everything that they do not need cut away.

A ufunc on small, ready, whole arrays takes well under a microsecond, so this is written for the
fewest calls and objects. It declines anything unusual, errors included, and the general path
then gives the same result. A whole small chunk is never the output of a held op, so only an
in-place update has to look at fusion.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ndflow.engine._scheduler import scheduler
from ndflow.ops import capture, fusion
from ndflow.ops.tasks import INLINE_WORK, quiet
from ndflow.ops.values import Kind
from ndflow.ops.view import TrackedChunk, View
from ndflow.storage.pool import UNPOOLED_ELEMENTS

_lock = scheduler.lock
_capture = capture.active.get
_run = quiet.run
_new = object.__new__
_SCALAR = Kind.SCALAR


def _ready_buffer(view: Any) -> Any:
    """Return the buffer of a small, whole view that nothing is waiting to use, or else None."""
    if type(view) is not View or view.layout is not None or view.steps:
        return None
    chunk = view.chunk
    buffer, variable = chunk.buffer, chunk.variable
    if buffer is None or chunk.shape_variable is not None or buffer.size > INLINE_WORK:
        return None
    return buffer if variable is None or not (variable.ledger or variable.stains) else None


def try_ufunc(
    ufunc: Any, first: Any, second: Any = None, reflected: bool = False, in_place: bool = False
) -> View | None:
    """Apply `ufunc` to a view and, if given, a view or a Python number. None declines."""
    if not scheduler.allows_shortcut or _capture() is not None:
        return None
    with _lock:
        left = _ready_buffer(first)
        if left is None:
            return None
        device = first.chunk.device
        if type(second) is View:
            right = _ready_buffer(second)
            if right is None or second.chunk.device is not device:
                return None
            if right.shape != left.shape and right.ndim and left.ndim:
                return None  # Broadcasting could make the result large.
        elif second is None or type(second) is float or type(second) is int:
            right = second
        else:
            return None
        try:
            if in_place:
                if fusion.is_holding():
                    return None
                _run(ufunc, left, right, left)
                return first  # type: ignore[no-any-return]
            if right is None:
                result = _run(ufunc, left)
            else:
                result = _run(ufunc, right, left) if reflected else _run(ufunc, left, right)
        except Exception:
            return None
    view = _new(View)
    if type(result) is not np.ndarray:
        result = np.array(result)
        view.kind = _SCALAR
    view.chunk = chunk = _new(TrackedChunk)
    view.shape = chunk.shape = result.shape
    chunk.device = device
    chunk.dtype = result.dtype
    if result.size <= UNPOOLED_ELEMENTS:
        chunk.buffer = result
    else:
        chunk.adopt(result)
    return view

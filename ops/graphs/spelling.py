"""A node's call on one line, close to how the user wrote it."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from ndflow.ops.control.driver import ControlOp
from ndflow.ops.families.indexing import INDEX, Indices, Mask
from ndflow.ops.families.views import BROADCAST_TO, RESHAPE, STRIDED, TRANSPOSE
from ndflow.ops.graph import UPDATE, Node
from ndflow.ops.keys import Key
from ndflow.ops.registry import Call, Late, Slice
from ndflow.ops.shapes import FixedShape, Shape, broadcasts_to, is_fixed
from ndflow.ops.values import with_operands
from ndflow.storage.layout import Layout

# These attributes serve only checks and their messages.
_CHECKS = "extremes", "fit", "of", "what"


def quoted(name: str) -> str:
    """Keep a user's name on one line, and apart from the numbered ones."""
    is_plain = name.isprintable() and name[:1].isidentifier() and " " not in name
    return name if is_plain else repr(name)


def spell(node: Node, operands: list[str], source: Shape) -> str:
    """`source` is the shape of the first operand."""
    call = node.call
    if isinstance(call.op, ControlOp):
        return f"{call.op.name}({', '.join(operands)})"
    if call.op is not UPDATE:
        return _call(call, operands, source)
    (target, *others), steps = operands, call.attributes["steps"]
    for step, late in with_operands(steps, others):
        target, source = _call(step.call, [target, *late], source), step.shape
    values = others[sum(step.call.late for step in steps) :]
    return _call(call.attributes["write"], [target, *values], source)


def _call(call: Call, operands: Sequence[str], source: Shape) -> str:
    if call.op is STRIDED and is_fixed(source):
        call = _as_written(call.attributes["window"], source) or call
    split = len(operands) - call.late
    arguments, late = list(operands[:split]), operands[split:]
    if call.op is INDEX:
        entries = (_attribute(entry, late) for entry in call.attributes["key"])
        return f"{arguments[0]}[{', '.join(entries) or '()'}]"
    for name, item in call.attributes.items():
        if call.op.is_opaque:
            arguments.append(f"{quoted(name)}={_brief(item)}")
        elif not (item is None or item is False or isinstance(item, Key) or name in _CHECKS):
            arguments.append(f"{name}={_attribute(item, late)}")
    return f"{quoted(call.op.name)}({', '.join(arguments)})"


def _as_written(window: Layout, source: FixedShape) -> Call | None:
    """Return one view op that gives this window of a contiguous array, if a common one does."""
    whole = Layout.contiguous(source)
    if 0 in source or 0 in window.shape:
        return None
    if window.is_contiguous() and math.prod(window.shape) == math.prod(source):
        return Call(RESHAPE, {"shape": window.shape})
    if window == whole.transpose(range(len(source))[::-1]):
        return Call(TRANSPOSE, {})
    if window.offset == 0 and _stretches(whole, window):
        return Call(BROADCAST_TO, {"shape": window.shape})
    key: list[Any] = []
    axes = list(zip(window.shape, window.strides, strict=True))
    for extent, unit in zip(source, whole.strides, strict=True):
        start = window.offset // unit % extent
        count, stride = axes[0] if axes else (0, 0)
        step, rest = divmod(stride, unit) if count > 1 else (1, 0)
        last = start + (count - 1) * step
        if not count or not step or rest or not 0 <= last < extent:
            key.append(start)
            continue
        del axes[0]
        stop = last + (1 if step > 0 else -1)
        is_edge = start == (0 if step > 0 else extent - 1)
        is_open = not 0 <= last + step < extent
        key.append(Slice(None if is_edge else start, None if is_open else stop, step))
    while key and key[-1] == Slice(step=1):
        key.pop()
    return None if axes else Call(INDEX, {"key": tuple(key)})


def _stretches(whole: Layout, window: Layout) -> bool:
    return broadcasts_to(whole.shape, window.shape) and whole.broadcast(window.shape) == window


def _attribute(item: Any, late: Sequence[str]) -> str:
    match item:
        case Late():
            return late[item.number]
        case Slice():
            bounds = item._replace(step=None) if item.step == 1 else item
            parts = ("" if part is None else _attribute(part, late) for part in bounds)
            return ":".join(parts).removesuffix(":")
        case Layout():
            return f"(offset {item.offset}, strides {item.strides})"
        case tuple():
            return f"({', '.join(_attribute(part, late) for part in item)}{',' * (len(item) == 1)})"
        case Indices() | Mask():
            return type(item).__name__.lower()
        case np.dtype():
            return str(item)
    return "..." if item is ... else _brief(item)


def _brief(item: Any) -> str:
    text = " ".join(reprlib.repr(item).split())
    return text if text.isprintable() else repr(text)

"""The one accumulator: the sum so far of the gradients of a base."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from ndflow.ops import dispatch
from ndflow.ops.autograd.history import Outline, Restore
from ndflow.ops.families.indexing import SCATTER_ADD
from ndflow.ops.families.like import reshape_like, sum_like
from ndflow.ops.families.views import BROADCAST_TO, STRIDED
from ndflow.ops.gradients import Array, Scattered, nd
from ndflow.ops.inference import DENSE, ROW_SPARSE
from ndflow.ops.shapes import size_of
from ndflow.ops.sparse import gradients as sparse
from ndflow.ops.values import Kind, Step, Type, Value, with_operands
from ndflow.ops.view import constant

# The view ops from a base to a view, each with its late integers.
Path = Sequence[tuple[Step, Sequence[Value]]]


def wrap(value: Value) -> Array:
    return nd.NDArray._wrap(value)


def stored_as(value: Value, stype: str) -> Array:
    return wrap(value) if value.stype == stype else wrap(value).tostype(stype)


def bind(steps: Sequence[Step], operands: Sequence[Value]) -> Path:
    return list(with_operands(steps, operands))


def follow(value: Value, path: Path) -> Value:
    for step, operands in path:
        value = dispatch.start_view(step.call, value, operands)
    return value


def zeros(outline: Outline, restore: Restore) -> Value:
    shape, dtype, device, _ = outline.type
    if outline.description:
        return outline.blank(restore)
    value: Value = nd.zeros(shape, dtype, device=device)._value
    return value


def template(outline: Outline, restore: Restore) -> Array:
    """Return zeros that lend their type. With a known shape, they are one zero on the host."""
    return wrap(outline.blank(restore) if outline.description else _repeated_zero(outline.type))


@functools.lru_cache(maxsize=1024)  # Making one takes longer than a small op's gradient.
def _repeated_zero(type: Type) -> Value:
    value: Value = nd.broadcast_to(wrap(constant(0, type.dtype, type.device)), type.shape)._value
    return value


def fit(gradient: Array, outline: Outline, restore: Restore) -> Value:
    """Give a gradient its array's dtype and device, and all that is known of its shape."""
    shape, dtype, device, _ = outline.type
    if gradient.dtype != dtype or gradient.device is not device:
        gradient = gradient.astype(dtype, copy=False).to_device(device)
    if gradient.known_shape != shape:
        gradient = reshape_like(gradient, template(outline, restore))
    value: Value = gradient._value
    return value.with_kind(Kind.SCALAR) if value.kind is Kind.WEAK else value


class Total:
    """It starts as the first gradient itself, and is copied only when a part must be added to."""

    def __init__(self, outline: Outline, restore: Restore, *, prefers_rows: bool = False) -> None:
        self.outline = outline
        self.value: Value | None = None
        self.is_owned = False  # Nothing else reads it, so it may be written to.
        self._is_pinned = False
        self._prefers_rows = prefers_rows
        self._restore = restore

    def pin(self, buffer: Value) -> None:
        """Add everything into `buffer`, as a loop's steps do for an array that they close over."""
        self.value, self.is_owned, self._is_pinned = buffer, True, True
        self._prefers_rows = buffer.stype == ROW_SPARSE

    def accumulator(self) -> Value:
        """Return the sum as an array to `pin`: like `buffer`, but row_sparse if that is wanted."""
        if not self._prefers_rows or (self.value and self.value.stype != ROW_SPARSE):
            return self.buffer()
        if not self.is_owned:
            start = wrap(self.value) if self.value else template(self.outline, self._restore)
            self.value, self.is_owned = start.tostype(ROW_SPARSE)._value, True
        assert self.value is not None
        return self.value

    def share(self) -> Value:
        """Return the sum, for others to read."""
        self.is_owned = False
        if self.value is None:
            self.value = zeros(self.outline, self._restore)
        return self.value

    def buffer(self) -> Value:
        """Return the sum as a dense array to write to."""
        if self.value is None:
            self.value = zeros(self.outline, self._restore)
        elif self.value.stype != DENSE:
            self.value = wrap(self.value).tostype(DENSE)._value
        elif not self.is_owned:
            self.value = dispatch.copy(self.value)
        self.is_owned = True
        assert self.value is not None
        return self.value

    def add(self, gradient: Value | Scattered, path: Path = (), *, is_gift: bool = False) -> None:
        """Add the gradient of a view. A gift is a whole array that its giver is done with."""
        if isinstance(gradient, Value) and self._is_reshape(path, gradient):
            gradient, path, is_gift = (
                wrap(gradient).reshape(self.outline.type.shape)._value,
                (),
                False,
            )
        if self._prefers_rows and (rows := self._as_rows(gradient, path)):
            gradient, path = rows, ()
        if self._is_pinned and self._prefers_rows:
            part = Total(self.outline, self._restore)  # A sparse array has no views to add through.
            part.add(gradient, path)
            _add_along(self.accumulator(), (), part.share())
        elif isinstance(gradient, Scattered) or path or self._is_pinned:
            _add_along(self.buffer(), path, gradient)
        elif self.value is None:
            self.value, self.is_owned = gradient, is_gift
        else:
            self.value = (wrap(self.value) + wrap(gradient))._value.with_kind(Kind.WRITABLE)
            self.is_owned = True

    def _is_reshape(self, path: Path, gradient: Value) -> bool:
        """Tell whether the path only puts all of the base in another shape."""
        if len(path) != 1 or path[0][0].call.op is not STRIDED or gradient.stype != DENSE:
            return False
        window = path[0][0].call.attributes["window"]
        return window.is_contiguous() and math.prod(window.shape) == size_of(
            self.outline.type.shape
        )

    def _as_rows(self, gradient: Value | Scattered, path: Path) -> Value | None:
        """Return the gradient of some rows as a row_sparse one of the whole."""
        if isinstance(gradient, Scattered) and not path:
            rows = sparse.of_look_up(template(self.outline, self._restore), gradient)
        elif isinstance(gradient, Value) and len(path) == 1:
            ((step, late),), like = path, template(self.outline, self._restore)
            rows = sparse.of_view(
                like, step.call, list(map(wrap, late)), stored_as(gradient, DENSE)
            )
        else:
            return None
        return None if rows is None else rows._value


def _add_along(target: Value, path: Path, gradient: Value | Scattered) -> None:
    """Add to a view of `target`. A view that repeats elements, or cannot be one, goes by a copy."""
    for position, (step, operands) in enumerate(path):
        call = step.call
        window = call.attributes["window"] if call.op is STRIDED else None
        if window and window != (distinct := window.without_repeats()):
            inner = nd.zeros(window.shape, target.dtype, device=target.device)
            target = dispatch.take_view(STRIDED, target, {"window": distinct})
            undo = sum_like
        elif call.op is BROADCAST_TO or target.derive(call, operands) is None:
            inner = nd.zeros_like(wrap(dispatch.start_view(call, target, operands)))
            undo = sum_like if call.op is BROADCAST_TO else reshape_like
        else:
            target = dispatch.start_view(call, target, operands)
            continue
        if isinstance(gradient, Scattered) or path[position + 1 :]:
            _add_along(inner._value, path[position + 1 :], gradient)
            gradient = inner._value
        gradient = undo(wrap(gradient), wrap(target))._value
        break
    array = wrap(target)
    if isinstance(gradient, Scattered):
        values = gradient.values.astype(target.dtype, copy=False)
        array._apply(SCATTER_ADD, values, *gradient.indices, key=gradient.key)
    else:
        array += wrap(gradient)

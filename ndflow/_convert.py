"""From what users pass (arrays, host data, numbers, shapes) to what ops take."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from ndflow.engine._backpressure import hold_back
from ndflow.engine._monitor import locked
from ndflow.engine._scope import Scope
from ndflow.engine._variable import Mark
from ndflow.ops import dispatch, eager
from ndflow.ops.dispatch import Operand, Output
from ndflow.ops.dtypes import check_dtype, check_unmasked, is_masked
from ndflow.ops.families.elementwise import ASTYPE, convert_into
from ndflow.ops.families.indexing import Fit
from ndflow.ops.families.ordering import STACK
from ndflow.ops.gpu import sharing
from ndflow.ops.plans import prepare_gpu, refuse_sparse_on_gpu
from ndflow.ops.shapes import as_integer
from ndflow.ops.sparse.kernels import cast
from ndflow.ops.values import Type, Value
from ndflow.ops.view import View, quietly
from ndflow.storage.device import Device, Gpu, card_of, choose_device, cpu, is_host
from ndflow.storage.pool import UNPOOLED_ELEMENTS, Buffer, DType
from ndflow.storage.sparse import from_scipy, is_scipy

# Whatever NumPy accepts in these roles, and ndflow's arrays.
ArrayLike: TypeAlias = Any
DTypeLike: TypeAlias = Any
ShapeLike: TypeAlias = Any

NUMBER_TYPES = (bool, int, float, complex)
# The default of an argument for which None is a value.
NOT_GIVEN: Any = object()


class Handle:
    """The base of `NDArray`, for the modules that `NDArray` is itself built from."""

    __slots__ = ("__weakref__", "_device", "_home", "_known", "_mark", "_size", "_small")

    # None for a result that only `_shortcut` has seen. That has instead the scope it was made in.
    _known: Value | None
    _home: Scope
    # The shortcut's notes of the buffer, if the array is whole, small and on the host.
    _small: Buffer | None
    _device: Device
    _size: int
    _mark: Mark | None  # its chunk's, once a trace has needed that

    @property
    def _value(self) -> Value:
        return self._known or locked(self._make_value)

    @_value.setter
    def _value(self, value: Value) -> None:
        self._known, self._small = value, None

    def _make_value(self) -> Value:
        if self._known is not None:  # Another thread came first.
            return self._known
        assert self._small is not None
        view = View.of(self._small, self._device)
        view.chunk.home = self._home
        view.chunk.mark = self._mark
        self._known = self._known or view  # So may a finalizer have.
        return self._known


def optional_dtype(dtype: DTypeLike) -> DType | None:
    return None if dtype is None else check_dtype(dtype)


def device_of(items: Iterable[Any]) -> Device:
    """Return the device of the first array among `items`, or the default."""
    for item in items:
        if isinstance(item, Handle):
            return item._value.device
    return choose_device(None)


def to_value(item: ArrayLike, device: Device | None = None) -> Value:
    """Return an array's value. Host data is copied to `device`."""
    return item._value if isinstance(item, Handle) else upload(item, None, device)


def to_values(items: Sequence[ArrayLike]) -> list[Value]:
    """Return the values of arrays. Host data goes to the device of the arrays among them."""
    return [
        item._value if isinstance(item, Handle) else upload(item, None, device_of(items))
        for item in items
    ]


def to_operands(items: Sequence[ArrayLike]) -> list[Operand]:
    """Like `to_values`, but Python's numbers stay as they are, to promote weakly."""
    device = device_of(items)
    return [item if type(item) in NUMBER_TYPES else to_value(item, device) for item in items]


def upload(data: Any, dtype: DType | None, device: Device | None) -> Value:
    """Copy outside data, which may be nested sequences with arrays in them, to a new array."""
    if holds_array(data):
        # Reading those arrays here would wait for them.
        device = device or device_of(data)
        parts = [
            item._value if isinstance(item, Handle) else upload(item, dtype, device)
            for item in data
        ]
        stacked = dispatch.apply(STACK, parts, {"axis": 0})[0]
        return convert(stacked, dtype, device, copy=False)
    if not isinstance(data, np.ndarray):
        if home := sharing.home_of(data):
            return convert(sharing.copy_of(data, home), dtype, device, copy=False)
        if is_scipy(data):
            return _upload_sparse(data, dtype, choose_device(device))
    host = check_unmasked(data) if isinstance(data, np.ndarray) else np.asarray(data, dtype)
    if dtype is not None and host.dtype.kind not in "biufc":  # as from a table of mixed columns
        host = host.astype(dtype)
    source_dtype, device = check_dtype(host.dtype), choose_device(device)
    dtype = source_dtype if dtype is None else dtype
    if host.size > UNPOOLED_ELEMENTS:
        hold_back(uploading=True)
    if type(device) is Device:
        view = View.new(Type(host.shape, dtype, device))
    elif isinstance(device, Gpu):
        prepare_gpu(device, "array", [dtype])
        view = View.of(card_of(device).pinned(host.shape, dtype), cpu(0))
    else:
        view = View.new(Type(host.shape, dtype, cpu(0)))
    quietly(convert_into, host, out=view.buffer_to_overwrite())
    return view if view.device is device else eager.upload(view, device)


def _upload_sparse(data: Any, dtype: DType | None, device: Device) -> View:
    refuse_sparse_on_gpu(device, "array")
    source_dtype = check_dtype(data.dtype)
    if data.nnz > UNPOOLED_ELEMENTS:
        hold_back(uploading=True)
    contents = quietly(lambda: cast(from_scipy(data), source_dtype if dtype is None else dtype))
    host = device if is_host(device) else cpu(0)
    view = View.new(Type(contents.shape, contents.dtype, host, contents.stype))
    view.chunk.store_sparse(contents)
    return view if host is device else eager.upload(view, device)


def holds_array(data: Any) -> bool:
    if not isinstance(data, list | tuple) or set(map(type, data)).issubset(NUMBER_TYPES):
        return False
    return any(isinstance(item, Handle) or is_masked(item) or holds_array(item) for item in data)


def convert(value: Value, dtype: DType | None, device: Device | None, *, copy: bool) -> Value:
    """Return `value` with this dtype and on this device. None keeps what it has."""
    # A symbol's dtype may be None, which compares equal to float64.
    if dtype is not None and (value.dtype is None or dtype != value.dtype):
        return dispatch.apply(ASTYPE, [value], {"dtype": dtype}, device)[0]
    return dispatch.copy(value, device) if copy or device not in (None, value.device) else value


def to_output(name: str, out: Any, fit: Fit) -> Output:
    """Check the `out=` argument of op `name`."""
    if not isinstance(out, Handle):
        raise TypeError(f"{name}: out must be an array, got {type(out).__name__}")
    return Output(out._value, fit)


def to_integer(item: Any) -> int | Value:
    """Return an integer, or the value of an array that stands for one, without waiting."""
    return item._value if isinstance(item, Handle) else operator.index(item)


def to_shape(shape: ShapeLike) -> tuple[int | Value, ...]:
    try:
        return tuple(map(to_integer, shape if _is_several(shape) else (shape,)))
    except TypeError:
        raise TypeError(f"a shape must be an integer or a tuple of them, got {shape!r}") from None


def to_axes(axes: Any) -> Any:
    """Return an `axis` argument as an attribute: None, one axis, or a tuple of them."""
    if axes is None or type(axes) is int:
        return axes
    if _is_several(axes):
        return tuple(as_integer(axis, "axis") for axis in axes)
    return as_integer(axes, "axis")


def _is_several(integers: Any) -> bool:
    if isinstance(integers, Handle):
        return bool(integers._value.shape)
    return isinstance(integers, Sequence) or (
        isinstance(integers, np.ndarray) and integers.ndim > 0
    )

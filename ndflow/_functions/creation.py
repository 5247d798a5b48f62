"""Making arrays."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from ndflow._convert import (
    NUMBER_TYPES,
    ArrayLike,
    DTypeLike,
    Handle,
    ShapeLike,
    convert,
    optional_dtype,
    to_integer,
    to_operands,
    to_shape,
    to_value,
    upload,
)
from ndflow._ndarray import NDArray, wrap
from ndflow.ops import capture, dispatch
from ndflow.ops.dtypes import check_dtype
from ndflow.ops.families import creation
from ndflow.ops.families.elementwise import FULL, requested_shape, result_type
from ndflow.ops.families.views import BROADCAST_TO
from ndflow.ops.gpu import sharing
from ndflow.ops.shapes import is_fixed
from ndflow.ops.values import Kind, Type, Value
from ndflow.ops.view import View
from ndflow.storage.device import Device, Gpu, choose_device, cpu
from ndflow.storage.pool import DType


def array(obj: ArrayLike, dtype: DTypeLike = None, device: Device | None = None) -> NDArray:
    """Return a new array with the contents that `obj` has now."""
    dtype, device = optional_dtype(dtype), device and choose_device(device)
    if isinstance(obj, Handle):
        return wrap(convert(obj._value, dtype, device, copy=True))
    value = upload(obj, dtype, device)
    # In a loop body, each step must get an array of its own to write to.
    return wrap(dispatch.copy(value) if dispatch.is_capturing() else value)


array.__module__ = "ndflow"  # Pickles refer to it.


def asarray(
    obj: ArrayLike,
    /,
    dtype: DTypeLike = None,
    *,
    device: Device | None = None,
    copy: bool | None = None,
) -> NDArray:
    """Return `obj` if it is a fitting array, and otherwise a new one.

    With `copy=False`, the result shares the memory of a C-contiguous NumPy or GPU array. The
    engine cannot order what other libraries do to that memory, so wait before you touch it.
    """
    dtype = optional_dtype(dtype)
    if isinstance(obj, NDArray):
        # A symbol's dtype may be None, which compares equal to float64.
        has_dtype = dtype is None or (obj.dtype is not None and dtype == obj.dtype)
        fits = has_dtype and device in (None, obj.device)
        if fits and not copy and (obj._value.kind is not Kind.WEAK or copy is False):
            return obj
    elif copy is False and (shared := _share(obj, dtype, device)):
        return wrap(shared)
    if copy is False:
        raise ValueError(
            "asarray: unable to avoid a copy; copy=False takes an ndflow array, or a C-contiguous "
            "NumPy or GPU array, that has the wanted dtype and device"
        )
    return array(obj, dtype, device)


def _share(obj: Any, dtype: DType | None, device: Device | None) -> View | None:
    # A loop's steps would all share it, where plain Python might make it anew.
    writable = not dispatch.is_capturing()
    if home := sharing.home_of(obj):
        shared = sharing.share(obj, home) if device in (None, home) else None
    elif isinstance(obj, np.ndarray) and not isinstance(device := choose_device(device), Gpu):
        fits = obj.flags.c_contiguous and obj.dtype == check_dtype(obj.dtype)
        shared = View.of(obj.view(np.ndarray), device) if fits else None
        writable = writable and obj.flags.writeable
    else:
        return None
    if shared is None or (dtype is not None and shared.dtype != dtype):
        return None
    return shared if writable else shared.with_kind(Kind.READ_ONLY)


def from_dlpack(x: Any, /, *, device: Device | None = None, copy: bool | None = None) -> NDArray:
    """Return another library's array, such as a CuPy array or a PyTorch tensor, as an ndflow one.

    As with `asarray`, it is a copy, unless `copy=False` asks to share memory.
    """
    if not hasattr(x, "__dlpack__"):
        raise TypeError(f"from_dlpack: {type(x).__name__} has no __dlpack__; use nd.array")
    if not (isinstance(x, NDArray) or sharing.home_of(x)):
        x = np.from_dlpack(x)
        device = device or (cpu(0) if isinstance(choose_device(None), Gpu) else None)
    return asarray(x, device=device, copy=copy)


def full(
    shape: ShapeLike,
    fill_value: ArrayLike,
    dtype: DTypeLike = None,
    *,
    device: Device | None = None,
) -> NDArray:
    """Return an array filled with `fill_value`."""
    dtype = optional_dtype(dtype)
    if isinstance(fill_value, Handle):
        value = fill_value._value
        device = choose_device(device or value.device)
        if dtype is None and value.dtype is None:  # It is a symbol's.
            repeated = dispatch.take_view(BROADCAST_TO, value, {"shape": to_shape(shape)})
            return wrap(dispatch.copy(repeated, device))
    else:
        device = choose_device(device)
        # A GPU's kernel takes a number from the host, with no copy.
        is_number = isinstance(device, Gpu) and type(fill_value) in NUMBER_TYPES
        value = upload(fill_value, dtype, cpu(0) if is_number else device)
        if type(fill_value) in NUMBER_TYPES and isinstance(value, View):
            value.chunk.number = fill_value
    attributes = {"shape": to_shape(shape), "dtype": value.dtype if dtype is None else dtype}
    return wrap(dispatch.apply(FULL, [value], attributes, device)[0])


def zeros(shape: ShapeLike, dtype: DTypeLike = None, *, device: Device | None = None) -> NDArray:
    """Return an array of zeros, float64 by default."""
    return full(shape, 0, check_dtype(dtype), device=device)


def ones(shape: ShapeLike, dtype: DTypeLike = None, *, device: Device | None = None) -> NDArray:
    """Return an array of ones, float64 by default."""
    return full(shape, 1, check_dtype(dtype), device=device)


def empty(shape: ShapeLike, dtype: DTypeLike = None, *, device: Device | None = None) -> NDArray:
    """Return an array that takes no memory until it is first used. On a GPU, it is `zeros`."""
    extents: Any = to_shape(shape)
    # A chunk that its first user clears would be cleared on one stream, and read on another.
    is_on_gpu = isinstance(choose_device(device), Gpu)
    if is_on_gpu or dispatch.is_capturing() or any(isinstance(n, Value) for n in extents):
        return zeros(shape, dtype, device=device)
    return wrap(View.new(Type(requested_shape(extents), check_dtype(dtype), choose_device(device))))


def full_like(
    a: ArrayLike, fill_value: ArrayLike, dtype: DTypeLike = None, *, device: Device | None = None
) -> NDArray:
    """Return an array like `a`, filled with `fill_value`. It does not wait for `a`'s shape."""
    shape, model_dtype, model_device, _ = (model := to_value(a)).type
    dtype = model_dtype if dtype is None else check_dtype(dtype)
    device = choose_device(device or model_device)
    if is_fixed(shape) and _is_plain(model):
        return full(shape, fill_value, dtype, device=device)
    result = wrap(dispatch.apply(creation.ZEROS_LIKE, [model], {"dtype": dtype}, device)[0])
    if not (type(fill_value) is int and fill_value == 0):
        result[...] = fill_value
    return result


def _is_plain(model: Value) -> bool:
    """An array like a symbol must be one, to follow its dtype and to have symbols written to it."""
    return model.dtype is not None and not capture.is_symbol(model)


def zeros_like(a: ArrayLike, dtype: DTypeLike = None, *, device: Device | None = None) -> NDArray:
    """Return zeros with the shape, dtype and device of `a`."""
    return full_like(a, 0, dtype, device=device)


def ones_like(a: ArrayLike, dtype: DTypeLike = None, *, device: Device | None = None) -> NDArray:
    """Return ones with the shape, dtype and device of `a`."""
    return full_like(a, 1, dtype, device=device)


def empty_like(a: ArrayLike, dtype: DTypeLike = None, *, device: Device | None = None) -> NDArray:
    """Return an array with the shape, dtype and device of `a`, to be written to."""
    model = wrap(to_value(a))
    if not (is_fixed(model.known_shape) and _is_plain(model._value)):
        return zeros_like(model, dtype, device=device)
    dtype = model.dtype if dtype is None else dtype
    return empty(model.known_shape, dtype, device=device or model.device)


def arange(
    start: Any,
    stop: Any = None,
    step: Any = 1,
    dtype: DTypeLike = None,
    *,
    device: Device | None = None,
) -> NDArray:
    """Count from `start` up to `stop`. A bound may be a 0-d integer array, and causes no wait."""
    bounds = (0, start, step) if stop is None else (start, stop, step)
    arrays = [bound for bound in bounds if isinstance(bound, NDArray)]
    for bound in bounds:
        if not isinstance(bound, NDArray | int | float | np.integer | np.floating):
            raise TypeError(f"arange: start, stop and step must be real numbers, got {bound!r}")
    if dtype is None:
        kinds = (getattr(bound, "dtype", bound) for bound in bounds)
        dtype = np.result_type(np.intp, *(kind for kind in kinds if kind is not None))
    start, stop, step = (_number(bound) for bound in bounds)
    attributes = {"start": start, "stop": stop, "step": step, "dtype": check_dtype(dtype)}
    device = choose_device(device or (arrays[0].device if arrays else None))
    return wrap(dispatch.apply(creation.ARANGE, [], attributes, device)[0])


def _number(bound: Any) -> Any:
    if isinstance(bound, Handle):
        return bound._value
    return bound.item() if isinstance(bound, np.generic) else bound


def linspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: Any = 50,
    endpoint: bool = True,
    *,
    dtype: DTypeLike = None,
    device: Device | None = None,
) -> NDArray:
    """Return `num` evenly spaced numbers from `start` to `stop`."""
    ends = to_operands([start, stop])
    if dtype is None and any(isinstance(end, Value) and end.dtype is None for end in ends):
        raise TypeError("linspace: the dtype of a symbol is unknown; give it one, or pass dtype=")
    promoted = result_type(*map(dispatch.promotable, ends), float)
    placed = dispatch.common_device("linspace", [end for end in ends if isinstance(end, Value)])
    inputs = [dispatch.as_dtype("linspace", end, promoted, placed) for end in ends]
    dtype = promoted if dtype is None else check_dtype(dtype)
    attributes = {"num": to_integer(num), "endpoint": bool(endpoint), "dtype": dtype}
    return wrap(
        dispatch.apply(creation.LINSPACE, inputs, attributes, choose_device(device or placed))[0]
    )


def eye(
    N: Any, M: Any = None, k: int = 0, dtype: DTypeLike = None, *, device: Device | None = None
) -> NDArray:
    """Return a matrix with ones on diagonal `k` and zeros elsewhere."""
    shape = to_shape((N, N if M is None else M))
    attributes = {"shape": shape, "k": operator.index(k), "dtype": check_dtype(dtype)}
    return wrap(dispatch.apply(creation.EYE, [], attributes, choose_device(device))[0])

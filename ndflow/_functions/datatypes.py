"""Questions about dtypes, shapes and the namespace itself. None needs an array's values."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ndflow._convert import NUMBER_TYPES, ArrayLike, DTypeLike, holds_array
from ndflow._ndarray import NDArray, known_dtype, to_array, to_arrays, wrap
from ndflow.ops import dispatch
from ndflow.ops.autograd.shapes import MOST_AXES
from ndflow.ops.shapes import Axes, FixedShape, check_axes
from ndflow.ops.values import IMMUTABLE, Kind
from ndflow.storage.device import Device, choose_device, devices
from ndflow.storage.pool import DType

__all__ = [
    "__array_namespace_info__",
    "can_cast",
    "finfo",
    "iinfo",
    "iscomplexobj",
    "isscalar",
    "ndim",
    "result_type",
    "shape",
    "size",
]


def _for_numpy(item: Any) -> Any:
    """Replace an array by its dtype, and a placeholder for a Python number by such a number."""
    if not isinstance(item, NDArray):
        return item
    dtype = known_dtype(item)
    return dtype.type().item() if item._value.kind is Kind.WEAK else dtype


def result_type(*arrays_and_dtypes: Any) -> DType:
    """Return the dtype that arrays, dtypes and Python numbers promote to."""
    return np.result_type(*map(_for_numpy, arrays_and_dtypes))


def can_cast(from_: Any, to: DTypeLike, casting: Any = "safe") -> bool:
    """Tell whether a dtype, or an array's, converts to another under the rule `casting`."""
    return np.can_cast(known_dtype(from_) if isinstance(from_, NDArray) else from_, to, casting)


def finfo(dtype: DTypeLike) -> np.finfo[Any]:
    """Return the limits of a floating-point dtype, or of an array's."""
    return np.finfo(known_dtype(dtype) if isinstance(dtype, NDArray) else dtype)


def iinfo(int_type: DTypeLike) -> np.iinfo[Any]:
    """Return the limits of an integer dtype, or of an array's."""
    return np.iinfo(known_dtype(int_type) if isinstance(int_type, NDArray) else int_type)


def _described(a: ArrayLike) -> Any:
    """Return an array of either library: host data need not be copied to be measured."""
    return to_array(a) if isinstance(a, NDArray) or holds_array(a) else np.asarray(a)


def iscomplexobj(x: ArrayLike) -> bool:
    """Tell whether the dtype is complex."""
    return known_dtype(_described(x)).kind == "c"


def isscalar(element: Any) -> bool:
    """Tell whether this is a scalar to NumPy, or the immutable 0-d array that stands for one."""
    return (
        element._value.kind in IMMUTABLE if isinstance(element, NDArray) else np.isscalar(element)
    )


def ndim(a: ArrayLike) -> int:
    """Return the number of axes."""
    return int(_described(a).ndim)


def shape(a: ArrayLike) -> FixedShape:
    """Return `a.shape`, which waits while it depends on data."""
    return tuple(_described(a).shape)


def size(a: ArrayLike, axis: Axes = None) -> Any:
    """Return the number of elements, in all or along axes. It waits as `shape` does."""
    array = _described(a)
    if axis is None:
        return array.size
    return math.prod(array.shape[each] for each in check_axes(axis, array.ndim))


def promoted(*items: ArrayLike) -> list[NDArray]:
    """Return arrays of one dtype, on one device. Python's numbers promote weakly."""
    arrays = to_arrays(*(0 if type(item) in NUMBER_TYPES else item for item in items))
    pairs = zip(items, arrays, strict=True)
    operands = [x if type(x) in (NDArray, *NUMBER_TYPES) else y for x, y in pairs]
    dtype, device = result_type(*operands), arrays[0].device
    values = (x._value if isinstance(x, NDArray) else x for x in operands)
    converted = (wrap(dispatch.as_dtype("convert", x, dtype, device)) for x in values)
    return [array.astype(dtype, copy=False) for array in converted]


def inexact(a: ArrayLike) -> NDArray:
    """Return an array of floats or complex numbers. Bools and integers become float64."""
    array = to_array(a)
    return array if known_dtype(array).kind in "fc" else array.astype(float)


class __array_namespace_info__:
    """The inspection API of the Array API standard. Every device has every dtype."""

    def capabilities(self) -> dict[str, bool | int]:
        """Return what the standard leaves optional."""
        return {
            "boolean indexing": True,
            "data-dependent shapes": True,
            "max dimensions": MOST_AXES,
        }

    def default_device(self) -> Device:
        """Return the device that new arrays go to."""
        return choose_device(None)

    def devices(self) -> list[Device]:
        """Return `nd.devices()`."""
        return devices()

    def default_dtypes(self, *, device: Device | None = None) -> dict[str, DType]:
        """Return the default dtype of each kind."""
        choose_device(device)
        return dict(np.__array_namespace_info__().default_dtypes())  # type: ignore[arg-type]

    def dtypes(self, *, device: Device | None = None, kind: Any = None) -> dict[str, DType]:
        """Return the standard's dtypes by name: all, or those of a kind as in `isdtype`."""
        choose_device(device)
        return dict(np.__array_namespace_info__().dtypes(kind=kind))

"""The array type. NumPy's methods are here; operators, waits and gradients are inherited."""

from __future__ import annotations

import contextlib
import operator
import sys
from collections.abc import Collection, Iterator, Sequence
from types import ModuleType
from typing import Any, cast

import numpy as np

from ndflow import _indexing, _protocols
from ndflow._convert import (
    ArrayLike,
    DTypeLike,
    ShapeLike,
    convert,
    optional_dtype,
    to_axes,
    to_operands,
    to_output,
    to_shape,
    to_values,
)
from ndflow._leaves import Differentiable
from ndflow.ops import dispatch
from ndflow.ops.capture import memory_of
from ndflow.ops.dtypes import UnsupportedDtype, check_dtype
from ndflow.ops.families import ordering, reductions, views
from ndflow.ops.families.elementwise import UFUNCS
from ndflow.ops.families.indexing import SCATTER_ADD
from ndflow.ops.gradients import nd
from ndflow.ops.registry import ElementwiseOp, Op, ViewOp, WriteOp
from ndflow.ops.shapes import Axes
from ndflow.ops.sparse.kernels import TOSTYPE
from ndflow.ops.values import IMMUTABLE, Kind, Value
from ndflow.storage.device import Device, choose_device
from ndflow.storage.pool import DType

_API_VERSIONS = "2021.12", "2022.12", "2023.12", "2024.12"


class NDArray(Differentiable):
    """An n-dimensional array with NumPy's semantics, whose operations return at once.

    Make one with `ndflow.array`, `ndflow.zeros` and their kin. It hashes by identity. Its methods
    mean what NumPy's do.
    """

    __module__ = "ndflow"
    __slots__ = ()

    def __init__(self, *arguments: Any, **named: Any) -> None:
        raise TypeError("NDArray cannot be called; make an array with nd.array or nd.zeros")

    @property
    def dtype(self) -> DType:
        return self._value.dtype

    @property
    def itemsize(self) -> int:
        return known_dtype(self).itemsize

    @property
    def nbytes(self) -> Any:
        return self.size * self.itemsize

    @property
    def device(self) -> Device:
        return self._value.device

    @property
    def stype(self) -> str:
        """The storage type: "default", which is dense, "csr" or "row_sparse"."""
        return self._value.stype

    def _apply(self, op: Op, /, *others: ArrayLike, **attributes: Any) -> NDArray:
        """Call a private op, for a gradient rule. A write op writes to this array."""
        if isinstance(op, ViewOp):
            return view(op, self, **attributes)
        if isinstance(op, WriteOp):
            dispatch.write(op, self._value, to_values([self, *others])[1:], attributes)
            return self
        return compute(op, [self, *others], **attributes)

    def __getitem__(self, index: Any) -> NDArray:
        return wrap(_indexing.read(self._value, index))

    def __setitem__(self, index: Any, value: ArrayLike) -> None:
        _indexing.write(self._value, index, value)

    def fill(self, value: ArrayLike) -> None:
        self[...] = value

    def _add_at(self, indices: Any, b: ArrayLike, /) -> None:
        """Like `a[indices] += b`, but an index that is repeated adds each time."""
        if not isinstance(self, NDArray):
            raise TypeError(
                f"add.at: the target must be an ndflow array, got {type(self).__name__}"
            )
        key, arrays = _indexing._parse(indices, self.device)
        addend = to_arrays(self, b)[1]._value
        # Which elements were written must still be known afterwards.
        arrays = [dispatch.copy(a) if memory_of(a) is memory_of(self._value) else a for a in arrays]
        dispatch.write(SCATTER_ADD, self._value, [addend, *arrays], {"key": key})

    def __iter__(self) -> Iterator[NDArray]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, item: ArrayLike) -> bool:
        return bool(apply_elementwise(UFUNCS[np.equal], [self, item]).any())

    # Copies.

    def copy(self) -> NDArray:
        return self._converted(None, None, copy=True)

    def astype(self, dtype: DTypeLike, *, copy: bool = True) -> NDArray:
        return self._converted(check_dtype(dtype), None, copy=copy)

    def to_device(self, device: Device, *, stream: None = None) -> NDArray:
        """Return a copy on `device`, or this array if it is there already."""
        if stream is not None:
            raise ValueError("to_device: ndflow chooses the stream itself; leave stream as None")
        return self._converted(None, choose_device(device), copy=False)

    def tostype(self, stype: str) -> NDArray:
        """Return a copy with the storage type "default", "csr" or "row_sparse"."""
        return compute(TOSTYPE, [self], stype=stype)

    def flatten(self) -> NDArray:
        return wrap(dispatch.copy(self._value)).reshape(-1)

    def __copy__(self) -> NDArray:
        return self.copy()

    def __deepcopy__(self, memo: dict[int, Any]) -> NDArray:
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the values, by way of public names alone, so that later versions can load them."""
        array = sys.modules["ndflow"].array  # It is built on this class.
        if self._value.kind in IMMUTABLE:
            return operator.getitem, (array(self), ())
        return array, (self.asnumpy(), None, self.device)

    def _converted(self, dtype: DType | None, device: Device | None, *, copy: bool) -> NDArray:
        value = convert(self._value, dtype, device, copy=copy)
        if value is self._value:
            return self
        return wrap(value.with_kind(Kind.SCALAR) if self._value.kind in IMMUTABLE else value)

    # Views.

    @property
    def T(self) -> NDArray:
        return self.transpose()

    @property
    def mT(self) -> NDArray:
        return self.swapaxes(-1, -2)

    def reshape(self, *shape: ShapeLike) -> NDArray:
        return view(views.RESHAPE, self, shape=to_shape(shape[0] if len(shape) == 1 else shape))

    def ravel(self) -> NDArray:
        return self.reshape(-1) if self._value.is_contiguous() else self.flatten()

    def transpose(self, *axes: Any) -> NDArray:
        order = axes[0] if len(axes) == 1 and not isinstance(axes[0], int) else axes or None
        return view(views.TRANSPOSE, self, axes=to_axes(order))

    def swapaxes(self, axis1: int, axis2: int) -> NDArray:
        return view(views.SWAPAXES, self, first=axis1, second=axis2)

    def squeeze(self, axis: Axes = None) -> NDArray:
        return view(views.SQUEEZE, self, axis=to_axes(axis))

    # Reductions.

    def sum(
        self,
        axis: Axes = None,
        dtype: DTypeLike = None,
        out: NDArray | None = None,
        keepdims: bool = False,
    ) -> NDArray:
        return self._reduce(reductions.SUM, axis, out, keepdims, dtype=optional_dtype(dtype))

    def prod(
        self,
        axis: Axes = None,
        dtype: DTypeLike = None,
        out: NDArray | None = None,
        keepdims: bool = False,
    ) -> NDArray:
        return self._reduce(reductions.PROD, axis, out, keepdims, dtype=optional_dtype(dtype))

    def mean(
        self,
        axis: Axes = None,
        dtype: DTypeLike = None,
        out: NDArray | None = None,
        keepdims: bool = False,
    ) -> NDArray:
        return self._reduce(reductions.MEAN, axis, out, keepdims, dtype=optional_dtype(dtype))

    def var(
        self,
        axis: Axes = None,
        dtype: DTypeLike = None,
        out: NDArray | None = None,
        ddof: float = 0,
        keepdims: bool = False,
    ) -> NDArray:
        dtype = optional_dtype(dtype)
        return self._reduce(reductions.VAR, axis, out, keepdims, dtype=dtype, ddof=ddof)

    def std(
        self,
        axis: Axes = None,
        dtype: DTypeLike = None,
        out: NDArray | None = None,
        ddof: float = 0,
        keepdims: bool = False,
    ) -> NDArray:
        dtype = optional_dtype(dtype)
        return self._reduce(reductions.STD, axis, out, keepdims, dtype=dtype, ddof=ddof)

    def max(self, axis: Axes = None, out: NDArray | None = None, keepdims: bool = False) -> NDArray:
        return self._reduce(reductions.MAX, axis, out, keepdims)

    def min(self, axis: Axes = None, out: NDArray | None = None, keepdims: bool = False) -> NDArray:
        return self._reduce(reductions.MIN, axis, out, keepdims)

    def any(self, axis: Axes = None, out: NDArray | None = None, keepdims: bool = False) -> NDArray:
        return self._reduce(reductions.ANY, axis, out, keepdims)

    def all(self, axis: Axes = None, out: NDArray | None = None, keepdims: bool = False) -> NDArray:
        return self._reduce(reductions.ALL, axis, out, keepdims)

    def argmax(
        self, axis: int | None = None, out: NDArray | None = None, *, keepdims: bool = False
    ) -> NDArray:
        return self._reduce(reductions.ARGMAX, axis, out, keepdims)

    def argmin(
        self, axis: int | None = None, out: NDArray | None = None, *, keepdims: bool = False
    ) -> NDArray:
        return self._reduce(reductions.ARGMIN, axis, out, keepdims)

    def cumsum(
        self, axis: int | None = None, dtype: DTypeLike = None, out: NDArray | None = None
    ) -> NDArray:
        return compute(reductions.CUMSUM, [self], out, axis=axis, dtype=optional_dtype(dtype))

    def _reduce(
        self, op: Op, axis: Axes, out: NDArray | None, keepdims: bool, **others: Any
    ) -> NDArray:
        return compute(op, [self], out, axis=to_axes(axis), keepdims=bool(keepdims), **others)

    # Order.

    def sort(self, axis: int = -1, kind: str | None = None, *, stable: bool | None = None) -> None:
        """Sort in place."""
        compute(ordering.SORT, [self], self, axis=axis, kind=kind, stable=stable)

    def argsort(
        self, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None
    ) -> NDArray:
        flat = axis is None or self.known_shape == ()
        source, axis = (self.reshape(-1), axis or -1) if flat else (self, axis)
        return compute(ordering.ARGSORT, [source], axis=axis, kind=kind, stable=stable)

    # Functions of the namespace, which is built on this class.

    @property
    def real(self) -> NDArray:
        return cast(NDArray, nd.real(self))

    @property
    def imag(self) -> NDArray:
        return cast(NDArray, nd.imag(self))

    def conj(self) -> NDArray:
        is_real = self.dtype is not None and self.dtype.kind != "c"
        return self if is_real else apply_elementwise(UFUNCS[np.conjugate], [self])

    conjugate = conj

    def clip(
        self, min: ArrayLike = None, max: ArrayLike = None, out: NDArray | None = None
    ) -> NDArray:
        return cast(NDArray, nd.clip(self, min, max, out))

    def round(self, decimals: int = 0, out: NDArray | None = None) -> NDArray:
        return cast(NDArray, nd.round(self, decimals, out))

    def dot(self, b: ArrayLike) -> NDArray:
        return cast(NDArray, nd.dot(self, b))

    def cumprod(self, axis: int | None = None, dtype: DTypeLike = None) -> NDArray:
        return cast(NDArray, nd.cumprod(self, axis, dtype))

    def diagonal(self, offset: int = 0, axis1: int = 0, axis2: int = 1) -> NDArray:
        return cast(NDArray, nd.diagonal(self, offset, axis1, axis2))

    def trace(
        self, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: DTypeLike = None
    ) -> NDArray:
        return cast(NDArray, nd.trace(self, offset, axis1, axis2, dtype))

    def nonzero(self) -> tuple[NDArray, ...]:
        return tuple(nd.nonzero(self))

    def repeat(self, repeats: ArrayLike, axis: int | None = None) -> NDArray:
        return cast(NDArray, nd.repeat(self, repeats, axis))

    def searchsorted(self, v: ArrayLike, side: str = "left", sorter: ArrayLike = None) -> NDArray:
        return cast(NDArray, nd.searchsorted(self, v, side, sorter))

    def take(
        self, indices: ArrayLike, axis: int | None = None, out: NDArray | None = None
    ) -> NDArray:
        return cast(NDArray, nd.take(self, indices, axis, out))

    # Protocols.

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        """Return `ndflow`, which follows the Array API standard."""
        if api_version not in (None, *_API_VERSIONS):
            raise ValueError(f"ndflow has the Array API's {_API_VERSIONS}, not {api_version!r}")
        return sys.modules["ndflow"]

    def __array_function__(
        self, function: Any, types: Collection[type], arguments: Any, named: Any
    ) -> Any:
        """Keep `np.concatenate([x, y])` asynchronous. What ndflow lacks, NumPy does on copies."""
        if not all(issubclass(kind, NDArray | np.ndarray) for kind in types):
            return NotImplemented
        return _protocols.call(function, types, arguments, named)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **named: Any) -> Any:
        """Likewise for `np.exp(x)` and `host + x`."""
        types, out = list(map(type, inputs)), named.get("out", (None,))[0]
        if _protocols.are_plain(types) and named.keys() <= {"out"}:
            with contextlib.suppress(UnsupportedDtype):
                if method == "__call__" and ufunc in UFUNCS and isinstance(out, NDArray | None):
                    return apply_elementwise(UFUNCS[ufunc], inputs, out)
                if method == "at" and ufunc is np.add and isinstance(inputs[0], NDArray):
                    return NDArray._add_at(*inputs)
        if method == "__call__":
            single = {"out": out} if out is not None and ufunc.nout == 1 else {}
            return _protocols.call(ufunc, types, inputs, named | single)
        written, name = inputs[:1] if method == "at" else (), f"{ufunc.__name__}.{method}"
        return _protocols.call_on_copies(getattr(ufunc, method), name, inputs, named, written)


wrap = NDArray._wrap


def compute(
    op: Op, inputs: Sequence[ArrayLike], out: NDArray | None = None, **attributes: Any
) -> NDArray:
    """Call an op that has one result."""
    if out is None:
        return wrap(dispatch.apply(op, to_values(inputs), attributes)[0])
    dispatch.apply_into(op, to_values(inputs), attributes, None, to_output(op.name, out, "exact"))
    return out


def view(op: ViewOp, source: ArrayLike, /, **attributes: Any) -> NDArray:
    return wrap(dispatch.take_view(op, to_values([source])[0], attributes))


def apply_elementwise(
    op: ElementwiseOp, inputs: Sequence[ArrayLike], out: NDArray | None = None
) -> NDArray:
    operands = to_operands(inputs)
    if out is None:
        return wrap(dispatch.apply_elementwise(op, operands))
    dispatch.apply_elementwise(op, operands, to_output(op.name, out, "broadcast"))
    return out


def to_array(item: ArrayLike) -> NDArray:
    is_ready = isinstance(item, NDArray) and item._value.kind is not Kind.WEAK
    return cast(NDArray, item) if is_ready else to_arrays(item)[0]


def to_arrays(*items: ArrayLike) -> list[NDArray]:
    """Host data goes to the device of the arrays among `items`.

    A Python number stops promoting weakly, and so does a placeholder for one.
    """
    values = to_values(items)

    def array(item: ArrayLike, value: Value) -> NDArray:
        if value.kind is Kind.WEAK:
            device = dispatch.common_device("convert", values)
            placed = dispatch.as_dtype("convert", value, value.dtype, device)
            return wrap(placed.with_kind(Kind.SCALAR))
        return item if isinstance(item, NDArray) else wrap(value)

    return list(map(array, items, values))


def scalar_if_0d(array: NDArray) -> NDArray:
    return array[()] if array.known_shape == () else array


def known_dtype(array: NDArray) -> DType:
    if array.dtype is None:
        raise TypeError("this function needs the dtype of its input; give nd.symbol a dtype")
    return array.dtype


def read_only(array: NDArray) -> NDArray:
    """Guard a copy that in NumPy would be a view, so that no write to it is silently lost."""
    value = array._value
    return array if value.kind in IMMUTABLE else wrap(value.with_kind(Kind.READ_ONLY))

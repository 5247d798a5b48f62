"""The array type. NumPy's methods are here; operators, waits and gradients are inherited."""

from __future__ import annotations

import operator
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ndflow import _indexing
from ndflow._convert import (
    ArrayLike,
    DTypeLike,
    Handle,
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
from ndflow.ops.dtypes import check_dtype
from ndflow.ops.families import ordering, reductions, views
from ndflow.ops.families.elementwise import UFUNCS
from ndflow.ops.families.products import MATMUL
from ndflow.ops.registry import ElementwiseOp, Op, ViewOp, WriteOp
from ndflow.ops.shapes import Axes
from ndflow.ops.sparse.kernels import TOSTYPE
from ndflow.ops.values import IMMUTABLE, Kind
from ndflow.storage.device import Device, choose_device
from ndflow.storage.pool import DType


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

    def __iter__(self) -> Iterator[NDArray]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, item: ArrayLike) -> bool:
        return bool(apply_elementwise(UFUNCS[np.equal], [self, item]).any())

    # Copies.

    def copy(self) -> NDArray:
        return self._converted(None, None, copy=True)

    def astype(self, dtype: DTypeLike, *, copy: bool = True) -> NDArray:
        return self._converted(check_dtype(dtype), None, copy=copy)

    def to_device(self, device: Device) -> NDArray:
        """Return a copy on `device`, or this array if it is there already."""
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

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **named: Any) -> Any:
        """Keep `np.exp(x)` and `host + x` asynchronous. What ndflow lacks, NumPy does on copies."""
        outs = named.get("out", ())
        ours = [isinstance(out, Handle) for out in outs]
        supported = method == "__call__" and (ufunc in UFUNCS or ufunc is np.matmul)
        if supported and named.keys() <= {"out"} and False not in ours:
            out = outs[0] if outs else None
            if ufunc is np.matmul:
                return compute(MATMUL, inputs, out)
            return apply_elementwise(UFUNCS[ufunc], inputs, out)
        if True in ours or (method == "at" and isinstance(inputs[0], Handle)):
            return NotImplemented  # NumPy would write to a copy.
        if not outs:  # With an output on the host, the wait is plainly wanted.
            message = f"ndflow has no such form of {ufunc.__name__}, so NumPy waited for the array"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        named = {name: _on_host(item) for name, item in named.items()}
        return getattr(ufunc, method)(*map(_on_host, inputs), **named)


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


def _on_host(item: Any) -> Any:
    return np.asarray(item) if isinstance(item, NDArray) else item

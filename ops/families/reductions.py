"""Reductions along axes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ndflow.ops.inference import Known, forward
from ndflow.ops.registry import Op
from ndflow.ops.shapes import Axes, Extents, check_axes, check_axis, size_of
from ndflow.storage.pool import Buffer, DType


def _dtype_rule(function: Callable[..., Any]) -> Callable[..., DType]:
    """Ask NumPy what `function` returns for a dtype."""

    @functools.cache
    def probe(source: DType, requested: tuple[DType, ...]) -> DType:
        named = {"dtype": requested[0]} if requested else {}
        return np.asarray(function(np.ones(1, source), **named)).dtype

    return lambda source, dtype=None, **others: probe(source, () if dtype is None else (dtype,))


def _reduction(
    name: str,
    kernel: Callable[..., Any] | None = None,
    *,
    has_identity: bool = True,
    one_axis: bool = False,
) -> Op:
    def shape(
        inputs: Known, outputs: Known, *, axis: Axes, keepdims: bool, **others: Any
    ) -> tuple[Known, Known]:
        (source,) = inputs
        if source is None:
            return inputs, [() if axis is None and not keepdims else None]
        if one_axis and axis is not None:
            axis = check_axis(axis, len(source))
        reduced = check_axes(axis, len(source))
        if not has_identity and any(source[position] == 0 for position in reduced):
            raise ValueError(f"an array of shape {source} has no elements along axis {axis}")
        extents = [1 if i in reduced else extent for i, extent in enumerate(source)]
        return inputs, [tuple(n for i, n in enumerate(extents) if keepdims or i not in reduced)]

    function = getattr(np, name)
    return Op(name, kernel or function, shape, forward(_dtype_rule(function)), returns_scalar=True)


def _average(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a mean, variance or deviation. With too few elements, it is NaN or infinite as in
    NumPy, but gives no warning, which nobody could tie to a line of their program."""

    def kernel(source: Buffer, *, axis: Axes, **attributes: Any) -> Any:
        reduced = check_axes(axis, source.ndim)
        count = math.prod(source.shape[position] for position in reduced)
        if count > max(attributes.get("ddof", 0), 0):
            return function(source, axis=axis, **attributes)
        attributes.pop("ddof", None)
        if count == 0:
            shape = [1 if position in reduced else n for position, n in enumerate(source.shape)]
            source = np.zeros(shape, source.dtype)
        result = np.asarray(function(source, axis=axis, **attributes))
        return np.asarray(result / 0.0).astype(result.dtype)

    return kernel


def _cumulative_shape(source: Extents, *, axis: int | None, dtype: DType | None) -> Extents:
    if axis is None:
        return (size_of(source),)
    source = source or (1,)
    check_axis(axis, len(source))
    return source


# The ufuncs' own methods skip NumPy's Python wrappers.
SUM = _reduction("sum", np.add.reduce)
PROD = _reduction("prod", np.multiply.reduce)
MAX = _reduction("max", np.maximum.reduce, has_identity=False)
MIN = _reduction("min", np.minimum.reduce, has_identity=False)
ANY = _reduction("any")
ALL = _reduction("all")
ARGMAX = _reduction("argmax", has_identity=False, one_axis=True)
ARGMIN = _reduction("argmin", has_identity=False, one_axis=True)
MEAN = _reduction("mean", _average(np.mean))
VAR = _reduction("var", _average(np.var))
STD = _reduction("std", _average(np.std))
CUMSUM = Op(
    "cumsum",
    np.cumsum,
    forward(_cumulative_shape),
    forward(_dtype_rule(np.cumsum)),
    fills_out=True,
)

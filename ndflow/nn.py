"""Functions for neural networks.

They are made of public ops, so they can be differentiated. Large inputs overflow neither
them nor their gradients. Except in `relu`, integers and bools become float64.
"""

from __future__ import annotations

import math

import numpy as np

from ndflow._convert import ArrayLike
from ndflow._functions.creation import asarray, full_like
from ndflow._functions.elementwise import exp, log, maximum, minimum, sqrt, where
from ndflow._functions.shaping import concat
from ndflow._ndarray import NDArray
from ndflow.ops.shapes import as_integer, check_axis

__all__ = ["gelu", "layer_norm", "log_softmax", "relu", "sigmoid", "softmax"]

# Beyond this, `gelu` is exactly 0 or x in every dtype.
_SATURATED = 32


def sigmoid(x: ArrayLike) -> NDArray:
    """Return 1 / (1 + exp(-x))."""
    x = _floats("sigmoid", x)
    is_negative = x < 0
    small = exp(where(is_negative, x, -x))  # Not `abs`, whose gradient at 0 is 0.
    return asarray(where(is_negative, small, 1) / (1 + small))


def relu(x: ArrayLike) -> NDArray:
    """Return x where it is positive, and else 0. The gradient at 0 is 0."""
    x = _reals("relu", x)
    return asarray(where(x <= 0, 0, x))


def gelu(x: ArrayLike) -> NDArray:
    """Return the tanh form of GELU: x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3)))."""
    x = _floats("gelu", x)
    x = where(x < -_SATURATED, -_SATURATED, x)  # Not `maximum`, whose gradient hides a NaN.
    bounded = minimum(x, _SATURATED)
    return asarray(x * sigmoid(math.sqrt(8 / math.pi) * bounded * (1 + 0.044715 * bounded**2)))


def softmax(x: ArrayLike, axis: int = -1) -> NDArray:
    """Return exp(x), scaled to add up to 1 along `axis`. An element of -inf gets 0."""
    weights = exp(_shifted("softmax", x, axis))
    return weights / weights.sum(axis, keepdims=True)


def log_softmax(x: ArrayLike, axis: int = -1) -> NDArray:
    """Return the logarithm of `softmax`, which is finite even where that rounds to 0."""
    shifted = _shifted("log_softmax", x, axis)
    return shifted - log(exp(shifted).sum(axis, keepdims=True))


def layer_norm(
    x: ArrayLike,
    weight: ArrayLike = None,
    bias: ArrayLike = None,
    *,
    axis: int = -1,
    eps: float = 1e-5,
) -> NDArray:
    """Return (x - mean) / sqrt(variance + eps) along `axis`, times `weight`, plus `bias`.

    If they are vectors, those two lie along `axis` too.
    """
    x = _floats("layer_norm", x)
    centred = x - x.mean(as_integer(axis, "layer_norm: axis"), keepdims=True)
    # The result does not depend on this unit, in which no square overflows.
    unit = maximum(_greatest(abs(centred.detach()), axis), 1)
    scaled = centred / unit
    result = scaled / sqrt((scaled**2).mean(axis, keepdims=True) + eps / unit / unit)
    result = result if weight is None else result * _along(weight, axis, result)
    return asarray(result if bias is None else result + _along(bias, axis, result))


def _along(given: ArrayLike, axis: int, x: NDArray) -> ArrayLike:
    if axis == -1 or isinstance(given, int | float) or (array := asarray(given)).ndim != 1:
        return given
    return array[(..., *[None] * (x.ndim - 1 - axis % x.ndim))]


def _reals(name: str, x: ArrayLike) -> NDArray:
    array = asarray(x)
    if array.dtype is not None and array.dtype.kind == "c":
        raise TypeError(f"{name}: expected real numbers, got {array.dtype}")
    return array


def _floats(name: str, x: ArrayLike) -> NDArray:
    array = _reals(name, x)
    if array.dtype is None:  # Whichever it turns out to be, this promotes it in the same way.
        return array * 1.0
    return array if array.dtype.kind == "f" else array.astype(np.float64)


def _shifted(name: str, x: ArrayLike, axis: int) -> NDArray:
    """Subtract the maximum, which changes no softmax and so needs no gradient."""
    x = _floats(name, x)
    return asarray(x - _greatest(x.detach(), as_integer(axis, f"{name}: axis")))


def _greatest(x: NDArray, axis: int) -> NDArray:
    """Return the maximum along an axis that may have no elements."""
    shape = x.known_shape
    if shape is None or not shape[check_axis(axis, len(shape))]:
        x = concat([x, full_like(x.sum(axis, keepdims=True), -math.inf)], axis)
    return x.max(axis, keepdims=True)

"""Functions for neural networks.

They are made of public ops, so they can be differentiated. Large inputs overflow neither
the activations nor their gradients. Except in `relu`, those make float64 of integers and bools.
"""

from __future__ import annotations

import math
from typing import Literal

import numpy as np

from ndflow._convert import ArrayLike, device_of
from ndflow._functions.classes import embedding, integers, one_hot, pick, top_k
from ndflow._functions.creation import asarray, full_like
from ndflow._functions.elementwise import exp, expm1, log, log1p, maximum, minimum, sqrt, where
from ndflow._functions.images import avg_pool2d, conv2d, max_pool2d
from ndflow._functions.precision import narrowed, widened
from ndflow._functions.shaping import concat, moveaxis
from ndflow._ndarray import NDArray
from ndflow.ops.families.like import extent_of
from ndflow.ops.shapes import as_integer, check_axis, compatible, is_fixed

__all__ = [
    "avg_pool2d",
    "batch_norm",
    "conv2d",
    "cross_entropy",
    "elu",
    "embedding",
    "gelu",
    "layer_norm",
    "leaky_relu",
    "log_softmax",
    "max_pool2d",
    "one_hot",
    "relu",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "top_k",
]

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


def leaky_relu(x: ArrayLike, slope: float = 0.01) -> NDArray:
    """Return x where it is positive, and else `slope * x`."""
    x = _floats("leaky_relu", x)
    return asarray(where(x > 0, x, slope * x))


def elu(x: ArrayLike, alpha: float = 1.0) -> NDArray:
    """Return x where it is positive, and else `alpha * (exp(x) - 1)`."""
    x = _floats("elu", x)
    return asarray(where(x > 0, x, alpha * expm1(where(x > 0, 0, x))))


def softplus(x: ArrayLike) -> NDArray:
    """Return log(1 + exp(x))."""
    x = _floats("softplus", x)
    is_negative = x < 0
    return asarray(where(is_negative, 0, x) + log1p(exp(where(is_negative, x, -x))))


def silu(x: ArrayLike) -> NDArray:
    """Return x * sigmoid(x)."""
    x = _floats("silu", x)
    return asarray(where(x == -math.inf, 0, x) * sigmoid(x))


def gelu(x: ArrayLike) -> NDArray:
    """Return the tanh form of GELU: x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3)))."""
    x = _floats("gelu", x)
    x = where(x < -_SATURATED, -_SATURATED, x)  # Not `maximum`, whose gradient hides a NaN.
    bounded = minimum(x, _SATURATED)
    return asarray(x * sigmoid(math.sqrt(8 / math.pi) * bounded * (1 + 0.044715 * bounded**2)))


def softmax(x: ArrayLike, axis: int = -1) -> NDArray:
    """Return exp(x), scaled to add up to 1 along `axis`. An element of -inf gets 0."""
    x = _floats("softmax", x)
    weights = exp(_shifted("softmax", x, axis))
    return narrowed(weights / weights.sum(axis, keepdims=True), x)


def log_softmax(x: ArrayLike, axis: int = -1) -> NDArray:
    """Return the logarithm of `softmax`, which is finite even where that rounds to 0."""
    x = _floats("log_softmax", x)
    shifted = _shifted("log_softmax", x, axis)
    return narrowed(shifted - log(exp(shifted).sum(axis, keepdims=True)), x)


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
    x = widened(given := _floats("layer_norm", x))
    centred = x - x.mean(as_integer(axis, "layer_norm: axis"), keepdims=True)
    # The result does not depend on this unit, in which no square overflows.
    unit = maximum(_greatest(abs(centred.detach()), axis), 1)
    scaled = centred / unit
    result = scaled / sqrt((scaled**2).mean(axis, keepdims=True) + eps / unit / unit)
    result = narrowed(result, given)
    result = result if weight is None else result * _along(weight, axis, result)
    return asarray(result if bias is None else result + _along(bias, axis, result))


def batch_norm(
    x: ArrayLike,
    running_mean: NDArray | None = None,
    running_var: NDArray | None = None,
    weight: ArrayLike = None,
    bias: ArrayLike = None,
    *,
    training: bool = False,
    momentum: float = 0.1,
    axis: int = 1,
    eps: float = 1e-5,
) -> NDArray:
    """Normalise each channel along `axis` by its running statistics, then scale and shift it.

    In `training` it uses the batch's own, and moves the running ones towards them, in place.
    """
    device = device_of([x, running_mean, running_var, weight, bias])
    given = _floats("batch_norm", asarray(x, device=device))
    x, axis = widened(given), as_integer(axis, "batch_norm: axis")
    channels = x.known_shape and x.known_shape[check_axis(axis, x.ndim)]
    for item in running_mean, running_var, weight, bias:
        shape = item.known_shape if isinstance(item, NDArray) else np.asarray(item).shape
        if shape and not compatible(shape, (channels or None,)):
            raise ValueError(
                f"batch_norm: x has {channels} channels, but a vector has shape {shape}"
            )
    if training:
        mean, variance = _batch_statistics(x, axis, (running_mean, running_var), momentum)
    elif running_mean is None or running_var is None:
        raise TypeError("batch_norm: pass running_mean and running_var, or training=True")
    else:
        mean, variance = running_mean, running_var
    result = (x - _along(mean, axis, x)) / (_along(variance, axis, x) + eps) ** 0.5
    result = narrowed(result, given)
    result = result if weight is None else result * _along(weight, axis, x)
    return asarray(result if bias is None else result + _along(bias, axis, x))


def _batch_statistics(
    x: NDArray, axis: int, running: tuple[NDArray | None, NDArray | None], momentum: float
) -> tuple[NDArray, NDArray]:
    """Return each channel's mean and variance, and move the running ones towards them."""
    if not all(item is None or isinstance(item, NDArray) for item in running):
        raise TypeError("batch_norm: running statistics are updated, so pass nd.array(x)")
    others = tuple(i for i in range(x.ndim) if i != axis % x.ndim)
    count = math.prod(extent_of(x, other) for other in others)
    if isinstance(count, int) and count < 2:
        raise ValueError(
            f"batch_norm: training needs two values a channel, got shape {x.known_shape}"
        )
    mean = x.mean(others)
    variance = ((x - _along(mean, axis, x)) ** 2).mean(others)
    unbiased = variance.detach() * (count / (count - (count > 1) + (count == 0)))
    for old, new in zip(running, (mean.detach(), unbiased), strict=True):
        if old is not None:  # A mask may have left too few values to tell anything.
            old += where(count > 1, momentum * (new - old), 0)
    return mean, variance


def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    axis: int = -1,
    reduction: Literal["mean", "sum", "none"] = "mean",
) -> NDArray:
    """Return the loss of scores for the classes along `axis`.

    Integer labels are class numbers, and lack that axis. Others are probabilities, and have it.
    """
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"cross_entropy: reduction must be mean, sum or none, got {reduction!r}")
    device = device_of([logits, labels])
    scores = log_softmax(_floats("cross_entropy", asarray(logits, device=device)), axis)
    targets = asarray(labels, device=device)
    is_soft = targets.dtype is not None and targets.dtype.kind == "f"
    lines = scores if is_soft else moveaxis(scores, axis, -1)
    wanted = lines.known_shape and lines.known_shape[: None if is_soft else -1]
    if not compatible(targets.known_shape, wanted):
        raise ValueError(
            f"cross_entropy: logits of shape {scores.known_shape} need labels of "
            f"shape {wanted}, got {targets.known_shape}"
        )
    if wanted and not (is_fixed(wanted) and is_fixed(targets.known_shape)):
        # This checks the lengths once they are known. One of 1 must not be broadcast.
        targets = targets.reshape(*(extent_of(lines, i) for i in range(len(wanted))))
    if is_soft:  # A class that is ruled out may have no probability.
        losses = -(targets * where((targets == 0) & (scores == -math.inf), 0, scores)).sum(axis)
    else:
        losses = -pick(lines, integers("cross_entropy", targets, device)[..., None])[..., 0]
    if reduction == "none":
        return asarray(losses)
    return asarray(losses).sum() if reduction == "sum" else asarray(losses).mean()


def _along(given: ArrayLike, axis: int, x: NDArray) -> ArrayLike:
    if (
        axis == -1
        or isinstance(given, int | float)
        or (array := asarray(given, device=None if isinstance(given, NDArray) else x.device)).ndim
        != 1
    ):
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


def _shifted(name: str, x: NDArray, axis: int) -> NDArray:
    """Subtract the maximum, which changes no softmax and so needs no gradient."""
    x = widened(x)
    return asarray(x - _greatest(x.detach(), as_integer(axis, f"{name}: axis")))


def _greatest(x: NDArray, axis: int) -> NDArray:
    """Return the maximum along an axis that may have no elements."""
    shape = x.known_shape
    if shape is None or not shape[check_axis(axis, len(shape))]:
        x = concat([x, full_like(x.sum(axis, keepdims=True), -math.inf)], axis)
    return x.max(axis, keepdims=True)

"""Reductions along axes."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ndflow.ops.families.elementwise import nonzero_or_one
from ndflow.ops.families.like import broadcast_like, known_like, reshape_like
from ndflow.ops.families.samples import sample
from ndflow.ops.gradients import CONSTANT, Array, Gradient, Pull, keeps_inputs, nd, partials
from ndflow.ops.inference import (
    Known,
    Rule,
    always,
    carrying,
    dtype_rule,
    given_dtype,
    like_first,
    no_extents,
)
from ndflow.ops.registry import Op, Sample
from ndflow.ops.shapes import Axes, Extents, check_axes, check_axis, size_of
from ndflow.storage.pool import Buffer, DType


def _dtype_of(function: Callable[..., Any]) -> Rule:
    """Ask NumPy what `function` returns for a dtype."""

    @functools.cache
    def probe(source: DType, requested: tuple[DType, ...]) -> DType:
        named = {"dtype": requested[0]} if requested else {}
        return np.asarray(function(np.ones(1, source), **named)).dtype

    by_source = dtype_rule(
        lambda source, dtype=None, **others: probe(source, () if dtype is None else (dtype,))
    )

    def rule(inputs: Known, outputs: Known, /, **attributes: Any) -> tuple[Known, Known]:
        if inputs[0] is None and attributes.get("dtype") is not None:
            return given_dtype(inputs, outputs, **attributes)  # Trying complex ones would warn.
        return by_source(inputs, outputs, **attributes)

    return rule


def _reduction(
    name: str,
    gradient: Gradient,
    kernel: Callable[..., Any] | None = None,
    *,
    has_identity: bool = True,
    one_axis: bool = False,
    **sampled: Any,
) -> Op:
    """`sampled` has the op's further attributes, for its samples."""

    @carrying
    def by_axis(source: Extents, *, axis: Axes, keepdims: bool, **others: Any) -> Extents:
        if one_axis and axis is not None:
            axis = check_axis(axis, len(source))
        reduced = check_axes(axis, len(source))
        if not has_identity and any(source[position] == 0 for position in reduced):
            raise ValueError(f"an array of shape {source} has no elements along axis {axis}")
        extents = [1 if i in reduced else extent for i, extent in enumerate(source)]
        return tuple(n for i, n in enumerate(extents) if keepdims or i not in reduced)

    def shape(inputs: Known, outputs: Known, /, **attributes: Any) -> tuple[Known, Known]:
        if inputs[0] is None and attributes["axis"] is None and not attributes["keepdims"]:
            return inputs, [()]
        return by_axis(inputs, outputs, **attributes)

    def samples() -> list[Sample]:
        cases: list[tuple[Any, Axes]] = [((2, 3), None), ((2, 3), -1), ((), None), ((0, 2), 1)]
        cases += [] if one_axis else [((2, 2, 3), (0, -1)), ((2,), ())]
        cases += [((0, 2), 0)] * has_identity
        return [
            sample(source, axis=axis, keepdims=keepdims, **sampled)
            for source, axis in cases
            for keepdims in (False, True)
        ]

    function = getattr(np, name)
    return Op(
        name,
        kernel or function,
        shape,
        _dtype_of(function),
        gradient=gradient,
        returns_scalar=True,
        samples=samples,
    )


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


def _with_axes(reduced: Array, axis: Axes, keepdims: bool) -> Array:
    """Make a reduction's result, or its gradient, broadcast against the source."""
    return reduced if keepdims or axis is None else nd.expand_dims(reduced, axis)


def _per_element(g: Array, source: Array, axis: Axes, ddof: float = 0) -> Array:
    """Divide by the number of elements that went into each result, less `ddof`."""
    shape = source.known_shape
    count: Any = None if shape is None else _count(shape, axis)
    if count is None:
        count = nd.maximum(source._apply(COUNT, axis=axis) - ddof, 0)
        return (g / count).astype(g.dtype, copy=False)
    # Half precision cannot hold a large count.
    return (g.astype(np.float32) if g.dtype == np.float16 else g) / max(count - ddof, 0)


def _count(shape: Extents, axis: Axes) -> int | None:
    return size_of(tuple(shape[position] for position in check_axes(axis, len(shape))))


def _sum_gradient(g: Array, like: Array, axis: Axes, keepdims: bool) -> Array:
    return broadcast_like(_with_axes(g, axis, keepdims), like)


def _mean_gradient(g: Array, like: Array, axis: Axes, keepdims: bool) -> Array:
    return _sum_gradient(_per_element(g, like, axis), like, axis, keepdims)


def _variance_gradient(g: Array, a: Array, axis: Axes, keepdims: bool, ddof: float) -> Array:
    scale = _with_axes(2 * _per_element(g, a, axis, ddof), axis, keepdims)
    return known_like(scale * (a - a.mean(axis, keepdims=True)), a)


def _deviation_gradient(
    g: Array, y: Array, a: Array, axis: Axes, keepdims: bool, ddof: float
) -> Array:
    """It is zero where all elements are equal, as that of `abs` is at zero."""
    return _variance_gradient(g * 0.5 / nonzero_or_one(y), a, axis, keepdims, ddof)


def _extreme_gradient(g: Array, y: Array, a: Array, axis: Axes, keepdims: bool) -> Array:
    """Elements that tie share it equally."""
    chosen = (a == _with_axes(y, axis, keepdims)) | nd.isnan(a)
    share = _with_axes(g, axis, keepdims) / chosen.sum(axis, keepdims=True)
    return known_like(nd.where(chosen, share.astype(g.dtype, copy=False), 0), a)


def _product_gradient(g: Array, a: Array, axis: Axes, keepdims: bool) -> Array:
    cofactors = a.astype(g.dtype, copy=False)._apply(COFACTORS, axis=axis)
    return known_like(_with_axes(g, axis, keepdims) * cofactors, a)


def _cofactors(source: Buffer, *directions: Buffer, axis: Axes) -> Any:
    """For each element, the product of the others, differentiated along each of `directions`.

    Dividing the whole product by an element would fail at zeros. Instead this multiplies what
    comes before it by what comes after. A value is a polynomial in one infinitesimal for each
    direction, and the bits of a coefficient's index say which of them it goes with.
    """
    reduced = check_axes(axis, source.ndim)
    last = range(source.ndim - len(reduced), source.ndim)
    terms = np.zeros(
        (1 << len(directions), *np.moveaxis(source, reduced, last).shape), source.dtype
    )
    terms[0] = np.moveaxis(source, reduced, last)
    for bit, direction in enumerate(directions):
        terms[1 << bit] = np.moveaxis(direction, reduced, last)
    lines = terms.reshape(*terms.shape[: 1 + last.start], _count(source.shape, axis) or 0)
    before, after = _products_before(lines), _products_before(lines[..., ::-1])[..., ::-1]
    return np.moveaxis(_multiply(before, after)[-1].reshape(terms.shape[1:]), last, reduced)


def _products_before(lines: Buffer) -> Buffer:
    products = np.zeros_like(lines)
    products[0, ..., :1], products[..., 1:] = 1, lines[..., :-1]
    if len(lines) == 1:
        return np.cumprod(products, -1)
    for doubling in range(lines.shape[-1].bit_length()):
        shift = 1 << doubling
        products[..., shift:] = _multiply(products[..., shift:], products[..., :-shift])
    return products


def _multiply(first: Buffer, second: Buffer) -> Buffer:
    product = np.zeros_like(first)
    for i, j in itertools.product(range(len(first)), repeat=2):
        if not i & j:  # The square of an infinitesimal is zero.
            product[i | j] += first[i] * second[j]
    return product


def _cofactors_gradient(pull: Pull) -> list[Array]:
    """A derivative is symmetric in its directions, so the result's gradient is one more."""
    source, *directions = pull.inputs
    choices = [directions, *(directions[:i] + directions[i + 1 :] for i in range(len(directions)))]
    return [
        source._apply(COFACTORS, *others, *pull.grads, **pull.attributes) if wanted else None
        for others, wanted in zip(choices, pull.wanted, strict=True)
    ]


def _cumsum_gradient(g: Array, like: Array, axis: int | None) -> Array:
    sums = nd.flip(nd.flip(g, axis or 0).cumsum(axis or 0), axis or 0)
    is_flattened = axis is None or not like.known_shape
    return (reshape_like if is_flattened else known_like)(sums, like)


# The ufuncs' own methods skip NumPy's Python wrappers.
SUM = _reduction("sum", partials(_sum_gradient), np.add.reduce)
PROD = _reduction("prod", partials(_product_gradient), np.multiply.reduce)
MAX = _reduction("max", partials(_extreme_gradient), np.maximum.reduce, has_identity=False)
MIN = _reduction("min", partials(_extreme_gradient), np.minimum.reduce, has_identity=False)
ANY = _reduction("any", CONSTANT)
ALL = _reduction("all", CONSTANT)
ARGMAX = _reduction("argmax", CONSTANT, has_identity=False, one_axis=True)
ARGMIN = _reduction("argmin", CONSTANT, has_identity=False, one_axis=True)
MEAN = _reduction("mean", partials(_mean_gradient), _average(np.mean))
VAR = _reduction("var", partials(_variance_gradient), _average(np.var), ddof=0.5)
STD = _reduction("std", partials(_deviation_gradient), _average(np.std), ddof=0)
COUNT = Op(
    "count",
    lambda source, axis: np.array(_count(source.shape, axis), np.int64),
    no_extents,
    always(np.int64),
    gradient=CONSTANT,
    returns_scalar=True,
    shape_only=True,
    work=lambda inputs, outputs: 1,
    samples=lambda: [sample((2, 3), axis=None), sample((2, 0, 3), axis=(0, -1))],
)
COFACTORS = Op(
    "cofactors",
    _cofactors,
    like_first,
    like_first,
    gradient=Gradient(_cofactors_gradient, keeps_inputs),
    samples=lambda: [
        sample([[2.0, 0, 3], [0, 0, 5], [0, 0, 0]], axis=1),
        sample((2, 3), (2, 3), axis=None),
        sample((5, 1), (5, 1), (5, 1), axis=0),
        sample((0, 2), axis=0),
    ],
)
CUMSUM = Op(
    "cumsum",
    np.cumsum,
    carrying(_cumulative_shape),
    _dtype_of(np.cumsum),
    gradient=partials(_cumsum_gradient),
    fills_out=True,
    samples=lambda: [
        sample(shape, axis=axis, dtype=None)
        for shape, axis in [((2, 3), None), ((2, 3), -2), ((), 0), ((2, 0), 1)]
    ],
)

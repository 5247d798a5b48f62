"""Elementwise functions. They broadcast and promote as NumPy 2's do."""

from __future__ import annotations

import operator
from typing import Any, Protocol, cast, overload

import numpy as np

from ndflow._convert import NOT_GIVEN, ArrayLike, to_operands, to_value
from ndflow._functions.selection import nonzero
from ndflow._ndarray import NDArray, apply_elementwise, compute, wrap
from ndflow._shortcut import shortcut
from ndflow.ops import dispatch
from ndflow.ops.families.elementwise import CLIP, ROUND, UFUNCS, WHERE


class _Unary(Protocol):
    def __call__(self, x: ArrayLike, /, out: NDArray | None = None) -> NDArray: ...


class _Binary(Protocol):
    def __call__(self, x1: ArrayLike, x2: ArrayLike, /, out: NDArray | None = None) -> NDArray: ...


class _Add(_Binary, Protocol):
    def at(self, a: NDArray, indices: Any, b: ArrayLike, /) -> None:
        """Like `a[indices] += b`, but an index that is repeated adds each time."""


def _name_after(ufunc: np.ufunc, function: Any) -> None:
    function.__name__ = function.__qualname__ = ufunc.__name__
    function.__doc__ = f"The asynchronous `numpy.{ufunc.__name__}`, element by element."


def _unary(ufunc: np.ufunc) -> _Unary:
    try_shortcut = shortcut(ufunc)

    def function(x: ArrayLike, /, out: NDArray | None = None) -> NDArray:
        quick = try_shortcut(x) if out is None and isinstance(x, NDArray) else None
        return apply_elementwise(UFUNCS[ufunc], [x], out) if quick is None else quick

    _name_after(ufunc, function)
    return function


def _binary(ufunc: np.ufunc) -> _Binary:
    try_shortcut = shortcut(ufunc)

    def function(x1: ArrayLike, x2: ArrayLike, /, out: NDArray | None = None) -> NDArray:
        quick = try_shortcut(x1, x2) if out is None and isinstance(x1, NDArray) else None
        return apply_elementwise(UFUNCS[ufunc], [x1, x2], out) if quick is None else quick

    _name_after(ufunc, function)
    return function


abs = absolute = _unary(np.absolute)
add = cast(_Add, _binary(np.add))
vars(add)["at"] = NDArray._add_at
acos = arccos = _unary(np.arccos)
acosh = arccosh = _unary(np.arccosh)
asin = arcsin = _unary(np.arcsin)
asinh = arcsinh = _unary(np.arcsinh)
atan = arctan = _unary(np.arctan)
atan2 = arctan2 = _binary(np.arctan2)
atanh = arctanh = _unary(np.arctanh)
bitwise_and = _binary(np.bitwise_and)
bitwise_or = _binary(np.bitwise_or)
bitwise_xor = _binary(np.bitwise_xor)
ceil = _unary(np.ceil)
conj = conjugate = _unary(np.conjugate)
copysign = _binary(np.copysign)
cos = _unary(np.cos)
cosh = _unary(np.cosh)
true_divide = divide = _binary(np.divide)
equal = _binary(np.equal)
exp = _unary(np.exp)
exp2 = _unary(np.exp2)
expm1 = _unary(np.expm1)
floor = _unary(np.floor)
floor_divide = _binary(np.floor_divide)
greater = _binary(np.greater)
greater_equal = _binary(np.greater_equal)
hypot = _binary(np.hypot)
bitwise_invert = invert = _unary(np.invert)
isfinite = _unary(np.isfinite)
isinf = _unary(np.isinf)
isnan = _unary(np.isnan)
bitwise_left_shift = left_shift = _binary(np.left_shift)
less = _binary(np.less)
less_equal = _binary(np.less_equal)
log = _unary(np.log)
log10 = _unary(np.log10)
log1p = _unary(np.log1p)
log2 = _unary(np.log2)
logaddexp = _binary(np.logaddexp)
logical_and = _binary(np.logical_and)
logical_not = _unary(np.logical_not)
logical_or = _binary(np.logical_or)
logical_xor = _binary(np.logical_xor)
maximum = _binary(np.maximum)
minimum = _binary(np.minimum)
multiply = _binary(np.multiply)
negative = _unary(np.negative)
not_equal = _binary(np.not_equal)
positive = _unary(np.positive)
pow = power = _binary(np.power)
reciprocal = _unary(np.reciprocal)
mod = remainder = _binary(np.remainder)
bitwise_right_shift = right_shift = _binary(np.right_shift)
rint = _unary(np.rint)
sign = _unary(np.sign)
signbit = _unary(np.signbit)
sin = _unary(np.sin)
sinh = _unary(np.sinh)
sqrt = _unary(np.sqrt)
square = _unary(np.square)
subtract = _binary(np.subtract)
tan = _unary(np.tan)
tanh = _unary(np.tanh)
trunc = _unary(np.trunc)


@overload
def where(condition: ArrayLike, /) -> tuple[NDArray, ...]: ...
@overload
def where(condition: ArrayLike, x: ArrayLike, y: ArrayLike, /) -> NDArray: ...
def where(condition: ArrayLike, x: ArrayLike = NOT_GIVEN, y: ArrayLike = NOT_GIVEN, /) -> Any:
    """Choose from `x` where `condition` holds, and else from `y`. With neither, it is `nonzero`."""
    if x is NOT_GIVEN and y is NOT_GIVEN:
        return nonzero(condition)
    if x is NOT_GIVEN or y is NOT_GIVEN:
        raise ValueError("where: either both or neither of x and y should be given")
    return wrap(dispatch.apply_elementwise(WHERE, to_operands([condition, x, y])))


def clip(
    a: ArrayLike, min: ArrayLike = None, max: ArrayLike = None, out: NDArray | None = None
) -> NDArray:
    """Limit values to the range from `min` to `max`. None leaves that side open."""
    result = a if isinstance(a, NDArray) else wrap(to_value(a))
    if result.dtype is not None and result.dtype.kind in "iu":
        # As in NumPy, a Python integer beyond the dtype's range limits nothing.
        limits = np.iinfo(result.dtype)
        min = None if type(min) is int and min <= limits.min else min
        max = None if type(max) is int and max >= limits.max else max
    if max is None:
        return maximum(result, result if min is None else min, out)
    if min is None:
        return minimum(result, max, out)
    return apply_elementwise(CLIP, [result, min, max], out)


def round(a: ArrayLike, decimals: int = 0, out: NDArray | None = None) -> NDArray:
    """Round to `decimals` places, with halves going to the even neighbour."""
    return compute(ROUND, [a], out, decimals=operator.index(decimals))


around = round

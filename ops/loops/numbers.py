"""Python's arithmetic on numbers, as wrapping arithmetic and the condition on which it raises."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ndflow.ops.families.elementwise import ASTYPE, UFUNCS, WHERE
from ndflow.ops.loops.statements import Constant, Expression, Place, Unsuitable, apply
from ndflow.storage.pool import DType

BOOL, INTEGER, FLOAT = map(np.dtype, (bool, np.int64, np.float64))


def call(ufunc: np.ufunc, first: Expression, *others: Expression | int) -> Expression:
    """Apply a ufunc. An integer takes the dtype of the first operand."""
    rest = (Constant(x, first.dtype) if isinstance(x, int) else x for x in others)
    return apply(UFUNCS[ufunc], first, *rest)


def cast(value: Expression, dtype: DType) -> Expression:
    return value if value.dtype == dtype else apply(ASTYPE, value, dtype=dtype)


def _is_negative(value: Expression) -> Expression:
    return call(np.less, value, 0)


def _sum_overflows(result: Expression, a: Expression, b: Expression) -> Expression:
    signs = (call(np.bitwise_xor, result, operand) for operand in (a, b))
    return _is_negative(call(np.bitwise_and, *signs))


def _product_overflows(result: Expression, a: Expression, b: Expression) -> Expression:
    """Wrapping changes a product by a multiple of 2**64, which rounding cannot hide."""
    estimate = call(np.multiply, cast(a, FLOAT), cast(b, FLOAT))
    return call(np.greater, call(np.absolute, call(np.subtract, estimate, result)), 2**62)


def _by_zero(result: Expression, a: Expression, b: Expression) -> Expression:
    return call(np.equal, b, 0)


def _quotient_fails(result: Expression, a: Expression, b: Expression) -> Expression:
    overflows = _is_negative(call(np.bitwise_and, call(np.bitwise_and, a, b), result))
    return call(np.logical_or, _by_zero(result, a, b), overflows)


_SAFE = (
    *(np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal),
    *(np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert, np.positive),
)
# When each operator raises, given its result and its operands: on integers, and on floats.
_FAILURES: dict[np.ufunc, tuple[Callable[..., Expression] | None, ...]] = {
    np.add: (_sum_overflows, None),
    np.subtract: (lambda result, a, b: _sum_overflows(a, result, b), None),
    np.multiply: (_product_overflows, None),
    np.square: (
        lambda result, a: _product_overflows(result, a, a),
        lambda result, a: call(np.logical_and, call(np.isinf, result), call(np.isfinite, a)),
    ),
    np.negative: (lambda result, a: _is_negative(call(np.bitwise_and, result, a)), None),
    np.absolute: (lambda result, a: _is_negative(result), None),
    np.divide: (None, _by_zero),
    np.floor_divide: (_quotient_fails, _by_zero),
    np.remainder: (_by_zero, _by_zero),
    **dict.fromkeys(_SAFE, (None, None)),
}


def operate(name: str, inputs: list[Place]) -> tuple[Expression, Expression | None]:
    """Return the result of an operator, and when it fails instead."""
    ufunc: Any = getattr(np, name)
    kinds = {place.dtype.kind for place in inputs}
    if ufunc not in _FAILURES or "c" in kinds:
        raise Unsuitable(f"native code has no {name} of such Python numbers")
    is_float = "f" in kinds or ufunc is np.divide
    computed = FLOAT if is_float else BOOL if ufunc is np.invert and "b" in kinds else INTEGER
    operands = [cast(place, computed) for place in inputs]
    result, fails = call(ufunc, *operands), _FAILURES[ufunc][is_float]
    return result, fails(result, *operands) if fails else None


def misfits(number: Place, dtype: DType) -> Expression:
    """Return whether an int64 is outside the range of another integer dtype."""
    if dtype == np.uint64:
        return _is_negative(number)
    return call(np.not_equal, cast(cast(number, dtype), INTEGER), number)


def position(index: Place, extent: int) -> tuple[Expression, Expression]:
    """Return an index counted from the start, and whether it is out of range."""
    if index.dtype == np.uint64:
        raise Unsuitable("native code takes no uint64 as an index")
    wide = cast(index, INTEGER)
    outside = call(np.less, wide, -extent), call(np.greater_equal, wide, extent)
    counted = apply(WHERE, _is_negative(wide), call(np.add, wide, extent), wide)
    return counted, call(np.logical_or, *outside)

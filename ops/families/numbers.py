"""Python's own numbers in captured code, such as a loop counter that started as 0.

They are held in 0-d arrays, but computed with Python's operators: True + True is 2, 1 // 0
raises, and an integer that outgrows int64 raises instead of wrapping around.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ndflow.ops.families.elementwise import UFUNCS
from ndflow.ops.families.samples import POSITIVE, sample
from ndflow.ops.gradients import IDENTITY
from ndflow.ops.inference import dtype_rule, given_dtype, no_extents
from ndflow.ops.registry import Op, Sample
from ndflow.storage.pool import Buffer, DType

# Converts as NumPy converts a real Python number: an integer must fit.
CONVERT_NUMBER = Op(
    "convert_number",
    lambda number, dtype: np.array(number.item(), dtype),
    no_extents,
    given_dtype,
    gradient=IDENTITY,
    returns_scalar=True,
    samples=lambda: [sample((), dtype=np.dtype(float)), sample(3, dtype=np.dtype(np.int8))],
)


def _define(ufunc: np.ufunc, function: Callable[..., Any]) -> Op:
    name = ufunc.__name__

    def result_dtype(*dtypes: DType) -> DType:
        return np.dtype(type(function(*(dtype.type(1).item() for dtype in dtypes))))

    def kernel(*numbers: Buffer, out: Buffer) -> None:
        values = [number.item() for number in numbers]
        result = function(*values)
        if type(result) is not type(out.item()):
            raise ValueError(
                f"{name} of {values} gives {result}, but a dtype cannot depend on values; "
                "write the base as a float, as in 10.0 ** -i"
            )
        if type(result) is int and not -(2**63) <= result < 2**63:
            raise OverflowError(f"{name} of {values} does not fit in int64; use floats")
        out[...] = result

    def samples() -> list[Sample]:
        integers = [sample(*[7, 2][: ufunc.nin])]
        takes_floats = any(types.startswith("d") for types in ufunc.types)
        return integers + [sample(*[()] * ufunc.nin, domain=POSITIVE)] * takes_floats

    return Op(
        name,
        kernel,
        no_extents,
        dtype_rule(result_dtype),
        gradient=UFUNCS[ufunc].gradient,
        fills_out=True,
        returns_scalar=True,
        samples=samples,
    )


# By the ufunc that the same operator stands for on arrays.
_FUNCTIONS: dict[np.ufunc, Callable[..., Any]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.divide: operator.truediv,
    np.floor_divide: operator.floordiv,
    np.remainder: operator.mod,
    np.power: operator.pow,
    np.square: lambda x: x**2,
    np.sqrt: lambda x: x**0.5,
    np.negative: operator.neg,
    np.positive: operator.pos,
    np.absolute: operator.abs,
    np.left_shift: operator.lshift,
    np.right_shift: operator.rshift,
    np.bitwise_and: operator.and_,
    np.bitwise_or: operator.or_,
    np.bitwise_xor: operator.xor,
    # `not` cannot be captured, so `~` takes its place for a bool, as it does on arrays.
    np.invert: lambda x: not x if type(x) is bool else ~x,
    np.equal: operator.eq,
    np.not_equal: operator.ne,
    np.less: operator.lt,
    np.less_equal: operator.le,
    np.greater: operator.gt,
    np.greater_equal: operator.ge,
}
OPERATORS = {ufunc: _define(ufunc, function) for ufunc, function in _FUNCTIONS.items()}

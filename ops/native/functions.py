"""Which elementwise ops native code has, and those that only a loop's kernel uses.

The latter go lane by lane, so on a large array NumPy's own kernels are faster.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ndflow.ops.families.elementwise import UFUNCS
from ndflow.ops.registry import ElementwiseOp
from ndflow.storage.pool import DType

if TYPE_CHECKING:
    from ndflow.ops.native.lanes import Lanes

DTYPES = frozenset(map(np.dtype, "?bhilqBHILQfd"))


def converts(source: DType, target: DType) -> bool:
    """Floats to integers are left out: C does not define them all."""
    return DTYPES.issuperset((source, target)) and not (source.kind == "f" and target.kind in "iu")


def computes(kinds: str, inputs: Sequence[DType], computed: Sequence[DType], output: DType) -> bool:
    """Tell whether lanes that are right for these `kinds` of dtype serve for a call."""
    return (
        output in DTYPES
        and computed[-1].kind in kinds
        and len(set(computed[-2:])) == 1  # NumPy has mixed loops, such as int64 < uint64.
        and all(map(converts, inputs, computed))
    )


def _divide_integers(a: Lanes, b: Lanes) -> tuple[Lanes, Lanes]:
    """The processor traps on a divisor of 0, and may on -1. NumPy gives 0 for the first."""
    is_zero = b.compare("==", 0)
    negates = b.compare("==", -1) if b.dtype.kind == "i" else is_zero
    divisor = (is_zero | negates).select(1, b)
    quotient = a.truncating_quotient(divisor)
    rest = a - quotient * divisor
    rounded_up = rest.compare("!=", 0) & (rest.compare("<", 0) ^ divisor.compare("<", 0))
    quotient = negates.select(-a, rounded_up.select(quotient - 1, quotient))
    return is_zero.select(0, quotient), rounded_up.select(rest + divisor, rest)


def _divide_floats(a: Lanes, b: Lanes) -> tuple[Lanes, Lanes]:
    rest, ratio = a.truncating_remainder(b), a / b
    rounded_up = rest.compare("!=", 0) & (rest.compare("<", 0) ^ b.compare("<", 0))
    nearly = (a - rest) / b  # a whole number, but for rounding
    nearly = rounded_up.select(nearly - 1, nearly)
    below = nearly.call("floor")
    quotient = (nearly - below).compare(">", 0.5).select(below + 1, below)
    quotient = nearly.compare("==", 0).select(quotient.call("copysign", ratio), quotient)
    rest = rest.compare("==", 0).select(rest.call("copysign", b), rounded_up.select(rest + b, rest))
    return b.compare("==", 0).select(ratio, quotient), rest


def _divide(a: Lanes, b: Lanes) -> tuple[Lanes, Lanes]:
    return _divide_floats(a, b) if a.is_float else _divide_integers(a, b)


def _sign(x: Lanes) -> Lanes:
    unsigned = x.compare(">", 0).select(1, x.compare("==", 0).select(0, x))
    return unsigned if x.dtype.kind == "u" else x.compare("<", 0).select(-1, unsigned)


def _from_libm(name: str) -> tuple[Callable[..., Lanes], str]:
    return lambda x, *others: x.call(name, *others), "f"


BY_LANE: dict[ElementwiseOp, tuple[Callable[..., Lanes], str]] = {
    UFUNCS[np.floor_divide]: (lambda a, b: _divide(a, b)[0], "fiu"),
    UFUNCS[np.remainder]: (lambda a, b: _divide(a, b)[1], "fiu"),
    UFUNCS[np.sign]: (_sign, "fiu"),
    UFUNCS[np.power]: _from_libm("pow"),
    **{UFUNCS[f]: _from_libm(f.__name__) for f in (np.sin, np.cos, np.exp2, np.log2, np.log10)},
}


def lanes_in_loop(op: ElementwiseOp) -> tuple[Callable[..., Lanes] | None, str]:
    """Return an op's function of lanes, and the kinds of dtype that it is right for."""
    return BY_LANE.get(op, (op.lanes, op.native_kinds))

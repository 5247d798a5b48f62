"""Vector `exp`, `log`, `tanh`, `sin` and `cos` for float32 and float64, within 3 ulp.

Each reduces its argument to a short range, and sums a Taylor series that is cut where the next
term is far below one ulp.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ndflow.storage.pool import DType

if TYPE_CHECKING:
    from ndflow.ops.native.lanes import Lanes


class _Format(NamedTuple):
    integer: DType  # of the same width
    fraction_bits: int
    bias: int
    exp_degree: int
    log_terms: int
    wave_terms: int
    exp_limit: float  # Beyond this, exp has overflowed, or has underflowed to zero.
    tanh_limit: float  # Beyond this, tanh rounds to 1.


_FORMATS = {
    4: _Format(np.dtype(np.int32), 23, 127, 7, 4, 5, 105.0, 10.0),
    8: _Format(np.dtype(np.int64), 52, 1023, 13, 10, 8, 750.0, 20.0),
}

# ln 2 in two parts. The first has 9 bits, so its product with any exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = -2.1219444005469058277e-4
# A quarter turn in four parts. The first three have 33 bits, so their products with the number of
# quarter turns are exact, up to the limit.
_QUARTER = [
    float.fromhex(part)
    for part in ("0x1.921fb544p0", "0x1.0b4611a6p-34", "0x1.3198a2ep-69", "0x1.b839a252049c1p-104")
]
_WAVE_LIMIT = 2.0**20
_DOUBLE = np.dtype(np.float64)


def _polynomial(x: Lanes, coefficients: Sequence[float]) -> Lanes:
    """Evaluate by Horner's rule. The constant term comes first."""
    total = x.constant(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.multiply_add(x, coefficient)
    return total


def _rounder(form: _Format) -> float:
    """Added to a small float, this rounds it, and leaves the integer in the low bits."""
    return 1.5 * 2.0**form.fraction_bits


def _power_of_two(exponent: Lanes, dtype: DType, form: _Format) -> Lanes:
    return ((exponent + form.bias) << form.fraction_bits).reinterpret(dtype)


def _split_exponential(x: Lanes, form: _Format) -> tuple[Lanes, Lanes]:
    """Return the integer n and the float p for which exp(x) = 2**n * (1 + p)."""
    rounder = x.constant(_rounder(form))
    shifted = x.multiply_add(1 / math.log(2), rounder)
    n = shifted - rounder
    r = n.multiply_add(-_LN2_LOW, n.multiply_add(-_LN2_HIGH, x))
    series = _polynomial(r, [1 / math.factorial(k) for k in range(2, form.exp_degree + 1)])
    exponent = shifted.reinterpret(form.integer) - rounder.reinterpret(form.integer)
    return exponent, (r * r).multiply_add(series, r)


def _at_most(x: Lanes, limit: float) -> Lanes:
    """Cap `x`, and keep NaN."""
    return x.compare(">", limit).select(limit, x)


def exp(x: Lanes) -> Lanes:
    form = _FORMATS[x.dtype.itemsize]
    x = _at_most(x.compare("<", -form.exp_limit).select(-form.exp_limit, x), form.exp_limit)
    n, p = _split_exponential(x, form)
    # 2**n may not be a normal float, but its two halves are, and the last product then
    # overflows, or rounds to a subnormal, just as the true result does.
    half = n >> 1
    return (p + 1) * _power_of_two(half, x.dtype, form) * _power_of_two(n - half, x.dtype, form)


def tanh(x: Lanes) -> Lanes:
    form = _FORMATS[x.dtype.itemsize]
    magnitude = _at_most(abs(x), form.tanh_limit)
    n, p = _split_exponential(magnitude + magnitude, form)
    scale = _power_of_two(n, x.dtype, form)
    # For e = exp(2|x|), this is (e - 1) / (e + 1). The 1 is taken off before p is added, so that
    # nothing cancels near zero. Above a half, 1 - 2 / (e + 1) has less rounding.
    large = magnitude.compare(">", math.atanh(0.5))
    ratio = large.select(2, scale.multiply_add(p, scale - 1)) / scale.multiply_add(p, scale + 1)
    return large.select(x.constant(1) - ratio, ratio).call("copysign", x)


def log(x: Lanes) -> Lanes:
    form = _FORMATS[x.dtype.itemsize]
    subnormal = x.compare("<", float(np.finfo(x.dtype).smallest_normal))
    bits = subnormal.select(x * 2.0**form.fraction_bits, x).reinterpret(form.integer)
    # x = 2**k * (1 + f), with 1 + f between the square roots of a half and of two.
    exponent = (bits - x.constant(math.sqrt(0.5)).reinterpret(form.integer)) >> form.fraction_bits
    f = (bits - (exponent << form.fraction_bits)).reinterpret(x.dtype) - 1
    rounder = x.constant(_rounder(form))
    k = (exponent + rounder.reinterpret(form.integer)).reinterpret(x.dtype) - rounder
    k = subnormal.select(k - form.fraction_bits, k)
    # log(1 + f) = 2 atanh(s) = 2s + s*tail for s = f / (2 + f), and 2s = f - s*f. So the exact f
    # leads, and the rounding of s touches only a correction.
    s = f / (f + 2)
    square = s * s
    tail = square * _polynomial(square, [2 / (2 * i + 3) for i in range(form.log_terms)])
    correction = s.multiply_add(tail - f, k * _LN2_LOW)
    result = k.multiply_add(_LN2_HIGH, f + correction)
    special = x.compare("==", 0).select(-math.inf, x.compare("<", 0).select(math.nan, x))
    return (x.compare(">", 0) & x.compare("<", math.inf)).select(result, special)


def sin(x: Lanes) -> Lanes:
    result = _wave(abs(x), 0) * x.constant(1).call("copysign", x)
    return _with_far_lanes(result, "sin", x)


def cos(x: Lanes) -> Lanes:
    return _with_far_lanes(_wave(abs(x), 1), "cos", x)


def _wave(x: Lanes, quarters_ahead: int) -> Lanes:
    form = _FORMATS[x.dtype.itemsize]
    quarters, r = _split_angle(x)
    quarters, square = quarters.astype(form.integer) + quarters_ahead, r * r
    powers = range(1, form.wave_terms + 1)
    odd = _polynomial(square, [(-1) ** k / math.factorial(2 * k + 1) for k in powers])
    even = _polynomial(square, [1, *((-1) ** k / math.factorial(2 * k) for k in powers)])
    result = (quarters & 1).compare("!=", 0).select(even, (r * square).multiply_add(odd, r))
    return (quarters & 2).compare("!=", 0).select(-result, result)


def _split_angle(x: Lanes) -> tuple[Lanes, Lanes]:
    """Return an integer whose low bits count the nearest quarter turns, and the rest of `x`."""
    form, rest = _FORMATS[_DOUBLE.itemsize], x.astype(_DOUBLE)
    shifted = rest.multiply_add(2 / math.pi, _rounder(form))
    n = shifted - _rounder(form)
    rest = n.multiply_add(-_QUARTER[0], rest)
    if x.dtype != _DOUBLE:
        rest = n.multiply_add(-sum(_QUARTER[1:]), rest)
        return shifted.reinterpret(form.integer), rest.astype(x.dtype)
    error = rest.constant(0)
    for part in _QUARTER[1:]:
        before, product = rest, n * part
        rest = before - product
        error = error + ((before - rest) - product)
    return shifted.reinterpret(form.integer), rest + error


def _with_far_lanes(result: Lanes, name: str, x: Lanes) -> Lanes:
    """Replace the lanes beyond the limit by the C library's values, which are slow and rare."""
    from llvmlite import ir

    builder, is_far = x.builder, abs(x).compare(">", _WAVE_LIMIT)
    bits = builder.bitcast(is_far.value, ir.IntType(x.value.type.count))
    before = builder.block
    with builder.if_then(builder.icmp_unsigned("!=", bits, bits.type(0)), likely=False):
        mended, mending = is_far.select(x.call(name), result), builder.block
    merged = builder.phi(x.value.type)
    merged.add_incoming(result.value, before)
    merged.add_incoming(mended.value, mending)
    return type(x)(builder, merged, x.dtype)

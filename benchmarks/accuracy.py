"""Measures the error of the native functions: python -m benchmarks.accuracy

Every float32 is tried, against NumPy's float64. For float64, samples are tried against NumPy's
long double, which must be wider than a double.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

import ndflow as nd
from ndflow.engine._settings import settings

BATCH = 1 << 20


def every_float32() -> Iterator[Any]:
    for start in range(0, 1 << 32, BATCH):
        yield (np.arange(BATCH, dtype=np.uint32) + start).view(np.float32)


def some_float64() -> Iterator[Any]:
    generator = np.random.default_rng(0)
    for _ in range(20):
        yield np.frombuffer(generator.bytes(8 * BATCH), np.float64)
        for width in 0.6, 3, 20, 750:
            yield generator.uniform(-width, width, BATCH)


def worst_error(name: str, x: Any, wider: Any) -> float:
    """Return the largest error in ulp. NaN and infinities must be exactly right."""
    actual = getattr(nd, name)(nd.array(x)).asnumpy()
    exact = getattr(np, name)(x.astype(wider))
    rounded, info = exact.astype(x.dtype), np.finfo(x.dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    actual, exact = actual[finite], exact[finite]
    exponent = np.where(exact == 0, info.minexp, np.maximum(np.frexp(exact)[1] - 1, info.minexp))
    return float(np.ldexp(abs(actual - exact), info.nmant - exponent).max(initial=0))


def main() -> None:
    if np.finfo(np.longdouble).nmant <= np.finfo(np.float64).nmant:
        raise SystemExit("long double is no wider than double here, so it cannot be the reference")
    settings.cache_folder = None
    np.seterr(all="ignore")
    print("| Worst error, ulp | float32 | float64 |\n| --- | --- | --- |")
    for name in "exp", "log", "tanh", "sin", "cos":
        single = np.max([worst_error(name, x, np.float64) for x in every_float32()])
        double = np.max([worst_error(name, x, np.longdouble) for x in some_float64()])
        print(f"| `{name}` | {single:.2f} | {double:.2f} |", flush=True)


if __name__ == "__main__":
    main()

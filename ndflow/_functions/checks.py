"""Checks of values that do not wait for them."""

from __future__ import annotations

from ndflow._ndarray import NDArray, compute
from ndflow.ops.families.numerics import REQUIRE


def required(array: NDArray, condition: NDArray | bool, message: str) -> NDArray:
    """Return a copy, which fails with a `ValueError` unless `condition` holds everywhere.

    A plain bool is checked at once, with no copy.
    """
    if not isinstance(condition, NDArray):
        if not condition:
            raise ValueError(message)
        return array
    return compute(REQUIRE, [array, condition], message=message)

"""Comparing what ndflow gives with what the model expects."""

from __future__ import annotations

import numpy as np

from ndflow._stress import StressError
from ndflow._stress.failures import number_of
from ndflow.storage.pool import Buffer


def compare_values(found: Buffer | Exception, expected: Buffer) -> None:
    if isinstance(found, Exception):
        raise StressError(f"wrong result: expected values, but got {found!r}") from found
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        raise StressError(
            f"wrong result: expected {expected.dtype} of shape {expected.shape}, "
            f"but got {found.dtype} of shape {found.shape}"
        )
    if not np.array_equal(found, expected):
        wrong = np.argwhere(found != expected)
        first = tuple(wrong[0].tolist())
        raise StressError(
            f"wrong result: {len(wrong)} of {found.size} elements differ; "
            f"at {first}, expected {expected[first]}, but got {found[first]}"
        )


def compare_failure(found: object, expected: int) -> None:
    if not isinstance(found, Exception):
        raise StressError(f"lost failure: expected failure {expected}, but got values")
    if number_of(found) != expected:
        raise StressError(f"wrong failure: expected {expected}, but got {found!r}") from found

"""Building the sample calls that each op carries, from which its tests are driven."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ndflow.ops.registry import Sample

Domain = tuple[float, float]

ANYWHERE: Domain = (-2, 2)
POSITIVE: Domain = (0.3, 3)
# Shapes of two inputs: equal, broadcast on either side, and with no elements.
PAIRS = [((3,), (3,)), ((2, 1), (3,)), ((), (2, 2)), ((1, 2), (0, 1))]

_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


def sample(*inputs: Any, domain: Domain = ANYWHERE, **attributes: Any) -> Sample:
    """An input is data, or else a tuple: the shape of floats, no two of which are close."""
    (low, high), arrays, used = domain, [], 1
    for item in inputs:
        if type(item) is tuple:
            fractions = np.arange(used, used := used + math.prod(item)) * _GOLDEN_RATIO % 1
            item = (low + (high - low) * fractions).reshape(item)
        arrays.append(np.asarray(item))
    return Sample(arrays, attributes)


def of_any_shape(domain: Domain = ANYWHERE, **attributes: Any) -> list[Sample]:
    return [sample(shape, domain=domain, **attributes) for shape in [(), (2, 3), (0, 2)]]


def no_indices() -> Any:
    return np.zeros(0, np.intp)

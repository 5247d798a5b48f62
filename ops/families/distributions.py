"""Random draws beyond the uniform and the normal."""

from __future__ import annotations

from typing import Any

import numpy as np

from ndflow.ops.families.like import broadcasting
from ndflow.ops.families.random import distribution
from ndflow.ops.gradients import CONSTANT, Gradient, refusal
from ndflow.ops.registry import Op
from ndflow.storage.pool import Buffer


def _numpys(name: str, gradient: Gradient, *parameters: Any) -> Op:
    def draw(generator: np.random.Generator, out: Buffer, *parameters: Buffer) -> None:
        out[...] = getattr(generator, name)(*parameters, out.shape)

    return distribution(name, draw, gradient, *parameters)


_NO_PATH = refusal("a gamma or beta draw has no gradient by its parameters; use detach()")

EXPONENTIAL = _numpys("exponential", broadcasting(lambda g, y, a: g * y / a), [0.5, 2.0])
GAMMA = _numpys("gamma", _NO_PATH, [1, 3], 2)
BETA = _numpys("beta", _NO_PATH, [1, 3], 2)
POISSON = _numpys("poisson", CONSTANT, [0.5, 20.0])
BINOMIAL = _numpys("binomial", CONSTANT, [5, 50], 0.3)

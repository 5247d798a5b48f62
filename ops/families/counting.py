"""Ops between positions and counts: searching sorted data, counting, and repeating."""

from __future__ import annotations

from typing import Any

import numpy as np

from ndflow.ops.families.samples import no_indices, sample
from ndflow.ops.gradients import CONSTANT, nd, partials
from ndflow.ops.inference import Known, Rule, always, shape_rule
from ndflow.ops.registry import Op
from ndflow.ops.shapes import Extents, compatible


def _check_flat(shape: Extents) -> None:
    if len(shape) != 1:
        raise ValueError(f"the array must be 1-D, got shape {shape}; use ravel")


def _search_shape(haystack: Extents, needles: Extents, *, side: str) -> Extents:
    _check_flat(haystack)
    if side not in ("left", "right"):
        raise ValueError(f"side must be 'left' or 'right', got {side!r}")
    return needles


def _counts_shape(integers: Extents, *weights: Extents, **attributes: Any) -> Extents:
    _check_flat(integers)
    if weights and not compatible(integers, *weights):
        raise ValueError(f"the weights have shape {weights[0]}, but the values {integers}")
    return (None,)


def _from_integers(result: type) -> Rule:
    def rule(inputs: Known, outputs: Known, /, **attributes: Any) -> tuple[Known, Known]:
        if inputs[0] is not None and inputs[0].kind not in "biu":
            raise TypeError(f"the array must hold integers, got {inputs[0]}; use astype")
        return inputs, [np.dtype(result)]

    return rule


SEARCHSORTED = Op(
    "searchsorted",
    np.searchsorted,
    shape_rule(_search_shape),
    always(np.intp),
    gradient=CONSTANT,
    returns_scalar=True,
    samples=lambda: [
        sample([-1.0, 0, 1], (2, 2), side="left"),
        sample([1, 2, 2], 2, side="right"),
        sample((0,), (2,), side="left"),
    ],
)
BINCOUNT = Op(
    "bincount",
    lambda integers, minlength: np.bincount(integers.astype(np.intp, copy=False), None, minlength),
    shape_rule(_counts_shape),
    _from_integers(np.intp),
    gradient=CONSTANT,
    samples=lambda: [sample([3, 0, 3], minlength=5), sample(no_indices(), minlength=0)],
)
WEIGHTED_BINCOUNT = Op(
    "weighted_bincount",
    # With no values, NumPy would give integers.
    lambda integers, weights, minlength: np.bincount(
        integers.astype(np.intp, copy=False), weights, minlength
    ).astype(float, copy=False),
    shape_rule(_counts_shape),
    _from_integers(float),
    gradient=partials(None, lambda g, a: nd.take(g, a)),
    samples=lambda: [sample([3, 0, 3], (3,), minlength=0), sample(no_indices(), (0,), minlength=2)],
)
# Each position, as many times as its count says.
REPEATED_POSITIONS = Op(
    "repeated_positions",
    lambda counts: np.repeat(np.arange(len(counts)), counts.astype(np.intp, copy=False)),
    shape_rule(_counts_shape),
    _from_integers(np.intp),
    gradient=CONSTANT,
    samples=lambda: [sample([2, 0, 1]), sample(no_indices())],
)

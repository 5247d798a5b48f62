"""Inference rules, and the defaults for an op that has none.

A rule takes what is known of an op's inputs and outputs, as two lists with None for the unknown,
and returns both, refined.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

Known: TypeAlias = list[Any]
Rule: TypeAlias = Callable[..., tuple[Known, Known]]

DENSE, CSR, ROW_SPARSE = "default", "csr", "row_sparse"
SPARSE = CSR, ROW_SPARSE


def dynamic_shape(inputs: Known, outputs: Known, /, **attributes: Any) -> tuple[Known, Known]:
    """The shapes are whatever the kernel returns."""
    return inputs, outputs


def same_type(inputs: Known, outputs: Known, /, **attributes: Any) -> tuple[Known, Known]:
    """Every unknown dtype takes the first known one, looking at outputs and then inputs."""
    known = [dtype for dtype in (*outputs, *inputs) if dtype is not None]
    if not known:
        return inputs, outputs
    for dtype in known:
        if dtype != known[0]:
            raise TypeError(
                f"all inputs and outputs must have the same dtype, got {known[0]} and {dtype}; "
                "convert with astype, or give the op an infer_dtype rule"
            )
    return [known[0]] * len(inputs), [known[0]] * len(outputs)


def default_storage(inputs: Known, outputs: Known, /, **attributes: Any) -> tuple[Known, Known]:
    """Unknown storage types become dense."""
    return [stype or DENSE for stype in inputs], [stype or DENSE for stype in outputs]


def forward(function: Callable[..., Any]) -> Rule:
    """Make a rule from `function(*inputs, **attributes)`, which returns the one output.

    It is called only once every input is known (for a shape: once its rank is).
    """

    def rule(inputs: Known, outputs: Known, /, **attributes: Any) -> tuple[Known, Known]:
        for known in inputs:
            if known is None:  # Not `in`: a dtype compares equal to None if it is float64.
                return inputs, outputs
        return inputs, [function(*inputs, **attributes)]

    return rule


like_first = forward(lambda first, *others, **attributes: first)


def no_extents(inputs: Known, outputs: Known, /, **attributes: Any) -> tuple[Known, Known]:
    """The output is 0-d."""
    return inputs, [()]


def given_dtype(inputs: Known, outputs: Known, /, **attributes: Any) -> tuple[Known, Known]:
    """The output has the dtype of the op's `dtype` attribute."""
    return inputs, [attributes["dtype"]]

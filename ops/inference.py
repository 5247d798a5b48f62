"""Inference rules, and the defaults for an op that has none.

A rule takes what is known of an op's inputs and outputs, as two lists with None for the unknown,
and returns both, refined. It says only what is forced. Its caller merges the answer with what it
knew and reports any conflict, so a rule may return less than it was given.

A dtype compares equal to None if it is float64, so rules test with `is`, never with `in`.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from ndflow.ops.shapes import Extents, Shape, compatible

Known: TypeAlias = list[Any]
Rule: TypeAlias = Callable[..., tuple[Known, Known]]

DENSE, CSR, ROW_SPARSE = "default", "csr", "row_sparse"
SPARSE = CSR, ROW_SPARSE

_DTYPES = tuple(dict.fromkeys(map(np.dtype, "?bBhHiIqQefdgFDG")))
_MOST_UNKNOWN_DTYPES = 3
# Extents that no array has, and that no slice turns into one another.
_MARKS = tuple((1 << 61) + (axis << 40) for axis in range(32))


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


def shape_rule(function: Callable[..., Shape], back: Callable[..., Known] | None = None) -> Rule:
    """Make a rule from `function(*inputs, **attributes)`, which returns the one output's shape.

    It is called once every input's rank is known. Once the output's is, so is
    `back(output, *inputs, **attributes)`, which returns what that forces on each input.
    """

    def rule(inputs: Known, outputs: Known, /, **attributes: Any) -> tuple[Known, Known]:
        result = None if None in inputs else function(*inputs, **attributes)
        if back and outputs[0] is not None and compatible(result, outputs[0]):
            inputs = back(outputs[0], *inputs, **attributes)
        return inputs, [result]

    return rule


def carrying(function: Callable[..., Shape], count: int = 1) -> Rule:
    """Make the shape rule of an op that carries axes of its first `count` inputs to its output.

    To go backward, it runs `function` on marked extents, and sees where they come out.
    """

    def back(output: Extents, *inputs: Shape, **attributes: Any) -> Known:
        found = list(inputs)
        blank = [shape and (None,) * len(shape) for shape in inputs]
        for position, shape in enumerate(inputs[:count]):
            before, after = blank[:position], blank[position + 1 :]
            if None in before + after:
                continue
            fitting = []
            for rank in range(len(_MARKS)) if shape is None else [len(shape)]:
                with contextlib.suppress(ValueError, IndexError):  # This rank is impossible.
                    marked = function(*before, _MARKS[:rank], *after, **attributes)
                    if marked is not None and len(marked) == len(output):
                        extents = dict(zip(marked, output, strict=True))
                        fitting.append(tuple(map(extents.get, _MARKS[:rank])))
            if len(fitting) == 1 and len(shape or ()) <= len(_MARKS):
                found[position] = fitting[0]
        return found

    return shape_rule(function, back)


def dtype_rule(function: Callable[..., Any]) -> Rule:
    """Make a rule from `function(*inputs, **attributes)`, which returns the one output's dtype.

    While inputs are unknown, it tries every dtype for them, and keeps what all that fit agree on.
    """

    @functools.lru_cache(maxsize=256, typed=True)
    def agreed(*known: Any, **attributes: Any) -> Sequence[Any]:
        *inputs, output = known
        fitting = []
        for trial in itertools.product(*(_DTYPES if x is None else [x] for x in inputs)):
            with contextlib.suppress(TypeError):
                fitting.append((*trial, function(*trial, **attributes)))
        # If none gives the output, what they do give shows the caller the conflict.
        fitting = [row for row in fitting if output is None or row[-1] == output] or fitting
        columns = [set(column) for column in zip(*fitting, strict=True)]
        return [column.pop() if len(column) == 1 else None for column in columns] or known

    def rule(inputs: Known, outputs: Known, /, **attributes: Any) -> tuple[Known, Known]:
        unknown = sum(dtype is None for dtype in inputs)
        if not unknown:
            return inputs, [function(*inputs, **attributes)]
        if unknown > _MOST_UNKNOWN_DTYPES:
            return inputs, outputs
        *found, result = agreed(*inputs, *outputs, **attributes)
        return found, [result]

    return rule


def like_first(inputs: Known, outputs: Known, /, **attributes: Any) -> tuple[Known, Known]:
    """The output has the shape, or the dtype, of the first input."""
    return inputs if outputs[0] is None else [outputs[0], *inputs[1:]], inputs[:1]


def like_second(inputs: Known, outputs: Known, /, **attributes: Any) -> tuple[Known, Known]:
    rest, outputs = like_first(inputs[1:], outputs)
    return [inputs[0], *rest], outputs


def always(dtype: Any) -> Rule:
    """Make the rule of an op whose output has one dtype, whatever its inputs'."""
    return lambda inputs, outputs, /, **attributes: (inputs, [np.dtype(dtype)])


def no_extents(inputs: Known, outputs: Known, /, **attributes: Any) -> tuple[Known, Known]:
    """The output is 0-d."""
    return inputs, [()]


def given_dtype(inputs: Known, outputs: Known, /, **attributes: Any) -> tuple[Known, Known]:
    """The output has the dtype of the op's `dtype` attribute."""
    return inputs, [attributes["dtype"]]

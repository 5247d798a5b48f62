"""Matrix products."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from ndflow.ops.families.like import known_like, reshape_like, sum_like
from ndflow.ops.families.samples import sample
from ndflow.ops.gradients import Array, Gradient, Pull, nd, partials
from ndflow.ops.inference import Known, dtype_rule, like_second
from ndflow.ops.multiplying import multiply
from ndflow.ops.registry import Op, Sample
from ndflow.ops.shapes import (
    Extents,
    FixedShape,
    Shape,
    broadcast,
    compatible,
    differ,
    generalize,
    intersect,
    is_fixed,
    unbroadcast,
)


def _matmul_shape(left: Extents, right: Extents) -> Extents:
    if not left or not right:
        raise ValueError(f"got shapes {left} and {right}; to multiply by a scalar, use *")
    inner = right[-2] if len(right) > 1 else right[0]
    if differ(left[-1], inner):
        raise ValueError(
            f"shapes {left} and {right} are not aligned: {left[-1]} is not {inner}; "
            "the first needs as many columns as the second has rows"
        )
    columns = right[-1:] if len(right) > 1 else ()
    return (*broadcast(left[:-2], right[:-2]), *left[-2:-1], *columns)


def _matmul_rule(inputs: Known, outputs: Known) -> tuple[Known, Known]:
    result = None if None in inputs else _matmul_shape(*inputs)
    output = result if outputs[0] is None else outputs[0]
    if output is None or all(map(is_fixed, inputs)) or not compatible(result, output):
        return inputs, [result]
    # A vector, a matrix or a stack of them may stand for an unknown rank: keep what all agree on.
    ranks = range(1, len(output) + 2)
    choices = ([(None,) * rank for rank in ranks] if x is None else [x] for x in inputs)
    trials = [
        _operands(output, left, right)
        for left, right in itertools.product(*choices)
        if len(_matmul_shape(left, right)) == len(output)
    ]
    if not trials:
        raise ValueError(f"no product of shapes {inputs[0]} and {inputs[1]} has shape {output}")
    fitting = [trial for trial in trials if _fits(output, inputs, trial)] or trials
    return [_agreed(side) for side in zip(*fitting, strict=True)], [result]


def _operands(output: Extents, left: Extents, right: Extents) -> tuple[Extents, Extents]:
    """Return what a product's shape, and each other, force on operands of known ranks."""
    has_rows, has_columns = len(left) > 1, len(right) > 1
    split = len(output) - has_rows - has_columns
    rows, columns = output[split : split + has_rows], output[split + has_rows :]
    first, second = unbroadcast(output[:split], left[:-2], right[:-2])
    inner = right[-1 - has_columns] if left[-1] is None else left[-1]
    return (*(first or ()), *rows, inner), (*(second or ()), inner, *columns)


def _fits(output: Extents, known: Known, trial: tuple[Extents, Extents]) -> bool:
    if not all(map(compatible, known, trial)):
        return False
    operands = (b if a is None else intersect(a, b) for a, b in zip(known, trial, strict=True))
    try:
        return compatible(_matmul_shape(*operands), output)
    except ValueError:
        return False


def _agreed(shapes: Sequence[Shape]) -> Shape:
    is_one_rank = len({len(shape or ()) for shape in shapes}) == 1
    return functools.reduce(generalize, shapes) if is_one_rank else None


def _matmul_work(inputs: Sequence[FixedShape], outputs: Sequence[FixedShape]) -> float:
    multiplications = math.prod(outputs[0]) * inputs[0][-1]
    return max(multiplications / 16, *map(math.prod, (*inputs, *outputs)))


def _rank(array: Array) -> int | None:
    return None if array.known_shape is None else len(array.known_shape)


def as_matrix(array: Array, operand: Array, axis: int) -> Array:
    """Give `array` the axis that a product gives to `operand`, if that is a vector."""
    if (rank := _rank(operand)) is None:
        return operand._apply(AS_MATRIX, array, axis=axis)
    return nd.expand_dims(array, axis) if rank == 1 else array


def _left_gradient(g: Array, left: Array, right: Array) -> Array:
    """`left` lends only its shape."""
    match _rank(left), _rank(right):
        case int(), 1:
            return nd.expand_dims(g, -1) * right
        case 1, 2:
            return right @ g
        case int(), 2:
            return g @ right.mT
    g = as_matrix(as_matrix(g, right, -1), left, -2)
    return sum_like(g @ as_matrix(right, right, -1).mT, left)


def _right_gradient(g: Array, left: Array, right: Array) -> Array:
    """`right` lends only its shape."""
    match _rank(left), _rank(right):
        case 1, 1:
            return g * left
        case 2, 1:
            return g @ left
        case 2, 2:
            return left.mT @ g
        case int(rank), 2 if rank > 2 and is_fixed(right.known_shape) and right.size:
            # One product over the whole stack, and no copy of `right` for each of its matrices.
            rows, columns = right.shape
            return left.reshape(-1, rows).mT @ g.reshape(-1, columns)
    g = as_matrix(as_matrix(g, right, -1), left, -2)
    product = sum_like(as_matrix(left, left, -2).mT @ g, as_matrix(right, right, -1))
    return product if (_rank(right) or 0) > 1 else reshape_like(product, right)


def _matmul_gradient(pull: Pull) -> list[Array]:
    (g,), (left, right) = pull.grads, pull.inputs
    results = [None, None]
    if pull.wanted[0]:
        results[0] = known_like(_left_gradient(g, like := pull.like(0), right), like)
    if pull.wanted[1]:
        results[1] = known_like(_right_gradient(g, left, like := pull.like(1)), like)
    return results


def _products() -> list[Sample]:
    lefts, rights = [(3,), (2, 3), (2, 1, 2, 3)], [(3,), (3, 4), (2, 3, 1)]
    empty = [((0, 3), (3, 2)), ((2, 0), (0, 2)), ((2, 1, 0), (0, 2)), ((0,), (0,))]
    return [sample(*shapes) for shapes in [*itertools.product(lefts, rights), *empty]]


AS_MATRIX = Op(
    "as_matrix",
    lambda operand, array, axis: np.expand_dims(array, axis) if operand.ndim == 1 else array,
    infer_dtype=like_second,
    gradient=partials(None, lambda g, like: reshape_like(g, like)),
    shape_only=True,
    samples=lambda: [
        sample((2,), (3,), axis=-2),
        sample((2, 2), (3,), axis=-1),
        sample((0,), (0,), axis=-1),
    ],
)
MATMUL = Op(
    "matmul",
    multiply,
    _matmul_rule,
    dtype_rule(lambda left, right: np.matmul.resolve_dtypes((left, right, None))[-1]),
    gradient=Gradient(_matmul_gradient, lambda position, *counts: [1 - position]),
    fills_out=True,
    returns_scalar=True,
    work=_matmul_work,
    samples=_products,
)

"""Factorisations of matrices and of stacks of them, by NumPy's LAPACK."""

from __future__ import annotations

import contextvars
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from ndflow.ops import blas
from ndflow.ops.families.like import extent_of, known_like, reshape_like, sum_like
from ndflow.ops.families.products import as_matrix
from ndflow.ops.families.samples import sample
from ndflow.ops.gradients import Array, Gradient, Pull, keeps_inputs, nd, partials
from ndflow.ops.inference import Known, Rule, dtype_rule, shape_rule
from ndflow.ops.registry import Op, Sample
from ndflow.ops.shapes import Extents, FixedShape, broadcast, broadcasts_to, differ
from ndflow.storage.pool import Buffer, DType

# In multiplications for one matrix. From here on, BLAS's threads pay for running alone.
_LARGE = 1 << 24

# Takes the shapes of an op's inputs, and gives roughly the multiplications for one matrix.
Cost = Callable[..., float]


def define(
    name: str, function: Callable[..., Any], cost: Cost, shapes: Rule, dtypes: Rule, **rest: Any
) -> Op:
    def kernel(*buffers: Buffer, **attributes: Any) -> Any:
        is_large = cost(*(buffer.shape for buffer in buffers), **attributes) >= _LARGE
        # NumPy changes the floating-point mode meanwhile, which Ctrl-C could leave changed.
        call = partial(contextvars.copy_context().run, function, *buffers, **attributes)
        return blas.run_alone(call) if is_large else blas.run_shared(call)

    def work(inputs: Sequence[FixedShape], outputs: Sequence[FixedShape]) -> float:
        stack = max(1, *(math.prod(shape[:-2]) for shape in (*inputs, *outputs)))
        return max(stack * cost(*inputs), *map(math.prod, (*inputs, *outputs)))

    return Op(name, kernel, shapes, dtypes, work=work, **rest)


def computed_in(*dtypes: DType, **attributes: Any) -> DType:
    for dtype in dtypes:
        if dtype.char in "egG":
            raise TypeError(f"{dtype} is unsupported in linalg; convert the array with astype")
    return np.result_type(*(x if x.kind in "fc" else np.float64 for x in dtypes))


def real_part(dtype: DType, **attributes: Any) -> DType:
    return np.finfo(computed_in(dtype)).dtype


def matrices(shape: Extents, *, square: bool) -> tuple[Extents, int | None, int | None]:
    """Return the shape of the stack, and the numbers of rows and of columns."""
    if len(shape) < 2:
        raise LinAlgError(f"got shape {shape}; the array must be at least two-dimensional")
    rows, columns = shape[-2:]
    if square:
        if differ(rows, columns):
            raise LinAlgError(f"got shape {shape}; the last 2 dimensions must be square")
        rows = columns = columns if rows is None else rows
    return shape[:-2], rows, columns


# Linear systems.


def _solve_shape(a: Extents, b: Extents) -> Extents:
    stack, size, _ = matrices(a, square=True)
    if not b or differ(size, rows := b[-2:][0]):
        raise ValueError(
            f"shapes {a} and {b} are not aligned; the second needs as many rows as the first, "
            "and for a stack of vectors that is b[..., None]"
        )
    size = rows if size is None else size
    return (*stack, size) if len(b) == 1 else (*broadcast(stack, b[:-2]), size, b[-1])


def _solve_cost(a: FixedShape, b: FixedShape) -> float:
    return a[-1] ** 2 * (a[-1] / 3 + (b[-1] if len(b) > 1 else 1))


def _solve_gradient(pull: Pull) -> list[Array]:
    (g,), (a, _), (x,), b = pull.grads, pull.inputs, pull.outputs, pull.like(1)
    solved = nd.linalg.solve(a.mT, as_matrix(g, b, -1))
    results = [None, None]
    if pull.wanted[0]:
        results[0] = sum_like(-solved @ as_matrix(x, b, -1).mT, a)
    if pull.wanted[1]:
        results[1] = reshape_like(sum_like(solved, as_matrix(b, b, -1)), b)
    return results


def _systems() -> list[Sample]:
    shapes = [
        ((3, 3), (3,)),
        ((3, 3), (3, 2)),
        ((2, 2, 2), (2,)),
        ((2, 1, 2, 2), (2, 2, 1)),
        ((0, 0), (0,)),
        ((0, 2, 2), (2, 1)),
    ]
    samples = [sample(*pair) for pair in shapes]
    return [sample(a + 5 * np.eye(a.shape[-1]), b) for (a, b), _ in samples]  # far from singular


SOLVE = define(
    "solve",
    np.linalg.solve,
    _solve_cost,
    shape_rule(_solve_shape),
    dtype_rule(computed_in),
    gradient=Gradient(_solve_gradient, lambda position, *counts: [0] if position else [0, 2]),
    samples=_systems,
)


# Singular values.


def _values_shape(a: Extents, *, hermitian: bool) -> Extents:
    stack, rows, columns = matrices(a, square=hermitian)
    return (*stack, None if rows is None or columns is None else min(rows, columns))


def _svd_shapes(
    inputs: Known, outputs: Known, *, full_matrices: bool, hermitian: bool
) -> tuple[Known, Known]:
    (a,) = inputs
    if a is None:
        return inputs, outputs
    stack, rows, columns = matrices(a, square=hermitian)
    values = _values_shape(a, hermitian=hermitian)
    left, right = (rows, columns) if full_matrices else (values[-1], values[-1])
    return inputs, [(*stack, rows, left), values, (*stack, right, columns)]


def _svd_dtypes(inputs: Known, outputs: Known, **attributes: Any) -> tuple[Known, Known]:
    (a,) = inputs
    return inputs, outputs if a is None else [computed_in(a), real_part(a), computed_in(a)]


def _svd_cost(a: FixedShape, *, full_matrices: bool = False, hermitian: bool = False) -> float:
    shorter, longer = sorted(a[-2:])
    return 4 * shorter * longer * (longer if full_matrices else shorter)


def as_read(gradient: Array, a: Array, hermitian: bool) -> Array:
    """If only the lower triangle was read, each of its elements also stood for its mirror image."""
    if hermitian:
        columns = nd.arange(extent_of(a, -1), device=a.device)
        above, on = columns[:, None] < columns, columns[:, None] == columns
        gradient = nd.where(above, 0, nd.where(on, gradient, gradient + gradient.mT))
    return known_like(gradient, a)


def _values_gradient(g: Array, a: Array, hermitian: bool) -> Array:
    u, _, vh = nd.linalg.svd(a, full_matrices=False, hermitian=hermitian)
    return as_read((u * g[..., None, :]) @ vh, a, hermitian)


def over(numerator: Array, denominator: Array) -> Array:
    """Divide, with 0/0 as 0: a vector that nothing used need not be unique."""
    return numerator / nd.where((numerator == 0) & (denominator == 0), 1, denominator)


def _svd_gradient(pull: Pull) -> list[Array]:
    """As in Townsend, "Differentiating the Singular Value Decomposition" (2016)."""
    (du, ds, dvh), (u, s, vh) = pull.grads, pull.outputs
    count = extent_of(s, -1)
    reaches_extras = (du[..., count:] != 0).any((-2, -1)) | (dvh[..., count:, :] != 0).any((-2, -1))
    u, du, v, dv = (x[..., :count] for x in (u, du, vh.mT, dvh.mT))
    across, down = s[..., None, :], s[..., None]
    left, right = u.mT @ du, v.mT @ dv
    turns = (left - left.mT) * across + down * (right - right.mT)
    is_diagonal = nd.eye(count, dtype=bool, device=s.device)
    gaps = nd.where(is_diagonal, 1, (across - down) * (across + down))
    middle = nd.where(is_diagonal, ds[..., None], over(turns, gaps))
    # The other two terms are what leaves the span of the vectors.
    total = (u @ middle + over(du - u @ left, across)) @ v.mT
    total = total + u @ over(dv - v @ right, across).mT
    total = nd.where(reaches_extras[..., None, None], np.nan, total)
    return [as_read(total, pull.like(0), pull.attributes["hermitian"])]


def _decompositions(**attributes: Any) -> list[Sample]:
    cases = [((3, 2), False), ((2, 2, 3), False), ((3, 3), True), ((0, 2), False)]
    return [sample(shape, hermitian=hermitian, **attributes) for shape, hermitian in cases]


SVD = define(
    "svd",
    np.linalg.svd,
    _svd_cost,
    _svd_shapes,
    _svd_dtypes,
    gradient=Gradient(_svd_gradient, lambda *counts: [1, 2, 3]),
    num_outputs=3,
    samples=lambda: [
        *_decompositions(full_matrices=False),
        sample((2, 2), full_matrices=True, hermitian=False),
    ],
)
SVDVALS = define(
    "svdvals",
    partial(np.linalg.svd, compute_uv=False),
    _svd_cost,
    shape_rule(_values_shape),
    dtype_rule(real_part),
    gradient=partials(_values_gradient),
    samples=_decompositions,
)


# Least squares. Singular values up to `rtol` times the greatest are dropped.


def _pinv_shape(a: Extents, rtol: Extents, *, hermitian: bool) -> Extents:
    stack, rows, columns = matrices(a, square=hermitian)
    if not broadcasts_to(rtol, stack):
        raise ValueError(f"tolerances of shape {rtol} do not fit matrices of shape {a}")
    return (*stack, columns, rows)


def _pinv(a: Buffer, rtol: Buffer, *, hermitian: bool) -> Buffer:
    return np.linalg.pinv(a, rtol, hermitian).astype(computed_in(a.dtype), copy=False)


def _through_inverse(g: Array, y: Array, a: Array) -> Array:
    """As in Golub and Pereyra (1973). Unlike that of the SVD, it allows equal singular values."""
    rows, columns = (a.known_shape or (None, None))[-2:]
    if rows is not None and columns is not None and rows < columns:
        return _through_inverse(g.mT, y.mT, a.mT).mT  # This keeps the square products small.
    # The last two terms are what leaves the span of the columns, and that of the rows.
    square = y @ g.mT
    return (g.mT - a @ square) @ (y @ y.mT) + y.mT @ (square - square @ (y @ a) - square.mT)


def _through_dropping(g: Array, a: Array, rtol: Array) -> Array:
    """Dropped singular values that are not 0 turn the vectors of those that are kept."""
    u, s, vh = nd.linalg.svd(a, full_matrices=False)
    is_kept = s > s[..., :1] * rtol[..., None]
    straddles = is_kept[..., None] != is_kept[..., None, :]
    larger, smaller = (f(s[..., None], s[..., None, :]) for f in (nd.maximum, nd.minimum))
    ratio = nd.where(straddles, smaller, 0) / nd.where(straddles, larger, 1)
    inner = u.mT @ g @ vh.mT
    return g + u @ (ratio * (ratio * inner + inner.mT) / (1 - ratio * ratio)) @ vh


def _pinv_gradient(g: Array, y: Array, a: Array, b: Array, hermitian: bool) -> Array:
    whole = nd.tril(a) + nd.tril(a, -1).mT if hermitian else a
    return as_read(_through_dropping(_through_inverse(g, y, whole), whole, b), a, hermitian)


def _lstsq_shapes(inputs: Known, outputs: Known) -> tuple[Known, Known]:
    a, b, rtol = inputs
    if a is None or b is None:
        return inputs, outputs
    if len(a) != 2 or len(b) != 2 or rtol or differ(a[0], b[0]):
        raise LinAlgError(f"need matrices with as many rows and one tolerance, got shapes {inputs}")
    return inputs, [(a[1], b[1]), _values_shape(a, hermitian=False)]


def _lstsq_dtypes(inputs: Known, outputs: Known) -> tuple[Known, Known]:
    a, b, _ = inputs
    if a is None or b is None:
        return inputs, outputs
    return inputs, [dtype := computed_in(a, b), real_part(dtype)]


def _lstsq(a: Buffer, b: Buffer, rtol: Buffer) -> tuple[Buffer, Buffer]:
    solution, _, _, values = np.linalg.lstsq(a, b, rtol.item())
    return solution, values


def _lstsq_gradient(pull: Pull) -> list[Array]:
    """The solution is `pinv(a) @ b`, though multiplying that out would lose accuracy."""
    (dx, ds), (a, b, rtol) = pull.grads, pull.inputs
    y = nd.linalg.pinv(a, rtol)
    results = [None, known_like(y.mT @ dx, b), None]
    if pull.wanted[0]:
        results[0] = _pinv_gradient(dx @ b.mT, y, a, rtol, False) + _values_gradient(ds, a, False)
    return results


PINV = define(
    "pinv",
    _pinv,
    lambda a, rtol, **attributes: _svd_cost(a),
    shape_rule(_pinv_shape),
    dtype_rule(lambda a, rtol, **attributes: computed_in(a)),
    gradient=partials(_pinv_gradient, None),
    samples=lambda: [
        sample(*inputs, 1e-3, **attributes) for inputs, attributes in _decompositions()
    ],
)
LSTSQ = define(
    "lstsq",
    _lstsq,
    lambda a, b, rtol: _svd_cost(a) + math.prod(a) * b[-1],
    _lstsq_shapes,
    _lstsq_dtypes,
    gradient=Gradient(_lstsq_gradient, keeps_inputs),
    num_outputs=2,
    samples=lambda: [sample((rows, 3), (rows, 2), 1e-3) for rows in (4, 2, 0)],
)

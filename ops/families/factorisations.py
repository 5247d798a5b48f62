"""Inverses, determinants, eigenvalues, and the Cholesky and QR factorisations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ndflow.ops.families.like import extent_of, known_like
from ndflow.ops.families.linalg import as_read, computed_in, define, matrices, over, real_part
from ndflow.ops.families.samples import sample
from ndflow.ops.gradients import THROUGH_COMPLEX, Array, Gradient, Pull, nd, partials
from ndflow.ops.inference import Known, Rule
from ndflow.ops.registry import Op, Sample
from ndflow.ops.shapes import Extents, FixedShape
from ndflow.storage.pool import Buffer, DType


def _each(*functions: Callable[..., Any]) -> Rule:
    """Make the rule of an op with one input from a function for each output."""

    def rule(inputs: Known, outputs: Known, /, **attributes: Any) -> tuple[Known, Known]:
        (a,) = inputs
        return inputs, outputs if a is None else [f(a, **attributes) for f in functions]

    return rule


def _square(a: Extents) -> Extents:
    stack, rows, columns = matrices(a, square=True)
    return (*stack, rows, columns)


def _vector(a: Extents) -> Extents:
    return _square(a)[:-1]


def _scalar(a: Extents) -> Extents:
    return _square(a)[:-2]


def _complex(dtype: DType) -> DType:
    return np.result_type(computed_in(dtype), np.complex64)


def _positive_definite() -> list[Sample]:
    stacks = [sample(shape).inputs[0] for shape in [(3, 3), (2, 2, 2), (0, 0)]]
    return [sample(a + 6 * np.eye(a.shape[-1])) for a in stacks]


def _of_squares(
    name: str,
    cost: float,
    results: list[tuple[Callable[..., Extents], Callable[..., DType]]],
    gradient: Gradient,
    kernel: Callable[..., Any] | None = None,
) -> Op:
    """`cost` is in cubes of the matrix's size. Each result has a shape and a dtype function."""
    shapes, dtypes = zip(*results, strict=True)
    return define(
        name,
        kernel or getattr(np.linalg, name),
        lambda a: cost * a[-1] ** 3,
        _each(*shapes),
        _each(*dtypes),
        gradient=gradient,
        num_outputs=len(results),
        returns_scalar=True,
        samples=_positive_definite,
    )


def _identity_like(a: Array) -> Array:
    return nd.eye(extent_of(a, -1), dtype=bool, device=a.device)


def _determinant_gradient(g: Array, a: Array) -> Array:
    """That of the logarithm of its absolute value."""
    return g[..., None, None] * nd.linalg.inv(a).mT


def _cholesky_gradient(g: Array, y: Array, like: Array) -> Array:
    """As in Murray, "Differentiation of the Cholesky decomposition" (2016)."""
    lower = nd.tril(y.mT @ g)
    lower = nd.where(_identity_like(y), lower * 0.5, lower)
    return as_read(nd.linalg.solve(y.mT, nd.linalg.solve(y.mT, lower).mT), like, True)


def _eigenvalues_gradient(g: Array, a: Array) -> Array:
    vectors = nd.linalg.eigh(a).eigenvectors
    return as_read((vectors * g[..., None, :]) @ vectors.mT, a, True)


def _eigh_gradient(pull: Pull) -> list[Array]:
    (dw, dv), (w, v) = pull.grads, pull.outputs
    is_diagonal = _identity_like(v)
    gaps = nd.where(is_diagonal, 1, w[..., None, :] - w[..., None])
    middle = nd.where(is_diagonal, dw[..., None], over(v.mT @ dv, gaps))
    return [as_read(v @ middle @ v.mT, pull.like(0), True)]


def _eigvals(a: Buffer) -> Buffer:
    return np.linalg.eigvals(a).astype(_complex(a.dtype), copy=False)


def _eig(a: Buffer) -> tuple[Buffer, ...]:
    return tuple(part.astype(_complex(a.dtype), copy=False) for part in np.linalg.eig(a))


def _inner_extent(a: Extents, mode: str) -> int | None:
    _, rows, columns = matrices(a, square=False)
    if mode == "complete":
        return rows
    return None if rows is None or columns is None else min(rows, columns)


def _qr_cost(a: FixedShape, *, mode: str = "reduced") -> float:
    return 2 * min(a[-2:]) * a[-2] * (max(a[-2:]) if mode == "complete" else a[-1])


def _qr_gradient(pull: Pull) -> list[Array]:
    """As in Liao et al., "Differentiable Programming Tensor Networks" (2019)."""
    (dq, dr), (q, r) = pull.grads, pull.outputs
    count = nd.minimum(extent_of(r, -2), extent_of(r, -1)).to_device(r.device)
    reaches_extras = (dq[..., count:] != 0).any((-2, -1))
    q, dq, r, dr = q[..., :count], dq[..., :count], r[..., :count, :], dr[..., :count, :]
    # The columns of a wide matrix beyond the square only follow Q.
    (u, v), (du, dv) = ((x[..., :count], x[..., count:]) for x in (r, dr))
    dq = dq + q @ v @ dv.mT
    lower = nd.tril(u @ du.mT - dq.mT @ q)
    square = nd.linalg.solve(u, (dq + q @ (lower + nd.tril(lower, -1).mT)).mT).mT
    total = nd.where(reaches_extras[..., None, None], np.nan, nd.concat([square, q @ dv], -1))
    return [known_like(total, pull.like(0))]


INV = _of_squares("inv", 1, [(_square, computed_in)], partials(lambda g, y: -y.mT @ g @ y.mT))
DET = _of_squares(
    "det", 0.3, [(_scalar, computed_in)], partials(lambda g, y, a: _determinant_gradient(g * y, a))
)
SLOGDET = _of_squares(
    "slogdet",
    0.3,
    [(_scalar, computed_in), (_scalar, real_part)],
    Gradient(lambda pull: [_determinant_gradient(pull.grads[1], *pull.inputs)], lambda *_: [0]),
)
CHOLESKY = _of_squares("cholesky", 0.2, [(_square, computed_in)], partials(_cholesky_gradient))
EIGVALSH = _of_squares("eigvalsh", 1, [(_vector, real_part)], partials(_eigenvalues_gradient))
EIGH = _of_squares(
    "eigh",
    4,
    [(_vector, real_part), (_square, computed_in)],
    Gradient(_eigh_gradient, lambda *counts: [1, 2]),
)
# These are complex even for real eigenvalues, since no dtype may depend on values.
EIGVALS = _of_squares("eigvals", 10, [(_vector, _complex)], THROUGH_COMPLEX, _eigvals)
EIG = _of_squares("eig", 25, [(_vector, _complex), (_square, _complex)], THROUGH_COMPLEX, _eig)
QR = define(
    "qr",
    np.linalg.qr,
    _qr_cost,
    _each(
        lambda a, mode: (*a[:-1], _inner_extent(a, mode)),
        lambda a, mode: (*a[:-2], _inner_extent(a, mode), a[-1]),
    ),
    _each(computed_in, computed_in),
    gradient=Gradient(_qr_gradient, lambda *counts: [1, 2]),
    num_outputs=2,
    samples=lambda: [
        *(sample(shape, mode="reduced") for shape in [(3, 2), (2, 2, 3), (0, 2)]),
        sample((2, 2), mode="complete"),
    ],
)

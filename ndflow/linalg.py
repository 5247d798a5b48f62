"""Linear algebra, as in `numpy.linalg`. Each function also takes stacks of matrices.

A `LinAlgError` that depends on values, as for a singular matrix, is raised when a result is read.
"""

from __future__ import annotations

from typing import Literal, NamedTuple, overload

from numpy.linalg import LinAlgError

from ndflow._convert import ArrayLike, to_values
from ndflow._ndarray import NDArray, compute, wrap
from ndflow.ops import dispatch
from ndflow.ops.families.linalg import SOLVE, SVD, SVDVALS

__all__ = ["LinAlgError", "solve", "svd"]


class SVDResult(NamedTuple):
    U: NDArray
    S: NDArray
    Vh: NDArray


def solve(a: ArrayLike, b: ArrayLike) -> NDArray:
    """Return the x for which `a @ x` is `b`. Only a 1-D `b` counts as a vector."""
    return compute(SOLVE, [a, b])


@overload
def svd(
    a: ArrayLike, full_matrices: bool = ..., compute_uv: Literal[True] = ..., hermitian: bool = ...
) -> SVDResult: ...
@overload
def svd(
    a: ArrayLike, full_matrices: bool = ..., *, compute_uv: Literal[False], hermitian: bool = ...
) -> NDArray: ...
@overload
def svd(
    a: ArrayLike, full_matrices: bool = ..., compute_uv: bool = ..., hermitian: bool = ...
) -> SVDResult | NDArray: ...
def svd(
    a: ArrayLike, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> SVDResult | NDArray:
    """Return the singular value decomposition `(U, S, Vh)`, or without `compute_uv` only `S`.

    With `hermitian`, only the lower triangle is read.
    """
    if not compute_uv:
        return compute(SVDVALS, [a], hermitian=bool(hermitian))
    attributes = {"full_matrices": bool(full_matrices), "hermitian": bool(hermitian)}
    return SVDResult(*map(wrap, dispatch.apply(SVD, to_values([a]), attributes)))

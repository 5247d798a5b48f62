"""Matrix products."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from ndflow.engine._parallel import run_pieces
from ndflow.ops import blas
from ndflow.ops.inference import forward
from ndflow.ops.registry import Op
from ndflow.ops.shapes import Extents, FixedShape, broadcast, differ
from ndflow.storage.pool import Buffer

# In multiplications. BLAS uses no threads of its own for a product this small.
_UNTHREADED = 8192
# A piece repacks the other matrix, so it must be big enough to pay for that.
_PIECE_MULTIPLICATIONS = 1 << 23
_PIECE_LENGTH = 512
_MOST_PIECES = 64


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


def _matmul_work(inputs: Sequence[FixedShape], outputs: Sequence[FixedShape]) -> float:
    multiplications = math.prod(outputs[0]) * inputs[0][-1]
    return max(multiplications / 16, *map(math.prod, (*inputs, *outputs)))


def _pieces(left: Buffer, right: Buffer, out: Buffer) -> list[tuple[Buffer, Buffer, Buffer]]:
    """Cut a product along the longer side of its result. Only shapes decide, so bits repeat."""
    if left.ndim < 2 or right.ndim < 2:
        return [(left, right, out)]
    length = max(out.shape[-2:])
    count = min(length // _PIECE_LENGTH, out.size * left.shape[-1] // _PIECE_MULTIPLICATIONS)
    count = 1 << (min(max(count, 1), _MOST_PIECES).bit_length() - 1)
    cuts = [
        slice(*ends) for ends in itertools.pairwise(length * i // count for i in range(count + 1))
    ]
    if length == out.shape[-2]:
        return [(left[..., cut, :], right, out[..., cut, :]) for cut in cuts]
    return [(left, right[..., cut], out[..., cut]) for cut in cuts]


def _matmul(left: Buffer, right: Buffer, *, out: Buffer) -> None:
    if out.size * left.shape[-1] <= _UNTHREADED:
        np.matmul(left, right, out=out)
        return
    holder = object()
    try:
        blas.limit(holder)
        run_pieces(np.matmul, _pieces(left, right, out), _MOST_PIECES)
    finally:
        blas.unlimit(holder)


MATMUL = Op(
    "matmul",
    _matmul,
    forward(_matmul_shape),
    forward(lambda left, right: np.matmul.resolve_dtypes((left, right, None))[-1]),
    fills_out=True,
    returns_scalar=True,
    work=_matmul_work,
)

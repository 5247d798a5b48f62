"""The CPU's kernel of `matmul`. Only the operands' layouts decide its pieces, so bits repeat."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np

from ndflow.engine._parallel import run_pieces
from ndflow.ops import blas
from ndflow.storage.pool import Buffer

# In real multiplications. BLAS uses no threads of its own for a product this small.
_UNTHREADED = 8192
_LEAST_PIECE = 1 << 23
_PER_ELEMENT = 8  # What it costs to move one, which is all that counts in a thin product.
_MOST_PIECES = 64
# Both halves of a side repack the other matrix. That is worth it for a second core even if they are
# short, but further pieces may only queue for the same cores.
_LEAST_FIRST_SIDE, _LEAST_SIDE = 64, 1024
# Both halves of the inner dimension fill a whole result, so it must be this many times the longest.
_INNER_RATIO = 4
_FEW_ROWS, _STRIP = 16, 64

_ROWS, _COLUMNS, _INNER = -2, -1, 0  # A result's axes are counted from its last.


class _Product(NamedTuple):
    """All three have one rank, which is 2 or more."""

    left: Buffer
    right: Buffer
    out: Buffer


def multiply(left: Buffer, right: Buffer, *, out: Buffer) -> None:
    each = 4 if out.dtype.kind == "c" else 1
    if each * out.size * left.shape[-1] <= _UNTHREADED:
        np.matmul(left, right, out=out)
    else:
        blas.run_shared(partial(_multiply_in_pieces, left, right, out))


def _multiply_in_pieces(left: Buffer, right: Buffer, out: Buffer) -> None:
    cost = max(out.size * left.shape[-1], _PER_ELEMENT * (left.size + right.size + out.size))
    most = min(cost // _LEAST_PIECE, _MOST_PIECES)
    if most < 2:
        np.matmul(left, right, out)
        return
    pieces = [_as_matrices(left, right, out)]
    sums: list[tuple[Buffer, Buffer]] = []  # a result, and the other part of it
    while 2 * len(pieces) <= most and (axis := _axis_to_halve(pieces[0], len(pieces))) is not None:
        if axis == _INNER:
            pieces = [half for piece in pieces for half in _halve_inner(piece)]
            sums += [(a.out, b.out) for a, b in zip(pieces[::2], pieces[1::2], strict=True)]
        else:
            pieces = [half for piece in pieces for half in _halve_result(piece, axis)]
    run_pieces(_multiply_piece, pieces, _MOST_PIECES)
    for total, part in reversed(sums):
        total += part


def _multiply_piece(left: Buffer, right: Buffer, out: Buffer) -> None:
    is_plain = out.ndim == 2 and left.flags.forc and right.flags.forc
    if is_plain and out.size <= 500:  # For so small a result, `matmul` would keep the GIL.
        out[...] = np.dot(left, right)
    elif out.ndim == 2 and 1 < len(out) <= _FEW_ROWS and right.strides[0] == right.itemsize:
        _multiply_by_strips(left, right, out)
    else:
        np.matmul(left, right, out)


def _multiply_by_strips(left: Buffer, right: Buffer, out: Buffer) -> None:
    """For a few rows, BLAS's repacking of a large matrix takes twice as long as the product."""
    count = right.shape[1] // _STRIP
    whole = count * _STRIP
    strips, results = (
        np.reshape(x[:, :whole], (len(x), count, _STRIP), copy=False).swapaxes(0, 1)
        for x in (right, out)
    )
    np.matmul(left, strips, results)
    np.matmul(left, right[:, whole:], out[:, whole:])


def _as_matrices(left: Buffer, right: Buffer, out: Buffer) -> _Product:
    if right.ndim == 1:
        right, out = right[:, None], out[..., None]
    if left.ndim == 1:
        out = out[..., None, :]
    left, right = (x.astype(out.dtype, copy=False) for x in (left, right))  # once, not per piece
    return _Product(*(x[(None,) * (out.ndim - x.ndim)] for x in (left, right, out)))


def _axis_to_halve(piece: _Product, count: int) -> int | None:
    """Return an axis of the result, or `_INNER`, for each of `count` pieces like this one."""
    left, right, out = piece
    for axis in range(-out.ndim, _ROWS):
        if out.shape[axis] % 2 == 0 or out.shape[axis] > 8:  # The halves are about even.
            return axis
    side = _ROWS if out.shape[_ROWS] >= out.shape[_COLUMNS] else _COLUMNS
    length = out.shape[side]
    # NumPy adds float16 terms in float32, which partial sums would lose.
    inner = 0 if out.dtype == np.float16 else left.shape[-1]
    if 1 in out.shape[_ROWS:]:
        # With a vector, nothing is repacked. Each half of the matrix should be one block of memory.
        outer_step, inner_step = (left if side == _ROWS else right.mT).strides[_ROWS:]
        is_inner_first = length == 1 or abs(inner_step) > abs(outer_step)
        if is_inner_first and inner >= 2 * _LEAST_FIRST_SIDE:
            return _INNER
        return side if length > 1 else None
    if inner >= _INNER_RATIO * length:
        return _INNER
    # BLAS takes half the time for a matrix by its own transpose, which only inner halves still are.
    if inner > 1 and _INNER_RATIO * inner >= length and _is_symmetric(piece):
        return _INNER if count == 1 else None
    return side if length >= 2 * (_LEAST_FIRST_SIDE if count == 1 else _LEAST_SIDE) else None


def _is_symmetric(piece: _Product) -> bool:
    left, right = piece.left, piece.right.mT
    is_alike = left.shape == right.shape and left.strides == right.strides
    return is_alike and left.ctypes.data == right.ctypes.data


def _halve_result(piece: _Product, axis: int) -> list[_Product]:
    left, right, out = piece
    lefts = [left, left] if axis == _COLUMNS else _halves(left, axis)
    rights = [right, right] if axis == _ROWS else _halves(right, axis)
    return list(map(_Product, lefts, rights, _halves(out, axis)))


def _halve_inner(piece: _Product) -> list[_Product]:
    left, right, out = piece
    outs = out, np.empty(out.shape, out.dtype)
    return list(map(_Product, _halves(left, _COLUMNS), _halves(right, _ROWS), outs))


def _halves(array: Buffer, axis: int) -> list[Buffer]:
    """The first is never the longer, so it decides for all. An axis that broadcasts stays whole."""
    middle, before = array.shape[axis] // 2, (slice(None),) * (array.ndim + axis)
    cuts = (slice(middle), slice(middle, None)) if middle else (slice(None),) * 2
    return [array[(*before, cut)] for cut in cuts]

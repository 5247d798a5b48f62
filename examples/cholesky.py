"""Factors a matrix in place, tile by tile, with a plain sequential loop.

The tiles are views of the one matrix. The engine sees which of them each step reads and writes, and
runs the steps that do not conflict at the same time.
"""

from __future__ import annotations

import argparse
import time
from typing import Any

import numpy as np

import ndflow as nd

SMALL = 64


def cholesky(matrix: nd.NDArray, side: int) -> None:
    """Overwrite a symmetric positive definite matrix with its lower factor. Returns at once."""
    starts = range(0, len(matrix), side)
    tile = {(i, j): matrix[i : i + side, j : j + side] for i in starts for j in starts}
    for k in starts:
        later = range(k + side, len(matrix), side)
        # All the rest waits for these two steps, so they go first.
        nd.push(factor, writes=[tile[k, k]], priority=1)
        for i in later:
            nd.push(solve, reads=[tile[k, k]], writes=[tile[i, k]], priority=1)
            tile[k, i][...] = 0
        for j in later:
            for i in range(j, len(matrix), side):
                nd.push(update, reads=[tile[i, k], tile[j, k]], writes=[tile[i, j]])


def factor(diagonal: Any) -> None:
    """Factor one tile, by halves, since products are far quicker than NumPy's own routine."""
    size = len(diagonal)
    if size <= SMALL:
        diagonal[...] = np.linalg.cholesky(diagonal)
        return
    first, second = slice(size // 2), slice(size // 2, size)
    factor(diagonal[first, first])
    solve(diagonal[first, first], diagonal[second, first])
    update(diagonal[second, first], diagonal[second, first], diagonal[second, second])
    factor(diagonal[second, second])
    diagonal[first, second] = 0


def solve(diagonal: Any, below: Any) -> None:
    """Divide by the transpose of a triangular tile. NumPy has no solver for those."""
    size = len(diagonal)
    if size <= SMALL:
        below[...] = below @ np.linalg.inv(diagonal).T
        return
    left, right = slice(size // 2), slice(size // 2, size)
    solve(diagonal[left, left], below[:, left])
    update(below[:, left], diagonal[right, left], below[:, right])
    solve(diagonal[right, right], below[:, right])


def update(left: Any, right: Any, target: Any) -> None:
    target -= left @ right.T


def positive_definite(size: int, dtype: Any = np.float64) -> Any:
    noise = np.random.default_rng(0).random((size, size), dtype)
    return noise + noise.T + 2 * size * np.eye(size, dtype=dtype)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number, 1 or more, got {text!r}")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=positive, default=4096, help="rows (default 4096)")
    parser.add_argument("--tile", type=positive, default=512, help="rows of a tile (default 512)")
    arguments = parser.parse_args()
    host = positive_definite(arguments.size)
    matrix = nd.array(host)

    start = time.perf_counter()
    cholesky(matrix, arguments.tile)
    pushed = time.perf_counter()
    matrix.wait_to_read()
    print(f"Pushed in {pushed - start:.3f} s, and done in {time.perf_counter() - start:.3f} s")
    difference = np.abs(matrix.asnumpy() - np.linalg.cholesky(host)).max()
    print(f"Largest difference from NumPy's factor: {difference:.1e}")


if __name__ == "__main__":
    main()

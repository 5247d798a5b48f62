"""Strided layouts: where the elements of a view lie in its chunk.

These are NumPy's view rules, worked out without a buffer, because a view is usually taken
before its chunk has one. Offsets and strides count elements. Arguments are already checked.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ndflow.storage.pool import Buffer


class Layout(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def contiguous(shape: tuple[int, ...], offset: int = 0) -> Layout:
        strides = [1] * len(shape)
        for axis in range(len(shape) - 1, 0, -1):
            strides[axis - 1] = strides[axis] * max(shape[axis], 1)
        return Layout(offset, shape, tuple(strides))

    def is_contiguous(self) -> bool:
        runs = self._runs()
        return 0 in self.shape or not runs or (len(runs) == 1 and runs[0][1] == 1)

    def select(self, key: Sequence[int | slice | None]) -> Layout:
        """Apply a basic index that has an entry for every axis."""
        offset = self.offset
        shape, strides = [], []
        axes = zip(self.shape, self.strides, strict=True)
        for entry in key:
            if entry is None:
                shape.append(1)
                strides.append(0)
                continue
            extent, stride = next(axes)
            if isinstance(entry, slice):
                kept = range(extent)[entry]
                offset += kept.start * stride
                shape.append(len(kept))
                strides.append(kept.step * stride if len(kept) > 1 else stride)
            else:
                offset += entry % extent * stride
        return Layout(offset, tuple(shape), tuple(strides))

    def transpose(self, axes: Sequence[int]) -> Layout:
        return Layout(
            self.offset,
            tuple(self.shape[axis] for axis in axes),
            tuple(self.strides[axis] for axis in axes),
        )

    def broadcast(self, shape: tuple[int, ...]) -> Layout:
        added = (0,) * (len(shape) - len(self.shape))
        kept = (0 if n == 1 else stride for n, stride in zip(self.shape, self.strides, strict=True))
        return Layout(self.offset, shape, (*added, *kept))

    def without_repeats(self) -> Layout:
        """Undo a broadcast: cut the axes that go nowhere to one element."""
        pairs = zip(self.shape, self.strides, strict=True)
        return self._replace(shape=tuple(n if stride else min(n, 1) for n, stride in pairs))

    def reshape(self, shape: tuple[int, ...]) -> Layout | None:
        """Return the same elements in another shape, or None if that takes a copy."""
        if 0 in shape:
            return Layout.contiguous(shape)
        # Each new axis must be cut from a single evenly spaced run of the old ones.
        runs = self._runs()
        strides = []
        remaining, stride = 1, 1
        for extent in reversed(shape):
            if remaining == 1 and extent > 1:
                remaining, stride = runs.pop()
            if remaining % extent:
                return None
            strides.append(stride)
            remaining //= extent
            stride *= extent
        return Layout(self.offset, shape, tuple(reversed(strides)))

    @functools.lru_cache(maxsize=4096)  # noqa: B019 - a layout is only numbers
    def bounds(self, chunk_shape: tuple[int, ...]) -> tuple[tuple[int, int], ...]:
        """Return, for each axis of the chunk, a half-open range that holds the view."""
        if 0 in self.shape:
            return ((0, 0),) * len(chunk_shape)
        moves = [(n - 1, stride) for n, stride in zip(self.shape, self.strides, strict=True)]
        first = self.offset + sum(count * stride for count, stride in moves if stride < 0)
        last = self.offset + sum(count * stride for count, stride in moves if stride > 0)
        bounds = []
        spacing = math.prod(chunk_shape)
        for extent in chunk_shape:
            spacing //= extent
            low = first // spacing % extent
            reach = sum(count * (abs(stride) // spacing % extent) for count, stride in moves)
            if low + reach >= extent:
                # The view wraps around an axis, as after a reshape: only whole rows are certain.
                row = math.prod(chunk_shape[1:])
                return ((first // row, last // row + 1), *((0, n) for n in chunk_shape[1:]))
            bounds.append((low, low + reach + 1))
        return tuple(bounds)

    def window(self, buffer: Buffer) -> Buffer:
        """Return the view with this layout of a chunk's buffer."""
        size = buffer.itemsize
        offset = 0 if 0 in self.shape else self.offset * size
        strides = [stride * size for stride in self.strides]
        if not isinstance(buffer, np.ndarray):
            return type(buffer)(self.shape, buffer.dtype, buffer.data + offset, tuple(strides))
        if 0 in self.shape:
            return np.empty(self.shape, buffer.dtype)
        return np.ndarray(self.shape, buffer.dtype, buffer, offset, strides)

    def positions(self, select: Callable[[Buffer], Buffer]) -> Buffer:
        """Return the flat positions of the elements that `select` picks from the view.

        It is applied to one axis's share at a time, so that the cost follows what is picked.
        """
        total = select(np.broadcast_to(np.intp(self.offset), self.shape))
        for grid, stride in zip(np.indices(self.shape, sparse=True), self.strides, strict=True):
            total = total + select(np.broadcast_to(grid * stride, self.shape))
        return np.asarray(total)

    def _runs(self) -> list[tuple[int, int]]:
        """Merge neighbouring axes that step evenly into one (extent, stride) each."""
        runs: list[tuple[int, int]] = []
        for extent, stride in zip(self.shape, self.strides, strict=True):
            if extent == 1:
                continue
            if runs and runs[-1][1] == extent * stride:
                extent *= runs.pop()[0]
            runs.append((extent, stride))
        return runs

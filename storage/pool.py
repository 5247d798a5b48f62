"""A size-class memory pool.

Invariants:
- A block goes back to the pool only when the last NumPy view of it has died, so a buffer that
  user code has kept is never handed out again.
- `_lock` guards the free lists and the counters. A lease may die on any thread at any moment,
  even inside that lock, so it only appends to `_returned`; whoever gets the lock takes it in.
"""

from __future__ import annotations

import math
import os
import threading
from collections import deque
from typing import Any, TypeAlias

import attrs
import numpy as np

Buffer: TypeAlias = np.ndarray[Any, np.dtype[Any]]
DType: TypeAlias = np.dtype[Any]

# Buffers up to this many elements come straight from NumPy and are not counted: the
# bookkeeping would take longer than the operation that fills them.
UNPOOLED_ELEMENTS = 512

_DEFAULT_CAP = 1 << 30
_ALIGNMENT = 64


@attrs.frozen
class MemoryStats:
    """A device's memory, in bytes. Buffers of up to 512 elements are not counted."""

    in_use: int
    peak: int
    pooled: int
    allocations: int


def size_class(size: int) -> int:
    """Round up to one of 16 sizes per doubling, which wastes at most 6.25%."""
    step = max(_ALIGNMENT, 1 << max(size.bit_length() - 5, 0))
    return -(-size // step) * step


class _Block:
    """Aligned memory of one size class."""

    __slots__ = ("address", "memory", "size")

    def __init__(self, size: int) -> None:
        self.size = size
        self.memory = np.empty(size + _ALIGNMENT, np.uint8)
        self.address = -(-self.memory.ctypes.data // _ALIGNMENT) * _ALIGNMENT


class _Lease:
    """The base object of a buffer: it lives as long as any view of the buffer does."""

    __slots__ = ("__array_interface__", "owner", "pool", "size")

    def __init__(
        self, pool: Pool, owner: _Block | Buffer, size: int, interface: dict[str, Any]
    ) -> None:
        self.pool = pool
        self.owner = owner
        self.size = size
        self.__array_interface__ = interface

    def __del__(self) -> None:
        if hasattr(self, "size"):  # Ctrl-C may have cut `__init__` short.
            self.pool.give_back(self.size, self.owner if isinstance(self.owner, _Block) else None)


class Pool:
    """Hands out buffers, and keeps up to `cap` bytes of freed ones for reuse."""

    def __init__(self, cap: int = _DEFAULT_CAP) -> None:
        self._cap = cap
        self._lock = threading.Lock()
        self._returned: deque[tuple[int, _Block | None]] = deque()
        # By size class; the class that was returned to longest ago comes first.
        self._free: dict[int, list[_Block]] = {}
        self._in_use = self._peak = self._pooled = self._allocations = 0
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._renew_lock)

    def allocate(self, shape: tuple[int, ...], dtype: DType) -> Buffer:
        """Return an uninitialised, C-contiguous buffer."""
        elements = math.prod(shape)
        if elements <= UNPOOLED_ELEMENTS:
            return np.empty(shape, dtype)
        size = size_class(elements * dtype.itemsize)
        block = self._reuse(size) or self._new_block(size)
        interface = {
            "version": 3,
            "data": (block.address, False),
            "shape": shape,
            "typestr": dtype.str,
        }
        return self._lend(block, size, interface)

    def adopt(self, buffer: Buffer) -> Buffer:
        """Count a buffer that NumPy allocated. It is freed, not pooled, when it dies."""
        if buffer.size <= UNPOOLED_ELEMENTS:
            return buffer
        return self._lend(buffer, buffer.nbytes, buffer.__array_interface__)

    def give_back(self, size: int, block: _Block | None) -> None:
        """End a lease. Safe in a finalizer, even one that runs inside the lock."""
        self._returned.append((size, block))
        # Not a non-blocking acquire, which Ctrl-C could part from its release.
        if not self._lock.locked():
            with self._lock:
                self._take_in_returns()

    def empty(self) -> None:
        """Give all pooled memory back to the system."""
        with self._lock:
            self._take_in_returns()
            self._trim(0)

    def stats(self) -> MemoryStats:
        with self._lock:
            self._take_in_returns()
            return MemoryStats(self._in_use, self._peak, self._pooled, self._allocations)

    def _lend(self, owner: _Block | Buffer, size: int, interface: dict[str, Any]) -> Buffer:
        with self._lock:
            self._take_in_returns()
            self._in_use += size
            self._peak = max(self._peak, self._in_use)
            self._allocations += 1
        return np.asarray(_Lease(self, owner, size, interface))

    def _reuse(self, size: int) -> _Block | None:
        with self._lock:
            self._take_in_returns()
            return self._pop(size) if size in self._free else None

    def _new_block(self, size: int) -> _Block:
        try:
            return _Block(size)
        except MemoryError:
            self.empty()
            return _Block(size)

    def _take_in_returns(self) -> None:
        while self._returned:
            size, block = self._returned.popleft()
            self._in_use -= size
            if block is not None and size <= self._cap:
                self._trim(self._cap - size)
                blocks = self._free.pop(size, [])
                blocks.append(block)
                self._free[size] = blocks
                self._pooled += size

    def _trim(self, limit: int) -> None:
        while self._pooled > limit and self._free:
            self._pop(next(iter(self._free)))

    def _pop(self, size: int) -> _Block:
        blocks = self._free[size]
        if len(blocks) == 1:
            del self._free[size]
        self._pooled -= size
        return blocks.pop()

    def _renew_lock(self) -> None:
        """In a forked child, the thread that held the lock is gone, perhaps in mid-update."""
        self._lock = threading.Lock()
        self._free = {}
        self._pooled = 0

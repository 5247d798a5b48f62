"""A GPU as CuPy shows it: its streams, their fences, and its memory.

Invariants:
- CuPy's current device and stream belong to a thread, so every call that depends on them is made
  inside `with stream:`, and no such block spans a wait for the engine.
- CuPy reuses freed memory at once, for the stream that allocated it. That is safe for a temporary,
  which only that stream has used. An array's buffer is kept by its operations until their fences.
"""

from __future__ import annotations

import importlib
import math
import os
import threading
import time
from typing import Any, TypeAlias

import numpy as np

from ndflow.storage.pool import UNPOOLED_ELEMENTS, Buffer, DType, MemoryStats, Pool

DeviceBuffer: TypeAlias = Any  # a CuPy array

# CUDA measures in float32 milliseconds, which keeps a tenth of a microsecond for this long.
_ANCHOR_NANOSECONDS = 10**9


def load_cupy() -> Any:
    """Return CuPy if it has a GPU to run on, or raise one line that says what is missing."""
    advice = "install ndflow's cuda12 or cuda13 extra, to match your CUDA driver"
    try:
        cupy = importlib.import_module("cupy")
    except ImportError as error:
        is_absent = error.name == "cupy"
        problem = "is not installed" if is_absent else f"does not load ({_first_line(error)})"
        raise RuntimeError(f"nd.gpu needs CuPy, which {problem}; {advice}") from None
    if int(cupy.__version__.partition(".")[0]) < 14:
        raise RuntimeError(f"nd.gpu needs CuPy 14 or later, found {cupy.__version__}; {advice}")
    try:
        cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        raise RuntimeError(f"nd.gpu found no usable GPU: {_first_line(error)}") from None
    return cupy


def is_on_gpu(array: object) -> bool:
    """Tell a CuPy array from host data."""
    return hasattr(array, "__cuda_array_interface__")


def _first_line(error: Exception) -> str:
    return next((line for line in str(error).splitlines() if line.strip("= ")), repr(error))


class Fence:
    """A CUDA event. A timed one has an `anchor`: an earlier event, and when that was passed."""

    __slots__ = ("_anchor", "_cuda", "event")

    def __init__(self, cuda: Any, stream: Any, anchor: tuple[Any, int] | None = None) -> None:
        self._cuda = cuda
        self._anchor = anchor
        self.event = cuda.Event(block=True, disable_timing=anchor is None)
        self.event.record(stream)

    def wait(self) -> None:
        self.event.synchronize()  # Polling `done` would never end after a fault.

    def time(self) -> int:
        assert self._anchor is not None
        event, passed = self._anchor
        return passed + round(float(self._cuda.get_elapsed_time(event, self.event)) * 1e6)


class _Outer(threading.local):
    def __init__(self) -> None:
        self.streams: list[Any] = []


_outer = _Outer()


class Stream:
    """A non-blocking stream: it waits for no other, not even the default one, unless told to."""

    def __init__(self, card: Card, purpose: str) -> None:
        self.card = card
        self.name = f"{card.name} {purpose} stream"
        with card.device:
            self.raw = card.cupy.cuda.Stream(non_blocking=True)

    def __enter__(self) -> None:
        self.card.check_process()
        self.card.device.__enter__()
        # The end of CuPy's `with` goes back to the `with` around it, and forgets any `use`. So this
        # is one, for those inside it (printing a strided array is one), and mends the caller's.
        _outer.streams.append(self.card.cupy.cuda.get_current_stream())
        self.raw.__enter__()

    def __exit__(self, *exception: object) -> None:
        self.card.device.use()  # A user's function may have left another one current.
        self.raw.__exit__(None, None, None)
        _outer.streams.pop().use()
        self.card.device.__exit__(None, None, None)

    def fence(self, *, timed: bool = False) -> Fence:
        card = self.card
        card.check_process()
        with card.device:
            return Fence(card.cupy.cuda, self.raw, card.anchor() if timed else None)

    def finish(self) -> None:
        """Block until the work so far is done."""
        self.fence().wait()

    def wait_for(self, fence: Any) -> None:
        self.raw.wait_event(fence.event)


class Card:
    """One GPU. Making this starts its CUDA context."""

    def __init__(self, cupy: Any, index: int) -> None:
        self.cupy = cupy
        self.index = index
        self.name = f"gpu({index})"
        self.device = cupy.cuda.Device(index)
        self.compute = Stream(self, "compute")
        self.upload = Stream(self, "upload")
        self.download = Stream(self, "download")
        # For reads of finished arrays, which must not queue behind a copy that awaits its source.
        self.reading = Stream(self, "reading")
        self.pool = CardPool(self)
        self.capacity: int = self.device.mem_info[1]  # in bytes
        # Allocated since the host last let the device catch up. A race makes it a little off.
        self.bytes_ahead = 0
        self._clock = Stream(self, "clock")  # Always idle, so its events tell the time.
        self._anchor: tuple[Any, int] | None = None
        self._process = os.getpid()

    def check_process(self) -> None:
        if os.getpid() != self._process:
            raise RuntimeError(
                f"{self.name} was in use before this process forked, and CUDA does not survive a "
                "fork; start processes with multiprocessing's 'spawn'"
            )

    def anchor(self) -> tuple[Any, int]:
        """Return a recent event, and when it was passed on the host's clock."""
        anchor = self._anchor
        if anchor is None or time.perf_counter_ns() > anchor[1] + _ANCHOR_NANOSECONDS:
            event = self.cupy.cuda.Event()
            event.record(self._clock.raw)
            # Not after the wait, when this thread may have to wait for the GIL as well.
            anchor = event, time.perf_counter_ns()
            event.synchronize()
            self._anchor = anchor
        return anchor

    def empty(self, shape: Any, dtype: DType) -> DeviceBuffer:
        """Return an uninitialised buffer, for work on the current stream."""
        if math.prod(shape) * dtype.itemsize > self.capacity:
            raise MemoryError(
                f"an array of {dtype} with shape {shape} exceeds {self.name}'s memory"
            )
        return self.cupy.empty(shape, dtype)

    def pinned(self, shape: tuple[int, ...], dtype: DType) -> Buffer:
        """Return host memory that the GPU can copy to and from while the host does other things."""
        self.check_process()
        count = math.prod(shape)
        try:
            with self.device:
                memory = self.cupy.cuda.alloc_pinned_memory(max(count * dtype.itemsize, 1))
        except RuntimeError as error:
            if "cudaErrorMemoryAllocation" not in str(error):
                raise
            raise MemoryError(f"unable to pin {count * dtype.itemsize} bytes") from None
        return np.frombuffer(memory, dtype, count).reshape(shape)

    def tie(self, buffer: DeviceBuffer, owner: object) -> DeviceBuffer:
        """Return a view of `buffer` that, like every view of it, keeps `owner` alive."""
        cuda = self.cupy.cuda
        memory = cuda.UnownedMemory(buffer.data.ptr, buffer.nbytes, owner, self.index)
        return self.cupy.ndarray(
            buffer.shape, buffer.dtype, cuda.MemoryPointer(memory, 0), buffer.strides
        )


class _Lease:
    __slots__ = ("buffer", "pool")

    def __init__(self, pool: Pool, buffer: DeviceBuffer) -> None:
        self.buffer = buffer
        self.pool = pool

    def __del__(self) -> None:
        if hasattr(self, "pool"):  # Ctrl-C may have cut `__init__` short.
            self.pool.give_back(self.buffer.nbytes, None)


class CardPool(Pool):
    """Counts the arrays' buffers. CuPy's own pool keeps freed memory, for the user's CuPy too."""

    def __init__(self, card: Card) -> None:
        super().__init__(f"gpu({card.index})")
        self._card = card

    def allocate(self, shape: tuple[int, ...], dtype: DType) -> DeviceBuffer:
        return self.adopt(self._card.empty(shape, dtype))

    def zeros(self, shape: tuple[int, ...], dtype: DType) -> DeviceBuffer:
        with self._card.compute:
            buffer = self.allocate(shape, dtype)
            if buffer.size:
                buffer.data.memset_async(0, buffer.nbytes)
        return buffer

    def adopt(self, buffer: DeviceBuffer) -> DeviceBuffer:
        if buffer.size <= UNPOOLED_ELEMENTS:
            return buffer
        self._count(buffer.nbytes)
        return self._card.tie(buffer, _Lease(self, buffer))

    def empty(self) -> None:
        card = self._card
        with card.device:
            card.cupy.get_default_memory_pool().free_all_blocks()
            card.cupy.get_default_pinned_memory_pool().free_all_blocks()

    def _stats(self) -> MemoryStats:
        with self._card.device:
            pooled = self._card.cupy.get_default_memory_pool().free_bytes()
        return MemoryStats(self._in_use, self._peak, pooled, self._allocations)

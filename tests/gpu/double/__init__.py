"""A stand-in for the part of CuPy that ndflow uses, with two GPUs.

It notes a violation when memory is used before the event that would make that safe, or after its
release, and when ndflow makes the host wait for a value.
"""

import contextlib
import ctypes
import math
import threading
import weakref
from functools import partial
from types import SimpleNamespace

import numpy as np

from tests.gpu.double import compiler
from tests.gpu.double.arrays import Array, Pointer, defer
from tests.gpu.double.streams import Block, Event, Stream


class _Here(threading.local):
    def __init__(self):
        self.devices = [0]
        self.entered = []
        self.current = {}  # the stream, by device

    @property
    def device(self):
        return self.devices[-1]


class _Device:
    def __init__(self, machine, index):
        self._machine, self._index = machine, index
        self.mem_info = 0, machine.capacity

    def __enter__(self):
        self._machine.here.devices.append(self._index)

    def __exit__(self, *exception):
        self._machine.here.devices.pop()

    def use(self):
        self._machine.here.devices[-1] = self._index

    def synchronize(self):
        with self:
            for stream in list(self._machine.streams):
                if stream.device == self._index:
                    stream.synchronize()


class _Memory:
    def __init__(self, block, ptr, owner=None):
        self.block, self.ptr, self.owner = block, ptr, owner


class Machine:
    """It takes the place of the module `cupy`."""

    __version__ = "14.0.0"
    ndarray = Array

    def __init__(self, capacity=1 << 30):
        self.capacity = capacity
        self.violations = []
        self.launches = 0  # of generated kernels
        self.has_failed = False
        self.lock = threading.RLock()
        self.here = _Here()
        self.streams = []
        self.seen = {}  # for each stream, how many of its commands the host knows to be done
        self.pooled = []  # the sizes of freed blocks, which take up room until the pool is emptied
        self._blocks = {}  # by address
        self._defaults = []
        for index in range(2):
            with _Device(self, index):
                self._defaults.append(Stream(self))
        self.cuda = SimpleNamespace(
            Device=partial(_Device, self),
            Event=partial(Event, self),
            Stream=partial(Stream, self),
            Module=partial(compiler.Module, self),
            MemoryPointer=Pointer,
            UnownedMemory=lambda ptr, size, owner, device: _Memory(self._block_at(ptr), ptr, owner),
            alloc_pinned_memory=self._pin,
            get_current_stream=self.current,
            get_elapsed_time=self._elapsed,
            compiler=SimpleNamespace(compile_using_nvrtc=lambda source, *_, **__: (source, None)),
            runtime=SimpleNamespace(getDeviceCount=lambda: 2),
        )

    def __getattr__(self, name):
        if name in ("arange", "cumsum", "matmul", "searchsorted", "sort"):
            return partial(defer, self, getattr(np, name))
        raise AttributeError(name)

    def argsort(self, array, axis=-1):
        return defer(self, np.argsort, array, axis, stable=True)

    def current(self):
        return self.here.current.get(self.here.device) or self._defaults[self.here.device]

    def check_health(self):
        if self.has_failed:
            raise RuntimeError("cudaErrorIllegalAddress: an illegal memory access was encountered")

    def empty(self, shape, dtype):
        size = math.prod(shape) * np.dtype(dtype).itemsize
        with contextlib.suppress(ValueError):
            self.pooled.remove(size)
        in_use = sum(block.bytes.size for block in self._blocks.copy().values() if block.stream)
        if in_use + sum(self.pooled) + size > self.capacity:
            raise MemoryError(f"Out of memory allocating {size} bytes")
        block = Block(self, size, self.current())
        return Array(shape, dtype, Pointer(self._own(block, _Memory(block, block.address)), 0))

    def asarray(self, host, blocking=False):
        host = np.array(host)
        array = self.empty(host.shape, host.dtype)
        self.current().launch(partial(np.copyto, array.raw, host), writes=[array.use])
        if blocking:
            self.current().synchronize()
        return array

    def from_dlpack(self, foreign):
        return foreign.__dlpack__(stream=self.current().ptr, max_version=(1, 0))

    def may_share_memory(self, first, second):
        return np.may_share_memory(first.raw, second.raw)

    def get_default_memory_pool(self):
        return SimpleNamespace(
            free_bytes=lambda: sum(self.pooled), free_all_blocks=self.pooled.clear
        )

    def get_default_pinned_memory_pool(self):
        return SimpleNamespace(free_all_blocks=lambda: None)

    def pinned_use(self, host):
        """Return a pinned array's block, and a view of it that does not keep it allocated."""
        block = self._block_at(host.ctypes.data)
        assert block.stream is None
        offset = host.ctypes.data - block.address
        return block, np.ndarray(host.shape, host.dtype, block.bytes, offset, host.strides)

    def _pin(self, size):
        block = Block(self, size)
        return self._own(block, (ctypes.c_char * size).from_buffer(block.bytes))

    def _own(self, block, owner):
        self._blocks[block.address] = block
        weakref.finalize(owner, self._release, block).atexit = False
        return owner

    def _release(self, block):
        block.release()
        del self._blocks[block.address]
        if block.stream and block.bytes.size > 4096:
            self.pooled.append(block.bytes.size)
            del self.pooled[:-8]

    def _block_at(self, address):
        blocks = self._blocks.copy()
        return blocks.get(address) or next(
            block for start, block in blocks.items() if start <= address <= start + block.bytes.size
        )

    def _elapsed(self, start, end):
        assert start.is_timed
        assert end.is_timed
        return (end.time - start.time) * 1000

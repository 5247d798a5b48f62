"""Device arrays. NumPy does their work, but only when their stream gets to it."""

import math
import sys
import types
from functools import partial

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

_METHODS = [
    "all",
    "any",
    "argmax",
    "argmin",
    "astype",
    "copy",
    "max",
    "mean",
    "min",
    "prod",
    "std",
    "sum",
    "var",
]


class Pointer:
    """`mem` has the `block`, and keeps it allocated."""

    def __init__(self, mem, offset):
        self.mem = mem
        self.ptr = mem.ptr + offset

    def __add__(self, offset):
        return Pointer(self.mem, self.ptr - self.mem.ptr + offset)

    def memset_async(self, value, size):
        Array((size,), np.uint8, self).fill(value)


class Array(NDArrayOperatorsMixin):
    def __init__(self, shape, dtype, data, strides=None):
        self.data, self.block = data, data.mem.block
        self.machine = self.block.machine
        if math.prod(shape):
            offset = data.ptr - self.block.address
            self.raw = np.ndarray(shape, dtype, self.block.bytes, offset, strides)
        else:
            self.raw = np.empty(shape, dtype)

    def __getattr__(self, name):
        if name in ("shape", "dtype", "strides", "ndim", "size", "itemsize", "nbytes"):
            return getattr(self.raw, name)
        if name in _METHODS:
            return partial(defer, self.machine, getattr(np.ndarray, name), self)
        raise AttributeError(name)

    @property
    def flags(self):
        flags = self.raw.flags
        return types.SimpleNamespace(
            c_contiguous=flags.c_contiguous, f_contiguous=flags.f_contiguous
        )

    @property
    def flat(self):
        return self.copy().reshape(-1)

    @property
    def use(self):
        return self.block, self.raw

    def __len__(self):
        return len(self.raw)

    def view(self):
        return self[...]

    def transpose(self, axes):
        return self._viewed(self.raw.transpose(axes))

    def reshape(self, *shape):
        return self._viewed(self.raw.reshape(*shape, copy=False))

    def __getitem__(self, key):
        key = key if isinstance(key, tuple) else (key,)
        if self._is_basic(key):
            return self._viewed(self.raw[key if ... in key else (*key, ...)])
        return defer(self.machine, lambda source, *key: source[key], self, *key)

    def __setitem__(self, key, value):
        key = key if isinstance(key, tuple) else (key,)
        if self._is_basic(key):
            defer(
                self.machine, lambda value, out: out.__setitem__(..., value), value, out=self[key]
            )
        else:
            defer(self.machine, _scatter, value, *key, out=self)

    def fill(self, value):
        self[...] = value

    def __array_ufunc__(self, ufunc, method, *inputs, out=(), **named):
        named |= {"out": out[0]} if out else {}
        return defer(self.machine, getattr(ufunc, method), *inputs, **named)

    def __array_function__(self, function, kinds, arguments, named):
        return defer(self.machine, function, *arguments, **named)

    def __array__(self, *arguments, **named):
        raise TypeError("a device array does not convert to NumPy implicitly")

    def set(self, host):
        block, view = self.machine.pinned_use(host)
        assert (host.shape, host.dtype, self.flags.c_contiguous) == (self.shape, self.dtype, True)
        self.machine.current().launch(
            partial(np.copyto, self.raw, view), [(block, view)], [self.use]
        )

    def get(self, out=None, blocking=True):
        if blocking:
            return self._wait()
        block, view = self.machine.pinned_use(out)
        assert (out.shape, out.dtype) == (self.shape, self.dtype)
        self.machine.current().launch(
            partial(np.copyto, view, self.raw), [self.use], [(block, view)]
        )
        return out

    def item(self):
        return self._wait().item()

    def tolist(self):
        return self._wait().tolist()

    def __int__(self):
        return int(self._wait())

    def __bool__(self):
        return bool(self._wait())

    @property
    def __cuda_array_interface__(self):
        return {**self.raw.__array_interface__, "stream": self.machine.current().ptr}

    def __dlpack_device__(self):
        return 2, self.block.stream.device

    def __dlpack__(self, *, stream=None, max_version=None, copy=None):
        """The capsule is the array. As the standard asks, the consumer's stream is made to wait."""
        if stream != -1:
            event = self.machine.cuda.Event()
            event.record(self.owner or self.machine.current())
            self.machine.streams[stream - 1].wait_event(event)
        return self.view()

    owner = None  # the current stream of the library that the array stands for, if another

    def _wait(self):
        caller = sys._getframe(2).f_globals["__name__"]
        if caller.startswith("ndflow") and "_stress" not in caller:  # That plays the user.
            self.machine.violations.append(f"{caller} makes the host wait for a stream")
        host = np.empty(self.shape, self.dtype)
        self.machine.current().launch(partial(np.copyto, host, self.raw), [self.use])
        self.machine.current().synchronize()
        if not self.flags.c_contiguous:
            with self.machine.current():  # CuPy packs it inside such a block.
                pass
        return host

    def _is_basic(self, key):
        arrays = [entry for entry in key if isinstance(entry, Array)]
        if any(array.dtype == bool for array in arrays):
            self.machine.violations.append("a mask makes the host wait for a stream")
        return not arrays

    def _viewed(self, raw):
        offset = raw.ctypes.data - self.raw.ctypes.data if raw.size else 0
        return Array(raw.shape, raw.dtype, self.data + offset, raw.strides)


def _scatter(value, *key, out):
    """Of several writes to one element, a GPU may keep any. Here it is not NumPy's choice."""
    out[tuple(entry[::-1] for entry in key)] = np.broadcast_to(value, out[key].shape)[::-1]


def defer(machine, function, *arguments, **named):
    """Queue a NumPy function on the current stream. A dry run gives its results' types."""
    if any(isinstance(item, np.ndarray) for item in arguments):
        raise TypeError("a kernel cannot take a host array")
    out = named.get("out")

    def bound(convert):
        unwrap = lambda item: convert(item) if isinstance(item, Array) else item  # noqa: E731
        return partial(
            function, *map(unwrap, arguments), **{k: unwrap(v) for k, v in named.items()}
        )

    with np.errstate(all="ignore"):
        model = bound(lambda array: np.zeros(array.shape, array.dtype))()
    models = model if isinstance(model, tuple) else (model,)
    results = [] if out is not None else [machine.empty(np.shape(m), m.dtype) for m in models]
    compute, raws = bound(lambda array: array.raw), [result.raw for result in results]

    def command():
        values = compute()
        for raw, value in zip(raws, values if len(raws) > 1 else [values], strict=False):
            raw[...] = value

    reads = [item.use for item in arguments if isinstance(item, Array)]
    machine.current().launch(command, reads, [array.use for array in results or [out]])
    return out if out is not None else tuple(results) if len(results) > 1 else results[0]

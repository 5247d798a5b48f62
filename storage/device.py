"""Devices: the places where arrays live and operations run."""

from __future__ import annotations

import operator
from contextvars import ContextVar
from typing import Any

from ndflow.storage.pool import MemoryStats, Pool


class Device:
    """A memory pool and a queue of work. Get one from `cpu`; `with device:` sets the default."""

    __slots__ = ("_index", "_pool")

    def __init__(self, index: int) -> None:
        self._index = index
        self._pool = Pool()

    def __repr__(self) -> str:
        return f"cpu({self._index})"

    def __reduce__(self) -> tuple[Any, ...]:
        return cpu, (self._index,)

    def __enter__(self) -> Device:
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        _entered.set(_entered.get()[:-1])


_devices: dict[int, Device] = {}
_entered: ContextVar[tuple[Device, ...]] = ContextVar("ndflow.device", default=())


def cpu(i: int = 0) -> Device:
    """Return CPU device number `i`. Each number has its own queue, workers and memory pool."""
    index = operator.index(i)
    if index < 0:
        raise ValueError(f"cpu: the device number must be 0 or more, got {index}")
    return _devices.get(index) or _devices.setdefault(index, Device(index))


cpu.__module__ = "ndflow"  # Pickles refer to it.


def devices() -> list[Device]:
    """Return `cpu(0)` and every other device that the program has named."""
    cpu(0)
    return [device for _, device in sorted(_devices.copy().items())]


def choose_device(device: Device | None) -> Device:
    """Check a `device=` argument; None stands for the default."""
    if device is None:
        entered = _entered.get()
        return entered[-1] if entered else _devices.get(0) or cpu(0)
    if not isinstance(device, Device):
        raise TypeError(f"device must be a device such as nd.cpu(0), got {device!r}")
    return device


def pool_of(device: Device) -> Pool:
    return device._pool


def memory_stats(device: Device | None = None) -> MemoryStats:
    """Return the memory figures of `device`, or of the default device. Never waits."""
    return pool_of(choose_device(device)).stats()


def empty_cache() -> None:
    """Give the memory that the pools keep for reuse back to the system."""
    for device in devices():
        pool_of(device).empty()

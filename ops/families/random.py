"""Random draws.

Each call takes its own key when it is made, and a loop adds its step numbers. So draws share no
state, run in parallel, and do not depend on the order in which they run.

Invariant: `_lock` guards the stream of keys.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from ndflow.ops.families.elementwise import requested_shape
from ndflow.ops.inference import Known, given_dtype
from ndflow.ops.registry import Late, Op
from ndflow.ops.shapes import FixedShape, broadcast, broadcasts_to
from ndflow.storage.pool import Buffer, DType

# The seed, the forks that led to this process, and the number of the call.
Key: TypeAlias = tuple[int, tuple[int, ...], int]


class _Keys:
    def __init__(self, seed: int | None, lineage: tuple[int, ...] = ()) -> None:
        self.seed = int.from_bytes(os.urandom(16)) if seed is None else seed
        self.lineage = lineage
        self.calls = self.forks = 0


_lock = threading.Lock()
_keys = _Keys(None)


def reseed(seed: int | None) -> None:
    global _keys
    _keys = _Keys(seed)


def next_key() -> Key:
    with _lock:
        keys = _keys
        keys.calls += 1
        return keys.seed, keys.lineage, keys.calls


def _before_fork() -> None:
    _lock.acquire()
    _keys.forks += 1


def _after_fork_in_child() -> None:
    global _keys
    _keys = _Keys(_keys.seed, (*_keys.lineage, _keys.forks))
    _lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_lock.release, after_in_child=_after_fork_in_child
    )


def _shape(
    inputs: Known, outputs: Known, *, size: tuple[int | Late, ...] | None, **others: Any
) -> tuple[Known, Known]:
    parameters = None if None in inputs else broadcast(*inputs)
    if size is None:
        return inputs, [parameters]
    extents = requested_shape(size)
    if parameters is not None and not broadcasts_to(parameters, extents):
        raise ValueError(f"parameters of shape {parameters} do not broadcast to size {extents}")
    return inputs, [extents]


def _distribution(name: str, draw: Callable[..., None]) -> Op:
    def kernel(
        *parameters: Buffer,
        out: Buffer,
        key: Key,
        path: tuple[int, ...] = (),
        size: FixedShape | None,
        dtype: DType,
    ) -> None:
        seed, lineage, call = key
        sequence = np.random.SeedSequence(seed, spawn_key=(len(lineage), *lineage, call, *path))
        draw(np.random.default_rng(sequence), out, *parameters)

    return Op(
        name,
        kernel,
        _shape,
        given_dtype,
        fills_out=True,
        returns_scalar=True,
        takes_late=True,
        is_random=True,
    )


def _uniform(generator: np.random.Generator, out: Buffer, low: Buffer, high: Buffer) -> None:
    generator.random(dtype=out.dtype, out=out)
    out *= high - low
    out += low


def _normal(generator: np.random.Generator, out: Buffer, loc: Buffer, scale: Buffer) -> None:
    check_scale(scale)
    generator.standard_normal(dtype=out.dtype, out=out)
    out *= scale
    out += loc


def check_scale(scale: Any) -> None:
    if np.any(scale < 0):
        raise ValueError(f"normal: scale must be 0 or more, got {np.min(scale)}")


def _randint(generator: np.random.Generator, out: Buffer, low: Buffer, high: Buffer) -> None:
    out[...] = generator.integers(low, high, out.shape, out.dtype)


def _permutation(generator: np.random.Generator, out: Buffer) -> None:
    out[...] = generator.permutation(len(out))


UNIFORM = _distribution("uniform", _uniform)
NORMAL = _distribution("normal", _normal)
RANDINT = _distribution("randint", _randint)
PERMUTATION = _distribution("permutation", _permutation)

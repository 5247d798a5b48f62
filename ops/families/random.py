"""Random draws. Each has a key of its own, to which a loop adds its step numbers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ndflow.ops.families.elementwise import requested_shape
from ndflow.ops.families.like import broadcasting
from ndflow.ops.families.samples import sample
from ndflow.ops.gradients import CONSTANT, Gradient
from ndflow.ops.inference import Known, given_dtype
from ndflow.ops.keys import Key
from ndflow.ops.registry import Late, Op, Sample
from ndflow.ops.shapes import FixedShape, broadcast, broadcasts_to, unbroadcast
from ndflow.storage.pool import Buffer, DType


def _shape(
    inputs: Known, outputs: Known, *, size: tuple[int | Late, ...] | None, **others: Any
) -> tuple[Known, Known]:
    parameters = None if None in inputs else broadcast(*inputs)
    if size is None:
        return inputs if outputs[0] is None else unbroadcast(outputs[0], *inputs), [parameters]
    extents = requested_shape(size)
    if parameters is not None and not broadcasts_to(parameters, extents):
        raise ValueError(f"parameters of shape {parameters} do not broadcast to size {extents}")
    return inputs, [extents]


def distribution(name: str, draw: Callable[..., None], gradient: Gradient, *parameters: Any) -> Op:
    """`parameters` are for the samples, and have at most the shape (2,)."""

    def kernel(
        *parameters: Buffer,
        out: Buffer,
        key: Key,
        path: tuple[int, ...] = (),
        size: FixedShape | None,
        dtype: DType,
    ) -> None:
        sequence = np.random.SeedSequence(key.seed, spawn_key=(key.number, *path))
        draw(np.random.default_rng(sequence), out, *parameters)

    def samples() -> list[Sample]:
        dtype = np.dtype(int if gradient is CONSTANT else float)
        sizes = [None, (3, 2), (0, 2)] if parameters else [(5,), (0,)]
        return [sample(*parameters, size=size, dtype=dtype, key=Key(1, 2)) for size in sizes]

    return Op(
        name,
        kernel,
        _shape,
        given_dtype,
        gradient=gradient,
        fills_out=True,
        returns_scalar=True,
        takes_late=True,
        is_random=True,
        samples=samples,
    )


def _uniform(generator: np.random.Generator, out: Buffer, low: Buffer, high: Buffer) -> None:
    width = np.subtract(high, low, dtype=np.float64).astype(out.dtype)
    if not np.isfinite(width).all():
        raise OverflowError(f"uniform: the range from {low} to {high} does not fit {out.dtype}")
    generator.random(dtype=out.dtype, out=out)
    out *= width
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


# The gradients are pathwise: the standard draw stays fixed. It is recovered from the result, so
# they are NaN for a width or a scale of zero.
UNIFORM = distribution(
    "uniform",
    _uniform,
    broadcasting(
        lambda g, y, a, b: g * (b - y) / (b - a), lambda g, y, a, b: g * (y - a) / (b - a)
    ),
    -1.0,
    [0.5, 2.0],
)
NORMAL = distribution(
    "normal",
    _normal,
    broadcasting(lambda g: g, lambda g, y, a, b: g * (y - a) / b),
    [-1.0, 3.0],
    0.5,
)
RANDINT = distribution("randint", _randint, CONSTANT, 1, [5, 50])
PERMUTATION = distribution("permutation", _permutation, CONSTANT)

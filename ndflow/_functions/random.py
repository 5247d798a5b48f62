"""The functions of `ndflow.random`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ndflow._convert import ArrayLike, DTypeLike, ShapeLike, device_of, to_shape, to_value
from ndflow._functions.selection import take
from ndflow._functions.shaping import extent
from ndflow._ndarray import NDArray, wrap
from ndflow.ops import dispatch, keys
from ndflow.ops.dtypes import check_dtype
from ndflow.ops.families import random as ops
from ndflow.ops.registry import Op
from ndflow.ops.shapes import as_integer
from ndflow.storage.device import Device, choose_device
from ndflow.storage.pool import DType


def check_seed(seed: int | None) -> int | None:
    if seed is not None and (seed := as_integer(seed, "the seed")) < 0:
        raise ValueError(f"the seed must be 0 or more, got {seed}")
    return seed


def seed(seed: int | None = None) -> None:
    """Restart the stream of draws: from a non-negative integer, or unpredictably."""
    seed = check_seed(seed)
    if dispatch.is_capturing():
        raise RuntimeError("seed would act once, at capture; call it before the loop or branch")
    keys.stream().restart(seed)


def uniform(
    low: ArrayLike = 0.0,
    high: ArrayLike = 1.0,
    size: ShapeLike = None,
    *,
    dtype: DTypeLike = None,
    device: Device | None = None,
) -> NDArray:
    """Draw evenly between `low` and `high`, as float64 or float32."""
    return draw(ops.UNIFORM, [low, high], size, _float_dtype("uniform", dtype), device)


def normal(
    loc: ArrayLike = 0.0,
    scale: ArrayLike = 1.0,
    size: ShapeLike = None,
    *,
    dtype: DTypeLike = None,
    device: Device | None = None,
) -> NDArray:
    """Draw from a Gaussian with mean `loc` and standard deviation `scale`."""
    if isinstance(scale, int | float | np.number | np.ndarray):
        ops.check_scale(scale)
    return draw(ops.NORMAL, [loc, scale], size, _float_dtype("normal", dtype), device)


def randint(
    low: ArrayLike,
    high: ArrayLike = None,
    size: ShapeLike = None,
    dtype: DTypeLike = int,
    *,
    device: Device | None = None,
) -> NDArray:
    """Draw integers from `low` up to but not including `high`; with one bound, from 0."""
    low, high = (0, low) if high is None else (low, high)
    dtype = check_dtype(dtype)
    if dtype.kind not in "iub":
        raise TypeError(f"randint: dtype must be an integer type, got {dtype}")
    if isinstance(low, int | np.integer) and isinstance(high, int | np.integer):
        least, greatest = (
            (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        )
        if not least <= low < high <= greatest + 1:
            raise ValueError(f"randint: need low < high, within {dtype}, got {low} and {high}")
    return draw(ops.RANDINT, [low, high], size, dtype, device)


def random(
    size: ShapeLike = None, *, dtype: DTypeLike = None, device: Device | None = None
) -> NDArray:
    """Draw evenly from 0 up to but not including 1."""
    return uniform(size=size, dtype=dtype, device=device)


def standard_normal(
    size: ShapeLike = None, *, dtype: DTypeLike = None, device: Device | None = None
) -> NDArray:
    """Draw from the Gaussian with mean 0 and standard deviation 1."""
    return normal(size=size, dtype=dtype, device=device)


def rand(*shape: int) -> NDArray:
    """Like `random`, with the extents as separate arguments."""
    return uniform(size=shape or None)


def randn(*shape: int) -> NDArray:
    """Like `standard_normal`, with the extents as separate arguments."""
    return normal(size=shape or None)


def permutation(x: ArrayLike) -> NDArray:
    """Return the integers below `x`, or the rows of the array `x`, in random order."""
    index = np.dtype(np.intp)
    source = x if isinstance(x, int | np.integer) else wrap(to_value(x))
    if not isinstance(source, NDArray) or source.known_shape == ():
        return draw(ops.PERMUTATION, [], source, index, device_of([source]))
    length = (source.known_shape or (None,))[0]
    size = extent(source) if length is None else length
    return take(source, draw(ops.PERMUTATION, [], size, index, source.device), axis=0)


def _float_dtype(name: str, dtype: DTypeLike) -> DType:
    checked = check_dtype(dtype)
    if checked not in (np.float32, np.float64):
        raise TypeError(f"{name}: dtype must be float32 or float64, got {checked}; use astype")
    return checked


def draw(
    op: Op, parameters: Sequence[ArrayLike], size: ShapeLike, dtype: DType, device: Device | None
) -> NDArray:
    device = choose_device(device or device_of(parameters))
    inputs = [to_value(parameter, device) for parameter in parameters]
    dispatch.common_device(op.name, inputs)
    if any(value.dtype is not None and value.dtype.kind == "c" for value in inputs):
        raise TypeError(f"{op.name}: the parameters must be real numbers, got a complex one")
    shape = None if size is None else to_shape(size)
    attributes = {"size": shape, "dtype": dtype, "key": keys.stream().next_key()}
    return wrap(dispatch.apply(op, inputs, attributes, device)[0])

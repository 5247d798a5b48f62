"""The GPU kernels of the ops that do not fuse.

A kernel takes a `Run`, and then what the op's NumPy kernel takes. It launches on the current
stream, and is a generator if it must read a value back. An op that has no kernel here, or whose
kernel returns `NotImplemented`, is computed by NumPy on the host.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ndflow.ops.autograd.heads import HEAD
from ndflow.ops.autograd.shapes import BLANK, described
from ndflow.ops.families import creation, custom, like, masks, ordering, reductions, windows
from ndflow.ops.families.elementwise import ROUND
from ndflow.ops.families.indexing import ASSIGN, GATHER, LAST_WRITES, SCATTER, SCATTER_ADD, TAKE
from ndflow.ops.families.numerics import REQUIRE
from ndflow.ops.families.products import AS_MATRIX, MATMUL
from ndflow.ops.gpu import elementwise, indexing
from ndflow.ops.gpu.elementwise import apply, choose, converted, copy, packed, sortable
from ndflow.ops.gpu.runs import Run, Steps
from ndflow.ops.gpu.source import has_function, may_raise
from ndflow.ops.registry import ElementwiseOp, Op
from ndflow.ops.shapes import Axes, Shape, check_axes
from ndflow.storage.cuda import DeviceBuffer
from ndflow.storage.layout import Layout
from ndflow.storage.pool import DType

Kernel = Callable[..., Any]

_SINGLE = np.dtype(np.float32)


def kernel_of(op: Op) -> Kernel | None:
    if isinstance(op, ElementwiseOp):
        return partial(_elementwise, op)
    if op.is_opaque:  # A user's function gets CuPy arrays.
        return lambda run, /, *buffers, **attributes: op.kernel(*buffers, **attributes)
    return _KERNELS.get(op) or _FAMILIES.get(op.name)


def takes_host_scalars(op: Op) -> bool:
    return isinstance(op, ElementwiseOp) or op is ASSIGN


def _elementwise(
    op: ElementwiseOp, run: Run, *inputs: Any, out: DeviceBuffer, **attributes: Any
) -> Steps[Any]:
    dtypes = op.promote(*(source.dtype for source in inputs), **attributes)
    if not has_function(op, dtypes):
        return NotImplemented
    if may_raise(op, dtypes) and out.size:
        exponents = inputs[1]
        (least,) = yield from run.read(exponents.min() if exponents.size > 1 else exponents)
        np.power(1, least)  # for NumPy's own error
    elementwise.call(run.card, op, inputs, out, **attributes)
    return None


def _round(run: Run, source: DeviceBuffer, *, decimals: int) -> Any:
    if source.dtype not in (np.float32, np.float64) or abs(decimals) > 22:
        return NotImplemented
    scale, unscale = (np.multiply, np.divide) if decimals >= 0 else (np.divide, np.multiply)
    card, factor = run.card, 10.0 ** abs(decimals)
    return apply(card, unscale, apply(card, np.rint, apply(card, scale, source, factor)), factor)


def _arange(run: Run, *, start: Any, stop: Any, step: Any, dtype: DType) -> Any:
    """As in NumPy, the step is the difference of the first two elements."""
    count = math.ceil((stop - start) / step)
    if count <= 2 or dtype.kind not in "iuf" or dtype == np.float16:
        return NotImplemented
    ends, card = np.arange(start, start + 1.5 * step, step, dtype=dtype), run.card
    if len(ends) != 2:  # The step is lost in rounding.
        return NotImplemented
    counts = packed(card, run.cupy.arange(count), dtype)
    return apply(card, np.add, apply(card, np.multiply, counts, np.diff(ends)), ends[:1])


def _eye(run: Run, *, shape: tuple[int, int], k: int, dtype: DType) -> DeviceBuffer:
    out = converted(run.card, np.zeros((), dtype), shape=shape)
    rows, columns = shape
    length = max(min(rows + min(k, 0), columns - max(k, 0)), 0)
    diagonal = Layout(k if k >= 0 else -k * columns, (length,), (columns + 1,))
    copy(run.card, np.ones((), dtype), diagonal.window(out))
    return out


def _blank(run: Run, description: DeviceBuffer, *, shape: Shape, dtype: DType) -> Steps[Any]:
    (host,) = yield from run.read(description)
    return converted(run.card, np.zeros((), dtype), shape=described(host, shape))


def _require(run: Run, source: DeviceBuffer, condition: DeviceBuffer, **named: Any) -> Steps[Any]:
    (holds,) = yield from run.read(condition.all() if condition.size > 1 else condition)
    return REQUIRE.kernel(source, holds, **named)


def _first(run: Run, source: DeviceBuffer, /, *others: Any, **named: Any) -> DeviceBuffer:
    """For an op that copies its first input, as is done to any result that is an input."""
    return source


def _concat(run: Run, *sources: DeviceBuffer, out: DeviceBuffer, axis: int) -> None:
    start, before = 0, [slice(None)] * (axis % out.ndim)
    for source in sources:
        copy(run.card, source, out[*before, start : (start := start + source.shape[axis])])


def _stack(run: Run, *sources: DeviceBuffer, out: DeviceBuffer, axis: int) -> None:
    before = [slice(None)] * (axis % out.ndim)
    _concat(run, *(source[*before, None] for source in sources), out=out, axis=axis)


def _matmul(run: Run, left: DeviceBuffer, right: DeviceBuffer, *, out: DeviceBuffer) -> Any:
    # cuBLAS has neither bools nor stacks of integers, and floats would not be exact.
    if out.dtype.kind == "b" or (out.dtype.kind in "iu" and max(left.ndim, right.ndim) > 2):
        return NotImplemented
    if not (left.size and right.size):
        return copy(run.card, np.zeros((), out.dtype), out)
    if out.dtype == np.float16 and out.size == 1:  # CuPy would add in half precision.
        product = run.cupy.matmul(*(converted(run.card, x, _SINGLE) for x in (left, right)))
        return copy(run.card, product, out)
    # cuBLAS takes a transposed matrix as it is.
    left, right = (
        x if x.dtype == out.dtype and x.flags.f_contiguous else packed(run.card, x, out.dtype)
        for x in (left, right)
    )
    run.cupy.matmul(left, right, out=out)
    return None


def _unfold(run: Run, source: DeviceBuffer, *, out: DeviceBuffer, fill: Any, **named: Any) -> None:
    copy(run.card, np.array(fill, out.dtype), out)
    for inner, outer in windows.Window(**named).places(source.shape):
        copy(run.card, source[outer], out[inner])


def _fold(run: Run, model: Any, source: DeviceBuffer, *, out: DeviceBuffer, **named: Any) -> None:
    copy(run.card, np.zeros((), out.dtype), out)
    for inner, outer in windows.Window(**named).places(out.shape):
        copy(run.card, apply(run.card, np.add, out[outer], source[inner]), out[outer])


def _is_ordered(source: DeviceBuffer) -> bool:
    """Tell whether CuPy puts these elements in NumPy's order, and has any to order."""
    return bool(source.dtype.kind != "c" and source.size)


def _sort(run: Run, source: DeviceBuffer, *, out: DeviceBuffer, axis: int, **how: Any) -> Any:
    if not _is_ordered(source):
        return NotImplemented
    return copy(run.card, run.cupy.sort(sortable(run.card, source), axis), out)


def _argsort(run: Run, source: DeviceBuffer, *, axis: int, **how: Any) -> Any:
    if not _is_ordered(source):
        return NotImplemented
    return run.cupy.argsort(sortable(run.card, source), axis)


def _reduce(
    op: Op, run: Run, source: DeviceBuffer, *, axis: Axes, dtype: DType | None = None, **others: Any
) -> Any:
    reduced = check_axes(axis, source.ndim)
    count = math.prod(source.shape[position] for position in reduced)
    is_average = op in (reductions.MEAN, reductions.VAR, reductions.STD)
    if (
        not (source.size and reduced and count > others.get("ddof", 0))
        or (op in _EXTREMES and not _is_ordered(source))
        or (
            is_average
            and dtype is not None
            and not (dtype.kind == "f" and source.dtype.kind != "c")
        )
    ):
        return NotImplemented
    if dtype is not None and dtype != source.dtype:
        source = converted(run.card, source, dtype)
    if source.dtype == np.float16:  # CuPy would add some of them in half precision.
        source = converted(run.card, source, _SINGLE)
    result = getattr(source, op.name)(axis=axis, **others)
    if op in (reductions.ARGMAX, reductions.ARGMIN) and source.dtype.kind == "f":
        # NumPy picks the first NaN, and CuPy any.
        is_nan = apply(run.card, np.isnan, source)
        has_nan, first = (find(axis=axis, **others) for find in (is_nan.any, is_nan.argmax))
        return choose(run.card, has_nan, first, result)
    return result


def _cumsum(
    run: Run, source: DeviceBuffer, *, out: DeviceBuffer, axis: int | None, dtype: DType | None
) -> Any:
    if not source.size or out.dtype in (bool, np.float16):
        return NotImplemented
    source = packed(run.card, source, out.dtype)
    if axis is None or not source.ndim:
        # With no axis, CuPy would use a scan whose rounding depends on the timing of its blocks.
        source, axis = source.reshape(-1), 0
    return copy(run.card, run.cupy.cumsum(source, axis), out)


def _sum_like(run: Run, model: Any, source: DeviceBuffer) -> DeviceBuffer:
    axes = like.stretched(source.shape, model.shape)
    if not source.size:
        return converted(run.card, np.zeros((), source.dtype), shape=model.shape)
    total = _reduce(reductions.SUM, run, source, axis=axes) if axes else source
    return _reshape_like(run, model, total)


def _reshape_like(run: Run, model: Any, source: DeviceBuffer) -> DeviceBuffer:
    return packed(run.card, source).reshape(model.shape)


def _as_matrix(run: Run, operand: Any, source: DeviceBuffer, *, axis: int) -> DeviceBuffer:
    return source[..., None, *[slice(None)] * (-axis - 1)] if operand.ndim == 1 else source


def _after_shape(kernel: Kernel) -> Kernel:
    """For an op whose first input lends only its shape: bring the others to the device."""

    def placed(run: Run, model: Any, *others: Any, **attributes: Any) -> Any:
        others = tuple(converted(run.card, x) if isinstance(x, np.ndarray) else x for x in others)
        return kernel(run, model, *others, **attributes)

    return placed


_EXTREMES = reductions.MAX, reductions.MIN, reductions.ARGMAX, reductions.ARGMIN
_REDUCTIONS = (
    *(reductions.SUM, reductions.PROD, reductions.ANY, reductions.ALL),
    *(reductions.MEAN, reductions.VAR, reductions.STD),
    *_EXTREMES,
)

_KERNELS: dict[Op, Kernel] = {
    ASSIGN: lambda run, target, value, **attributes: copy(run.card, value, target),
    GATHER: indexing.gather,
    SCATTER: indexing.scatter,
    SCATTER_ADD: indexing.scatter_add,
    TAKE: indexing.take,
    LAST_WRITES: _after_shape(indexing.last_writes),
    AS_MATRIX: _after_shape(_as_matrix),
    custom.CHECK_SHAPE: _after_shape(lambda run, model, source, what: source),
    like.SUM_LIKE: _after_shape(_sum_like),
    like.RESHAPE_LIKE: _after_shape(_reshape_like),
    like.BROADCAST_LIKE: lambda run, model, source: converted(run.card, source, shape=model.shape),
    BLANK: _blank,
    HEAD: _first,
    like.CHECK_INPUT: _first,
    REQUIRE: _require,
    MATMUL: _matmul,
    ROUND: _round,
    creation.ARANGE: _arange,
    creation.EYE: _eye,
    creation.ZEROS_LIKE: lambda run, source, out, dtype: copy(
        run.card, np.zeros((), out.dtype), out
    ),
    masks.BOOLEAN_MASK: indexing.boolean_mask,
    ordering.ARGSORT: _argsort,
    ordering.CONCAT: _concat,
    ordering.SORT: _sort,
    ordering.STACK: _stack,
    windows.UNFOLD: _unfold,
    windows.FOLD: _fold,
    reductions.CUMSUM: _cumsum,
    **{op: partial(_reduce, op) for op in _REDUCTIONS},
}
# By name, the ops of which there is one for each number of results.
_FAMILIES: dict[str, Kernel] = {"nonzero": indexing.nonzero, "unique": indexing.unique}

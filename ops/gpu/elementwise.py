"""Launching generated elementwise kernels on the current stream.

An input is a CuPy array, or a host array of one element, which is passed by value.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ndflow.ops.families.elementwise import ASTYPE, UFUNCS, WHERE
from ndflow.ops.gpu.compiler import kernel_for
from ndflow.ops.gpu.source import Program, has_function, lower, may_raise
from ndflow.ops.native.launch import as_elementwise
from ndflow.ops.native.nests import MOST_PLANS, Geometry, loops_of
from ndflow.ops.native.program import Instruction, Stride
from ndflow.ops.registry import Call, ElementwiseOp
from ndflow.ops.shapes import FixedShape, is_fixed
from ndflow.ops.values import Type
from ndflow.storage.cuda import Card, DeviceBuffer
from ndflow.storage.pool import DType

_THREADS = 256
_PACK_BYTES = 16


def supports(
    call: Call, shapes: Sequence[FixedShape], inputs: Sequence[DType], result: Type
) -> bool:
    """Tell whether a call can be part of a fused kernel. On a GPU, that pays at any size."""
    converted = as_elementwise(call, result.dtype)
    op = converted.op
    if not isinstance(op, ElementwiseOp) or not is_fixed(result.shape):
        return False
    computed = op.promote(*inputs[converted is not call :], **converted.attributes)
    fits = max(map(len, shapes)) <= len(result.shape)
    return fits and has_function(op, computed) and not may_raise(op, computed)


def run(
    card: Card, instructions: tuple[Instruction, ...], inputs: Sequence[Any], out: DeviceBuffer
) -> None:
    """Compute into `out`, as if the inputs had been copied first."""
    if any(_overlaps(card, source, out) for source in inputs):
        scratch = card.cupy.empty(out.shape, out.dtype)
        launch(card, instructions, [*inputs, scratch])
        copy(card, scratch, out)
    else:
        launch(card, instructions, [*inputs, out])


def call(card: Card, op: ElementwiseOp, inputs: Sequence[Any], out: Any, **attributes: Any) -> None:
    dtypes = op.promote(*(source.dtype for source in inputs), **attributes)
    run(card, (Instruction(op, tuple(range(len(inputs))), dtypes),), inputs, out)


def apply(card: Card, ufunc: np.ufunc, *operands: Any) -> DeviceBuffer:
    """Return a ufunc's result as a temporary. A Python number takes the first operand's dtype."""
    inputs = [np.array(x, operands[0].dtype) if type(x) in (int, float) else x for x in operands]
    dtype = ufunc.resolve_dtypes((*(source.dtype for source in inputs), None))[-1]
    out = card.cupy.empty(np.broadcast_shapes(*(source.shape for source in inputs)), dtype)
    call(card, UFUNCS[ufunc], inputs, out)
    return out


def choose(card: Card, condition: Any, first: Any, second: DeviceBuffer) -> DeviceBuffer:
    """Return `where`, with the shape and dtype of `second`."""
    out = card.cupy.empty(second.shape, second.dtype)
    call(card, WHERE, [condition, first, second], out)
    return out


def sortable(card: Card, source: DeviceBuffer) -> DeviceBuffer:
    """CuPy sorts some floats by their bits, which puts a NaN with a minus sign first."""
    if source.dtype.kind != "f":
        return source
    return choose(card, apply(card, np.isnan, source), np.array(np.nan, source.dtype), source)


def copy(card: Card, source: Any, out: DeviceBuffer) -> None:
    """Assign, with any conversion and broadcasting. Leading axes of extent 1 are dropped."""
    call(card, ASTYPE, [source], out, dtype=out.dtype)


def converted(
    card: Card, source: Any, dtype: DType | None = None, shape: FixedShape | None = None
) -> DeviceBuffer:
    """Return a contiguous copy on the device, converted and broadcast."""
    out = card.cupy.empty(source.shape if shape is None else shape, dtype or source.dtype)
    copy(card, source, out)
    return out


def packed(card: Card, source: Any, dtype: DType | None = None) -> DeviceBuffer:
    """Like `converted`, but copy only if need be."""
    fits = not isinstance(source, np.ndarray) and source.flags.c_contiguous
    return (
        source
        if fits and (dtype or source.dtype) == source.dtype
        else converted(card, source, dtype)
    )


def launch(card: Card, instructions: tuple[Instruction, ...], arrays: Sequence[Any]) -> None:
    """Launch one kernel. The last array is the output, which overlaps no input."""
    if arrays[-1].size:
        source, grid, words = _plan(instructions, *map(_Operand.of, arrays))
        kernel_for(card, source)(grid, (_THREADS,), (*arrays, *words))


class _Operand(NamedTuple):
    """All about an array that decides how it is launched."""

    geometry: Geometry
    misalignment: int | None  # of its address, against a pack. A host array has none.

    @staticmethod
    def of(array: Any) -> _Operand:
        is_on_host = isinstance(array, np.ndarray)
        return _Operand(Geometry.of(array), None if is_on_host else array.data.ptr % _PACK_BYTES)


@functools.lru_cache(maxsize=MOST_PLANS)
def _plan(
    instructions: tuple[Instruction, ...], *operands: _Operand
) -> tuple[str, tuple[int], tuple[np.int64, ...]]:
    """Return a kernel's source, its grid, and the arguments that follow its arrays."""
    extents, steps = loops_of([operand.geometry for operand in operands])
    width = _width(operands, extents, steps)
    extents[-1] //= width
    count = math.prod(extents)
    words = [count, *extents[1:]]
    kinds = []
    for operand, strides in zip(operands, steps, strict=True):
        dtype = operand.geometry.dtype
        kinds.append((dtype, kind := _kind(operand, strides[-1])))
        if kind is not Stride.CONSTANT:
            words += [stride // dtype.itemsize for stride in strides]
    program = Program(instructions, tuple(kinds), len(extents), width, count >= 2**31)
    return lower(program), (-(-count // _THREADS),), tuple(map(np.int64, words))


def _kind(operand: _Operand, stride: int) -> Stride:
    if operand.misalignment is None:
        return Stride.CONSTANT
    if stride == operand.geometry.dtype.itemsize:
        return Stride.CONTIGUOUS
    return Stride.SCATTERED if stride else Stride.REPEATED


def _width(operands: Sequence[_Operand], extents: list[int], steps: list[tuple[int, ...]]) -> int:
    """Return how many elements a thread can take, if every row of every array is whole packs."""
    sizes = [operand.geometry.dtype.itemsize for operand in operands]
    width = _PACK_BYTES // max(sizes)
    if extents[-1] % width or not steps[-1][-1]:
        return 1
    for (_, misalignment), size, (*outer, inner) in zip(operands, sizes, steps, strict=True):
        if inner and (inner != size or math.gcd(misalignment or 0, *outer) % (width * size)):
            return 1
    return width


def _overlaps(card: Card, source: Any, out: DeviceBuffer) -> bool:
    """Tell whether storing one element might change another that is yet to be read."""
    if isinstance(source, np.ndarray) or not card.cupy.may_share_memory(source, out):
        return False
    geometry = [(a.data.ptr, a.shape, a.strides, a.itemsize) for a in (source, out)]
    return geometry[0] != geometry[1]

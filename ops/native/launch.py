"""Running a graph of elementwise ops as one native kernel, split across the workers."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence

import numpy as np

from ndflow.engine._parallel import run_together
from ndflow.ops.families.elementwise import ASTYPE, COPY, FULL
from ndflow.ops.families.indexing import ASSIGN
from ndflow.ops.graph import Graph
from ndflow.ops.native.cache import kernel_for
from ndflow.ops.native.functions import computes
from ndflow.ops.native.program import VECTOR_BYTES, Program, Stride, instructions_of, merge_axes
from ndflow.ops.registry import Call, ElementwiseOp
from ndflow.ops.shapes import FixedShape, is_fixed
from ndflow.ops.values import Type
from ndflow.storage.pool import Buffer, DType

# Results this large always come from native code, fused or alone, so that their bits do not
# depend on where a run of calls happened to be cut.
NATIVE_ELEMENTS = 1 << 16

_TILE_ELEMENTS = 1 << 15
# A helper takes about as long to arrive as this many tiles take to compute.
_TILES_PER_WORKER = 4


def as_elementwise(call: Call, output: DType) -> Call:
    """To a kernel, an assignment is a conversion whose output is the target."""
    return Call(ASTYPE, {"dtype": output}) if call.op is ASSIGN else call


def supports(
    call: Call, shapes: Sequence[FixedShape], inputs: Sequence[DType], result: Type
) -> bool:
    """Tell whether a call runs as native code. Only its op, shapes and dtypes decide."""
    shape, output, _, _ = result
    if not is_fixed(shape) or math.prod(shape) < NATIVE_ELEMENTS:
        return False
    if call.op is ASSIGN:
        inputs = inputs[1:]
    call = as_elementwise(call, output)
    op = call.op
    if not isinstance(op, ElementwiseOp) or op.lanes is None or max(map(len, shapes)) > len(shape):
        return False
    computed = op.promote(*inputs, **call.attributes)
    return computes(op.native_kinds, inputs, computed, output)


def run(
    graph: Graph,
    inputs: Sequence[Buffer],
    out: Buffer,
    allocate: Callable[[tuple[int, ...]], Buffer],
) -> None:
    """Compute the graph's one output into `out`, as if the inputs had been copied first."""
    if not _computes(graph):
        np.copyto(out, inputs[0])  # Nothing here is worth a compilation.
    elif any(_overlaps(buffer, out) for buffer in inputs):
        scratch = allocate(out.shape)
        _run_kernel(graph, [*inputs, scratch])
        np.copyto(out, scratch)
    else:
        _run_kernel(graph, [*inputs, out])


def _computes(graph: Graph) -> bool:
    copies = all(node.call.op in (ASTYPE, COPY, FULL) for node in graph.nodes)
    return not copies or len({type.dtype for type in graph.types}) > 1


def _overlaps(source: Buffer, out: Buffer) -> bool:
    """Tell whether storing one element might change another that is yet to be read."""
    if not np.may_share_memory(source, out):
        return False
    geometry = [(a.ctypes.data, a.shape, a.strides, a.itemsize) for a in (source, out)]
    return geometry[0] != geometry[1]


def _run_kernel(graph: Graph, arrays: Sequence[Buffer]) -> None:
    extents, strides = loops_of(arrays)
    tile = _tile(extents)
    tiles = math.prod(-(-extent // size) for extent, size in zip(extents, tile, strict=True))
    words = [0, tiles]
    for pair in zip(extents, tile, strict=True):
        words += pair
    for array, steps in zip(arrays, strides, strict=True):
        words += [array.ctypes.data, *steps]
    arguments = (ctypes.c_int64 * len(words))(*words)
    kernel = kernel_for(_program(graph, arrays, extents, strides))
    run_together(lambda: kernel(arguments), tiles // _TILES_PER_WORKER)


def loops_of(arrays: Sequence[Buffer]) -> tuple[list[int], list[tuple[int, ...]]]:
    """Return the fewest loops that walk the output in memory order, and each array's strides."""
    out = arrays[-1]
    axes = sorted(range(-out.ndim, 0), key=lambda axis: -abs(out.strides[axis]))
    strides = [
        [a.strides[axis] if -axis <= a.ndim and a.shape[axis] > 1 else 0 for axis in axes]
        for a in arrays
    ]
    return merge_axes([out.shape[axis] for axis in axes], strides)


def _tile(extents: Sequence[int]) -> list[int]:
    """Return a tile's extents: whole inner loops, and a part of the first that does not fit."""
    tile = []
    room = _TILE_ELEMENTS
    for extent in reversed(extents):
        tile.append(min(extent, room))
        room = max(room // extent, 1)
    return tile[::-1]


def _program(
    graph: Graph,
    arrays: Sequence[Buffer],
    extents: Sequence[int],
    strides: Sequence[tuple[int, ...]],
) -> Program:
    widest = max(4, *(type.dtype.itemsize for type in graph.types))
    return Program(
        instructions_of(graph),
        tuple((a.dtype, _stride(a, steps)) for a, steps in zip(arrays, strides, strict=True)),
        loops=len(extents),
        width=min(VECTOR_BYTES // widest, 1 << (extents[-1].bit_length() - 1)),
    )


def _stride(array: Buffer, strides: tuple[int, ...]) -> Stride:
    if strides[-1] == 0:
        return Stride.REPEATED if any(strides) else Stride.CONSTANT
    return Stride.CONTIGUOUS if strides[-1] == array.itemsize else Stride.SCATTERED

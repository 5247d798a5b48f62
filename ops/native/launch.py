"""Running a graph as one native kernel, split across the workers.

Such a graph has elementwise calls of one shape. Masks may pick the rows of its inputs, all by the
same mask, and its last call may reduce the result or give one of its extents.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ndflow.ops.families.creation import EXTENT
from ndflow.ops.families.elementwise import ASTYPE, COPY, FULL
from ndflow.ops.families.indexing import ASSIGN
from ndflow.ops.families.masks import BOOLEAN_MASK
from ndflow.ops.families.reductions import ALL, ANY, ARGMAX, ARGMIN, MAX, MIN
from ndflow.ops.graph import Graph, remembered
from ndflow.ops.native import nests, overlap, reduction
from ndflow.ops.native.functions import DTYPES, computes
from ndflow.ops.native.nests import Allocate, Formula, Geometry, Pass
from ndflow.ops.native.program import Instruction, instructions_of
from ndflow.ops.registry import Call, ElementwiseOp
from ndflow.ops.shapes import FixedShape, Shape, check_axis, is_fixed
from ndflow.ops.values import Type
from ndflow.storage.device import pool_of
from ndflow.storage.pool import Buffer, DType

# Calls this large always run as native code, fused or alone, so that their bits do not depend on
# where a run of calls happened to be cut.
NATIVE_ELEMENTS = 1 << 16

_SCANS = ANY, ALL, ARGMAX, ARGMIN, MAX, MIN
_LONG_ROW = 256


def as_elementwise(call: Call, output: DType) -> Call:
    """To a kernel, an assignment is a conversion whose output is the target."""
    return Call(ASTYPE, {"dtype": output}) if call.op is ASSIGN else call


def supports(call: Call, shapes: Sequence[Shape], inputs: Sequence[DType], result: Type) -> bool:
    """Tell whether a call can be part of a kernel. Only its op, shapes and dtypes decide.

    The number of rows may be unknown. Then the kernel runs only if they turn out to be enough.
    """
    shape, output, _, _ = result
    if call.op is EXTENT:
        return _has_unknown_rows(shapes[0])
    if call.op is BOOLEAN_MASK:
        picks_rows = is_fixed(shapes[0]) and is_fixed(shapes[1]) and _has_unknown_rows(shape)
        return picks_rows and _is_large(shapes[0]) and output in DTYPES
    if call.op in reduction.OPS:
        is_large = _is_large(shapes[0]) or _has_unknown_rows(shapes[0])
        return is_large and reduction.computes(call.op, inputs[0], output)
    if shape is None or not all(
        x == shape or (is_fixed(x) and len(x) <= len(shape)) for x in shapes
    ):
        return False
    if not (_is_large(shape) or (_has_unknown_rows(shape) and call.op is not ASSIGN)):
        return False
    if call.op is ASSIGN:
        inputs = inputs[1:]
    call = as_elementwise(call, output)
    op = call.op
    if not isinstance(op, ElementwiseOp) or op.lanes is None:
        return False
    computed = op.promote(*inputs, **call.attributes)
    return computes(op.native_kinds, inputs, computed, output)


def _is_large(shape: Shape) -> bool:
    return is_fixed(shape) and math.prod(shape) >= NATIVE_ELEMENTS


def _has_unknown_rows(shape: Shape) -> bool:
    return shape is not None and shape[:1] == (None,) and is_fixed(shape[1:])


def run(graph: Graph, inputs: Sequence[Buffer], target: Buffer | None = None) -> Buffer | None:
    """Return the graph's one output: in new memory, or in `target`, which may overlap the inputs.

    None leaves the work to NumPy, as when the rows turn out to be too few.
    """
    buffers = dict(zip(graph.inputs, inputs, strict=True))
    shapes = _shapes(graph, buffers)
    call, (source, *_), (result,) = graph.nodes[-1]
    if call.op is EXTENT:
        extents = shapes[source]
        return np.array(extents[check_axis(call.attributes["axis"], len(extents))], np.int64)
    reduces = call.op in reduction.OPS
    terms = source if reduces else result
    if not _is_large(shapes[terms]):
        return None
    is_scan = call.op in _SCANS and terms in buffers and buffers[terms].itemsize == 1
    if is_scan and (math.prod(shapes[result]) == 1 or shapes[terms][-1] >= _LONG_ROW):
        return None  # On bytes NumPy is quicker, may stop early, and has the same bits.
    formula, arrays = _formula(graph, buffers, terms, shapes[terms])
    type = graph.types[result]
    pool = pool_of(type.device)
    out = pool.allocate(shapes[result], type.dtype) if target is None else target
    if reduces:
        reduction.run(call, formula, arrays, shapes[terms], terms in buffers, out, pool)
    elif not (formula.instructions or formula.gathered):
        np.copyto(out, inputs[0])  # Nothing here is worth a compilation.
    elif target is None:
        nests.filling(formula, arrays, out).run()
    else:
        for each in overlap.writing(formula, arrays, out, pool.allocate):
            each.run()
    return out


def plan_write(
    graph: Graph, inputs: Sequence[Buffer], target: Buffer, allocate: Allocate
) -> list[Pass]:
    """Return the passes that `run` would make, without reading an element. A copy has none.

    The graph is a write's, so it is elementwise, and its shapes are known.
    """
    buffers = dict(zip(graph.inputs, inputs, strict=True))
    formula, arrays = _formula(graph, buffers, graph.outputs[0], target.shape)
    return overlap.writing(formula, arrays, target, allocate) if formula.instructions else []


def _shapes(graph: Graph, buffers: dict[int, Buffer]) -> dict[int, FixedShape]:
    """Finish the inference, and its checks."""
    shapes: dict[int, FixedShape] = {slot: buffer.shape for slot, buffer in buffers.items()}
    for call, inputs, (output,) in graph.nodes:
        shape = graph.types[output].shape
        if call.op is BOOLEAN_MASK:
            shape = int(np.count_nonzero(buffers[inputs[1]])), *shapes[inputs[0]][1:]
        elif not all(is_fixed(graph.types[slot].shape) for slot in (*inputs, output)):
            (shape,) = call.shapes([shapes[slot] for slot in inputs])
        assert is_fixed(shape)
        shapes[output] = shape
    return shapes


def _formula(
    graph: Graph, buffers: dict[int, Buffer], slot: int, shape: FixedShape
) -> tuple[Formula, list[Buffer]]:
    """Return what computes a slot, and from what. A mask's result is one more input."""
    masks, used, instructions = _recipe(graph, slot)
    arrays = [buffers[data][:1] for data, _ in masks] + [buffers[source] for source in used]
    if masks:
        rows = np.flatnonzero(buffers[masks[0][1]]).astype(np.int64, copy=False)
        arrays.append(rows.reshape(shape[0], *[1] * len(shape[1:])))
    geometries = tuple(map(Geometry.of, arrays))
    return Formula(instructions, geometries, graph.types[slot].dtype, len(masks)), arrays


@remembered
def _recipe(
    graph: Graph, slot: int
) -> tuple[list[tuple[int, ...]], list[int], tuple[Instruction, ...]]:
    """Return the inputs of each mask, the other inputs that a slot needs, and its instructions."""
    masks = [node for node in graph.nodes if node.call.op is BOOLEAN_MASK]
    nodes = [node for node in graph.nodes if isinstance(node.call.op, ElementwiseOp)]
    used = {slot, *(source for node in nodes for source in node.inputs)}
    others = [source for source in graph.inputs if source in used]
    copies = all(node.call.op in (ASTYPE, COPY, FULL) for node in nodes)
    if copies and all(graph.types[source].dtype == graph.types[slot].dtype for source in used):
        nodes = []
    inputs = (*(mask.outputs[0] for mask in masks), *others)
    instructions = instructions_of(Graph(graph.types, inputs, tuple(nodes), (slot,)))
    return [mask.inputs for mask in masks], others, instructions

"""Running calls whose results are on a GPU: one with its kernel, or a fused group."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ndflow.engine._failure import Failure
from ndflow.engine._operation import Operation
from ndflow.engine._variable import Access, failure_in
from ndflow.ops.gpu import elementwise, runs
from ndflow.ops.gpu.kernels import Kernel, kernel_of, takes_host_scalars
from ndflow.ops.gpu.runs import Run, Steps
from ndflow.ops.graph import Graph
from ndflow.ops.native.program import instructions_of
from ndflow.ops.registry import Call, ElementwiseOp
from ndflow.ops.shapes import is_fixed
from ndflow.ops.values import Type
from ndflow.ops.view import View
from ndflow.storage.cuda import DeviceBuffer
from ndflow.storage.device import card_of

if TYPE_CHECKING:
    from ndflow.ops.tasks import Task


def attach(operation: Operation, task: Task) -> None:
    operation.sources = ()  # The steps look for failures themselves.
    steps = partial(_run_task, task, operation.reads)
    runs.attach(operation, card_of(task.plan.types[0].device).compute, steps)


def attach_fused(
    operation: Operation, graph: Graph, inputs: Sequence[View], output: View, exists: bool
) -> None:
    steps = partial(_run_fused, graph, inputs, output, exists)
    runs.attach(operation, card_of(output.device).compute, steps)


def _run_fused(graph: Graph, inputs: Sequence[View], output: View, exists: bool, run: Run) -> None:
    instructions, chunk = instructions_of(graph), output.chunk
    with run.launch:
        buffers = [view.buffer() for view in inputs]
        if exists:
            elementwise.run(run.card, instructions, buffers, output.buffer_to_overwrite())
        else:
            out = chunk.allocate(output.chunk_shape())
            elementwise.launch(run.card, instructions, [*buffers, out])
            chunk.buffer = out


def _run_task(task: Task, reads: Sequence[Access], run: Run) -> Steps[Failure | None]:
    if any(access.variable.stains for access in reads):
        yield from run.read()  # Which elements it reads may depend on indices yet to be computed.
        if failure := failure_in(reads):
            return failure
    settled = task.settled()
    call, types = settled.call, settled.plan.types
    buffers = list(map(View.buffer, settled.inputs))
    returned = NotImplemented
    if kernel := kernel_of(call.op):
        returned = yield from run.on_stream(_on_device, run, kernel, call, types[0], buffers)
    if returned is NotImplemented:
        returned = yield from _on_host(run, call, types, buffers)
    results = []
    for view, type, result in task.pair_up(types, returned):
        if not isinstance(result, run.cupy.ndarray):
            result = np.array(result, order="C")
            if not (call.op.returns_scalar and view.shape == ()):  # A scalar stays on the host.
                result = yield from run.send(result)
        elif not _is_own(run, result, type, buffers):
            with run.launch:
                result = elementwise.converted(run.card, result, type.dtype)
        results.append(result)
    for view, result in zip(task.outputs, results, strict=True):
        view.chunk.adopt(result)
    return None


def _on_device(run: Run, kernel: Kernel, call: Call, type: Type, buffers: list[Any]) -> Steps[Any]:
    op, attributes = call.op, call.attributes
    if not (takes_host_scalars(op) or op.shape_only):
        buffers = [
            elementwise.converted(run.card, x) if isinstance(x, np.ndarray) else x for x in buffers
        ]
    out = None
    if op.fills_out or isinstance(op, ElementwiseOp):
        out = run.card.empty(type.shape, type.dtype)
        attributes = {**attributes, "out": out}
    returned = yield from run.on_stream(kernel, run, *buffers, **attributes)
    return out if returned is None else returned


def _on_host(run: Run, call: Call, types: Sequence[Type], buffers: list[Any]) -> Steps[Any]:
    op = call.op
    hosts = buffers if op.shape_only else (yield from run.read(*buffers))
    inputs, outputs = [host.shape for host in hosts], [type.shape for type in types]
    known = [shape for shape in outputs if is_fixed(shape)]
    # A result whose size depends on data may be of any size.
    yield from run.make_way(op.work(inputs, known) if known == outputs else math.inf)
    if not op.fills_out:
        return op.kernel(*hosts, **call.attributes)
    out = np.empty(known[0], types[0].dtype)
    op.kernel(*hosts, out=out, **call.attributes)
    return out


def _is_own(run: Run, result: DeviceBuffer, type: Type, inputs: Sequence[Any]) -> bool:
    """Tell whether a kernel's result can be an array's buffer as it is."""
    return bool(
        result.dtype == type.dtype
        and result.flags.c_contiguous
        and not any(
            run.cupy.may_share_memory(result, x) for x in inputs if not isinstance(x, np.ndarray)
        )
    )

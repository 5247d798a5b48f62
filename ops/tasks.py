"""Running one call's NumPy kernel on real memory, on a worker or inline."""

from __future__ import annotations

import contextvars
import math
from collections.abc import Iterable, Sequence

import numpy as np

from ndflow.engine._operation import Operation
from ndflow.engine._scheduler import scheduler
from ndflow.engine._variable import Access
from ndflow.ops.registry import Call, WriteOp
from ndflow.ops.shapes import compatible, is_fixed
from ndflow.ops.view import Selection, View, creations_of, reads_of
from ndflow.storage.pool import Buffer

# Up to this much work runs in the caller: handing it to a worker would take longer.
INLINE_WORK = 8192

# NumPy keeps its floating-point error modes in a context variable, and entering a ready-made
# context costs a twentieth of `np.errstate`. One thread at a time may be inside it, so use it
# under the scheduler's lock, or use a copy.
quiet = contextvars.Context()
quiet.run(np.seterr, all="ignore")


class _TooLarge(Exception):
    """The work is more than may run inline."""


class Task:
    """A call with its inputs and its new outputs. A write op has no outputs."""

    __slots__ = ("call", "inputs", "outputs")

    def __init__(self, call: Call, inputs: Sequence[View], outputs: Sequence[View] = ()) -> None:
        self.call = call
        self.inputs = inputs
        self.outputs = outputs

    def accesses(self) -> tuple[list[Access], list[Access]]:
        """Return what the task reads and what it writes."""
        op = self.call.op
        if not self.inputs:
            return [], creations_of(self.outputs)
        first = self.inputs[0]
        reads = reads_of(self.inputs[1:]) + first.prerequisites()
        touched = self._selection() if op.selects else first
        if isinstance(op, WriteOp):
            return reads, [touched]
        return reads if op.shape_only else [touched, *reads], creations_of(self.outputs)

    def run(self) -> None:
        quiet.copy().run(self._run, math.inf)

    def run_if_small(self) -> None:
        """Run, or raise without having changed anything. Needs the scheduler's lock."""
        for view in self.inputs:
            if view.chunk.buffer is None and view.element_count() > INLINE_WORK:
                raise _TooLarge
        quiet.run(self._run, INLINE_WORK)

    def _run(self, most_work: float) -> None:
        call, op = self.call, self.call.op
        shapes = [view.shape for view in self.outputs]
        buffers: Sequence[Buffer] = [view.buffer() for view in self.inputs]
        if call.late or not all(is_fixed(view.shape) for view in self.inputs):
            # Finish the inference, and its checks, now that nothing is unknown.
            call, buffers = call.bind(buffers)
            shapes = call.shapes([buffer.shape for buffer in buffers])
        fixed = [shape for shape in shapes if is_fixed(shape)]
        if op.work([buffer.shape for buffer in buffers], fixed) > most_work:
            raise _TooLarge
        if op.fills_out:
            chunk = self.outputs[0].chunk
            out = chunk.allocate(fixed[0])
            op.kernel(*buffers, out=out, **call.attributes)
            chunk.buffer = out
            return
        returned = op.kernel(*buffers, **call.attributes)
        results = returned if isinstance(returned, tuple) else (returned,)
        for view, shape, result in zip(self.outputs, shapes, results, strict=False):
            result = np.asarray(result, order="C")
            if result.dtype != view.dtype:
                raise TypeError(
                    f"{op.name} returned {result.dtype} where {view.dtype} was inferred; "
                    "convert the result, or give the op an infer_dtype rule that matches it"
                )
            if not (compatible(shape, result.shape) and compatible(view.shape, result.shape)):
                raise ValueError(
                    f"{op.name} returned shape {result.shape} where its infer_shape rule gave "
                    f"{view.shape if compatible(shape, result.shape) else shape}"
                )
            shared = result.base is not None or any(result is buffer for buffer in buffers)
            view.chunk.adopt(result.copy() if shared else result)

    def _selection(self) -> Selection:
        call, selects = self.call, self.call.op.selects
        assert selects is not None
        first, *indices = self.inputs
        if isinstance(call.op, WriteOp):
            del indices[0]  # the value written

        def select(positions: Buffer) -> Buffer:
            bound, buffers = call.bind([view.buffer() for view in indices])
            return selects(positions, *buffers, **bound.attributes)

        return Selection(first, select, indices)


def push(operation: Operation, views: Iterable[View]) -> None:
    """Push an operation, charging it for the host data among `views` that it keeps waiting."""
    for view in views:
        if view.chunk.weight:
            operation.weight += view.chunk.weight
            view.chunk.weight = 0
    scheduler.push(operation)

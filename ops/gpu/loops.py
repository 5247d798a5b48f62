"""A loop of small ops as one CUDA kernel, which takes many steps per launch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ndflow.engine._failure import Failure
from ndflow.engine._operation import KERNEL, Operation
from ndflow.engine._scheduler import scheduler
from ndflow.engine._settings import settings
from ndflow.ops.gpu import runs, source
from ndflow.ops.gpu.compiler import kernel_for
from ndflow.ops.gpu.loop_source import THREADS, Place, Unsuitable, Writer
from ndflow.ops.graph import Graph
from ndflow.ops.registry import Call, Op
from ndflow.ops.values import Type
from ndflow.ops.view import View
from ndflow.storage.device import Gpu, card_of, cpu
from ndflow.storage.layout import Layout
from ndflow.storage.pool import Buffer, DType

# A launch lasts about 3 ms, so that other work and a cancellation get in.
_LAUNCH_COST = 300_000
_SHARED_BYTES = 48 << 10
_MOST_ARGUMENTS = 200  # CUDA takes 4 KB of them.
# The steps taken, the number of the check that failed, and the values that it failed on.
_REPORT_SHAPE = (2 + 64,)
_REPORT = Type(_REPORT_SHAPE, np.dtype(np.int64), cpu(0))


class Parts(NamedTuple):
    """A loop, with the arrays that it works on."""

    call: Call
    test: Graph | None  # from the variables and closures to the predicate
    body: Graph  # from slices, variables and closures to step outputs and variables
    data: Sequence[View]
    variables: Sequence[View]  # whole chunks that nothing else holds
    closures: Sequence[View]


def kernel_for_loop(parts: Parts, branching: Op) -> LoopKernel | None:
    """Return the kernel, if the loop's ops, shapes and device allow one. `branching` is `cond`."""
    arrays = [*parts.data, *parts.variables, *parts.closures]
    on_gpu = isinstance(arrays[0].device, Gpu) and all(a.device is arrays[0].device for a in arrays)
    if not (on_gpu and settings.native):
        return None
    try:
        return LoopKernel(parts, Writer(arrays[0].device, branching))
    except Unsuitable:
        return None


class LoopKernel:
    def __init__(self, parts: Parts, writer: Writer) -> None:
        self._parts = parts
        self._writer = writer
        self._device = (parts.data or parts.variables)[0].device
        positions = parts.call.attributes["interface"].written
        self._written = [*parts.variables, *(parts.closures[i] for i in positions)]
        self._parameters = ["const int64 first", "const int64 last", "int64* report"]
        self.row_shapes: list[Any] = []
        self._write_step()
        if len(self._parameters) > _MOST_ARGUMENTS:
            raise Unsuitable
        self.most_steps = max(_LAUNCH_COST // writer.cost, 1)
        scratch = f"__shared__ Pack<char, 16> room[{max(writer.scratch_bytes // 16, 1)}];"
        if writer.scratch_bytes > _SHARED_BYTES:
            scratch = ""
            self._parameters.append("char* room")
        body = [
            f"{scratch} char* const scratch = (char*)room;",
            "report[1] = 0;",
            "__syncthreads();",
            "int64 step = first;",
            "for (; step < last; ++step) {",
            *writer.lines,
            "}",
            "report[0] = step;",
        ]
        self._source = source.kernel(self._parameters, body)

    def start(self, first: int, last: int, stacks: Sequence[View]) -> View:
        """Push the steps from `first` up to `last`, and return the host array of their report."""
        call, _, _, data, variables, closures = self._parts
        report = View.new(_REPORT)
        operation = Operation(
            f"{call.op.name} (steps)",
            call.where,
            self._device,
            None,
            [*data, *variables, *closures],
            [*self._written, *stacks, report],
            sources=(),
            role=KERNEL,
        )
        steps = partial(self._launch, first, last, stacks, report)
        runs.attach(operation, card_of(self._device).compute, steps)
        scheduler.release_held()
        scheduler.push(operation)
        return report

    def outcome(self, report: Buffer) -> int | Failure:
        """Return how many steps have been taken in all, or why one of them failed."""
        if not report[1]:
            return int(report[0])
        call, dtypes, explain = self._writer.checks[report[1] - 1]
        try:
            explain(*(report[i : i + 1].view(d)[0, ...] for i, d in enumerate(dtypes, start=2)))
        except Exception as error:
            return Failure(error.with_traceback(None), call.op.name, call.where)
        raise AssertionError(f"the kernel stopped at a sound call of {call.op.name}")

    def _launch(
        self, first: int, last: int, stacks: Sequence[View], report: View, run: runs.Run
    ) -> runs.Steps[None]:
        parts, cupy = self._parts, run.cupy
        with run.launch:
            # All memory comes first, since a lack of it has these steps taken again.
            host = run.card.pinned(_REPORT_SHAPE, _REPORT.dtype)
            status = cupy.empty(_REPORT_SHAPE, _REPORT.dtype)
            arguments = [np.int64(first), np.int64(last), status]
            arguments += map(View.buffer, (*parts.data, *parts.variables, *parts.closures))
            arguments += map(View.buffer_to_overwrite, stacks)
            if self._writer.scratch_bytes > _SHARED_BYTES:
                arguments.append(cupy.empty((self._writer.scratch_bytes,), np.dtype(np.int8)))
            kernel_for(run.card, self._source)((1,), (THREADS,), tuple(arguments))
            status.get(out=host, blocking=False)
        yield from run.read()
        report.chunk.buffer = host.copy()

    def _write_step(self) -> None:
        call, test, body, *arrays = self._parts
        writer = self._writer
        data, variables, closures = ([*map(self._argument, views)] for views in arrays)
        if test is not None:
            predicate = writer.graph(test, [*variables, *closures])[0]
            writer.lines.append(f"if (!{writer.truth(predicate)}) break;")
        # A slice of 1-D data is a scalar, which later writes to the data leave alone.
        slices = [row if row.shape else writer.copy(row) for row in map(_row, data)]
        results = writer.graph(body, [*slices, *variables, *closures])
        split = len(call.attributes["interface"].results) - len(variables)
        pairs = []
        for result in results[:split]:
            self.row_shapes.append(result.shape)
            stack = self._parameter(result.dtype, Layout.contiguous((1, *result.shape)))
            pairs.append((_row(stack), result))
        for variable, result in zip(variables, results[split:], strict=False):
            if variable.shape != result.shape:
                raise Unsuitable
            pairs.append((variable, writer.convert(call, result, variable.dtype)))
        writer.assign(*pairs)

    def _argument(self, view: View) -> Place:
        if isinstance(view.chunk.buffer, np.ndarray):  # a scalar, passed by value
            name = f"number{len(self._parameters)}"
            self._parameters.append(f"const {view.dtype.name} {name}")
            return Place(f"(&{name})", Layout(0, (), ()), view.dtype, name)
        layout = view.layout or Layout.contiguous(view.chunk_shape())
        place = self._parameter(view.dtype, layout._replace(offset=0), view in self._written)
        return place._replace(base=str(id(view.chunk)))

    def _parameter(self, dtype: DType, layout: Layout, is_written: bool = True) -> Place:
        name = f"array{len(self._parameters)}"
        self._parameters.append(f"{'' if is_written else 'const '}{dtype.name}* {name}")
        return Place(name, layout, dtype, name)


def _row(array: Place) -> Place:
    """Return the row of the current step."""
    _, (_, *shape), (stride, *strides) = array.layout
    stride = stride if math.prod(shape) else 0
    layout = Layout(0, tuple(shape), tuple(strides))
    return array._replace(pointer=f"({array.pointer} + step * {stride})", layout=layout)

"""A loop of small ops as one CUDA kernel."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from ndflow.engine._operation import Operation
from ndflow.ops.gpu import runs, source
from ndflow.ops.gpu.compiler import kernel_for
from ndflow.ops.gpu.loop_source import THREADS, Writer
from ndflow.ops.loops.kernel import REPORT, REPORT_SHAPE, LoopKernel, Parts
from ndflow.ops.loops.passes import fuse
from ndflow.ops.loops.scratch import scratch_offsets
from ndflow.ops.loops.statements import Unsuitable
from ndflow.ops.view import View
from ndflow.storage.device import card_of

# A launch lasts about 3 ms.
_LAUNCH_COST = 300_000
_SHARED_BYTES = 48 << 10
_MOST_ARGUMENTS = 200  # CUDA takes 4 KB of them.


class GpuLoop(LoopKernel):
    def __init__(self, parts: Parts) -> None:
        flat = parts.flatten()
        super().__init__(parts, flat)
        routine = fuse(flat.routine)
        offsets, self._scratch_bytes = scratch_offsets(routine, 16)
        parameters = ["const int64 first", "const int64 last", "int64* report"]
        pointers = {memory: f"(scratch + {offset})" for memory, offset in offsets.items()}
        stacks = parts.call.attributes["interface"].results[: len(flat.row_shapes)]
        for memory, array in enumerate([*parts.arrays, *stacks]):
            # A scalar on the host is passed by value.
            by_value = isinstance(array, View) and isinstance(array.chunk.buffer, np.ndarray)
            is_read = isinstance(array, View) and not any(array is x for x in self.written)
            kind = f"{'const ' * is_read}{array.dtype.name}*"
            parameters.append(f"{array.dtype.name if by_value else kind} array{memory}")
            pointers[memory] = f"({'&' * by_value}array{memory})"
        writer = Writer(pointers)
        writer.write(routine.step)
        if len(parameters) > _MOST_ARGUMENTS or writer.cost > _LAUNCH_COST:
            raise Unsuitable("it is large")
        self.most_steps = _LAUNCH_COST // max(writer.cost, 1)
        scratch = f"__shared__ Pack<char, 16> room[{self._scratch_bytes // 16}];"
        if self._scratch_bytes > _SHARED_BYTES:
            scratch = ""
            parameters.append("char* room")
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
        self._source = source.kernel(parameters, body)

    def attach(
        self, operation: Operation, first: int, last: int, stacks: Sequence[View], report: View
    ) -> None:
        steps = partial(self._launch, first, last, stacks, report)
        runs.attach(operation, card_of(self.device).compute, steps)

    def _launch(
        self, first: int, last: int, stacks: Sequence[View], report: View, run: runs.Run
    ) -> runs.Steps[None]:
        cupy = run.cupy
        with run.launch:
            # All memory comes first, since a lack of it has these steps taken again.
            host = run.card.pinned(REPORT_SHAPE, REPORT.dtype)
            status = cupy.empty(REPORT_SHAPE, REPORT.dtype)
            arguments = [np.int64(first), np.int64(last), status]
            arguments += map(View.buffer, self.parts.arrays)
            arguments += map(View.buffer_to_overwrite, stacks)
            if self._scratch_bytes > _SHARED_BYTES:
                arguments.append(cupy.empty((self._scratch_bytes,), np.dtype(np.int8)))
            kernel_for(run.card, self._source)((1,), (THREADS,), tuple(arguments))
            status.get(out=host, blocking=False)
        yield from run.read()
        report.chunk.buffer = host.copy()

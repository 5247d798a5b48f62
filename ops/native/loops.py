"""A loop or a group of small ops as machine code, which a worker runs without the GIL."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from ndflow.engine._failure import Failure
from ndflow.engine._monitor import locked
from ndflow.engine._operation import Operation
from ndflow.engine._scheduler import scheduler
from ndflow.engine._settings import settings
from ndflow.ops.compiler.effects import is_view
from ndflow.ops.loops.kernel import PAUSED, REPORT, REPORT_SHAPE, LoopKernel, Parts
from ndflow.ops.loops.numbers import BOOL, INTEGER, call
from ndflow.ops.loops.passes import fuse, hoist, hoist_inner, in_every_block
from ndflow.ops.loops.statements import (
    Block,
    Branch,
    Constant,
    Guard,
    Map,
    Routine,
    Temporaries,
    Unsuitable,
    scratch_offsets,
)
from ndflow.ops.native import panels
from ndflow.ops.native.cache import kernel_for
from ndflow.ops.native.estimates import checked_cost, cost_of
from ndflow.ops.native.program import VECTOR_BYTES
from ndflow.ops.registry import Call
from ndflow.ops.tasks import charge
from ndflow.ops.view import View
from ndflow.storage.device import pool_of
from ndflow.storage.pool import Buffer

if TYPE_CHECKING:
    from ndflow.ops.native.kernel import Kernel

# In nanoseconds.
_LAUNCH = 2_000_000
_MOST_WITH_THE_GIL = 50_000
_MOST_UNMETERED = 20  # A branch that takes no longer is not worth counting.
_BYTE = np.dtype(np.int8)


class _Compiled:
    """What a kernel's runs share. A compiled function has the same graphs at every call."""

    def __init__(self, parts: Parts, *, is_loop: bool) -> None:
        flat = parts.flatten()
        if is_loop:  # A group's parts were checked as it was formed.
            checked_cost(flat.routine.step)
        routine = hoist_inner(panels.arrange(flat.routine))
        routine = fuse(hoist(routine) if is_loop else routine)
        self.cost = cost_of(routine.step) + 1
        self.flat = flat._replace(routine=_metered(routine) if is_loop else routine)
        self.scratch_bytes = scratch_offsets(self.flat.routine, VECTOR_BYTES)[1]
        self._kernel: Kernel | None = None

    def kernel(self) -> Kernel:
        """Hashing a routine takes longer than running a short one, so the cache is asked once."""
        self._kernel = self._kernel or kernel_for(self.flat.routine)
        return self._kernel


class CpuLoop(LoopKernel):
    _is_loop = True

    def __init__(self, parts: Parts) -> None:
        known, key = parts.call.attributes["body"].notes, parts.geometry()
        if key not in known:
            try:
                known[key] = _Compiled(parts, is_loop=self._is_loop)
            except Unsuitable as reason:
                known[key] = str(reason)
        if isinstance(known[key], str):
            raise Unsuitable(known[key])
        self._compiled: _Compiled = known[key]
        super().__init__(parts, self._compiled.flat)
        self.most_steps = max(int(_LAUNCH / self._compiled.cost), 1)
        self._scratch: Buffer | None = None

    def start(self, first: int, last: int, stacks: Sequence[View]) -> View:
        if self._may_run_here(stacks):
            return View.of(self._take_steps(first, last, stacks), self.device)
        return super().start(first, last, stacks)

    def attach(
        self, operation: Operation, first: int, last: int, stacks: Sequence[View], report: View
    ) -> None:
        def function() -> None:
            report.chunk.buffer = self._take_steps(first, last, stacks)

        operation.function = function

    def _may_run_here(self, stacks: Sequence[View]) -> bool:
        """Only the driver pushes work on these arrays, so what is free now stays free."""
        if settings.serial or scheduler.recorder or scheduler.postponed:
            return False
        written = [*self.written, *stacks]
        if written and scheduler.held:
            return False
        for views, writing in (self.parts.arrays, False), (written, True):
            for view in views:
                variable = view.chunk.variable
                if view.chunk.held or (variable and not locked(variable.is_free, writing)):
                    return False
        return True

    def _take_steps(self, first: int, last: int, stacks: Sequence[View]) -> Buffer:
        kernel = self._compiled.kernel()
        began = time.thread_time_ns()  # Not the clock, which would count the wait for the GIL.
        report = self._launch(kernel, first, last, stacks)
        taken = max(time.thread_time_ns() - began, 1)
        steps = int(report[0]) - first
        self.most_steps = max(min(steps * _LAUNCH // taken, 8 * self.most_steps), 1)
        return report

    def _launch(self, kernel: Kernel, first: int, last: int, stacks: Sequence[View]) -> Buffer:
        is_first = self._scratch is None
        if self._scratch is None:
            self._scratch = pool_of(self.device).allocate((self._compiled.scratch_bytes,), _BYTE)
        report = np.empty(REPORT_SHAPE, REPORT.dtype)
        buffers = [report, self._scratch, *map(View.buffer, self.parts.arrays)]
        buffers += map(View.buffer_to_overwrite, stacks)
        words = first, last, is_first, *[buffer.ctypes.data for buffer in buffers]
        is_brief = (last - first) * self._compiled.cost < _MOST_WITH_THE_GIL
        (kernel.keeping_the_gil if is_brief else kernel)((ctypes.c_int64 * len(words))(*words))
        return report


class CpuGroup(CpuLoop):
    """Some nodes of a graph, as a loop of one step."""

    _is_loop = False

    def __init__(self, call: Call, inputs: Sequence[View]) -> None:
        super().__init__(Parts(call, (), (), inputs))

    def compute(self, fail: Callable[[Failure, int | None], None]) -> list[View]:
        """Start the group and return its outputs. `fail` stops whatever is younger than an age."""
        attributes = self.parts.call.attributes
        results = list(map(View.new, attributes["interface"].results))

        def function(age: int | None = None) -> None:
            outcome = self.outcome(self._launch(self._compiled.kernel(), 0, 1, results))
            if isinstance(outcome, Failure):
                fail(outcome, age)

        if self._may_run_here(()):
            function()
        else:
            names = (x.name for x in attributes["body"].nodes if not is_view(x))
            operation = self.operation(f"native({', '.join(names)})", results)
            operation.function = partial(function, operation.age)
            scheduler.release_held()
            scheduler.push(charge(operation, (), results))
        return results + self.written


def _metered(routine: Routine) -> Routine:
    """Count the work of costly branches, and end a launch that has done too much of it.

    A launch's length follows the pace of the last one, which may have taken only cheap branches.
    """
    temporaries = Temporaries(routine.arguments, routine.temporaries)
    spent = temporaries.add((), INTEGER)

    def charged(arm: Block) -> Block:
        cost = int(cost_of(arm, with_branches=False))
        return (Map(spent, call(np.add, spent, cost)), *arm) if cost > _MOST_UNMETERED else arm

    def rewrite(block: Block) -> Block:
        return tuple(
            Branch(x.condition, (charged(x.blocks[0]), charged(x.blocks[1])))
            if isinstance(x, Branch)
            else x
            for x in block
        )

    step = in_every_block(routine.step, rewrite)
    if step == routine.step:
        return routine
    reset = Map(spent, Constant(0, INTEGER))
    stop = reset, Guard(Constant(1, BOOL), PAUSED, ())
    pause = Branch(call(np.greater, spent, 4 * _LAUNCH), (stop, ()))
    return Routine(
        routine.arguments, tuple(temporaries.sizes), (*routine.prologue, reset), (pause, *step)
    )

"""A loop as one kernel, which takes many steps per launch. Each kind of device has a subclass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ndflow.engine._failure import Failure
from ndflow.engine._operation import KERNEL, Operation
from ndflow.engine._scheduler import scheduler
from ndflow.ops.loops.flattening import Flat, flatten
from ndflow.ops.loops.statements import Place
from ndflow.ops.registry import Call
from ndflow.ops.values import Type
from ndflow.ops.view import View
from ndflow.storage.device import cpu
from ndflow.storage.layout import Layout
from ndflow.storage.pool import Buffer

# The steps taken, the number of the check that failed, and the values that it failed on.
REPORT_SHAPE = (2 + 64,)
REPORT = Type(REPORT_SHAPE, np.dtype(np.int64), cpu(0))
# In place of a check's number: the launch has done its share of work, and the loop goes on.
PAUSED = -1


class Parts:
    """A loop, with the arrays that it works on. Nothing else holds its variables."""

    def __init__(
        self, call: Call, data: Sequence[View], variables: Sequence[View], closures: Sequence[View]
    ) -> None:
        self.call, self.data, self.variables, self.closures = call, data, variables, closures
        self.arrays = [*data, *variables, *closures]

    def geometry(self) -> tuple[tuple[int, tuple[int, ...] | None], ...]:
        """Return all that a kernel depends on beyond the graphs: each array's base and strides."""
        bases: dict[object, int] = {}
        pairs = enumerate(self.arrays)
        return tuple([(bases.setdefault(x.chunk, i), _strides(x)) for i, x in pairs])

    def flatten(self) -> Flat:
        pairs = enumerate(zip(self.arrays, self.geometry(), strict=True))
        places = [
            Place(memory, base, _layout(view), view.dtype) for memory, (view, (base, _)) in pairs
        ]
        first, second = len(self.data), len(self.data) + len(self.variables)
        return flatten(self.call, places[:first], places[first:second], places[second:])


class LoopKernel:
    most_steps: int  # that a launch may take, so that other work and a cancellation get in

    def __init__(self, parts: Parts, flat: Flat) -> None:
        self.parts = parts
        self.row_shapes, self._checks = flat.row_shapes, flat.checks
        self.device = (parts.arrays or parts.call.attributes["interface"].results)[0].device
        positions = parts.call.attributes["interface"].written
        self.written = [*parts.variables, *(parts.closures[i] for i in positions)]

    def attach(
        self, operation: Operation, first: int, last: int, stacks: Sequence[View], report: View
    ) -> None:
        """Make an operation take the steps from `first` up to `last`."""
        raise NotImplementedError

    def start(self, first: int, last: int, stacks: Sequence[View]) -> View:
        """Push the steps from `first` up to `last`, and return the host array of their report."""
        report = View.new(REPORT)
        operation = self.operation(f"{self.parts.call.op.name} (steps)", [*stacks, report])
        self.attach(operation, first, last, stacks, report)
        scheduler.release_held()
        scheduler.push(operation)
        return report

    def operation(self, name: str, outputs: Sequence[View]) -> Operation:
        """Return a launch, which lacks only its function. No element that it reads has failed."""
        site, reads, writes = self.parts.call.where, self.parts.arrays, [*self.written, *outputs]
        return Operation(name, site, self.device, None, reads, writes, sources=(), role=KERNEL)

    def outcome(self, report: Buffer) -> int | Failure:
        """Return how many steps have been taken in all, or why one of them failed."""
        if report[1] in (0, PAUSED):
            return int(report[0])
        call, dtypes, explain = self._checks[report[1] - 1]
        try:
            explain(*(report[i : i + 1].view(d)[0, ...] for i, d in enumerate(dtypes, start=2)))
        except Exception as error:
            return Failure(error.with_traceback(None), call.op.name, call.where)
        raise AssertionError(f"the kernel stopped at a sound call of {call.op.name}")


def _layout(view: View) -> Layout:
    shape: Any = view.shape
    return Layout(0, shape, _strides(view) or Layout.contiguous(shape).strides)


def _strides(view: View) -> tuple[int, ...] | None:
    return None if view.layout is None or view.layout.is_contiguous() else view.layout.strides

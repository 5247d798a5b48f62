"""What `foreach`, `while_loop` and `cond` do at run time: the Python that they stand for."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from typing import Any

from ndflow.engine._failure import Failure
from ndflow.engine._scheduler import scheduler
from ndflow.engine._settings import settings
from ndflow.ops import eager
from ndflow.ops.control.driver import ControlOp, Driver, Steps
from ndflow.ops.families.indexing import ASSIGN, INDEX
from ndflow.ops.gpu.loops import GpuLoop
from ndflow.ops.graph import Graph
from ndflow.ops.inference import DENSE
from ndflow.ops.loops.flattening import has_fixed_types
from ndflow.ops.loops.kernel import PAUSED, LoopKernel, Parts
from ndflow.ops.loops.statements import Unsuitable
from ndflow.ops.native.loops import CpuLoop
from ndflow.ops.registry import Call, Slice
from ndflow.ops.shapes import Shape, compatible, may_be_one_element, size_of
from ndflow.ops.values import Type
from ndflow.ops.view import View
from ndflow.storage.device import Gpu, pool_of
from ndflow.storage.pool import Buffer

# A while_loop may be endless, so once the program has ended it gets this long.
_EXIT_GRACE_SECONDS = 2.0
_FIRST_LAUNCH_STEPS = 256
# Replaying this many ops takes a few milliseconds, which is a tenth of a compilation.
_OPS_WORTH_A_KERNEL = 128
# Beyond this many ops, a body takes longer to compile the larger it is.
_OPS_IN_A_SMALL_BODY = 45


def check_predicate(name: str, shape: Shape) -> None:
    if not may_be_one_element(shape):
        raise ValueError(
            f"{name}: the predicate must have one element, got shape {shape}; "
            "reduce it with nd.any or nd.all"
        )


def check_lengths(shapes: Sequence[Shape]) -> int | None:
    """Return the number of steps that `foreach` takes over data of these shapes, if known."""
    if () in shapes:
        raise ValueError(
            "foreach: the data must be arrays of rank 1 or more, got a 0-d value; "
            "to loop over a list of numbers, pass nd.array(numbers)"
        )
    lengths = {shape[0] for shape in shapes if shape} - {None}
    if len(lengths) > 1:
        raise ValueError(
            f"foreach: the data arrays must be equally long along axis 0, got shapes "
            f"{', '.join(map(str, shapes))}"
        )
    return lengths.pop() if lengths else None


def check_limit(limit: Buffer) -> int:
    number = limit.item() if limit.size == 1 and limit.dtype.kind in "iuf" else None
    if number is None or not (number >= 0 and float(number).is_integer()):
        raise ValueError(
            f"while_loop: max_iterations must be one whole number, 0 or more, got {limit}; "
            "None means no limit"
        )
    return int(number)


def _index(driver: Driver, view: View, entry: Any) -> View:
    return eager.view(Call(INDEX, {"key": (entry,)}, driver.call.site), view)


class _Stack:
    """One output of all the steps so far, in a buffer that doubles when it is full."""

    def __init__(self, driver: Driver, name: str, type: Type, capacity: int) -> None:
        self._driver = driver
        self._name = name
        self._type = type  # of the whole stack
        self._capacity = capacity
        self.count = 0
        self._rows: View | None = None
        self._row_shape: Any = None

    def append(self, row: View) -> Steps[None]:
        row = yield from self._driver.settle(row)
        self._store(self.extend(row.shape, 1), self.count, row)
        self.count += 1

    def extend(self, row_shape: Shape, rows: int) -> View:
        """Return the buffer, with room for so many more rows."""
        if self._rows is None:
            self._row_shape, self._capacity = row_shape, max(self._capacity, rows)
            self._rows = self._allocate()
        elif row_shape != self._row_shape:
            raise ValueError(
                f"{self._driver.call.op.name}: {self._name} has shape {self._row_shape} at step 0 "
                f"but {row_shape} at step {self.count}; outputs are stacked, so to collect "
                "pieces of different sizes, concat them into a while_loop variable"
            )
        elif self.count + rows > self._capacity:
            self._capacity = max(2 * self._capacity, self.count + rows)
            full, self._rows = self.finish(), self._allocate()
            self._store(self._rows, Slice(stop=self.count), full)
        return self._rows

    def finish(self) -> View:
        if self._rows is not None:
            return _index(self._driver, self._rows, Slice(stop=self.count))
        extents = self._type.shape or (0,)
        shape = (0, *(extent or 0 for extent in extents[1:]))
        return View.of(pool_of(self._type.device).zeros(shape, self._type.dtype), self._type.device)

    def _allocate(self) -> View:
        return View.new(self._type._replace(shape=(self._capacity, *self._row_shape)))

    def _store(self, rows: View, entry: Any, value: View) -> None:
        call = Call(ASSIGN, {"fit": "exact"}, self._driver.call.site)
        eager.write(call, _index(self._driver, rows, entry), [value])


class _Chain(_Stack):
    """A 1-D output of all the steps so far, joined end to end."""

    def append(self, row: View) -> Steps[None]:
        row = yield from self._driver.settle(row)
        end = self.count + (size_of(row.shape) or 0)
        self._store(self.extend((), end - self.count), Slice(self.count, end), row)
        self.count = end


class _Loop:
    """What the two loops share: variables carried from step to step, and stacked outputs.

    The op's results, and the body's, are the step outputs and then the variables.
    """

    def __init__(self, driver: Driver, initial: Sequence[View], rows: int) -> None:
        attributes = driver.call.attributes
        names, self._joined = attributes["names"], attributes["joined"]
        self._driver = driver
        self._body: Graph = attributes["body"]
        self._split = split = len(names) - len(initial)
        types = driver.interface.results
        self._stacks = [
            (_Chain if i in self._joined else _Stack)(driver, names[i], types[i], rows)
            for i in range(split)
        ]
        self._names, self._types = names[split:], types[split:]
        self.variables = [driver.copy(*pair) for pair in zip(initial, self._types, strict=True)]
        self.steps = 0

    def advance(
        self, slices: Sequence[View], closures: Sequence[View], *, keep_shapes: bool
    ) -> Steps[None]:
        driver = self._driver
        inputs = [*slices, *self.variables, *closures]
        results = driver.replay(self._body, inputs, (*driver.path, self.steps))
        for stack, row in zip(self._stacks, results, strict=False):
            yield from stack.append(row)
        for position, (name, type) in enumerate(zip(self._names, self._types, strict=True)):
            view = yield from driver.settle(results[self._split + position])
            before = self.variables[position].shape
            assert before is not None
            if not compatible(view.shape, before if keep_shapes else (None,) * len(before)):
                raise ValueError(
                    f"{driver.call.op.name}: {name} has shape {before} before step {self.steps} "
                    f"and {view.shape} after it; its {'shape' if keep_shapes else 'rank'} must stay"
                )
            # The body was captured for contiguous variables, and may write to them in place.
            fits = view.is_contiguous() and view.type[1:] == type[1:]
            self.variables[position] = view if fits else driver.copy(view, type)
        self.steps += 1
        del inputs, results
        # About two steps may be under way, so that large ops overlap from one to the next.
        yield from driver.pace(len(self._body.nodes) + len(self._stacks))

    def steps_worth_a_kernel(self) -> int:
        """Return how long a loop must be to be compiled. Nothing but the program decides that."""
        if self._driver.is_compiled or isinstance(self._driver.device, Gpu):
            return 0
        ops = len(self._body.nodes) + len(self._stacks) + 1
        return max(_OPS_WORTH_A_KERNEL // ops, _OPS_WORTH_A_KERNEL * ops // _OPS_IN_A_SMALL_BODY**2)

    def as_kernel(self, data: Sequence[View], closures: Sequence[View]) -> LoopKernel | None:
        """Return a kernel for the steps that remain, if their ops, shapes and device allow one."""
        driver, device = self._driver, self._driver.device
        graphs = filter(None, (self._body, driver.call.attributes.get("test")))
        if not (settings.native and all(has_fixed_types(graph, device) for graph in graphs)):
            return None
        if driver.holds_failure():  # A kernel cannot tell which of its ops would meet it.
            return None
        if any(view.stype != DENSE for view in data):
            return None
        if self.steps:  # What a step has returned may share its memory.
            self.variables = list(map(driver.copy, self.variables))
        parts = Parts(driver.call, data, self.variables, closures)
        try:
            return GpuLoop(parts) if isinstance(device, Gpu) else CpuLoop(parts)
        except Unsuitable:
            return None

    def advance_many(self, kernel: LoopKernel, most: float) -> Steps[bool]:
        """Take up to `most` steps in one launch. Tell whether the test still held."""
        driver = self._driver
        last = self.steps + int(min(most, kernel.most_steps))
        shapes = zip(self._stacks, kernel.row_shapes, strict=True)
        rows = [stack.extend(shape, last - self.steps) for stack, shape in shapes]
        report = yield from driver.read(kernel.start(self.steps, last, rows))
        outcome = kernel.outcome(report)
        if isinstance(outcome, Failure):
            driver.fail(outcome)
        else:
            self.steps = outcome
            for stack in self._stacks:
                stack.count = outcome
        yield from driver.pace(1)
        return self.steps == last or int(report[1]) == PAUSED

    def results(self) -> list[View]:
        return [stack.finish() for stack in self._stacks] + self.variables


def _truth(driver: Driver, predicate: View) -> Steps[bool]:
    buffer = yield from driver.read(predicate)
    check_predicate(driver.call.op.name, buffer.shape)
    return bool(buffer.item())


def _foreach(
    driver: Driver,
    operands: Sequence[View],
    closures: Sequence[View],
    *,
    data_count: int,
    keep_shapes: bool,
    **shared: Any,
) -> Steps[list[View]]:
    data, initial = operands[:data_count], operands[data_count:]
    length = check_lengths([view.shape for view in data]) or 0
    loop = _Loop(driver, initial, length)
    kernel = loop.as_kernel(data, closures) if length > loop.steps_worth_a_kernel() else None
    while loop.steps < length:
        if kernel:
            yield from loop.advance_many(kernel, length - loop.steps)
            continue
        slices = [_index(driver, view, loop.steps) for view in data]
        # A slice of 1-D data is a scalar, which later writes to the data leave alone.
        slices = [view if view.shape else driver.copy(view) for view in slices]
        yield from loop.advance(slices, closures, keep_shapes=keep_shapes)
    return loop.results()


def _while_loop(
    driver: Driver,
    operands: Sequence[View],
    closures: Sequence[View],
    *,
    test: Graph,
    limited: bool,
    **shared: Any,
) -> Steps[list[View]]:
    limit = check_limit((yield from driver.read(operands[-1]))) if limited else math.inf
    loop = _Loop(driver, operands[: len(operands) - limited], rows=1)
    kernel, deadline, warm_up = None, math.inf, loop.steps_worth_a_kernel()
    while loop.steps < limit:
        if loop.steps == warm_up:
            kernel = loop.as_kernel((), closures)
        if scheduler.closing:
            deadline = min(deadline, time.monotonic() + _EXIT_GRACE_SECONDS)
            if time.monotonic() > deadline:
                raise RuntimeError("this loop was still running when the program ended")
        if kernel:
            # Launches start short if there are stacks, which need room for all their steps.
            room = max(4 * loop.steps, _FIRST_LAUNCH_STEPS) if kernel.row_shapes else math.inf
            if not (yield from loop.advance_many(kernel, min(limit - loop.steps, room))):
                break
            continue
        predicate = driver.replay(test, [*loop.variables, *closures], (*driver.path, loop.steps))[0]
        if not (yield from _truth(driver, predicate)):
            break
        yield from loop.advance((), closures, keep_shapes=False)
    return loop.results()


def _cond(
    driver: Driver,
    operands: Sequence[View],
    closures: Sequence[View],
    *,
    branches: tuple[Graph, Graph],
    names: Sequence[str],
) -> Steps[list[View]]:
    branch = branches[0] if (yield from _truth(driver, operands[0])) else branches[1]
    return driver.replay(branch, closures, driver.path)[: len(driver.interface.results)]


def _compiled(
    driver: Driver, operands: Sequence[View], closures: Sequence[View], *, body: Graph
) -> Steps[list[View]]:
    """A compiled function may write to its arguments, so they too come as closures."""
    yield from ()
    return driver.replay(body, closures, driver.path)[: len(driver.interface.results)]


FOREACH = ControlOp("foreach", _foreach, is_loop=True)
WHILE_LOOP = ControlOp("while_loop", _while_loop, is_loop=True)
COND = ControlOp("cond", _cond)
COMPILED = ControlOp("compiled", _compiled)

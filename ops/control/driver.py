"""The driver: runs a control-flow op's subgraphs without ever blocking a worker.

A control-flow op is one asynchronous operation. Its kernel is a generator that pushes the nodes
of its graphs like any eager code, and yields where plain Python would wait. The driver then
arranges to be resumed, on any worker, once the value is there.

Invariants:
- The operation holds all outside memory that the graphs use. Inner work uses *shadows*: chunks
  with the same buffers but variables of their own, so it never queues behind its owner.
- Inner work belongs to the driver's scope, and the operation ends only once that is empty.
- One thread at a time runs the generator: it is resumed only after it has yielded.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import attrs

from ndflow.engine._backpressure import hold_back
from ndflow.engine._failure import Failure, add_note, cancellation
from ndflow.engine._monitor import lock, locked
from ndflow.engine._operation import BRANCH, LOOP, SERVICE, Operation, ages
from ndflow.engine._scheduler import scheduler
from ndflow.engine._scope import InnerScope, current_scope
from ndflow.engine._settings import settings
from ndflow.engine._site import describe
from ndflow.engine._variable import Access, Progress, failure_in
from ndflow.engine._workers import share_the_gil
from ndflow.ops import eager, tasks
from ndflow.ops.control import direct
from ndflow.ops.families.elementwise import COPY
from ndflow.ops.families.numbers import CONVERT_NUMBER
from ndflow.ops.graph import UPDATE, Graph, Interface, Node, PlannedOp
from ndflow.ops.keys import Key
from ndflow.ops.registry import Call, Op, ViewOp
from ndflow.ops.remote import agent_of, remote_among
from ndflow.ops.shapes import is_fixed
from ndflow.ops.sparse import updates
from ndflow.ops.stains import Stains
from ndflow.ops.values import Type, with_operands
from ndflow.ops.view import Part, TrackedChunk, View, creations_of, reads_of
from ndflow.storage.device import Device, Remote
from ndflow.storage.pool import Buffer

Result = TypeVar("Result")
# What a kernel yields: a function that pushes the operation that will resume it.
Pause: TypeAlias = Callable[[Operation], None]
Steps: TypeAlias = Generator[Pause, None, Result]
Path: TypeAlias = tuple[int, ...]

# A loop keeps its place ahead of younger work for this long, and then goes to the back.
_TURN_SECONDS = 0.004


@attrs.frozen(eq=False, repr=False)
class ControlOp(Op):
    """An op whose `kernel(driver, operands, closures, **attributes)` is such a generator."""

    is_loop: bool = False


class _Failed(Exception):
    """Inner work has failed. The failure is in the driver's scope."""


class _PossibleWrite(Part):
    """A region of a closure that the op may write. Success ends only the failures overwritten."""

    untouched: Stains | None = None  # the failures that the op has left as they were

    def record(self, failure: Failure | None, progress: Progress) -> None:
        view = self.view
        if failure or not self.untouched:
            view.record(failure, progress)
        else:
            view.restain(self.untouched.where(view.elements(), lambda stain: not stain), None)


class Driver:
    path: Path = ()  # the step numbers of the loops around this op
    keys: Mapping[Key, Key] = {}  # to draw with, in place of those in the graphs
    # Whether its graphs may be rewritten. A rewritten one cannot tell which op would meet a failure
    # in an input. The outermost op decides, as it starts.
    optimises: bool | None = None
    is_hot = False  # Its graphs will run often enough to be worth compiling.

    def __init__(self, call: Call, inputs: Sequence[View], results: Sequence[View] = ()) -> None:
        self.call = call
        self.reserves: dict[int, View] = {}  # the memory that each growing variable grows into
        self.interface: Interface = call.attributes["interface"]
        self._inputs = inputs
        self._results = [*results] or [View.new(type) for type in self.interface.results]
        self._turn_ends = 0.0
        self._shadows: dict[TrackedChunk, TrackedChunk] = {}

    def push(self, reads: Sequence[View], writes: Sequence[View]) -> list[View]:
        """Push the op and return its results. Of its closures, it uses just these regions."""
        if Remote.has_existed and (remote := remote_among(self.call.op.name, self._devices())):
            return agent_of(remote).push_control(self.call, self._inputs, reads, writes, self.keys)
        operands = self._inputs[: self.interface.operands]
        # A failure in a closure matters only if, and when, a node reads it.
        sources = reads_of(operands)
        shapes = [access for view in (*reads, *writes) for access in view.prerequisites()]
        self._writes = list(map(_PossibleWrite, writes))
        self.device = (self._inputs or self._results)[0].device
        op = self.call.op
        self._operation = Operation(
            op.name,
            self.call.where,
            self.device,
            self._start,
            [*sources, *shapes, *reads],
            [*creations_of(self._results), *self._writes],
            sources=sources,
            asynchronous=True,
            role=LOOP if isinstance(op, ControlOp) and op.is_loop else BRANCH,
        )
        results = self._results
        scheduler.release_held()
        hold_back()
        scheduler.push(tasks.charge(self._operation, self._inputs, results))
        return results

    def _devices(self) -> set[Device]:
        found = {x.device for x in (*self._inputs, *self._results) if x.chunk.number is None}
        return found.union(*(graph.devices for graph in Node(self.call, (), ()).subgraphs))

    # For kernels.

    def replay(self, graph: Graph, inputs: Sequence[View], path: Path) -> Steps[list[View]]:
        """Push the nodes of a graph, and return its outputs."""
        slots = dict(zip(graph.inputs, inputs, strict=True))
        for node, expired in updates.merged(graph):
            op, given = node.call.op, [slots[slot] for slot in node.inputs]
            if isinstance(op, PlannedOp) and op.needs_shapes:
                for position, view in enumerate(given):
                    given[position] = yield from self.settle(view)
            try:
                slots.update(zip(node.outputs, self._begin(node, given, graph, path), strict=True))
            except Exception as error:
                self.fail(_failure(error, node.call))
                raise _Failed from None
            if self._scope.failure:
                raise _Failed
            for slot in expired:
                del slots[slot]  # so that fusion sees it as a dropped temporary
            share_the_gil()  # The other workers need it to start what has been pushed.
        return [slots[slot] for slot in graph.outputs]

    def copy(self, view: View, type: Type | None = None) -> View:
        """Copy a view. With another dtype, it is a Python number that takes on `type`."""
        type = type or view.type
        op, attributes = (
            (COPY, {}) if type.dtype == view.dtype else (CONVERT_NUMBER, {"dtype": type.dtype})
        )
        return eager.compute(Call(op, attributes, self.call.where), [view], type.device)[0]

    def settle(self, view: View) -> Steps[View]:
        """Wait until the shape of a view is known."""
        if not is_fixed(view.shape):
            yield from self._wait_for(view.prerequisites())
            return view.settled()
        return view

    def read(self, view: View) -> Steps[Buffer]:
        view = eager.on_host(view, self.call.where)
        yield from self._wait_for(reads_of([view]))
        return view.buffer()

    def pace(self, most_pending: int) -> Steps[None]:
        """End a step: let other work in, keep from running far ahead, and stop if need be."""
        scheduler.release_held()
        self._stop_if_need_be()
        share_the_gil()
        if time.perf_counter() > self._turn_ends:
            self._scope.rank = next(ages)  # Behind all that has been pushed meanwhile.
            yield self._until_pending(most_pending)
            self._turn_ends = time.perf_counter() + _TURN_SECONDS
        elif len(self._scope.operations) > most_pending:
            yield self._until_pending(most_pending)
        self._stop_if_need_be()

    def note(self, **details: object) -> None:
        """Say in the trace how the op runs."""
        if event := self._operation.event:
            event.details = {**event.details, **details}

    def fail(self, failure: Failure, age: int | None = None) -> None:
        """Make the op fail, now or as of an inner operation's age. It pushes no further node."""
        with lock:
            self._scope.keep(failure, next(ages) if age is None else age)

    def _begin(self, node: Node, inputs: list[View], graph: Graph, path: Path) -> list[View]:
        call: Call = node.call
        op = call.op
        if isinstance(op, ViewOp):
            return [eager.view(call, inputs[0], inputs[1:])]
        if op is UPDATE:
            target, others = inputs[0], inputs[1:]
            steps: Any = call.attributes["steps"]
            for step, operands in with_operands(steps, others):
                target = eager.view(step.call, target, operands)
            eager.write(call.attributes["write"], target, others[sum(s.call.late for s in steps) :])
            return inputs[:1]
        if isinstance(op, PlannedOp):
            outputs: list[View] = op.kernel(self, call, inputs)
            return outputs
        if isinstance(op, ControlOp):
            inner = Driver(call, inputs)
            inner.path, inner.keys = path, self.keys
            inner.optimises, inner.is_hot = self.optimises, self.is_hot
            closures = inputs[inner.interface.operands :]
            written = [closures[position] for position in inner.interface.written]
            return inner.push(closures, written) + written
        if op.is_random:
            key = self.keys.get(call.attributes["key"], call.attributes["key"])
            call = call._replace(attributes={**call.attributes, "key": key, "path": path})
        first = graph.types[node.outputs[0]]
        done = direct.try_compute(call, inputs, first.device)
        return done or eager.compute(call, inputs, first.device, first.stype)

    def _stop_if_need_be(self) -> None:
        if self._scope.failure:
            raise _Failed
        if self._operation.is_stopped():
            raise cancellation()

    # The life of the operation.

    def _start(self, done: Callable[[Failure | None], None]) -> None:
        self._done = done
        self._scope = self._operation.inner = InnerScope(self._operation)
        self._turn_ends = time.perf_counter() + _TURN_SECONDS
        self._steps = self._run()
        self._resume()

    def _resume(self) -> None:
        current_scope.set(self._scope)  # Each operation runs in a context of its own.
        pause = next(self._steps, None)
        if pause is not None:
            name = f"{self.call.op.name} (resumed)"
            resumption = Operation(
                name, self.call.where, self.device, self._resume, sources=(), role=SERVICE
            )
            self._operation.awaited = (resumption,)
            pause(resumption)
            return
        failure = self._scope.failure
        if failure and not failure.escaped and failure.site != self.call.where:
            add_note(failure.error, f"inside {describe(self.call.op.name, self.call.where)}")
        tasks.measure(self._operation, self._results)
        current_scope.set(
            self._scope.outside()
        )  # Freeing the inputs may set off users' finalizers.
        del self._inputs, self._results, self._writes, self._shadows, self.reserves
        self._done(failure)

    def _run(self) -> Steps[None]:
        finals: list[View] = []
        try:
            finals = yield from self._compute()
        except _Failed:
            pass
        except Exception as error:
            self.fail(_failure(error, self.call))
        scheduler.release_held()
        if self._scope.operations:
            yield self._until_pending(0)
        if self._scope.failure is None:
            for result, final in zip(self._results, finals, strict=True):
                result.chunk.buffer = final.chunk.buffer
            for write in self._writes:
                variable = self._shadows[write.view.chunk].variable
                write.untouched = variable.stains if variable else None

    def _compute(self) -> Steps[list[View]]:
        """Run the kernel, and return its results in chunks that the outputs can take over."""
        if self.optimises is None:
            accesses = [*self._operation.reads, *self._writes]
            self.optimises = settings.native and failure_in(accesses) is None
        split = self.interface.operands
        for position in self.interface.written:
            if not failure_in((closure := self._inputs[split + position]).prerequisites()):
                closure.chunk.materialize()
        inputs = [_shadow(view, self._shadows) for view in self._inputs]
        attributes = {k: v for k, v in self.call.attributes.items() if k != "interface"}
        results = yield from self.call.op.kernel(self, inputs[:split], inputs[split:], **attributes)
        taken = set(self._shadows.values())
        finals = []
        for view, type in zip(results, self.interface.results, strict=True):
            # A scalar may be on the host, which will not do for an array of unknown rank.
            fits = view.type[1:] == type[1:] and (view.shape != () or type.shape == ())
            if view.chunk in taken or not view.is_whole() or not fits:
                view = self.copy(view, type)
            taken.add(view.chunk)
            finals.append(view)
        return finals

    def _wait_for(self, accesses: Sequence[Access]) -> Steps[None]:
        scheduler.release_held()

        def pause(resumption: Operation) -> None:
            resumption.reads = accesses
            scheduler.push(resumption)

        with lock:
            is_unready = any(access.variable.ledger.has_writer() for access in accesses)
        if is_unready:
            yield pause
        if failure := failure_in(accesses):
            self.fail(failure)
            raise _Failed

    def _until_pending(self, count: int) -> Pause:
        scope = self._scope
        return lambda resumption: scheduler.atomically(
            scheduler.link_when, scope, lambda: len(scope.operations) <= count, resumption
        )


def _failure(error: Exception, call: Call) -> Failure:
    # The driver's own frames would tell the user nothing, and would keep its memory alive.
    return Failure(error.with_traceback(None), call.op.name, call.where)


def _shadow(view: View, shadows: dict[TrackedChunk, TrackedChunk]) -> View:
    """Return the same memory, failures included, under a variable of its own."""
    is_plain = not (view.steps or view.chunk.shape_variable)
    if not is_plain and (failure := failure_in(view.prerequisites())):  # So it has no memory.
        shapeless = View.new(view.type)
        for access in creations_of([shapeless]):
            access.record(failure, Progress.DROPPED)
        shadows[view.chunk] = shapeless.chunk
        return shapeless
    view = (view if is_plain else view.settled()).clone()
    outer = view.chunk
    if outer not in shadows:
        chunk = shadows[outer] = TrackedChunk(outer.device, outer.dtype, view.chunk_shape())
        chunk.stype = outer.stype
        if outer.buffer is not None:
            chunk.buffer = outer.buffer
        if outer.variable and outer.variable.name is not None:
            locked(View(chunk, chunk.shape).rename, outer.variable.name)
        if outer.variable and outer.variable.stains:
            with lock:  # Others may be writing to other regions.
                stains = outer.variable.stains
                View(chunk, chunk.shape).variable.stains = stains and stains.copy()
    view.chunk = shadows[outer]
    return view

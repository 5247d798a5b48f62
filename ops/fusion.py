"""Fusion of eager ops: calls are held briefly, then run as few kernels.

A CPU holds large elementwise calls, masks and reductions. A GPU holds all elementwise calls.

By the time the held calls are released, the program has dropped its temporaries. Each result
that is still referenced becomes one kernel, which computes the dropped ones in registers. So a
kernel reads only what its one result depends on, and failures flow exactly as without fusion.

Invariants:
- `_held` changes only in steps of the scheduler.
- Held calls are in program order and share one scope. Only the last may be a write.
- A call leaves `_held`, and its chunk stops pointing to it, only after it has been linked.
  Whatever would conflict with a held call, and every wait, releases them first.
- A held call refers to its result weakly, and to held inputs through their calls.
- The calls of a kernel have one shape, whatever the data, and only the last may have a check left.
"""

from __future__ import annotations

import os
import queue
import time
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, TypeAlias

from ndflow.engine._backpressure import hold_back
from ndflow.engine._monitor import run_as_daemon, start_thread
from ndflow.engine._operation import KERNEL, NEW, Operation
from ndflow.engine._scheduler import scheduler
from ndflow.engine._scope import InnerScope
from ndflow.engine._settings import settings
from ndflow.engine._site import Site, user_site
from ndflow.engine._system import HAS_GIL
from ndflow.engine._variable import Access
from ndflow.engine._waits import nothing
from ndflow.ops import tasks
from ndflow.ops.families.creation import EXTENT
from ndflow.ops.families.masks import BOOLEAN_MASK
from ndflow.ops.gpu import on_demand
from ndflow.ops.graph import Graph, GraphBuilder
from ndflow.ops.native import launch, reduction
from ndflow.ops.native.nests import MOST_PLANS
from ndflow.ops.plans import plan_for
from ndflow.ops.registry import Call, Op, WriteOp
from ndflow.ops.remote import agent_of
from ndflow.ops.shapes import is_fixed
from ndflow.ops.tasks import Task
from ndflow.ops.values import Type
from ndflow.ops.view import TrackedChunk, View, creations_of, reads_of
from ndflow.ops.writes import Write
from ndflow.storage.device import Gpu, Remote

# A slot of a graph: its type, and unless it is an input, the op, attributes and slots that give it.
_Part: TypeAlias = tuple[Type, Op | None, tuple[tuple[str, Any], ...], tuple[int, ...]]
_Member: TypeAlias = tuple[str, str, int]  # a call's name, file and line

_MOST_HELD = 64
_IDLE_SECONDS = 0.001
_FREEING_SECONDS = 0.05
# A dropped temporary that several kernels need is computed in each, if it takes this few ops.
_MOST_RECOMPUTED = 8
_ENDS = reduction.OPS | {EXTENT}  # These end a kernel.


class Held:
    """A call that has been made but not yet pushed."""

    members: Sequence[_Member] = ()  # of its kernel, if it gets one

    def __init__(self, task: Task, site: Site) -> None:
        call, result = task.call, _result_of(task)
        self.call = launch.as_elementwise(call, result.chunk.dtype)
        self.type = type = task.plan.types[0]
        self.chunk = weakref.ref(result.chunk)
        self.writes = isinstance(call.op, WriteOp)
        # The view that the result is stored in, once it is known to be needed.
        self.stored = result if self.writes else None
        self.inputs: list[View | Held] = []
        # For a result with an unknown number of rows: equal only where those numbers must be.
        self.rows: object = None
        # Made now, to take the caller's scope and place in the program.
        self.operation = Operation(call.op.name, site, type.device, None, role=KERNEL)

    def connect(self, task: Task) -> None:
        """Find the held calls that it can be fused with. An input kept as a view gets stored."""
        views, op = task.inputs[self.writes :], self.call.op
        self.inputs = [self._source(view) for view in views]
        if op is BOOLEAN_MASK:
            rows: set[object] = {(views[1].chunk, views[1].layout)}
        elif not task.plan.is_final:
            sources = (x for x in self.inputs if not is_fixed(x.type.shape))
            rows = {x.rows if isinstance(x, Held) else x for x in sources}
        else:
            return
        # A call that may fail when it runs must run, and must not fail in another's kernel.
        (result,) = task.outputs
        if len(rows) > 1 or any(view.steps for view in views):
            self.inputs, self.stored, rows = [*views], result, {result}
        elif op in reduction.OPS:
            self.stored = result
        (self.rows,) = rows

    def _source(self, view: View) -> View | Held:
        maker = view.chunk.held
        if maker is None or not view.is_whole() or maker.call.op in _ENDS:
            return view
        if self.call.op is BOOLEAN_MASK:  # It begins a kernel.
            return view
        return maker if self.call.op in _ENDS or view.shape == self.type.shape else view

    def reads(self, position: int, view: View) -> list[Access]:
        """Return the accesses to one input, as they would be without fusion."""
        return _reads(self.call, position, view, self.inputs)

    def held_inputs(self) -> list[Held]:
        return [source for source in self.inputs if isinstance(source, Held)]


_held: list[Held] = scheduler.held


def takes(task: Task) -> bool:
    """Tell whether to hold a call. One of unknown size may be small, so it must follow another."""
    plan = task.plan
    return plan.is_native and (
        plan.is_final or any(x.chunk.held and not is_fixed(x.shape) for x in task.inputs)
    )


def hold(group: list[Task]) -> None:
    """Hold tasks that it `takes`. It empties the list, so that temporaries are dropped."""
    hold_back()
    site = user_site(4)  # Those before are ndflow's, and slow to look at.
    scheduler.atomically(_add, [(Held(task, task.call.site or site), task) for task in group])
    if settings.serial or not _timer.restart():
        scheduler.release_held()
    group.clear()


def _add(group: list[tuple[Held, Task]]) -> None:
    first, last = group[0][0], _held[-1] if _held else None
    is_cut = last is not None and (
        last.writes or last.operation.scope is not first.operation.scope or len(_held) >= _MOST_HELD
    )
    if is_cut and first not in _held:
        _link_held()
    for held, task in group:
        if held not in _held[-len(group) :]:
            held.connect(task)
            _held.append(held)
        _result_of(task).chunk.held = held


def _result_of(task: Task) -> View:
    """Return a task's new output, or a write's target."""
    return (task.outputs or task.inputs)[0]


def _link_held() -> None:
    _choose_stored()
    for held in _held:
        operation = held.operation
        if operation.state == NEW and held.stored is not None:
            _make_kernel(held, held.stored)
        elif operation.state == NEW and isinstance(operation.scope, InnerScope):
            _make_check(held)
        if operation.function is not None:
            scheduler.link(operation)
        if operation.event and len(held.members) > 1:
            operation.event.details = {"members": held.members}
    for held in _held:
        if held.stored is not None:
            held.stored.chunk.held = None
    _held.clear()


def _choose_stored() -> None:
    """Store the results that are still referenced, and costly shared ones."""
    for held in _held:
        chunk: TrackedChunk | None = held.chunk()
        if held.stored is None and chunk is not None:
            held.stored = View(chunk, held.type.shape)
    if len(_held) <= _MOST_RECOMPUTED or sum(held.stored is not None for held in _held) < 2:
        return  # Nothing can be costly, or there is no second kernel to share it.
    costs: dict[Held, set[Held]] = {}
    for held in _held:
        costs[held] = {held}.union(*(costs[s] for s in held.held_inputs() if s.stored is None))
    kernels: dict[Held, set[Held]] = {held: set() for held in _held}
    for held in reversed(_held):
        if held.stored is None and len(kernels[held]) > 1 and len(costs[held]) > _MOST_RECOMPUTED:
            held.stored = View.new(held.type)
        for source in held.held_inputs():
            kernels[source] |= kernels[held] if held.stored is None else {held}


def _make_kernel(root: Held, output: View) -> None:
    graph, inputs, reads, root.members = _graph_of(root)
    operation = root.operation
    if len(root.members) > 1:
        operation.name = f"fused({', '.join(member[0] for member in root.members)})"
    attach(operation, graph, inputs, reads, output, root.writes)


def attach(
    operation: Operation,
    graph: Graph,
    inputs: Sequence[View],
    reads: list[Access],
    output: View,
    exists: bool,
) -> None:
    """Make `operation` run a graph as one kernel, whose `output` is new unless it `exists`."""
    device = output.device
    if exists:
        operation.reads, operation.writes = output.prerequisites() + reads, [output]
    else:
        operation.reads, operation.writes = reads, creations_of([output])
    if type(device) is Gpu:
        on_demand.tasks.attach_fused(operation, graph, inputs, output, exists)
    elif type(device) is Remote:
        agent_of(device).attach_fused(operation, graph, inputs, output, exists)
    else:
        operation.function = partial(_run_kernel, graph, inputs, output, exists)
        if exists:
            operation.function = Write(graph, inputs, output, operation.function)
    tasks.charge(operation, inputs, [] if exists else [output])


def reads_in(graph: Graph, inputs: Sequence[View]) -> list[Access]:
    """Return the reads of a kernel that was fused elsewhere."""
    views = dict(zip(graph.inputs, inputs, strict=True))
    found: dict[int, list[Access]] = {slot: [] for slot in views}
    for call, sources, _ in graph.nodes:
        for position, slot in enumerate(sources):
            if slot in views:
                found[slot] += _reads(call, position, views[slot], map(views.get, sources))
    return list(dict.fromkeys(access for reads in found.values() for access in reads))


def _reads(call: Call, position: int, view: View, sources: Iterable[object]) -> list[Access]:
    if call.op is EXTENT:
        return view.prerequisites()
    if call.op is BOOLEAN_MASK and position == 0:
        views = [source for source in sources if isinstance(source, View)]
        return [tasks.Selection(call, views), *view.prerequisites()]
    return reads_of([view])


def _make_check(held: Held) -> None:
    """A loop or a branch stops at the first call that reads a failure, stored or not.

    Only failures from outside matter, and those are there from the start.
    """
    views = [(i, source) for i, source in enumerate(held.inputs) if isinstance(source, View)]
    if any(view.variable.stains for _, view in views):
        held.operation.function = nothing
        held.operation.reads = [access for pair in views for access in held.reads(*pair)]


def _graph_of(root: Held) -> tuple[Graph, list[View], list[Access], list[_Member]]:
    """Return the graph of a stored result, its inputs, its reads, and its calls.

    Reads come depth first, so the first that has failed is the one that would win unfused.
    """
    parts: list[_Part] = []  # one for each slot
    slots: dict[object, int] = {}
    inputs: list[View] = []
    reads: list[Access] = []
    members = []
    path: list[tuple[Held, list[int]]] = [(root, [])]  # each with the slots of its inputs so far
    while path:
        held, found = path[-1]
        if len(found) == len(held.inputs):
            op, attributes, *_ = held.call
            slots[held] = len(parts)
            parts.append((held.type, op, tuple(attributes.items()), tuple(found)))
            members.append((held.operation.name, *held.operation.site))
            path.pop()
            continue
        source = held.inputs[len(found)]
        view = source.stored if isinstance(source, Held) else source
        key = source if view is None or view.steps else (view.chunk, view.layout)
        if view is not None:
            reads += held.reads(len(found), view)
            if key not in slots:
                slots[key] = len(parts)
                parts.append((view.type, None, (), ()))
                inputs.append(view)
        if key in slots:
            found.append(slots[key])
        else:
            assert isinstance(source, Held)
            path.append((source, []))
    return _assemble(*parts), inputs, list(dict.fromkeys(reads)), members


@lru_cache(maxsize=MOST_PLANS)
def _assemble(*parts: _Part) -> Graph:
    """A loop in the program gets the same graph again, with all that was worked out about it."""
    builder = GraphBuilder()
    inputs = []
    for type, op, attributes, sources in parts:
        if op is None:
            inputs.append(builder.add_slot(type))
        else:
            builder.add_node(Call(op, dict(attributes)), sources, [type])
    return builder.build(inputs, [len(parts) - 1])


def _run_kernel(graph: Graph, inputs: Sequence[View], output: View, exists: bool) -> None:
    """Run a graph as one kernel, or else call by call, just as without fusion."""
    if tasks.run_natively(graph, inputs, output, exists):
        return
    views = dict(zip(graph.inputs, inputs, strict=True))
    for call, sources, (slot,) in graph.nodes:
        given = [views[source].settled() for source in sources]
        views[slot] = output if slot in graph.outputs else View.new(graph.types[slot])
        Task(call, plan_for(call, given, output.device), given, [views[slot]]).run()


class _Timer:
    """Releases the held calls once a moment has passed without a new one."""

    def __init__(self) -> None:
        self._restarts = 0
        # Unlike an event, this is safe in a finalizer, and Ctrl-C cannot leave it locked.
        self._alarms: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._started = False

    def restart(self) -> bool:
        """Return False if there can be no timer, because no thread can be started."""
        self._restarts += 1
        if self._alarms.empty():
            self._alarms.put(None)
        if not self._started:
            self._started = start_thread(partial(run_as_daemon, "ndflow fusion timer", self._run))
        return self._started

    def _run(self) -> None:
        while True:
            with suppress(queue.Empty):  # Without the GIL, only this thread can free what it made.
                nap = _IDLE_SECONDS if scheduler.pending else _FREEING_SECONDS
                self._alarms.get(timeout=None if HAS_GIL else nap)
            seen = -1
            while _held and seen != self._restarts:
                seen = self._restarts
                time.sleep(_IDLE_SECONDS)
            scheduler.release_held()


_timer = _Timer()


def _after_fork_in_child() -> None:
    global _timer
    _timer = _Timer()


scheduler.link_held = _link_held
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)

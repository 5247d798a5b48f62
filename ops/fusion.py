"""Fusion of eager ops: elementwise calls are held briefly, then run as few kernels.

On a CPU only large calls are held, and on a GPU all are.

By the time the held calls are released, the program has dropped its temporaries. Each result
that is still referenced becomes one kernel, which computes the dropped ones in registers. So a
kernel reads only what its one result depends on, and failures flow exactly as without fusion.

Invariants:
- `_held` changes only in steps of the scheduler.
- Held calls are in program order and share one scope. Only the last may be a write.
- A call leaves `_held`, and its chunk stops pointing to it, only after it has been linked.
  Whatever would conflict with a held call, and every wait, releases them first.
- A held call refers to its result weakly, and to held inputs through their calls.
"""

from __future__ import annotations

import os
import queue
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from ndflow.engine._backpressure import hold_back
from ndflow.engine._monitor import run_as_daemon, start_thread
from ndflow.engine._operation import KERNEL, NEW, Operation
from ndflow.engine._scheduler import scheduler
from ndflow.engine._scope import InnerScope
from ndflow.engine._settings import settings
from ndflow.engine._system import HAS_GIL
from ndflow.engine._waits import nothing
from ndflow.ops import tasks
from ndflow.ops.gpu import tasks as gpu_tasks
from ndflow.ops.graph import Graph, GraphBuilder
from ndflow.ops.native import launch
from ndflow.ops.registry import WriteOp
from ndflow.ops.tasks import Task
from ndflow.ops.view import TrackedChunk, View, reads_of
from ndflow.storage.device import Gpu

_MOST_HELD = 64
_IDLE_SECONDS = 0.001
_FREEING_SECONDS = 0.05
# A dropped temporary that several kernels need is computed in each, if it takes this few ops.
_MOST_RECOMPUTED = 8


class Held:
    """A call that has been made but not yet pushed."""

    def __init__(self, task: Task) -> None:
        call, result = task.call, _result_of(task)
        self.call = launch.as_elementwise(call, result.dtype)
        self.type = result.type
        self.chunk = weakref.ref(result.chunk)
        self.writes = isinstance(call.op, WriteOp)
        # The view that the result is stored in, once it is known to be needed.
        self.stored = result if self.writes else None
        self.inputs: list[View | Held] = []
        # Made now, to take the caller's scope and place in the program.
        self.operation = Operation(call.op.name, call.where, result.device, None, role=KERNEL)

    def held_inputs(self) -> list[Held]:
        return [source for source in self.inputs if isinstance(source, Held)]


_held: list[Held] = scheduler.held


def hold(group: list[Task]) -> None:
    """Take tasks whose plans are native. It empties the list, so that temporaries are dropped."""
    hold_back()
    scheduler.atomically(_add, [(Held(task), task) for task in group])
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
        result, inputs = _result_of(task), task.inputs[held.writes :]
        if held not in _held[-len(group) :]:
            held.inputs = [_source(view, result) for view in inputs]
            _held.append(held)
        result.chunk.held = held


def _result_of(task: Task) -> View:
    """Return a task's new output, or a write's target."""
    return (task.outputs or task.inputs)[0]


def _source(view: View, result: View) -> View | Held:
    """Any other use of a held result needs it in memory, which holding the view ensures."""
    maker = view.chunk.held
    return maker if maker and view.is_whole() and view.shape == result.shape else view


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
    for held in _held:
        if held.stored is not None:
            held.stored.chunk.held = None
    _held.clear()


def _choose_stored() -> None:
    """Store the results that are still referenced, and costly shared ones."""
    costs: dict[Held, set[Held]] = {}
    for held in _held:
        chunk: TrackedChunk | None = held.chunk()
        if held.stored is None and chunk is not None:
            held.stored = View(chunk, held.type.shape)
        costs[held] = {held}.union(*(costs[s] for s in held.held_inputs() if s.stored is None))
    kernels: dict[Held, set[Held]] = {held: set() for held in _held}
    for held in reversed(_held):
        if held.stored is None and len(kernels[held]) > 1 and len(costs[held]) > _MOST_RECOMPUTED:
            held.stored = View.new(held.type)
        for source in held.held_inputs():
            kernels[source] |= kernels[held] if held.stored is None else {held}


def _make_kernel(root: Held, output: View) -> None:
    graph, inputs, names = _graph_of(root)
    operation = root.operation
    if len(names) > 1:
        operation.name = f"fused({', '.join(names)})"
    if isinstance(output.device, Gpu):
        gpu_tasks.attach_fused(operation, graph, inputs, output, root.writes)
    else:
        operation.function = partial(_run_kernel, graph, inputs, output, root.writes)
    operation.reads = output.prerequisites() + reads_of(inputs)
    operation.writes = [output]
    tasks.charge(operation, inputs, [] if root.writes else [output])


def _make_check(held: Held) -> None:
    """A loop or a branch stops at the first call that reads a failure, stored or not.

    Only failures from outside matter, and those are there from the start.
    """
    views = [source for source in held.inputs if isinstance(source, View)]
    if any(view.variable.stains for view in views):
        held.operation.function = nothing
        held.operation.reads = reads_of(views)


def _graph_of(root: Held) -> tuple[Graph, list[View], list[str]]:
    """Return the graph of a stored result, its inputs, and the names of its calls.

    Inputs come depth first, so the first that has failed is the one that would win unfused.
    """
    builder = GraphBuilder()
    slots: dict[object, int] = {}
    inputs: dict[int, View] = {}
    names = []
    path = [root]
    while path:
        held = path[-1]
        keys = []
        for source in held.inputs:
            view = source.stored if isinstance(source, Held) else source
            keys.append(key := source if view is None or view.steps else (view.chunk, view.layout))
            if key in slots:
                continue
            if view is None:
                assert isinstance(source, Held)
                path.append(source)
                break
            slots[key] = builder.add_slot(view.type)
            inputs[slots[key]] = view
        else:
            (slots[held],) = builder.add_node(held.call, [slots[key] for key in keys], [held.type])
            names.append(path.pop().operation.name)
    return builder.build(list(inputs), [slots[root]]), list(inputs.values()), names


def _run_kernel(graph: Graph, inputs: Sequence[View], output: View, exists: bool) -> None:
    buffers = [view.buffer() for view in inputs]
    chunk = output.chunk
    out = output.buffer_to_overwrite() if exists else chunk.allocate(output.chunk_shape())
    launch.run(graph, buffers, out, chunk.allocate)
    if not exists:
        chunk.buffer = out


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

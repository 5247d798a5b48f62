"""Eager execution: each call is held for fusion, run inline, or pushed to the engine."""

from __future__ import annotations

from collections.abc import Sequence

from ndflow.engine._backpressure import hold_back
from ndflow.engine._operation import Operation
from ndflow.engine._scheduler import scheduler
from ndflow.engine._settings import settings
from ndflow.ops import fusion, inline, tasks
from ndflow.ops.families.elementwise import COPY
from ndflow.ops.plans import plan_for
from ndflow.ops.registry import Call
from ndflow.ops.tasks import Task
from ndflow.ops.view import View
from ndflow.storage.device import Device


def compute(call: Call, inputs: Sequence[View], device: Device) -> list[View]:
    """Start a call that makes new arrays on `device`."""
    plan = plan_for(call, inputs, device)
    outputs = list(map(View.new, plan.types))
    _start([Task(call, plan, inputs, outputs)])
    return outputs


def write(call: Call, target: View, inputs: Sequence[View]) -> None:
    """Start a call of a write op."""
    _start([_write_task(call, [target, *inputs])])


def compute_into(
    call: Call, inputs: Sequence[View], device: Device, assignment: Call, target: View
) -> None:
    """Start a call and the write of its result. No other thread's call comes between the two."""
    plan = plan_for(call, inputs, device)
    result = View.new(plan.types[0])
    group = [Task(call, plan, inputs, [result]), _write_task(assignment, [target, result])]
    del result
    if plan.is_native and not group[1].plan.is_native:  # Then the target is none of its inputs.
        _start([group.pop(0)])
    _start(group)


def view(call: Call, source: View, operands: Sequence[View] = ()) -> View:
    """Apply a view op, to a copy if it cannot be a view of `source`."""
    derived = source.derive(call, operands)
    if derived is None:
        (copy,) = compute(Call(COPY, {}, call.site), [source], source.device)
        return view(call, copy, operands)
    return derived


def _write_task(call: Call, inputs: Sequence[View]) -> Task:
    return Task(call, plan_for(call, inputs, inputs[0].device), inputs, ())


def _start(group: list[Task]) -> None:
    """Start tasks in one step. A write follows the way of the task before it."""
    if group[0].plan.is_native and settings.native:
        fusion.hold(group)
        return
    if not group[-1].outputs:
        scheduler.release_held()
    if not inline.try_tasks(group):
        hold_back()
        operations = [tasks.charge(task.operation(), task.inputs, task.outputs) for task in group]
        scheduler.atomically(_link, group, operations)


def _link(group: list[Task], operations: list[Operation]) -> None:
    if not group[-1].outputs or any(view.chunk.held for view in group[0].inputs):
        scheduler.link_held()
    for operation in operations:
        scheduler.link(operation)

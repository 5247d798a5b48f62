"""Eager execution: each call is held for fusion, run inline, or pushed to the engine."""

from __future__ import annotations

from collections.abc import Sequence

from ndflow.engine._backpressure import hold_back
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
    if plan.is_native and settings.native:
        fusion.hold(call, inputs, outputs[0])
    elif not inline.try_task(task := Task(call, plan, inputs, outputs)):
        fusion.release_writers_of(inputs)
        _push(task)
    return outputs


def write(call: Call, target: View, inputs: Sequence[View]) -> None:
    """Start a call of a write op."""
    plan = plan_for(call, [target, *inputs], target.device)
    if plan.is_native and settings.native:
        fusion.hold(call, inputs, target)
        return
    scheduler.release_held()
    if not inline.try_task(task := Task(call, plan, [target, *inputs], ())):
        _push(task)


def view(call: Call, source: View, operands: Sequence[View] = ()) -> View:
    """Apply a view op, to a copy if it cannot be a view of `source`."""
    derived = source.derive(call, operands)
    if derived is None:
        (copy,) = compute(Call(COPY, {}, call.site), [source], source.device)
        return view(call, copy, operands)
    return derived


def _push(task: Task) -> None:
    hold_back()
    scheduler.push(tasks.charge(task.operation(), task.inputs, task.outputs))

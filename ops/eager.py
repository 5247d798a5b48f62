"""Eager execution: each call is held for fusion, run inline, or pushed to the engine."""

from __future__ import annotations

from collections.abc import Sequence

from ndflow.engine._backpressure import hold_back
from ndflow.engine._operation import Operation
from ndflow.engine._scheduler import scheduler
from ndflow.engine._settings import settings
from ndflow.ops import fusion, tasks
from ndflow.ops.families.elementwise import COPY
from ndflow.ops.registry import Call
from ndflow.ops.shapes import size_of
from ndflow.ops.values import Type, Value
from ndflow.ops.view import View
from ndflow.storage.device import Device


def result_types(call: Call, inputs: Sequence[Value], device: Device) -> list[Type]:
    """Check a call, and infer what can be known of its results."""
    dtypes = call.dtypes([value.dtype for value in inputs])
    shapes = call.shapes([value.shape for value in inputs])
    call.check_storage(len(inputs))
    return [Type(shape, dtype, device) for shape, dtype in zip(shapes, dtypes, strict=True)]


def compute(call: Call, inputs: Sequence[View], device: Device) -> list[View]:
    """Start a call that makes new arrays on `device`."""
    outputs = [View.new(type) for type in result_types(call, inputs, device)]
    if fusion.accepts(call, inputs, outputs[0]):
        fusion.hold(call, inputs, outputs[0])
    else:
        fusion.release_writers_of(inputs)
        _start(tasks.Task(call, inputs, outputs), outputs[0])
    return outputs


def write(call: Call, target: View, inputs: Sequence[View]) -> None:
    """Start a call of a write op."""
    result_types(call, [target, *inputs], target.device)
    if fusion.accepts(call, inputs, target):
        fusion.hold(call, inputs, target)
    else:
        fusion.release()
        _start(tasks.Task(call, [target, *inputs]), target)


def view(call: Call, source: View, operands: Sequence[View] = ()) -> View:
    """Apply a view op, to a copy if it cannot be a view of `source`."""
    derived = source.derive(call, operands)
    if derived is None:
        (copy,) = compute(Call(COPY, {}, call.site), [source], source.device)
        return view(call, copy, operands)
    return derived


def _start(task: tasks.Task, result: View) -> None:
    call = task.call
    operation = Operation(call.op.name, call.site, result.device, task.run, *task.accesses())
    may_be_small = call.op.selects or (size_of(result.shape) or 0) <= tasks.INLINE_WORK
    if may_be_small and not settings.serial and scheduler.run_inline(operation, task.run_if_small):
        return
    hold_back()
    tasks.push(operation, task.inputs)

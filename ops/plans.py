"""Plans: all that follows from a call's op, attributes, shapes and dtypes, worked out once."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ndflow.ops.native import launch
from ndflow.ops.registry import Call, Op
from ndflow.ops.shapes import Shape, is_fixed
from ndflow.ops.values import Type, Value
from ndflow.storage.device import Device
from ndflow.storage.pool import DType


class Plan(NamedTuple):
    types: tuple[Type, ...]  # of the results; for a write op, of its target
    # Nothing about the inputs is unknown, so no check is left for run time.
    is_final: bool
    work: float  # roughly, in elements; 0 unless the plan is final
    is_native: bool


def plan_for(call: Call, inputs: Sequence[Value], device: Device) -> Plan:
    """Check a call, and infer what can be known of its results."""
    facts = list(call.attributes.values())
    for value in inputs:
        facts += value.shape, value.dtype
    op = call.op
    if not (op.is_opaque or op.is_random):
        try:
            return _recall(op, tuple(call.attributes), call.late, device, *facts)
        except TypeError:
            pass  # If a bad attribute does not hash, the op's own rule has the better message.
    return _make(op, tuple(call.attributes), call.late, device, *facts)


def _make(op: Op, names: tuple[str, ...], late: int, device: Device, *facts: Any) -> Plan:
    """`facts` has the values of the attributes `names`, then each input's shape and dtype."""
    call = Call(op, dict(zip(names, facts, strict=False)), late=late)
    shapes: list[Shape] = list(facts[len(names) :: 2])
    dtypes: list[DType] = list(facts[len(names) + 1 :: 2])
    results = zip(call.dtypes(dtypes), call.shapes(shapes), strict=True)
    types = tuple(Type(shape, dtype, device) for dtype, shape in results)
    call.check_storage(len(shapes))
    fixed = [shape for shape in shapes if is_fixed(shape)]
    if late or len(fixed) < len(shapes):
        return Plan(types, is_final=False, work=0, is_native=False)
    outputs = [type.shape for type in types if is_fixed(type.shape)]
    work = math.inf if op.is_opaque else op.work(fixed, outputs)
    return Plan(types, True, work, launch.supports(call, fixed, dtypes, types[0]))


# Typed, or `axis=1.0` would pass once `axis=1` had.
_recall = functools.lru_cache(maxsize=4096, typed=True)(_make)

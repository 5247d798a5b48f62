"""Plans: all that follows from a call's op, attributes, shapes and dtypes, worked out once."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ndflow.ops.gpu import elementwise
from ndflow.ops.inference import DENSE
from ndflow.ops.native import launch
from ndflow.ops.registry import Call, Op
from ndflow.ops.shapes import Shape, is_fixed
from ndflow.ops.values import Type, Value
from ndflow.storage.device import Device, Gpu, card_of
from ndflow.storage.pool import DType


class Plan(NamedTuple):
    types: tuple[Type, ...]  # of the results; for a write op, of its target
    # Nothing about the inputs is unknown, so no check is left for run time.
    is_final: bool
    # Roughly, in elements; 0 unless the plan is final. Infinite if it must not run in the caller.
    work: float
    is_native: bool  # It can be part of a fused kernel.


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


def prepare_gpu(device: Gpu, name: str, dtypes: Sequence[DType]) -> None:
    """Check that a GPU has these dtypes, and start it now rather than under the engine's lock."""
    for dtype in dtypes:
        if dtype.char in "gG":
            raise TypeError(f"{name}: a GPU has no {dtype}; convert the array with astype first")
    card_of(device)


def _make(op: Op, names: tuple[str, ...], late: int, device: Device, *facts: Any) -> Plan:
    """`facts` has the values of the attributes `names`, then each input's shape and dtype."""
    call = Call(op, dict(zip(names, facts, strict=False)), late=late)
    shapes: list[Shape] = list(facts[len(names) :: 2])
    dtypes: list[DType] = list(facts[len(names) + 1 :: 2])
    results = zip(call.dtypes(dtypes), call.shapes(shapes), strict=True)
    types = tuple(Type(shape, dtype, device) for dtype, shape in results)
    if any(type.dtype is None for type in types):
        raise TypeError(
            f"{op.name}: the dtype of a result is unknown; "
            "give the op an infer_dtype rule that sets it"
        )
    for stype in call.stypes([DENSE] * len(shapes)):
        if stype not in (DENSE, None):
            raise NotImplementedError(f"{op.name}: infer_stype asks for {stype!r}")
    fixed = [shape for shape in shapes if is_fixed(shape)]
    is_final = not late and len(fixed) == len(shapes)
    if isinstance(device, Gpu):
        prepare_gpu(device, op.name, [*dtypes, *(type.dtype for type in types)])
        fuses = is_final and elementwise.supports(call, fixed, dtypes, types[0])
        return Plan(types, is_final, math.inf, fuses)
    if not is_final:
        return Plan(types, is_final=False, work=0, is_native=False)
    outputs = [type.shape for type in types if is_fixed(type.shape)]
    work = math.inf if op.is_opaque else op.work(fixed, outputs)
    return Plan(types, True, work, launch.supports(call, fixed, dtypes, types[0]))


# Typed, or `axis=1.0` would pass once `axis=1` had.
_recall = functools.lru_cache(maxsize=4096, typed=True)(_make)

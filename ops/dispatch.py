"""The entry to every op: a call runs eagerly, or adds a node while a function is captured."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ndflow.ops import capture, eager
from ndflow.ops.capture import Placeholder
from ndflow.ops.families.creation import EXTENT
from ndflow.ops.families.elementwise import COPY
from ndflow.ops.families.indexing import ASSIGN, Fit
from ndflow.ops.families.numbers import CONVERT_NUMBER
from ndflow.ops.inference import SPARSE
from ndflow.ops.plans import plan_for
from ndflow.ops.registry import (
    Attributes,
    Call,
    ElementwiseOp,
    Late,
    Op,
    Promotable,
    ViewOp,
    WriteOp,
    named,
    substitute,
)
from ndflow.ops.shapes import check_axis
from ndflow.ops.values import IMMUTABLE, Kind, Value
from ndflow.ops.view import View, constant
from ndflow.storage.device import Device, choose_device
from ndflow.storage.pool import DType

Number: TypeAlias = bool | int | float | complex
Operand: TypeAlias = Value | Number

_WEAK_TYPES: dict[str, Promotable] = {"b": np.dtype(bool), "i": int, "f": float, "c": complex}


class Output(NamedTuple):
    """An `out=` argument, and how a result must fit it."""

    target: Value
    fit: Fit


def apply(
    op: Op,
    inputs: Sequence[Value],
    attributes: Attributes | None = None,
    device: Device | None = None,
) -> list[Value]:
    """Call an op that makes new arrays: on `device` if given, or else where its inputs are."""
    call, late = _call(op, attributes)
    device = device or common_device(op.name, inputs)
    inputs = [*inputs, *late]
    recording = capture.active.get()
    results: list[Value]
    if recording is None:
        results = [*eager.compute(call, as_views(inputs), device)]
    else:
        types = plan_for(call, inputs, device).types
        results = [*recording.record(call.located(), list(map(recording.read, inputs)), types)]
    if op.returns_scalar and results[0].shape == ():
        results[0].kind = Kind.SCALAR
    return results


def apply_into(
    op: Op,
    inputs: Sequence[Value],
    attributes: Attributes | None,
    device: Device | None,
    out: Output,
) -> Value:
    """Call an op that has one result, and write that to `out`, as one atomic update."""
    call, late = _call(op, attributes)
    device = device or common_device(op.name, inputs)
    (result,) = plan_for(call, [*inputs, *late], device).types
    if not np.can_cast(result.dtype, out.target.dtype, "same_kind"):
        raise TypeError(
            f"{op.name}: cannot cast the result from {result.dtype} to {out.target.dtype} with "
            "casting rule 'same_kind'; compute a new array, or convert with astype"
        )
    how = {"fit": out.fit, "of": op.name}
    if is_capturing():
        write(ASSIGN, out.target, apply(op, inputs, attributes, device), how)
    else:
        check_writable(out.target)
        common_device(op.name, [out.target, *inputs])
        target, *views = as_views([out.target, *inputs, *late])
        eager.compute_into(call, views, device, Call(ASSIGN, how), target)
    return out.target


def apply_elementwise(
    op: ElementwiseOp, operands: Sequence[Operand], out: Output | None = None
) -> Value:
    """Call an elementwise op, on arrays and on Python numbers, which promote weakly."""
    device = common_device(op.name, [item for item in operands if isinstance(item, Value)])
    try:
        dtypes = op.promote(*map(promotable, operands))
    except TypeError as error:
        raise named(error, op.name) from None
    inputs = []
    for operand, dtype in zip(operands, dtypes, strict=True):
        if op.compares and dtype.kind in "iu" and promotable(operand) is int:
            inputs.append(_for_comparison(operand, dtype, device))
        else:
            inputs.append(as_dtype(op.name, operand, dtype, device))
    if out is not None:
        return apply_into(op, inputs, None, device, out)
    return apply(op, inputs, None, device)[0]


def take_view(op: ViewOp, source: Value, attributes: Attributes) -> Value:
    """Apply a view op. Nothing runs, unless it takes a copy, as it does of a sparse array."""
    if source.stype in SPARSE:
        return apply(op, [source], attributes)[0].with_kind(Kind.READ_ONLY)
    call, late = _call(op, attributes)
    recording = capture.active.get()
    if recording is None:
        as_views([source, *late])
    elif late:
        source = recording.adopt(source)
    # A view keeps its late integers, so they must not change. A scalar has no memory to share.
    operands = [value if value.kind in IMMUTABLE else copy(value) for value in late]
    if recording is None:
        operands = [*map(eager.on_host, as_views(operands))]
    derived = None if source.kind in IMMUTABLE else source.derive(call, operands)
    derived = derived or copy(source).derive(call, operands)
    assert derived is not None
    return derived


def write(op: WriteOp, target: Value, inputs: Sequence[Value], attributes: Attributes) -> None:
    """Call an op that writes into `target`."""
    check_writable(target)
    call, late = _call(op, attributes)
    common_device(op.name, [target, *inputs])
    inputs = [*inputs, *late]
    recording = capture.active.get()
    if recording is None:
        first, *others = as_views([target, *inputs])
        eager.write(call, first, others)
    else:
        plan_for(call, [target, *inputs], target.device)
        recording.record_write(call.located(), target, inputs)


def check_writable(target: Value) -> None:
    if target.kind is Kind.READ_ONLY:
        raise ValueError(
            "assignment destination is read-only, as are broadcasts, slices of foreach's data, "
            "and x[i] while the rank of x is unknown (x[i, ...] is not); write to a copy() of it"
        )
    if target.kind is not Kind.WRITABLE:
        raise TypeError(
            "a scalar result cannot be written to; nd.array(x) makes an array of it, "
            "and a[i, ...] is a view of one element"
        )


def copy(source: Value, device: Device | None = None) -> Value:
    return apply(COPY, [source], None, device)[0]


def extent(source: Value, axis: int) -> Value:
    """Return an extent as a 0-d array, without waiting."""
    if source.shape is not None:
        try:
            known = source.shape[check_axis(axis, len(source.shape))]
        except Exception as error:
            raise named(error, "extent") from None
        if known is not None:
            return constant(known, np.dtype(np.int64), source.device).with_kind(Kind.SCALAR)
    return apply(EXTENT, [source], {"axis": axis})[0]


def promotable(operand: Operand) -> Promotable:
    """Return the dtype of an operand, or the Python type that it promotes as."""
    if isinstance(operand, Value):
        return _WEAK_TYPES[operand.dtype.kind] if operand.kind is Kind.WEAK else operand.dtype
    return np.dtype(bool) if type(operand) is bool else type(operand)


def is_capturing() -> bool:
    return capture.active.get() is not None


def is_weak(operand: Operand) -> bool:
    return not isinstance(operand, Value) or operand.kind is Kind.WEAK


def as_dtype(name: str, operand: Operand, dtype: DType, device: Device) -> Value:
    """Convert a Python number, or a placeholder for one. An array is left as it is."""
    if not isinstance(operand, Value):
        try:
            return constant(operand, dtype, device)
        except (OverflowError, TypeError, ValueError) as error:
            raise named(error, name) from None
    if operand.kind is Kind.WEAK and (operand.dtype != dtype or operand.device is not device):
        return apply(CONVERT_NUMBER, [operand], {"dtype": dtype}, device)[0]
    return operand


def as_value(operand: Operand, device: Device) -> Value:
    """Return a value as it is, and a Python number as a weak one."""
    if isinstance(operand, Value):
        return operand
    number = constant(operand, None, device)
    if number.dtype.kind not in "bifc":
        raise OverflowError(f"the Python integer {operand} does not fit in int64; use a float")
    return number.with_kind(Kind.WEAK)


def common_device(name: str, values: Sequence[Value]) -> Device:
    """Return the one device of `values`. Placeholders for Python numbers fit any."""
    common = None
    for value in values:
        if value.device is not common and value.kind is not Kind.WEAK:
            if common is not None:
                raise ValueError(
                    f"{name}: the arrays are on different devices, {common} and {value.device}; "
                    f"move one with x.to_device(nd.{common})"
                )
            common = value.device
    return common or (values[0].device if values else choose_device(None))


def as_views(values: list[Value]) -> list[View]:
    """Check that no placeholder is among values that are used outside a capture."""
    if Placeholder in map(type, values):
        raise capture.escaped()
    return values  # type: ignore[return-value]


def _for_comparison(operand: Operand, dtype: DType, device: Device) -> Value:
    """NumPy compares integers exactly, even one that does not fit the array's dtype."""
    if isinstance(operand, Value):
        return operand
    assert isinstance(operand, int)
    if np.iinfo(dtype).min <= operand <= np.iinfo(dtype).max:
        return constant(operand, dtype, device)
    return constant(np.inf if operand > 0 else -np.inf, None, device)


def _call(op: Op, attributes: Attributes | None) -> tuple[Call, list[Value]]:
    """Make the call, turning arrays that stand for integers into its late inputs."""
    late: list[Value] = []
    if not (attributes and op.takes_late):
        return Call(op, attributes or {}), late

    def extract(item: Any) -> Any:
        if not isinstance(item, Value):
            return item
        if item.dtype.kind not in "iu" or item.shape not in ((), None):
            raise TypeError(
                f"{op.name}: only a 0-d integer array can stand for an integer, "
                f"got one of {item.dtype} with shape {item.shape}"
            )
        late.append(item)
        return Late(len(late) - 1)

    attributes = {name: substitute(item, extract) for name, item in attributes.items()}
    return Call(op, attributes, None, len(late)), late

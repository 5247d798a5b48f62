"""Running a program on a user's arrays: the checks on the way in, and the copies on the way out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ndflow.ops import dispatch
from ndflow.ops.capture import memory_of
from ndflow.ops.control.binding import SignatureError
from ndflow.ops.evaluation import evaluate, redrawn
from ndflow.ops.families.indexing import ASSIGN
from ndflow.ops.families.like import CHECK_INPUT
from ndflow.ops.graph import Program
from ndflow.ops.shapes import compatible, intersect
from ndflow.ops.values import IMMUTABLE, Kind, Type, Value


def run(program: Program, arguments: Sequence[Value]) -> list[Value]:
    graph, names, bound = program
    written = graph.written
    rows = list(zip(names, graph.inputs, arguments, strict=False))
    for name, slot, argument in rows:
        _check(name, graph.types[slot], argument, is_written=slot in written)
    inputs = [
        _fitted(name, graph.types[slot], argument, is_written=slot in written)
        for name, slot, argument in rows
    ]
    outputs = evaluate(redrawn(graph), [*inputs, *bound])
    for (_, slot, argument), value in zip(rows, inputs, strict=True):
        if slot in written and value is not argument:
            dispatch.write(ASSIGN, argument, [value], {"fit": "assign"})
    taken = set(map(memory_of, [*inputs, *bound]))
    results = []
    for output in outputs:
        is_own = output.is_whole() and not output.is_detached and memory_of(output) not in taken
        result = output if is_own and output.kind is not Kind.READ_ONLY else dispatch.copy(output)
        taken.add(memory_of(result))
        results.append(result.with_kind(Kind.SCALAR) if output.kind in IMMUTABLE else result)
    return results


def _check(name: str, wanted: Type, argument: Value, *, is_written: bool) -> None:
    def mismatch(aspect: str, right: object, found: object, fix: str = "") -> SignatureError:
        return SignatureError(f"Graph: input {name!r} must have {aspect} {right}, got {found}{fix}")

    shape, dtype, device, stype = argument.type
    if not compatible(wanted.shape, shape):
        raise mismatch("shape", wanted.shape, shape)
    if wanted.dtype is not None and dtype is not None and wanted.dtype != dtype:
        raise mismatch("dtype", wanted.dtype, dtype, "; convert it with astype")
    if None not in (wanted.stype, stype) and wanted.stype != stype:
        raise mismatch("storage type", wanted.stype, stype, "; convert it with tostype")
    if wanted.device is not device:
        raise mismatch("device", wanted.device, device, "; move it with to_device")
    if is_written and argument.kind is not Kind.WRITABLE:
        raise ValueError(
            f"Graph: the function writes to input {name!r}, which is host data, a scalar or "
            "read-only; pass nd.array(x)"
        )


def _fitted(name: str, wanted: Type, argument: Value, *, is_written: bool) -> Value:
    """The graph relies on the types that it was built with, and writes to contiguous memory."""
    shape = argument.shape
    checks: dict[str, Any] = {
        field: getattr(wanted, field)
        for field in ("dtype", "stype")  # A symbol may lack these too.
        if getattr(argument, field) is None and getattr(wanted, field) is not None
    }
    if wanted.shape is not None and (shape is None or intersect(shape, wanted.shape) != shape):
        checks["shape"] = wanted.shape
    if checks:
        return dispatch.apply(CHECK_INPUT, [argument], {"name": name, **checks})[0]
    return dispatch.copy(argument) if is_written and not argument.is_contiguous() else argument

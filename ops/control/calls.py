"""Calling `foreach`, `while_loop` and `cond`: capture, and the checks of their signatures."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ndflow.engine._site import Site
from ndflow.ops import dispatch
from ndflow.ops.capture import Capture, memory_of, origin
from ndflow.ops.control import kernels
from ndflow.ops.control.binding import (
    Binding,
    Function,
    Signature,
    SignatureError,
    record,
)
from ndflow.ops.dispatch import Operand, as_value, promotable
from ndflow.ops.families.elementwise import result_type
from ndflow.ops.inference import SPARSE
from ndflow.ops.shapes import compatible, generalize
from ndflow.ops.sparse import fallback
from ndflow.ops.values import IMMUTABLE, Kind, Type, Value
from ndflow.storage.device import Device
from ndflow.storage.pool import DType

# Returns the names, for messages, of the results that a function gave when last called.
Names = Callable[[], Sequence[str]]


class Form(NamedTuple):
    """How a loop was called."""

    names: Names
    site: Site
    # The step outputs that are 1-D, of any length, and joined end to end instead of stacked.
    joined: tuple[int, ...] = ()


def foreach(
    body: Function,
    data: Sequence[Operand],
    states: Sequence[Operand],
    form: Form,
    keep_shapes: bool = True,
) -> list[Value]:
    """`body` maps slices and states to outputs and states. Return the stacks and the states."""
    device = _device("foreach", [*data, *states])
    sequences = [as_value(operand, device) for operand in data]
    length = kernels.check_lengths([value.shape for value in sequences])
    loop = _Loop("foreach", states, device, form, keep_shapes)
    binding = loop.capture([body], sequences)
    attributes = {
        "body": binding.graphs[0],
        "names": tuple(form.names()),
        "joined": form.joined,
        "data_count": len(data),
        "keep_shapes": keep_shapes,
    }
    operands = [*sequences, *loop.initial_values()]
    return binding.apply(kernels.FOREACH, operands, loop.results(length), attributes)


def while_loop(
    test: Function, body: Function, variables: Sequence[Operand], limit: Value | None, form: Form
) -> list[Value]:
    """`body` maps variables to outputs and variables. Return the stacks and the variables."""
    loop = _Loop("while_loop", variables, _device("while_loop", variables), form, False)
    binding = loop.capture([test, body], [])
    test_graph, body_graph = binding.graphs
    kernels.check_predicate("while_loop", loop.recordings[0].results[0].shape)
    attributes = {
        "test": test_graph,
        "body": body_graph,
        "names": tuple(form.names()),
        "joined": form.joined,
        "limited": limit is not None,
    }
    operands = [*loop.initial_values(), *([limit] if limit else [])]
    return binding.apply(kernels.WHILE_LOOP, operands, loop.results(None), attributes)


def cond(predicate: Operand, branches: Sequence[Function], names: Names, site: Site) -> list[Value]:
    device = _device("cond", [predicate])
    condition = as_value(predicate, device)
    kernels.check_predicate("cond", condition.shape)
    first, second = recordings = [record(branch, [], site, device) for branch in branches]
    results = [
        _either(*triple) for triple in zip(names(), first.results, second.results, strict=True)
    ]
    binding = Binding(recordings)
    attributes = {"branches": tuple(binding.graphs), "names": tuple(names())}
    return binding.apply(kernels.COND, [condition], results, attributes)


def stack_of(row: Value, steps: int | None, *, joined: bool) -> Signature:
    """Return the signature of a step output over all the steps."""
    shape = (None,) if joined else None if row.shape is None else (steps, *row.shape)
    return Signature(Type(shape, row.dtype, row.device), Kind.WRITABLE)


def _device(name: str, operands: Sequence[Operand]) -> Device:
    return dispatch.common_device(name, [item for item in operands if isinstance(item, Value)])


def _slice_of(data: Value) -> Signature:
    shape = None if data.shape is None else data.shape[1:]
    kind = Kind.SCALAR if shape == () else Kind.READ_ONLY
    return Signature(Type(shape, data.dtype, data.device), kind)


def _rank_differs(first: Value | Type, second: Value) -> bool:
    shapes = first.shape, second.shape
    return shapes[0] is not None and shapes[1] is not None and len(shapes[0]) != len(shapes[1])


def _storage_differs(first: str | None, second: str | None) -> bool:
    return None not in (first, second) and first != second


def _holds(dtype: DType | None, value: Value) -> bool:
    """Tell whether `value` may have this dtype, or is a Python number that can take it."""
    if dtype is None or value.dtype is None:
        return True
    weak = value.kind is Kind.WEAK
    return bool(dtype == (result_type(dtype, promotable(value)) if weak else value.dtype))


def _result_kind(*kinds: Kind) -> Kind:
    """A Python number stays weak only within captured code."""
    if all(kind is Kind.WEAK for kind in kinds) and dispatch.is_capturing():
        return Kind.WEAK
    return Kind.SCALAR if any(kind in IMMUTABLE for kind in kinds) else Kind.WRITABLE


def _either(name: str, first: Value, second: Value) -> Signature:
    """Return the signature of a result that comes from one branch or the other."""

    def mismatch(aspect: str, left: object, right: object, fix: str) -> SignatureError:
        return SignatureError(
            f"cond: {name} has {aspect} {left} in then_func but {right} in else_func; {fix}"
        )

    strong = [value for value in (first, second) if value.kind is not Kind.WEAK]
    strong.sort(key=lambda value: value.dtype is None)
    dtype = strong[0].dtype if strong else np.result_type(first.dtype, second.dtype)
    if not (_holds(dtype, first) and _holds(dtype, second)):
        raise mismatch("dtype", first.dtype, second.dtype, "convert one with astype")
    if _rank_differs(first, second):
        raise mismatch("shape", first.shape, second.shape, "the ranks must be equal")
    if len({value.device for value in strong}) > 1:
        raise mismatch("device", first.device, second.device, "move one with to_device")
    if _storage_differs(first.stype, second.stype):
        raise mismatch("storage type", first.stype, second.stype, "convert one with tostype")
    shape, device = generalize(first.shape, second.shape), (strong or [first])[0].device
    type = Type(shape, dtype, device, first.stype or second.stype)
    return Signature(
        type, _result_kind(first.kind, second.kind) if type.shape == () else Kind.WRITABLE
    )


class _Loop:
    """Finds signatures for a loop's variables that hold at every step."""

    def __init__(
        self, name: str, initial: Sequence[Operand], device: Device, form: Form, keep_shapes: bool
    ) -> None:
        self._name = name
        self._form = form
        self._device = device
        self._keep_shapes = keep_shapes
        self._operands = initial
        self._initial = [as_value(operand, device) for operand in initial]
        self._variables = [
            Signature(value.type, value.kind if value.kind in IMMUTABLE else Kind.WRITABLE)
            for value in self._initial
        ]
        self.recordings: list[Capture] = []

    def capture(self, functions: Sequence[Function], data: Sequence[Value]) -> Binding:
        """Capture again until the variables' signatures stop widening. The body comes last."""
        slices, names = list(map(_slice_of, data)), self._form.names
        while True:
            parameters = [*slices, *self._variables]
            try:
                self.recordings = [
                    record(f, parameters, self._form.site, self._device) for f in functions
                ]
            except (IndexError, ValueError, ZeroDivisionError):
                if self._keep_shapes or not self._forget_zeros():
                    raise
                continue
            split = len(names()) - len(self._variables)
            following = self.recordings[-1].results[split:]
            columns = zip(names()[split:], self._initial, self._variables, following, strict=True)
            widened = [self._widen(*column) for column in columns]
            if widened == self._variables:
                break
            self._variables = widened
        if any(value.stype in SPARSE for value in (*data, *self.recordings[-1].results[:split])):
            fallback.warn(self._name, self._form.site)
        binding = Binding(self.recordings)
        self._refuse_shared_writes(binding, names()[split:], data)
        return binding

    def initial_values(self) -> list[Value]:
        values = []
        for operand, (type, kind) in zip(self._operands, self._variables, strict=True):
            value = dispatch.as_dtype(self._name, operand, type.dtype, type.device)
            # The kind lets a graph of this loop be captured again to the same effect.
            is_settled = dispatch.is_weak(operand) and type.dtype is not None
            values.append(value.with_kind(kind) if is_settled else value)
        return values

    def results(self, steps: int | None) -> list[Signature]:
        returned = self.recordings[-1].results
        split = len(returned) - len(self._variables)
        results = [
            stack_of(returned[position], steps, joined=position in self._form.joined)
            for position in range(split)
        ]
        for (type, kind), value in zip(self._variables, returned[split:], strict=True):
            kind = _result_kind(kind, value.kind) if type.shape == () else Kind.WRITABLE
            results.append(Signature(type, kind))
        return results

    def _forget_zeros(self) -> bool:
        """Make empty extents unknown, since a body may well be guarded against them."""
        before = self._variables
        self._variables = [
            Signature(
                type._replace(shape=type.shape and tuple(n or None for n in type.shape)), kind
            )
            for type, kind in before
        ]
        return self._variables != before

    def _widen(self, name: str, initial: Value, before: Signature, after: Value) -> Signature:
        """Return a signature that covers a variable both before and after a step."""
        (shape, dtype, device, stype), kind = before

        def change(aspect: str, old: object, new: object, fix: str) -> SignatureError:
            return SignatureError(
                f"{self._name}: {name} has {aspect} {old} before a step but {new} after it; {fix}"
            )

        if _rank_differs(before.type, after):
            raise change("shape", shape, after.shape, "start it with an array of that rank")
        if self._keep_shapes and not compatible(shape, after.shape):
            raise change("shape", shape, after.shape, "only while_loop lets extents change")
        if initial.kind is Kind.WEAK and _holds(after.dtype, initial):
            # A Python number takes the dtype that the body gives it. It only ever widens.
            if kind is Kind.WEAK and after.kind is not Kind.WEAK:
                dtype, device, kind = after.dtype, after.device, Kind.SCALAR
            elif dtype is None or after.dtype is None:
                pass
            elif kind is Kind.WEAK or after.kind is not Kind.WEAK:
                dtype = np.result_type(dtype, after.dtype)
        if not _holds(dtype, after):
            raise change("dtype", dtype, after.dtype, "start it with that dtype, or use astype")
        if after.kind is not Kind.WEAK and after.device is not device:
            raise change("device", device, after.device, "move it back with to_device")
        if _storage_differs(stype, after.stype):
            raise change("storage type", stype, after.stype, "convert it back with tostype")
        if kind is Kind.WRITABLE and after.kind in IMMUTABLE:
            kind = Kind.SCALAR  # as it is at every step but the first
        if shape is not None and not self._keep_shapes:
            shape = generalize(shape, (None,) * len(shape) if after.shape is None else after.shape)
        return Signature(Type(shape, dtype, device, stype), kind)

    def _refuse_shared_writes(
        self, binding: Binding, names: Sequence[str], data: Sequence[Value]
    ) -> None:
        """Refuse a variable that shares memory with another array, if either is written to.

        The next step was captured as if each variable had memory of its own.
        """
        body, slices = self.recordings[-1], len(data)
        cells = [parameter.cell for parameter in body.parameters]
        following = [result.cell for result in body.results[len(body.results) - len(names) :]]
        written = {
            position
            for recording in self.recordings
            for position, parameter in enumerate(recording.parameters[slices:])
            if parameter.cell.is_written
        }
        for _ in names:  # Memory that is passed on to a written variable is written later.
            passed = {following[position] for position in written}
            written |= {i for i, cell in enumerate(cells[slices:]) if cell in passed}
        outside = {cell: memory_of(value) for cell, value in zip(cells, data, strict=False)}
        outside |= {cell: origin(base) for base, cell in body.closures.items()}
        changing = set(map(origin, binding.written))
        for position, cell in enumerate(following):
            if body.results[position - len(names)].kind in IMMUTABLE:
                continue
            shared = following.count(cell) > 1 or cell in outside
            if (shared and position in written) or outside.get(cell) in changing:
                raise SignatureError(
                    f"{self._name}: the new value of {names[position]} shares memory with another "
                    "array, and the loop writes to one of them in place; return a copy() of it"
                )

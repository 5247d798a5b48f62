"""Gradients in JAX's manner: from a function to the function that gives its gradient."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ndflow._convert import NUMBER_TYPES, Handle, device_of, to_value
from ndflow._leaves import check_real, zeros_like
from ndflow._ndarray import NDArray, wrap
from ndflow._trees import leaves, rebuild
from ndflow.ops import capture, dispatch
from ndflow.ops.autograd import tape
from ndflow.ops.autograd.backward import Pass, behind
from ndflow.ops.autograd.history import Saved, Use, ages, use_of, watch
from ndflow.ops.autograd.totals import Total, fit
from ndflow.ops.inference import DENSE
from ndflow.ops.shapes import as_integer
from ndflow.ops.values import IMMUTABLE, Kind, Value
from ndflow.ops.view import constant
from ndflow.storage.device import Device

_NUMERIC = (Handle, np.ndarray, np.generic, *NUMBER_TYPES)


def grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Callable[..., Any]:
    """Return a function that gives the gradient of `f`, whose result is a real scalar.

    The gradient is by the argument at `argnums`, and has its structure; for several, it is a
    tuple. With `has_aux`, `f` returns `(result, extra)`, and so this returns `(gradient, extra)`.
    """
    both = value_and_grad(f, argnums, has_aux=has_aux)

    @functools.wraps(f)
    def gradient(*arguments: Any, **named: Any) -> Any:
        value, gradients = both(*arguments, **named)
        return (gradients, value[1]) if has_aux else gradients

    return gradient


def value_and_grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Callable[..., Any]:
    """Like `grad`, but the function returns `(what f returns, gradient)`."""
    if not callable(f):
        raise TypeError(f"grad: f must be a function, got {type(f).__name__}")
    is_several = isinstance(argnums, Sequence)
    numbers = argnums if isinstance(argnums, Sequence) else [argnums]
    numbers = [as_integer(number, "grad: argnums") for number in numbers]

    @functools.wraps(f)
    def both(*arguments: Any, **named: Any) -> Any:
        positions = _positions(numbers, len(arguments))
        trees = [leaves(arguments[i], f"argument {i}") for i in positions]
        items = {name: item for tree in trees for name, item in tree.items()}
        device = device_of([*items.values(), *arguments])
        start = next(ages)
        inputs = [_input(name, item, device) for name, item in items.items()]
        followed, arrays = list(arguments), map(wrap, inputs)
        for position in positions:
            followed[position] = rebuild(arguments[position], arrays)
        with tape.temporary() as recorder:
            with tape.recording(recorder):
                sources = list(map(watch, inputs))
                returned = f(*followed, **named)
                result = _result(returned, has_aux, device)
            totals = _pull(result, sources, start)
        gradients = map(_gradient, totals, inputs)
        nested = tuple(rebuild(arguments[position], gradients) for position in positions)
        value = _leave(wrap(result))
        if has_aux:
            value = value, rebuild(returned[1], map(_leave, leaves(returned[1], "").values()))
        return value, nested if is_several else nested[0]

    return both


def _positions(numbers: Sequence[int], count: int) -> list[int]:
    if not all(-count <= number < count for number in numbers):
        raise TypeError(
            f"grad: argnums is {numbers}, but the call has {count} positional argument(s)"
        )
    positions = [number % count for number in numbers]
    if len(set(positions)) < len(positions):
        raise ValueError(f"grad: argnums names an argument twice: {numbers}")
    return positions


def _input(name: str, item: Any, device: Device) -> Value:
    """Return a copy, so that other uses of the same array are not counted."""
    if not isinstance(item, _NUMERIC):
        raise TypeError(f"grad: {name} must be an array or a float, got {type(item).__name__}")
    value = to_value(item, device)
    _refuse_symbol(value)
    check_real(f"grad: {name}", value)
    is_scalar = value.kind in IMMUTABLE or not isinstance(item, Handle | np.ndarray)
    return dispatch.copy(value).with_kind(Kind.SCALAR if is_scalar else Kind.WRITABLE)


def _refuse_symbol(value: Value) -> None:
    if capture.is_symbol(value):
        raise TypeError("grad: a symbol cannot be differentiated; use nd.compile(nd.grad(f)).graph")


def _result(returned: Any, has_aux: bool, device: Device) -> Value:
    if has_aux and not (isinstance(returned, tuple | list) and len(returned) == 2):
        raise TypeError("grad: with has_aux, the function must return a pair (result, extra)")
    result = returned[0] if has_aux else returned
    if not isinstance(result, _NUMERIC):
        raise TypeError(
            f"grad: the function must return a scalar, got {type(result).__name__}; "
            "to return more, pass has_aux=True"
        )
    value = to_value(result, device)
    _refuse_symbol(value)
    if value.shape:
        raise TypeError(
            f"grad: the function must return a scalar, got shape {value.shape}; sum it first"
        )
    check_real("grad: the function's result", value)
    return value if value.shape == () else wrap(value).reshape(())._value


def _pull(result: Value, sources: Sequence[Use], start: int) -> list[Total]:
    """Go back to `sources`. If a recording around this one is on, it records that too."""
    head = use_of(result)
    goals = {source.node for source in sources}
    walk = Pass(behind([head.node] if head else [], since=start), goals.__contains__)
    walk.add(head, constant(1, result.dtype, result.device).with_kind(Kind.SCALAR))
    walk.run(release=capture.taping.get() is None)
    return list(map(walk.total, sources))


def _gradient(total: Total, argument: Value) -> NDArray:
    """Return an array with memory of its own, and with the argument's type."""
    if argument.stype == DENSE:
        value = total.buffer()
    elif total.value is None:
        value = zeros_like(argument, argument.stype)
    else:
        value = wrap(total.share()).tostype(argument.stype)._value
    return wrap(fit(wrap(value), total.outline, Saved.get).with_kind(argument.kind))


def _leave(item: Any) -> Any:
    """Return a result of the function, which only a recording around this one still follows."""
    return item.copy() if isinstance(item, NDArray) else item

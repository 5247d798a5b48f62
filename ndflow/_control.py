"""`foreach`, `while_loop` and `cond`: between users' nested values and the ops' flat lists."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ndflow._convert import NUMBER_TYPES, Handle, device_of, to_value
from ndflow._ndarray import wrap
from ndflow._trees import leaves, matching_leaves, rebuild
from ndflow.engine._site import user_site
from ndflow.ops.control import calls
from ndflow.ops.control.binding import SignatureError
from ndflow.ops.control.kernels import check_limit
from ndflow.ops.dispatch import Operand
from ndflow.ops.shapes import may_be_one_element
from ndflow.ops.values import Value
from ndflow.storage.device import Device


def foreach(
    body: Callable[[Any, Any], tuple[Any, Any]], data: Any, init_states: Any
) -> tuple[Any, Any]:
    """Loop over `data` along axis 0, and return `(stacked_outputs, final_states)` at once.

    `body(slice_of_data, states)` returns `(step_output, new_states)`. It is called on
    placeholders, to capture it. Each value may be an array, or lists, tuples and dicts of them.
    """
    sequences, states = leaves(data, "data"), leaves(init_states, "states")
    if not sequences:
        raise ValueError("foreach: data must hold at least one array")
    loop = _Loop(
        "foreach", body, init_states, "states", device_of([*sequences.values(), *states.values()])
    )

    def step(parameters: Sequence[Value]) -> list[Operand]:
        return loop.flatten(body(*_nest([data, init_states], parameters)))

    results = calls.foreach(step, loop.operands(sequences), loop.operands(states), loop.form)
    return loop.nest(results)


def while_loop(
    cond: Callable[..., Any],
    func: Callable[..., tuple[Any, Any]],
    loop_vars: Any,
    max_iterations: Any = None,
) -> tuple[Any, Any]:
    """Loop while `cond(*loop_vars)` holds, and return `(stacked_outputs, loop_vars)` at once.

    `func(*loop_vars)` returns `(step_output, new_loop_vars)`; their extents may change from step
    to step. The outputs have one row for each step that ran. Both functions are called on
    placeholders, to capture them. A bare array or dict is passed as one argument.
    """
    variables = leaves(loop_vars, "loop_vars")
    if not variables:
        raise ValueError("while_loop: loop_vars must hold at least one value")
    _check_callable("while_loop", "cond", cond)
    loop = _Loop("while_loop", func, loop_vars, "loop_vars", device_of(variables.values()))

    def arguments(parameters: Sequence[Value]) -> Any:
        nested = _nest(loop_vars, parameters)
        return nested if isinstance(loop_vars, list | tuple) else [nested]

    def test(parameters: Sequence[Value]) -> list[Operand]:
        return loop.operands({"the result of cond": cond(*arguments(parameters))})

    def step(parameters: Sequence[Value]) -> list[Operand]:
        return loop.flatten(func(*arguments(parameters)))

    limit = _limit(max_iterations, loop.device)
    return loop.nest(calls.while_loop(test, step, loop.operands(variables), limit, loop.form))


def cond(pred: Any, then_func: Callable[[], Any], else_func: Callable[[], Any]) -> Any:
    """Return, at once, the result of `then_func()` if `pred` holds and else of `else_func()`.

    Both are called, to capture them, but only the chosen one's operations run. Their results
    must agree in structure, dtype and rank.
    """
    _check_callable("cond", "then_func", then_func)
    _check_callable("cond", "else_func", else_func)
    device = device_of([pred])
    model: Any = None

    def first(parameters: Sequence[Value]) -> list[Operand]:
        nonlocal model
        model = then_func()
        return _operands("cond", leaves(model, "result"), device)

    def second(parameters: Sequence[Value]) -> list[Operand]:
        rule = "cond: else_func must return the same structure as then_func"
        return _operands("cond", matching_leaves(else_func(), model, "result", rule), device)

    (predicate,) = _operands("cond", {"pred": pred}, device)
    results = calls.cond(
        predicate, [first, second], lambda: list(leaves(model, "result")), user_site()
    )
    return _nest(model, results)


class _Loop:
    """The structure of a loop's step outputs and variables."""

    def __init__(self, op: str, body: Any, variables: Any, name: str, device: Device) -> None:
        _check_callable(op, "the body", body)
        self.device = device
        self._op = op
        self._name = name
        self._variables = variables
        self._outputs: Any = None

    def operands(self, items: dict[str, Any]) -> list[Operand]:
        return _operands(self._op, items, self.device)

    def flatten(self, returned: Any) -> list[Operand]:
        """Check what the body returned, and give its outputs and then its variables."""
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            found = (
                f"{len(returned)} values"
                if isinstance(returned, tuple | list)
                else type(returned).__name__
            )
            raise SignatureError(
                f"{self._op}: the body must return the pair (step_output, new_{self._name}), got "
                f"{found}; with nothing to emit, return None as the step output"
            )
        self._outputs, following = returned
        rule = f"{self._op}: the body must return {self._name} in the structure that it was given"
        variables = matching_leaves(following, self._variables, self._name, rule)
        return self.operands({**leaves(self._outputs, "step_output"), **variables})

    @property
    def form(self) -> calls.Form:
        return calls.Form(self._names, user_site())

    def _names(self) -> list[str]:
        return [*leaves(self._outputs, "step_output"), *leaves(self._variables, self._name)]

    def nest(self, results: Sequence[Value]) -> tuple[Any, Any]:
        outputs, variables = _nest([self._outputs, self._variables], results)
        return outputs, variables


def _nest(model: Any, values: Iterable[Value]) -> Any:
    return rebuild(model, map(wrap, values))


def _operands(op: str, items: dict[str, Any], device: Device) -> list[Operand]:
    for name, item in items.items():
        if not isinstance(item, (Handle, np.ndarray, np.generic, *NUMBER_TYPES)):
            raise TypeError(f"{op}: {name} must be an array or a number, got {type(item).__name__}")
    return [
        item if type(item) in NUMBER_TYPES else to_value(item, device) for item in items.values()
    ]


def _check_callable(op: str, name: str, function: Any) -> None:
    if not callable(function):
        raise TypeError(
            f"{op}: {name} must be a function, such as a lambda, got {type(function).__name__}"
        )


def _limit(limit: Any, device: Device) -> Value | None:
    if limit is None:
        return None
    if not isinstance(limit, Handle):
        # No loop gets anywhere near 2**62 steps, and a Python int may be larger than any dtype.
        number = min(limit, 2**62) if type(limit) is int else limit
        return to_value(min(check_limit(np.asarray(number)), 2**62), device)
    shape, dtype, *_ = limit._value.type
    if (dtype is not None and dtype.kind not in "iuf") or not may_be_one_element(shape):
        raise ValueError(
            f"while_loop: max_iterations must be one whole number, got {dtype} of shape {shape}"
        )
    return limit._value

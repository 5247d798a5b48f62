"""What an op's gradient is.

A rule computes with users' arrays and public ops, so its work is asynchronous, and can itself be
captured and differentiated. It only returns values: the backward pass does the adding up. It must
not wait, so it never asks for a `shape` that may be unknown.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias

# An `NDArray`. That class is built on this package, which so cannot name it.
Array: TypeAlias = Any


class _Namespace:
    def __getattr__(self, name: str) -> Any:
        return getattr(sys.modules["ndflow"], name)


# The public functions, for use in rules. A private op is called as `first._apply(op, *others)`.
nd = _Namespace()


class Pull(NamedTuple):
    """What a rule is given. Late integers are not among the inputs, but in the attributes."""

    # By output. Zeros stand in for those that nothing used. For a write op, that of its target.
    grads: Sequence[Array]
    # None, unless kept for one of the wanted inputs.
    inputs: Sequence[Array]
    outputs: Sequence[Array]
    attributes: dict[str, Any]
    wanted: Sequence[bool]
    # Returns zeros with the type of the input at a position. On a GPU they must not be read.
    like: Callable[[int], Array]


class Scattered(NamedTuple):
    """A gradient that is zero but for `values`, added at `key`. It costs only what it holds."""

    values: Array
    key: tuple[Any, ...]  # as in `families.indexing`, with arrays for late integers
    indices: Sequence[Array]


class Gradient(NamedTuple):
    # Returns a gradient for each input, of that input's shape and any float dtype. None is zero.
    pull: Callable[[Pull], Sequence[Array | Scattered | None]]
    # `keeps(position, inputs, outputs)` takes an input's position and the two counts. It gives the
    # values that this input's gradient reads, as positions among the inputs and then the outputs.
    keeps: Callable[[int, int, int], Iterable[int]]


# For an op whose results do not change with small changes to its inputs.
CONSTANT = Gradient(lambda pull: [None] * len(pull.wanted), lambda *counts: ())


def refusal(reason: str) -> Gradient:
    """Make the rule of an op through which no gradient can pass."""

    def refuse(pull: Pull) -> NoReturn:
        raise NotImplementedError(reason)

    return Gradient(refuse, lambda *counts: ())


THROUGH_COMPLEX = refusal("gradients do not flow through complex numbers")


_INPUTS = "a", "b", "c"


def partials(
    *functions: Callable[..., Array | Scattered] | None,
    fit: Callable[[Array, Array], Array] | None = None,
) -> Gradient:
    """Make the gradient of an op with one result from a function for each input. None is zero.

    A function's parameters name what it needs, and only that is kept: `g` is the result's
    gradient, `y` the result, `a`, `b` and `c` are the inputs, `like` is `Pull.like` for its own
    input, and any other name is an attribute. `fit(gradient, like)` is applied to what it returns.
    """
    needs = [
        function.__code__.co_varnames[: function.__code__.co_argcount] if function else ()
        for function in functions
    ]

    def argument(given: Pull, position: int, name: str) -> Any:
        if name == "g":
            return given.grads[0]
        if name in _INPUTS:
            return given.inputs[_INPUTS.index(name)]
        if name == "y":
            return given.outputs[0]
        return given.like(position) if name == "like" else given.attributes[name]

    def partial(given: Pull, position: int) -> Any:
        function = functions[position]
        if function is None or not given.wanted[position]:
            return None
        result = function(*[argument(given, position, name) for name in needs[position]])
        return fit(result, given.like(position)) if fit else result

    def keeps(position: int, inputs: int, outputs: int) -> list[int]:
        names = enumerate((*_INPUTS[:inputs], "y"))
        return [place for place, name in names if name in needs[position]]

    return Gradient(lambda given: [partial(given, i) for i in range(len(functions))], keeps)


def keeps_nothing(position: int, inputs: int, outputs: int) -> Iterable[int]:
    return ()


def keeps_inputs(position: int, inputs: int, outputs: int) -> Iterable[int]:
    return range(inputs)


# For an op whose result is its one input, converted or moved.
IDENTITY = partials(lambda g: g)

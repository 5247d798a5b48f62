"""What an op's gradient is.

A rule computes with users' arrays and public ops, so its work is asynchronous, and can itself be
captured and differentiated. It only returns values: the backward pass does the adding up. It must
not wait, so it never asks for a `shape` that may be unknown.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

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
    # Returns read-only zeros with the shape, dtype and device of the input at a position.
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

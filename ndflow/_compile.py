"""`compile`: from users' nested arguments to a captured function for each signature.

Invariant: there is no lock. Threads that miss the cache together each capture, and one is kept.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from types import MethodType
from typing import Any, NamedTuple

import numpy as np

from ndflow._convert import NUMBER_TYPES, Handle, device_of, to_value
from ndflow._graph import Graph
from ndflow._names import Names
from ndflow._ndarray import wrap
from ndflow._trees import leaves, rebuild, structure
from ndflow.engine._site import user_site
from ndflow.ops import capture, dispatch
from ndflow.ops.control.binding import Signature
from ndflow.ops.control.compiled import CapturedFunction
from ndflow.ops.values import Kind, Value
from ndflow.storage.device import Device, choose_device

_MOST_SIGNATURES = 64
_ARRAYS = Handle, np.ndarray, np.generic
_INPUT = object()  # In place of a leaf that is given, or computed, at run time.


def compile(fn: Callable[..., Any]) -> Compiled:
    """Return a function that captures `fn` once per signature, and runs it as one operation.

    Arguments and results may be nested lists, tuples and dicts. Arrays and floats are run-time
    inputs. Any other argument is part of the signature.
    """
    if not callable(fn):
        raise TypeError(f"compile: fn must be a function, got {type(fn).__name__}")
    return Compiled(fn)


class _Arguments:
    """One call's arguments, taken apart."""

    def __init__(self, positional: tuple[Any, ...], named: dict[str, Any]) -> None:
        self.tree = positional, named
        items = leaves(self.tree, "")
        self.device = device_of(items.values())
        self.values: list[Value] = []
        self.statics: list[Any] = []
        for item in items.values():
            is_input = isinstance(item, _ARRAYS) or type(item) in (float, complex)
            self.statics.append(_INPUT if is_input else item)
            if is_input:
                self.values.append(_to_input(item, self.device))

    def signatures(self) -> tuple[Signature, ...]:
        return tuple(Signature(value.type, value.kind) for value in self.values)

    def key(self) -> tuple[object, ...]:
        statics = tuple((type(item), item) for item in self.statics)  # True is not 1.
        for kind, item in statics:
            if not isinstance(item, Hashable):
                raise TypeError(
                    f"compile: an argument of type {kind.__name__} is neither an array nor "
                    "hashable; pass its arrays in a list, a tuple or a dict"
                )
        return structure(self.tree), statics, self.signatures(), self.device, choose_device(None)


class _Entry(NamedTuple):
    function: CapturedFunction
    model: Any  # the result, with `_INPUT` for each array
    names: Names


class Compiled:
    """What `compile` returns."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn = fn
        self._slot: Any = functools.lru_cache(_MOST_SIGNATURES)(lambda key: [None])

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        if dispatch.is_capturing():  # It becomes part of the function around it.
            return self._fn(*positional, **named)
        arguments = _Arguments(positional, named)
        if capture.current(arguments.values) is None:
            entry, views = self._entry(arguments), dispatch.as_views(arguments.values)
            if entry.function.suits(views):
                return _fill(entry.model, entry.function(views))
        return self._fn(*positional, **named)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def graph(self, /, *positional: Any, **named: Any) -> Graph:
        """Return the graph for these arguments, without running it.

        Its inputs are named after the parameters, as in `x` and `weights['bias']`.
        """
        capture.refuse("compiled.graph", "call it outside")
        function = self._entry(_Arguments(positional, named)).function
        labels = _labels(self._fn, len(positional))
        trees = *zip(labels, positional, strict=True), *named.items()
        items = {path: leaf for name, tree in trees for path, leaf in leaves(tree, name).items()}
        statics = _Arguments(positional, named).statics
        inputs = [path for path, item in zip(items, statics, strict=True) if item is _INPUT]
        return Graph._of(function.program(inputs))

    def _entry(self, arguments: _Arguments) -> _Entry:
        key = arguments.key()
        entry: _Entry | None = self._slot(key)[0]
        if entry is not None and entry.names.have_changed():
            self._slot.cache_clear()  # The others would only keep the old arrays alive.
            entry = None
        if entry is None:
            entry = self._slot(key)[0] = self._capture(arguments)
        return entry

    def _capture(self, arguments: _Arguments) -> _Entry:
        model: Any = None

        def flat(parameters: Sequence[Value]) -> list[Value]:
            nonlocal model
            positional, named = _fill(rebuild(arguments.tree, iter(arguments.statics)), parameters)
            returned = self._fn(*positional, **named)
            items = leaves(returned, "result")
            for name, item in items.items():
                if not isinstance(item, (*_ARRAYS, *NUMBER_TYPES, str)):
                    raise TypeError(
                        f"compile: {name} must be an array, a number or a string, or lists, tuples "
                        f"and dicts of them, got {type(item).__name__}"
                    )
            marks = (_INPUT if isinstance(item, _ARRAYS) else item for item in items.values())
            model = rebuild(returned, marks)
            return [to_value(x, arguments.device) for x in items.values() if isinstance(x, _ARRAYS)]

        function = CapturedFunction(flat, arguments.signatures(), user_site(), arguments.device)
        return _Entry(function, model, Names(self._fn))


def _to_input(item: Any, device: Device) -> Value:
    if type(item) in NUMBER_TYPES:
        return dispatch.as_value(item, device)
    value = to_value(item, device)
    if isinstance(item, Handle):
        return value
    # A write to the copy of a NumPy array would be lost.
    return value.with_kind(Kind.SCALAR if isinstance(item, np.generic) else Kind.READ_ONLY)


def _fill(model: Any, values: Sequence[Value]) -> Any:
    arrays = map(wrap, values)
    return rebuild(model, (next(arrays) if x is _INPUT else x for x in leaves(model, "").values()))


def _labels(fn: Callable[..., Any], count: int) -> list[str]:
    """Return the names of a function's first positional parameters."""
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except ValueError:
        parameters = []
    names = [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    rest = next((x.name for x in parameters if x.kind is x.VAR_POSITIONAL), "arguments")
    return [*names, *(f"{rest}[{number}]" for number in range(count))][:count]

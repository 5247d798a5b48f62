"""The closure cells and globals that a function names, so that a rebinding can be noticed."""

from __future__ import annotations

import dis
import functools
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

_UNBOUND = object()
_PLAIN = bool, int, float, complex, str


class Names:
    """What they are bound to now. Those of the functions that it names count too, if these are
    from its own module or from a closure, as is the function that a wrapper calls."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._bindings: list[tuple[Callable[[], object], object]] = []
        seen: set[FunctionType] = set()
        frontier = [_plain_function(function)]
        while frontier:
            current = frontier.pop()
            if current is None or current in seen:
                continue
            seen.add(current)
            for cell in current.__closure__ or ():
                frontier.append(self._add(functools.partial(_contents, cell)))
            namespace = current.__globals__
            if not _is_ours(current):
                for name in _global_names(current.__code__):
                    named = self._add(functools.partial(namespace.get, name, _UNBOUND))
                    if named and (named.__globals__ is namespace or _is_ours(named)):
                        frontier.append(named)

    def have_changed(self) -> bool:
        for read, before in self._bindings:
            now = read()
            if now is not before and not (type(now) in _PLAIN and repr(now) == repr(before)):
                return True
        return False

    def _add(self, read: Callable[[], object]) -> FunctionType | None:
        value = read()
        self._bindings.append((read, value))
        return _plain_function(value)


def _is_ours(function: FunctionType) -> bool:
    return str(function.__globals__.get("__name__")).startswith("ndflow.")


def _plain_function(value: object) -> FunctionType | None:
    while not isinstance(value, FunctionType):
        if isinstance(value, MethodType):
            value = value.__func__
        elif isinstance(value, functools.partial):
            value = value.func
        elif callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):
            value = vars(value)["__wrapped__"]
        elif callable(value) and isinstance(type(value).__call__, FunctionType):
            value = type(value).__call__
        else:
            return None
    return value


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNBOUND


def _global_names(code: CodeType) -> Iterator[str]:
    """Not `co_names`, which has attributes too."""
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)

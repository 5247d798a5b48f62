"""The closure cells and globals that a function names, so that a rebinding can be noticed."""

from __future__ import annotations

import dis
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType
from typing import NamedTuple

_UNBOUND = object()
_PLAIN = bool, int, float, complex, str


class Name(NamedTuple):
    text: str
    read: Callable[[], object]
    write: Callable[[object], None]


# While `compile` captures: the attributes that the function reads, and that count as its names.
noted: ContextVar[list[Name] | None] = ContextVar("ndflow.noted", default=None)


def note_attribute(owner: object, text: str) -> None:
    if (names := noted.get()) is not None:
        read, write = partial(getattr, owner, text, None), partial(setattr, owner, text)
        names.append(Name(text, read, write))


class Names:
    """What the names of some functions are bound to now.

    Those of the functions that they name count too, if these are from the same module or from a
    closure, as is the function that a wrapper calls.
    """

    def __init__(self, roots: Iterable[object], others: Iterable[Name] = ()) -> None:
        self._bindings: list[tuple[Name, object]] = [(name, name.read()) for name in others]
        seen: set[FunctionType] = set()
        frontier = [function for root in roots for function in _functions_in(root)]
        while frontier:
            current = frontier.pop()
            if current in seen:
                continue
            seen.add(current)
            code, namespace = current.__code__, current.__globals__
            for text, cell in zip(code.co_freevars, current.__closure__ or (), strict=True):
                write = partial(setattr, cell, "cell_contents")
                frontier += self._add(Name(text, partial(_contents, cell), write))
            for text in () if _is_ours(current) else _global_names(code):
                read = partial(namespace.get, text, _UNBOUND)
                named = self._add(Name(text, read, partial(namespace.__setitem__, text)))
                frontier += [x for x in named if x.__globals__ is namespace or _is_ours(x)]

    def changes(self) -> Iterator[tuple[Name, object]]:
        """Yield each name that has been rebound, with what it was bound to."""
        for name, before in self._bindings:
            now = name.read()
            if now is not before and not (type(now) in _PLAIN and repr(now) == repr(before)):
                yield name, before

    def _add(self, name: Name) -> list[FunctionType]:
        value = name.read()
        self._bindings.append((name, value))
        return list(_functions_in(value))


def _is_ours(function: FunctionType) -> bool:
    return str(function.__globals__.get("__name__")).startswith("ndflow.")


def _functions_in(value: object) -> Iterator[FunctionType]:
    """Yield the plain functions that a callable is made of."""
    if isinstance(value, FunctionType):
        yield value
    elif isinstance(value, MethodType):
        yield from _functions_in(value.__func__)
    elif isinstance(value, partial):
        for part in value.func, *value.args, *value.keywords.values():
            yield from _functions_in(part)
    elif callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):
        yield from _functions_in(vars(value)["__wrapped__"])
    elif callable(value) and isinstance(type(value).__call__, FunctionType):
        yield from _functions_in(type(value).__call__)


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

"""The closure cells and globals that a function names, so that a rebinding can be noticed."""

from __future__ import annotations

import dis
import itertools
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from ndflow._convert import Handle

_UNBOUND = object()
_MOST_MEMBERS = 5000  # A function may name a whole data set.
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

    def values(self) -> list[object]:
        return [value for _, value in self._bindings]

    def _add(self, name: Name) -> list[FunctionType]:
        value = name.read()
        self._bindings.append((name, value))
        return list(_functions_in(value))


def members_of(owners: Iterable[object]) -> Iterator[Name]:
    """Yield the attributes and items of some objects, and theirs in turn, the nearest first."""
    return itertools.islice(_members(owners), _MOST_MEMBERS)


def _members(owners: Iterable[object]) -> Iterator[Name]:
    frontier, seen = deque(owners), set()
    while frontier:
        owner = frontier.popleft()
        if id(owner) in seen or isinstance(
            owner, (*_PLAIN, type, ModuleType, FunctionType, Handle)
        ):
            continue
        seen.add(id(owner))
        if isinstance(owner, MethodType | tuple):
            frontier += owner[:_MOST_MEMBERS] if isinstance(owner, tuple) else [owner.__self__]
            continue
        table: Any = owner if isinstance(owner, dict | list) else getattr(owner, "__dict__", {})
        keys = range(len(table)) if isinstance(table, list) else table
        for key in list(itertools.islice(keys, _MOST_MEMBERS)):
            text = f"[{key!r}]" if table is owner else f".{key}"
            name = Name(text, partial(_item, table, key), partial(operator.setitem, table, key))
            frontier.append(name.read())
            yield name


def _item(table: Any, key: Any) -> object:
    if isinstance(table, list):
        return table[key] if key < len(table) else _UNBOUND
    return table.get(key, _UNBOUND)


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

"""Taking apart JSON that cannot be trusted, with errors that say where the fault is."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

Item = TypeVar("Item")

_NOUNS = {dict: "an object", list: "a list", str: "a string", int: "an integer"}


def expect(item: Any, kind: type[Item], what: str) -> Item:
    if type(item) is not kind:
        raise ValueError(f"{what} must be {_NOUNS[kind]}, got {reprlib.repr(item)}")
    return item


def expect_all(items: Any, kind: type[Item], what: str) -> tuple[Item, ...]:
    return tuple(expect(item, kind, f"each of {what}") for item in expect(items, list, what))


def fields(item: Any, what: str, /, *required: str, **optional: Any) -> list[Any]:
    """Return the fields of an object that has no others. `optional` gives defaults."""
    found = {**optional, **expect(item, dict, what)}
    names = [*required, *optional]
    for name in (*names, *found):
        if name not in found:
            raise ValueError(f"{what} has no field {name!r}")
        if name not in names:
            raise ValueError(f"{what} has an unknown field {reprlib.repr(name)}")
    return [found[name] for name in names]


@contextmanager
def within(place: str) -> Iterator[None]:
    """Put `place` before the message of an error."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise (TypeError if isinstance(error, TypeError) else ValueError)(
            f"{place}: {error}"
        ) from None

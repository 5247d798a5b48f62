"""Injected failures. Each has a number that tells which actor and which statement it is from."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ndflow as nd
from ndflow._stress import StressError
from ndflow._stress.oracle import Forecast
from ndflow.storage.pool import Buffer

# Above every label, and above every extent, so that a number is also an index out of bounds.
_STRIDE = 1_000_000


class Injected(Exception):
    """A failure that a program asks for."""


def number(actor: int, label: int) -> int:
    return (actor + 1) * _STRIDE + label


def number_of(error: BaseException) -> int | None:
    """Return the number of an injected failure, or None for any other error."""
    found = isinstance(error, Injected | IndexError) and re.search(r"\d{7,}", str(error))
    return int(found[0]) if found else None


def _fail_if_odd(source: Buffer, number: int) -> Buffer:
    if source.flat[0] % 2:
        raise Injected(number)
    return source


def _same_shape(inputs: list[Any], outputs: list[Any], number: int) -> tuple[list[Any], list[Any]]:
    return inputs, inputs


fail_if_odd = nd.register_op("fail_if_odd", _fail_if_odd, infer_shape=_same_shape)


class Reports:
    """The failures that anybody has been told of, by a read or by a wait for many operations."""

    def __init__(self) -> None:
        self._numbers: set[int] = set()

    def note(self, error: BaseException) -> None:
        """Note an injected failure, or a group of them. Raise any other error."""
        if isinstance(error, BaseExceptionGroup):
            for member in error.exceptions:
                self.note(member)
        elif (found := number_of(error)) is None:
            raise error
        else:
            self._numbers.add(found)

    @contextmanager
    def noting(self) -> Iterator[None]:
        try:
            yield
        except (Injected, IndexError, ExceptionGroup) as error:
            self.note(error)

    def check(self, forecasts: list[Forecast]) -> None:
        """Check that no failure was lost or made up, given each actor's forecast."""
        possible, due = set(), set()
        for actor, forecast in enumerate(forecasts):
            possible |= {number(actor, label) for label in forecast.failures}
            due |= {number(actor, label) for label in forecast.failures - forecast.excused}
        if lost := due - self._numbers:
            raise StressError(f"lost failure: nobody was told of {sorted(lost)}")
        if invented := self._numbers - possible:
            raise StressError(f"wrong failure: {sorted(invented)} should never have happened")

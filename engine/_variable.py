"""Variables, and accesses to them.

Invariant: the engine's lock guards every change to a variable. An operation may look for failures
in what it holds without the lock.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from ndflow.engine._failure import Failure
from ndflow.engine._ledger import Ledger
from ndflow.engine._regions import Box
from ndflow.engine._scope import Scope

if TYPE_CHECKING:
    from ndflow.engine._operation import Operation


class Progress(enum.Enum):
    """How far a write got."""

    DROPPED = enum.auto()  # It wrote nothing, and its inputs may not even be ready.
    UNTOUCHED = enum.auto()  # It wrote nothing.
    TOUCHED = enum.auto()
    OVERTAKEN = enum.auto()  # It succeeded, and any failure in its place is a later write's.


class Window(Protocol):
    """Where the elements of a part lie. It is only numbers, so a trace may keep it."""

    def bounds(self, extents: tuple[int, ...], /) -> Box: ...


# In a trace, a variable is known by the identity of its mark, which keeps nothing alive. That is
# [shape, dtype, name], each perhaps None: a list, since an object takes several times as long.
Mark: TypeAlias = list[Any]
# What a trace keeps of an access to all of a variable is just the mark. Of a part, it keeps the
# mark, the part's shape, its window with the variable's extents, and its coverage.
Claim: TypeAlias = Mark | tuple[Mark, Any, Window | None, Any, int]
# Of what is in its box, an access may touch all, only some, or just the shape.
ALL, SOME, SHAPE = range(3)


def mark_of(claim: Claim) -> Mark:
    return claim[0] if isinstance(claim, tuple) else claim


class Access(Protocol):
    """The part of a variable that an operation reads or writes."""

    @property
    def variable(self) -> Variable: ...

    @property
    def ledger(self) -> Ledger[Operation]:
        """The variable's."""

    @property
    def box(self) -> Box:
        """A region that holds the part, and perhaps more. It decides the order of operations."""

    def failure(self) -> Failure | None:
        """Return what a reader of exactly the part meets. Asked only if the variable has stains."""

    def record(self, failure: Failure | None, progress: Progress) -> None:
        """Replace whatever stuck to exactly the part by the outcome of a write."""

    def claim(self) -> Claim: ...


class Variable:
    """Something that operations read and write. It is also the access to all of itself."""

    __slots__ = ("_claim", "box", "home", "ledger", "name", "stains")

    coverage = ALL

    def __init__(self, home: Scope, name: str | None = None) -> None:
        self.home = home  # where it was made
        self.name = name
        self._claim: Claim | None = None
        self.box: Box = None
        self.ledger: Ledger[Operation] = Ledger()
        # What has failed, in a form that its accesses choose. None if nothing has.
        self.stains: Any = None

    @property
    def variable(self) -> Variable:
        return self

    def is_free(self, writing: bool) -> bool:
        """Tell whether a read or a write of all of it would meet no conflict and no failure."""
        return not (self.stains or (self.ledger and (writing or self.ledger.has_writer())))

    def failure(self) -> Failure | None:
        failure: Failure | None = self.stains
        return failure

    def record(self, failure: Failure | None, progress: Progress) -> None:
        self.stains = failure

    def claim(self) -> Claim:
        if self._claim is None:
            mark = [None, None, self.name]
            self._claim = mark if self.coverage == ALL else (mark, None, None, None, self.coverage)
        return self._claim


def failure_in(accesses: Iterable[Access]) -> Failure | None:
    """Return the first failure that a reader of `accesses` meets."""
    for access in accesses:
        if access.variable.stains and (failure := access.failure()):
            return failure
    return None

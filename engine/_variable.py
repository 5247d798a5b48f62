"""Variables, accesses to them, and the failures that stick to their elements.

Invariant: the scheduler's lock guards every change to a variable. `stains` is replaced, never
mutated, so an operation may look at the stains of what it holds without the lock.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple, Protocol

from ndflow.engine._failure import Failure
from ndflow.engine._ledger import Box, Ledger

if TYPE_CHECKING:
    from ndflow.engine._operation import Operation

# A set of elements is an int with one bit for each. This one has all bits set.
EVERYTHING = -1


class Access(Protocol):
    """The part of a variable that an operation reads or writes."""

    @property
    def variable(self) -> Variable: ...

    @property
    def box(self) -> Box:
        """A region that holds the part, and perhaps more. It decides the order of operations."""

    def elements(self) -> int:
        """Exactly the part, as a set of bits. Slow, and asked for only around failures."""

    def element_count(self) -> int:
        """How many elements the whole variable has. Asked for only after a successful write."""


class Stain(NamedTuple):
    elements: int
    failure: Failure


class Variable:
    """Something that operations read and write. It is also the access to all of itself."""

    __slots__ = ("ledger", "stains")

    box: Box = None

    def __init__(self) -> None:
        self.ledger: Ledger[Operation] = Ledger()
        self.stains: tuple[Stain, ...] = ()

    @property
    def variable(self) -> Variable:
        return self

    def is_free(self, writing: bool) -> bool:
        """Tell whether a read or a write of all of it would meet no conflict and no failure."""
        return not (self.stains or (self.ledger and self.ledger.conflicts(None, writing=writing)))

    def elements(self) -> int:
        return EVERYTHING

    def element_count(self) -> int:
        return 1


def failure_in(accesses: Iterable[Access]) -> Failure | None:
    """Return the first failure that a reader of `accesses` meets."""
    for access in accesses:
        stains = access.variable.stains
        if stains and stains[0].elements == EVERYTHING:
            return stains[0].failure
        elements = access.elements() if stains else 0
        for stain in stains:
            if stain.elements & elements:
                return stain.failure
    return None


def record_write(access: Access, failure: Failure | None) -> None:
    """Replace whatever stuck to the written elements by this write's outcome."""
    variable = access.variable
    if failure is None and not variable.stains:
        return
    written = access.elements()
    if not written:
        return
    spared = ~written
    if failure is None and spared:
        # Drop the bits past the last element, so that writing piece by piece ends a stain.
        spared &= (1 << access.element_count()) - 1
    left: dict[Failure, int] = {}
    for stain in variable.stains:
        left[stain.failure] = stain.elements & spared
    if failure is not None:
        left[failure] = left.get(failure, 0) | written
    variable.stains = tuple(Stain(bits, cause) for cause, bits in left.items() if bits)

"""Who reads and writes which regions of one variable, and so who must wait for whom."""

from __future__ import annotations

from typing import Generic, TypeAlias, TypeVar

# A half-open range of indices for each axis. None is the whole variable.
Box: TypeAlias = tuple[tuple[int, int], ...] | None

Claimant = TypeVar("Claimant")

# A new claim is compared with every region on record. Past this many, claims are recorded
# against the whole variable, which is always safe and bounds the cost of a push.
MAX_REGIONS = 256


def overlap(first: Box, second: Box) -> bool:
    if first is None or second is None:
        return True
    for (low, high), (other_low, other_high) in zip(first, second, strict=True):
        if low >= other_high or other_low >= high:
            return False
    return True


def contains(outer: Box, inner: Box) -> bool:
    if outer is None or inner is None:
        return outer is None
    pairs = zip(outer, inner, strict=True)
    return all(low <= start and stop <= high for (low, high), (start, stop) in pairs)


class _Entry(Generic[Claimant]):
    """The last writer of a region, and the readers since."""

    __slots__ = ("readers", "writer")

    def __init__(self, writer: Claimant | None) -> None:
        self.writer = writer
        self.readers: dict[Claimant, None] = {}


class Ledger(dict[Box, _Entry[Claimant]]):
    """The claims on one variable. Empty when there are none. The caller does the locking."""

    __slots__ = ()

    def fit(self, box: Box) -> Box:
        """Return the region under which a claim on `box` is recorded."""
        return box if len(self) < MAX_REGIONS or box in self else None

    def conflicts(self, box: Box, *, writing: bool) -> list[Claimant]:
        """Return the claimants that a new read or write of `box` must wait for."""
        found = []
        for region, entry in self.items():
            if (writing or entry.writer is not None) and overlap(box, region):
                if entry.writer is not None:
                    found.append(entry.writer)
                if writing:
                    found.extend(entry.readers)
        return found

    def add_reader(self, claimant: Claimant, box: Box) -> None:
        entry = self.get(box)
        if entry is None:
            entry = self[box] = _Entry(None)
        entry.readers[claimant] = None

    def add_writer(self, claimant: Claimant, box: Box) -> None:
        # The writer waits for the claims inside its box, so it can stand in for them.
        for region in [region for region in self if contains(box, region)]:
            del self[region]
        self[box] = _Entry(claimant)

    def remove(self, claimant: Claimant, box: Box) -> None:
        entry = self.get(box)
        if entry is None:
            return
        if entry.writer is claimant:
            entry.writer = None
        entry.readers.pop(claimant, None)
        if entry.writer is None and not entry.readers:
            del self[box]

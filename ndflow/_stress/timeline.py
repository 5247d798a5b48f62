"""Recording when each operation ran, and checking that conflicting ones kept their order.

A conflict is judged here by exact elements, with NumPy's solver, and owes nothing to the engine's
boxes or ledgers.

Invariant: the scheduler's lock guards the recorder, so its entries are in the order of the pushes.
"""

from __future__ import annotations

import functools
import random
import time
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, cast

import numpy as np

from ndflow._stress import StressError
from ndflow.engine._monitor import lock
from ndflow.engine._operation import Operation
from ndflow.engine._recorder import Event, Recorder, expanded
from ndflow.engine._scheduler import scheduler
from ndflow.engine._site import describe
from ndflow.engine._variable import Claim, mark_of
from ndflow.storage.layout import Layout
from ndflow.storage.pool import Buffer

# One byte for each element of the largest array. Only its addresses are used.
_ADDRESSES = np.empty(1 << 22, np.uint8)


class Use(NamedTuple):
    """One access of one operation. It keeps no array's memory alive."""

    variable: Hashable
    layout: Layout | None  # None is all of the variable.
    writes: bool
    event: Event


class _SlowEvent(Event):
    """Delays the worker just after an operation starts, and just before it ends."""

    def __setattr__(self, name: str, value: object) -> None:
        if name == "ended" and value:
            time.sleep(0.0002)
            value = time.perf_counter_ns()
        super().__setattr__(name, value)
        if name == "started" and value:
            time.sleep(0)


class Timeline(Recorder):
    def __init__(self, seed: int, delay_rate: float) -> None:
        super().__init__()
        self.record_to((deque(),))
        self._draw = random.Random(seed).random
        self._delay_rate = delay_rate

    def add(self, operation: Operation, is_blocked: bool) -> Event:
        kind = _SlowEvent if self._draw() < self._delay_rate else Event
        self.append(event := kind(operation, is_blocked))
        return event

    @functools.cached_property
    def events(self) -> list[Event]:
        """Read it once the recording has ended."""
        return [record for record in expanded(self.logs[0].copy()) if isinstance(record, Event)]

    @property
    def uses(self) -> list[Use]:
        return [
            Use(id(mark_of(claim)), _layout_of(claim), writes, event)
            for event in self.events
            for claims, writes in ((event.reads, False), (event.writes, True))
            for claim in claims
        ]

    @contextmanager
    def recording(self) -> Iterator[None]:
        with lock:
            before, scheduler.recorder = scheduler.recorder, self
        yield
        with lock:
            scheduler.recorder = before


def _layout_of(claim: Claim) -> Layout | None:
    return cast(Layout | None, claim[2]) if isinstance(claim, tuple) else None


def check_order(uses: Iterable[Use]) -> None:
    """Check that each use began after all conflicting uses that were pushed before it had ended."""
    # By variable: its reads or its writes, each with the latest end of any up to it.
    reads: dict[Hashable, list[tuple[int, Use]]] = defaultdict(list)
    writes: dict[Hashable, list[tuple[int, Use]]] = defaultdict(list)
    for use in uses:
        if not use.event.started:  # It was dropped, and touched nothing.
            continue
        _check_behind(writes[use.variable], use)
        if use.writes:
            _check_behind(reads[use.variable], use)
        history = (writes if use.writes else reads)[use.variable]
        history.append((max(use.event.finished, history[-1][0] if history else 0), use))


def _check_behind(history: list[tuple[int, Use]], use: Use) -> None:
    started = use.event.started
    for latest_end, earlier in reversed(history):
        if latest_end <= started:
            return
        if (
            earlier.event.finished > started
            and earlier.event is not use.event
            and np.shares_memory(_addresses(earlier.layout), _addresses(use.layout))
        ):
            how = "ran before" if use.event.finished <= earlier.event.started else "overlapped"
            raise StressError(f"broken order: {_describe(use)}\n{how} {_describe(earlier)}")


@functools.lru_cache(maxsize=1024)
def _addresses(layout: Layout | None) -> Buffer:
    if layout is None or 0 in layout.shape:
        return _ADDRESSES[: None if layout is None else 0]
    return np.ndarray(layout.shape, np.uint8, _ADDRESSES, layout.offset, layout.strides)


def _describe(use: Use) -> str:
    action = "write" if use.writes else "read"
    operation = describe(use.event.name, use.event.site)
    return f"a {action} of {use.layout or 'everything'} by {operation}"

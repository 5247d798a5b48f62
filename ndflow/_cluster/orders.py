"""Orders: how an actor follows the work of each command, which may be many operations.

Invariant: the engine's lock guards an order, as it does any scope.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from time import perf_counter_ns
from typing import Any

from ndflow.engine._failure import Failure
from ndflow.engine._handoff import Span
from ndflow.engine._operation import RUNNING, Operation, current_operation
from ndflow.engine._recorder import Event, Record, Recorder, Sample
from ndflow.engine._scheduler import scheduler
from ndflow.engine._scope import Scope, current_scope, root_scope
from ndflow.engine._site import Site
from ndflow.engine._variable import Access
from ndflow.storage.device import Device

# Of a long loop, a trace shows only the last operations.
_MOST_EVENTS = 10_000


class Order(Scope):
    """The scope of one command. It keeps failures for the driver, which reports them."""

    # The defaults are class attributes, which cost nothing to set.
    failure: Failure | None = None
    others: tuple[Failure, ...] = ()  # of the work that a user's function has pushed
    function_age: int | None = None
    value: Any = None  # for the driver
    is_awaited = is_dropped = False
    events: deque[Event] | None = None
    inline: Span | None = None

    def __init__(self) -> None:
        super().__init__(root_scope)

    def is_within(self, other: Scope) -> bool:
        """The driver has judged what a cancellation spares, so no array here counts as outside."""
        return other.is_dropped if isinstance(other, Order) else other is root_scope

    def keep(self, failure: Failure, age: int) -> None:
        if self.function_age in (None, age):
            self.failure = self.failure or failure
        elif failure not in self.others:
            self.others += (failure,)

    def cancel(self, is_dropped: bool) -> None:
        """The step that stops its loops, and drops it if the driver has."""
        self.cancelled = True
        self.is_dropped = self.leaving = is_dropped
        scheduler.judge(self)

    def is_unstarted(self) -> bool:
        return bool(self.operations) and all(x.state != RUNNING for x in self.operations)

    def spans(self) -> Iterator[Span]:
        if self.inline:
            yield self.inline
        for event in self.events or ():
            if event.spans:
                yield from event.spans
            elif event.thread and event.started:
                worker = event.thread.name.removeprefix("ndflow ").removeprefix("cpu(0) ")
                yield worker, event.started, event.ended or perf_counter_ns()


class OrderRecorder(Recorder):
    """Gives each order the times of its own operations, and keeps the samples of memory."""

    def __init__(self) -> None:
        super().__init__()
        self._samples: deque[Sample] = deque(maxlen=_MOST_EVENTS)

    def take_samples(self, device: Device) -> list[tuple[int, int]]:
        samples = [self._samples.popleft() for _ in range(len(self._samples))]
        return [(sample.time, sample.size) for sample in samples if sample.device == str(device)]

    def append(self, record: Record) -> None:
        if isinstance(record, Sample):
            self._samples.append(record)

    def add(self, operation: Operation, is_blocked: bool) -> Event:
        event, order = (
            Event(operation, is_blocked),
            (operation.scope or current_scope.get()).outside(),
        )
        if isinstance(order, Order):
            order.events = order.events or deque(maxlen=_MOST_EVENTS)
            order.events.append(event)
        return event

    def add_inline(
        self,
        name: str,
        site: Site | None,
        device: Hashable,
        started: int,
        reads: Sequence[Access],
        writes: Sequence[Access],
        depth: int = 1,
    ) -> int:
        ended = perf_counter_ns()
        if isinstance(order := current_scope.get(), Order) and current_operation.get() is None:
            order.inline = "inline", started, ended
        return ended

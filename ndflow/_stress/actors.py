"""Actors: each runs a program on ndflow, and holds it to the oracle's forecast.

Invariants:
- One thread at a time uses an actor. Its pushed functions use only what they close over.
- An actor opens its gate before it waits for anything, so no actors wait for each other in a ring.
"""

from __future__ import annotations

import random
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext, suppress
from functools import partial
from typing import Any, TypeAlias

import attrs
import numpy as np

import ndflow as nd
from ndflow._stress import StressError, failures, workloads
from ndflow._stress.commons import Commons
from ndflow._stress.courier import Courier, Gate
from ndflow._stress.failures import Injected, Reports
from ndflow._stress.hosts import Abandoned, Host
from ndflow._stress.oracle import Expected, Forecast
from ndflow._stress.results import compare_failure, compare_values
from ndflow.storage.device import Gpu, card_of, choose_device
from ndflow.storage.pool import Buffer

_FAILED_ELEMENTS_PROBED = 6


@attrs.frozen
class Stage:
    """What the actors of a round have in common."""

    commons: Commons
    courier: Courier
    reports: Reports
    take_turn: Callable[[], None]
    gates: bool  # Without them, `hold` lets go at once.


class Counter(nd.engine.Var):
    """A `Var`, with the number that it stands for."""

    def __init__(self) -> None:
        super().__init__()
        self.buffer = np.zeros(1, np.int64)


Item: TypeAlias = nd.NDArray | Counter


class Actor:
    """The `io` of a program on ndflow."""

    def __init__(self, index: int, seed: int, host: Host, stage: Stage, forecast: Forecast) -> None:
        self._number = partial(failures.number, index)
        self._chance = random.Random(f"{seed} {index}")
        self._host = host
        self._stage = stage
        self._checks = iter(forecast.checks)
        self._refusals = iter(forecast.refusals)
        self._gate: Gate | None = None
        self._endless: list[nd.NDArray] = []

    def data(self, seed: int, shape: tuple[int, ...]) -> nd.NDArray:
        return nd.array(workloads.data(seed, shape))

    def variable(self) -> Counter:
        return Counter()

    # Pushed functions.

    def push(
        self,
        reads: list[Item],
        writes: list[Item],
        salt: int,
        manner: str = "plain",
        fails: bool = False,
    ) -> None:
        """Push a function that stirs `reads` into `writes`, and then perhaps raises."""
        counters = [item.buffer if isinstance(item, Counter) else None for item in reads + writes]
        split, number, courier = len(reads), self._number(salt), self._stage.courier

        def stir(*lent: Buffer) -> None:
            arrays = iter(lent)
            buffers = [next(arrays) if counter is None else counter for counter in counters]
            amount = workloads.digest(buffers[:split], salt)
            if manner == "nested":  # A function may use ndflow, and wait for it.
                inner = nd.array(amount)
                nd.push(np.sum, writes=[inner])
                amount = inner.item()
            workloads.stir(buffers[split:], amount)
            if fails:
                raise Injected(number)

        def stir_elsewhere(*arguments: Any) -> None:
            device = choose_device(None)
            stream = card_of(device).compute if isinstance(device, Gpu) else nullcontext()

            def stir_on_stream(*lent: Buffer) -> None:
                with stream:
                    stir(*lent)

            courier.send(partial(_call_and_report, stir_on_stream, *arguments))

        priority = self._chance.choice([0, 0, 0, 1, -1])
        if manner == "async":
            nd.push_async(stir_elsewhere, reads, writes, priority=priority)
        else:
            nd.push(stir, reads, writes, priority=priority)

    def hold(self, reads: list[Item], writes: list[Item]) -> None:
        """Keep items busy until `release`, so that work queues up behind them."""
        self._gate = self._gate or Gate()
        nd.push_async(self._gate.arrive, reads, writes, name="gate")
        if not self._stage.gates:
            self.release()

    def release(self) -> None:
        if self._gate:
            self._stage.courier.send(self._gate.open)
            self._gate = None

    # Failures.

    def misindex(self, target: nd.NDArray, label: int) -> None:
        target[nd.array([0, self._number(label)])] = 0

    def fail_if_odd(self, source: nd.NDArray, label: int) -> Any:
        return failures.fail_if_odd(source, number=self._number(label))

    def clear(self, *items: Item) -> None:
        for item in items:
            with self._stage.reports.noting():  # It raises what stays failed, if it knows yet.
                item.clear_error()

    # Shared state.

    def take_turn(self) -> None:
        self._stage.take_turn()

    def count(self) -> None:
        self._stage.commons.count(self._chance)

    def paint(self) -> None:
        self._stage.commons.paint(self._chance)

    async def inspect_commons(self) -> None:
        self.release()
        await self._stage.commons.inspect(self._host, self._chance)

    # Waits.

    async def pause(self) -> None:
        self.release()
        if self._chance.random() < 0.2:
            with self._stage.reports.noting():
                await self._host.drain()
        await self._host.throttle()
        await self._host.sleep(self._chance.choice([0, 0.0001, 0.002]))

    async def borrow(self, reads: list[nd.NDArray], writes: list[nd.NDArray], salt: int) -> None:
        """Like `push`, but in an `access` block, which an exception may end."""
        self.release()
        refusal, found = next(self._refusals), None
        try:
            async with self._host.enter(nd.access(reads=reads, writes=writes)) as buffers:
                amount = workloads.digest(buffers[: len(reads)], salt)
                await self._host.sleep(0)
                workloads.stir(buffers[len(reads) :], amount)
                if salt % 3 == 0:
                    raise Abandoned
        except Abandoned:
            pass
        except (Injected, IndexError) as error:
            if not refusal:
                raise
            self._stage.reports.note(found := error)
        if refusal:
            compare_failure(found, self._number(refusal))

    async def check(self, *items: Item, may_be_dropped: bool = False) -> None:
        self.release()
        for item in items:
            expected, found = next(self._checks), await self._read(item)
            if may_be_dropped and isinstance(found, nd.Cancelled):
                continue
            if not expected.raised:
                compare_values(found, expected.values)
                continue
            compare_failure(found, self._number(expected.raised))
            if isinstance(item, nd.NDArray) and item.ndim and not may_be_dropped:
                await self._check_elements(item, expected)

    async def _check_elements(self, array: nd.NDArray, expected: Expected) -> None:
        """Check all the good elements of an array that has failed, and a sample of the others."""
        good = np.nonzero(expected.labels == 0)
        if good[0].size:
            compare_values(await self._read(array[good]), expected.values[good])
        failed = np.argwhere(expected.labels)
        for _ in range(min(len(failed), _FAILED_ELEMENTS_PROBED)):
            index = tuple(failed[self._chance.randrange(len(failed))].tolist())
            found = await self._read(array[(*index, ...)])
            compare_failure(found, self._number(int(expected.labels[index])))

    async def _read(self, item: Item) -> Buffer | Exception:
        try:
            if isinstance(item, nd.NDArray):
                return await self._host.read(item)
            await self._host.wait(item)
        except nd.Cancelled as error:
            return error
        except (Injected, IndexError) as error:
            self._stage.reports.note(error)
            return error
        return item.buffer

    # Scopes.

    @asynccontextmanager
    async def scope(self, ending: str) -> AsyncIterator[Any]:
        """Open a scope that ends normally, or is cancelled in one of four ways."""
        ran = threading.Event()
        with self._stage.reports.noting(), suppress(Abandoned):
            async with self._host.deadline() as expire, self._host.enter(nd.scope()) as scope:
                yield scope
                if ending == "normal":
                    nd.push(ran.set, name="last in scope")
                elif ending == "remote":
                    self._stage.courier.send(scope.cancel)
                self.release()
                if ending == "raise":
                    raise Abandoned
                if ending == "timeout":
                    await expire()
        if ending == "normal" and not ran.is_set():
            raise StressError("early exit: a scope was left before its work had run")
        while self._endless:
            if not isinstance(found := await self._read(self._endless.pop()), nd.Cancelled):
                raise StressError(f"wrong result: an endless loop gave {found!r}")

    def cancel(self, scope: Any) -> None:
        scope.cancel()

    def spin(self) -> None:
        """Start a loop that only the cancellation of its scope can end."""
        self._endless.append(nd.while_loop(lambda i: i >= 0, lambda i: (None, i + 1), 0)[1])


def _call_and_report(function: Callable[..., None], *arguments: Any) -> None:
    *buffers, done = arguments
    try:
        function(*buffers)
    except Injected as error:
        done(error)
    else:
        done()

"""Runs a program on the model, and notes what each of its checks must find on ndflow."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import attrs
import numpy as np

from ndflow._stress import workloads
from ndflow._stress.model import Array, Model, first_failure
from ndflow._stress.writer import Program
from ndflow.storage.pool import Buffer


@attrs.frozen
class Expected:
    values: Buffer
    labels: Buffer  # of each element's failure, or 0
    raised: int  # the label that a read of all of it raises, or 0

    @staticmethod
    def of(array: Array) -> Expected:
        return Expected(np.array(array.values), np.abs(array.marks), array.failure())


@attrs.define
class Forecast:
    """How a function of a program must go."""

    checks: list[Expected] = attrs.Factory(list)
    refusals: list[int] = attrs.Factory(list)  # for each `access`: the label it raises, or 0
    failures: set[int] = attrs.Factory(set)
    # Those of them that nobody need be told of: they were cleared, or may have been dropped.
    excused: set[int] = attrs.Factory(set)


def forecast(program: Program) -> tuple[Forecast, Forecast]:
    """Return the forecasts for `solo` and for `relay`."""
    solo, relay = Oracle(), Oracle()
    workloads.run_to_end(program.solo(solo.model, solo))
    results: list[Array] = []
    for _ in program.relay(relay.model, relay, results):
        pass
    workloads.run_to_end(relay.check(*results))
    return solo.forecast, relay.forecast


class _Variable(Array):
    """A `Var`, and the number that it stands for."""

    def clear_error(self) -> None:
        self.marks[...] = 0


class Oracle:
    """The `io` of a program on the model. `Actor` says what the methods mean."""

    def __init__(self) -> None:
        self.model = Model()
        self.forecast = Forecast()
        self._cancelled_scopes = 0

    def data(self, seed: int, shape: tuple[int, ...]) -> Array:
        return self.model.array(workloads.data(seed, shape))

    def variable(self) -> Array:
        return _Variable(self.model, np.zeros(1, np.int64), np.zeros(1, np.int32))

    def push(
        self,
        reads: list[Array],
        writes: list[Array],
        salt: int,
        manner: str = "plain",
        fails: bool = False,
    ) -> None:
        if self.hold(reads, writes):
            self._stir(reads, writes, salt)
            if fails:
                # Every `Var` is made outside all scopes.
                self._arise(salt, spared=isinstance(writes[0], _Variable))
                for item in writes:
                    item.fail(salt, lost=True)

    def hold(self, reads: list[Array], writes: list[Array]) -> bool:
        """Tell whether a pushed function starts. If not, fail what it writes."""
        if label := first_failure(reads + writes):
            for item in writes:
                item.fail(label)
        return not label

    def misindex(self, target: Array, label: int) -> None:
        self.model.fail_write(target, self._arise(label))

    def fail_if_odd(self, source: Array, label: int) -> Array:
        if source.failure() or source.values.flat[0] % 2 == 0:
            return source.copy()
        return self.model.array(source.values.copy(), self._arise(label))

    def clear(self, *items: Array) -> None:
        for item in items:
            self.forecast.excused.update(np.abs(item.marks[item.marks != 0]).tolist())
            item.clear_error()

    async def check(self, *items: Array, may_be_dropped: bool = False) -> None:
        self.forecast.checks += map(Expected.of, items)

    async def borrow(self, reads: list[Array], writes: list[Array], salt: int) -> None:
        self.forecast.refusals.append(label := first_failure(reads + writes))
        if not label:
            self._stir(reads, writes, salt)

    @asynccontextmanager
    async def scope(self, ending: str) -> AsyncIterator[None]:
        self._cancelled_scopes += ending != "normal"
        yield
        self._cancelled_scopes -= ending != "normal"

    def _ignore(self, *arguments: Any) -> None:
        """These change nothing that the program itself can see."""

    async def _skip(self) -> None:
        """Nor do these."""

    release = cancel = spin = take_turn = count = paint = _ignore
    pause = inspect_commons = _skip

    def _stir(self, reads: list[Array], writes: list[Array], salt: int) -> None:
        amount = workloads.digest([item.values for item in reads], salt)
        workloads.stir([item.values for item in writes], amount)

    def _arise(self, label: int, *, spared: bool = False) -> int:
        if self.model.rehearsed is None:
            self.forecast.failures.add(label)
            if self._cancelled_scopes and not spared:
                self.forecast.excused.add(label)
        return label

"""State on which the actors race, with checks that hold for every order of their pushes.

Invariant: `_lock` guards the expected counts alone. Nothing but the engine orders the updates.
"""

from __future__ import annotations

import random
import threading
import time

import numpy as np

import ndflow as nd
from ndflow._stress import StressError
from ndflow._stress.hosts import Host
from ndflow._stress.results import compare_values
from ndflow.storage.pool import Buffer

_SIDE = 24


def _increment(buffer: Buffer) -> None:
    """Add one, slowly enough that an update which overlaps this one is lost."""
    before = buffer.copy()
    time.sleep(0)
    buffer[...] = before + 1


class Commons:
    def __init__(self, n: int) -> None:
        self._board = nd.zeros((n, n), nd.int64)  # It is only ever filled with one number.
        self._tally = nd.zeros((_SIDE, _SIDE), nd.int64)
        self._variable, self._counter = nd.engine.Var("counter"), np.zeros(1, np.int64)
        self._sums = nd.zeros((n, n), nd.int64)  # Everybody adds to it in place.
        self._lock = threading.Lock()
        self._expected_sums = np.zeros((n, n), np.int64)
        self._expected_tally = np.zeros((_SIDE, _SIDE), np.int64)
        self._expected_counter = np.zeros(1, np.int64)

    def paint(self, chance: random.Random) -> None:
        self._board[...] = chance.randrange(1000)
        with self._lock:
            self._expected_sums += 1
        nd.add(self._sums, 1, out=self._sums)

    def count(self, chance: random.Random) -> None:
        if chance.random() < 0.7:
            nd.push(_increment, writes=[self._claim_tile(chance)])
            return
        with self._lock:
            self._expected_counter += 1
        nd.push(lambda: _increment(self._counter), writes=[self._variable], name="count")

    async def inspect(self, host: Host, chance: random.Random) -> None:
        board = await host.read(self._board if chance.random() < 0.5 else self._board + 1)
        if board.min() != board.max():
            raise StressError(f"torn value: one read saw the writes of {np.unique(board)}")
        async with host.enter(nd.access(writes=[self._claim_tile(chance)])) as (tile,):
            before = tile.copy()
            await host.sleep(0)
            tile[...] = before + 1

    def check(self) -> None:
        """Check that no update was lost, once all have been pushed."""
        compare_values(self._tally.asnumpy(), self._expected_tally)
        compare_values(self._sums.asnumpy(), self._expected_sums)
        self._variable.wait_to_read()
        compare_values(self._counter, self._expected_counter)

    def _claim_tile(self, chance: random.Random) -> nd.NDArray:
        starts = chance.randrange(_SIDE), chance.randrange(_SIDE)
        index = tuple(slice(i, i + chance.randint(1, 12), chance.randint(1, 2)) for i in starts)
        with self._lock:
            self._expected_tally[index] += 1
        return self._tally[index]

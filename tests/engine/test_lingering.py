"""Without the GIL, only the thread that pushed an operation can free its arrays."""

import asyncio
import threading

import numpy as np
import pytest
import trio

import ndflow as nd
from ndflow.engine import _lingering
from ndflow.engine._scheduler import scheduler
from tests.helpers import DEADLINE, LINGERING_BUFFERS

STEPS = 40


@pytest.fixture
def lingering_chain(gate, monkeypatch):
    """Return the results of a chain behind the gate, and a list that keeps its functions alive."""
    monkeypatch.setattr("ndflow.engine._scheduler.HAS_GIL", False)
    results = [gate.hold(np.ones(2**17))]
    for _ in range(STEPS):
        results.append(nd.sort(results[-1]))
    functions = [other.function for other in list(scheduler.pending) if other.name == "sort"]
    yield results[1:], functions
    functions.clear()


def test_a_worker_waits_until_the_pushing_thread_has_freed(lingering_chain, gate, monkeypatch):
    results, functions = lingering_chain
    waits = threading.Event()
    monkeypatch.setattr(_lingering, "PATIENCE_SECONDS", DEADLINE)
    monkeypatch.setattr(_lingering, "shorten_naps", waits.set)
    gate.open()
    assert waits.wait(DEADLINE)
    assert sum(result.is_ready() for result in results) == _lingering.MOST_OPERATIONS + 1
    functions.clear()
    results[-1].wait_to_read(DEADLINE)


def test_a_thread_that_sleeps_is_waited_for_only_once(lingering_chain, gate, monkeypatch):
    results, _ = lingering_chain
    waits = []
    monkeypatch.setattr(_lingering, "shorten_naps", lambda: waits.append(True))
    gate.open()
    results[-1].wait_to_read(DEADLINE)
    assert len(waits) == 1


@pytest.mark.parametrize("library", [trio, asyncio])
def test_an_idle_event_loop_is_woken_to_free(library, gate, monkeypatch):
    monkeypatch.setattr(_lingering, "PATIENCE_SECONDS", DEADLINE)

    async def main():
        with nd.cpu(16 + (library is trio)):
            x = gate.hold(np.ones(2**17))
            for _ in range(STEPS):
                x = nd.sort(x)
            gate.open()
            await x.ready()
            return nd.memory_stats().peak

    async def within_deadline():
        with trio.fail_after(DEADLINE):
            return await main()

    if library is trio:
        peak = trio.run(within_deadline)
    else:
        peak = asyncio.run(asyncio.wait_for(main(), DEADLINE))
    assert peak <= (4 + LINGERING_BUFFERS) << 20

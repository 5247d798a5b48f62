"""One program, run by several actors at once.

Invariant: only the holder of the relay's lock resumes it.

An actor's error is left uncaught on its thread, and may leave others stuck. So call `perform`
through `runner.watch`, which hears of such errors and has a deadline.
"""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import ndflow as nd
from ndflow._stress.actors import Actor, Stage
from ndflow._stress.commons import Commons
from ndflow._stress.courier import Courier
from ndflow._stress.failures import Reports
from ndflow._stress.hosts import Host
from ndflow._stress.oracle import forecast
from ndflow._stress.workloads import run_to_end
from ndflow._stress.writer import Outline, write_program


class _Relay:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.steps: Iterator[None] = iter(())

    def take_turn(self) -> None:
        # An event loop must not block, and it makes no difference who takes a turn.
        if self._lock.acquire(blocking=False):
            try:
                next(self.steps, None)
            finally:
                self._lock.release()


def _start(name: str, function: Callable[[], None]) -> threading.Thread:
    context = contextvars.copy_context()  # for the default device
    thread = threading.Thread(target=context.run, args=[function], name=name, daemon=True)
    thread.start()
    return thread


def perform(
    seed: int, outline: Outline, cast: Sequence[tuple[Host, int]], *, gates: bool = True
) -> None:
    """Run a seed's program with so many actors on each host, and check all that they see."""
    program = write_program(seed, outline)
    solo_forecast, relay_forecast = forecast(program)
    relay = _Relay()
    stage = Stage(Commons(outline.n), Courier(), Reports(), relay.take_turn, gates)
    results: list[nd.NDArray] = []
    relay_actor = Actor(0, seed, Host(), stage, relay_forecast)
    relay.steps = program.relay(nd, relay_actor, results)

    courier = _start("courier", stage.courier.run)
    forecasts, threads = [relay_forecast], []
    for host, count in cast:
        actors = [Actor(len(forecasts) + i, seed, host, stage, solo_forecast) for i in range(count)]
        forecasts += [solo_forecast] * count
        jobs = [partial(program.solo, nd, actor) for actor in actors]
        threads.append(_start(f"actors ({type(host).__name__})", partial(host.run, jobs)))
    for thread in threads:
        thread.join()
    for _ in relay.steps:
        pass
    with stage.reports.noting():
        nd.waitall()
    stage.courier.close()
    courier.join()

    run_to_end(relay_actor.check(*results))
    stage.commons.check()
    stage.reports.check(forecasts)

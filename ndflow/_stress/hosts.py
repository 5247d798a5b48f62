"""Where an actor lives: on a thread of its own, or in a trio or an asyncio task.

Programs are coroutines everywhere. On a thread, their waits block and never suspend.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    asynccontextmanager,
    suppress,
)
from typing import Any, TypeAlias

import trio

import ndflow as nd
from ndflow._stress.workloads import run_to_end
from ndflow.storage.pool import Buffer

Job: TypeAlias = Callable[[], Coroutine[Any, Any, None]]


class Abandoned(Exception):
    """Leaves a block early, as the error of a request would."""


class Host:
    """A thread, and the base of the other hosts."""

    def run(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            run_to_end(job())

    async def read(self, array: nd.NDArray) -> Buffer:
        return array.asnumpy()

    async def wait(self, variable: nd.engine.Var) -> None:
        variable.wait_to_read()

    async def drain(self) -> None:
        nd.waitall()

    async def throttle(self) -> None:
        """A thread is held back as it pushes."""

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def enter(self, manager: Any) -> AbstractAsyncContextManager[Any]:
        """Adapt a scope or an access to `async with`."""
        return _blocking(manager)

    @asynccontextmanager
    async def deadline(self) -> AsyncIterator[Job]:
        """Open a block, and give a function that times it out."""

        async def expire() -> None:
            raise Abandoned

        with suppress(Abandoned):
            yield expire


@asynccontextmanager
async def _blocking(manager: AbstractContextManager[Any]) -> AsyncIterator[Any]:
    with manager as entered:
        yield entered


class _EventLoop(Host):
    async def read(self, array: nd.NDArray) -> Buffer:
        return await array

    async def wait(self, variable: nd.engine.Var) -> None:
        await variable.ready()

    async def drain(self) -> None:
        await nd.drain()

    async def throttle(self) -> None:
        await nd.throttle()

    def enter(self, manager: AbstractAsyncContextManager[Any]) -> AbstractAsyncContextManager[Any]:
        return manager


class Trio(_EventLoop):
    def run(self, jobs: Sequence[Job]) -> None:
        async def main() -> None:
            async with trio.open_nursery() as nursery:
                for job in jobs:
                    nursery.start_soon(job)

        trio.run(main)

    async def sleep(self, seconds: float) -> None:
        await trio.sleep(seconds)

    @asynccontextmanager
    async def deadline(self) -> AsyncIterator[Job]:
        async def expire() -> None:
            timeout.cancel()
            await trio.sleep_forever()

        with trio.CancelScope() as timeout:
            yield expire


class Asyncio(_EventLoop):
    def run(self, jobs: Sequence[Job]) -> None:
        async def main() -> None:
            await asyncio.gather(*(job() for job in jobs))

        asyncio.run(main())

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    @asynccontextmanager
    async def deadline(self) -> AsyncIterator[Job]:
        async def expire() -> None:
            timeout.reschedule(0)
            await asyncio.Event().wait()

        with suppress(TimeoutError):
            async with asyncio.timeout(None) as timeout:
                yield expire

"""Waking a trio or asyncio task from another thread, with no polling and no extra thread.

Invariant: `set` never raises and does no bookkeeping, because the event loop may be gone.
Neither library is imported before a program has awaited something under it.
"""

from __future__ import annotations

import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Protocol

import sniffio


class Signal(Protocol):
    def set(self) -> None:
        """Wake the task. Safe on any thread."""

    async def wait(self) -> None: ...


class _TrioSignal:
    def __init__(self) -> None:
        import trio

        self._event = trio.Event()
        self._token = trio.lowlevel.current_trio_token()
        self._finished = trio.RunFinishedError

    def set(self) -> None:
        with suppress(self._finished):
            self._token.run_sync_soon(self._event.set)

    async def wait(self) -> None:
        await self._event.wait()


class _AsyncioSignal:
    def __init__(self) -> None:
        import asyncio

        self._event = asyncio.Event()
        self._loop = asyncio.get_running_loop()

    def set(self) -> None:
        with suppress(RuntimeError):  # The loop is closed.
            self._loop.call_soon_threadsafe(self._event.set)

    async def wait(self) -> None:
        await self._event.wait()


def _library() -> str | None:
    try:
        return sniffio.current_async_library()
    except sniffio.AsyncLibraryNotFoundError:
        return None


def new_signal() -> Signal:
    """Return a signal for the calling task."""
    library = _library()
    if library == "trio":
        return _TrioSignal()
    if library == "asyncio":
        return _AsyncioSignal()
    raise RuntimeError(f"ndflow can be awaited under trio or asyncio, not under {library}")


def current_loop() -> object:
    """Return what stands for the event loop that this thread is running, or None."""
    if _library() == "trio":
        return sys.modules["trio"].lowlevel.current_trio_token()
    asyncio = sys.modules.get("asyncio")
    return getattr(asyncio, "_get_running_loop", lambda: None)() or _library()


def wake_loop(loop: object) -> None:
    """Make the thread of a `current_loop` run for a moment. Safe on any thread."""
    call_soon = getattr(loop, "run_sync_soon", None) or getattr(loop, "call_soon_threadsafe", None)
    if call_soon:
        with suppress(RuntimeError):  # The loop has ended.
            call_soon(lambda: None)


def current_task() -> object:
    """Return the trio or asyncio task that is calling, or None."""
    library = _library()
    if library == "trio":
        with suppress(RuntimeError):  # A callback belongs to no task.
            return sys.modules["trio"].lowlevel.current_task()
    return sys.modules["asyncio"].current_task() if library == "asyncio" else None


async def shielded(wait: Callable[[], Awaitable[None]], seconds: float) -> None:
    """Wait for a while in a task that may be cancelled already. asyncio cancels only once."""
    if _library() == "trio":
        with sys.modules["trio"].move_on_after(seconds, shield=True):
            await wait()
    else:
        with suppress(TimeoutError):
            async with sys.modules["asyncio"].timeout(seconds):
                await wait()

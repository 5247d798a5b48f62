"""Waking a trio or asyncio task from another thread, with no polling and no extra thread.

Invariant: `set` never raises and does no bookkeeping, because the event loop may be gone.
Neither library is imported before a program has awaited something under it.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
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


def runs_event_loop() -> bool:
    """Tell whether blocking this thread would stall an event loop."""
    asyncio = sys.modules.get("asyncio")
    return _library() is not None or bool(asyncio and asyncio._get_running_loop())


def current_task() -> object:
    """Return the trio or asyncio task that is calling, or None."""
    library = _library()
    if library == "trio":
        with suppress(RuntimeError):  # A callback belongs to no task.
            return sys.modules["trio"].lowlevel.current_task()
    return sys.modules["asyncio"].current_task() if library == "asyncio" else None


@contextmanager
def shielded() -> Iterator[None]:
    """Let a task that has been cancelled wait. asyncio cancels only once, so it needs no shield."""
    with sys.modules["trio"].CancelScope(shield=True) if _library() == "trio" else nullcontext():
        yield

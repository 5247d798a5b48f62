"""Scopes, as programs see them."""

from __future__ import annotations

from typing import Self

from ndflow.engine._blocks import Block
from ndflow.ops import capture


def scope() -> Scope:
    """Own the work that this task or thread pushes in a `with` or `async with` block.

    A normal exit waits for that work, and raises its unseen failures. An exception, the task's
    cancellation or `cancel()` drops what has not started and stops its loops, and the exit then
    waits only for what has started. Writes to arrays and Vars made outside the scope are spared,
    as is whatever they, or work pushed outside, depend on.
    """
    return Scope()


class Scope:
    """The context manager that `scope` returns."""

    def __init__(self) -> None:
        self._block: Block | None = None
        self._cancel_called = False

    @property
    def cancelled(self) -> bool:
        """Whether this scope, or one around it, has been cancelled."""
        return self._block.is_cancelled() if self._block else self._cancel_called

    def cancel(self) -> None:
        """Drop the scope's work. Safe on any thread, and never waits. After the exit, a no-op."""
        self._cancel_called = True
        if self._block:
            self._block.cancel()

    def __enter__(self) -> Self:
        capture.refuse("a scope", "open it around the whole loop or branch")
        if self._block:
            raise RuntimeError("a scope can be entered only once; call nd.scope again")
        self._block = Block()
        if self._cancel_called:
            self._block.cancel()
        return self

    async def __aenter__(self) -> Self:
        return self.__enter__()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        assert self._block is not None
        self._block.leave(error)

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        assert self._block is not None
        await self._block.leave_async(error)

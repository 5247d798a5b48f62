"""Fused writes on a CPU. One that starts takes along those that are lined up behind it.

Only writes into memory that is there already can follow, so running ahead allocates nothing but
a little scratch memory.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress

from ndflow.engine._followers import find_followers, start_followers
from ndflow.engine._monitor import locked
from ndflow.engine._operation import Operation, current_operation
from ndflow.engine._settings import settings
from ndflow.ops.graph import Graph
from ndflow.ops.native import launch
from ndflow.ops.native.cache import is_compiled
from ndflow.ops.native.nests import Allocate, Pass
from ndflow.ops.native.relay import Relay
from ndflow.ops.view import View
from ndflow.storage.device import pool_of
from ndflow.storage.pool import Buffer, DType, Pool

# By a rough estimate. Then other work, waits and cancellation get their turn.
_MOST_NANOSECONDS = 5_000_000
_MOST_FOLLOWERS = 32
_MOST_SCRATCH_BYTES = 4 << 20  # beyond what the leader needs


class Write:
    """The function of a write's operation. `alone` runs it without followers."""

    def __init__(
        self, graph: Graph, inputs: Sequence[View], target: View, alone: Callable[[], None]
    ) -> None:
        self._graph, self._inputs, self._target, self._alone = graph, inputs, target, alone

    def __call__(self) -> None:
        leader = current_operation.get()
        if not (leader and leader.successors and not settings.serial and self._lead(leader)):
            self._alone()

    def _lead(self, leader: Operation) -> bool:
        """Run with some followers, or else change nothing and return False."""
        relay = None
        with suppress(Exception):  # Alone, each will succeed or fail for itself.
            followers, passes = self._plan_relay(leader)
            relay = Relay(passes) if followers else None
        if relay is None or not locked(start_followers, leader, followers):
            return False
        relay.run()
        return True

    def _plan_relay(self, leader: Operation) -> tuple[list[Operation], list[Pass]]:
        writes = [self]

        def admits(operation: Operation) -> bool:
            if not isinstance(operation.function, Write) or len(writes) > _MOST_FOLLOWERS:
                return False
            writes.append(operation.function)
            return True

        followers = locked(find_followers, leader, admits)
        scratch, passes = _Scratch(pool_of(self._target.device)), list[Pass]()
        count, nanoseconds, most_bytes = 0, 0.0, math.inf
        for write in writes if followers else ():
            own = write._passes(scratch.allocate)
            nanoseconds += sum(each.nanoseconds() for each in own)
            if not own or nanoseconds > _MOST_NANOSECONDS or scratch.size > most_bytes:
                break
            if not count:
                most_bytes = scratch.size + _MOST_SCRATCH_BYTES
            elif not all(_needs_no_compiling(each, passes) for each in own):
                break
            passes += own
            count += 1
        return followers[: max(count - 1, 0)], passes

    def _passes(self, allocate: Allocate) -> list[Pass]:
        """Return none if it takes more than native code, or a look at values yet to be written."""
        for view in self._target, *self._inputs:
            if view.steps or view.chunk.buffer is None:
                return []
        buffers = [view.buffer() for view in self._inputs]
        return launch.plan_write(self._graph, buffers, self._target.buffer(), allocate)


class _Scratch:
    """Writes that need scratch memory of one shape share it, since they run in turn."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._buffers: dict[object, Buffer] = {}
        self.size = 0

    def allocate(self, shape: tuple[int, ...], dtype: DType) -> Buffer:
        if (shape, dtype) not in self._buffers:
            self._buffers[shape, dtype] = buffer = self._pool.allocate(shape, dtype)
            self.size += buffer.nbytes
        return self._buffers[shape, dtype]


def _needs_no_compiling(new: Pass, earlier: Sequence[Pass]) -> bool:
    """Compiling for a follower would keep the leader, and all other work, waiting."""
    return any(new.launch is each.launch for each in earlier) or is_compiled(new.launch.program)

"""Checking that rounds leave nothing behind."""

from __future__ import annotations

import gc
import sys
import time
from collections import Counter

import ndflow as nd
from ndflow._stress import StressError
from ndflow.engine._failure import Failure
from ndflow.engine._operation import Operation
from ndflow.engine._scheduler import scheduler
from ndflow.engine._scope import Scope
from ndflow.engine._variable import Variable
from ndflow.ops.view import TrackedChunk

# A worker may still be letting go of its last operation when the wait for that returns.
_SETTLING_SECONDS = 2.0
# No cache holds these, though an idle thread may still refer to the last that it used.
_TRANSIENT = (Operation, Scope, Variable, TrackedChunk, Failure)
_MOST_STRAYS = 100
# Room for lazy imports, and for the bounded caches of plans and of native kernels.
_MOST_CACHED_BLOCKS = 400_000


class Baseline:
    """What was alive before the first round. It is frozen, so that no collection visits it."""

    def __init__(self) -> None:
        gc.collect()
        gc.freeze()
        self._blocks = sys.getallocatedblocks()
        self._in_use = nd.memory_stats().in_use

    def check(self, patience: float = _SETTLING_SECONDS) -> None:
        deadline = time.monotonic() + patience
        while leak := self._find_leak():
            if time.monotonic() > deadline:
                raise StressError(f"leak: {leak}")
            time.sleep(0.001)

    def _find_leak(self) -> str | None:
        if scheduler.pending:
            return f"operations are still pending\n{nd.engine.dump()}"
        gc.collect()  # The programs' own exceptions form cycles with their frames.
        if (extra := nd.memory_stats().in_use - self._in_use) > 0:
            return f"{extra:,} more bytes are in use than at the start"
        alive = Counter(map(type, gc.get_objects()))
        strays = {kind.__name__: alive[kind] for kind in _TRANSIENT if alive[kind]}
        if sum(strays.values()) > _MOST_STRAYS:
            return f"objects of finished work are still alive: {strays}"
        if (extra := sys.getallocatedblocks() - self._blocks) > _MOST_CACHED_BLOCKS:
            commonest = {kind.__name__: count for kind, count in alive.most_common(5)}
            return f"Python holds {extra:,} more blocks than at the start, such as {commonest}"
        return None

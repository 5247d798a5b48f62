"""Keeping BLAS to one thread while the engine's products, or users' functions, run.

BLAS's threads would fight the workers, their number changes a product's bits, and a fork while they
are busy hangs OpenBLAS.

Invariants: the thread count is process-wide. The engine's lock guards `_holders` and `_found`. The
count is put back as it was found when the last holder leaves. Both calls may be repeated.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Hashable
from typing import Any

from threadpoolctl import ThreadpoolController

from ndflow.engine._monitor import lock
from ndflow.engine._scheduler import scheduler

_holders: set[Hashable] = set()
_found: dict[str, tuple[Any, int]] = {}


@functools.lru_cache(maxsize=1)
def _libraries(module_count: int) -> list[Any]:
    """An import may load another BLAS, as SciPy's does, so the list is as old as the last one."""
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def limit(holder: Hashable) -> None:
    libraries = _libraries(len(sys.modules))
    with lock:
        _holders.add(holder)
        for library in libraries:
            if library.filepath not in _found:
                _found[library.filepath] = library, library.num_threads
                _set_threads(library, 1)


def unlimit(holder: Hashable) -> None:
    with lock:
        _holders.discard(holder)
        if not _holders:
            for library, threads in _found.values():
                _set_threads(library, threads)
            _found.clear()


def _set_threads(library: Any, count: int) -> None:
    # From 3.8, threadpoolctl silently ignores all threads but the first that set OpenBLAS's count.
    disown = getattr(library, "clear_controlling_thread", lambda force: None)
    disown(force=True)
    library.set_num_threads(count)
    disown(force=True)


def _after_fork_in_child() -> None:
    _holders.clear()
    unlimit(None)


scheduler.begin_functions, scheduler.end_functions = limit, unlimit
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)

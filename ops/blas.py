"""Keeping BLAS to one thread while the engine's own products run.

BLAS's threads would fight the workers, and their number changes a product's bits.

Invariants: the thread count is process-wide. The engine's lock guards `_users`; the count changes
only when that goes from or to zero, so never under a product of the engine's, and is put back as
found.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from threadpoolctl import ThreadpoolController

from ndflow.engine._monitor import lock

_users = 0
_found: list[tuple[Any, int]] = []


@functools.cache
def _libraries() -> list[Any]:
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


@contextmanager
def single_threaded() -> Iterator[None]:
    global _users
    libraries = _libraries()
    with lock:
        if _users == 0:
            _found[:] = [(library, library.num_threads) for library in libraries]
            for library, _ in _found:
                library.set_num_threads(1)
        _users += 1
    try:
        yield
    finally:
        with lock:
            _users -= 1
            if _users == 0:
                _restore()


def _restore() -> None:
    while _found:
        library, threads = _found.pop()
        library.set_num_threads(threads)


def _after_fork_in_child() -> None:
    global _users
    _users = 0
    _restore()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)

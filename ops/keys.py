"""Keys for random draws.

Each random call takes its own key when it is made. So draws share no state, run in parallel, and
do not depend on the order in which they run. Code that runs at a time of its own, a pushed
function or a forked child, gets a branch of the stream.

Invariant: `_lock` guards the counts of every stream.
"""

from __future__ import annotations

import os
import threading
from contextvars import ContextVar
from typing import NamedTuple


class Key(NamedTuple):
    seed: int
    branches: tuple[int, ...]  # that lead to the stream
    number: int


class Stream:
    __slots__ = ("_branches", "_branchings", "_calls", "_seed")

    def __init__(self, seed: int | None, branches: tuple[int, ...] = ()) -> None:
        self.restart(seed, branches)

    def restart(self, seed: int | None, branches: tuple[int, ...] = ()) -> None:
        self._seed = int.from_bytes(os.urandom(16)) if seed is None else seed
        self._branches = branches
        self._calls = self._branchings = 0

    def next_key(self) -> Key:
        with _lock:
            self._calls += 1
            return Key(self._seed, self._branches, self._calls)

    def branch(self) -> Stream:
        with _lock:
            self._branchings += 1
            return Stream(self._seed, (*self._branches, self._branchings))

    def become(self, other: Stream) -> None:
        self.restart(other._seed, other._branches)


_lock = threading.Lock()
stream = ContextVar("ndflow.random", default=Stream(None))  # noqa: B039 - shared by all threads

_forking = threading.local()


def _before_fork() -> None:
    _forking.branch = stream.get().branch()


def _after_fork_in_child() -> None:
    global _lock
    _lock = threading.Lock()
    stream.get().become(_forking.branch)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)

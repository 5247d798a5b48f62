"""Keys for random draws.

Each random call takes its own key when it is made. So draws share no state, run in parallel, and
do not depend on the order in which they run. Code that runs at a time of its own, a pushed
function or a forked child, gets a branch of the stream.

Invariant: `_lock` guards the counts of every stream.
"""

from __future__ import annotations

import hashlib
import os
import threading
from contextvars import ContextVar
from typing import NamedTuple


class Key(NamedTuple):
    seed: int
    number: int


class Stream:
    __slots__ = ("_branches", "_calls", "seed")

    def __init__(self, seed: int | None) -> None:
        self.restart(seed)

    def restart(self, seed: int | None) -> None:
        self.seed = int.from_bytes(os.urandom(16)) if seed is None else seed
        self._calls = self._branches = 0

    def next_key(self) -> Key:
        with _lock:
            self._calls += 1
            return Key(self.seed, self._calls)

    def branch(self) -> Stream:
        with _lock:
            self._branches += 1
            name = b"%x/%x" % (self.seed, self._branches)
        return Stream(int.from_bytes(hashlib.blake2b(name, digest_size=16).digest()))


class NoStream(Stream):
    """For a user's op, which runs whenever its inputs allow and so has no place in a stream."""

    def next_key(self) -> Key:
        raise RuntimeError("an op's function cannot draw from nd.random; pass it a random array")


_lock = threading.Lock()
stream = ContextVar("ndflow.random", default=Stream(None))  # noqa: B039 - shared by all threads

_forking = threading.local()


def _before_fork() -> None:
    _forking.branch = stream.get().branch()


def _after_fork_in_child() -> None:
    global _lock
    _lock = threading.Lock()
    stream.get().restart(_forking.branch.seed)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)

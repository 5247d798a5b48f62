"""What a program does to buffers, alike on the model and on ndflow."""

from __future__ import annotations

from collections.abc import Coroutine, Sequence
from typing import Any

import numpy as np

from ndflow.storage.pool import Buffer


def data(seed: int, shape: tuple[int, ...]) -> Buffer:
    return np.random.default_rng(seed).integers(-99, 99, shape)


def picks(seed: int, count: int, steps: int) -> Any:
    """Return, for each step, three random indices below `count`."""
    return np.random.default_rng(seed).integers(0, count, (steps, 3)).tolist()


def digest(reads: Sequence[Buffer], salt: int) -> int:
    return (salt + sum(int(buffer.sum()) for buffer in reads)) % 1_000_003


def stir(writes: Sequence[Buffer], amount: int) -> None:
    """Update buffers so that the order of two updates shows in the result."""
    for buffer in writes:
        buffer *= 3
        buffer += amount


def run_to_end(coroutine: Coroutine[Any, Any, None]) -> None:
    """Run a program whose waits all block, and which so needs no event loop."""
    for _ in coroutine.__await__():
        raise RuntimeError("a program without an event loop was suspended")

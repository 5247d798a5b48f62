"""The modules with a GPU's kernels, which load at first use, since a CPU program needs none."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from ndflow.ops.loading import importing

__all__ = ["elementwise", "load", "tasks"]


@functools.cache
def load() -> None:
    with importing:
        from ndflow.ops.gpu import elementwise, tasks

        globals().update(elementwise=elementwise, tasks=tasks)


if TYPE_CHECKING:
    from ndflow.ops.gpu import elementwise, tasks
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        load()
        return globals()[name]

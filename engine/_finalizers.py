"""Keeping finalizers out of the work that they happen to interrupt.

The garbage collector runs them in whatever context it stops. There they would be captured,
recorded, cancelled with a stranger's scope, or made part of a loop. So when it stops a context that
is *shielded*, it enters an empty one until it is done. Other contexts are left as they are.

Invariants:
- One collection runs at a time, and it starts and stops on one thread.
- The collector's callback is made of built-in functions alone. Ctrl-C during a collection is raised
  in the next Python code, and in a callback it would be lost.
- The callback sets no context variable: in the middle of another `set`, that crashes Python 3.11.
"""

from __future__ import annotations

import ctypes
import gc
import operator
from collections.abc import Callable, Iterator
from contextvars import Context, ContextVar
from functools import partial
from itertools import repeat
from typing import Any

_finalizing = ContextVar("ndflow.finalizing", default=False)
is_finalizing = _finalizing.get

_empty = Context()
_empty.run(_finalizing.set, True)


def releaser(item: object) -> Callable[[], None]:
    """Return a function that drops this reference to `item`, in the context of a finalizer."""
    return partial(_empty.copy().run, [item].clear)


def _results(function: Callable[[], Any]) -> Iterator[Any]:
    """Return an iterator that calls `function` at each step."""
    return map(operator.call, repeat(function))


def _switch(name: str) -> Callable[[], int]:
    prototype = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object)
    return partial(prototype((name, ctypes.pythonapi)), _empty)


def _calling_result_of(choose: Callable[[], Callable[[], object]]) -> property:
    return property(partial(next, map(operator.call, _results(choose))))


_do_nothing: Callable[[], object] = tuple
_due: dict[str, Callable[[], object]] = {}
_note_exit = partial(_due.update, exit=_switch("PyContext_Exit"))

# A context is shielded while this variable is set to `SHIELDED`.
on_collection = ContextVar("ndflow.on_collection", default=_do_nothing)
SHIELDED = partial(
    next, zip(_results(_switch("PyContext_Enter")), _results(_note_exit), strict=True)
)


class _Phases:
    """The callback reads the attribute that is named like the collector's phase."""

    start = _calling_result_of(on_collection.get)
    stop = _calling_result_of(partial(_due.pop, "exit", _do_nothing))


def watch_collections() -> None:
    gc.callbacks.append(partial(getattr, _Phases()))

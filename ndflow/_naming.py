"""Users' names for arrays."""

from __future__ import annotations

from ndflow._ndarray import NDArray
from ndflow.engine._monitor import locked
from ndflow.ops.view import View


def named(x: NDArray, name: str) -> NDArray:
    """Give an array's memory a name in traces and in `engine.dump()`, and return the array.

    Its views share the name. A placeholder has no memory, and is returned as it is.
    """
    if not isinstance(x, NDArray):
        raise TypeError(f"named: x must be an ndflow array, got {type(x).__name__}")
    if not isinstance(name, str):
        raise TypeError(f"named: the name must be a string, got {name!r}")
    if isinstance(view := x._value, View):
        locked(view.rename, name)
    return x

"""NumPy's functions on ndflow arrays: ndflow's own where it has them, or else NumPy's on copies."""

from __future__ import annotations

import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ndflow._convert import Handle

# NumPy's functions that write to their first argument, with its name.
_WRITTEN = {
    "copyto": "dst",
    "fill_diagonal": "a",
    "place": "arr",
    "put": "a",
    "put_along_axis": "arr",
    "putmask": "a",
}
_SUBMODULES = {"numpy.linalg": "linalg", "numpy.fft": "fft"}


@functools.cache
def _counterpart(module: str, name: str) -> tuple[Callable[..., Any], inspect.Signature] | None:
    ours = sys.modules["ndflow"]  # It is built on this module.
    if module in _SUBMODULES:
        ours = getattr(ours, _SUBMODULES[module])
    elif module != "numpy":
        return None
    function = getattr(ours, name) if name in ours.__all__ else None
    # Of ndflow's other names, some are NumPy's too, with another meaning.
    if function is None or (module == "numpy" and "._functions." not in function.__module__):
        return None
    return function, inspect.signature(function)


def call(function: Any, arguments: Sequence[Any], named: Mapping[str, Any]) -> Any:
    """Call a NumPy function or ufunc that has ndflow arrays among its arguments."""
    found = _counterpart(getattr(function, "__module__", ""), function.__name__)
    if found and _accepts(found[1], arguments, named):
        try:
            return found[0](*arguments, **named)
        except NotImplementedError:  # It lacks an option, such as a mode of `pad`.
            pass
    first = _WRITTEN.get(function.__name__)
    if function is np.nan_to_num and not named.get("copy", (*arguments, True, True)[1]):
        first = "x"
    written = [] if first is None else [arguments[0] if arguments else named[first]]
    return call_on_copies(function, function.__name__, arguments, named, written)


def _accepts(
    signature: inspect.Signature, arguments: Sequence[Any], named: Mapping[str, Any]
) -> bool:
    try:
        out = signature.bind(*arguments, **named).arguments.get("out")
    except TypeError:
        return False
    return out is None or isinstance(out, Handle)


def _outputs(function: Any, arguments: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
    try:
        out = named.get("out", inspect.signature(function).bind(*arguments).arguments.get("out"))
    except (TypeError, ValueError):  # Other arguments are named, or there is no signature.
        out = named.get("out")
    return [item for item in (out if type(out) is tuple else [out]) if item is not None]


def call_on_copies(
    function: Callable[..., Any],
    name: str,
    arguments: Sequence[Any],
    named: Mapping[str, Any],
    written: Sequence[Any] = (),
) -> Any:
    """Wait, and let NumPy work on copies. What it writes, here or to `out`, is copied back."""
    written = [*written, *_outputs(function, arguments, named)]
    targets: list[Any] = [item for item in written if isinstance(item, Handle)]
    if targets or not written:
        _warn(name)  # With an output on the host, the wait is plainly wanted.
    copies: dict[int, Any] = {}

    def on_host(item: Any) -> Any:
        if type(item) in (list, tuple):
            return type(item)(map(on_host, item))
        if isinstance(item, Handle) and id(item) not in copies:
            copies[id(item)] = np.asarray(item)
        return copies.get(id(item), item)

    result = function(*map(on_host, arguments), **{k: on_host(v) for k, v in named.items()})
    for target in targets:
        target[...] = copies[id(target)]
    originals = {id(copies[id(target)]): target for target in targets}
    if type(result) is tuple:
        return tuple(originals.get(id(item), item) for item in result)
    return originals.get(id(result), result)


def _warn(name: str) -> None:
    """Name the caller's line, so that Python shows the warning once for each."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("ndflow."):
        level, frame = level + 1, frame.f_back
    message = f"ndflow has no such form of {name}, so NumPy waited for the array"
    warnings.warn(message, RuntimeWarning, stacklevel=level)

"""NumPy's functions on ndflow arrays: ndflow's own where it has them, or else NumPy's on copies."""

from __future__ import annotations

import array
import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ndflow._addresses import stand_ins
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
_NO_VALUE = vars(np)["_NoValue"]  # NumPy's mark for an argument that was left out
_FLAT_SEQUENCES = str, bytes, bytearray, memoryview, range, array.array
_SUBMODULES = {"numpy.linalg": "linalg", "numpy.fft": "fft"}


@functools.lru_cache(maxsize=1024)
def _counterpart(numpys: Any) -> tuple[Callable[..., Any], inspect.Signature] | None:
    """Return the function with which ndflow itself computes one of NumPy's, if there is one."""
    ours, module = sys.modules["ndflow"], getattr(_ufunc_of(numpys) or numpys, "__module__", "")
    if module in _SUBMODULES:
        ours = getattr(ours, _SUBMODULES[module])
    elif module != "numpy":
        return None
    name, _, method = name_of(numpys).partition(".")
    found: Any = getattr(ours, name) if name in ours.__all__ else None
    found = inspect.unwrap(getattr(found, method, None) if method else found)  # type: ignore[arg-type]
    home = getattr(found, "__module__", None) or ""
    # Some of ndflow's names are borrowed from NumPy, and others, as `save`, have another meaning.
    is_own = home.startswith("ndflow._functions." if module == "numpy" else "ndflow.")
    return (found, inspect.signature(found)) if is_own else None


def _ufunc_of(method: Any) -> np.ufunc | None:
    owner = getattr(method, "__self__", None)
    return owner if isinstance(owner, np.ufunc) else None


def name_of(function: Any) -> str:
    name = getattr(function, "__name__", type(function).__name__)
    return f"{ufunc.__name__}.{name}" if (ufunc := _ufunc_of(function)) else name


def are_plain(types: Iterable[type]) -> bool:
    """Tell that none is an array with more to it than its elements, such as a masked one."""
    return all(
        kind in (np.ndarray, np.memmap) or not issubclass(kind, np.ndarray) for kind in types
    )


def call(
    function: Any, types: Iterable[type], arguments: Sequence[Any], named: Mapping[str, Any]
) -> Any:
    """Call a NumPy function or ufunc that has ndflow arrays among its arguments."""
    named = {name: item for name, item in named.items() if item is not _NO_VALUE}
    found = _counterpart(function)
    if found and are_plain(types) and _accepts(found[1], arguments, named):
        try:
            return found[0](*arguments, **named)
        except NotImplementedError:  # It lacks a dtype or an option, such as a mode of `pad`.
            pass
    return call_on_copies(function, arguments, named)


def _written(function: Any, arguments: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
    name = name_of(function)
    first = "a" if name.endswith(".at") else _WRITTEN.get(name)
    if function is np.nan_to_num and not named.get("copy", (*arguments, True, True)[1]):
        first = "x"
    written = [] if first is None else [arguments[0] if arguments else named.get(first)]
    return [*written, *_outputs(function, arguments, named)]


def _accepts(
    signature: inspect.Signature, arguments: Sequence[Any], named: Mapping[str, Any]
) -> bool:
    try:
        out = signature.bind(*arguments, **named).arguments.get("out")
    except TypeError:
        return False
    return isinstance(out, Handle | None) and not any(item is _NO_VALUE for item in arguments)


def _outputs(function: Any, arguments: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
    if isinstance(function, np.ufunc) and "out" not in named:
        return [item for item in arguments[function.nin :] if item is not None]
    try:
        out = named.get("out", inspect.signature(function).bind(*arguments).arguments.get("out"))
    except (TypeError, ValueError):  # Other arguments are named, or there is no signature.
        out = named.get("out")
    return [item for item in (out if type(out) is tuple else [out]) if item is not None]


def call_on_copies(
    function: Callable[..., Any], arguments: Sequence[Any], named: Mapping[str, Any]
) -> Any:
    """Wait, and let NumPy work on copies. What it writes, here or to `out`, is copied back."""
    if function in (np.shares_memory, np.may_share_memory):
        return function(*stand_ins(*arguments[:2]), *arguments[2:], **named)
    written = _written(function, arguments, named)
    targets: list[Any] = [item for item in written if isinstance(item, Handle)]
    copies: dict[int, Any] = {}

    def on_host(item: Any) -> Any:
        if isinstance(item, Sequence) and not isinstance(item, _FLAT_SEQUENCES):
            return (tuple if isinstance(item, tuple) else list)(map(on_host, item))
        if isinstance(item, Handle) and id(item) not in copies:
            if not copies and (targets or not written):
                _warn(name_of(function))  # With an output on the host, the wait is plainly wanted.
            copies[id(item)] = np.asarray(item)
        return copies.get(id(item), item)

    result = function(*map(on_host, arguments), **{k: on_host(v) for k, v in named.items()})
    for target in targets:
        target[...] = copies[id(target)]
    _protect_views(result, list(copies.values()))
    originals = {id(copies[id(target)]): target for target in targets}
    if type(result) is tuple:
        return tuple(originals.get(id(item), item) for item in result)
    return originals.get(id(result), result)


def _protect_views(result: Any, copies: Sequence[Any]) -> None:
    """A write to a view of a copy would never reach the array, so it must be refused."""
    if isinstance(result, list | tuple):
        for item in result:
            _protect_views(item, copies)
    elif isinstance(result, np.ndarray) and any(np.may_share_memory(result, x) for x in copies):
        result.flags.writeable = False


def _warn(name: str) -> None:
    """Name the caller's line, so that Python shows the warning once for each."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("ndflow."):
        level, frame = level + 1, frame.f_back
    message = f"ndflow has no such form of {name}, so NumPy waited for the array"
    warnings.warn(message, RuntimeWarning, stacklevel=level)

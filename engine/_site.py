"""The line of the user's program that an operation came from."""

from __future__ import annotations

import functools
import linecache
import sys
from typing import TypeAlias

Site: TypeAlias = tuple[str, int]


def user_site(depth: int = 1) -> Site:
    """Return the file and line of the innermost frame outside ndflow, `depth` or more calls up."""
    try:
        frame = sys._getframe(depth)
    except ValueError:  # There is no such frame: a thread or an exit handler began in ndflow.
        frame = sys._getframe(1)
    while _is_ours(frame.f_globals.get("__name__")) and (caller := frame.f_back):
        frame = caller
    return frame.f_code.co_filename, frame.f_lineno


@functools.lru_cache(maxsize=1024)
def _is_ours(module: object) -> bool:
    return str(module).startswith("ndflow.")


def describe(name: str, site: Site) -> str:
    """Name an operation and its line, with the line's text if the file is at hand."""
    path, line = site
    text = linecache.getline(path, line).strip()
    return f"operation '{name}' at {path}:{line}" + (f"\n    {text}" if text else "")

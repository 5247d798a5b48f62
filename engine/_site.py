"""The line of the user's program that an operation came from."""

from __future__ import annotations

import linecache
from sys import _getframe
from types import CodeType, FrameType
from typing import TypeAlias

Site: TypeAlias = tuple[str, int]

_MOST_REMEMBERED = 4096
# Python finds a line by reading the code's table from its start, which in a long script takes
# longer than a push. The key is a code's id and an offset in it; the value keeps that id taken.
_sites: dict[tuple[int, int], tuple[Site, CodeType]] = {}


def user_frame(depth: int = 1) -> FrameType:
    """Return the innermost frame outside ndflow, `depth` or more calls above the caller.

    A frame is slow to look at, so a busy caller skips those that are sure to be ndflow's.
    """
    try:
        frame = _getframe(depth + 1)
    except ValueError:  # There is no such frame: a thread or an exit handler began in ndflow.
        frame = _getframe(1)
    while _is_ours[frame.f_globals.get("__name__")] and (caller := frame.f_back):
        frame = caller
    return frame


def is_ours(frame: FrameType) -> bool:
    return _is_ours[frame.f_globals.get("__name__")]


def user_site(depth: int = 1) -> Site:
    """Return the file and line of the innermost frame outside ndflow, `depth` or more calls up."""
    frame = user_frame(depth)
    code = frame.f_code
    place = id(code), frame.f_lasti
    if (found := _sites.get(place)) is None:
        if len(_sites) >= _MOST_REMEMBERED:
            _sites.clear()
        found = _sites[place] = (code.co_filename, frame.f_lineno), code
    return found[0]


class _Modules(dict[object, bool]):
    def __missing__(self, module: object) -> bool:
        is_ours = str(module).startswith("ndflow.")
        return self.setdefault(module, is_ours) if len(self) < _MOST_REMEMBERED else is_ours


_is_ours = _Modules()


class Lines:
    """Finds the sites of frames that were noted only by their code and their offset in it."""

    def __init__(self) -> None:
        # By a code's id, which the value keeps taken: the site of each two-byte instruction.
        self._tables: dict[int, tuple[list[Site], CodeType]] = {}

    def site(self, code: CodeType, offset: int) -> Site:
        if id(code) not in self._tables:
            sites: list[Site] = []
            for start, end, line in code.co_lines():
                sites += [(code.co_filename, line or 0)] * ((end - start) // 2)
            self._tables[id(code)] = sites, code
        return self._tables[id(code)][0][offset // 2]


def describe(name: str, site: Site) -> str:
    """Name an operation and its line, with the line's text if the file is at hand."""
    path, line = site
    text = linecache.getline(path, line).strip()
    return f"operation '{name}' at {path}:{line}" + (f"\n    {text}" if text else "")

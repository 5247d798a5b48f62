"""A key for a program's machine code that means the same in every process.

It comes from the program and from the source files that would lower it, not from the IR, so that a
hit need not lower anything.
"""

from __future__ import annotations

import enum
import functools
import hashlib
import os
import sys
from typing import Any

import numpy as np

from ndflow import ops, storage
from ndflow.engine._settings import settings
from ndflow.ops.registry import Op

_FOLDERS = [*ops.__path__, *storage.__path__]
# A file system's clock may be this coarse.
_TICK_SECONDS = 2


class _Unnameable(Exception):
    """Nothing is known to identify this in another process."""


def key_of(program: object, compiler: tuple[object, ...]) -> str | None:
    """Return None if the code must not be shared. Import all that lowers programs first."""
    try:
        facts = _spell((program, compiler, sys.version, np.__version__))
    except _Unnameable:
        return None
    sources = _sources()
    return sources and hashlib.sha256((sources + facts).encode()).hexdigest()


def _spell(item: Any) -> str:
    """Like `repr`, but only for the types of which that tells everything."""
    if item is None or type(item) in (int, bool, float, str, bytes):
        return repr(item)
    if isinstance(item, tuple):
        detail = ",".join(map(_spell, item))
    elif isinstance(item, np.dtype):
        detail = item.str
    elif isinstance(item, np.generic):
        detail = item.tobytes().hex()
    elif isinstance(item, enum.Enum) or (isinstance(item, Op) and not item.is_opaque):
        detail = item.name
    else:
        raise _Unnameable
    return f"{type(item).__qualname__}({detail})"


@functools.cache
def _sources() -> str | None:
    """Identify the code that this process runs, unless it may differ from that in the files."""
    try:
        files = {
            path: os.stat(path)
            for top in _FOLDERS
            for folder, _, names in os.walk(top)
            for path in (os.path.join(folder, name) for name in names if name.endswith(".py"))
        }
    except OSError:
        return None
    # No edit leaves the time of a file's last change as it was, whatever it does to `st_mtime`.
    if not files or any(x.st_ctime > settings.imported_at - _TICK_SECONDS for x in files.values()):
        return None
    stamps = sorted((path, x.st_size, x.st_mtime_ns, x.st_ctime_ns) for path, x in files.items())
    return hashlib.sha256(ascii(stamps).encode()).hexdigest()

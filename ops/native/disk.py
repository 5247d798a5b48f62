"""Machine code kept on disk between runs. Whatever goes wrong here only costs a compilation.

Invariants:
- A file is a checksum and then the code. The checksum covers the key too, so a file that is
  damaged, cut short or renamed is never run.
- Only a file that nobody but this user can have written is read, and only in such a folder. Both
  are checked once open, so neither can be swapped meanwhile.
- A file gets its name when it is whole, and never changes. So processes need no lock.
- A key's first digit picks a *shelf*. Each has its own bound, so a save lists only a few files.
"""

from __future__ import annotations

import hashlib
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from ndflow.engine._settings import settings

_SHELF_BYTES = 4 << 20
_LEAST_FILE_BYTES = 16 << 10  # A smaller file counts as this much, which bounds their number.
_CHECKSUM_BYTES = hashlib.sha256().digest_size
# A key, or the draft of its file, which a process that was killed may have left.
_OUR_NAMES = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]{16})?")


def is_enabled() -> bool:
    """Where files have no numeric owner, as on Windows, none can be trusted."""
    return settings.cache_folder is not None and hasattr(os, "geteuid")


def load(key: str) -> bytes | None:
    with suppress(OSError), _shelf(key) as shelf, _open(key, "rb", shelf) as file:
        if not _is_private(file.fileno(), stat.S_IFREG):
            return None
        checksum, code = file.read(_CHECKSUM_BYTES), file.read(_SHELF_BYTES)
        if checksum == _checksum(key, code):
            with suppress(OSError):
                os.utime(file.fileno())  # It is now the last to be removed.
            return code
    return None


def save(key: str, code: bytes) -> None:
    contents, draft = _checksum(key, code) + code, f"{key}.{os.urandom(8).hex()}"
    if len(contents) > _SHELF_BYTES:
        return
    with suppress(OSError), _shelf(key, create=True) as shelf:
        _shrink(shelf, _SHELF_BYTES - max(len(contents), _LEAST_FILE_BYTES))
        try:
            with _open(draft, "xb", shelf) as file:
                file.write(contents)
            os.replace(draft, key, src_dir_fd=shelf, dst_dir_fd=shelf)
        except OSError:
            os.unlink(draft, dir_fd=shelf)


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


@contextmanager
def _shelf(key: str, *, create: bool = False) -> Iterator[int]:
    path = f"{settings.cache_folder}/kernels-{key[0]}"
    if create:
        os.makedirs(path, 0o700, exist_ok=True)
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        if not _is_private(descriptor, stat.S_IFDIR):
            raise PermissionError(path)
        yield descriptor
    finally:
        os.close(descriptor)


def _open(name: str, mode: str, shelf: int) -> BinaryIO:
    def opener(name: str, flags: int) -> int:
        # Without the second flag, a pipe in the file's place would be waited for.
        return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=shelf)

    return open(name, mode, opener=opener)  # type: ignore[return-value]


def _is_private(descriptor: int, kind: int) -> bool:
    status = os.fstat(descriptor)
    is_shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return stat.S_IFMT(status.st_mode) == kind and status.st_uid == os.geteuid() and not is_shared


def _shrink(shelf: int, room: int) -> None:
    """Remove files, the least recently used first, until the rest fit in `room` bytes."""
    files = []
    for name in filter(_OUR_NAMES.fullmatch, os.listdir(shelf)):
        with suppress(FileNotFoundError):  # Another process has just removed it.
            status = os.lstat(name, dir_fd=shelf)
            files.append((status.st_mtime_ns, name, max(status.st_size, _LEAST_FILE_BYTES)))
    for _, name, size in sorted(files, reverse=True):
        room -= size
        if room < 0:
            with suppress(OSError):
                os.unlink(name, dir_fd=shelf)

"""How threads sleep and are scheduled, where the interpreter or the system needs a hand."""

from __future__ import annotations

import ctypes
import os
import queue
import struct
import sys
import threading
import time
from contextlib import suppress
from typing import TypeAlias

HAS_GIL: bool = getattr(sys, "_is_gil_enabled", lambda: True)()

# `put` rings it. Not a lock: without the GIL, a wait for one first yields the processor 40 times,
# which on a busy machine turns the shortest nap into a tenth of a second.
Alarm: TypeAlias = queue.SimpleQueue[None]

SHORTEST_NAP_SECONDS = 0.0003
_LONGEST_NAP_SECONDS = 0.05
_DAY_SECONDS = 86_400
_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}  # Most C libraries have no wrapper for it.
_SLICE_NANOSECONDS = 10_000_000

_naps_shortened = 0.0  # when


def shorten_naps() -> None:
    """Naps grow as a sleep goes on. Start them afresh, because there is memory to free."""
    global _naps_shortened
    _naps_shortened = time.monotonic()


def sleep_on(alarm: Alarm, seconds: float) -> bool:
    """Take a ring of `alarm` within `seconds`, and tell whether one came. Some threads only nap.

    A signal that comes just as the main thread blocks does not wake it. And without the GIL, what
    one thread has made and another has dropped is freed only when the first one runs.
    """
    start, left = time.monotonic(), float(seconds)
    while True:
        try:
            alarm.get(timeout=min(left, _nap_seconds(start)))
        except queue.Empty:
            left = start + seconds - time.monotonic()
            if left <= 0:
                return False
        else:
            return True


def _nap_seconds(start: float) -> float:
    if HAS_GIL:
        is_main = threading.get_ident() == threading.main_thread().ident
        return _LONGEST_NAP_SECONDS if is_main else _DAY_SECONDS
    since = max(_naps_shortened, start)
    return min(SHORTEST_NAP_SECONDS + (time.monotonic() - since) / 1000, _LONGEST_NAP_SECONDS)


def ask_for_long_slices() -> None:
    """Let a thread that wakes, such as an event loop, take a core from this one at once.

    From Linux 6.12, the thread with the shorter time slice goes first. Shares of the processor do
    not change. Older kernels ignore the request, and so does this function a refusal.
    """
    if sys.platform != "linux" or sys.maxsize < 2**32:
        return
    number = _SCHED_SETATTR.get(os.uname().machine)
    with suppress(OSError):
        if number is None or os.sched_getscheduler(0) != os.SCHED_OTHER:
            return
        nice = os.getpriority(os.PRIO_PROCESS, 0)
        # Size, policy, flags, niceness, priority, slice, deadline and period.
        request = struct.pack("IIQiIQQQ", 48, os.SCHED_OTHER, 0, nice, 0, _SLICE_NANOSECONDS, 0, 0)
        ctypes.CDLL(None).syscall(number, 0, request, 0)

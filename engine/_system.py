"""How threads sleep and are scheduled, where the interpreter or the system needs a hand."""

from __future__ import annotations

import ctypes
import os
import struct
import sys
import threading
import time
from contextlib import suppress

HAS_GIL: bool = getattr(sys, "_is_gil_enabled", lambda: True)()

_LONGEST_NAP_SECONDS = 0.05
_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}  # Most C libraries have no wrapper for it.
_SLICE_NANOSECONDS = 10_000_000


def sleep_on(alarm: threading.Lock, seconds: float) -> bool:
    """Take `alarm` within `seconds`, and tell whether that worked. Some threads only nap.

    A signal that comes just as the main thread blocks does not wake it. And without the GIL, what
    one thread has made and another has dropped is freed only when the first one runs.
    """
    seconds = min(seconds, threading.TIMEOUT_MAX)
    if HAS_GIL and threading.get_ident() != threading.main_thread().ident:
        return alarm.acquire(timeout=seconds)
    start, elapsed = time.monotonic(), 0.0
    while True:
        nap = (
            _LONGEST_NAP_SECONDS if HAS_GIL else min(0.0003 + elapsed / 1000, _LONGEST_NAP_SECONDS)
        )
        if alarm.acquire(timeout=min(nap, seconds - elapsed)):
            return True
        elapsed = time.monotonic() - start
        if elapsed >= seconds:
            return False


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

"""Telling the operating system that workers compute, and are in no hurry to be scheduled."""

from __future__ import annotations

import ctypes
import os
import struct
import sys
from contextlib import suppress

_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}  # Most C libraries have no wrapper for it.
_SLICE_NANOSECONDS = 10_000_000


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

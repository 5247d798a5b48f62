"""Streams that run as late as they may, and memory that knows which of them have used it.

Each stream has a thread, which runs nothing until somebody waits for it. Each command carries a
vector clock, so a missing event is found when the command is launched, whatever the timing.
"""

import collections
import threading
import time
from typing import NamedTuple

import numpy as np

POISON = 0xA5


class Stream:
    def __init__(self, machine, non_blocking=False):
        self.machine = machine
        self.device = machine.here.device
        self.non_blocking = non_blocking
        self.ptr = len(machine.streams) + 1
        self.clock = {self: 0}  # for each stream, how many of its commands precede the next here
        self._commands = collections.deque()
        self._wanted = self._done = 0
        self._changed = threading.Condition()
        self._thread = None
        machine.streams.append(self)

    def __repr__(self):
        return f"stream {self.ptr}"

    def use(self):
        assert self.machine.here.device == self.device, "the stream is another device's"
        self.machine.here.current[self.device] = self

    def __enter__(self):
        self.use()
        self.machine.here.entered.append(self)
        return self

    def __exit__(self, *exception):
        """As in CuPy, it goes back to the last `with`, and not to the last `use`."""
        here = self.machine.here
        here.entered.pop()
        here.current = {stream.device: stream for stream in here.entered}

    def launch(self, command, reads=(), writes=()):
        """Queue a command. `reads` and `writes` are pairs of a block and a NumPy view of it."""
        machine = self.machine
        machine.check_health()
        with machine.lock:
            merge(self.clock, machine.seen)
            self.clock[self] += 1
            self._commands.append(command)
            for uses, is_write in (reads, False), (writes, True):
                for block, view in uses:
                    block.note(Use(self, self.clock[self], view, is_write))
            return dict(self.clock)

    def wait_event(self, event):
        source, clock = event.stream, event.clock
        with self.machine.lock:
            merge(self.clock, clock)
            self.launch(lambda: source.run_until(clock[source]))

    def synchronize(self):
        event = Event(self.machine)
        event.record(self)
        event.synchronize()

    def run_until(self, count):
        with self._changed:
            self._wanted = max(self._wanted, count)
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, daemon=True)
                self._thread.start()
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._done >= count)

    def _run(self):
        np.seterr(all="ignore")
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._done < self._wanted)
            try:
                self._commands.popleft()()
            except Exception as error:
                self.machine.violations.append(f"a kernel went wrong: {error!r}")
            with self._changed:
                self._done += 1
                self._changed.notify_all()


class Event:
    def __init__(self, machine, block=False, disable_timing=False):
        self.machine = machine
        self.is_timed = not disable_timing
        self.time = None

    def record(self, stream):
        assert self.machine.here.device == stream.device, "the event is another device's"
        self.stream = stream
        self.clock = stream.launch(lambda: setattr(self, "time", time.perf_counter()))

    def synchronize(self):
        self.stream.run_until(self.clock[self.stream])
        self.machine.check_health()
        with self.machine.lock:
            merge(self.machine.seen, self.clock)


def merge(clock, other):
    for stream, count in other.items():
        clock[stream] = max(clock.get(stream, 0), count)


class Use(NamedTuple):
    stream: Stream
    count: int
    view: np.ndarray
    is_write: bool


class Block:
    """One allocation, on the device or pinned. Commands hold this, but do not keep it allocated."""

    def __init__(self, machine, size, stream=None):
        self.machine = machine
        self.stream = stream  # whose free list it belongs to
        spare = np.full(size + 512, POISON, np.uint8)
        self.bytes = spare[-spare.ctypes.data % 256 :][:size]
        self.address = spare.ctypes.data + -spare.ctypes.data % 256
        self._uses = []
        if stream:  # Until the stream gets here, the memory may still be an earlier array's.
            stream.launch(lambda: None, writes=[(self, self.bytes)])

    def note(self, use):
        self._uses = self._unfinished()
        for earlier in self._uses:
            is_ordered = use.stream.clock.get(earlier.stream, 0) >= earlier.count
            conflicts = not is_ordered and (use.is_write or earlier.is_write)
            if conflicts and np.shares_memory(use.view, earlier.view):
                self.machine.violations.append(
                    f"{use.stream} uses memory before the event of its use on {earlier.stream}"
                )
        self._uses.append(use)

    def release(self):
        clock = self.stream.clock if self.stream else {}
        for use in self._unfinished():
            if clock.get(use.stream, 0) < use.count:
                self.machine.violations.append(f"{use.stream} uses memory after its release")

    def _unfinished(self):
        return [use for use in self._uses if self.machine.seen.get(use.stream, 0) < use.count]

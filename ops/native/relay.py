"""Running several kernels in order, with one native call on each worker.

Between two kernels a worker would need the GIL, which takes 5 ms while the caller runs Python.

Invariants:
- Each kernel has a gate: a word that counts the workers inside, and that the first to run out of
  jobs closes. The kernel has ended once its gate is closed and empty. Then the next may start.
- A worker waits only for those inside a gate, so helpers may come late or never. It spins briefly,
  and then naps in Python.
- Nobody enters a closed gate. So the leader need not wait for its helpers to get the GIL back: they
  hold the kernels and their words, but no array, and touch none after the last kernel has ended.
"""

from __future__ import annotations

import ctypes
import time
from array import array
from collections.abc import Sequence
from contextlib import suppress

from ndflow.engine._parallel import invite
from ndflow.ops.native.cache import kernel_for
from ndflow.ops.native.nests import Pass
from ndflow.ops.native.program import GATE_CLOSED, RelayProgram

_NAP_SECONDS = 0.0001


class Relay:
    """All that can fail is done by the time that it is made. Keep the passes until it has run."""

    def __init__(self, passes: Sequence[Pass]) -> None:
        self._relay = kernel_for(RelayProgram())
        launches = dict.fromkeys(each.launch for each in passes)
        self._kernels = {launch: kernel_for(launch.program) for launch in launches}
        self._arguments = [each.launch.words_for(each.arrays) for each in passes]
        self._words = array("q", [len(passes)])
        for each, arguments in zip(passes, self._arguments, strict=True):
            self._words.extend((self._kernels[each.launch].address, arguments.buffer_info()[0], 0))
        self._first_word = (ctypes.c_int64 * 1).from_buffer(self._words)
        self._workers = max(each.workers for each in passes)

    def run(self) -> None:
        with suppress(MemoryError):  # It must not leave while a helper may be at work.
            invite(self._take_part, self._workers)
        self._take_part()

    def _take_part(self) -> None:
        while self._words[-1] != GATE_CLOSED:
            self._relay(self._first_word)
            if self._words[-1] != GATE_CLOSED:
                time.sleep(_NAP_SECONDS)

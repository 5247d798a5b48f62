"""Dealing seeds to the processes that play them, with progress and a report.

The rounds run in other processes, so that a crash or a stuck engine still ends in a report, and
because one interpreter with a GIL keeps only one core busy.
"""

from __future__ import annotations

import multiprocessing
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, wait

import attrs

from ndflow._stress import runner
from ndflow._stress.rounds import Round

# Beyond a round's timeout, for a process to start and for its own watchdog to speak.
_GRACE_SECONDS = 60.0


@attrs.frozen
class Limits:
    """No round starts once the seconds or the operations have been reached."""

    seconds: float
    operations: float
    timeout: float  # A longer round counts as a hang.


@attrs.frozen
class _Failure:
    seed: int
    explanation: str


@contextmanager
def _runner(timeout: float) -> Iterator[Connection]:
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(
        target=runner.serve, args=(theirs, timeout), daemon=True
    )
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        process.kill()
        process.join()
        ours.close()


class Supervisor:
    def __init__(self, seeds: Iterator[int], limits: Limits) -> None:
        self._seeds = seeds
        self._limits = limits
        self._playing: dict[Connection, tuple[int, float]] = {}  # a seed and its deadline
        self._rounds = 0
        self._counts: Counter[str] = Counter()
        self._started = self._shown = time.monotonic()
        self._terminal = sys.stdout.isatty()

    def run(self, processes: int) -> bool:
        """Have rounds played, and report on them. Tell whether all passed."""
        try:
            with ExitStack() as stack:
                for _ in range(processes):
                    self._deal(stack.enter_context(_runner(self._limits.timeout)))
                failure = self._collect()
        except KeyboardInterrupt:
            self._summarize("Interrupted after")
            raise
        self._summarize("FAILED after" if failure else "Passed:")
        if failure:
            print(
                f"\n{failure.explanation}\n{Round.of(failure.seed)}\n\n"
                "To run this round's program again and again:\n"
                f"    ndflow stress --seed {failure.seed} --repeat",
                file=sys.stderr,
            )
        return failure is None

    def _deal(self, connection: Connection) -> None:
        seed = next(self._seeds)
        self._playing[connection] = seed, time.monotonic() + self._limits.timeout + _GRACE_SECONDS
        with suppress(OSError):  # If the process has died, waiting for its answer tells.
            connection.send(seed)

    def _collect(self) -> _Failure | None:
        while self._playing:
            answered = wait(list(self._playing), timeout=0.5)
            for connection, (seed, deadline) in list(self._playing.items()):
                if connection in answered:
                    answer = _receive(connection)
                    if isinstance(answer, str):
                        return _Failure(seed, answer)
                    self._count(connection, answer)
                elif time.monotonic() > deadline:
                    return _Failure(seed, "hang: even the round's watchdog does not answer\n")
            self._show_progress()
        return None

    def _count(self, connection: Connection, counts: Counter[str]) -> None:
        self._counts += counts
        self._rounds += 1
        del self._playing[connection]
        if self._seconds() < self._limits.seconds and self._operations() < self._limits.operations:
            self._deal(connection)

    def _seconds(self) -> float:
        return time.monotonic() - self._started

    def _operations(self) -> int:
        return self._counts["queued"] + self._counts["inline"]

    def _totals(self) -> str:
        seconds, operations = self._seconds(), self._operations()
        return (
            f"{self._rounds:,} rounds, {operations:,} operations in {seconds:.0f} s "
            f"({operations / seconds:,.0f} a second)"
        )

    def _show_progress(self) -> None:
        if time.monotonic() - self._shown >= (0.5 if self._terminal else 10):
            self._shown = time.monotonic()
            print(self._totals(), end="\x1b[K\r" if self._terminal else "\n", flush=True)

    def _summarize(self, verdict: str) -> None:
        counts = self._counts
        erase = "\r\x1b[K" if self._terminal else ""
        print(
            f"{erase}{verdict} {self._totals()}.\n{counts['queued']:,} went through a queue and "
            f"{counts['inline']:,} ran inline; {counts['dropped']:,} more were dropped unstarted.",
            flush=True,
        )


def _receive(connection: Connection) -> Counter[str] | str:
    try:
        answer: Counter[str] | str = connection.recv()
    except (EOFError, OSError):
        return "crash: the process that played the round has died\n"
    return answer

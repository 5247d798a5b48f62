"""A round: the settings, the cast and the program that one seed stands for."""

from __future__ import annotations

import gc
import random
import sys
from collections import Counter
from contextlib import nullcontext
from typing import Literal

import attrs

import ndflow as nd
from ndflow._stress.hosts import Asyncio, Host, Trio
from ndflow._stress.performance import perform
from ndflow._stress.timeline import Timeline, check_order
from ndflow._stress.writer import Outline

# With their weights. Views of 24 by 24 come from the pool, those of 96 by 96 are too large to run
# inline, and those of 257 by 257 are fused into native kernels, which take long to compile.
_OUTLINES = {
    Outline(n=3, episodes=6, statements=24, depth=0, storms=1): 25,
    Outline(n=3, episodes=4, statements=16, depth=3, storms=1): 25,
    Outline(n=3, episodes=1, statements=16, depth=1, sweeps=2, storms=1): 20,
    Outline(n=24, episodes=5, statements=20, depth=2, storms=1): 20,
    Outline(n=96, episodes=2, statements=16, depth=1): 6,
    Outline(n=257, episodes=1, statements=10, depth=1): 4,
}


@attrs.frozen
class Round:
    seed: int
    outline: Outline
    threads: int
    trio_tasks: int
    asyncio_tasks: int
    engine: Literal["threaded", "serial"]
    workers: int
    max_pending_ops: int
    max_pending_bytes: int
    gates: bool
    switch_interval: float
    collection_threshold: int
    delay_rate: float
    # Recording turns off the shortest path for small ops, so some rounds go without.
    recorded: bool

    @staticmethod
    def of(seed: int) -> Round:
        chance = random.Random(f"round {seed}")
        cramped = chance.random() < 0.15
        return Round(
            seed,
            outline=chance.choices(list(_OUTLINES), list(_OUTLINES.values()))[0],
            threads=chance.randint(1, 3),
            trio_tasks=chance.randint(0, 3),
            asyncio_tasks=chance.randint(0, 3),
            engine="serial" if chance.random() < 0.08 else "threaded",
            workers=chance.choice([1, 2, 3, 4, chance.randint(5, 16)]),
            max_pending_ops=chance.choice([1, 8, 64]) if cramped else 10_000,
            max_pending_bytes=chance.choice([1, 1 << 14]) if cramped else 128 << 20,
            # A thread that is held back behind its own gate would stall at every push.
            gates=not cramped,
            switch_interval=chance.choice([1e-6, 1e-5, 1e-4, 1e-3]),
            collection_threshold=chance.choice([200, *[50_000] * 7]),
            delay_rate=chance.choice([0, 0.002, 0.02]),
            recorded=chance.random() < 0.95,
        )

    def play(self) -> Counter[str]:
        """Run and check the round, and count its recorded operations by what became of them."""
        nd.configure(
            engine=self.engine,
            workers=self.workers,
            max_pending_ops=self.max_pending_ops,
            max_pending_bytes=self.max_pending_bytes,
        )
        sys.setswitchinterval(self.switch_interval)
        gc.set_threshold(self.collection_threshold)
        loops = (Trio(), self.trio_tasks), (Asyncio(), self.asyncio_tasks)
        cast = [(Host(), 1)] * self.threads + [(host, count) for host, count in loops if count]
        timeline = Timeline(self.seed, self.delay_rate)
        with timeline.recording() if self.recorded else nullcontext():
            perform(self.seed, self.outline, cast, gates=self.gates)
        check_order(timeline.uses)
        return Counter(
            "dropped" if not event.started else "inline" if event.inline else "queued"
            for event in timeline.events
        )

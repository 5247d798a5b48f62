"""Times ndflow beside its peers on a GPU, and prints the table of docs/gpu.md.

Usage: python -m benchmarks.gpu

Each library runs in a process of its own, which checks its results against NumPy before it times.
"""

from __future__ import annotations

import functools
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks import workloads
from benchmarks.gpu_libraries import LIBRARIES
from benchmarks.libraries import Library

ELEMENTS = 2**27
SAMPLE = np.s_[::4099]
CALLS_PER_WAIT = 10
BATCHES, SIDE = 32, 4096
LEAST_CALLS, LEAST_SECONDS = 7, 1.0

# The workload, the peer, and the most that ndflow's time may be of the peer's.
TARGETS = [
    ("chain", "cupy", 1 / 3),
    ("chain", "jax", 1.1),
    ("arithmetic", "cupy", 1 / 3),
    ("arithmetic", "jax", 1.1),
    ("lstm_small", "torch", 0.5),
    ("pipeline", "ndflow on one stream", 1 / 1.5),
]
# These put the targets in context.
COMPARISONS = [
    *((f"{name} x{CALLS_PER_WAIT}", peer, None) for name, peer, _ in TARGETS[:4]),
    ("lstm_small", "jax", None),
    ("pipeline", "cupy", None),
]


def median_milliseconds(call: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < LEAST_CALLS or sum(times) < LEAST_SECONDS:
        start = time.perf_counter()
        results = call()
        times.append(time.perf_counter() - start)
        del results  # As on the CPU, freeing them is not timed.
    return statistics.median(times) * 1000


@functools.cache
def large_inputs() -> list[Any]:
    generator = np.random.default_rng(0)
    return [generator.random(ELEMENTS, np.float32) for _ in range(3)]


def time_elementwise(library: Library, name: str, calls: int) -> float:
    """Return the time per call, with a wait after every so many."""
    run = getattr(workloads, name)
    function = library.prepare(functools.partial(run, library), True)
    inputs = library.wait([library.from_host(host) for host in large_inputs()])
    (expected,) = run(Library(), *(host[SAMPLE] for host in large_inputs()))
    actual = library.to_host(function(*inputs)[0][SAMPLE])
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)

    def call() -> object:
        return library.wait([function(*inputs)[0] for _ in range(calls)])

    return median_milliseconds(call) / calls


def time_lstm(library: Library) -> float:
    generator = np.random.default_rng(0)
    shapes = (200, 1, 64), (64, 256), (64, 256), (256,), (1, 64), (1, 64)
    hosts = [generator.normal(0, 0.2, shape).astype(np.float32) for shape in shapes]
    function = library.prepare(functools.partial(workloads.lstm, library), True)
    inputs = library.wait([library.from_host(host) for host in hosts])
    actual, expected = function(*inputs)[0], workloads.lstm(Library(), *hosts)[0]
    np.testing.assert_allclose(library.to_host(actual), expected, atol=2e-3)
    return median_milliseconds(lambda: library.wait(function(*inputs)))


def time_pipeline(library: Any) -> float:
    """Copy each batch to the GPU, multiply it by a matrix there, and copy the product back."""
    generator = np.random.default_rng(0)
    weights, first = generator.random((2, SIDE, SIDE), np.float32)
    batches = [first + number for number in range(BATCHES)]
    run = library.pipeline(batches, weights)
    for batch, product in zip(batches, run(), strict=True):
        np.testing.assert_allclose(np.asarray(product[::999]), batch[::999] @ weights, rtol=1e-4)
    return median_milliseconds(run)


def measure(library_name: str, names: list[str]) -> dict[str, Any]:
    library = LIBRARIES[library_name]()
    figures: dict[str, Any] = {"version": library.version()}
    for name in names:
        stem, _, calls = name.partition(" x")
        special = {"lstm_small": time_lstm, "pipeline": time_pipeline}.get(name)
        figures[name] = (
            special(library) if special else time_elementwise(library, stem, int(calls or 1))
        )
    return figures


def collect(rows: list[Any]) -> dict[str, dict[str, Any]]:
    figures = {}
    environment = {**os.environ, "NDFLOW_CACHE": "0", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    for library in LIBRARIES:
        names = dict.fromkeys(name for name, peer, _ in rows if library in (peer, "ndflow"))
        command = [sys.executable, "-m", "benchmarks.gpu", library, *names]
        done = subprocess.run(command, capture_output=True, text=True, env=environment)
        if done.returncode:
            print(f"{library} was not measured:\n{done.stderr[-2000:]}", file=sys.stderr)
        figures[library] = {} if done.returncode else json.loads(done.stdout)
    return figures


def main() -> int:
    rows = [*TARGETS, *COMPARISONS]
    figures = collect(rows)
    print("| Workload | ndflow, ms | Peer | Peer, ms | Ratio | Target |\n" + "| --- " * 6 + "|")
    for name, peer, target in rows:
        ours, theirs = figures["ndflow"].get(name), figures[peer].get(name)
        if not (ours and theirs):
            print(f"| `{name}` | | {peer} | | | not measured |")
            continue
        ratio = ours / theirs
        verdict = f"{target:.2f}: {'met' if ratio <= target else 'missed'}" if target else ""
        print(f"| `{name}` | {ours:.2f} | {peer} | {theirs:.2f} | {ratio:.2f} | {verdict} |")
    print(
        "\n" + ", ".join(f"{name} {found['version']}" for name, found in figures.items() if found)
    )
    return 0 if figures["ndflow"] else 1


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(json.dumps(measure(sys.argv[1], sys.argv[2:])))
    else:
        sys.exit(main())

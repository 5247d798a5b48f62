"""Times one workload on one library, in a process of its own, and prints the figures as JSON.

Usage: python -m benchmarks.measure WORKLOAD LIBRARY EXPECTED.npy [once]

The workload's first peer writes the expected result. The others are checked against it. With
`once`, only the first call is made.
"""

from __future__ import annotations

import functools
import json
import sys
import time
from typing import Any

import numpy as np

from benchmarks.libraries import LIBRARIES
from benchmarks.workloads import WORKLOADS, lstm_grad

# A shared machine has slow spells, and ten short calls can all fall within one.
LEAST_CALLS = 10
LEAST_MILLISECONDS = 1500


def measure(workload_name: str, library_name: str, expected: str, once: str = "") -> dict[str, Any]:
    workload, library = WORKLOADS[workload_name], LIBRARIES[library_name]()
    function = library.prepare(functools.partial(workload.run, library), workload.jit)
    if workload.compiled and library_name == "ndflow":
        function = library.module.compile(function)
    inputs = [library.from_host(host) for host in workload.inputs()]
    library.wait(inputs)

    def timed() -> tuple[float, list[Any]]:
        start = time.perf_counter()
        results = library.wait(function(*inputs))
        return (time.perf_counter() - start) * 1000, results

    first, results = timed()
    values = np.concatenate([library.to_host(result).ravel() for result in results])
    if library_name == workload.peers[0]:
        np.save(expected, values)
    else:
        wanted = np.load(expected)
        # A small element of a gradient is a sum of large ones.
        scale = max(1, np.abs(wanted).max() / 10) if workload.run is lstm_grad else 1
        np.testing.assert_allclose(values, wanted, rtol=1e-4, atol=1e-5 * scale)
    del results, values
    figures = {"first": first, "version": library.version()}
    if once:
        return figures
    times: list[float] = []
    while len(times) < LEAST_CALLS or sum(times) < LEAST_MILLISECONDS:
        times.append(timed()[0])
    return {**figures, "steady": min(times)}


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:])))

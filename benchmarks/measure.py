"""Times one workload on one library, in a process of its own, and prints the figures as JSON.

Usage: python -m benchmarks.measure WORKLOAD LIBRARY EXPECTED.npy

NumPy writes the expected result; any other library is checked against it before it is timed.
"""

from __future__ import annotations

import functools
import json
import sys
import time
from typing import Any

import numpy as np

from benchmarks.libraries import LIBRARIES
from benchmarks.workloads import WORKLOADS

# A shared machine has slow spells, and ten short calls can all fall within one.
LEAST_CALLS = 10
LEAST_MILLISECONDS = 2000


def measure(workload_name: str, library_name: str, expected: str) -> dict[str, Any]:
    workload, library = WORKLOADS[workload_name], LIBRARIES[library_name]()
    function = library.prepare(functools.partial(workload.run, library), workload.jit)
    inputs = [library.from_host(host) for host in workload.inputs()]
    library.wait(inputs)

    def timed() -> tuple[float, list[Any]]:
        start = time.perf_counter()
        results = library.wait(function(*inputs))
        return (time.perf_counter() - start) * 1000, results

    first, results = timed()
    values = np.stack([library.to_host(result) for result in results])
    if library_name == "numpy":
        np.save(expected, values)
    else:
        np.testing.assert_allclose(values, np.load(expected), rtol=1e-4, atol=1e-5)
    del results, values
    times: list[float] = []
    while len(times) < LEAST_CALLS or sum(times) < LEAST_MILLISECONDS:
        times.append(timed()[0])
    return {"first": first, "steady": min(times), "version": library.version()}


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:])))

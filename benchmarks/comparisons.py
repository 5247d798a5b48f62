"""The engine's own benchmarks: each row compares one probe's figure with another's."""

from __future__ import annotations

import json
import subprocess
import sys
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

# The name of a function in benchmarks/probes.py, and its arguments.
Probe = tuple[Any, ...]

SWITCH_INTERVAL_MILLISECONDS = 5.0
FLAT = 1.3  # as much as figures move between runs


class Row(NamedTuple):
    title: str
    ours: Probe
    reference_title: str
    reference: Probe | float
    target: float | None  # for the ratio of the two
    position: int = 0  # among the figures, if the probes give several


def _push_rows(shape: str) -> list[Row]:
    few, many = ("ndflow_push", shape, 10**4), ("ndflow_push", shape, 10**6)
    title = f"`push`, {shape} of 10^4, µs each"
    return [
        # Dask's cost per task grows with their number.
        Row(title, few, "Dask, 10^4", ("dask_push", shape, 10**4), 1 / 50),
        Row(title, few, "Dask, 10^3", ("dask_push", shape, 10**3), 1 / 50),
        Row(f"`push`, {shape} of 10^6, µs each", many, "10^4", few, FLAT),
    ]


def _backlog_row(position: int, unit: str) -> Row:
    few, many = (("backlog", count) for count in (10**5, 10**6))
    return Row(f"`backlog` of 10^6, {unit} each", many, "10^5", few, FLAT, position)


def _lateness_rows(workload: str) -> list[Row]:
    title, ours = f"`lateness` beside `{workload}`", ("lateness", workload, "ndflow")
    peer = "NumPy in a thread", ("lateness", workload, "numpy")
    limit = "switch interval", SWITCH_INTERVAL_MILLISECONDS
    return [
        Row(f"{title}, one worker, ms", (*ours, 1), *peer, 2),
        Row(f"{title}, all cores, ms", ours, *limit, 1),
    ]


_TILED = "`cholesky`, ms", ("ndflow_cholesky", None)

COMPARISONS = {
    "cholesky": [
        Row(*_TILED, "Dask", ("dask_cholesky",), 1),
        Row(*_TILED, "one worker", ("ndflow_cholesky", 1), 1 / 1.7),
    ],
    "push": [*_push_rows("chain"), *_push_rows("fan")],
    "backlog": [_backlog_row(0, "µs"), _backlog_row(1, "bytes")],
    "lateness": [*_lateness_rows("chain"), *_lateness_rows("small_loop")],
    "cancel": [
        Row(
            "`cancel` beside 50 loops, ms", ("cancellation", 50), "alone", ("cancellation", 0), None
        )
    ],
}


def collect(name: str, rounds: int) -> dict[Probe, Any]:
    """Run the probes in turn, round after round, so that a slow spell hits them alike."""
    sides = [side for row in COMPARISONS[name] for side in (row.ours, row.reference)]
    figures = defaultdict(list)
    for probe in [side for side in dict.fromkeys(sides) if isinstance(side, tuple)] * rounds:
        print(f"{name}: {' '.join(map(str, probe))}", file=sys.stderr)
        command = [sys.executable, "-m", "benchmarks.probes", probe[0], *map(json.dumps, probe[1:])]
        output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True)
        figures[probe].append(np.atleast_1d(json.loads(output.stdout)))
    return {probe: np.median(values, axis=0) for probe, values in figures.items()}


def table(names: list[str], rounds: int) -> list[list[str]]:
    lines = [["Figure", "ndflow", "Compared with", "Ratio", "Target"]]
    for name in names:
        figures = collect(name, rounds)
        for title, probe, reference_title, reference, target, position in COMPARISONS[name]:
            ours = figures[probe][position]
            theirs = figures[reference][position] if isinstance(reference, tuple) else reference
            ratio = ours / theirs
            verdict = target and f"{target:.2g}: {'met' if ratio <= target else 'missed'}"
            cells = f"{ours:.1f}", f"{reference_title}: {theirs:.1f}", f"{ratio:.3g}"
            lines.append([title, *cells, verdict or ""])
    return lines

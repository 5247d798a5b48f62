"""Times ndflow beside its peers, and prints the tables of docs/performance.md."""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

from benchmarks import comparisons
from benchmarks.libraries import LIBRARIES
from benchmarks.workloads import WORKLOADS

NAMES = [*WORKLOADS, *comparisons.COMPARISONS]

# By workload and library, the figures of each round.
Figures = dict[tuple[str, str], list[dict[str, Any]]]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(NAMES)}; default all")
    parser.add_argument("--rounds", type=int, default=3, help="processes per figure (default 3)")
    parser.add_argument("--mxnet-python", default=sys.executable, help="a Python that has MXNet")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(NAMES):
        parser.error(f"unknown workload {unknown.pop()}; choose from {', '.join(NAMES)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be 1 or more")
    return arguments


def collect(names: list[str], rounds: int, pythons: dict[str, str]) -> Figures:
    """Run the libraries in turn, round after round, so that a slow spell hits them alike."""
    figures: Figures = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        expected = str(Path(folder, "expected.npy"))
        for name in names:
            libraries = [item for item in (*WORKLOADS[name].peers, "ndflow") if item in pythons]
            for library in libraries * rounds:
                print(f"{name}: {library}", file=sys.stderr)
                command = [pythons[library], "-m", "benchmarks.measure", name, library, expected]
                output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True)
                figures[name, library].append(json.loads(output.stdout))
    return figures


def median(figures: Figures, name: str, library: str, key: str) -> float | None:
    rounds = figures.get((name, library))
    return statistics.median(figure[key] for figure in rounds) if rounds else None


def verdict(figures: Figures, name: str) -> list[str]:
    workload = WORKLOADS[name]
    times = {library: median(figures, name, library, "steady") for library in LIBRARIES}
    best, rival = min((time, rival) for rival in workload.rivals if (time := times[rival]))
    ratio = (times["ndflow"] or 0) / best
    met = "met" if ratio <= workload.target else "missed"
    return [f"{ratio:.2f} of {rival}", f"{workload.target:g}: {met}"]


def table(figures: Figures, names: list[str], key: str) -> list[list[str]]:
    extras = ["Ratio", "Target"] if key == "steady" else []
    header = [f"{key.capitalize()} call, ms", *LIBRARIES, *extras]
    rows = [header]
    for name in names:
        times = [median(figures, name, library, key) for library in LIBRARIES]
        cells = ["" if time is None else f"{time:.{1 if time > 1 else 2}f}" for time in times]
        rows.append([f"`{name}`", *cells, *(verdict(figures, name) if extras else [])])
    return rows


def print_table(rows: list[list[str]]) -> None:
    ruled = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    print("", *(f"| {' | '.join(row)} |" for row in ruled), sep="\n", flush=True)


def time_workloads(names: list[str], arguments: argparse.Namespace) -> None:
    pythons = {**dict.fromkeys(LIBRARIES, sys.executable), "mxnet": arguments.mxnet_python}
    if subprocess.run([pythons["mxnet"], "-c", "import mxnet"], capture_output=True).returncode:
        print("MXNet does not import, so it is left out", file=sys.stderr)
        del pythons["mxnet"]
    figures = collect(names, arguments.rounds, pythons)
    print_table(table(figures, names, "steady"))
    print_table(table(figures, names, "first"))
    versions = {library: rounds[0]["version"] for (_, library), rounds in figures.items()}
    print("\n" + ", ".join(f"{library} {version}" for library, version in versions.items()))


def main() -> None:
    arguments = parse_arguments()
    chosen = arguments.workloads or NAMES
    if names := [name for name in chosen if name in WORKLOADS]:
        time_workloads(names, arguments)
    if names := [name for name in chosen if name not in WORKLOADS]:
        print_table(comparisons.table(names, arguments.rounds))


if __name__ == "__main__":
    main()

"""Times ndflow beside its peers, and prints the tables of docs/performance.md."""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

from benchmarks import chart, comparisons, processes
from benchmarks.chart import Ratio
from benchmarks.libraries import LIBRARIES
from benchmarks.workloads import WORKLOADS

NAMES = [*WORKLOADS, *comparisons.COMPARISONS]
WARM = "ndflow, warm cache"  # a second process, which finds the kernels of the first on disk

# By workload and library, the figures of each round.
Figures = dict[tuple[str, str], list[dict[str, Any]]]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(NAMES)}; default all")
    parser.add_argument("--rounds", type=int, default=3, help="processes per figure (default 3)")
    parser.add_argument("--mxnet-python", default=sys.executable, help="a Python that has MXNet")
    parser.add_argument("--skip", nargs="+", default=[], metavar="WORKLOAD", help="leave these out")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg", help="also draw the ratios")
    arguments = parser.parse_args()
    if unknown := {*arguments.workloads, *arguments.skip} - set(NAMES):
        parser.error(f"unknown workload {unknown.pop()}; choose from {', '.join(NAMES)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be 1 or more")
    if arguments.chart and not arguments.chart.parent.is_dir():
        parser.error(f"--chart: there is no folder {arguments.chart.parent}")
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
                cache = tempfile.mkdtemp(dir=folder)
                command = pythons[library], "measure", name, library, expected
                figures[name, library].append(processes.run(*command, cache=cache))
                if os.listdir(cache):
                    figures[name, WARM].append(processes.run(*command, "once", cache=cache))
    return figures


def median(figures: Figures, name: str, library: str, key: str) -> float | None:
    rounds = figures.get((name, library))
    return statistics.median(figure[key] for figure in rounds) if rounds else None


def ratio_of(figures: Figures, name: str, key: str) -> Ratio | None:
    workload = WORKLOADS[name]
    target = workload.target if key == "steady" else workload.first_target
    if target is None:
        return None
    times = {library: median(figures, name, library, key) for library in LIBRARIES}
    best, rival = min((time, rival) for rival in workload.rivals if (time := times[rival]))
    title = name if key == "steady" else f"{name}, first call"
    return Ratio(title, (times["ndflow"] or 0) / best, rival, target)


def verdict(ratio: Ratio | None) -> list[str]:
    if ratio is None:
        return ["", ""]
    met = "met" if ratio.is_met else "missed"
    return [f"{ratio.value:.2f} of {ratio.peer}", f"{ratio.target:.2g}: {met}"]


def table(figures: Figures, names: list[str], key: str) -> list[list[str]]:
    ours, *peers = LIBRARIES
    columns = [ours, *peers] if key == "steady" else [ours, WARM, *peers]
    rows = [[f"{key.capitalize()} call, ms", *columns, "Ratio", "Target"]]
    for name in names:
        times = [median(figures, name, column, key) for column in columns]
        cells = ["" if time is None else f"{time:.{1 if time > 1 else 2}f}" for time in times]
        rows.append([f"`{name}`", *cells, *verdict(ratio_of(figures, name, key))])
    return rows


def print_table(rows: list[list[str]]) -> None:
    ruled = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    print("", *(f"| {' | '.join(row)} |" for row in ruled), sep="\n", flush=True)


def time_workloads(names: list[str], arguments: argparse.Namespace) -> list[Ratio]:
    pythons = {**dict.fromkeys(LIBRARIES, sys.executable), "mxnet": arguments.mxnet_python}
    if subprocess.run([pythons["mxnet"], "-c", "import mxnet"], capture_output=True).returncode:
        print("MXNet does not import, so it is left out", file=sys.stderr)
        del pythons["mxnet"]
    figures = collect(names, arguments.rounds, pythons)
    print_table(table(figures, names, "steady"))
    print_table(table(figures, names, "first"))
    versions = {library: rounds[0]["version"] for (_, library), rounds in figures.items()}
    versions.pop(WARM, None)
    print("\n" + ", ".join(f"{library} {version}" for library, version in versions.items()))
    ratios = (ratio_of(figures, name, key) for key in ("steady", "first") for name in names)
    return list(filter(None, ratios))


def main() -> None:
    arguments = parse_arguments()
    chosen = [name for name in arguments.workloads or NAMES if name not in arguments.skip]
    processes.compile_bytecode()
    ratios = []
    if names := [name for name in chosen if name in WORKLOADS]:
        ratios += time_workloads(names, arguments)
    if names := [name for name in chosen if name not in WORKLOADS]:
        results = [x for name in names for x in comparisons.measure(name, arguments.rounds)]
        print_table(comparisons.table(results))
        ratios += comparisons.charted(results)
    if arguments.chart:
        arguments.chart.write_text(chart.draw(ratios), encoding="utf-8")


if __name__ == "__main__":
    main()

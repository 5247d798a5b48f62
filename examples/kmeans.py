"""Cluster points with k-means, running several restarts at once.

Each restart is one `while_loop` that runs to convergence and selects each cluster's members with a
mask. Starting one returns at once, and trio awaits them all.

Data: a .npy file with one row of numbers per point. Without one, 200,000 points in 16 dimensions
are drawn in 8 overlapping clouds.

Expect a line as each restart converges, then the best restart's centres, its time beside that of
the same code on NumPy, and a trace to open at https://ui.perfetto.dev.
"""

from __future__ import annotations

import argparse
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import trio

import ndflow as nd

MAX_STEPS = 300


class Clustering(NamedTuple):
    centres: Any
    labels: Any
    inertia: Any  # the sum of squared distances to the nearest centre
    steps: Any


def kmeans(xp: Any, while_loop: Any, points: Any, start: Any) -> Clustering:
    """Run Lloyd's algorithm from the centres `start`. `xp` is ndflow or NumPy."""

    def nearest(centres: Any) -> Any:
        return xp.argmin((centres * centres).sum(1) - 2 * (points @ centres.T), axis=1)

    def step(centres: Any, moved: Any, steps: Any) -> Any:
        labels = nearest(centres)
        means = []
        for cluster in range(len(centres)):
            members = points[labels == cluster]  # How many there are depends on the data.
            count = members.shape[0]
            mean = members.sum(0) / (count + (count == 0))
            means.append(xp.where(count > 0, mean, centres[cluster]))
        updated = xp.stack(means)
        return None, (updated, xp.any(updated != centres), steps + 1)

    _, (centres, _, steps) = while_loop(
        lambda centres, moved, steps: moved, step, (start, True, 0), max_iterations=MAX_STEPS
    )
    labels = nearest(centres)
    return Clustering(centres, labels, ((points - centres[labels]) ** 2).sum(), steps)


def plain_while_loop(cond: Any, func: Any, loop_vars: Any, max_iterations: int) -> Any:
    """What `nd.while_loop` means, for a loop with no step output."""
    for _ in range(max_iterations):
        if not cond(*loop_vars):
            break
        _, loop_vars = func(*loop_vars)
    return None, loop_vars


async def run_restarts(host_points: Any, starts: list[Any]) -> list[Clustering]:
    points = nd.array(host_points)
    results: dict[int, Clustering] = {}

    async def restart(number: int) -> None:
        pending = kmeans(nd, nd.while_loop, points, nd.array(starts[number]))
        result = results[number] = Clustering(*[await array for array in pending])
        print(f"\r  restart {number + 1}: {result.steps} steps, inertia {result.inertia:.6g}")

    async def show_progress() -> None:
        began = trio.current_time()
        while sys.stdout.isatty() and len(results) < len(starts):
            elapsed = trio.current_time() - began
            print(f"\r  {len(results)} of {len(starts)} done, {elapsed:.1f} s", end="", flush=True)
            await trio.sleep(0.05)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(show_progress)
        for number in range(len(starts)):
            nursery.start_soon(restart, number)
    return [results[number] for number in range(len(starts))]


def choose_start(generator: np.random.Generator, points: Any, clusters: int) -> Any:
    """Choose centres by k-means++: each is likelier to be far from those before it."""
    centres = [generator.choice(points)]
    distances = np.full(len(points), np.inf)
    while len(centres) < clusters:
        distances = np.minimum(distances, ((points - centres[-1]) ** 2).sum(1))
        total = distances.sum()
        centres.append(generator.choice(points, p=distances / total if total else None))
    return np.stack(centres)


def make_points(generator: np.random.Generator, count: int = 200_000) -> Any:
    centres = generator.normal(scale=1, size=(8, 16))
    points = centres[generator.integers(8, size=count)] + generator.normal(size=(count, 16))
    return points.astype(np.float32)


def load_points(path: Path, clusters: int) -> Any:
    """Read a table of points, or raise ValueError to say why it is unusable."""
    try:
        with path.open("rb") as file:
            if file.read(6) != np.lib.format.MAGIC_PREFIX:
                raise ValueError("not a .npy file; write one with numpy.save")
        try:
            # Mapped, so that a header that claims too much is refused and not allocated.
            points = np.load(path, mmap_mode="r", allow_pickle=False)
        except Exception as error:
            raise ValueError(f"damaged, or not an array of numbers ({error})") from None
    except OSError as error:
        raise ValueError(error.strerror) from None
    if points.dtype.kind not in "biuf":
        raise ValueError(f"expected real numbers, got dtype {points.dtype}")
    if points.ndim != 2 or points.shape[1] == 0:
        raise ValueError(f"expected one row of numbers per point, got shape {points.shape}")
    if len(points) < clusters:
        raise ValueError(f"{len(points)} points are too few for {clusters} clusters")
    single = points.dtype.kind == "f" and points.dtype.itemsize <= 4
    with np.errstate(over="ignore"):
        points = np.array(points, np.float32 if single else np.float64, order="C")
    if not np.isfinite(points).all():
        raise ValueError(f"row {np.isfinite(points).all(1).argmin()} holds NaN or infinity")
    if np.abs(points).max() > np.sqrt(np.finfo(points.dtype).max / (16 * points.size)):
        raise ValueError("the values are too large to square; scale them down")
    return points


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Cluster points with k-means.")
    parser.add_argument("points", nargs="?", type=Path, help="a .npy file, one row per point")
    parser.add_argument("--clusters", type=int, default=8, help="default 8")
    parser.add_argument("--restarts", type=int, default=4, help="default 4")
    parser.add_argument("--trace", type=Path, default=Path("kmeans-trace.json"))
    arguments = parser.parse_args()
    if min(arguments.clusters, arguments.restarts) < 1:
        parser.error("--clusters and --restarts must be 1 or more")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    generator = np.random.default_rng(0)
    try:
        path = arguments.points
        points = load_points(path, arguments.clusters) if path else make_points(generator)
    except ValueError as error:
        sys.exit(f"kmeans: {arguments.points}: {' '.join(str(error).split())}")
    # Distances come from products, which lose digits far from the origin.
    origin = points.mean(0, dtype=np.float64).astype(points.dtype)
    points -= origin
    starts = [
        choose_start(generator, points, arguments.clusters) for _ in range(arguments.restarts)
    ]
    print(f"{len(points):,} points in {points.shape[1]} dimensions, {arguments.clusters} clusters")

    try:
        with nd.tracing(arguments.trace):
            began = time.perf_counter()
            results = trio.run(run_restarts, points, starts)
            seconds = time.perf_counter() - began
    except OSError as error:
        sys.exit(f"kmeans: {error}")
    best = min(results, key=lambda result: result.inertia)
    print(f"Best inertia: {best.inertia:.6g}")
    sizes = np.bincount(best.labels, minlength=arguments.clusters)
    for size, centre in zip(sizes, best.centres + origin, strict=True):
        text = np.array2string(centre, precision=2, threshold=6, suppress_small=True)
        print(f"  {size:9,} points around {text}")

    print("Running the same code on NumPy ...", flush=True)
    began = time.perf_counter()
    inertia = min(kmeans(np, plain_while_loop, points, start).inertia for start in starts)
    numpy_seconds = time.perf_counter() - began
    print(f"ndflow {seconds:.2f} s, NumPy {numpy_seconds:.2f} s (best inertia {inertia:.6g})")
    print(f"Trace: {arguments.trace} (open it at https://ui.perfetto.dev)")


if __name__ == "__main__":
    main()

"""The workloads, each written once against a `Library`, with its inputs and its target."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from benchmarks.libraries import Library

PEERS = ("numpy", "torch", "jax", "mxnet")


@dataclass(frozen=True)
class Workload:
    run: Callable[..., list[Any]]
    shapes: list[tuple[int, ...]]
    # ndflow's time should be at most `target` times that of the best of the `rivals`.
    target: float
    rivals: tuple[str, ...]
    peers: tuple[str, ...] = PEERS
    jit: bool = True  # whether JAX compiles it whole
    compiled: bool = False  # whether ndflow does
    bounds: tuple[float, float] = (0, 1)  # of the inputs
    first_target: float | None = None  # like `target`, for the first call with an empty cache

    def inputs(self) -> list[Any]:
        generator, (low, high) = np.random.default_rng(0), self.bounds
        return [low + (high - low) * generator.random(shape, np.float32) for shape in self.shapes]


def small_ops(library: Library, z: Any, y: Any) -> list[Any]:
    for _ in range(5000):
        z = z + y
    return [z]


def chain(library: Library, a: Any, b: Any, c: Any) -> list[Any]:
    return [library.module.tanh(a * b + c) * a - b]


def arithmetic(library: Library, a: Any, b: Any, c: Any) -> list[Any]:
    return [library.module.sqrt((a - b) * (a - b) + (b - c) * (b - c)) / (c + 1) + 2 * a]


def stencil(library: Library, start: Any) -> list[Any]:
    u = library.copy(start)
    for _ in range(20):
        u = library.set_interior(
            u, 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
        )
    return [u]


def mask(library: Library, d: Any) -> list[Any]:
    return [library.select_rows(d, d[:, 0] > 0.5).mean(0)]


def independent(library: Library, *arrays: Any) -> list[Any]:
    return [library.sort(array) for array in arrays]


def small_loop(library: Library, z: Any, y: Any, steps: int = 5000) -> list[Any]:
    return [library.iterate(lambda z: z * 0.5 + y, z, steps)]


def lstm(library: Library, rows: Any, wx: Any, wh: Any, bias: Any, *states: Any) -> list[Any]:
    tanh, width = library.module.tanh, wh.shape[0]

    def step(x: Any, states: Any) -> Any:
        h, c = states
        gates = x @ wx + h @ wh + bias
        i, f, o, g = (gates[:, k * width : (k + 1) * width] for k in range(4))
        c = library.sigmoid(f) * c + library.sigmoid(i) * tanh(g)
        h = library.sigmoid(o) * tanh(c)
        return h, (h, c)

    return [library.scan(step, rows, states)]


def lstm_grad(library: Library, rows: Any, *others: Any) -> list[Any]:
    def loss(weights: Any) -> Any:
        return lstm(library, rows, *weights, *others[3:])[0].sum()

    return library.gradient(loss, others[:3])


def _recurrent(run: Any, sizes: tuple[int, int, int], target: float, *rivals: str) -> Workload:
    steps, batch, width = sizes
    shapes = [(steps, batch, width), *[(width, 4 * width)] * 2, (4 * width,), *[(batch, width)] * 2]
    peers = ("torch", "jax") if run is lstm_grad else ("numpy", "torch", "jax")
    return Workload(run, shapes, target, rivals or peers, peers, compiled=True, bounds=(-0.1, 0.1))


def _large(function: str, *shapes: tuple[int, ...]) -> Workload:
    """One call of the function of this name."""

    def run(library: Library, *arrays: Any) -> list[Any]:
        result = attrgetter(function)(library.module)(*arrays)
        return list(result) if isinstance(result, tuple) else [result]

    return Workload(run, list(shapes), 1.1, ("numpy",), ("numpy",))


_SMALL, _WIDE = (200, 1, 64), (100, 32, 256)

WORKLOADS = {
    "small_ops": Workload(small_ops, [(16,)] * 2, 1.0, ("torch",), jit=False),
    "chain": Workload(chain, [(2**23,)] * 3, 0.5, ("jax",)),
    "arithmetic": Workload(arithmetic, [(2**23,)] * 3, 0.5, ("jax",)),
    "stencil": Workload(stencil, [(1500, 1500)], 0.6, PEERS),
    "mask": Workload(mask, [(500_000, 16)], 0.7, PEERS, jit=False),
    "independent": Workload(independent, [(2**20,)] * 16, 0.57, ("numpy",), ("numpy", "dask")),
    "small_loop": Workload(
        small_loop, [(16,)] * 2, 1.0, ("jax",), ("numpy", "torch", "jax"), compiled=True
    ),
    "long_loop": Workload(
        partial(small_loop, steps=10**6), [(16,)] * 2, 1.0, ("jax",), ("jax",), compiled=True
    ),
    "lstm_small": _recurrent(lstm, _SMALL, 0.8, "jax"),
    "lstm_small_grad": replace(_recurrent(lstm_grad, _SMALL, 0.8, "jax"), first_target=1 / 3),
    "lstm_wide": _recurrent(lstm, _WIDE, 0.9),
    "lstm_wide_grad": _recurrent(lstm_grad, _WIDE, 0.8),
    "matmul": _large("matmul", (2048, 2048), (2048, 2048)),
    "solve": _large("linalg.solve", (2048, 2048), (2048, 16)),
    "svd": _large("linalg.svd", (768, 768)),
    "sort": _large("sort", (2**23,)),
    "sum": _large("sum", (2**24,)),
}

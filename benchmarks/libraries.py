"""How each library spells the few things that differ. Each is imported only when it is used."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np


class Library:
    """NumPy, and the defaults for the others."""

    package = "numpy"

    def __init__(self) -> None:
        self.module: Any = importlib.import_module(self.package)

    def version(self) -> str:
        return str(importlib.import_module(self.package.partition(".")[0]).__version__)

    def prepare(self, function: Callable[..., Any], jit: bool) -> Callable[..., Any]:
        return function

    def from_host(self, host: Any) -> Any:
        return self.module.array(host)

    def to_host(self, array: Any) -> Any:
        return np.asarray(array)

    def wait(self, results: list[Any]) -> list[Any]:
        return results

    def copy(self, array: Any) -> Any:
        return array.copy()

    def set_interior(self, grid: Any, values: Any) -> Any:
        grid[1:-1, 1:-1] = values
        return grid

    def select_rows(self, data: Any, mask: Any) -> Any:
        return data[mask]

    def sort(self, array: Any) -> Any:
        return self.module.sort(array)

    def sigmoid(self, array: Any) -> Any:
        return 1 / (1 + self.module.exp(-array))

    def scan(self, step: Callable[..., Any], rows: Any, states: Any) -> Any:
        """Stack the outputs of `step(row, states)`, which gives one and the next states."""
        outputs = []
        for row in rows:
            output, states = step(row, states)
            outputs.append(output)
        return self.module.stack(outputs)

    def iterate(self, step: Callable[[Any], Any], state: Any, count: int) -> Any:
        for _ in range(count):
            state = step(state)
        return state

    def gradient(self, loss: Callable[[Any], Any], weights: Any) -> list[Any]:
        package = importlib.import_module(self.package.partition(".")[0])
        return list(package.grad(loss)(weights))


class Ndflow(Library):
    package = "ndflow"

    def scan(self, step: Callable[..., Any], rows: Any, states: Any) -> Any:
        return self.module.foreach(step, rows, states)[0]

    def iterate(self, step: Callable[[Any], Any], state: Any, count: int) -> Any:
        _, (state, _) = self.module.while_loop(
            lambda state, i: i < count, lambda state, i: (None, (step(state), i + 1)), (state, 0)
        )
        return state

    def wait(self, results: list[Any]) -> list[Any]:
        for result in results:
            result.wait_to_read()
        return results


class Torch(Library):
    package = "torch"

    def from_host(self, host: Any) -> Any:
        return self.module.tensor(host)

    def to_host(self, array: Any) -> Any:
        return array.numpy()

    def copy(self, array: Any) -> Any:
        return array.clone()

    def sigmoid(self, array: Any) -> Any:
        return array.sigmoid()

    def gradient(self, loss: Callable[[Any], Any], weights: Any) -> list[Any]:
        weights = [weight.detach().requires_grad_() for weight in weights]
        return list(self.module.autograd.grad(loss(weights), weights))


class Jax(Library):
    package = "jax.numpy"

    def prepare(self, function: Callable[..., Any], jit: bool) -> Callable[..., Any]:
        return importlib.import_module("jax").jit(function) if jit else function

    def wait(self, results: list[Any]) -> list[Any]:
        return [result.block_until_ready() for result in results]

    def set_interior(self, grid: Any, values: Any) -> Any:
        return grid.at[1:-1, 1:-1].set(values)

    def scan(self, step: Callable[..., Any], rows: Any, states: Any) -> Any:
        scan = importlib.import_module("jax.lax").scan
        return scan(lambda states, row: step(row, states)[::-1], states, rows)[1]

    def iterate(self, step: Callable[[Any], Any], state: Any, count: int) -> Any:
        loop = importlib.import_module("jax.lax").while_loop
        return loop(lambda x: x[1] < count, lambda x: (step(x[0]), x[1] + 1), (state, 0))[0]


class Mxnet(Ndflow):
    package = "mxnet.ndarray"

    def to_host(self, array: Any) -> Any:
        return array.asnumpy()

    def select_rows(self, data: Any, mask: Any) -> Any:
        return self.module.contrib.boolean_mask(data, mask)


class Dask(Library):
    package = "dask"

    def from_host(self, host: Any) -> Any:
        return self.module.delayed(host)

    def sort(self, array: Any) -> Any:
        return self.module.delayed(np.sort)(array)

    def wait(self, results: list[Any]) -> list[Any]:
        return list(self.module.compute(*results, scheduler="threads"))


LIBRARIES = {
    "ndflow": Ndflow,
    "numpy": Library,
    "torch": Torch,
    "jax": Jax,
    "mxnet": Mxnet,
    "dask": Dask,
}

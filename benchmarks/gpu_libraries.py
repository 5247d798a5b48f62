"""The libraries again, with their arrays on a GPU."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from benchmarks.libraries import Jax, Library, Ndflow, Torch

Pipeline = Callable[[], list[Any]]


class NdflowOnGpu(Ndflow):
    def from_host(self, host: Any) -> Any:
        return self.module.array(host, device=self.module.gpu())

    def pipeline(self, hosts: list[Any], weights: Any) -> Pipeline:
        nd, weights = self.module, self.from_host(weights)
        batches = [nd.asarray(host, copy=False) for host in hosts]
        return lambda: self.wait(
            [(batch.to_device(nd.gpu()) @ weights).to_device(nd.cpu()) for batch in batches]
        )


class NdflowOnOneStream(NdflowOnGpu):
    """The same engine, staging and threads, but its copies share the compute stream."""

    def __init__(self) -> None:
        super().__init__()
        card = importlib.import_module("ndflow.storage.device").card_of(self.module.gpu())
        card.upload = card.download = card.compute


class Cupy(Library):
    package = "cupy"

    def to_host(self, array: Any) -> Any:
        return array.get()

    def wait(self, results: list[Any]) -> list[Any]:
        self.module.cuda.get_current_stream().synchronize()
        return results

    def pipeline(self, hosts: list[Any], weights: Any) -> Pipeline:
        """One stream at its best: the host's memory is pinned beforehand, so nothing is staged."""
        cupy, weights = self.module, self.from_host(weights)
        pinned_like = importlib.import_module("cupyx").empty_like_pinned
        batches, products = list(map(pinned_like, hosts)), list(map(pinned_like, hosts))
        for batch, host in zip(batches, hosts, strict=True):
            batch[...] = host

        def run() -> list[Any]:
            for batch, product in zip(batches, products, strict=True):
                (cupy.asarray(batch) @ weights).get(out=product, blocking=False)
            return self.wait(products)

        return run


class TorchOnGpu(Torch):
    def from_host(self, host: Any) -> Any:
        return self.module.tensor(host, device="cuda")

    def to_host(self, array: Any) -> Any:
        return array.cpu().numpy()

    def wait(self, results: list[Any]) -> list[Any]:
        self.module.cuda.synchronize()
        return results


class JaxOnGpu(Jax):
    def from_host(self, host: Any) -> Any:
        jax = importlib.import_module("jax")
        return jax.device_put(host, jax.devices("gpu")[0])


LIBRARIES: dict[str, type[Library]] = {
    "ndflow": NdflowOnGpu,
    "ndflow on one stream": NdflowOnOneStream,
    "cupy": Cupy,
    "torch": TorchOnGpu,
    "jax": JaxOnGpu,
}

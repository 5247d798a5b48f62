"""Copies between the host and a GPU. They have streams of their own, and so overlap computation."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from ndflow.engine._operation import Operation
from ndflow.engine._scheduler import scheduler
from ndflow.ops.gpu import runs
from ndflow.ops.gpu.runs import Run, Steps
from ndflow.ops.inference import like_first
from ndflow.ops.registry import Op
from ndflow.ops.view import View
from ndflow.storage.device import Gpu, card_of
from ndflow.storage.pool import Buffer

TRANSFER = Op(
    "to_device", NotImplemented, like_first, like_first, work=lambda inputs, outputs: math.inf
)


def attach(operation: Operation, source: View, result: View, is_pinned: bool = False) -> None:
    """Make `operation` copy `source` to the new array `result`. One of the two is on a GPU."""
    is_upload = isinstance(result.device, Gpu)
    gpu = result.device if is_upload else source.device
    # Staging takes time on the host, which the GPU's one worker has not.
    operation.device = gpu if scheduler.closing else "copy"
    if is_upload:
        runs.attach(operation, card_of(gpu).upload, partial(_upload, source, result, is_pinned))
    else:
        runs.attach(operation, card_of(gpu).download, partial(_download, source, result))


def _upload(source: View, result: View, is_pinned: bool, run: Run) -> Steps[None]:
    result.chunk.adopt((yield from run.send(source.buffer(), is_pinned=is_pinned)))


def _download(source: View, result: View, run: Run) -> Steps[None]:
    # Pinned memory is scarce, and a forked child cannot read it, so the result is a copy.
    (staged,) = yield from run.read(source.buffer())
    host = result.chunk.allocate(staged.shape)
    runs.copy_on_host(staged, host)
    result.chunk.buffer = host


def fetch(view: View) -> Buffer:
    """Return a host copy of a view whose writers have ended. It waits for the copy alone."""
    buffer = view.buffer()
    if not isinstance(buffer, np.ndarray):
        card = card_of(view.device)
        try:
            with card.reading:
                buffer = runs.start_download(card, buffer)
            card.reading.finish()
        except KeyboardInterrupt:
            card.reading.finish()  # The copy must not outlast its memory.
            raise
    return np.array(buffer, order="C")

"""Stand-ins for arrays in NumPy's `shares_memory`, which looks at addresses and never reads."""

from __future__ import annotations

import sys
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

from ndflow._waiting import Waiting
from ndflow.ops.view import View
from ndflow.storage.chunk import Chunk
from ndflow.storage.cuda import is_on_gpu
from ndflow.storage.device import Remote
from ndflow.storage.pool import Buffer


def stand_ins(*items: Any) -> list[Any]:
    """Return host arrays that overlap just as `items` do. Copies would overlap with nothing."""
    remote: dict[Chunk, Buffer] = {}
    return [_stand_in(item, remote) for item in items]


def _stand_in(item: Any, remote: dict[Chunk, Buffer]) -> Any:
    if not isinstance(item, Waiting):
        return _at_its_address(item)
    item.wait_to_read()
    view = cast(View, item._value)
    if isinstance(view.chunk.buffer, np.ndarray):  # `access` would lend a GPU's scalar as a copy.
        return view.buffer()
    if type(view.device) is Remote:
        view = view.settled()
        whole = remote.setdefault(view.chunk, np.empty(view.chunk_shape(), np.uint8))
        return view.layout.window(whole) if view.layout else whole
    with sys.modules["ndflow"].access(item) as (buffer,):
        return _at_its_address(buffer)


def _at_its_address(buffer: Any) -> Any:
    """CUDA gives the host and all GPUs one space of addresses."""
    if not is_on_gpu(buffer):
        return buffer
    interface = buffer.__cuda_array_interface__
    if 0 in interface["shape"]:  # It has no address.
        return np.empty(0)
    return np.asarray(SimpleNamespace(__array_interface__=interface))

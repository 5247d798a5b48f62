"""Computing in float32 what would overflow or vanish halfway in float16."""

from __future__ import annotations

import numpy as np

from ndflow._ndarray import NDArray


def widened(x: NDArray) -> NDArray:
    return x.astype(np.float32) if x.dtype == np.float16 else x


def narrowed(result: NDArray, source: NDArray) -> NDArray:
    """Undo `widened(source)` on what was computed from it."""
    return result.astype(np.float16) if source.dtype == np.float16 else result

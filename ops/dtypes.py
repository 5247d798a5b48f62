"""The dtypes that arrays may have."""

from __future__ import annotations

from typing import Any

import numpy as np

from ndflow.storage.pool import DType


class UnsupportedDtype(TypeError, NotImplementedError):
    """A dtype that only NumPy has, so a call that came through NumPy can go back to it."""


def check_dtype(dtype: Any) -> DType:
    """Return `dtype` as a NumPy dtype in this machine's byte order."""
    checked: DType = np.dtype(dtype)
    if checked.kind not in "biufc":
        raise UnsupportedDtype(
            f"ndflow arrays hold bools and numbers, not dtype {checked}; "
            "convert the data with NumPy first"
        )
    return checked if checked.isnative else checked.newbyteorder("=")

"""Arrays with the storage types "csr" and "row_sparse"."""

from __future__ import annotations

from typing import Any

from ndflow._convert import ArrayLike, DTypeLike, ShapeLike, convert, device_of, to_shape, to_value
from ndflow._indexing import index_array
from ndflow._ndarray import NDArray, compute, view, wrap
from ndflow.ops import dispatch
from ndflow.ops.dtypes import check_dtype
from ndflow.ops.families.views import BROADCAST_TO
from ndflow.ops.inference import SPARSE
from ndflow.ops.plans import refuse_sparse_on_gpu
from ndflow.ops.sparse import kernels
from ndflow.ops.sparse.fallback import FallbackWarning
from ndflow.ops.view import constant
from ndflow.storage import sparse as layouts
from ndflow.storage.device import Device, choose_device
from ndflow.storage.pool import DType

__all__ = ["FallbackWarning", "from_rows", "to_rows", "to_scipy", "zeros"]


def zeros(
    stype: str, shape: ShapeLike, dtype: DTypeLike = None, device: Device | None = None
) -> NDArray:
    """Return an array of zeros with this storage type, float64 by default."""
    zero = _broadcast_zero(shape, check_dtype(dtype), choose_device(device))
    return compute(kernels.TOSTYPE, [zero], stype=stype)


def from_rows(
    rows: ArrayLike, values: ArrayLike, shape: ShapeLike, device: Device | None = None
) -> NDArray:
    """Return the row_sparse array whose row `rows[i]` is `values[i]`. Repeated rows add up."""
    device = choose_device(device or device_of([values, rows]))
    refuse_sparse_on_gpu(device, "from_rows")
    indices, stored = (
        wrap(convert(value, None, device, copy=False))
        for value in (index_array(rows, device)[0], to_value(values, device))
    )
    like = _broadcast_zero(shape, stored.dtype, device)
    return compute(kernels.FROM_ROWS, [like, indices, stored])


def to_rows(x: NDArray) -> tuple[NDArray, NDArray]:
    """Return the numbers of a row_sparse array's stored rows, in order, and their values.

    Both are dense copies. How many rows there are depends on data, so it does not wait.
    """
    rows, values = dispatch.apply(kernels.TO_ROWS, [to_value(x)])
    return wrap(rows), wrap(values)


def to_scipy(x: NDArray) -> Any:
    """Wait, and return a copy of a sparse matrix as a `scipy.sparse.csr_array`.

    SciPy has no float16, so that becomes float32.
    """
    if not isinstance(x, NDArray) or x.stype not in SPARSE:
        found = "a dense one" if isinstance(x, NDArray) else type(x).__name__
        raise TypeError(
            f"to_scipy: expected a sparse ndflow array, got {found}; convert it with tostype('csr')"
        )
    return layouts.to_scipy(x._sparse_contents("to_scipy"))


def _broadcast_zero(shape: ShapeLike, dtype: DType, device: Device) -> NDArray:
    return view(BROADCAST_TO, wrap(constant(0, dtype, device)), shape=to_shape(shape))

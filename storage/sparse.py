"""The two sparse layouts, and the buffer that holds one.

Invariants:
- A layout and its arrays never change, so results share them freely, but never with a dense array.
- What is stored is in order and has no duplicates. It may include zeros.
- All that is not stored has the value `fill`, which is zero or NaN. So scaling by infinity gives
  the dense answer, and stores no more than any other scaling.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any, ClassVar, Self

import attrs
import numpy as np

from ndflow.storage.pool import Buffer, DType, Pool

DENSE, CSR, ROW_SPARSE = "default", "csr", "row_sparse"


def load_scipy() -> Any:
    """Return `scipy.sparse`."""
    try:
        import scipy.sparse
    except ImportError as error:
        raise ImportError(
            "sparse arrays need SciPy; install ndflow's sparse extra, or run: pip install scipy"
        ) from error
    return scipy.sparse


def check_shape(stype: str, shape: tuple[int | None, ...] | None) -> None:
    """Check that an array of this shape can have this storage type."""
    if stype not in (DENSE, CSR, ROW_SPARSE):
        raise ValueError(
            f"the storage type must be {DENSE!r}, {CSR!r} or {ROW_SPARSE!r}, got {stype!r}"
        )
    if shape is None or stype == DENSE:
        return
    if stype == CSR and len(shape) != 2:
        raise ValueError(f"a csr array has two axes, got shape {shape}; reshape it first")
    if not shape:
        raise ValueError("a row_sparse array has at least one axis, got shape ()")
    if math.prod(extent or 1 for extent in shape) > sys.maxsize:
        raise ValueError(f"an array of shape {shape} has more elements than an index can count")


@attrs.frozen(eq=False)
class Sparse:
    """Some *items* of an array: elements, or whole rows. An item's *key* is its flat position."""

    stype: ClassVar[str]
    item_axes: ClassVar[int]  # how many leading axes pick out an item

    shape: tuple[int, ...]
    values: Buffer  # one for each stored item
    fill: Buffer  # 0-d

    @classmethod
    def from_keys(cls, shape: tuple[int, ...], keys: Buffer, values: Buffer, fill: Buffer) -> Self:
        raise NotImplementedError

    @classmethod
    def checked(cls, shape: tuple[int, ...], values: Buffer, fill: Buffer, **index: Buffer) -> Self:
        """Build one from parts that cannot be trusted. SciPy would follow any index."""
        check_shape(cls.stype, shape)
        if min(shape) < 0:
            raise ValueError(f"the shape {shape} has a negative extent")
        if fill.shape or fill.dtype != values.dtype or (fill and not np.isnan(fill)):
            raise ValueError("the fill must be one zero or NaN, with the dtype of the values")
        if not values.ndim or values.shape[1:] != shape[cls.item_axes :]:
            raise ValueError(f"values of shape {values.shape} do not fit the shape {shape}")
        if any(part.ndim != 1 or part.dtype.kind != "i" for part in index.values()):
            raise ValueError(f"the {' and the '.join(index)} must be vectors of signed integers")
        keys = cls._keys(shape, **{name: part.astype(np.int64) for name, part in index.items()})
        if len(keys) != len(values):
            raise ValueError(f"there are {len(values)} values for {len(keys)} positions")
        if (np.diff(keys) <= 0).any():
            raise ValueError("the positions must be in order, with no duplicates")
        return cls.from_keys(shape, keys, values, fill)

    @staticmethod
    def _keys(shape: tuple[int, ...], **index: Buffer) -> Buffer:
        """Return the keys that a layout's index arrays stand for, which must be in range."""
        raise NotImplementedError

    def union(self, other: Self) -> Self:
        """Return the items that either stores. Each has 1 for this one, plus 2 for the other."""
        raise NotImplementedError

    def index(self) -> tuple[Buffer, ...]:
        """Return the NumPy index that picks the stored items from the dense array."""
        raise NotImplementedError

    def take(self, rows: Buffer) -> Self:
        """Return these rows, which are in range and not negative."""
        raise NotImplementedError

    @classmethod
    def zeros(cls, shape: tuple[int, ...], dtype: DType) -> Self:
        values = np.empty((0, *shape[cls.item_axes :]), dtype)
        return cls.from_keys(shape, np.empty(0, np.int64), values, np.zeros((), dtype))

    @classmethod
    def from_dense(cls, dense: Buffer) -> Self:
        # A broadcast of zero may stand for more elements than could ever be looked at.
        if not dense[tuple(slice(None if stride else 1) for stride in dense.strides)].any():
            return cls.zeros(dense.shape, dense.dtype)
        stored = np.asarray(dense.any(axis=tuple(range(cls.item_axes, dense.ndim))))
        fill = np.zeros((), dense.dtype)
        return cls.from_keys(dense.shape, np.flatnonzero(stored), dense[stored], fill)

    @property
    def dtype(self) -> DType:
        return self.values.dtype

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._arrays().values())

    def to_dense(self, out: Buffer | None = None) -> Buffer:
        out = np.empty(self.shape, self.dtype) if out is None else out
        index = self.index()
        out[...] = self.fill
        out[index] = self.values
        return out

    def map(self, function: Callable[[Buffer], Any]) -> Self:
        """Apply an elementwise function, which returns new memory."""
        fill = np.asarray(function(self.fill))
        if fill and not np.isnan(fill):
            return self._stored_whole(function(self.to_dense()))
        return attrs.evolve(self, values=function(self.values), fill=fill)

    def without_fill(self) -> Self:
        """Return the same values, with nothing but zeros left out."""
        return self._stored_whole(self.to_dense()) if self.fill else self

    def _stored_whole(self, dense: Buffer) -> Self:
        count = math.prod(self.shape[: self.item_axes])
        values = dense.reshape(count, *self.shape[self.item_axes :])
        return self.from_keys(self.shape, np.arange(count), values, np.zeros((), dense.dtype))

    def counted_by(self, pool: Pool) -> Self:
        """Return the same in memory that `pool` counts. What it counts already is shared."""

        def counted(array: Buffer) -> Buffer:
            if getattr(array.base, "pool", None) is pool:
                return array
            return pool.adopt(np.array(array, order="C", copy=array.base is not None or None))

        arrays: dict[str, Any] = {name: counted(array) for name, array in self._arrays().items()}
        return attrs.evolve(self, **arrays)

    def _arrays(self) -> dict[str, Buffer]:
        fields = attrs.asdict(self, recurse=False)
        return {name: array for name, array in fields.items() if name not in ("shape", "fill")}


@attrs.frozen(eq=False)
class Csr(Sparse):
    """Row `i` has `values[starts[i]:starts[i + 1]]`, at the same part of `columns`."""

    stype = CSR
    item_axes = 2

    columns: Buffer
    starts: Buffer

    @classmethod
    def of(
        cls, shape: tuple[int, ...], values: Buffer, fill: Buffer, columns: Buffer, starts: Buffer
    ) -> Self:
        """Choose the index dtype that SciPy would, so that it never converts the indices."""
        dtype = np.int32 if max(*shape, len(values)) < 2**31 else np.int64
        return cls(shape, values, fill, np.asarray(columns, dtype), np.asarray(starts, dtype))

    @classmethod
    def from_keys(cls, shape: tuple[int, ...], keys: Buffer, values: Buffer, fill: Buffer) -> Self:
        rows, columns = np.divmod(keys, max(shape[1], 1))
        return cls.of(shape, values, fill, columns, _starts(np.bincount(rows, minlength=shape[0])))

    @staticmethod
    def _keys(shape: tuple[int, ...], **index: Buffer) -> Buffer:
        columns, starts = index["columns"], index["starts"]
        _check_range(columns, shape[1], "columns")
        _check_range(starts, len(columns) + 1, "starts")
        counts = np.diff(starts)
        if len(starts) != shape[0] + 1 or (counts < 0).any() or counts.sum() != len(columns):
            raise ValueError("the starts must rise from 0 to the number of columns, row by row")
        keys: Buffer = np.repeat(np.arange(shape[0]), counts) * shape[1] + columns
        return keys

    def union(self, other: Self) -> Self:
        marks = self.with_scipy(np.full(len(self.values), 1, np.int8))
        marks = marks + other.with_scipy(np.full(len(other.values), 2, np.int8))
        return self.of(self.shape, marks.data, self.fill, marks.indices, marks.indptr)

    def index(self) -> tuple[Buffer, ...]:
        return np.repeat(np.arange(self.shape[0]), np.diff(self.starts)), self.columns

    def take(self, rows: Buffer) -> Self:
        firsts = self.starts[rows]
        counts = self.starts[rows + 1] - firsts
        starts = _starts(counts)
        picked = np.repeat(firsts - starts[:-1], counts) + np.arange(starts[-1])
        shape = len(rows), self.shape[1]
        return self.of(shape, self.values[picked], self.fill, self.columns[picked], starts)

    def transposed(self) -> Self:
        # SciPy moves positions, not values, so that every dtype works.
        moved = self.with_scipy(np.arange(len(self.values), dtype=self.starts.dtype)).tocsc()
        values = self.values[moved.data]
        return self.of(self.shape[::-1], values, self.fill, moved.indices, moved.indptr)

    def with_scipy(self, values: Buffer, *, copy: bool = False) -> Any:
        """Return a SciPy array that has `values` at the stored positions."""
        return load_scipy().csr_array((values, self.columns, self.starts), self.shape, copy=copy)


@attrs.frozen(eq=False)
class RowSparse(Sparse):
    """Row `rows[i]` is `values[i]`."""

    stype = ROW_SPARSE
    item_axes = 1

    rows: Buffer

    @classmethod
    def from_keys(cls, shape: tuple[int, ...], keys: Buffer, values: Buffer, fill: Buffer) -> Self:
        return cls(shape, values, fill, np.asarray(keys, np.int64))

    @staticmethod
    def _keys(shape: tuple[int, ...], **index: Buffer) -> Buffer:
        _check_range(index["rows"], shape[0], "rows")
        return index["rows"]

    def union(self, other: Self) -> Self:
        rows = np.union1d(self.rows, other.rows)
        marks = np.isin(rows, self.rows) + 2 * np.isin(rows, other.rows)
        return self.from_keys(self.shape, rows, marks, self.fill)

    def index(self) -> tuple[Buffer, ...]:
        return (self.rows,)

    def take(self, rows: Buffer) -> Self:
        places = np.searchsorted(self.rows, rows)
        found = np.flatnonzero(places < len(self.rows))
        found = found[self.rows[places[found]] == rows[found]]
        shape = len(rows), *self.shape[1:]
        return self.from_keys(shape, found, self.values[places[found]], self.fill)


LAYOUTS: dict[str, type[Sparse]] = {CSR: Csr, ROW_SPARSE: RowSparse}


def _starts(counts: Buffer) -> Buffer:
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def _check_range(indices: Buffer, stop: int, name: str) -> None:
    if indices.size and not 0 <= int(indices.min()) <= int(indices.max()) < stop:
        raise ValueError(f"the {name} must be at least 0 and less than {stop}")


def as_layout(source: Sparse | Buffer, stype: str) -> Any:
    """Return dense or sparse contents in the layout of a sparse storage type."""
    check_shape(stype, source.shape)
    if not isinstance(source, Sparse):
        return LAYOUTS[stype].from_dense(source)
    if source.stype == stype:
        return source
    shape, fill = source.shape, source.fill
    if stype == CSR:
        keys = source.index()[0][:, None] * shape[1] + np.arange(shape[1])
        stored = source.values != fill
        return Csr.from_keys(shape, keys[stored], source.values[stored], fill)
    rows, columns = source.index()
    rows, places = np.unique(rows, return_inverse=True)
    values = np.full((len(rows), shape[1]), fill)
    values[places, columns] = source.values
    return RowSparse.from_keys(shape, rows, values, fill)


def scipy_dtype(dtype: DType) -> DType:
    """SciPy has every dtype but float16."""
    return np.dtype(np.float32) if dtype == np.float16 else dtype


def to_scipy(source: Sparse) -> Any:
    """Return a copy of a matrix as a `csr_array`."""
    matrix: Csr = as_layout(source, CSR).without_fill()
    return matrix.with_scipy(np.asarray(matrix.values, scipy_dtype(matrix.dtype)), copy=True)


def is_scipy(data: Any) -> bool:
    issparse = getattr(sys.modules.get("scipy.sparse"), "issparse", None)
    return issparse is not None and bool(issparse(data))


def from_scipy(data: Any) -> Sparse:
    """Copy a SciPy array: to csr if it is a matrix, and otherwise to row_sparse."""
    shape = tuple(map(int, data.shape))
    check_shape(CSR if len(shape) == 2 else ROW_SPARSE, shape)
    try:
        # SciPy's conversions trust the indices, so those are checked before and after.
        checked = _validated(data.copy())
        checked = _validated(checked.tocsr() if len(shape) == 2 else checked.tocoo())
    except (ValueError, IndexError) as error:
        raise ValueError(f"array: this SciPy {data.format} array is malformed: {error}") from None
    checked.sum_duplicates()
    values = np.asarray(checked.data, checked.dtype.newbyteorder("="))
    fill = np.zeros((), values.dtype)
    if len(shape) == 2:
        return Csr.of(shape, values, fill, checked.indices, checked.indptr)
    rows, places = np.unique(checked.coords[0], return_inverse=True)
    stored = np.zeros((len(rows), *shape[1:]), values.dtype)
    stored[places, *checked.coords[1:]] = values
    return RowSparse.from_keys(shape, rows, stored, fill)


def _validated(data: Any) -> Any:
    """Make the checks that copying a SciPy array does not."""
    if hasattr(data, "indptr"):
        if (np.diff(data.indptr) < 0).any():
            raise ValueError("indptr must not decrease")
        data.check_format(full_check=True)
    elif data.format == "lil" and list(map(len, data.rows)) != list(map(len, data.data)):
        raise ValueError("each row needs as many values as columns")
    return data


class SparseBuffer:
    """The buffer of a sparse chunk. A write replaces `contents`, for all who share the buffer."""

    __slots__ = ("contents",)

    def __init__(self, contents: Sparse) -> None:
        self.contents = contents

    @property
    def shape(self) -> tuple[int, ...]:
        return self.contents.shape

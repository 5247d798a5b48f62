"""The ops that only sparse storage needs, and the sparse kernels of those and of other ops.

A sparse kernel is called as `kernel(call, *operands)`. Each operand and result is a sparse layout
or a dense buffer; whoever runs the kernel gives a result its storage type. The kernel of a write
to a sparse array returns the new contents.
"""

from __future__ import annotations

import math
from typing import Any, TypeAlias

import attrs
import numpy as np

from ndflow.ops.families.elementwise import convert_into
from ndflow.ops.families.indexing import Indices, check_index, numpy_key
from ndflow.ops.gradients import IDENTITY, Array, Gradient, Pull, nd
from ndflow.ops.inference import CSR, DENSE, ROW_SPARSE, Known, like_first
from ndflow.ops.registry import Call, Op, Slice, WriteOp
from ndflow.ops.shapes import compatible
from ndflow.storage.pool import Buffer, DType
from ndflow.storage.sparse import Csr, RowSparse, Sparse, as_layout, check_shape, scipy_dtype

Contents: TypeAlias = Sparse | Buffer


def unchanged(call: Call, source: Contents) -> Contents:
    return source


def cast(source: Sparse, dtype: DType) -> Sparse:
    return source if source.dtype == dtype else source.map(lambda part: _converted(part, dtype))


def _converted(source: Buffer, dtype: DType) -> Buffer:
    out = np.empty(source.shape, dtype)
    convert_into(source, out=out)
    return out


def _dense(source: Contents) -> Buffer:
    return source.to_dense() if isinstance(source, Sparse) else source


def astype(call: Call, source: Sparse) -> Sparse:
    return cast(source, call.attributes["dtype"])


def assign(call: Call, target: Contents, value: Contents) -> Contents | None:
    """Write all of the target. A sparse value has the target's shape."""
    if isinstance(value, Sparse):
        value = cast(value, target.dtype)
        if isinstance(target, Sparse):
            return value
        value.to_dense(target)
        return None
    if value.dtype != target.dtype:
        value = _converted(value, target.dtype)
    extra = max(value.ndim - len(target.shape), 0)
    return np.broadcast_to(value.reshape(value.shape[extra:]), target.shape)


# Arithmetic. The op's own kernel is a ufunc, which is applied to what is stored and to the fill.


def scale(call: Call, *operands: Contents) -> Sparse:
    """One operand is sparse, and any other is 0-d."""
    (source,) = (operand for operand in operands if isinstance(operand, Sparse))
    return source.map(lambda part: call.op.kernel(*(part if x is source else x for x in operands)))


def combine_sparse(call: Call, left: Sparse, right: Sparse) -> Sparse:
    if left.stype != right.stype:
        left, right = as_layout(left, CSR), as_layout(right, CSR)
    union = left.union(right)
    sides = []
    for side, mark in (left, 1), (right, 2):
        values = side.values
        if len(values) < len(union.values):
            values = np.full((len(union.values), *values.shape[1:]), side.fill)
            values[np.flatnonzero(union.values & mark)] = side.values
        sides.append(values)
    fill = np.asarray(call.op.kernel(left.fill, right.fill))
    return attrs.evolve(union, values=call.op.kernel(*sides), fill=fill)


def combine_with_dense(call: Call, *operands: Contents) -> Buffer:
    (index,) = (operand.index() for operand in operands if isinstance(operand, Sparse))
    out: Buffer = call.op.kernel(*(x.fill if isinstance(x, Sparse) else x for x in operands))
    out[index] = call.op.kernel(
        *(x.values if isinstance(x, Sparse) else x[index] for x in operands)
    )
    return out


def combine_into(call: Call, target: Buffer, _: Buffer, source: Sparse) -> None:
    ufunc, index = call.attributes["ufunc"], source.index()
    updated = ufunc(target[index], source.values)
    if source.fill:
        ufunc(target, source.fill, out=target)
    target[index] = updated


def matmul(call: Call, left: Contents, right: Contents) -> Buffer:
    """One side is a sparse matrix. The dense side's other axes are flattened into columns."""
    (dtype,) = call.dtypes([left.dtype, right.dtype])
    if isinstance(left, Sparse):
        assert not isinstance(right, Sparse)
        matrix, dense, axis = left, right, max(right.ndim - 2, 0)
    else:
        assert isinstance(right, Sparse)
        matrix, dense, axis = right, left, left.ndim - 1
    dense = np.moveaxis(dense, axis, 0)
    columns = dense.reshape(len(dense), math.prod(dense.shape[1:]))
    product = _product(as_layout(matrix, CSR), columns, scipy_dtype(dtype), matrix is right)
    product = product.reshape(len(product), *dense.shape[1:])
    return np.moveaxis(product, 0, axis).astype(dtype, copy=False)


def _product(matrix: Csr, columns: Buffer, dtype: DType, transposed: bool) -> Buffer:
    def times(values: Buffer, dense: Buffer) -> Buffer:
        sparse = matrix.with_scipy(values)
        return np.asarray((sparse.T if transposed else sparse) @ dense)

    product = times(np.asarray(matrix.values, dtype), np.asarray(columns, dtype))
    if matrix.fill or not np.isfinite(columns).all():
        # SciPy skips what is not stored, but 0 * inf is NaN. Count how many such terms it met.
        spoiling = ~np.isfinite(columns) | bool(matrix.fill)
        met = times(np.ones(len(matrix.values), np.intp), spoiling.astype(np.intp))
        product[met < spoiling.sum(axis=0)] = (
            complex(np.nan, np.nan) if dtype.kind == "c" else np.nan
        )
    return product


def permute(call: Call, source: Sparse) -> Csr:
    matrix: Csr = as_layout(source, CSR)
    return matrix if call.shapes([(1, 2)]) == [(1, 2)] else matrix.transposed()


# Picking rows.


def _as_rows(indices: Buffer, extent: int) -> Buffer:
    """Return indices as one axis of row numbers that are in range and not negative."""
    if indices.size:
        check_index(int(indices.min()), extent, 0)
        check_index(int(indices.max()), extent, 0)
    rows = indices.astype(np.int64).reshape(-1)
    rows[rows < 0] += extent
    return rows


def take(call: Call, source: Sparse, indices: Buffer) -> Contents:
    picked = source.take(_as_rows(indices, source.shape[0]))
    if indices.ndim == 1:
        return picked
    return picked.to_dense().reshape((*indices.shape, *source.shape[1:]))


def mask(call: Call, source: Sparse, kept: Buffer) -> Sparse:
    return source.take(np.flatnonzero(kept))


def index(call: Call, source: Sparse, *arrays: Buffer) -> Any:
    """The key's first entry picks rows. Only after an integer may the others pick anything."""
    first, *rest = call.attributes["key"]
    if arrays:
        return (take if type(first) is Indices else mask)(call, source, *arrays)
    if type(first) is Slice:
        return source.take(np.arange(*slice(*first).indices(source.shape[0])))
    row = _dense(take(call, source, np.array(first)))
    return row[numpy_key(tuple(rest), ())]


# Row-sparse arrays and their parts.


def from_rows(call: Call, like: Buffer, indices: Contents, values: Contents) -> RowSparse:
    rows = _as_rows(_dense(indices), len(like))
    given = _dense(values).reshape(len(rows), *like.shape[1:])
    keys, firsts, places = np.unique(rows, return_index=True, return_inverse=True)
    sums = _converted(given[firsts], like.dtype)
    repeats = np.delete(np.arange(len(rows)), firsts)  # `add.at` is slow, so it gets only these.
    np.add.at(sums, places[repeats], _converted(given[repeats], like.dtype))
    return RowSparse.from_keys(like.shape, keys, sums, np.zeros((), like.dtype))


def to_rows(call: Call, source: RowSparse) -> tuple[Buffer, Buffer]:
    source = source.without_fill()
    return source.rows.copy(), source.values.copy()


def rows_gradient(like: Array, indices: Array, values: Array) -> Array:
    """Return the row_sparse array, like `like`, in which `values` are added at rows `indices`."""
    return like._apply(FROM_ROWS, indices, values)


def _tostype_shape(inputs: Known, outputs: Known, *, stype: str) -> tuple[Known, Known]:
    check_shape(stype, inputs[0])
    return like_first([(None, None)] if inputs[0] is None and stype == CSR else inputs, outputs)


def _from_rows_shape(inputs: Known, outputs: Known) -> tuple[Known, Known]:
    like, indices, values = inputs
    check_shape(ROW_SPARSE, like)
    if like is not None and indices is not None and not compatible(values, indices + like[1:]):
        raise ValueError(
            f"rows of shape {indices} in an array of shape {like} need values of shape "
            f"{indices + like[1:]}, got {values}"
        )
    return like_first(inputs, outputs)


def _from_rows_dtype(inputs: Known, outputs: Known) -> tuple[Known, Known]:
    if inputs[1] is not None and inputs[1].kind not in "iu":
        raise TypeError(f"the rows must be integers, got {inputs[1]}; convert them with astype")
    return like_first(inputs, outputs)


def _to_rows_stype(inputs: Known, outputs: Known) -> tuple[Known, Known]:
    if inputs[0] not in (ROW_SPARSE, None):
        raise TypeError(
            f"the array has storage type {inputs[0]!r}; convert it with tostype({ROW_SPARSE!r})"
        )
    return [ROW_SPARSE], [DENSE, DENSE]


def _pull_from_rows(pull: Pull) -> list[Array]:
    if not pull.wanted[2]:
        return [None, None, None]
    picked = nd.take(pull.grads[0], pull.inputs[1], axis=0)
    return [None, None, picked if picked.stype == DENSE else picked._apply(TOSTYPE, stype=DENSE)]


TOSTYPE = Op(
    "tostype",
    lambda source, stype: source,
    _tostype_shape,
    infer_stype=lambda inputs, outputs, stype: (inputs, [stype]),
    gradient=IDENTITY,
)
# The three below have only a sparse kernel.
FROM_ROWS = Op(
    "from_rows",
    NotImplemented,
    _from_rows_shape,
    _from_rows_dtype,
    lambda inputs, outputs: (inputs, [ROW_SPARSE]),
    gradient=Gradient(_pull_from_rows, lambda position, *counts: (1,) if position == 2 else ()),
    shape_only=True,
)
TO_ROWS = Op(
    "to_rows",
    NotImplemented,
    lambda inputs, outputs: (inputs, [(None,), inputs[0] and (None, *inputs[0][1:])]),
    lambda inputs, outputs: (inputs, [np.dtype(np.int64), inputs[0]]),
    _to_rows_stype,
    gradient=Gradient(
        lambda pull: [rows_gradient(pull.like(0), pull.outputs[0], pull.grads[1])],
        lambda *counts: (1,),
    ),
    num_outputs=2,
)
# `dense += sparse` or `-=`, as one write. The target is also its second input, so that it is read.
COMBINE_INTO = WriteOp("update", NotImplemented, like_first, like_first)

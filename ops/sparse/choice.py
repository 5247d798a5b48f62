"""Storage inference: whether a call takes its dense kernel, a sparse kernel or the fallback.

A result's storage type follows from the op, its attributes, and its inputs' storage types and
ranks. It never follows from extents, which may be learnt later, or from values.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ndflow.ops.families import views
from ndflow.ops.families.elementwise import ASTYPE, COPY, UFUNCS
from ndflow.ops.families.indexing import ASSIGN, GATHER, INDEX, TAKE, Indices, Key, Mask
from ndflow.ops.families.like import CHECK_INPUT
from ndflow.ops.families.masks import BOOLEAN_MASK
from ndflow.ops.families.products import MATMUL
from ndflow.ops.inference import CSR, DENSE, default_storage
from ndflow.ops.registry import Call, Late, Op, Slice, WriteOp, named
from ndflow.ops.shapes import compatible
from ndflow.ops.sparse import kernels
from ndflow.ops.values import Type
from ndflow.storage.sparse import check_shape


class Choice(NamedTuple):
    stypes: tuple[str, ...]  # of the results; for a write op, of its target
    # The op's dense kernel runs on densified inputs, and sparse results are converted back.
    falls_back: bool = False
    kernel: Callable[..., Any] | None = None  # a sparse kernel, if one runs


def choose(call: Call, inputs: Sequence[Type]) -> Choice:
    """Shapes and dtypes may be unknown. An unknown rank can make a result dense."""
    op, given = call.op, [type.stype for type in inputs]
    stypes = tuple(
        given[:1] if isinstance(op, WriteOp) else (stype or DENSE for stype in call.stypes(given))
    )
    try:
        for stype in stypes:
            check_shape(stype, None)
    except ValueError as error:
        raise named(error, op.name) from None
    if all(stype == DENSE for stype in (*given, *stypes)):
        return Choice(stypes)
    if op in _OWN_KERNELS:
        return Choice(stypes, kernel=_OWN_KERNELS[op])
    if op.shape_only and all(stype == DENSE for stype in (*given[1:], *stypes)):
        return Choice(stypes)
    choice = _RULES[op](call, *inputs[: len(inputs) - call.late]) if op in _RULES else None
    return choice or Choice(stypes, falls_back=True)


def may_give_sparse(op: Op) -> bool:
    """Tell whether some inputs may make a result sparse."""
    return op in _RULES or isinstance(op, WriteOp) or op.infer_stype is not default_storage


def is_sparse_update(call: Call, inputs: Sequence[Type]) -> bool:
    """Tell whether a call, if written to its first input, need touch only what is stored."""
    return (
        call.op in (UFUNCS[np.add], UFUNCS[np.subtract])
        and inputs[0].stype == DENSE != inputs[1].stype
        and inputs[0].shape == inputs[1].shape
    )


def is_everything(key: Key) -> bool:
    """Tell whether a key picks all of an array, in its own shape."""
    return all(entry is ... or (type(entry) is Slice and entry == Slice()) for entry in key)


def _rank(type: Type) -> int | None:
    return 2 if type.stype == CSR else None if type.shape is None else len(type.shape)


def _keeping(kernel: Callable[..., Any]) -> Callable[..., Choice]:
    """Return the rule of an op whose result has the storage type of its one input."""
    return lambda call, source: Choice((source.stype,), kernel=kernel)


def _assign(call: Call, target: Type, value: Type) -> Choice | None:
    fits = value.stype == DENSE or compatible(target.shape, value.shape)
    return Choice((target.stype,), kernel=kernels.assign) if fits else None


def _divide(call: Call, source: Type, scalar: Type) -> Choice | None:
    return Choice((source.stype,), kernel=kernels.scale) if scalar.shape == () else None


def _multiply(call: Call, left: Type, right: Type) -> Choice | None:
    return _divide(call, left, right) or _divide(call, right, left)


def _add(call: Call, left: Type, right: Type) -> Choice | None:
    fits = compatible(left.shape, right.shape)
    if DENSE in (left.stype, right.stype):
        return Choice((DENSE,), kernel=kernels.combine_with_dense) if fits else None
    if left.stype != right.stype and _rank(left) != _rank(right):
        return None
    stypes = (left.stype if left.stype == right.stype else CSR,)
    return Choice(stypes, not fits, kernels.combine_sparse if fits else None)


def _matmul(call: Call, left: Type, right: Type) -> Choice | None:
    sparse, other = (right, left) if left.stype == DENSE else (left, right)
    fits = other.stype == DENSE and _rank(sparse) in (2, None)
    return Choice((DENSE,), kernel=kernels.matmul) if fits else None


def _permute(call: Call, source: Type) -> Choice | None:
    return Choice((CSR,), kernel=kernels.permute) if _rank(source) == 2 else None


def _rows(kernel: Callable[..., Any], source: Type, indices: Type) -> Choice | None:
    if indices.stype != DENSE:
        return None
    return Choice((source.stype if _rank(indices) == 1 else DENSE,), kernel=kernel)


def _is_along_rows(call: Call, source: Type) -> bool:
    axis = call.attributes["axis"]
    return axis == 0 or (axis is not None and -axis == _rank(source))


def _take(call: Call, source: Type, indices: Type) -> Choice | None:
    return _rows(kernels.take, source, indices) if _is_along_rows(call, source) else None


def _mask(call: Call, source: Type, mask: Type) -> Choice | None:
    fits = _is_along_rows(call, source) and mask.stype == DENSE
    return Choice((source.stype,), kernel=kernels.mask) if fits else None


def _index(call: Call, source: Type, *arrays: Type) -> Choice | None:
    key = call.attributes["key"]
    if is_everything(key):
        return Choice((source.stype,), kernel=kernels.unchanged)
    first = type(key[0])
    if first in (int, Late) and not arrays:
        return Choice((DENSE,), kernel=kernels.index)
    if not is_everything(key[1:]):
        return None
    if first is Slice:
        return Choice((source.stype,), kernel=kernels.index)
    if first is Indices or (first is Mask and _rank(arrays[0]) == 1):
        return _rows(kernels.index, source, *arrays)
    return None


# These ops state their results' storage types themselves.
_OWN_KERNELS: dict[Op, Callable[..., Any]] = {
    kernels.TOSTYPE: kernels.unchanged,
    kernels.FROM_ROWS: kernels.from_rows,
    kernels.TO_ROWS: kernels.to_rows,
    kernels.COMBINE_INTO: kernels.combine_into,
}
# A rule is asked once an input is sparse. None stands for the fallback, with dense results.
_RULES: dict[Op, Callable[..., Choice | None]] = {
    COPY: _keeping(kernels.unchanged),
    CHECK_INPUT: _keeping(kernels.unchanged),
    ASTYPE: _keeping(kernels.astype),
    ASSIGN: _assign,
    UFUNCS[np.negative]: _keeping(kernels.scale),
    UFUNCS[np.positive]: _keeping(kernels.scale),
    UFUNCS[np.multiply]: _multiply,
    UFUNCS[np.divide]: _divide,
    UFUNCS[np.add]: _add,
    UFUNCS[np.subtract]: _add,
    MATMUL: _matmul,
    views.DETACH: _keeping(kernels.unchanged),
    views.TRANSPOSE: _permute,
    views.SWAPAXES: _permute,
    views.MOVEAXIS: _permute,
    INDEX: _index,
    GATHER: _index,
    TAKE: _take,
    BOOLEAN_MASK: _mask,
}

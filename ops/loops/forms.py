"""The statements of the ops that are not elementwise."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ndflow.ops.families import reductions
from ndflow.ops.families.elementwise import UFUNCS
from ndflow.ops.families.indexing import (
    GATHER,
    INDEX,
    SCATTER_ADD,
    TAKE,
    Indices,
    Mask,
    adds_before_rounding,
    along,
    numpy_key,
)
from ndflow.ops.families.ordering import CONCAT
from ndflow.ops.families.views import RESHAPE
from ndflow.ops.loops.statements import (
    Constant,
    Fold,
    Map,
    Place,
    Product,
    Unsuitable,
)
from ndflow.ops.loops.writer import Writer
from ndflow.ops.registry import Call, Late, WriteOp
from ndflow.ops.shapes import check_axes, is_fixed
from ndflow.storage.device import Gpu
from ndflow.storage.layout import Layout
from ndflow.storage.pool import Buffer

FOLDS = (
    *(reductions.SUM, reductions.MEAN, reductions.PROD, reductions.MAX, reductions.MIN),
    *(reductions.ARGMAX, reductions.ARGMIN, reductions.ANY, reductions.ALL),
)
# Each index costs a GPU's threads a barrier, so that a look-up of more is quicker on its own.
_MOST_INDICES_ON_A_GPU = 32


def join(writer: Writer, call: Call, out: Place, inputs: list[Place]) -> None:
    axis, start = call.attributes["axis"] % len(out.shape), 0
    for source in inputs:
        key: list[Any] = [slice(None)] * len(out.shape)
        stop = start + (source.shape[axis] if call.op is CONCAT else 1)
        key[axis], start = slice(start, stop) if call.op is CONCAT else start, stop
        writer.assign((out.viewed(out.layout.select(key)), source))


def matmul(writer: Writer, out: Place, *factors: Place) -> None:
    if max(len(factor.shape) for factor in factors) > 3 or out.dtype == np.float16:
        raise Unsuitable("native code has no matmul of float16, or of more than three axes")
    left, right = (x if x.dtype == out.dtype else writer.copy(x, out.dtype) for x in factors)
    if len(right.shape) == 1:
        right = right.viewed(right.layout.select([slice(None), None]))
    (rows, count), columns = (1, *left.shape)[-2:], right.shape[-1]
    if not (out.size and count):
        writer.statements += [Map(out, Constant(0, out.dtype))] * bool(out.size)
        return
    stack = out.size // (rows * columns)
    left, right = left.broadcast((stack, rows, count)), right.broadcast((stack, count, columns))
    target = out.viewed(Layout.contiguous((stack, rows, columns)))
    if count > 1:
        writer.statements.append(Product(target, left, right))
    else:  # An outer product is elementwise, and so may fuse.
        sides = (side.broadcast(target.shape) for side in (left, right))
        flat = [side.viewed(side.layout.reshape(out.shape) or side.layout) for side in sides]
        writer.map(out, UFUNCS[np.multiply], *flat)


def reduce(writer: Writer, call: Call, out: Place, source: Place) -> None:
    axes = check_axes(call.attributes["axis"], len(source.shape))
    kept = [axis for axis in range(len(source.shape)) if axis not in axes]
    source = source.viewed(source.layout.transpose([*kept, *sorted(axes)]))
    is_rounded = call.op is reductions.MEAN and out.dtype.kind != "f"
    is_empty = not math.prod(source.shape[len(kept) :])
    if is_empty or is_rounded or "c" in (source.dtype.kind, out.dtype.kind):
        raise Unsuitable(f"native code has no {call.op.name} of this shape and dtype")
    if out.size:
        target = out.viewed(Layout.contiguous(source.shape[: len(kept)]))
        writer.statements.append(Fold(target, source, call.op))


def gather(writer: Writer, call: Call, out: Place, source: Place, *arrays: Place) -> None:
    key = call.attributes.get("key")
    if call.op is TAKE:
        key = along(call.attributes["axis"] or 0, Indices())
        if call.attributes["axis"] is None:
            source = writer.view(Call(RESHAPE, {"shape": (-1,)}), source, ())
    _for_each_index(
        writer, call, key, source, arrays, out, lambda at, row: writer.assign((row, at))
    )


def scatter(writer: Writer, call: Call, target: Place, value: Place, *arrays: Place) -> None:
    def write(at: Place, row: Place) -> None:
        if call.op is SCATTER_ADD:
            writer.map(at, UFUNCS[np.add], at, row)
        else:
            writer.assign((at, row))

    if call.op is SCATTER_ADD and adds_before_rounding(target.dtype, value.dtype):
        raise Unsuitable(f"native code has no add.at of {value.dtype} to {target.dtype}")
    if value.base == target.base or value.dtype != target.dtype:
        value = writer.copy(value, target.dtype)
    arrays = tuple(writer.copy(x) if x.base == target.base else x for x in arrays)
    _for_each_index(writer, call, call.attributes["key"], target, arrays, value, write)


def _for_each_index(
    writer: Writer,
    call: Call,
    key: Any,
    indexed: Place,
    arrays: Sequence[Place],
    picked: Place,
    visit: Callable[[Place, Place], None],
) -> None:
    """Visit what each index picks of an array, and the matching part of `picked`."""
    if Mask in map(type, key):
        raise Unsuitable("it indexes with a mask")
    split = len(arrays) - call.late
    look_up = Call(GATHER, {"key": key}, late=call.late)
    shape: Any = look_up.shapes([x.shape for x in (indexed, *arrays)])[0]
    extents = np.broadcast_shapes(*(x.shape for x in arrays[:split]))
    if not is_fixed(shape) or not math.prod(shape):
        raise Unsuitable("it picks no element")
    if isinstance(writer.device, Gpu) and math.prod(extents) > _MOST_INDICES_ON_A_GPU:
        raise Unsuitable("it is large")
    # With one unknown extent for the indices, the op's own rule shows where their axes go.
    marked: Any = look_up.shapes([indexed.shape, *[(None,)] * split, *[()] * call.late])[0]
    axes = range(marked.index(None), marked.index(None) + len(extents))
    picked = picked.broadcast(shape)
    order = [*axes, *(axis for axis in range(len(shape)) if axis not in axes)]
    numbers = itertools.count(call.late)
    one = tuple(Late(next(numbers)) if type(entry) is Indices else entry for entry in key)
    index = Call(INDEX, {"key": one}, call.site, len(arrays))

    def explain(*hosts: Buffer) -> object:
        if call.late:  # The op checks these itself, and leaves its arrays to NumPy.
            scalars: list[Any] = [()] * (split + isinstance(call.op, WriteOp))
            call.bind(hosts[: call.late]).shapes([indexed.shape, *scalars])
        bound = index.bind([host.astype(np.intp) for host in hosts]).attributes["key"]
        return np.broadcast_to(0, indexed.shape)[numpy_key(bound, ())]

    def descend(part: Place, indices: Sequence[Place]) -> None:
        if indices[0].shape:
            writer.repeat(
                part.shape[0], lambda i: descend(part.row(i), [x.row(i) for x in indices])
            )
        else:
            visit(writer.view(index, indexed, [*arrays[split:], *indices], explain), part)

    first = picked.viewed(picked.layout.transpose(order))
    descend(first, [x.broadcast(extents) for x in arrays[:split]])

"""The gradient of picking rows of an array, as a row_sparse array that stores only those."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ndflow.ops.families.indexing import INDEX, Indices, Mask
from ndflow.ops.families.views import STRIDED
from ndflow.ops.gradients import Array, Scattered, nd
from ndflow.ops.registry import Call, Late, Slice
from ndflow.ops.shapes import is_fixed
from ndflow.ops.sparse.choice import is_everything
from ndflow.ops.sparse.kernels import rows_gradient


def of_look_up(like: Array, gradient: Scattered) -> Array | None:
    """Return the gradient of an array like `like`, or None if more than rows were picked."""
    key = gradient.key
    if key[0] is ... and len(key) - 1 == len(like.known_shape or ()):
        key = key[1:]
    if not (gradient.indices and is_everything(key[1:])):
        return None
    (picker,) = gradient.indices
    if type(key[0]) is Mask and len(picker.known_shape or ()) == 1:
        (picker,) = nd.nonzero(picker)
    elif type(key[0]) is not Indices:
        return None
    return rows_gradient(like, picker, gradient.values)


def of_view(like: Array, view: Call, late: Sequence[Array], gradient: Array) -> Array | None:
    """The same, given the gradient of a view."""
    shape, device = like.known_shape, like.device
    if not is_fixed(shape) or 0 in shape:
        return None
    if view.op is STRIDED:
        window, width = view.attributes["window"], math.prod(shape[1:])
        (first, before), (count, after) = (
            divmod(size, width) for size in (window.offset, math.prod(window.shape))
        )
        if before or after or not window.is_contiguous():
            return None
        rows = nd.arange(first, first + count, device=device)
        return rows_gradient(like, rows, gradient.reshape(count, *shape[1:]))
    key = view.attributes["key"] if view.op is INDEX else ()
    if not (key and is_everything(key[1:])):
        return None
    if type(key[0]) in (int, Late):
        return rows_gradient(like, late[0] if late else key[0], gradient)
    if type(key[0]) is Slice and not late:
        rows = nd.arange(*slice(*key[0]).indices(shape[0]), device=device)
        return rows_gradient(like, rows, gradient)
    return None

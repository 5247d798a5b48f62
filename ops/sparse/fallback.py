"""The dense fallback, for a call on sparse arrays that has no sparse kernel, and its warning."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

from ndflow.engine._scope import InnerScope, current_scope
from ndflow.engine._site import Site, user_site
from ndflow.ops.registry import Call, ViewOp, WriteOp
from ndflow.ops.sparse.kernels import Contents
from ndflow.ops.values import Type
from ndflow.storage.device import pool_of
from ndflow.storage.layout import Layout
from ndflow.storage.sparse import Sparse


class FallbackWarning(RuntimeWarning):
    """An op has no sparse kernel for its arrays, and so runs on dense copies of them."""

    __module__ = "ndflow.sparse"


# Python's record of the warnings given. It empties it whenever the filters change.
_registry: dict[Any, Any] = {}


def warn(name: str, site: Site | None = None) -> None:
    """Warn at the user's line, unless op `name` has warned under the present filters."""
    if site and isinstance(current_scope.get(), InnerScope):
        return  # A worker is replaying a call that warned when it was captured.
    text = (
        f"{name} has no sparse kernel for these arrays, so it runs on dense copies; "
        "where that is intended, convert them with tostype('default')"
    )
    path, line = site or user_site()
    if name in _registry.setdefault("warned", set()):
        _registry[text, FallbackWarning, line] = True
    warnings.warn_explicit(text, FallbackWarning, path, line, registry=_registry)
    _registry.setdefault("warned", set()).add(name)


def run_dense(call: Call, operands: Sequence[Contents], result: Type) -> Any:
    """Return what the op's dense kernel gives. For a write op, that is its target."""
    op, allocate = call.op, pool_of(result.device).allocate
    buffers = [
        x.to_dense(allocate(x.shape, x.dtype)) if isinstance(x, Sparse) else x for x in operands
    ]
    shape: Any = result.shape
    if isinstance(op, ViewOp):
        layout = op.kernel(Layout.contiguous(buffers[0].shape), shape, **call.attributes)
        assert layout is not None
        return layout.window(buffers[0])
    if op.fills_out:
        out = allocate(shape, result.dtype)
        op.kernel(*buffers, out=out, **call.attributes)
        return out
    returned = op.kernel(*buffers, **call.attributes)
    return buffers[0] if isinstance(op, WriteOp) else returned

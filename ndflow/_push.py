"""Pushing users' own functions into the dependency order."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from ndflow._ndarray import NDArray
from ndflow.engine import Var
from ndflow.engine._backpressure import hold_back
from ndflow.engine._operation import Operation
from ndflow.engine._site import user_site
from ndflow.engine._variable import Access
from ndflow.ops import dispatch, fusion, keys, tasks
from ndflow.ops.families.custom import read_only
from ndflow.ops.shapes import as_integer
from ndflow.ops.view import View, reads_of
from ndflow.storage.device import Device, choose_device

Resources: TypeAlias = Iterable[Var | NDArray]


def push(
    fn: Callable[..., object],
    reads: Resources = (),
    writes: Resources = (),
    *,
    device: Device | None = None,
    priority: int = 0,
    name: str | None = None,
) -> None:
    """Run `fn` on a worker, after earlier writes of `reads` and earlier uses of `writes`.

    `fn` gets the NumPy buffers of the arrays, reads (read-only) and then writes; a `Var` gives no
    argument. A write may also read. If `fn` raises, or one of the items has failed, the error
    sticks to `writes`. Among ready operations, a higher `priority` goes first.
    """
    _push(fn, reads, writes, device, priority, name, asynchronous=False)


def push_async(
    fn: Callable[..., object],
    reads: Resources = (),
    writes: Resources = (),
    *,
    device: Device | None = None,
    priority: int = 0,
    name: str | None = None,
) -> None:
    """Like `push`, but `fn` gets a last argument `done`, and holds its items until that is called.

    Call `done()` or `done(error)` once, from any thread.
    """
    _push(fn, reads, writes, device, priority, name, asynchronous=True)


def _push(
    fn: Callable[..., object],
    reads: Resources,
    writes: Resources,
    device: Device | None,
    priority: int,
    name: str | None,
    *,
    asynchronous: bool,
) -> None:
    if dispatch.is_capturing():
        raise RuntimeError(
            "push cannot be captured in a loop body or a branch; "
            "make the function an op with nd.register_op"
        )
    if not callable(fn) or inspect.iscoroutinefunction(fn):
        raise TypeError(f"push: fn must be a plain function, to run on a worker thread, got {fn!r}")
    read_variables, read_views = _split("reads", reads)
    write_variables, write_views = _split("writes", writes)
    for view in write_views:
        dispatch.check_writable(view)
    views = read_views + write_views
    home = dispatch.common_device("push", views)
    place = home if device is None else choose_device(device)
    run = partial(_run, fn, read_views, write_views, place, keys.stream.get().branch())
    read = read_variables + reads_of(read_views)
    read += [access for view in write_views for access in view.prerequisites()]
    written = [*write_variables, *write_views]
    operation = Operation(
        str(name or getattr(fn, "__name__", type(fn).__name__)),
        user_site(),
        place,
        run,
        read,
        written,
        sources=read + written,
        priority=as_integer(priority, "push: priority"),
        asynchronous=asynchronous,
    )
    fusion.release()
    hold_back()
    tasks.push(operation, views)


def _run(
    fn: Callable[..., object],
    reads: list[View],
    writes: list[View],
    device: Device,
    draws: keys.Stream,
    *done: Any,
) -> None:
    keys.stream.set(draws)
    buffers = [read_only(view.buffer()) for view in reads] + [view.buffer() for view in writes]
    with device:
        fn(*buffers, *done)


def _split(role: str, items: Resources) -> tuple[list[Access], list[View]]:
    variables: list[Access] = []
    values = []
    # A lone array is iterable too, by rows, which is never what is meant.
    for item in [items] if isinstance(items, Var | NDArray | np.ndarray) else items:
        if isinstance(item, Var):
            variables.append(item._variable)
        elif isinstance(item, NDArray):
            values.append(item._value)
        else:
            raise TypeError(
                f"push: {role} must hold ndflow arrays and nd.engine.Var objects, got "
                f"{type(item).__name__}; a Var can stand for any other resource"
            )
    return variables, dispatch.as_views(values)

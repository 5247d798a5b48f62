"""Gradients in MXNet's manner: attach them to arrays, record a computation, and go backward."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager

from ndflow import _leaves
from ndflow._convert import ArrayLike
from ndflow._ndarray import NDArray
from ndflow.ops import capture
from ndflow.ops.autograd import tape

__all__ = ["backward", "is_recording", "pause", "record"]


def record() -> AbstractContextManager[None]:
    """Record the calls in a `with` block, in this thread or task alone, for `backward`."""
    capture.refuse("autograd.record", _leaves.USE_GRAD)
    return tape.recording(tape.Tape())


def pause() -> AbstractContextManager[None]:
    """Treat what is computed in a `with` block as constant."""
    return tape.recording(None)


def is_recording() -> bool:
    """Tell whether calls are being recorded, by `record` or by `ndflow.grad`."""
    function = capture.active.get()
    return capture.taping.get() is not None or (function is not None and function.ask_if_taped())


def backward(
    heads: NDArray | Sequence[NDArray],
    out_grads: ArrayLike | Sequence[ArrayLike] | None = None,
    retain_graph: bool = False,
) -> None:
    """Like `NDArray.backward`, for the sum over several heads. It returns at once."""
    if isinstance(heads, NDArray):
        heads = [heads]
        match out_grads:
            case [NDArray()]:
                pass
            case _:  # Any other list is the elements of the one gradient.
                out_grads = [out_grads]
    if not isinstance(heads, list | tuple) or not all(isinstance(x, NDArray) for x in heads):
        raise TypeError(f"backward: heads must be an array or a list of them, got {heads!r}")
    if out_grads is None:
        out_grads = [None] * len(heads)
    if not isinstance(out_grads, list | tuple) or len(out_grads) != len(heads):
        raise ValueError(
            f"backward: out_grads must be a list with an array or None for each of the "
            f"{len(heads)} heads"
        )
    _leaves.backward(heads, out_grads, retain_graph)

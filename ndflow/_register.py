"""Adding an op of one's own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ndflow._convert import ArrayLike, Handle, to_values
from ndflow._ndarray import wrap
from ndflow.ops import dispatch
from ndflow.ops.families import custom
from ndflow.ops.inference import Rule
from ndflow.ops.shapes import as_integer


def register_op(
    name: str,
    compute: Callable[..., Any],
    *,
    num_outputs: int = 1,
    infer_shape: Rule | None = None,
    infer_dtype: Rule | None = None,
    infer_stype: Rule | None = None,
    gradient: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Return a function that runs `compute(*buffers, **attributes)` as an asynchronous op.

    The function's positional arguments are arrays, and its keyword arguments are attributes.
    Each `infer_*(inputs, outputs, **attributes)` takes two lists, with None for the unknown, and
    returns both, refined. Without them, the shapes are whatever `compute` returns, all inputs
    and outputs have one dtype, and storage is dense.

    `gradient(out_grad, output, *inputs, **attributes)` computes with ndflow's arrays, and returns a
    tuple with each input's gradient, or None for zero. With several outputs, its first two
    arguments are tuples. Without it, a gradient that reaches the op is an error.
    """
    if not isinstance(name, str) or not name:
        raise TypeError(f"register_op: name must be a string that is not empty, got {name!r}")
    optional = [infer_shape, infer_dtype, infer_stype, gradient]
    if not all(map(callable, [compute, *(item for item in optional if item is not None)])):
        raise TypeError(
            f"register_op: compute, the rules and gradient of '{name}' must be functions"
        )
    if as_integer(num_outputs, "register_op: num_outputs") < 1:
        raise ValueError(f"register_op: num_outputs must be 1 or more, got {num_outputs}")
    op = custom.define(name, compute, num_outputs, *optional)

    def function(*inputs: ArrayLike, **attributes: Any) -> Any:
        for key, attribute in attributes.items():
            if isinstance(attribute, Handle):
                raise TypeError(f"{name}: {key}= is an array; pass arrays by position, as inputs")
        frozen = {key: custom.snapshot(attribute) for key, attribute in attributes.items()}
        results = tuple(map(wrap, dispatch.apply(op, to_values(inputs), frozen)))
        return results[0] if num_outputs == 1 else results

    function.__name__ = function.__qualname__ = name
    function.__doc__ = compute.__doc__
    return function

"""Users' own ops. Their functions are checked at the border, and then run like any other op's."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ndflow.ops.dtypes import check_dtype
from ndflow.ops.families.samples import sample
from ndflow.ops.gradients import Array, Gradient, Pull, nd, partials
from ndflow.ops.inference import (
    DENSE,
    SPARSE,
    Known,
    Rule,
    default_storage,
    dynamic_shape,
    like_second,
    same_type,
)
from ndflow.ops.registry import Op
from ndflow.ops.shapes import Shape, compatible, is_fixed
from ndflow.ops.values import Kind
from ndflow.storage.cuda import is_on_gpu
from ndflow.storage.pool import Buffer
from ndflow.storage.sparse import is_scipy

# By name, the latest of each, for saved graphs to find.
REGISTERED: dict[str, Op] = {}


def define(
    name: str,
    compute: Callable[..., Any],
    num_outputs: int,
    infer_shape: Rule | None,
    infer_dtype: Rule | None,
    infer_stype: Rule | None,
    gradient: Callable[..., Any] | None,
) -> Op:
    def kernel(*buffers: Buffer, **attributes: Any) -> tuple[Buffer, ...]:
        results = compute(*map(read_only, buffers), **attributes)
        if num_outputs == 1 and not isinstance(results, tuple):
            results = (results,)
        if not isinstance(results, tuple | list) or len(results) != num_outputs:
            raise ValueError(f"{name} must return {num_outputs} result(s), got {_count(results)}")
        # Copies, because `compute` may keep what it returns.
        return tuple(_copy(name, result) for result in results)

    REGISTERED[name] = op = Op(
        name,
        kernel,
        _checked(infer_shape, "infer_shape", _as_shape, compatible, ValueError) or dynamic_shape,
        _checked(infer_dtype, "infer_dtype", check_dtype, operator.eq, TypeError) or same_type,
        _checked(infer_stype, "infer_stype", _as_stype, operator.eq, TypeError) or default_storage,
        gradient and _gradient(name, gradient),
        num_outputs,
        is_opaque=True,
    )
    return op


def _gradient(name: str, function: Callable[..., Any]) -> Gradient:
    """Wrap a user's gradient. Nothing says what it reads, so all is kept."""

    def rule(pull: Pull) -> list[Array]:
        *sides, inputs = (
            tuple(map(_protected, x)) for x in (pull.grads, pull.outputs, pull.inputs)
        )
        firsts = (side[0] if len(side) == 1 else side for side in sides)
        results = function(*firsts, *inputs, **pull.attributes)
        if not isinstance(results, tuple | list) or len(results) != len(pull.inputs):
            raise TypeError(
                f"the gradient of {name} must return a tuple of {len(pull.inputs)}, with an array "
                f"or None for each input, got {_count(results)}"
            )
        return [
            _checked_gradient(f"the gradient of {name} for input {i}", result, pull.like(i))
            if pull.wanted[i] and result is not None
            else None
            for i, result in enumerate(results)
        ]

    return Gradient(rule, lambda position, inputs, outputs: range(inputs + outputs))


def _protected(array: Array) -> Array:
    """Return an array as read-only, since other gradients share it."""
    value = array._value
    return array._wrap(value.with_kind(Kind.READ_ONLY)) if value.kind is Kind.WRITABLE else array


def _checked_gradient(what: str, result: Any, like: Array) -> Array:
    if not isinstance(result, nd.NDArray | np.ndarray | np.generic | int | float):
        raise TypeError(f"{what} must be an array or None, got {type(result).__name__}")
    array = result if isinstance(result, nd.NDArray) else nd.array(result, device=like.device)
    if array.dtype.kind == "c":
        raise TypeError(f"{what} must be real, got {array.dtype}")
    if array.dtype.kind != "f":
        array = array.astype(like.dtype)
    _check_shape(like.known_shape, array.known_shape, what)
    if is_fixed(like.known_shape) and is_fixed(array.known_shape):
        return array
    return like._apply(CHECK_SHAPE, array.to_device(like.device), what=what)


def _check_shape(wanted: Shape, found: Shape, what: str) -> None:
    if not compatible(wanted, found):
        raise ValueError(
            f"{what} has shape {found}, but that input has shape {wanted}; "
            "if the input was broadcast, sum over those axes"
        )


def _check_shape_rule(inputs: Known, outputs: Known, *, what: str) -> tuple[Known, Known]:
    _check_shape(inputs[0], inputs[1], what)
    return inputs, inputs[:1]


# Passes on its second input, once that is known to have the shape of the first.
CHECK_SHAPE = Op(
    "check_shape",
    lambda like, array, what: array,
    _check_shape_rule,
    like_second,
    gradient=partials(None, lambda g: g),
    shape_only=True,
    samples=lambda: [sample(shape, shape, what="it") for shape in [(2, 3), (0,)]],
)


def _copy(name: str, result: Any) -> Any:
    if is_scipy(result):
        raise TypeError(
            f"{name} returned a SciPy matrix; return a dense array, which is then converted to the "
            "storage type that infer_stype gives"
        )
    if not is_on_gpu(result):
        return np.array(result, order="C")
    if not hasattr(result, "copy"):
        raise TypeError(f"{name} returned a {type(result).__name__}; use cupy.from_dlpack on it")
    return result.copy()


def read_only(buffer: Buffer) -> Buffer:
    view = buffer.view()
    if not is_on_gpu(view):  # CuPy has no such flag.
        view.flags.writeable = False
    return view


def snapshot(attribute: Any) -> Any:
    """Copy the containers and host arrays in an attribute, since the op will run later."""
    if type(attribute) in (list, tuple, set):
        return type(attribute)(map(snapshot, attribute))
    if type(attribute) is dict:
        return {key: snapshot(item) for key, item in attribute.items()}
    return attribute.copy() if isinstance(attribute, np.ndarray) else attribute


def _count(results: Any) -> str:
    return str(len(results)) if isinstance(results, tuple | list) else type(results).__name__


def _as_shape(shape: Any) -> Shape:
    extents = tuple(None if extent is None else operator.index(extent) for extent in shape)
    if any(extent is not None and extent < 0 for extent in extents):
        raise ValueError(f"infer_shape gave {extents}; an unknown extent is None")
    return extents


def _as_stype(stype: Any) -> str:
    if stype not in (DENSE, *SPARSE):
        raise ValueError(f"infer_stype gave {stype!r}; choose one of {(DENSE, *SPARSE)}")
    return str(stype)


def _checked(
    rule: Rule | None,
    label: str,
    convert: Callable[[Any], Any],
    agree: Callable[[Any, Any], bool],
    conflict: type[Exception],
) -> Rule | None:
    """Wrap a user's rule: its answer must be well formed, and agree with what is known."""
    if rule is None:
        return None

    def refine(inputs: Known, outputs: Known, /, **attributes: Any) -> tuple[Known, Known]:
        try:
            answer = rule(list(inputs), list(outputs), **attributes)
        except TypeError as error:
            if "NoneType" not in str(error):
                raise
            raise TypeError(
                f"{label} must accept None, which stands for the unknown; given {inputs} and "
                f"{outputs}, it raised: {error}"
            ) from error
        sides = answer if isinstance(answer, tuple | list) else ()
        lengths = [len(side) if isinstance(side, tuple | list) else None for side in sides]
        if lengths != [len(inputs), len(outputs)]:
            raise TypeError(
                f"{label} must return (inputs, outputs), two lists of {len(inputs)} and "
                f"{len(outputs)} items, got {answer!r}"
            )
        refined, results = ([None if x is None else convert(x) for x in side] for side in sides)
        for position, (known, wanted) in enumerate(zip(inputs, refined, strict=True)):
            if known is not None and wanted is not None and not agree(known, wanted):
                raise conflict(f"{label} asks for {wanted} as input {position}, got {known}")
        return refined, results

    return refine

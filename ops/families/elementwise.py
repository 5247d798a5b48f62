"""Elementwise ops: NumPy's ufuncs, `where`, and the ops that copy or convert."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from ndflow.ops import shapes
from ndflow.ops.inference import Known, forward, given_dtype, like_first
from ndflow.ops.native import transcendental
from ndflow.ops.registry import ElementwiseOp, Late, Op, Promotable, known_extent
from ndflow.storage.pool import Buffer, DType

if TYPE_CHECKING:
    from ndflow.ops.native.lanes import Lanes

UFUNCS: dict[np.ufunc, ElementwiseOp] = {}

_BOOL = np.dtype(bool)
_broadcast = forward(shapes.broadcast)


def _define(
    ufunc: np.ufunc,
    lanes: Callable[..., Lanes] | None = None,
    kinds: str = "",
    *,
    compares: bool = False,
) -> None:
    # Not a cache on the dtypes alone: a dtype compares equal to the Python type that it holds.
    @functools.lru_cache(maxsize=None, typed=True)
    def resolve(*dtypes: Promotable) -> tuple[DType, ...]:
        try:
            if compares and all(dtype is int for dtype in dtypes):  # NumPy would use objects.
                dtypes = (np.dtype(int),) * len(dtypes)
            return ufunc.resolve_dtypes((*dtypes, None))
        except TypeError as error:
            listed = " and ".join(getattr(dtype, "__name__", str(dtype)) for dtype in dtypes)
            raise TypeError(f"not defined for {listed}; convert with astype ({error})") from None

    UFUNCS[ufunc] = ElementwiseOp(
        ufunc.__name__,
        ufunc,
        _broadcast,
        forward(lambda *dtypes: resolve(*dtypes)[-1]),
        fills_out=True,
        returns_scalar=True,
        promote=lambda *dtypes: resolve(*dtypes)[:-1],
        lanes=lanes,
        native_kinds=kinds,
        compares=compares,
    )


def _comparison(symbol: str) -> Callable[[Lanes, Lanes], Lanes]:
    return lambda a, b: a.compare(symbol, b)


def _extreme(symbol: str) -> Callable[[Lanes, Lanes], Lanes]:
    """The maximum or the minimum, which is NaN if either side is."""
    return lambda a, b: (a.compare(symbol, b) | a.is_nan()).select(a, b)


def _logical(combine: Callable[..., Lanes]) -> Callable[..., Lanes]:
    return lambda *operands: combine(*(lanes.astype(_BOOL) for lanes in operands))


_define(np.add, operator.add, "fiu")
_define(np.subtract, operator.sub, "fiu")
_define(np.multiply, operator.mul, "fiu")
_define(np.divide, operator.truediv, "f")
_define(np.negative, operator.neg, "fiu")
_define(np.positive, lambda x: x, "fiu")
_define(np.absolute, abs, "fiu")
_define(np.square, lambda x: x * x, "fiu")
_define(np.reciprocal, lambda x: x.constant(1) / x, "f")
_define(np.sqrt, lambda x: x.call("sqrt"), "f")
_define(np.floor, lambda x: x.call("floor"), "f")
_define(np.ceil, lambda x: x.call("ceil"), "f")
_define(np.trunc, lambda x: x.call("trunc"), "f")
_define(np.rint, lambda x: x.call("rint"), "f")
_define(np.exp, transcendental.exp, "f")
_define(np.log, transcendental.log, "f")
_define(np.tanh, transcendental.tanh, "f")
_define(np.maximum, _extreme(">"), "fiub")
_define(np.minimum, _extreme("<"), "fiub")
_define(np.isnan, lambda x: x.is_nan(), "f")
_define(np.isinf, lambda x: abs(x).compare("==", math.inf), "f")
_define(np.isfinite, lambda x: abs(x).compare("<", math.inf), "f")
_define(np.equal, _comparison("=="), "fiub", compares=True)
_define(np.not_equal, _comparison("!="), "fiub", compares=True)
_define(np.less, _comparison("<"), "fiub", compares=True)
_define(np.less_equal, _comparison("<="), "fiub", compares=True)
_define(np.greater, _comparison(">"), "fiub", compares=True)
_define(np.greater_equal, _comparison(">="), "fiub", compares=True)
_define(np.bitwise_and, operator.and_, "iub")
_define(np.bitwise_or, operator.or_, "iub")
_define(np.bitwise_xor, operator.xor, "iub")
_define(np.invert, operator.invert, "iub")
_define(np.logical_and, _logical(operator.and_), "fiub")
_define(np.logical_or, _logical(operator.or_), "fiub")
_define(np.logical_xor, _logical(operator.xor), "fiub")
_define(np.logical_not, _logical(operator.invert), "fiub")

_NUMPY_ONLY = """
    arccos arccosh arcsin arcsinh arctan arctan2 arctanh conjugate copysign cos cosh exp2 expm1
    floor_divide hypot left_shift log10 log1p log2 logaddexp power remainder right_shift sign
    signbit sin sinh tan
"""
for _name in _NUMPY_ONLY.split():
    _define(getattr(np, _name))


def result_type(*dtypes: Promotable) -> DType:
    """Promote as NumPy 2 does, with Python's number types standing for weak values."""
    return np.result_type(*(dtype() if isinstance(dtype, type) else dtype for dtype in dtypes))


CLIP = ElementwiseOp(
    "clip",
    lambda x, low, high, out: np.minimum(
        np.maximum(x, low, out=out, dtype=out.dtype), high, out=out
    ),
    _broadcast,
    forward(result_type),
    fills_out=True,
    returns_scalar=True,
    promote=lambda *dtypes: (result_type(*dtypes),) * 3,
    lanes=lambda x, low, high: _extreme("<")(_extreme(">")(x, low), high),
    native_kinds="fiub",
)
WHERE = ElementwiseOp(
    "where",
    np.where,
    _broadcast,
    forward(lambda condition, first, second: result_type(first, second)),
    promote=lambda condition, first, second: (_BOOL, *[result_type(first, second)] * 2),
    lanes=lambda condition, first, second: condition.select(first, second),
    native_kinds="fiub",
)

ROUND = Op(
    "round",
    np.round,
    like_first,
    forward(lambda dtype, decimals: np.round(np.ones(0, dtype), decimals).dtype),
    returns_scalar=True,
)


def convert_into(source: Buffer, *, out: Buffer, **attributes: Any) -> None:
    """Copy with any conversion. A complex number keeps its real part, without a warning."""
    drops_imaginary = source.dtype.kind == "c" and out.dtype.kind not in "cb"
    out[...] = source.real if drops_imaginary else source


def requested_shape(shape: tuple[int | Late, ...]) -> shapes.Extents:
    """Check a `shape` attribute, and return what is known of it."""
    extents = tuple(map(known_extent, shape))
    if any(extent is not None and extent < 0 for extent in extents):
        raise ValueError(f"negative dimensions are not allowed, got shape {shape}")
    return extents


def _full_shape(
    inputs: Known, outputs: Known, *, shape: tuple[int | Late, ...], dtype: DType
) -> tuple[Known, Known]:
    extents = requested_shape(shape)
    if inputs[0] is not None and not shapes.broadcasts_to(inputs[0], extents):
        raise ValueError(f"could not broadcast a value of shape {inputs[0]} into shape {extents}")
    return inputs, [extents]


_conversion = functools.partial(
    ElementwiseOp,
    kernel=convert_into,
    fills_out=True,
    promote=lambda source, **attributes: (attributes.get("dtype", source),),
    lanes=lambda x: x,
    native_kinds="fiub",
)

COPY = _conversion("copy", infer_shape=like_first, infer_dtype=like_first)
ASTYPE = _conversion("astype", infer_shape=like_first, infer_dtype=given_dtype)
FULL = _conversion("full", infer_shape=_full_shape, infer_dtype=given_dtype, takes_late=True)

"""Elementwise ops: NumPy's ufuncs, `where`, and the ops that copy or convert."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from ndflow.ops import shapes
from ndflow.ops.families.like import broadcasting
from ndflow.ops.families.samples import ANYWHERE, PAIRS, POSITIVE, Domain, of_any_shape, sample
from ndflow.ops.gradients import CONSTANT, IDENTITY, Array, Gradient, nd, partials
from ndflow.ops.inference import Known, dtype_rule, given_dtype, like_first, shape_rule
from ndflow.ops.native import transcendental
from ndflow.ops.registry import ElementwiseOp, Late, Op, Promotable, Sample, known_extent
from ndflow.storage.pool import Buffer, DType

if TYPE_CHECKING:
    from ndflow.ops.native.lanes import Lanes

UFUNCS: dict[np.ufunc, ElementwiseOp] = {}

_BOOL = np.dtype(bool)
_broadcast = shape_rule(shapes.broadcast, shapes.unbroadcast)


def _define(
    ufunc: np.ufunc,
    gradient: Gradient,
    lanes: Callable[..., Lanes] | None = None,
    kinds: str = "",
    *,
    compares: bool = False,
    domain: Domain = ANYWHERE,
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
        dtype_rule(lambda *dtypes: resolve(*dtypes)[-1]),
        gradient=gradient,
        fills_out=True,
        returns_scalar=True,
        promote=lambda *dtypes: resolve(*dtypes)[:-1],
        lanes=lanes,
        native_kinds=kinds,
        compares=compares,
        samples=lambda: _ufunc_samples(ufunc, domain),
    )


def _ufunc_samples(ufunc: np.ufunc, domain: Domain) -> list[Sample]:
    if not any(types.startswith("d") for types in ufunc.types):
        return [sample(*[x] * ufunc.nin) for x in (3, [[1, 6]], np.zeros((0, 2), np.int8))]
    if ufunc.nin == 1:
        return of_any_shape(domain)
    return [sample(*pair, domain=domain) for pair in PAIRS] + [sample((2,), [2, 3], domain=domain)]


def _comparison(symbol: str) -> Callable[[Lanes, Lanes], Lanes]:
    return lambda a, b: a.compare(symbol, b)


def _extreme(symbol: str) -> Callable[[Lanes, Lanes], Lanes]:
    """The maximum or the minimum, which is NaN if either side is."""
    return lambda a, b: (a.compare(symbol, b) | a.is_nan()).select(a, b)


def _logical(combine: Callable[..., Lanes]) -> Callable[..., Lanes]:
    return lambda *operands: combine(*(lanes.astype(_BOOL) for lanes in operands))


def _if_greater(g: Array, a: Array, b: Array) -> Array:
    """The share of `a` in the gradient of the maximum. At a tie, each side gets half."""
    return nd.where(a > b, g, nd.where(a == b, g * 0.5, 0))


def nonzero_or_one(x: Array) -> Array:
    return nd.where(x == 0, 1, x)


def _power_by_base(g: Array, a: Array, b: Array) -> Array:
    b = b.astype(g.dtype, copy=False)
    return g * b * nd.power(nd.where((a == 0) & (b == 0), 1, a), b - 1)  # x ** 0 is flat at 0 too.


def _power_by_exponent(g: Array, y: Array, a: Array) -> Array:
    return g * y * nd.log(nonzero_or_one(a.astype(g.dtype, copy=False)))


def _softmax_share(a: Array, b: Array) -> Array:
    """exp(a) / (exp(a) + exp(b)), which is a half for two equal infinities."""
    return nd.exp(-nd.logaddexp(0, nd.where((a == b) & nd.isinf(a), 0, b - a)))


def _over_squared_norm(x: Array, other: Array) -> Array:
    norm = nd.hypot(x, other)  # The square itself could overflow.
    return x / norm / norm


_define(np.add, broadcasting(lambda g: g, lambda g: g), operator.add, "fiu")
_define(np.subtract, broadcasting(lambda g: g, lambda g: -g), operator.sub, "fiu")
_define(np.multiply, broadcasting(lambda g, b: g * b, lambda g, a: g * a), operator.mul, "fiu")
_define(
    np.divide, broadcasting(lambda g, b: g / b, lambda g, y, b: -g * y / b), operator.truediv, "f"
)
_define(np.negative, partials(lambda g: -g), operator.neg, "fiu")
_define(np.positive, IDENTITY, lambda x: x, "fiu")
_define(np.absolute, partials(lambda g, a: g * nd.sign(a)), abs, "fiu")
_define(np.square, partials(lambda g, a: g * 2 * a), lambda x: x * x, "fiu")
_define(np.reciprocal, partials(lambda g, y: -g * y * y), lambda x: x.constant(1) / x, "f")
_define(np.sqrt, partials(lambda g, y: g * 0.5 / y), lambda x: x.call("sqrt"), "f", domain=POSITIVE)
_define(np.floor, CONSTANT, lambda x: x.call("floor"), "f")
_define(np.ceil, CONSTANT, lambda x: x.call("ceil"), "f")
_define(np.trunc, CONSTANT, lambda x: x.call("trunc"), "f")
_define(np.rint, CONSTANT, lambda x: x.call("rint"), "f")
_define(np.exp, partials(lambda g, y: g * y), transcendental.exp, "f")
_define(np.log, partials(lambda g, a: g / a), transcendental.log, "f", domain=POSITIVE)
_define(np.tanh, partials(lambda g, y: g * (1 - y * y)), transcendental.tanh, "f")
_define(np.sin, partials(lambda g, a: g * nd.cos(a)), transcendental.sin, "f")
_define(np.cos, partials(lambda g, a: -g * nd.sin(a)), transcendental.cos, "f")
_define(
    np.maximum,
    broadcasting(_if_greater, lambda g, a, b: _if_greater(g, b, a)),
    _extreme(">"),
    "fiub",
)
_define(
    np.minimum,
    broadcasting(lambda g, a, b: _if_greater(g, b, a), _if_greater),
    _extreme("<"),
    "fiub",
)
_define(np.isnan, CONSTANT, lambda x: x.is_nan(), "f")
_define(np.isinf, CONSTANT, lambda x: abs(x).compare("==", math.inf), "f")
_define(np.isfinite, CONSTANT, lambda x: abs(x).compare("<", math.inf), "f")
_define(np.equal, CONSTANT, _comparison("=="), "fiub", compares=True)
_define(np.not_equal, CONSTANT, _comparison("!="), "fiub", compares=True)
_define(np.less, CONSTANT, _comparison("<"), "fiub", compares=True)
_define(np.less_equal, CONSTANT, _comparison("<="), "fiub", compares=True)
_define(np.greater, CONSTANT, _comparison(">"), "fiub", compares=True)
_define(np.greater_equal, CONSTANT, _comparison(">="), "fiub", compares=True)
_define(np.bitwise_and, CONSTANT, operator.and_, "iub")
_define(np.bitwise_or, CONSTANT, operator.or_, "iub")
_define(np.bitwise_xor, CONSTANT, operator.xor, "iub")
_define(np.invert, CONSTANT, operator.invert, "iub")
_define(np.logical_and, CONSTANT, _logical(operator.and_), "fiub")
_define(np.logical_or, CONSTANT, _logical(operator.or_), "fiub")
_define(np.logical_xor, CONSTANT, _logical(operator.xor), "fiub")
_define(np.logical_not, CONSTANT, _logical(operator.invert), "fiub")

# These have only NumPy's kernels.
_define(np.arccos, partials(lambda g, a: -g / nd.sqrt((1 - a) * (1 + a))), domain=(-0.9, 0.9))
_define(np.arccosh, partials(lambda g, a: g / (nd.sqrt(a - 1) * nd.sqrt(a + 1))), domain=(1.1, 3))
_define(np.arcsin, partials(lambda g, a: g / nd.sqrt((1 - a) * (1 + a))), domain=(-0.9, 0.9))
_define(np.arcsinh, partials(lambda g, a: g / nd.hypot(a, 1)))
_define(np.arctan, partials(lambda g, a: g / (1 + a * a)))
_define(
    np.arctan2,
    broadcasting(
        lambda g, a, b: g * _over_squared_norm(b, a), lambda g, a, b: -g * _over_squared_norm(a, b)
    ),
)
_define(np.arctanh, partials(lambda g, a: g / ((1 - a) * (1 + a))), domain=(-0.9, 0.9))
_define(np.conjugate, IDENTITY)
_define(np.copysign, broadcasting(lambda g, y, a: g * nd.sign(a) * nd.sign(y), None))
_define(np.cosh, partials(lambda g, a: g * nd.sinh(a)))
_define(np.exp2, partials(lambda g, y: g * y * math.log(2)))
_define(np.expm1, partials(lambda g, a: g * nd.exp(a)))  # y + 1 would round to 0.
_define(np.floor_divide, CONSTANT)
_define(
    np.hypot,
    broadcasting(
        lambda g, y, a: g * (a / nonzero_or_one(y)), lambda g, y, b: g * (b / nonzero_or_one(y))
    ),
)
_define(np.left_shift, CONSTANT)
_define(np.log10, partials(lambda g, a: g / a / math.log(10)), domain=POSITIVE)
_define(np.log1p, partials(lambda g, a: g / (1 + a)), domain=POSITIVE)
_define(np.log2, partials(lambda g, a: g / a / math.log(2)), domain=POSITIVE)
_define(
    np.logaddexp,
    broadcasting(
        lambda g, a, b: g * _softmax_share(a, b), lambda g, a, b: g * _softmax_share(b, a)
    ),
)
_define(np.power, broadcasting(_power_by_base, _power_by_exponent), domain=POSITIVE)
_define(np.remainder, broadcasting(lambda g: g, lambda g, a, b: -g * nd.floor_divide(a, b)))
_define(np.right_shift, CONSTANT)
_define(np.sign, CONSTANT)
_define(np.signbit, CONSTANT)
_define(np.sinh, partials(lambda g, a: g * nd.cosh(a)))
_define(np.tan, partials(lambda g, y: g * (1 + y * y)), domain=(-1, 1))


def result_type(*dtypes: Promotable) -> DType:
    """Promote as NumPy 2 does, with Python's number types standing for weak values."""
    return np.result_type(*(dtype() if isinstance(dtype, type) else dtype for dtype in dtypes))


CLIP = ElementwiseOp(
    "clip",
    lambda x, low, high, out: np.minimum(
        np.maximum(x, low, out=out, dtype=out.dtype), high, out=out
    ),
    _broadcast,
    dtype_rule(result_type),
    gradient=broadcasting(
        lambda g, a, b, c: _if_greater(_if_greater(g, c, nd.maximum(a, b)), a, b),
        lambda g, a, b, c: _if_greater(_if_greater(g, c, nd.maximum(a, b)), b, a),
        lambda g, a, b, c: _if_greater(g, nd.maximum(a, b), c),
    ),
    fills_out=True,
    returns_scalar=True,
    promote=lambda *dtypes: (result_type(*dtypes),) * 3,
    lanes=lambda x, low, high: _extreme("<")(_extreme(">")(x, low), high),
    native_kinds="fiub",
    samples=lambda: [
        sample((2, 3), [-1.0, 0, 1], 1.5),
        sample((4,), (4,), (4,)),
        sample((0,), (), ()),
    ],
)
WHERE = ElementwiseOp(
    "where",
    np.where,
    _broadcast,
    dtype_rule(lambda condition, first, second: result_type(first, second)),
    gradient=broadcasting(None, lambda g, a: nd.where(a, g, 0), lambda g, a: nd.where(a, 0, g)),
    promote=lambda condition, first, second: (_BOOL, *[result_type(first, second)] * 2),
    lanes=lambda condition, first, second: condition.select(first, second),
    native_kinds="fiub",
    samples=lambda: [sample([[True], [False]], (3,), ()), sample(True, (0,), ())],
)

ROUND = Op(
    "round",
    np.round,
    like_first,
    dtype_rule(lambda dtype, decimals: np.round(np.ones(0, dtype), decimals).dtype),
    gradient=CONSTANT,
    returns_scalar=True,
    samples=lambda: of_any_shape(decimals=1),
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
    gradient=IDENTITY,
    fills_out=True,
    promote=lambda source, **attributes: (attributes.get("dtype", source),),
    lanes=lambda x: x,
    native_kinds="fiub",
)

COPY = _conversion("copy", infer_shape=like_first, infer_dtype=like_first, samples=of_any_shape)
ASTYPE = _conversion(
    "astype",
    infer_shape=like_first,
    infer_dtype=given_dtype,
    samples=lambda: [*of_any_shape(dtype=np.dtype(float)), sample((3,), dtype=np.dtype(int))],
)
FULL = _conversion(
    "full",
    infer_shape=_full_shape,
    infer_dtype=given_dtype,
    gradient=broadcasting(lambda g: g),
    takes_late=True,
    samples=lambda: [
        sample(value, shape=shape, dtype=np.dtype(float))
        for value, shape in [((), (2, 3)), ((2, 1), (2, 3)), ((2,), (0, 2))]
    ],
)

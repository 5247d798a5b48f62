"""Every function against NumPy: ready, held back, with unknown extents, and at size zero."""

import itertools
import warnings

import numpy as np
import pytest

import ndflow as nd
from ndflow.ops.families.elementwise import UFUNCS
from tests.helpers import assert_same, masked

pytestmark = pytest.mark.usefixtures("device")

# Expressions in `xp`, the library, and `a` and `b`, two arrays of shape (n, 3).
EXPRESSIONS = """
a + b, a - 2, 2 - a, a * b[:, :1], a / b, 1 / a, a // b, a % b, divmod(a, b), divmod(7, b)
a ** 2, abs(a) ** 0.5, 2.0 ** a, -a, +a, abs(a), a < b, a >= 0, 1 != a, a + [1, 2, 3]
(a > 0) & (b > 0), (a > 0) | True, ~(a > 0), a.astype("i2") << 2, a.astype("i8") ^ 5
a + np.float32(2), np.float64(2) * a, np.arange(3) - a, np.multiply(a, b), np.negative(a)
xp.where(a > b, a, b), xp.where(a > 0, 1, 0.5), xp.where(a, a, 0), xp.where(a > 0)
xp.clip(a, -1, 2), xp.clip(a, None, b), xp.clip(a.astype("i1"), -999, 2), xp.round(a / 7, 2)
a.sum(), a.sum(0), xp.sum(a, (0, -1), keepdims=True), a.sum(1, "f8"), (a > 0).sum(), xp.prod(a, 1)
a.mean(), xp.mean(a, 0), xp.var(a, 0), a.var(0, ddof=4), xp.std(a, 1, ddof=1), a.std()
xp.max(a, 1), xp.min(a, -1, keepdims=True), xp.argmax(a, 1), xp.argmin(a, 1, keepdims=True)
xp.any(a > 2), xp.all(a, 0), xp.cumsum(a), a.cumsum(0), xp.count_nonzero(a, 1)
a @ b.T, a.T @ b, a @ np.ones(3, "f4"), a[:, 0] @ b, a[:, 0] @ b[:, 1], xp.matmul(a[None], b.mT)
a.T, a.reshape(-1), xp.reshape(a, (-1, 1, 3)), a.T.reshape(-1), xp.ravel(a.T), a.flatten()
xp.expand_dims(a, (0, -1)), xp.squeeze(a[:, None], 1), xp.flip(a), xp.flip(a, 1), xp.copy(a)
xp.swapaxes(a[None], 0, 2), xp.moveaxis(a[None], 0, -1), xp.transpose(a[None], (2, 0, 1))
xp.broadcast_to(a.sum(0), (2, 3)), xp.astype(a, bool), a.astype("c8") * 1j
xp.concat([a, b]), xp.concatenate([a, b.astype("f8")], 1), xp.concat([a, b], axis=None)
xp.stack([a, b]), xp.stack([a, b], -1), xp.array([a.sum(), 2.5]), xp.array([a, b], "f8")
xp.sort(a), xp.sort(a, 0), xp.sort(a, None), xp.argsort(a, 0, stable=True), a.argsort(kind="stable")
xp.take(a, [2, 0], 1), xp.take(a, -1, axis=1), xp.take(a, xp.argsort(a, None, stable=True))
xp.nonzero(a), xp.unique(a), xp.unique(a, True, True, True), xp.unique(a, False, False, True, 0)
a[a > 0], a[a[:, 0] > 0], a[:, [True, False, True]], a[1:], a[::-1, 1], a[..., None], a[:, [0, 0]]
xp.zeros_like(a), xp.ones_like(a, "i4"), xp.full_like(a, 7), xp.empty_like(a).sum(1) > np.inf
""".strip().splitlines()


def numpy_result(expression, **names):
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        return eval(expression, {"xp": np, "np": np, **names})


@pytest.mark.parametrize("expression", EXPRESSIONS)
@pytest.mark.parametrize("dtype", ["f4", "i8"])
@pytest.mark.parametrize("rows", [4, 1, 0])
@pytest.mark.parametrize("inputs", ["ready", "held", "unknown"])
def test_expression(expression, dtype, rows, inputs, gate):
    a, b = np.random.default_rng(rows).integers(-4, 5, (2, rows, 3)).astype(dtype)
    make = {"ready": nd.array, "held": gate.hold, "unknown": lambda host: masked(gate.hold(host))}
    actual = eval(expression, {"xp": nd, "np": np, "a": make[inputs](a), "b": make[inputs](b)})
    gate.open()
    assert_same(actual, numpy_result(expression, a=a, b=b), rtol=1e-6)


@pytest.mark.parametrize(
    "expression",
    [
        "xp.zeros(3), xp.ones((2, 0)), xp.zeros((), int), xp.full([2, 2], 7), xp.full(2, [1, 2.5])",
        "xp.arange(4), xp.arange(1, 2, 0.3), xp.arange(5, 0, -2, 'f4'), xp.arange(3, 1)",
        "xp.arange(np.int8(3)), xp.arange(np.float32(3)), xp.arange(xp.array([1, 2]).sum())",
        "xp.linspace(0, 1, 5), xp.linspace(0, [1, 2], 3, False), xp.linspace(0, 9, 4, dtype=int)",
        "xp.eye(3), xp.eye(2, 3, 1, bool), xp.zeros((xp.array([1, 2]).sum(), 2))",
        "xp.array(3), xp.array([[True]]), xp.array([1, 2], 'f2'), xp.asarray(range(0))",
        "xp.add(1, 2.5), xp.less(1, 2), xp.exp(0), xp.sum([1, 2]), xp.max([[1, 5], [7, 2]])",
        "xp.array([1], 'u1') < 300, xp.array([1], 'u1') == -1, xp.array([1]) < 2**70",
    ],
)
def test_creation(any_engine, expression):
    assert_same(eval(expression, {"xp": nd, "np": np}), numpy_result(expression))


@pytest.mark.parametrize("ufunc", UFUNCS, ids=lambda ufunc: ufunc.__name__)
@pytest.mark.parametrize("engine", ["threaded", "serial"])
def test_ufuncs_promote_as_numpy_does(ufunc, engine, device):
    nd.configure(engine=engine)
    hosts = [np.array([0, 1, 3], dtype) for dtype in ("?", "u1", "i4", "u8", "f2", "f4", "c16")]
    for operands in itertools.product([*hosts, 2, 0.5, True, np.float64(2)], repeat=ufunc.nin):
        arrays = [nd.array(x) if isinstance(x, np.ndarray) else x for x in operands]
        try:
            expected = numpy_result("ufunc(*operands)", ufunc=ufunc, operands=operands)
        except TypeError:
            with pytest.raises(TypeError, match=f"^{ufunc.__name__}: not defined for"):
                getattr(nd, ufunc.__name__)(*arrays)
        else:
            # A CPU runs NumPy's own kernels. A GPU has another library of functions.
            is_exact = device is nd.cpu() or expected.dtype.kind not in "fc"
            rtol = 0 if is_exact else 4 * np.finfo(expected.dtype).eps
            assert_same(getattr(nd, ufunc.__name__)(*arrays), expected, rtol)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("a + xp.ones(4)", r"add: .* shapes \(2, 3\) \(4,\)"),
        ("a @ a", "matmul: shapes .* not aligned"),
        ("a @ 2", "matmul: .* use \\*"),
        ("a.sum(2)", "sum: axis 2 is out of bounds .* from -2 to 1"),
        ("a.sum((0, 0))", "sum: repeated axis"),
        ("(a.sum(1), a.sum(1.0))", "axis must be an integer"),
        ("a[:0].max()", "max: .* no elements"),
        ("a.reshape(4)", "reshape: cannot reshape"),
        ("a.reshape(-1, -1)", "reshape: can only specify one"),
        ("a.transpose(0)", "transpose: axes"),
        ("a.squeeze(0)", "squeeze: .* must be 1"),
        ("xp.broadcast_to(a, (3, 3))", "broadcast_to: cannot"),
        ("xp.concat([a, a.T])", "concat: got shapes"),
        ("xp.concat([])", "at least one"),
        ("xp.stack([a, a[0]])", "stack: .* same shape"),
        ("xp.sort(a, kind='worst')", "sort: "),
        ("xp.take(a, [3], 1)", "take: index 3 is out of bounds"),
        ("xp.sort(a, axis=[0])", "sort: axis must be an integer"),
        ("xp.random.randint(0, 300, dtype='u1')", "within uint8"),
        ("xp.random.normal(1j)", "real numbers"),
        ("xp.take(a, a)", "take: indices must be integers"),
        ("xp.zeros(-1)", "negative dimensions"),
        ("xp.zeros(2.5)", "shape must be an integer"),
        ("xp.arange(0, 1, 0)", "step"),
        ("xp.array([[1], [1, 2]])", "inhomogeneous"),
        ("a & a", "bitwise_and: not defined for float64"),
        ("a.astype('u1') + 300", "add: Python integer 300 out of bounds"),
        ("a.astype(int).__iadd__(0.5)", "add: cannot cast"),
        ("a[0].__iadd__(a)", "result of add.* does not fit"),
        ("xp.add(a, a, out=xp.ones(3))", "does not fit"),
        ("a.sum(0, out=xp.ones((2, 3)))", "does not fit"),
        ("a[2]", "index 2 is out of bounds for axis 0"),
        ("a[:, [0, -4]]", "index -4 is out of bounds for axis 1"),
        ("a[0, 0, 0]", "too many indices"),
        ("a[0.5]", "only integers"),
        ("a['x']", "only integers"),
        ("a[..., ...]", "single ellipsis"),
        ("a[::0]", "step cannot be zero"),
        ("a[:1.5]", "slice indices"),
        ("a[[True]]", "mask has length 1"),
        ("a[[0, 1], [0, 1, 2]]", "do not broadcast"),
        ("a.__setitem__(0, [1, 2])", "could not broadcast"),
        ("xp.broadcast_to(a, (2, 3)).__setitem__(0, 1)", "read-only"),
        ("len(a[0, 0, ...])", "unsized"),
    ],
)
def test_bad_input_raises_numpys_exception_at_the_call(expression, message, gate):
    with pytest.raises((ValueError, TypeError, IndexError, ArithmeticError)) as expected:
        numpy_result(expression, a=np.ones((2, 3)))
    kind = next(kind for kind in expected.type.__mro__ if "_core" not in kind.__module__)
    a = gate.hold(np.ones((2, 3)))
    with pytest.raises(kind, match=message):
        eval(expression, {"xp": nd, "a": a})
    gate.open()
    assert_same(a + 1, np.full((2, 3), 2.0))


@pytest.mark.parametrize("shapes", [((1100, 90), (90, 300)), ((3, 40, 200), (200, 1030))])
def test_a_split_product_is_right_and_the_same_on_any_number_of_workers(shapes):
    a, b = (np.random.default_rng(0).random(shape, np.float32) for shape in shapes)
    products = []
    for workers in 1, 3:
        nd.configure(workers=workers)
        products.append((nd.array(a) @ nd.array(b)).asnumpy())
    np.testing.assert_array_equal(*products)
    np.testing.assert_allclose(products[0], a.astype(float) @ b, rtol=1e-5)


@pytest.mark.parametrize("size", [5, 70_000])
@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [("?", 0, np.uint8(1)), ("f4", -0.5, 0.5), ("i2", 3, 1), ("i1", 0.5, 2), ("f8", np.nan, 1)],
)
def test_clip_promotes_its_three_operands_at_once(size, dtype, low, high):
    host = np.linspace(-4, 4, size).astype(dtype)
    assert_same(nd.clip(nd.array(host), low, high), np.clip(host, low, high))

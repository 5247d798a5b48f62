"""Generated code against NumPy, and against exact arithmetic."""

import itertools
import threading

import mpmath
import numpy as np
import pytest

import ndflow as nd
from ndflow.ops.families.elementwise import UFUNCS
from ndflow.ops.native import cache, kernel
from tests.helpers import DEADLINE, LARGE, assert_same

APPROXIMATE = ["exp", "log", "tanh", "sin", "cos"]
EXACT = [ufunc for ufunc, op in UFUNCS.items() if op.lanes and op.name not in APPROXIMATE]


@pytest.fixture(autouse=True)
def native():
    nd.configure(native=True)


def awkward(dtype, seed=0):
    """Return random values among which every pair of special ones turns up."""
    generator, dtype = np.random.default_rng(seed), np.dtype(dtype)
    values = np.frombuffer(generator.bytes(LARGE * dtype.itemsize), dtype).copy()
    if dtype.kind == "b":
        return values.view("u1") % 2 == 0
    if dtype.kind == "f":
        special = [np.nan, np.inf, -np.inf, 0.0, -0.0, 0.5, 1.5, -2.5, np.finfo(dtype).tiny / 4]
    else:
        special = [np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1]
    values[::2] = generator.choice(np.array(special, dtype), len(values[::2]))
    return values


@pytest.mark.parametrize("ufunc", EXACT, ids=lambda ufunc: ufunc.__name__)
def test_an_exact_op_gives_numpys_values(ufunc):
    same = [(dtype, dtype) for dtype in ("?", "i1", "u2", "i8", "f4", "f8")]
    for dtypes in [*same, ("u1", "f4"), ("i4", "u4"), ("u8", "i8")]:
        hosts = [awkward(dtype, seed) for seed, dtype in enumerate(dtypes[: ufunc.nin])]
        try:
            with np.errstate(all="ignore"):
                expected = ufunc(*hosts)
        except TypeError:
            continue
        assert_same(ufunc(*map(nd.array, hosts)), expected)


def test_conversions_give_numpys_values():
    for source, target in itertools.permutations(
        ["?", "i1", "u1", "i4", "u8", "i8", "f4", "f8"], 2
    ):
        host = awkward(source)
        with np.errstate(all="ignore"):
            assert_same(nd.array(host).astype(target), host.astype(target))


@pytest.mark.parametrize(
    "statement",
    [
        "out = a * b[0] + a[:, :1] - b[1, 2, 3]",
        "out = a.T + b.T[::-1]",
        "out = a[..., :3] - b[0, 0, :3]",
        "out = a[:, ::-1, 1::2] * b[..., ::2][..., :11]",
        "out = xp.where(a > b, a.sum(2, keepdims=True), 0)",
        "out = a; out[..., ::-2] += b[..., ::2]",
        "out = a; out.T[1:] = b[0, 0, 1:, None, None] * 2",
        "out = a; out[...] = b.reshape(-1)[::-1].reshape(a.shape) > a",
        "out = a.reshape(-1, 23)[:3000, :1] + b[0, 0]",
    ],
)
def test_strides_and_broadcasts(statement):
    hosts = np.random.default_rng(0).integers(-9, 9, (2, 150, 151, 23)).astype("f4")
    ours = {"xp": nd, "a": nd.array(hosts[0]), "b": nd.array(hosts[1])}
    theirs = {"xp": np, "a": hosts[0], "b": hosts[1]}
    exec(statement, ours)
    exec(statement, theirs)
    assert_same(ours["out"], theirs["out"])


@pytest.fixture(params=["this processor", "a baseline processor"])
def any_processor(request, monkeypatch):
    """A baseline x86-64 has no fused multiply-add, and so rounds more often."""
    if request.param == "a baseline processor":
        kernel.host()
        monkeypatch.setattr(kernel, "host", lambda: ("", ""))
        monkeypatch.setattr(cache, "_kernels", {})


def whole_range(dtype, count):
    """Sample every exponent, the middle, and the edges of overflow and underflow."""
    generator, info = np.random.default_rng(0), np.finfo(dtype)
    edges = np.log([info.max, info.tiny, info.smallest_subnormal], dtype=float)
    parts = [np.frombuffer(generator.bytes(count * info.dtype.itemsize), dtype)]
    parts += [generator.uniform(-width, width, count) for width in (0.6, 3, 20, edges[0])]
    parts += [centre + generator.uniform(-1, 1, count // 4) for centre in (1, *edges)]
    parts += [generator.uniform(0, 1, count // 4) * float(info.tiny)]
    # Next to a whole number of quarter turns, most bits of an angle cancel.
    parts += [generator.integers(2**20, size=count // 4) * (np.pi / 2)]
    values = np.concatenate([part.astype(dtype) for part in parts])
    return values[np.isfinite(values)]


@pytest.mark.parametrize("name", APPROXIMATE)
def test_float32_is_within_3_ulp(name, any_processor):
    x = whole_range("f4", 500_000)
    actual = getattr(nd, name)(nd.array(x)).asnumpy()
    with np.errstate(all="ignore"):
        exact = getattr(np, name)(x.astype("f8"))
        finite = np.isfinite(exact.astype("f4"))
        np.testing.assert_array_equal(actual[~finite], exact[~finite].astype("f4"))
    ulp = np.maximum(np.ldexp(1.0, np.frexp(exact[finite])[1] - 24), 2.0**-149)
    assert (abs(actual[finite] - exact[finite]) / ulp).max() <= 3


@pytest.mark.parametrize("name", APPROXIMATE)
def test_float64_is_within_3_ulp(name, any_processor):
    x = whole_range("f8", 3000)
    x = x[x > 0] if name == "log" else x if name in ("sin", "cos") else x[abs(x) < 1e4]
    results = getattr(nd, name)(nd.array(np.resize(x, LARGE))).asnumpy()
    with mpmath.workprec(100):
        for argument, actual in zip(x.tolist(), results.tolist(), strict=False):
            exact = getattr(mpmath, name)(argument)
            if np.isinf(float(exact)):
                assert actual == float(exact)
            else:
                ulp = mpmath.ldexp(1, max(mpmath.frexp(exact)[1] - 53, -1074))
                assert abs(actual - exact) <= 3 * ulp, argument


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_special_values(dtype, any_processor):
    nan, inf, tiny, huge = np.nan, np.inf, np.finfo(dtype).smallest_subnormal, np.finfo(dtype).max
    cases = {
        "exp": [
            (nan, nan),
            (inf, inf),
            (-inf, 0.0),
            (-0.0, 1),
            (tiny, 1),
            (huge, inf),
            (-huge, 0.0),
        ],
        "log": [
            (nan, nan),
            (inf, inf),
            (-inf, nan),
            (0.0, -inf),
            (-0.0, -inf),
            (-tiny, nan),
            (1, 0.0),
        ],
        "tanh": [(nan, nan), (inf, 1), (-huge, -1), (0.0, 0.0), (-0.0, -0.0), (-tiny, -tiny)],
        "sin": [(nan, nan), (inf, nan), (-inf, nan), (0.0, 0.0), (-0.0, -0.0), (-tiny, -tiny)],
        "cos": [(nan, nan), (inf, nan), (-inf, nan), (0.0, 1), (-0.0, 1), (-tiny, 1)],
    }
    for name, pairs in cases.items():
        x, expected = (np.resize(column, LARGE) for column in np.array(pairs, dtype).T)
        assert getattr(nd, name)(nd.array(x)).asnumpy().tobytes() == expected.tobytes()


def test_the_cache_is_bounded_and_ignores_sizes_and_scalars(monkeypatch):
    monkeypatch.setattr(cache, "_kernels", {})
    monkeypatch.setattr(cache, "_MOST_KERNELS", 2)
    for extra in range(3):
        assert_same(nd.array(np.ones(LARGE + extra)) + extra, np.ones(LARGE + extra) + extra)
    assert len(cache._kernels) == 1
    for ufunc in np.negative, np.sqrt, np.floor:
        assert_same(ufunc(nd.array(np.ones(LARGE))), ufunc(np.ones(LARGE)))
    assert len(cache._kernels) == 2


def test_four_threads_may_need_one_new_kernel_at_once():
    nd.configure(workers=4, engine="threaded", native=True)
    together, results = threading.Barrier(4), []

    def first_call(number):
        x = nd.array(np.full(LARGE, number, np.int16))
        together.wait(DEADLINE)
        results.append(((x ^ 5) * x - 9).max().item())

    threads = [threading.Thread(target=first_call, args=[number]) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(DEADLINE)
    assert sorted(results) == sorted((number ^ 5) * number - 9 for number in range(4))

"""The GPU's kernels against NumPy, where a GPU or CuPy is most likely to differ from it."""

import itertools
import warnings

import numpy as np
import pytest

import ndflow as nd
from ndflow.ops.autograd.heads import head
from ndflow.ops.families.elementwise import UFUNCS
from ndflow.ops.families.like import CHECK_INPUT
from ndflow.ops.families.numerics import REQUIRE
from ndflow.ops.gpu.runs import Run
from tests.helpers import DEADLINE, assert_same

DTYPES = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16"]

on_the_real_gpu = [pytest.mark.gpu, pytest.mark.usefixtures("default_gpu")]


@pytest.fixture
def default_gpu(gpu):
    with gpu:
        yield


@pytest.fixture(autouse=True)
def quiet_numpy():
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        yield


def edge_values(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        values = [0, 1, 2, 3, 7, 8, 63, 64, -1, -2, -7, limits.min, limits.max]
        return np.array([value for value in values if limits.min <= value], dtype)
    if dtype.kind == "f":
        tiny = np.finfo(dtype).smallest_subnormal
        values = [0, -0.0, 1, -1, 0.5, 1.5, -2.5, 3, 0.1, 20, np.inf, -np.inf, np.nan, tiny * 8]
        return np.array(values, dtype)
    return np.array([0, 1, -2 + 0.5j, 3j] if dtype.kind == "c" else [0, 1], dtype)


def assert_close(actual, expected):
    """Floats may be off by a few units in the last place."""
    if expected.dtype.kind in "fc":
        limits = np.finfo(expected.dtype)
        tolerances = 6 * limits.eps, limits.smallest_subnormal
        np.testing.assert_allclose(actual.asnumpy(), expected, *tolerances, strict=True)
    else:
        assert_same(actual, expected)


class TestEveryDtype:
    pytestmark = on_the_real_gpu

    @pytest.mark.parametrize("ufunc", UFUNCS, ids=lambda ufunc: ufunc.__name__)
    def test_a_ufunc_on_edge_values(self, ufunc):
        pairs = [(dtype, dtype) for dtype in DTYPES] + [("i8", "u8"), ("u8", "i8")]
        for dtypes in pairs:
            first, second = map(edge_values, dtypes)
            if ufunc is np.power and second.dtype.kind == "i":
                second = second[second >= 0]
            hosts = (first[:, None], second)[: ufunc.nin]
            if ufunc is np.reciprocal and first.dtype.kind in "biu":
                hosts = (first[first != 0],)  # C leaves it undefined.
            try:
                expected = ufunc(*hosts)
            except TypeError:
                continue
            assert_close(ufunc(*map(nd.array, hosts)), expected)

    @pytest.mark.parametrize("source", DTYPES)
    def test_conversions(self, source):
        host = edge_values(source)
        for target in map(np.dtype, DTYPES):
            if host.dtype.kind in "fc" and target.kind in "iu":  # the ones that C defines
                defined = host[np.isfinite(host) & ((host.real >= 0) | (target.kind == "i"))]
                assert_same(nd.array(defined).astype(target), defined.astype(target))
            else:
                assert_same(nd.array(host).astype(target), host.astype(target))

    @pytest.mark.parametrize("dtype", ["?", "i1", "u8", "f2", "f4", "f8", "c8"])
    @pytest.mark.parametrize(
        "expression",
        [
            "a.sum(), a.sum(1), a.T.sum(0), a[:, :3].prod(1), a.any(1), a.all(), a.sum(0, 'f8')",
            "a.mean(), a.mean(0), a.var(1), a.std(0, ddof=1), a.cumsum(1), a[:9].cumsum()",
            "a.max(), a.min(1), a.argmax(), a.argmin(0), a[::-1].argmax(1, keepdims=True)",
            "xp.sort(a), xp.sort(a, None), a.argsort(0, stable=True), xp.unique(a, *[True] * 3)",
            "a @ a.T, a[0] @ a.T, a[0] @ a[1], a.reshape(3, 10, 20) @ a[:20], a.T[::2] @ a[::-1]",
            "a[a > 0], a[::-1][a[:, 0] > 0], a[a.argmax(0), 1], xp.nonzero(a), xp.round(a, 1)",
        ],
    )
    def test_library_kernels(self, expression, dtype):
        host = np.random.default_rng(0).integers(0, 3, (30, 20)).astype(dtype)
        if dtype == "?":
            expression = expression.replace(", xp.round(a, 1)", "")
        actual = eval(expression, {"xp": nd, "a": nd.array(host)})
        rtol = 4e-3 if dtype == "f2" else 1e-5
        assert_same(actual, eval(expression, {"xp": np, "a": host}), rtol=rtol)

    @pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
    @pytest.mark.parametrize("size", [7, 100_000])
    def test_nan_and_infinity_are_ordered_as_in_numpy(self, dtype, size):
        host = np.resize(np.array([1, np.inf, np.nan, -np.inf, -np.nan, 0, 2], dtype), size)
        expression = (
            "a.max(), a.min(), a.argmax(), a.argmin(), xp.sort(a), a.argsort(stable=True), "
            "xp.unique(a, return_counts=True), a[:7][None].max(1), a[:7][None].argmin(1)"
        )
        actual = eval(expression, {"xp": nd, "a": nd.array(host)})
        assert_same(actual, eval(expression, {"xp": np, "a": host}))

    def test_large_sums_are_accurate_and_the_same_every_time(self):
        host = np.random.default_rng(0).random(3_000_000, np.float32)
        x = nd.array(host)
        assert_same([x.sum(), x.mean()], [host.sum(), host.mean()], rtol=1e-6)
        assert_same(x.cumsum(), host.cumsum(dtype="f8").astype("f4"), rtol=1e-4)  # as NumPy's
        for op in nd.sum, nd.cumsum, nd.var:
            assert len({op(x).asnumpy().tobytes() for _ in range(5)}) == 1

    def test_integer_products_are_exact(self):
        host = np.random.default_rng(0).integers(2**29, 2**30, (2, 5, 5))
        x = nd.array(host)
        assert_same(
            [x @ x, x[0] @ x[1], x[0, 0] @ x[1]],
            [host @ host, host[0] @ host[1], host[0, 0] @ host[1]],
        )


@pytest.mark.usefixtures("any_gpu")
class TestKernels:
    def test_a_chain_is_one_kernel_with_the_bits_of_its_ops_alone(self, monkeypatch):
        hosts = np.random.default_rng(0).normal(size=(3, 1000)).astype("f4")
        a, b, c = map(nd.array, hosts)
        fused = nd.tanh(a * b + c) * a - b
        assert_same(fused, np.tanh(hosts[0] * hosts[1] + hosts[2]) * hosts[0] - hosts[1], 1e-6)
        assert_same(a * b + c, hosts[0] * hosts[1] + hosts[2])
        nd.configure(native=False)
        assert_same(nd.tanh(a * b + c) * a - b, fused.asnumpy())

    def test_packs_strides_and_broadcasts(self):
        host = np.random.default_rng(0).random((6, 16), np.float32)
        keys = np.s_[:, 4:12], np.s_[::-1, 1:9], np.s_[:, ::2], np.s_[2, 8:], np.s_[:, :1]
        for first, second in itertools.combinations(keys, 2):
            x, expected = nd.array(host), host.copy()
            if x[first].shape == (6, 8):
                x[first] += x[second] * 2
                expected[first] += expected[second] * 2
            assert_same(x, expected)

    @pytest.mark.parametrize("dtype", ["i2", "f4", "f8"])
    def test_views_that_differ_only_in_their_address(self, dtype):
        host = np.arange(40).astype(dtype)
        x = nd.array(host)
        for start in 0, 1, 2, 8:
            assert_same(x[start : start + 16] * 3, host[start : start + 16] * 3)

    @pytest.mark.parametrize("bad", [5, -6, 2**40])
    def test_an_index_out_of_range_is_an_error_and_writes_nothing(self, bad):
        x, indices = nd.arange(10.0).reshape(2, 5), nd.array([0, bad])
        results = [x[:, indices], nd.take(x, indices, 1), x[1, indices[1]]]
        x[:, indices] = 7
        for failed in [*results, x]:
            with pytest.raises(IndexError, match=f"index {bad} is out of bounds for axis 1"):
                failed.wait_to_read(DEADLINE)
        x.clear_error()
        assert_same(x, np.arange(10.0).reshape(2, 5))

    def test_a_compiled_gradient_keeps_the_copy_that_brings_its_seed(self):
        host = np.arange(6.0).reshape(2, 3)
        gradient = nd.compile(nd.grad(lambda x: nd.sin(x).sum()))
        assert_same(gradient(nd.array(host)), np.cos(host), 1e-12)

    def test_the_gradient_of_a_mask_is_made_on_the_device(self, monkeypatch):
        host, sizes, send = np.arange(-50.0, 50.0), [], Run.send
        x = nd.array(host)
        x.wait_to_read(DEADLINE)
        monkeypatch.setattr(Run, "send", lambda run, x: sizes.append(x.size) or send(run, x))
        assert_same(nd.grad(lambda x: (x[x > 0] * 2).sum())(x), 2.0 * (host > 0))
        assert max(sizes, default=0) < 49

    def test_ops_that_only_copy_stay_on_the_device(self, monkeypatch):
        host = np.arange(6.0)
        x = nd.array(host)
        x.wait_to_read(DEADLINE)
        monkeypatch.delattr(Run, "send")
        copies = [
            head(x, x, x),
            x._apply(REQUIRE, x >= 0, message="never"),
            x._apply(CHECK_INPUT, name="x", shape=(6,)),
        ]
        with pytest.raises(ValueError, match="must be positive"):
            x._apply(REQUIRE, x > 0, message="must be positive").wait_to_read(DEADLINE)
        x += 1
        assert_same(copies, [host] * 3)

    def test_arrays_go_to_and_from_a_file(self, tmp_path):
        path, host = tmp_path / "arrays.params", np.arange(12.0).reshape(3, 4)
        x = nd.array(host)
        nd.save(path, [(x + 1).T, x.sum(), x[:0]])
        loaded = nd.load(path)
        assert [array.device for array in loaded] == [nd.gpu()] * 3
        assert_same(loaded, [host.T + 1, host.sum(), host[:0]])

    def test_a_sparse_array_in_a_file_is_refused(self, tmp_path):
        pytest.importorskip("scipy")
        nd.save(tmp_path / "sparse.params", [nd.sparse.zeros("csr", (2, 2), device=nd.cpu())])
        with pytest.raises(TypeError, match=r"array 0: .*sparse arrays live only on a CPU"):
            nd.load(tmp_path / "sparse.params")

    def test_a_function_that_reads_a_strided_view_stays_on_the_workers_stream(self):
        def peek_and_add(buffer):
            buffer[:, 0].tolist()
            buffer += 1

        x = nd.zeros((3, 4))
        nd.push(peek_and_add, writes=[x])
        assert_same(x, np.ones((3, 4)))

    def test_the_last_write_to_an_element_wins(self):
        indices = np.random.default_rng(0).integers(-5, 5, (2, 3000))
        x, host = nd.zeros((5, 5, 2)), np.zeros((5, 5, 2))
        values = np.arange(6000.0).reshape(3000, 2)
        x[*map(nd.array, indices)] = host[*indices] = values
        assert_same(x, host)

    def test_subnormal_numbers_survive(self):
        host = np.array([1e-40, 3e-39], "f4")
        assert_same(nd.array(host) * 2 + nd.array(host), host * 2 + host)

    def test_a_seed_gives_the_draws_of_the_cpu(self):
        draws = []
        for device in nd.cpu(), nd.gpu():
            nd.random.seed(3)
            draws.append(nd.random.normal(2.0, size=50_000, device=device) + 0)
        assert draws[1].device is nd.gpu()
        assert_same(draws[1], draws[0].asnumpy())

    def test_a_loop_may_use_arrays_of_several_devices(self):
        table, log = nd.arange(5.0), nd.zeros(5, device=nd.cpu())

        def step(i):
            log[i] = (table[i] * i).to_device(nd.cpu())
            return table[i] + 1, [i + 1]

        with nd.cpu():
            outputs, _ = nd.while_loop(lambda i: i < 5, step, [0])
        assert (outputs.device, outputs.tolist()) == (nd.gpu(), [1, 2, 3, 4, 5])
        assert log.tolist() == [0, 1, 4, 9, 16]

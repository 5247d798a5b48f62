import gc
import math
import threading

import numpy as np
import pytest

import ndflow as nd
from ndflow.ops.native import cache
from ndflow.ops.native.kernel import Kernel
from tests.helpers import (
    DEADLINE,
    LARGE,
    assert_same,
    fail,
    masked,
    memory_stats,
    notes,
    operations,
    this_line,
)


@pytest.fixture(autouse=True)
def threaded():
    nd.configure(engine="threaded", native=True, workers=2)


def random_arrays(count, size=LARGE, dtype="f4"):
    hosts = np.random.default_rng(0).normal(size=(count, size)).astype(dtype)
    return hosts, [nd.array(host) for host in hosts]


def test_a_chain_is_one_kernel_and_one_allocation(no_timer):
    (x, y, z), (a, b, c) = random_arrays(3, 2**20)
    gc.collect()  # Earlier tests' garbage must not be freed in between.
    before = memory_stats()
    with nd.tracing() as trace:
        result = nd.tanh(a * b + c) * a - b
        result.wait_to_read(DEADLINE)
    after = memory_stats()
    assert operations(trace) == ["fused(multiply, add, tanh, multiply, subtract)"]
    assert (after.allocations - before.allocations, after.in_use - before.in_use) == (1, x.nbytes)
    assert_same(result, np.tanh(x * y + z) * x - y, rtol=1e-6)


def test_an_update_in_place_allocates_nothing(no_timer):
    (x, y), (w, g) = random_arrays(2)
    before = memory_stats().allocations
    for _ in range(3):
        w -= 0.5 * (g + w)
        x -= 0.5 * (y + x)
    assert_same(w, x)
    assert memory_stats().allocations == before


def test_a_temporary_that_is_kept_is_stored(no_timer):
    (x,), (a,) = random_arrays(1)
    kept, view = a * 2, (a + 1)[::2]
    assert_same([(kept + 1) * kept, kept, view], [(x * 2 + 1) * (x * 2), x * 2, (x + 1)[::2]])


def test_a_costly_shared_temporary_is_computed_once(no_timer):
    (x,), (a,) = random_arrays(1)

    def program(t):
        for _ in range(10):
            t = t + 1
        return [t * 2, t * 3]

    with nd.tracing() as trace:
        assert_same(program(a), program(x))
    assert operations(trace)[1:] == ["multiply", "multiply"]


def test_a_long_run_is_cut_and_stays_right():
    (x,), (a,) = random_arrays(1)
    for _ in range(200):
        a, x = a + 1, x + 1
    assert_same(a, x)


def test_work_starts_without_a_wait(monkeypatch):
    ran, call = threading.Event(), Kernel.__call__
    monkeypatch.setattr(Kernel, "__call__", lambda *arguments: (call(*arguments), ran.set()))
    result = nd.array(np.ones(LARGE)) + 1
    assert ran.wait(DEADLINE)
    assert result.max().item() == 2


@pytest.mark.parametrize(
    "statement", ["a = a + 1", "a = a.sum()", "a = a.reshape(-1, 4).max(0)", "a[1:] += a[:-1]"]
)
def test_a_kernel_is_split_across_the_workers(no_timer, monkeypatch, statement):
    barrier, call = threading.Barrier(2), Kernel.__call__
    monkeypatch.setattr(Kernel, "__call__", lambda *args: (barrier.wait(DEADLINE), call(*args)))
    ours, theirs = {"a": nd.array(np.ones(2**20))}, {"a": np.ones(2**20)}
    exec(statement, ours)
    exec(statement, theirs)
    assert_same(ours["a"], theirs["a"])


def test_results_held_together_stay_independent(no_timer, gate):
    (x,), (a,) = random_arrays(1)
    late, bad = gate.hold(x), fail(x)
    waiting, broken, free = late * 2, bad * 2, a * 2
    assert_same(free, x * 2)
    with pytest.raises(KeyError):
        broken.wait_to_read(DEADLINE)
    assert not waiting.is_ready()


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_the_bits_are_the_same_fused_alone_and_serial(no_timer, dtype):
    hosts = np.random.default_rng(0).normal(size=(2, LARGE)).astype(dtype)
    hosts[:, :5] = [[np.nan, -np.nan, np.inf, 0.0, -0.0], [-np.nan, 1, -np.inf, -0.0, 0.0]]
    a, b = map(nd.array, hosts)

    def program(cut):
        t = cut(cut(cut(a * b) + cut(-a)) / 3)
        return cut(cut(nd.tanh(t)) + cut(nd.log(cut(nd.exp(t))))) * cut(nd.maximum(a, b))

    fused = program(lambda t: t).asnumpy()
    alone = program(lambda t: (t.wait_to_read(), t)[1]).asnumpy()
    nd.configure(engine="serial")
    assert fused.tobytes() == alone.tobytes() == program(lambda t: t).asnumpy().tobytes()


def test_without_native_code_numpy_does_it_all(monkeypatch):
    nd.configure(native=False)
    monkeypatch.setattr(Kernel, "__call__", None)
    (x,), (a,) = random_arrays(1)
    assert_same([nd.tanh(a) * 2, (a[a > -9] * 2).sum()], [np.tanh(x) * 2, (x * 2).sum()])


def test_a_stencil_holds_back_only_a_few_rows(no_timer):
    host = np.random.default_rng(0).normal(size=(1001, 1001))
    with nd.cpu(41):
        u = nd.array(host)
        for grid in u, host:
            grid[1:-1, 1:-1] = grid[:-2, 1:-1] + grid[2:, 1:-1] + grid[1:-1, :-2] + grid[1:-1, 2:]
        assert_same(u, host)
        assert memory_stats().peak < 1.2 * host.nbytes


def test_a_reduction_never_stores_its_terms(no_timer):
    generator = np.random.default_rng(0)
    hosts = generator.normal(size=(LARGE, 20)), generator.normal(size=(7, 20))

    def nearest(points, centres):
        return ((points[:, None] - centres) ** 2).sum(-1).argmin(1)

    with nd.cpu(42), nd.tracing() as trace:
        assert_same(nearest(*map(nd.array, hosts)), nearest(*hosts))
        assert memory_stats().peak < 2 * hosts[0].nbytes
    assert operations(trace) == ["argmin", "fused(subtract, square, sum)"]


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("shape", [(300_001, 1), (30_001, 5), (21, 5000)])
def test_a_sum_is_rounded_only_once(dtype, shape):
    host = np.random.default_rng(0).lognormal(0, 3, shape).astype(dtype)
    exact = np.array([math.fsum(column) for column in host.T.tolist()], dtype)
    assert_same([nd.array(host).sum(0), nd.array(host.T).sum(1)], [exact, exact])


def test_a_product_overflows_only_where_numpys_does():
    for host in np.arange(float(LARGE)), np.resize([4, 0.25], 8 * LARGE):
        assert_same(nd.array(host).prod(), host.prod())


def test_a_reduction_converts_its_terms_and_may_write_to_its_source():
    host = np.random.default_rng(0).integers(-100, 100, (3, LARGE))
    for name, dtype in ("sum", "i1"), ("sum", "?"), ("sum", "f4"), ("prod", "u2"), ("mean", "i4"):
        assert_same(*(getattr(x, name)(1, dtype) for x in (nd.array(host), host)))
    a = nd.array(host)
    a.sum(0, out=a[1])
    assert_same(a, np.stack([host[0], host.sum(0), host[2]]))


def test_a_held_result_may_be_an_index(no_timer):
    (x,), (a,) = random_arrays(1)
    assert_same([a[a.argmax()], a[: a.argmin()] * 2], [x.max(), x[: x.argmin()] * 2])


def test_a_mask_is_fused_into_what_reads_it(no_timer):
    (x,), (a,) = random_arrays(1, 16 * LARGE)

    def program(xp, table):
        rows = table[table[:, 0] > 0]
        return [(rows * rows).mean(0), nd.extent(rows, 0) if xp is nd else len(rows)]

    with nd.tracing() as trace:
        assert_same(program(nd, a.reshape(-1, 16)), program(np, x.reshape(-1, 16)), rtol=1e-5)
    fused = ["fused(boolean_mask, extent)", "fused(boolean_mask, multiply, mean)"]
    assert operations(trace) == [*fused, "greater"]


def test_a_dynamic_shape_runs_natively_with_one_kernel_for_all_sizes(monkeypatch):
    monkeypatch.setattr(cache, "_kernels", {})
    for size in 3, LARGE, LARGE + 1, 3 * LARGE:
        assert_same(nd.nonzero(nd.array(np.ones(size)))[0] * 2, np.arange(size) * 2)
        assert len(cache._kernels) == (size > 3)


@pytest.mark.parametrize("size", [8, 4 * LARGE])
def test_only_the_failures_that_a_mask_picks_flow(no_timer, size):
    a, odd = nd.ones(size), np.arange(size) % 2 == 1
    fail(a[2:3], "row")
    assert_same([(a[odd] + 1).sum(), nd.extent(a[odd], 0)], [float(size), size // 2])
    assert_same(nd.cond(True, lambda: a[odd].max(), lambda: a[0]), 1.0)
    bad_mask, bad_term = fail(odd, "mask"), fail(1.0, "term")
    for result, key in [
        ((a[~odd] + bad_term).sum(), "row"),
        (nd.extent(a[~odd], 0), "row"),
        (nd.extent(a[odd] + bad_term, 0), "term"),
        (nd.ones(size)[bad_mask].sum(), "mask"),
        (nd.cond(True, lambda: (a[~odd], 1)[1], lambda: 2), "row"),
    ]:
        with pytest.raises(KeyError, match=f"^'{key}'"):
            result.wait_to_read(DEADLINE)


def test_a_check_behind_a_mask_fails_at_its_own_line(no_timer):
    (x,), (a,) = random_arrays(1)
    unequal, line = a[a > 0] + a[a > 1], this_line()
    total = (unequal * 2).sum()
    del unequal
    with pytest.raises(ValueError, match=r"^add: operands") as caught:
        total.wait_to_read(DEADLINE)
    assert line in notes(caught) + "\n"
    a[a > 9].max()
    with pytest.raises(ValueError, match=r"^max: .* no elements"):
        nd.waitall()
    assert_same((masked(x) - a[a == x.max()]).max(), np.float32(0))  # One row broadcasts.


def test_a_mask_that_changes_picks_other_rows(no_timer):
    (x,), (a,) = random_arrays(1, 4 * LARGE)
    mask = nd.array(x > 0)
    before = a[mask]
    mask[...] = a > -1
    with pytest.raises(ValueError, match="broadcast"):
        (before * 2 + a[mask]).sum().wait_to_read(DEADLINE)

import gc
import threading

import numpy as np
import pytest

import ndflow as nd
from ndflow.ops.native.kernel import Kernel
from tests.helpers import DEADLINE, LARGE, assert_same, fail, memory_stats, operations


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


def test_a_kernel_is_split_across_the_workers(no_timer, monkeypatch):
    barrier, call = threading.Barrier(2), Kernel.__call__
    monkeypatch.setattr(Kernel, "__call__", lambda *args: (barrier.wait(DEADLINE), call(*args)))
    assert_same(nd.array(np.ones(2**20)) + 1, np.full(2**20, 2.0))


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
    assert_same(nd.tanh(a) * 2, np.tanh(x) * 2)

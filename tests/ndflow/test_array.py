import copy
import pickle
import threading

import numpy as np
import pytest

import ndflow as nd
from tests.helpers import DEADLINE, LARGE, assert_same, fail, memory_stats, occupy_worker


def test_host_data_is_copied_on_the_way_in_and_out(gate):
    host = np.ones(3)
    x, y = nd.array(host), gate.hold(np.ones(3)) + host
    host[:] = 5
    x.asnumpy()[:] = 7
    np.asarray(x)[:] = 7
    gate.open()
    assert (x.tolist(), y.tolist()) == ([1] * 3, [2] * 3)


def test_asarray_shares_only_when_asked():
    host = np.zeros(3)
    copied, shared = nd.asarray(host), nd.asarray(host, copy=False)
    shared += 1
    shared.wait_to_read(DEADLINE)
    assert (host.tolist(), copied.tolist()) == ([1] * 3, [0] * 3)
    assert nd.asarray(copied) is copied
    for impossible in [1, 2], host[::2]:
        with pytest.raises(ValueError, match="unable to avoid a copy"):
            nd.asarray(impossible, copy=False)


def test_a_copy_to_the_host_never_mixes_two_writes():
    x = nd.zeros(1_000_000)

    def fill():
        for value in range(100):
            x[:] = value

    thread = threading.Thread(target=fill)
    thread.start()
    spreads = [np.ptp(x.asnumpy()) for _ in range(20)]
    thread.join(DEADLINE)
    assert spreads == [0] * 20


def test_a_small_ready_op_needs_no_worker():
    nd.configure(workers=1, engine="threaded")
    x = nd.array([[1.0, 2.0], [3.0, 4.0]])
    release = occupy_worker()
    y = (x + x)[0] @ x + x.sum()
    y += 1
    assert y.is_ready()
    release.set()
    assert y.tolist() == [25, 31]


def test_the_serial_engine_runs_nothing_inline():
    nd.configure(engine="serial")
    x = nd.array([1.0])
    release = occupy_worker()
    assert not any(result.is_ready() for result in (x + x, x.sum()))
    release.set()


def test_an_in_place_op_waits_for_earlier_readers(gate):
    x = nd.array([1.0])
    small, large = gate.hold([1.0]) + x, nd.ones(LARGE) * x
    x += 5
    gate.open()
    assert (small.item(), large.max().item(), x.item()) == (2, 1, 6)


def test_out_is_written_and_returned(any_engine):
    a, out = nd.arange(3), nd.zeros((2, 3), "f4")
    assert nd.add(a, 1, out=out) is out
    assert np.multiply(out, 2, out=out) is out
    nd.sum(out, 0, out=out[0])
    out @= nd.eye(3, dtype="f4")
    out[1, ::-1].sort()
    assert_same(out, np.array([[4, 8, 12], [6, 4, 2]], "f4"))


def test_push_lends_buffers_reads_first():
    source, target, flags = nd.arange(3.0), nd.zeros((2, 3)), []

    def double(read, written):
        flags.append((read.flags.writeable, written.flags.writeable))
        written[:] = 2 * read

    nd.push(double, [nd.engine.Var(), source], [target[1]])
    assert target.tolist() == [[0, 0, 0], [0, 2, 4]]
    assert flags == [(False, True)]


def test_devices_do_not_mix():
    here, there = nd.ones(2), nd.ones(2, device=nd.cpu(1))
    for mixing in (
        lambda: here + there,
        lambda: here.__setitem__(..., there),
        lambda: here[there > 0],
    ):
        with pytest.raises(ValueError, match=r"cpu\(0\) and cpu\(1\).*to_device"):
            mixing()
    total = here.to_device(nd.cpu(1)) + there + [1, 2]
    assert repr(total) == "NDArray([3., 4.], device=cpu(1))"
    assert nd.devices()[:2] == [nd.cpu(0), nd.cpu(1)]


def test_printing_and_conversions():
    x = nd.array([[1, 2], [3, 4]], "f4")
    assert repr(x) == "NDArray([[1., 2.],\n         [3., 4.]], dtype=float32)"
    assert str(x) == str(x.asnumpy())
    assert f"{x.sum():.1f} {x.sum()}" == "10.0 10.0"
    assert (int(x[0, 1]), float(x.max()), bool(x.all()), "ab"[x.argmax() - 2]) == (2, 4, True, "b")
    assert (x.ndim, x.size, len(x), x.stype, 3 in x) == (2, 4, 2, "default", True)
    assert [row.tolist() for row in x] == [[1, 2], [3, 4]]
    assert {x: 1}[x] == 1
    with pytest.raises(ValueError, match="ambiguous"):
        bool(x)


def test_copies_and_pickles_are_independent():
    x = nd.arange(3)
    copies = [copy.copy(x), copy.deepcopy(x), pickle.loads(pickle.dumps(x))]
    x += 1
    assert_same(copies, [np.arange(3)] * 3)


def test_a_pickle_holds_the_values_and_names_only_public_things():
    x = nd.arange(6, dtype=nd.int8, device=nd.cpu(1)).reshape(2, 3)
    data = pickle.dumps([x.T[x[0] > 0], x.sum()])
    assert b"ndflow." not in data
    kept, total = pickle.loads(data)
    assert_same(kept, np.array([[1, 4], [2, 5]], np.int8))
    best = total
    total += 1
    assert (best.item(), total.device) == (15, nd.cpu(1))
    with pytest.raises(KeyError):
        pickle.dumps(fail([1.0]))
    with pytest.raises(TypeError, match="Var cannot be pickled"):
        pickle.dumps(nd.engine.Var())


def test_a_large_ready_array_is_copied_without_a_worker(any_engine):
    x, release = nd.array(np.ones(2**19)), threading.Event()
    nd.push(lambda buffer: release.wait(2 * DEADLINE), [x])
    assert x.asnumpy().sum() == 2**19
    assert "running" in nd.engine.dump() or "ready" in nd.engine.dump()
    release.set()


def test_numpy_does_what_ndflow_lacks():
    x, host = nd.array([4, 6]), np.ones(2)
    host += x
    assert host.tolist() == [5, 7]
    with pytest.warns(RuntimeWarning, match="waited"):
        assert np.gcd(x, 2).tolist() == [2, 2]


@pytest.mark.parametrize("data", [["text"], [None], np.array(["2020"], "M8[Y]")])
def test_only_numbers_are_accepted(data):
    with pytest.raises(TypeError, match="bools and numbers"):
        nd.array(data)


def test_memory_is_taken_at_the_first_write_and_given_back_after_the_last_use(gate):
    with nd.cpu(12):
        unwritten, pending = nd.empty(2**17), nd.full(2**17, gate.hold(1.0))
        assert memory_stats().in_use == 0
        total = nd.sort(pending).sum()
        del pending
        gate.open()
        assert total.item() == 2**17
        assert (memory_stats().in_use, memory_stats().peak) == (0, 2 * 2**20)
        unwritten[:] = 1
        unwritten.wait_to_read(DEADLINE)
        assert (memory_stats().in_use, memory_stats().pooled) == (2**20, 2**20)
        nd.empty_cache()
        assert memory_stats().pooled == 0

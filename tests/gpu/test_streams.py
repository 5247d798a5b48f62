"""Streams, events and the life of buffers, on the test double."""

import contextlib
import gc
import json
import threading

import numpy as np
import pytest
import trio

import ndflow as nd
from ndflow.engine._streams import Launch
from ndflow.ops.gpu.runs import Run
from ndflow.storage.cuda import Stream
from ndflow.storage.device import card_of
from tests.helpers import DEADLINE, assert_cancelled, assert_same, fail, memory_stats, notes, until

pytestmark = pytest.mark.usefixtures("double")

HOST = np.arange(40.0 * 40).reshape(40, 40)


@pytest.fixture(autouse=True)
def threaded():
    nd.configure(engine="threaded")


@contextlib.contextmanager
def stalled(purpose):
    """Keep a stream from getting any further during the block."""
    release = threading.Event()
    getattr(card_of(nd.gpu()), purpose).raw.launch(lambda: release.wait(DEADLINE))
    try:
        yield
    finally:
        release.set()


def uploaded(host=HOST):
    array = nd.array(host, device=nd.gpu())
    array.wait_to_read(DEADLINE)
    return array


def increment(array):
    """Push `array += 1`, and return an event that is set once the function has run."""
    ran = threading.Event()
    nd.push(lambda buffer: (buffer.__iadd__(1), ran.set()), writes=[array])
    return ran


def count_launched():
    return nd.engine.dump().count("\n  launched")


def test_work_on_one_stream_is_launched_with_no_wait():
    x = uploaded()
    with stalled("compute"):
        for _ in range(50):
            ran = increment(x)
        total = (x @ x).sum()
        assert ran.wait(DEADLINE)
        until(lambda: count_launched() == 52)
        assert not x.is_ready()
    assert_same(total, ((HOST + 50) @ (HOST + 50)).sum())


def test_streams_are_ordered_by_events_and_not_by_the_host():
    with stalled("upload"):
        x = nd.array(HOST, device=nd.gpu())
        download = card_of(nd.gpu()).download.raw
        before = download.clock[download]
        increment(x)
        back = x.to_device(nd.cpu())
        until(lambda: download.clock[download] > before + 1)
        assert not back.is_ready()
    assert_same(back, HOST + 1)


@pytest.mark.parametrize("size", [5, 3_000_001])
def test_transfers_overlap_computation(size):
    busy, idle, host = uploaded(), uploaded(), np.arange(size)
    with stalled("compute"):
        assert increment(busy).wait(DEADLINE)
        assert_same(nd.array(host).to_device(nd.gpu()).to_device(nd.cpu()), host)
        waiting = busy.to_device(nd.cpu())
        assert_same(idle, HOST)
        assert not waiting.is_ready()


@pytest.mark.parametrize("purpose", ["upload", "download"])
def test_computation_overlaps_transfers(purpose):
    x = uploaded()
    with stalled(purpose):
        moved = nd.array(HOST, device=nd.gpu()).to_device(nd.cpu())
        (x @ x).wait_to_read(DEADLINE)
        assert not moved.is_ready()


def test_host_data_is_copied_at_the_call():
    host = HOST.copy()
    with stalled("upload"):
        x, y = nd.array(host, device=nd.gpu()), nd.asarray(host, copy=False)
        host[0] = -1
        moved = y.to_device(nd.gpu())
        y[1] = -1
    assert_same(x, HOST)
    assert moved.asnumpy()[:2, 0].tolist() == [-1, 40]


@pytest.mark.parametrize("purpose", ["compute", "download"])
def test_a_dropped_buffer_is_kept_until_the_event_of_its_reader(purpose):
    gc.collect()
    before = memory_stats(nd.gpu()).in_use
    x = uploaded()
    with stalled(purpose):
        result = x.sum() if purpose == "compute" else x.to_device(nd.cpu())
        del x
        uploaded(-HOST)
        until(lambda: memory_stats(nd.gpu()).in_use == before + HOST.nbytes)
    result.wait_to_read(DEADLINE)
    assert memory_stats(nd.gpu()).in_use == before
    assert result.asnumpy().sum() == HOST.sum()


def test_a_write_waits_for_a_copy_to_the_host():
    x = uploaded()
    with stalled("download"):
        before = x.to_device(nd.cpu())
        increment(x)
    assert_same([before, x], [HOST, HOST + 1])


@pytest.mark.parametrize("input_has_failed", [False, True])
def test_a_failed_write_ends_after_what_it_overtook(input_has_failed):
    bad = fail(uploaded())
    with stalled("upload"):
        x = nd.array(HOST, device=nd.gpu())
        nd.push(lambda *buffers: {}["boom"], [bad] * input_has_failed, [x])
        until(lambda: count_launched() == 2)
        assert not x.is_ready()
    with pytest.raises(KeyError):
        x.wait_to_read(DEADLINE)


def test_a_dropped_write_ends_after_what_it_overtook(gate):
    held, made, read = gate.hold(nd.engine.Var()), threading.Event(), threading.Event()
    arrays = []

    def request():
        with nd.scope() as scope:
            arrays.append(uploaded())
            made.set()
            assert read.wait(DEADLINE)
            nd.push(print, [held], arrays)
            scope.cancel()

    thread = threading.Thread(target=request)
    thread.start()
    assert made.wait(DEADLINE)
    with stalled("compute"):
        total = arrays[0].sum()
        until(lambda: count_launched() == 1)
        read.set()
        until(lambda: count_launched() == 2)
        assert not arrays[0].is_ready()
    thread.join(DEADLINE)
    assert_cancelled(*arrays)
    assert total.item() == HOST.sum()


def test_a_failure_flows_to_what_follows_on_the_stream():
    x, other = uploaded(), uploaded()
    with stalled("compute"):
        increment(x)
        nd.push(lambda buffer: {}["boom"], writes=[x])
        total, free = x.sum(), other.sum()
    with pytest.raises(KeyError):
        total.item()
    assert free.item() == HOST.sum()


def test_waits_of_every_kind_last_until_the_event():
    x, variable = uploaded(), nd.engine.Var()
    with stalled("compute"):
        nd.push(lambda buffer: buffer.fill(7), writes=[x, variable])
        ran = threading.Event()
        nd.push(ran.set, reads=[variable])
        until(lambda: count_launched() == 1)
        for wait in x.wait_to_read, x.wait_to_write, variable.wait_to_read:
            with pytest.raises(TimeoutError):
                wait(0.01)
        assert not ran.is_set()
    nd.waitall()
    assert (ran.is_set(), x.is_ready()) == (True, True)


async def test_a_task_awaits_while_others_run():
    x = uploaded()
    with stalled("compute"):
        increment(x)
        with trio.move_on_after(0.01) as waiting:
            await x
        assert waiting.cancelled_caught
    np.testing.assert_array_equal(await x, HOST + 1)


def test_push_lends_device_arrays_with_the_workers_stream_current(double):
    seen = []
    nd.push(lambda x: seen.append((type(x), double.current(), nd.array(0).device)), [uploaded()])
    nd.waitall()
    assert seen == [(double.ndarray, card_of(nd.gpu()).compute.raw, nd.gpu())]
    assert seen[0][1].non_blocking


def test_push_async_ends_with_done_and_then_its_stream():
    x, calls = uploaded(), []
    with stalled("compute"):
        nd.push_async(lambda buffer, done: (buffer.fill(3), calls.append(done)), writes=[x])
        ran = increment(x)
        until(lambda: calls)
        assert not ran.is_set()
        calls[0]()
        assert ran.wait(DEADLINE)
        assert not x.is_ready()
    assert_same(x, np.full_like(HOST, 4))


def test_a_pushed_function_may_wait_for_gpu_work_of_its_own():
    x = uploaded()
    nd.push(lambda buffer: buffer.fill(nd.array(HOST).sum().item()), writes=[x])
    assert_same(x, np.full_like(HOST, HOST.sum()))


def test_an_access_lasts_until_the_blocks_own_stream_is_done(double):
    x, own = uploaded(), double.cuda.Stream(non_blocking=True)
    increment(x)
    with nd.access(writes=[x]) as (buffer,), own:
        buffer *= 2
    increment(x)
    assert_same(x, (HOST + 1) * 2 + 1)


def test_a_read_leaves_the_callers_stream_current(double):
    before, own = double.current(), double.cuda.Stream(non_blocking=True)
    own.use()
    uploaded().asnumpy()
    after = double.current()
    before.use()
    assert after is own


@pytest.mark.parametrize(
    "start",
    [
        lambda x: np.convolve(x.ravel(), x.ravel()),
        lambda x: nd.fft.fft(x[0], 1 << 16),
        lambda x: nd.linspace(0, 1, 1 << 16, device=x.device),
        nd.linalg.inv,
    ],
    ids=["convolve", "fft", "linspace", "inv"],
)
def test_long_work_on_the_host_leaves_the_gpus_worker(start, compiling_double, monkeypatch):
    """Each has small inputs, and only its result or its arithmetic is large."""
    x, makers, send = uploaded(HOST + np.eye(40)), {}, Run.send

    def note_maker(run, host, **options):
        makers[host.size] = threading.current_thread().name
        return send(run, host, **options)

    monkeypatch.setattr(Run, "send", note_maker)
    result = start(x)
    result.wait_to_read(DEADLINE)
    assert makers[result.size].startswith("ndflow copy")


def test_a_function_may_leave_another_gpu_current(double):
    x = uploaded()
    for _ in range(2):
        nd.push(lambda buffer: (buffer.__iadd__(1), double.cuda.Device(1).use()), writes=[x])
    assert_same(x, HOST + 2)


def test_arrays_move_between_gpus():
    x = uploaded().to_device(nd.gpu(1))
    assert_same(x @ x, HOST @ HOST)
    assert (x.device, nd.devices()[-2:]) == (nd.gpu(1), [nd.gpu(0), nd.gpu(1)])
    with pytest.raises(ValueError, match=r"gpu\(1\) and gpu\(0\).*to_device"):
        x + uploaded()
    with pytest.raises(ValueError, match=r"on gpu\(1\), out of reach of cpu\(0\)"):
        nd.push(print, [x], device=nd.cpu())


def test_a_trace_has_the_devices_timings_on_a_track_per_stream(tmp_path):
    with nd.tracing(tmp_path / "trace.json"):
        x = nd.array(HOST, device=nd.gpu())
        (x @ x).to_device(nd.cpu()).wait_to_read(DEADLINE)
        nd.waitall()
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    spans = sorted(
        (e for e in events if e.get("cat") == "device"), key=lambda e: e["ts"] + e["dur"]
    )
    assert {tracks[span["tid"]]: span["name"] for span in spans} == {
        "gpu(0) upload stream": "to_device",
        "gpu(0) compute stream": "matmul",
        "gpu(0) download stream": "to_device",
    }


@pytest.mark.parametrize("double", [100 * HOST.nbytes], indirect=True)
class TestAFreshGpu:
    def test_running_out_of_memory_empties_the_pool_and_retries(self, double):
        x = uploaded()
        double.pooled.append(99 * HOST.nbytes)
        assert_same(x @ x, HOST @ HOST)

    def test_running_out_of_memory_fails_that_result_alone(self):
        x, wide = uploaded(), uploaded(np.ones((40, 2000)))
        too_large, small = x @ wide, x @ x
        with pytest.raises(MemoryError):
            too_large.wait_to_read(DEADLINE)
        assert_same(small, HOST @ HOST)

    def test_the_host_does_not_run_far_ahead_of_the_device(self):
        x, identity = uploaded(), uploaded(np.eye(40))
        for _ in range(500):
            x = x @ identity
        assert_same(x, HOST)
        assert nd.memory_stats(nd.gpu()).peak <= 18 * HOST.nbytes

    def test_a_fault_fails_what_is_pending_and_hangs_nothing(self, double):
        x, on_cpu = uploaded(), nd.array(HOST)
        with stalled("compute"):
            increment(x)
            pending = [x, x @ x, x.sum(), x.to_device(nd.cpu())]
            until(lambda: count_launched() == 3)
            double.has_failed = True
        for array in [*pending, x @ x, on_cpu.to_device(nd.gpu())]:
            with pytest.raises(RuntimeError, match="cudaErrorIllegalAddress") as caught:
                array.wait_to_read(DEADLINE)
            assert array is not x or "the device has failed" in notes(caught)
        assert_same(on_cpu + 1, HOST + 1)
        del pending, x, caught, array
        gc.collect()
        double.violations.clear()  # No event passes after a fault, and no memory is used either.

    def test_the_double_notices_a_missing_event(self, double, monkeypatch):
        monkeypatch.setattr(Stream, "wait_for", lambda stream, fence: None)
        with stalled("upload"):
            assert increment(nd.array(HOST, device=nd.gpu())).wait(DEADLINE)
        nd.waitall()
        assert "before the event" in double.violations[0]
        double.violations.clear()

    def test_the_double_notices_an_early_release(self, double, monkeypatch):
        monkeypatch.setattr(Launch, "mark", lambda launch: None)
        with stalled("upload"):
            nd.array(HOST, device=nd.gpu())
            until(lambda: double.violations)
        assert "after its release" in double.violations.pop()


def test_a_cancelled_scope_drops_what_has_not_been_launched(gate):
    shared, late = uploaded(), gate.hold(uploaded())
    with nd.scope() as scope:
        dropped = late @ late
        increment(shared)
        scope.cancel()
    assert_cancelled(dropped)
    assert_same(shared, HOST + 1)


class TestWithKernels:
    pytestmark = pytest.mark.usefixtures("compiling_double")

    @pytest.mark.parametrize(
        "program",
        [
            lambda xp, x: x[x > 3],
            lambda xp, x: x[x.argmax() % 7],
            lambda xp, x: x[x.argmin(0)],
            lambda xp, x: xp.unique(x % 5),
            lambda xp, x: x * 2 if xp is np else nd.cond(x.sum() > 0, lambda: x * 2, lambda: x),
        ],
    )
    def test_neither_the_caller_nor_other_work_waits_for_a_read_back(self, program):
        x, other = uploaded(), uploaded()
        with stalled("compute"):
            result = program(nd, x)
            assert not result.is_ready()
            until(lambda: count_launched() or "resumed" in nd.engine.dump())
            assert increment(other).wait(DEADLINE)
            assert not result.is_ready()
        assert_same(result, program(np, HOST))

    def test_failures_come_and_go_in_program_order(self):
        x, good = fail(uploaded()), uploaded()
        with stalled("compute"):
            x[...] = good
            total = x.sum()
            x[0] = fail_later = nd.register_op("later", lambda x: {}["later"])(good)
        assert total.item() == HOST.sum()
        assert_same(x[1:], HOST[1:])
        for failed in x[0], fail_later:
            with pytest.raises(KeyError, match="later"):
                failed.wait_to_read(DEADLINE)

    @pytest.mark.parametrize("copy", [None, False])
    @pytest.mark.parametrize("is_cupy", [True, False])
    def test_an_import_waits_for_its_owners_stream(self, double, copy, is_cupy):
        own = double.cuda.Stream(non_blocking=True)
        with own:
            foreign = double.asarray(HOST)
        foreign.owner = None if is_cupy else own
        with own if is_cupy else contextlib.nullcontext():
            x = nd.from_dlpack(foreign, copy=copy)
        assert_same([x.to_device(nd.cpu()), x + 1], [HOST, HOST + 1])
        with own:
            foreign.fill(0)
        own.synchronize()
        assert_same(x, HOST * (copy is None))

    @pytest.mark.parametrize("copy", [None, False])
    def test_an_export_outlives_its_borrowers_work(self, double, copy):
        x = uploaded()
        increment(x)
        with double.cuda.Stream(non_blocking=True):
            total = x.__dlpack__(stream=double.current().ptr, copy=copy).sum()
            del x
            assert total.item() == (HOST + 1).sum()

    def test_indexing_an_array_with_a_failed_element_holds_up_nothing(self):
        x, indices, ran = uploaded(), uploaded(np.array([0, 1])), threading.Event()
        fail(x[2])
        with stalled("compute"):
            increment(indices[:1])
            picked = x[indices]
            x[indices + 1] = 1.0
            nd.push(ran.set, device=nd.gpu())
            assert ran.wait(DEADLINE)
            assert not picked.is_ready()
        assert_same([picked, x[2]], [HOST[[1, 1]], np.ones(40)])

    def test_a_scalar_from_the_host_can_be_lent_to_any_stream(self, double):
        scalar = nd.extent(uploaded())
        with nd.access(reads=[scalar]) as (buffer,), double.cuda.Stream(non_blocking=True):
            assert buffer.item() == 40

"""What only a real GPU can show: working with CuPy and PyTorch, faults, and a full memory."""

import json
import pickle

import numpy as np
import pytest

import ndflow as nd
from tests.helpers import DEADLINE, assert_same, run_python

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cupy")]

HOST = np.arange(100_000, dtype="f4")


@pytest.fixture
def cupy(gpu, request):
    if request.config.getoption("--gpu-double"):
        pytest.skip("the test double is no use here")
    return pytest.importorskip("cupy")


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return torch


@pytest.fixture
def delay(cupy):
    """Return a function that makes the current stream late, by about 50 ms."""
    source = """extern "C" __global__ void spin() {
        for (long long start = clock64(); clock64() - start < 100000000;) {}
    }"""
    kernel = cupy.RawKernel(source, "spin")
    kernel.compile()
    return lambda: kernel((1,), (1,), ())


def late_increment(x, delay):
    nd.push(lambda buffer: (delay(), buffer.__iadd__(1)), writes=[x])
    return x


def test_push_hands_over_cupy_arrays_on_the_workers_stream(gpu, cupy, delay):
    x, seen = late_increment(nd.array(HOST, device=gpu), delay), []

    def double(source, out):
        seen.append((type(out), cupy.cuda.get_current_stream().is_non_blocking))
        cupy.multiply(source, 2, out=out)

    out = nd.empty((2, HOST.size), "f4", device=gpu)
    nd.push(double, [x], [out[1, ::-1]])
    assert_same(out[1], (HOST[::-1] + 1) * 2)
    assert seen == [(cupy.ndarray, True)]


@pytest.mark.parametrize("copy", [None, False])
def test_to_and_from_cupy(gpu, cupy, delay, copy):
    with cupy.cuda.Stream(non_blocking=True):
        foreign = cupy.asarray(HOST)
        delay()
        foreign += 1
        x = nd.from_dlpack(foreign, copy=copy)
    assert_same([x.to_device(nd.cpu()), x * 2], [HOST + 1, (HOST + 1) * 2])
    with cupy.cuda.Stream(non_blocking=True):
        back = cupy.from_dlpack(late_increment(x, delay), copy=copy)
        np.testing.assert_array_equal(back.get(), HOST + 2)
    assert (back.data.ptr == foreign.data.ptr) == (copy is False)


@pytest.mark.parametrize("copy", [None, False])
def test_to_and_from_pytorch(gpu, torch, delay, copy):
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.tensor(HOST, device="cuda")
        torch.cuda._sleep(100_000_000)
        tensor += 1
        x = nd.from_dlpack(tensor, copy=copy)
    assert_same(x * 2, (HOST + 1) * 2)
    back = torch.from_dlpack(late_increment(x, delay)[::2], copy=copy)
    np.testing.assert_array_equal(back.cpu().numpy(), HOST[::2] + 2)
    assert (back.data_ptr() == tensor.data_ptr()) == (copy is False)


def test_an_export_is_not_reused_while_its_borrower_reads_it(gpu, torch):
    with torch.cuda.stream(torch.cuda.Stream()):
        borrowed = torch.from_dlpack(nd.array(HOST, device=gpu) + 1)
        _ = borrowed * 2  # Its kernel is loaded now, since loading one may wait for the device.
        torch.cuda._sleep(200_000_000)
        doubled = borrowed * 2
        del borrowed
        others = [nd.zeros(HOST.shape, "f4", device=gpu) for _ in range(8)]
        others[-1].wait_to_read(DEADLINE)
        np.testing.assert_array_equal(doubled.cpu().numpy(), (HOST + 1) * 2)


def test_arrays_of_other_libraries_are_accepted_and_made(gpu, cupy, torch):
    x = nd.array(cupy.asarray(HOST)[::2], "f8") + nd.asarray(torch.ones(1, device="cuda"))
    assert x.device is gpu
    assert_same(pickle.loads(pickle.dumps(x)), HOST[::2].astype("f8") + 1)
    np.testing.assert_array_equal(np.from_dlpack(x, device="cpu"), HOST[::2] + 1)
    assert repr(x[:2]) == "NDArray([1., 3.], device=gpu(0))"


def test_an_access_covers_the_blocks_own_stream(gpu, cupy, delay):
    x = late_increment(nd.array(HOST, device=gpu), delay)
    with nd.access(writes=[x]) as (buffer,), cupy.cuda.Stream(non_blocking=True):
        delay()
        buffer *= 2
    assert_same(x + 1, (HOST + 1) * 2 + 1)


def test_a_trace_has_the_devices_time_and_not_the_launchs(gpu, delay, tmp_path):
    x = nd.zeros(1, device=gpu)
    nd.waitall()
    with nd.tracing(tmp_path / "trace.json"):
        for _ in range(2):
            nd.push(lambda buffer: delay(), writes=[x], name="spin")
        nd.waitall()
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    first, second = (event for event in events if event.get("cat") == "device")
    launched = [event for event in events if event["ph"] == "X" and event["cat"] == "operation"]
    assert first["ts"] + first["dur"] <= second["ts"] + 1e-3
    assert min(first["dur"], second["dur"]) > 20_000  # 10**8 cycles, at under 5 GHz
    assert first["ts"] > launched[0]["ts"] - 1000


def test_running_out_of_memory_fails_that_result_alone(gpu, cupy):
    pool = cupy.get_default_memory_pool()
    nd.empty_cache()
    pool.set_limit(pool.total_bytes() + 2**28)
    try:
        x = nd.ones(2**24, "f4", device=gpu)
        for _ in range(20):  # These fit only if earlier ones are released.
            x = nd.flip(x) + 1
        too_large = nd.stack([x] * 4)
        with pytest.raises(MemoryError):
            too_large.wait_to_read(DEADLINE)
        assert (x + 1).max().item() == 22
    finally:
        pool.set_limit(0)


def test_a_fault_fails_what_is_pending_and_hangs_nothing():
    result = run_python("""
        import cupy
        crash = cupy.RawKernel('extern "C" __global__ void crash() { __trap(); }', "crash")
        x = nd.ones(1000, device=nd.gpu())
        nd.push(lambda buffer: crash((1,), (1,), ()), writes=[x])
        loop = nd.while_loop(lambda x: True, lambda x: (None, x + 1), x)[1]
        for array in x, x + 1, x[x > 0], x.to_device(nd.cpu()), loop, nd.ones(3, device=nd.gpu()):
            try:
                array.wait_to_read(30)
            except RuntimeError as error:
                print("cuda" in str(error).lower())
        print(nd.ones(3).sum())
    """)
    assert (result.returncode, result.stdout.split()) == (0, ["True"] * 6 + ["3.0"]), result.stderr


def test_exit_finishes_the_work_and_a_forked_child_is_refused():
    result = run_python("""
        import os, warnings
        warnings.simplefilter("ignore")
        x = nd.ones(1000, device=nd.gpu()) + 1
        x.wait_to_read()
        if not os.fork():
            for use in x.asnumpy, lambda: (x + 1).asnumpy(), lambda: nd.array(1, device=nd.gpu()):
                try:
                    use()
                except RuntimeError as error:
                    print("spawn" in str(error), flush=True)
            os._exit(0)
        os.wait()
        nd.push(lambda host: print(host.sum()), [(x @ x).to_device(nd.cpu())])
    """)
    assert (result.stdout.split(), result.stderr) == (["True"] * 3 + ["4000.0"], "")

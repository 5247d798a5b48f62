"""Ctrl-C, fork and exit while a GPU is in use, on the test double."""

import os
import traceback

import numpy as np
import pytest

import ndflow as nd
from tests.engine.test_interruptions import each_point, interrupted
from tests.helpers import ROOT, assert_same, run_python

DOUBLE = """
        import os, sys, warnings, numpy as np
        from tests.gpu.double import Machine
        sys.modules["cupy"] = Machine(1 << 20)
        x = nd.array(np.ones((200, 200)), device=nd.gpu())
"""


def control_c_outside_the_double():
    """A call of the real CuPy is one step for Python."""
    if not any("double" in frame.f_globals["__name__"] for frame, _ in traceback.walk_stack(None)):
        raise KeyboardInterrupt


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupted_update_and_read_leave_the_gpu_working(compiling_double):
    def attempt(point):
        x = nd.array([0.0, 0.0], device=nd.gpu())
        cut = interrupted(point, lambda: x.__iadd__(1).asnumpy(), control_c_outside_the_double)
        assert x.tolist() in [[1, 1], *[[0, 0]] * cut]
        return cut

    try:
        each_point(attempt)
    finally:
        compiling_double.here.__init__()  # An interrupt can leave its stream current.


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_a_forked_child_is_refused_and_does_not_hang():
    source = """
        warnings.simplefilter("ignore")
        x.wait_to_read()
        if not os.fork():
            for use in x.asnumpy, lambda: (x @ x).asnumpy(), nd.access(reads=[x]).__enter__:
                try:
                    use()
                except RuntimeError as error:
                    print("spawn" in str(error), flush=True)
            nd.waitall()
            os._exit(0)
        os.wait()
    """
    result = run_python(DOUBLE + source, cwd=ROOT)
    assert (result.stdout.split(), result.stderr) == (["True"] * 3, "")


def test_exit_finishes_what_is_on_the_streams():
    source = "        nd.push(lambda host: print(host.sum()), [(x @ x).to_device(nd.cpu())])"
    result = run_python(DOUBLE + source, cwd=ROOT)
    assert (result.stdout, result.stderr) == ("8000000.0\n", "")


def test_a_loop_that_is_retried_for_memory_takes_its_steps_once(compiling_double, monkeypatch):
    data, start = nd.array(np.ones(4), device=nd.gpu()), nd.array(0.0, device=nd.gpu())
    pin, refusals = compiling_double.cuda.alloc_pinned_memory, [MemoryError()]

    def pin_at_the_second_try(size):
        if refusals:
            raise refusals.pop()
        return pin(size)

    monkeypatch.setattr(compiling_double.cuda, "alloc_pinned_memory", pin_at_the_second_try)
    assert_same(nd.foreach(lambda x, total: (None, total + x), data, start)[1], np.float64(4))
    assert not refusals

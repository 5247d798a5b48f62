"""Import, exit and fork, each in a process of its own."""

import os

import pytest

from tests.helpers import run_python


def test_import_starts_no_thread_and_loads_nothing_heavy():
    result = run_python("""
        import sys, threading
        print(threading.active_count(), {"llvmlite", "trio", "asyncio"} & set(sys.modules))
    """)
    assert result.stdout == "1 set()\n"


def test_exit_finishes_queued_work():
    result = run_python("""
        import atexit, threading
        ending, order = threading.Event(), nd.engine.Var()
        atexit.register(ending.set)
        nd.push(lambda: (ending.wait(), print("first")), writes=[order])
        nd.push(lambda: print("second"), writes=[order], device=nd.cpu(1))
    """)
    assert (result.returncode, result.stdout, result.stderr) == (0, "first\nsecond\n", "")


def test_exit_reports_unread_failures_and_stuck_work():
    result = run_python("""
        nd.push(lambda: {}["lost"])
        nd.push_async(lambda done: None, name="forgetful")
        nd.while_loop(lambda i: i >= 0, lambda i: (None, [i]), [0])
    """)
    assert result.returncode == 0
    assert "KeyError: 'lost'" in result.stderr
    assert "<string>:3" in result.stderr
    assert "(done() was not called): operation 'forgetful'" in result.stderr
    assert "still running when the program ended" in result.stderr


def test_ctrl_c_ends_a_wait_and_then_the_process():
    result = run_python("""
        import os, signal
        _, (x,) = nd.while_loop(lambda i: i >= 0, lambda i: (None, [i]), [0])
        nd.push(lambda: os.kill(os.getpid(), signal.SIGINT))
        x.wait_to_read()
    """)
    assert "KeyboardInterrupt" in result.stderr
    assert result.returncode != 0


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_keeps_ready_arrays_and_draws_its_own_numbers():
    source = """
        import os, queue
        nd.random.seed(1)
        ready, unready, callbacks = nd.ones(100_000) * 2, nd.ones(3), queue.Queue()
        ready.wait_to_read()
        nd.push_async(lambda buffer, done: callbacks.put(done), writes=[unready])
        for _ in range(2):
            if os.fork() == 0:
                try:
                    unready.wait_to_read()
                except nd.Cancelled:
                    print((ready + 1).sum(), nd.random.random(), flush=True)
                os._exit(0)
            os.wait()
        callbacks.get()()
    """
    first, again = (run_python(source).stdout.split() for _ in range(2))
    assert first[::2] == ["300000.0"] * 2
    assert first[1] != first[3]
    assert first == again


def test_settings_come_from_the_environment(tmp_path):
    source = """
        from ndflow.engine._settings import settings
        print(settings.workers, settings.engine, settings.native, nd.ones(2).sum())
    """
    trace = tmp_path / "trace.json"
    given = {"WORKERS": "3", "ENGINE": "serial", "NATIVE": "0", "TRACE": str(trace)}
    environment = os.environ | {f"NDFLOW_{name}": value for name, value in given.items()}
    assert run_python(source, env=environment).stdout == "3 serial False 2.0\n"
    assert '"sum"' in trace.read_text()
    refused = run_python("", env=os.environ | {"NDFLOW_WORKERS": "many"})
    assert "NDFLOW_WORKERS must be a number of threads, got 'many'" in refused.stderr


def test_a_loop_that_starts_late_in_the_exit_still_runs():
    result = run_python("""
        import time
        x = nd.zeros(1)
        nd.push(lambda buffer: time.sleep(2.2), writes=[x])
        _, y = nd.while_loop(lambda x: x < 3, lambda x: (None, x + 1), x)
        nd.push(print, [y])
    """)
    assert (result.stdout, result.stderr) == ("[3.]\n", "")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_while_the_compiler_loads_leaves_it_usable():
    result = run_python(
        """
        import os, sys, threading, numpy as np
        loading = threading.Event()
        sys.addaudithook(lambda name, a: name == "import" and "llvm" in a[0] and loading.set())
        x = nd.array(np.ones(100_000))
        y = x + 1
        loading.wait()
        if os.fork() == 0:
            print((x + 2).max(), flush=True)
            os._exit(0)
        os.wait()
    """,
        env=os.environ | {"NDFLOW_NATIVE": "1"},
    )
    assert result.stdout == "3.0\n"

"""Users' code that the engine sets off by chance takes no part in the work that it interrupts."""

import contextvars
import gc
import sys
import threading

import numpy as np
import pytest

import ndflow as nd
from ndflow.engine import Var
from ndflow.engine._operation import current_operation
from ndflow.ops.control.driver import Driver
from tests.helpers import DEADLINE, assert_same, run_python


class Finalized:
    def __init__(self, action):
        self.action = action

    def __del__(self):
        self.action()

    def __call__(self, *buffers):
        pass


def collect_with(action):
    """Have the garbage collector call `action` here."""
    gc.disable()
    try:
        garbage = Finalized(action)
        garbage.cycle = garbage
        del garbage
        gc.collect(0)
    finally:
        gc.enable()


@pytest.mark.parametrize("who", ["finalizer", "op"])
def test_what_is_pushed_on_a_loops_worker_is_no_part_of_the_loop(any_engine, gate, who):
    count, start, replay = nd.zeros(1), gate.hold([0.0]), Driver.replay

    def update(*buffers):
        nd.push(lambda buffer: buffer.__iadd__(1), writes=[count])
        return buffers[0] if buffers else None

    def interrupted(driver, graph, inputs, path):
        if who == "finalizer" and any(node.name == "step" for node in graph.nodes):
            collect_with(update)
        return replay(driver, graph, inputs, path)

    step = nd.register_op("step", update if who == "op" else np.copy, infer_shape=same_shape)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Driver, "replay", interrupted)
        _, x = nd.while_loop(lambda x: x < 3, lambda x: (None, step(x) + 1), start)
        count += x  # The updates come behind this, and so behind the loop.
        gate.open()
        x.wait_to_read(DEADLINE)
    assert_same(count, np.array([6.0]))


def same_shape(inputs, outputs):
    return inputs, inputs


def test_an_op_in_a_spared_branch_may_use_ndflow(gate):
    step = nd.register_op("step", lambda x: (nd.array(x) * 2).asnumpy(), infer_shape=same_shape)
    w, pred = nd.ones(1), gate.hold(True)
    with nd.scope() as scope:
        w += nd.cond(pred, lambda: nd.cond(pred, lambda: step(w), lambda: w), lambda: w)
        scope.cancel()
    gate.open()
    assert_same(w, np.array([3.0]))


def test_a_finalizer_is_not_captured():
    count, pushed = nd.zeros(1), threading.Event()

    def body(x, state):
        collect_with(lambda: (count.__iadd__(1), nd.push(pushed.set)))
        return x * 2, state

    outputs, _ = nd.foreach(body, nd.arange(5.0), None)
    assert_same([outputs, count], [np.arange(5.0) * 2, np.ones(1)])
    assert pushed.wait(DEADLINE)


def test_a_finalizer_is_not_recorded():
    modes = []
    with nd.autograd.record():
        collect_with(lambda: modes.append(nd.autograd.is_recording()))
        modes.append(nd.autograd.is_recording())
    assert modes == [False, True]


def test_a_finalizer_is_not_cancelled_with_the_scope_that_it_interrupts(gate):
    collected, dropped, stuck = threading.Event(), threading.Event(), gate.hold(Var())
    with nd.scope() as scope:
        nd.push(Finalized(lambda: nd.push(dropped.set)), [stuck])
        scope.cancel()
        collect_with(lambda: nd.push(collected.set))
    assert collected.wait(DEADLINE)
    assert dropped.wait(DEADLINE)


def test_a_finalizer_that_waits_for_the_function_that_it_interrupts_raises():
    variable, outcomes = Var(), []

    def wait():
        outcomes.append(current_operation.get())
        with pytest.raises(RuntimeError, match="never end"):
            variable.wait_to_read(DEADLINE)

    nd.push(lambda: collect_with(wait), writes=[variable])
    variable.wait_to_read(DEADLINE)
    assert outcomes == [None]


def test_outside_ndflows_blocks_finalizers_keep_their_context():
    mode, seen = contextvars.ContextVar("mode", default=None), []
    with nd.scope(), nd.autograd.record():
        pass
    mode.set("the program's")
    collect_with(lambda: seen.append(mode.get()))
    assert seen == ["the program's"]


def test_a_collection_runs_no_python_code_in_which_ctrl_c_would_be_lost():
    calls, callbacks = [], list(gc.callbacks)
    with nd.scope():
        gc.callbacks[:] = [hook for hook in callbacks if "hypothesis" not in hook.__module__]
        gc.collect(0)
        sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame))
        gc.collect(0)
        sys.setprofile(None)
        gc.callbacks[:] = callbacks
    assert calls == []


def test_leaving_a_cancelled_scope_lets_finalizers_push_into_a_full_queue():
    result = run_python("""
        import faulthandler, functools, queue, weakref
        from ndflow.engine._settings import settings
        faulthandler.dump_traceback_later(20, exit=True)
        callbacks, x, log = queue.SimpleQueue(), nd.zeros(3), []
        nd.push_async(lambda buffer, done: callbacks.put(done), writes=[x])
        with nd.scope() as scope:
            results = [x + 1 for _ in range(8)]
            function = functools.partial(id)
            weakref.finalize(function, nd.push, lambda: log.append("pushed"))
            nd.push(function, [x])
            del function
            results += [x + 1 for _ in range(8)]
            settings.max_pending_ops = 4
            scope.cancel()
        callbacks.get()()
        nd.waitall()
        print(log)
    """)
    assert (result.stdout, result.stderr) == ("['pushed']\n", "")

"""Ctrl-C, finalizers and signal handlers, each tried at every point of a call in turn."""

import itertools
import sys
import threading
from contextlib import suppress
from functools import partial

import numpy as np
import pytest

import ndflow as nd
from ndflow.engine import Var
from ndflow.engine._monitor import is_inside, lock
from ndflow.storage.pool import Pool
from tests.helpers import DEADLINE, LARGE, Gate, assert_same, run_python

# Python prints an interrupt within a finalizer, and goes on.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def control_c():
    raise KeyboardInterrupt


def interrupted(point, action, handler=control_c):
    """Run `action`, with `handler` called at the given call within it. Tell if that came."""
    calls, came = itertools.count(), []

    def interrupt(frame, event, argument):
        if event in ("call", "c_return") and next(calls) == point:
            came.append(True)
            handler()

    with suppress(KeyboardInterrupt):
        sys.setprofile(interrupt)
        try:
            action()
        finally:
            sys.setprofile(None)
    assert not is_inside()
    return bool(came)


def each_point(attempt, least=10):
    """Call `attempt(point)` until it says that the action had ended before that point."""
    count = next(point for point in itertools.count() if not attempt(point))
    assert count > least


@pytest.mark.parametrize("blocked", [False, True])
def test_an_interrupted_push_is_whole_or_absent(blocked):
    source, target = Var(), Var()

    def attempt(point):
        runs, gate = [], Gate()
        if blocked:
            gate.hold(source)
        cut = interrupted(point, partial(nd.push, partial(runs.append, 1), [source], [target]))
        gate.open()
        source.wait_to_write(DEADLINE)
        target.wait_to_write(DEADLINE)
        assert runs == [1] or (cut and runs == [])
        return cut

    each_point(attempt)


def test_an_interrupted_first_push_loses_no_worker():
    nd.configure(workers=1, engine="threaded")

    def attempt(point):
        device, variable = nd.cpu(1000 + point), Var()
        cut = interrupted(point, partial(nd.push, lambda: None, device=device))
        nd.push(lambda: None, writes=[variable], device=device)
        variable.wait_to_read(DEADLINE)
        return cut

    each_point(attempt)


def test_an_interrupted_push_among_many_regions_keeps_the_order():
    def attempt(point):
        a, gate = nd.zeros((25, 2)), Gate()
        one = gate.hold([1.0, 1.0])
        for row in range(24):
            a[row] = one
        cut = interrupted(point, partial(nd.push, lambda part: part.__imul__(2), writes=[a[3:]]))
        a[:, 0] += 1
        gate.open()
        a.wait_to_read(DEADLINE)
        assert a[3:24].tolist() in [[[3, 2]] * 21, *[[[2, 1]] * 21] * cut]
        return cut

    each_point(attempt)


@pytest.mark.parametrize("size", [3, LARGE])
def test_an_interrupted_update_is_whole_or_absent(size):
    def attempt(point):
        x = nd.array(np.zeros(size))
        held = x + 1
        cut = interrupted(point, lambda: x[1:].__iadd__(held[1:]).is_ready())
        assert_same(held, np.ones(size))
        assert np.unique(x[1:].asnumpy()).tolist() in [[1], *[[0]] * cut]
        return cut

    each_point(attempt)


def test_an_interrupted_read_lets_go_of_the_array():
    x = nd.array([0])

    def attempt(point):
        cut = interrupted(point, x.asnumpy)
        x.__iadd__(1).wait_to_write(DEADLINE)
        assert x.item() == point + 1
        return cut

    each_point(attempt)


def test_an_interrupted_access_lets_go_of_the_array():
    x = nd.array([0])

    def use():
        with nd.access(writes=[x]):
            pass

    def attempt(point):
        cut = interrupted(point, use)
        x.__iadd__(1).wait_to_write(DEADLINE)
        assert x.item() == point + 1
        return cut

    each_point(attempt)


def test_an_interrupted_cancel_tears_nothing():
    def attempt(point):
        shared, gate = nd.zeros(1), Gate()
        x = gate.hold([1.0])
        with nd.scope() as scope:
            shared += x * 2
            own = x + 1
            own += 1
            cut = interrupted(point, scope.cancel)
            scope.cancel()
        with pytest.raises(nd.Cancelled):
            own.wait_to_read(DEADLINE)
        gate.open()
        assert_same(shared, np.array([2.0]))
        return cut

    each_point(attempt)


def test_an_interrupt_never_leaves_the_pool_locked():
    pool = Pool()

    def attempt(point):
        cut = interrupted(point, partial(pool.allocate, (1000,), np.dtype(float)))
        assert not pool._lock._is_owned()
        return cut

    each_point(attempt)


@pytest.mark.parametrize("size", [3, LARGE])
@pytest.mark.parametrize("call", ["operator", "update", "push", "read"])
def test_a_handler_may_use_ndflow_at_any_point(size, call):
    def attempt(point):
        x, count, log = nd.array(np.ones(size)), nd.array(np.zeros(size)), []

        def handler():
            count[...] = nd.array(np.ones(size)) + 1
            count.__imul__(3)
            nd.push(lambda buffer: log.append(buffer[0]), [count])
            assert "unfinished" in nd.engine.dump()

        actions = {
            "operator": lambda: x + x,
            "update": lambda: x[1:].__imul__(1),
            "push": lambda: nd.push(lambda buffer: None, writes=[x]),
            "read": x.asnumpy,
        }
        came = interrupted(point, actions[call], handler)
        count += 1
        assert_same([x, count], [np.ones(size), np.full(size, 1.0 + 6 * came)])
        assert log == [6] * came
        return came

    each_point(attempt)


@pytest.mark.parametrize("size", [4, 20_000, LARGE])
@pytest.mark.parametrize(
    "update",
    [
        lambda w: w.__iadd__(1),
        lambda w: nd.add(w, 1, out=w),
        lambda w: w[::-1].__isub__(-1),
        lambda w: nd.clip(w, 0, 9, out=w).__iadd__(1),
    ],
    ids=["operator", "out", "view", "clip"],
)
def test_another_threads_update_never_comes_in_the_middle_of_one(size, update):
    def attempt(point):
        w = nd.array(np.zeros(size))
        other = threading.Thread(target=update, args=[w])

        def switch():
            other.start()
            if not is_inside():
                other.join(DEADLINE)

        if came := interrupted(point, partial(update, w), switch):
            other.join(DEADLINE)
        assert_same(w, np.full(size, 1.0 + came))
        return came

    each_point(attempt, least=5)


def test_a_push_that_is_postponed_runs_without_a_further_call():
    ran = threading.Event()
    with lock:
        nd.push(ran.set)
    assert ran.wait(DEADLINE)


def test_a_wait_inside_the_engine_raises():
    x = nd.ones(1)
    with lock, pytest.raises(RuntimeError, match="finalizer"):
        x.asnumpy()


def test_the_garbage_collector_may_run_finalizers_anywhere():
    result = run_python(f"""
        import gc, sys, threading, numpy as np
        count, made = nd.zeros(1), []
        order = nd.engine.Var()

        class Cycle:
            def __init__(self):
                self.me, self.array = self, nd.ones(1000)
                made.append(1)

            def __del__(self):
                nd.push(lambda buffer: buffer.__iadd__(1), writes=[count])
                self.array + nd.array(np.ones(1000))

        def churn():
            for step in range(400):
                Cycle()
                nd.push(Cycle, writes=[order])
                (nd.ones({LARGE} if step % 20 == 0 else 600) * 2).sum().item()

        sys.setswitchinterval(1e-5)
        gc.set_threshold(1, 1, 1)
        threads = [threading.Thread(target=churn) for _ in range(3)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        nd.waitall()
        gc.collect()
        nd.waitall()
        while nd.memory_stats().in_use:  # Without the GIL, a buffer's maker has to wake first.
            pass
        print(count.item(), len(made), nd.memory_stats().in_use)
    """)
    assert (result.stdout, result.stderr) == ("2400.0 2400 0\n", "")

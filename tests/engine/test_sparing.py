"""What a cancellation spares, and what it drops."""

import contextlib
import contextvars
import re
import threading

import numpy as np
import pytest
import trio
import trio.testing

import ndflow as nd
from ndflow.engine import Var
from ndflow.engine._scope import root_scope
from tests.helpers import (
    DEADLINE,
    LARGE,
    Dropped,
    assert_cancelled,
    assert_same,
    endless,
    until,
)


@pytest.mark.parametrize("size", [3, LARGE])
@pytest.mark.parametrize("moment", ["before", "between", "after"])
def test_cancelling_never_tears_shared_state(any_engine, gate, size, moment):
    w, b = nd.ones(size), nd.ones(size)
    x = gate.hold(np.full(size, 2.0))
    with nd.scope() as scope:
        dw, db, unneeded = nd.sort(x * b), nd.sort(x * w + 1), nd.sort(x)
        for step in "before", "w", "between", "b", "after":
            if step == moment:
                scope.cancel()
            elif step == "w":
                w -= 2 * dw
            elif step == "b":
                b -= 2 * db
    assert_cancelled(unneeded)
    gate.open()
    assert_same([w, b], [np.full(size, -3.0), np.full(size, -5.0)])


@pytest.mark.parametrize("size", [3, LARGE])
def test_neither_a_full_queue_nor_waitall_tears_shared_state(size):
    nd.configure(max_pending_ops=1, max_pending_bytes=1)
    w, outside = nd.ones(size), contextvars.copy_context()
    with nd.scope() as scope:
        scope.cancel()
        step = nd.sort(nd.array(np.ones(size)))
        outside.run(nd.waitall)
        w -= 3 * step
    assert_same(w, np.full(size, -2.0))


@pytest.mark.parametrize("size", [3, LARGE])
@pytest.mark.parametrize("meanwhile", ["outside write", "nested scope", "read", "poll"])
def test_nothing_is_dropped_while_the_block_may_still_need_it(any_engine, gate, size, meanwhile):
    w, x, outside = nd.ones(size), gate.hold(np.full(size, 2.0)), contextvars.copy_context()
    with nd.scope() as scope:
        g = nd.sort(w * x)
        scope.cancel()
        if meanwhile == "outside write":
            outside.run(w.__iadd__, 1)
        elif meanwhile == "nested scope":
            with nd.scope():
                g = g + 0
        elif meanwhile == "read":
            assert_cancelled(g)
        else:
            assert g.is_ready()
        w -= g
    gate.open()
    assert_same(w, np.full(size, 0.0 if meanwhile == "outside write" else -1.0))


@pytest.mark.parametrize("raises", [False, True])
def test_calls_that_are_held_for_fusion_at_the_exit_are_spared_alike(any_engine, raises):
    w = nd.ones(LARGE)
    with contextlib.suppress(Dropped), nd.scope() as scope:
        scope.cancel()
        g = w * 0.25
        w -= g
        if raises:
            raise Dropped
    assert_same(w, np.full(LARGE, 0.75))


def test_a_thread_of_the_scope_may_update_shared_state_while_it_is_left():
    shared, started, updated = nd.zeros(3), threading.Event(), threading.Event()

    def update():
        until(lambda: "scope exit" in nd.engine.dump())
        shared.__iadd__(nd.ones(3) * 2)
        updated.set()

    with pytest.raises(Dropped), nd.scope():
        nd.push(lambda: (started.set(), updated.wait(DEADLINE)))
        threading.Thread(target=contextvars.copy_context().run, args=[update]).start()
        assert started.wait(DEADLINE)
        raise Dropped
    assert_same(shared, np.full(3, 2.0))


async def test_a_turn_that_was_given_up_hides_no_input_of_a_spared_write(gate):
    w, x = nd.ones(1), gate.hold([1.0])
    async with nd.scope() as scope:
        g = x * 0.25
        with trio.move_on_after(0):
            async with nd.access(writes=[g]):
                pytest.fail("entered")
        w -= g
        scope.cancel()
    gate.open()
    assert_same(w, np.array([0.75]))


def test_a_started_function_keeps_the_inputs_of_its_write_while_the_scope_is_left():
    nd.configure(workers=1, engine="threaded")
    shared, started = nd.zeros(1), threading.Event()

    def work():
        step = nd.sort(nd.ones(10_000))
        started.set()
        until(lambda: "scope exit" in nd.engine.dump())
        shared.__iadd__(step[:1])

    with pytest.raises(Dropped), nd.scope():
        nd.push(work)
        assert started.wait(DEADLINE)
        raise Dropped
    assert_same(shared, np.ones(1))


def test_an_exception_spares_writes_to_shared_state_but_not_readers_of_it(any_engine, gate):
    shared, held, log = Var(), gate.hold(Var()), []
    with pytest.raises(Dropped), nd.scope():
        step = Var()
        nd.push(lambda: log.append("reader"), [held, shared], [Var()])
        nd.push(lambda: log.append("input"), [held], [step])
        nd.push(lambda: log.append("write"), [step], [shared])
        raise Dropped
    gate.open()
    shared.wait_to_read(DEADLINE)
    assert log == ["input", "write"]


@pytest.mark.parametrize("rows", [2, 100])
@pytest.mark.parametrize("cancel_first", [False, True])
async def test_what_outside_work_reads_is_spared(gate, rows, cancel_first):
    x, made, leave = gate.hold([1.0, 2.0]), [], trio.Event()

    async def request():
        async with nd.scope() as scope:
            table = nd.empty((rows, 2))
            for row in range(rows):
                table[row] = x * row
            made.extend([scope, table, x + 5])
            await leave.wait()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(request)
        await trio.testing.wait_all_tasks_blocked()
        scope, table, unneeded = made
        if cancel_first:
            scope.cancel()
        total = table.sum(0)
        scope.cancel()
        leave.set()
    assert_cancelled(unneeded)
    gate.open()
    assert_same(total, np.array([1.0, 2.0]) * sum(range(rows)))


@pytest.mark.parametrize("readers", [1, 100])
def test_a_dropped_reader_is_in_no_writers_way(gate, readers):
    shared, held = nd.zeros(3), gate.hold([1.0])
    pushed, leave, scopes = threading.Event(), threading.Event(), []

    def request():
        with nd.scope() as scope:
            scopes.extend([scope, [shared * held for _ in range(readers)]])
            pushed.set()
            leave.wait(DEADLINE)

    thread = threading.Thread(target=request)
    thread.start()
    assert pushed.wait(DEADLINE)
    shared += 1
    scopes[0].cancel()
    assert_cancelled(*scopes[1])
    leave.set()
    thread.join(DEADLINE)
    assert_same(shared, np.ones(3))


def test_a_dropped_write_keeps_its_place_behind_a_spared_reader(gate):
    shared, held = nd.zeros(2), gate.hold([1.0, 1.0])
    with pytest.raises(Dropped), nd.scope():
        own = nd.array([5.0, 6.0])
        nd.push(lambda a, b, out: np.add(a, b, out=out), [own, held], [shared])
        own[0] = 0
        raise Dropped
    assert not own.is_ready()
    gate.open()
    assert_same(shared, np.array([6.0, 7.0]))
    assert_cancelled(own[:1])
    own.clear_error()
    assert_same(own, np.array([5.0, 6.0]))


def test_a_dropped_write_needs_neither_its_indices_nor_its_shape(gate):
    mask = gate.hold([True, False, True])
    with pytest.raises(Dropped), nd.scope():
        own, kept = nd.zeros(3), nd.arange(3)[mask]
        own[kept] = 1
        kept[1:] = 0
        raise Dropped
    assert_cancelled(own, kept)


def test_nested_scopes_judge_by_the_outermost_that_is_cancelled(gate):
    x = gate.hold([1.0])
    with nd.scope() as outer:
        middle, untouched = nd.zeros(1), x + 1
        with nd.scope() as inner:
            middle += x
            own = x + 2
            inner.cancel()
        assert_cancelled(own)
        assert (outer.cancelled, middle.is_ready(), untouched.is_ready()) == (False,) * 3
        with nd.scope() as second:
            outer.cancel()
            late = x + 3
            assert second.cancelled
    assert_cancelled(middle, untouched, late)


def test_a_spared_function_may_use_ndflow(any_engine, gate):
    shared, held, started = nd.zeros(1), gate.hold([2.0]), threading.Event()

    def update(buffer):
        doubled = held * 2
        started.set()
        buffer += (doubled + 1).asnumpy()

    with nd.scope() as scope:
        nd.push(update, writes=[shared])
        assert started.wait(DEADLINE)
        scope.cancel()
        gate.open()
    assert_same(shared, np.array([5.0]))


@pytest.mark.parametrize("way", ["scope", "grandchild"])
def test_a_spared_function_gets_all_that_it_waits_for(any_engine, gate, way):
    shared, held, started, made = nd.zeros(1), gate.hold([2.0]), threading.Event(), []

    def update(buffer):
        if way == "scope":
            with nd.scope():
                nd.push(lambda x: made.append(x.copy()), [held])
                started.set()
        else:
            nd.push(lambda: made.append(held + 0), writes=[child := Var()])
            child.wait_to_read(DEADLINE)
            started.set()
        buffer += np.asarray(made[0])

    def open_late():
        until(lambda: re.search(r"waits for #\d+ 'update'", nd.engine.dump()))
        gate.open()

    with pytest.raises(Dropped), nd.scope():
        nd.push(update, writes=[shared])
        assert started.wait(DEADLINE)
        threading.Thread(target=open_late).start()
        raise Dropped
    assert_same(shared, np.array([2.0]))


def test_a_started_operation_keeps_the_work_that_will_call_its_done(any_engine, gate):
    held, started = gate.hold(Var()), threading.Event()

    def begin(done):
        nd.push(lambda: nd.push(done, [held]))
        nd.push(started.set)

    with nd.scope() as scope:
        nd.push_async(begin, writes=[own := Var()])
        assert started.wait(DEADLINE)
        scope.cancel()
        gate.open()
    own.wait_to_read(0)


def test_loops_stop_whatever_they_write(any_engine, gate):
    running, unstarted, count = nd.zeros(1), nd.zeros(1), gate.hold(3)
    with nd.scope() as scope:
        result = endless(lambda: running.__iadd__(1))
        nd.while_loop(lambda i: i < count, lambda i: (unstarted.__iadd__(1), [i + 1]), [0])
        scope.cancel()
    assert_cancelled(result, running, unstarted)
    gate.open()
    unstarted.clear_error()
    assert_same(unstarted, np.array([0.0]))


def test_a_branch_is_spared_but_not_a_loop_in_it(any_engine, gate):
    plain, looping, pred = nd.zeros(1), nd.zeros(1), gate.hold(True)

    def loop():
        _, (x,) = nd.while_loop(lambda i: i >= 0, lambda i: (None, [i]), [0])
        return looping.__iadd__(x)

    with nd.scope() as scope:
        nd.cond(pred, lambda: plain.__iadd__(1), lambda: plain)
        nd.cond(pred, loop, lambda: looping)
        scope.cancel()
    gate.open()
    assert_same(plain, np.array([1.0]))
    assert_cancelled(looping)


def test_a_cancelled_block_that_goes_on_pushing_stays_bounded_and_whole(monkeypatch):
    monkeypatch.setattr("ndflow.engine._backpressure.IDLE_PATIENCE_SECONDS", DEADLINE)
    monkeypatch.setattr("ndflow.engine._backpressure.BUSY_PATIENCE_SECONDS", DEADLINE)
    nd.configure(max_pending_ops=20)
    shared, most = nd.zeros(1), 0
    with nd.scope() as scope:
        scope.cancel()
        x = nd.zeros(1)
        for _ in range(1000):
            x = x + 1
            most = max(most, len(root_scope.operations))
        shared += x
    assert (shared.item(), most <= 41) == (1000, True)


async def test_spared_work_still_counts_towards_the_limits(gate):
    nd.configure(max_pending_bytes=10_000)
    shared = gate.hold(nd.zeros(2000))
    async with nd.scope() as scope:
        shared += nd.array(np.ones(2000))
        scope.cancel()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(nd.throttle)
        await trio.testing.wait_all_tasks_blocked()
        assert len(nursery.child_tasks) == 1
        gate.open()

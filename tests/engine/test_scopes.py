import asyncio
import contextlib
import contextvars
import gc
import queue
import re
import threading

import numpy as np
import pytest
import trio
import trio.testing

import ndflow as nd
from ndflow.engine import Var
from ndflow.engine._monitor import is_inside, lock
from ndflow.engine._scheduler import scheduler
from ndflow.engine._scope import current_scope, root_scope
from tests.helpers import (
    DEADLINE,
    LARGE,
    Gate,
    assert_same,
    endless,
    fail,
    memory_stats,
    occupy_worker,
    until,
)


class Dropped(Exception):
    """Stands for whatever ends a request early."""


def assert_cancelled(*items):
    for item in items:
        with pytest.raises(nd.Cancelled):
            item.wait_to_read(DEADLINE)


def test_a_normal_exit_waits_for_its_own_work_and_no_other(any_engine, gate):
    other, log = gate.hold(Var()), []
    nd.push(lambda: log.append("outside"), [other])
    with nd.scope() as scope:
        nd.push(lambda: nd.push(lambda: log.append("pushed in turn")))
        y = nd.ones(LARGE) * 2
    assert (log, y.is_ready(), scope.cancelled) == (["pushed in turn"], True, False)


def test_a_normal_exit_raises_its_unseen_failures():
    nd.push(lambda: {}["outside"])
    with pytest.raises(ZeroDivisionError), nd.scope():
        fail(Var())  # That one is seen.
        nd.push(lambda: 1 / 0)
    with pytest.raises(ExceptionGroup) as caught, nd.scope():
        nd.push(lambda: 1 / 0)
        nd.push(lambda: [][0])
    assert {type(error) for error in caught.value.exceptions} == {ZeroDivisionError, IndexError}
    with pytest.raises(KeyError, match="outside"):
        nd.waitall()


def test_an_exception_passes_unseen_failures_outwards():
    with pytest.raises(ZeroDivisionError), nd.scope(), pytest.raises(Dropped), nd.scope():
        variable = Var()
        nd.push(lambda: 1 / 0, writes=[variable])
        until(lambda: not scheduler.pending)
        raise Dropped


async def test_another_tasks_drain_leaves_a_scope_its_failures():
    failed, drained = trio.Event(), trio.Event()

    async def request():
        with pytest.raises(ZeroDivisionError):
            async with nd.scope():
                nd.push(lambda: 1 / 0)
                failed.set()
                await drained.wait()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(request)
        await failed.wait()
        await nd.drain()
        drained.set()


@pytest.mark.parametrize("size", [3, LARGE])
def test_cancelling_drops_work_that_is_stuck_behind_others(any_engine, gate, size):
    x, log = gate.hold(np.ones(size)), []
    outside = x + 1
    with nd.scope() as scope:
        before = nd.sort(x * 2)
        nd.push(log.append, [x])
        scope.cancel()
        after = nd.ones(size) + 1
    assert scope.cancelled
    assert_cancelled(before, after)
    gate.open()
    assert_same(outside, np.full(size, 2.0))
    nd.waitall()  # A cancellation is never an unseen failure.
    assert log == []


def test_cancelling_drops_ready_work_with_no_worker_free():
    nd.configure(workers=1)
    release, log = occupy_worker(), []
    with nd.scope() as scope:
        nd.push(lambda: log.append("ran"), writes=[own := Var()])
        scope.cancel()
        assert_cancelled(own)
    release.set()
    nd.waitall()
    assert log == []


def test_is_ready_sees_a_cancellation_while_the_block_is_still_open(gate):
    x = gate.hold([1.0])
    with nd.scope() as scope:
        y = x + 1
        scope.cancel()
        assert y.is_ready()


def test_a_dropped_request_frees_its_memory_without_the_garbage_collector(gate):
    device = nd.cpu(21)
    slow = gate.hold(nd.array([1.0], device=device))

    def request():
        with device, nd.scope() as scope:
            total = slow
            for _ in range(20):
                total = total + nd.array(np.ones(LARGE))
            assert memory_stats().in_use >= 20 * LARGE * 8
            scope.cancel()
            kept = nd.array(np.ones(LARGE))
            total.wait_to_read(DEADLINE)
            return kept

    gc.disable()
    try:
        with pytest.raises(nd.Cancelled):
            request()
        assert memory_stats(device).in_use == 0
    finally:
        gc.enable()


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


@pytest.mark.parametrize("run", [trio.run, lambda main: asyncio.run(main())])
def test_leaving_gives_up_on_a_done_that_does_not_come(monkeypatch, run):
    monkeypatch.setattr("ndflow.engine._blocks.DONE_GRACE_SECONDS", 0.01)
    callbacks, own = queue.SimpleQueue(), []

    async def main():
        async with nd.scope() as scope:
            own.append(Var())
            nd.push_async(callbacks.put, writes=own)
            own.append(callbacks.get(timeout=DEADLINE))
            scope.cancel()

    run(main)
    variable, done = own
    done()
    variable.wait_to_read(DEADLINE)


def test_tasks_that_each_start_the_next_keep_no_chain_of_scopes():
    depths = []

    async def tick(nursery):
        async with nd.scope():
            depths.append(len(current_scope.get().ancestors))
            if len(depths) < 100:
                nursery.start_soon(tick, nursery)
                await trio.lowlevel.checkpoint()

    async def main():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(tick, nursery)

    trio.run(main)
    assert max(depths) < 30


def test_a_dropped_function_is_finalized_outside_the_lock(gate):
    class Connection:
        def send(self):
            pass

        def __del__(self):
            inside.append(is_inside())

    inside, held = [], gate.hold(Var())
    with nd.scope() as scope:
        nd.push(Connection().send, [held])
        scope.cancel()
    assert inside == [False]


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


def test_leaving_waits_for_started_work_and_drops_what_it_pushes():
    nd.configure(workers=2, engine="threaded")
    started, log = threading.Event(), []

    def work():
        started.set()
        until(lambda: scope.cancelled)
        nd.push(lambda: log.append("child"))
        log.append("finished")

    with pytest.raises(Dropped), nd.scope() as scope:
        nd.push(work)
        assert started.wait(DEADLINE)
        raise Dropped
    assert log == ["finished"]
    nd.waitall()
    assert log == ["finished"]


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


def test_a_cancelled_loop_stops_ahead_of_the_queue():
    nd.configure(workers=1, engine="threaded")
    outside, go_on, waited = contextvars.copy_context(), threading.Event(), []
    holding = threading.Event()

    def hold_worker():
        nd.push(lambda: waited.append(go_on.wait(DEADLINE)))
        holding.set()
        until(lambda: scope.cancelled)

    with nd.scope() as scope:
        endless()
        # Both are ahead of the loop's next turn. The first holds the worker until the cancel.
        outside.run(nd.push, hold_worker)
        assert holding.wait(DEADLINE)
        scope.cancel()
    go_on.set()
    nd.waitall()
    assert waited == [True]


async def test_a_timeout_stops_one_request_and_leaves_the_others(any_engine):
    results, started = {}, []

    async def runaway():
        with trio.CancelScope() as timeout:
            async with nd.scope():
                started.append((timeout, result := endless()))
                await result

    async def polite(number):
        async with nd.scope():
            _, (x,) = nd.while_loop(lambda x: x < 200, lambda x: (None, [x + number]), [0])
            results[number] = int(await x)

    with trio.fail_after(DEADLINE):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(runaway)
            await trio.testing.wait_all_tasks_blocked()
            async with trio.open_nursery() as others:
                for number in 1, 3, 7:
                    others.start_soon(polite, number)
            started[0][0].cancel()
    assert results == {1: 200, 3: 201, 7: 203}
    assert nd.engine.dump() == "0 unfinished operations"
    assert_cancelled(started[0][1])


@pytest.mark.parametrize("how", ["task", "scope"])
def test_cancelling_during_a_normal_exit_ends_the_wait(gate, how):
    x, shared, made = gate.hold([1.0]), nd.zeros(1), []

    async def request():
        async with nd.scope() as scope:
            made.extend([scope, x + 1])
            shared[...] = x

    async def main():
        task = asyncio.create_task(request())
        await asyncio.sleep(0)
        (task if how == "task" else made[0]).cancel()
        await asyncio.wait([task], timeout=DEADLINE)
        return task.done(), task.cancelled()

    assert asyncio.run(main()) == (True, how == "task")
    assert_cancelled(made[1])
    gate.open()
    assert_same(shared, np.array([1.0]))


async def test_a_task_that_outlives_its_scope_is_not_cancelled_with_it():
    go_on, results = trio.Event(), []

    async def background():
        await go_on.wait()
        results.append(await nd.sort(nd.ones(LARGE)).sum())

    async with trio.open_nursery() as nursery:
        async with nd.scope() as scope:
            nursery.start_soon(background)
            scope.cancel()
        go_on.set()
    assert results == [LARGE]


def test_an_abandoned_task_gives_up_its_scope(gate):
    x, made = gate.hold([1.0]), []

    async def request():
        async with nd.scope():
            made.append(x + 1)
            await made[0]

    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda loop, context: None)
    task = loop.create_task(request())
    loop.run_until_complete(asyncio.sleep(0))
    loop.close()
    with lock:  # The garbage collector may close the task at any point.
        task.get_coro().close()
    assert_cancelled(made[0])


def test_an_exit_that_could_never_end_raises():
    own = Var()

    def nested():
        with nd.scope():
            nd.push(lambda: None, [own])

    nd.push(nested, writes=[own])
    with pytest.raises(RuntimeError, match="ordered behind it"):
        own.wait_to_read(DEADLINE)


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


def test_misuse_is_named():
    with nd.scope() as scope, pytest.raises(RuntimeError, match="only once"), scope:
        pass
    scope.cancel()
    assert not scope.cancelled
    with pytest.raises(RuntimeError, match="a scope cannot be captured"):
        nd.cond(True, lambda: nd.scope().__enter__(), lambda: 0)


def test_a_scope_may_be_cancelled_before_it_is_entered():
    scope, gate = nd.scope(), Gate()
    scope.cancel()
    with scope:
        x = gate.hold([1.0]) + 1
    assert_cancelled(x)

import asyncio
import contextvars
import gc
import itertools
import operator
import queue
import sys
import threading

import numpy as np
import pytest
import trio
import trio.testing

import ndflow as nd
from ndflow.engine import Var
from ndflow.engine._monitor import is_inside, lock
from ndflow.engine._scheduler import scheduler
from ndflow.engine._scope import current_scope
from tests.helpers import (
    DEADLINE,
    LARGE,
    Dropped,
    Gate,
    assert_cancelled,
    assert_same,
    endless,
    fail,
    memory_stats,
    occupy_worker,
    until,
)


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


@pytest.mark.parametrize("pusher", ["outsider", "spared", "wait"])
def test_a_push_costs_no_more_as_work_piles_up_beside_a_cancelled_scope(gate, pusher):
    outside, a, stuck = contextvars.copy_context(), nd.zeros((550, 2)), gate.hold([1.0, 1.0])

    def count_calls(function):
        calls = itertools.count()
        sys.setprofile(lambda *event: next(calls))
        function()
        sys.setprofile(None)
        return next(calls)

    def pushes(rows):
        for row in rows:
            a[row] = stuck
            a[:, 0].is_ready() if pusher == "wait" else nd.push(lambda _: None, [a[:, 0]], [log])

    log, run = Var(), operator.call if pusher == "spared" else outside.run
    with nd.scope() as scope:
        stuck + 1
        scope.cancel()
        run(pushes, range(50))
        early = count_calls(lambda: run(pushes, range(50, 100)))
        run(pushes, range(100, 500))
        late = count_calls(lambda: run(pushes, range(500, 550)))
    assert late < 1.5 * early

import asyncio
import threading

import numpy as np
import pytest
import trio
import trio.testing

import ndflow as nd
from ndflow.engine._monitor import lock
from tests.helpers import DEADLINE, fail, occupy_worker


async def test_await_gives_a_copy_and_always_checkpoints():
    x = nd.arange(3)
    with trio.testing.assert_checkpoints():
        host = await x
    host[0] = 9
    assert x.tolist() == [0, 1, 2]
    with trio.testing.assert_checkpoints():
        await x.ready()
    with trio.testing.assert_checkpoints():
        await nd.drain()


async def test_a_large_array_can_be_awaited():
    np.testing.assert_array_equal(await (nd.arange(2**19) + 1), np.arange(2**19) + 1)


async def test_many_waits_need_no_threads_and_no_polling(gate):
    x = gate.hold([1.0, 2.0])
    results = []

    async def wait():
        results.append((await x).tolist())

    async with trio.open_nursery() as nursery:
        threads = threading.active_count()
        for _ in range(200):
            nursery.start_soon(wait)
        await trio.testing.wait_all_tasks_blocked()
        assert threading.active_count() <= threads
        assert trio.lowlevel.current_statistics().seconds_to_next_deadline == float("inf")
        assert results == []
        gate.open()
    assert results == [[1.0, 2.0]] * 200


async def test_ready_resolves_the_shape(gate):
    kept = nd.boolean_mask(nd.ones((3, 2)), gate.hold([1, 0, 1]))
    assert kept.known_shape == (None, 2)
    gate.open()
    await kept.ready()
    assert kept.known_shape == (2, 2)


async def test_cancelling_ends_the_wait_and_not_the_work(gate):
    y = gate.hold([1.0]) + 1
    with trio.CancelScope() as scope:
        scope.cancel()
        await y
    assert scope.cancelled_caught
    gate.open()
    assert (await y).tolist() == [2.0]


async def test_await_and_drain_raise_failures():
    with pytest.raises(KeyError):
        await (fail([1.0]) + 1)
    with pytest.raises(KeyError):
        await fail(nd.engine.Var()).ready()
    nd.push(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        await nd.drain()


async def test_drain_ignores_work_pushed_after_it(gate):
    first = type(gate)()
    first.hold([1.0])
    async with trio.open_nursery() as nursery:
        nursery.start_soon(nd.drain)
        await trio.testing.wait_all_tasks_blocked()
        later = gate.hold([2.0])
        first.open()
    assert not later.is_ready()


async def test_the_default_device_belongs_to_the_task():
    entered, seen = trio.Event(), []

    async def inside():
        with nd.cpu(1):
            entered.set()
            await trio.testing.wait_all_tasks_blocked()
            seen.append(nd.zeros(1).device)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(inside)
        await entered.wait()
        seen.append(nd.zeros(1).device)
    assert seen == [nd.cpu(0), nd.cpu(1)]


def test_asyncio_can_gather_arrays(gate):
    x = gate.hold([1, 2])

    async def main():
        gathered = asyncio.gather(x + 1, x * 3, x.ready(), nd.drain())
        asyncio.get_running_loop().call_soon(gate.open)
        return await asyncio.wait_for(gathered, DEADLINE)

    plus, times, *rest = asyncio.run(main())
    assert (plus.tolist(), times.tolist(), rest) == ([2, 3], [3, 6], [None, None])


def test_a_waiter_whose_loop_closes_holds_nobody_up(gate):
    x = gate.hold([1.0])
    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda loop, context: None)
    task = loop.create_task(x.ready())
    loop.run_until_complete(asyncio.sleep(0))
    loop.close()
    x += 1
    gate.open()
    x.wait_to_read(DEADLINE)
    assert (x.item(), task.done()) == (2.0, False)
    with lock:  # The garbage collector may close the task at any point.
        task.get_coro().close()


async def test_awaiting_a_ready_array_needs_no_free_worker():
    nd.configure(workers=1, engine="threaded")
    x, release = nd.array(np.ones(2**19)), occupy_worker()
    with trio.fail_after(DEADLINE / 2):
        assert (await x).sum() == 2**19
    release.set()


def test_a_task_that_outlives_its_operation_may_drain():
    async def main():
        loop, futures, variable = asyncio.get_running_loop(), [], nd.engine.Var()

        async def job(done):
            done()
            await variable.ready()
            await nd.drain()
            return "drained"

        nd.push_async(
            lambda done: futures.append(asyncio.run_coroutine_threadsafe(job(done), loop)),
            writes=[variable],
        )
        await variable.ready()
        return await asyncio.wrap_future(futures[0])

    assert asyncio.run(main()) == "drained"


async def test_a_cancelled_waiter_leaves_the_others_their_value(gate):
    x, results = gate.hold([4.0]), []

    async def wait(timeout):
        with timeout:
            results.append((await x).item())

    timeouts = [trio.CancelScope() for _ in range(3)]
    async with trio.open_nursery() as nursery:
        for timeout in timeouts:
            nursery.start_soon(wait, timeout)
        await trio.testing.wait_all_tasks_blocked()
        timeouts[1].cancel()
        await trio.testing.wait_all_tasks_blocked()
        gate.open()
    assert results == [4, 4]


def test_a_closed_event_loop_leaves_the_others_their_value(gate):
    x = gate.hold([4.0])
    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda loop, context: None)
    abandoned = loop.create_task(x.ready())
    loop.run_until_complete(asyncio.sleep(0))
    loop.close()

    async def main():
        asyncio.get_running_loop().call_soon(gate.open)
        return await asyncio.wait_for(x, DEADLINE)

    assert (asyncio.run(main()).item(), abandoned.done()) == (4, False)

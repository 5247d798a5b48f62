import asyncio
import gc
import threading
from functools import partial

import numpy as np
import pytest
import trio
import trio.testing

import ndflow as nd
from ndflow.engine import Var
from ndflow.engine._scheduler import scheduler
from tests.helpers import DEADLINE, LARGE, assert_same, fail, masked, until


@pytest.mark.parametrize("size", [3, LARGE])
def test_it_lends_the_buffers_in_their_turn(any_engine, size):
    a, b = nd.ones(size) * 2, nd.ones(size)
    before = b + 1
    with nd.access(reads=[a, Var()], writes=[b]) as (ra, wb):
        after = b * 10
        a += 1
        wb += ra
        with pytest.raises(ValueError, match="read-only"):
            ra[0] = 0
    with pytest.raises(ValueError, match="read-only"):
        wb[0] = 0
    assert_same([before, after, a], [np.full(size, value) for value in (2.0, 30.0, 3.0)])
    b += 1
    assert_same(b, np.full(size, 4.0))


def test_nothing_is_copied():
    host = np.zeros((4, 4))
    with nd.access(writes=nd.asarray(host, copy=False)[1:3].T) as (buffer,):
        assert (buffer.shape, np.shares_memory(buffer, host)) == ((4, 2), True)


def test_it_resolves_shapes_and_allocates():
    with nd.access([masked(np.ones((2, 3)))], [nd.empty(5)]) as buffers:
        assert [buffer.shape for buffer in buffers] == [(2, 3), (5,)]


def test_other_tiles_and_other_readers_go_on():
    a = nd.zeros((4, 4))
    with nd.access(reads=[a[:2, 2:]], writes=[a[:2, :2]]):
        a[2:] = 1
        assert (a[2:].sum().item(), a[:2, 2:].sum().item()) == (8, 0)


@pytest.mark.parametrize("role", ["reads", "writes"])
def test_a_failed_item_raises_at_the_entry_and_changes_nothing(role):
    good, bad = nd.ones(2), fail([1.0])
    items = {"reads": [], "writes": [good]}
    items[role].append(bad)
    with pytest.raises(KeyError), nd.access(**items):
        pytest.fail("entered")
    assert_same(good, np.ones(2))
    with pytest.raises(KeyError):
        bad.wait_to_read(DEADLINE)


def test_an_exception_ends_the_turn_and_keeps_what_was_written():
    a = nd.zeros(2)
    with pytest.raises(KeyError), nd.access(writes=[a]) as (buffer,):
        buffer[0] = 1
        raise KeyError
    assert_same(a, np.array([1.0, 0.0]))


def test_a_wait_that_could_never_end_raises():
    a, b = nd.zeros(2), nd.zeros(2)
    with nd.access(writes=[a]):
        for wait in a.asnumpy, (a + 1).asnumpy, nd.access([a]).__enter__, nd.waitall, nd.configure:
            with pytest.raises(RuntimeError, match="operation 'access'"):
                wait()
        with nd.access(writes=[b]), pytest.raises(RuntimeError, match="ordered behind it"):
            a.wait_to_read(DEADLINE)
    assert_same(a + b, np.zeros(2))


def test_of_two_threads_that_wait_for_each_other_one_raises():
    first, second, both_hold, outcomes = Var(), Var(), threading.Barrier(2), []

    def cross(mine, theirs):
        with nd.access(writes=[mine]):
            both_hold.wait(DEADLINE)
            try:
                outcomes.append(theirs.wait_to_read(DEADLINE))
            except RuntimeError:
                outcomes.append("raised")

    thread = threading.Thread(target=cross, args=[second, first])
    thread.start()
    cross(first, second)
    thread.join(DEADLINE)
    assert outcomes == ["raised", None]


def test_a_caller_is_not_held_back_in_its_turn(monkeypatch):
    monkeypatch.setattr("ndflow.engine._backpressure.IDLE_PATIENCE_SECONDS", 4 * DEADLINE)
    nd.configure(max_pending_ops=2)
    a = nd.zeros(1)
    with nd.access(writes=[a]):
        for _ in range(20):
            a += 1
        trio.run(nd.throttle)
    assert a.item() == 20


async def test_a_task_started_in_a_turn_waits_for_it():
    a, seen = nd.zeros(1), []

    async def read():
        seen.append((await a).item())

    async with trio.open_nursery() as nursery, nd.access(writes=[a]) as (buffer,):
        nursery.start_soon(read)
        await trio.testing.wait_all_tasks_blocked()
        with pytest.raises(RuntimeError, match="ordered behind it"):
            await a
        buffer[0] = 7
    assert seen == [7]


async def test_blocking_the_thread_of_another_tasks_turn_raises():
    a = nd.zeros(1)

    async def hold():
        async with nd.access(writes=[a]):
            await trio.sleep_forever()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(hold)
        await trio.testing.wait_all_tasks_blocked()
        with pytest.raises(RuntimeError, match="ordered behind it"):
            a.wait_to_read(DEADLINE)
        nursery.cancel_scope.cancel()
    assert (await a).item() == 0


async def test_a_cancelled_entry_keeps_the_order(gate):
    a = nd.zeros(1)
    gate.hold_reading(a)
    with trio.CancelScope() as timeout:
        timeout.cancel()
        async with nd.access(writes=[a]):
            pytest.fail("entered")
    a += 1
    assert not a.is_ready()
    gate.open()
    assert (await a).item() == 1


def test_asyncio_tasks_take_turns():
    count = nd.zeros(1)

    async def increment():
        async with nd.access(writes=[count]) as (buffer,):
            value = buffer[0]
            await asyncio.sleep(0)
            buffer[0] = value + 1

    async def main():
        await asyncio.wait_for(asyncio.gather(*(increment() for _ in range(200))), DEADLINE)

    asyncio.run(main())
    assert count.item() == 200


def test_a_turn_that_is_never_left_ends_with_its_object():
    a = nd.zeros(1)
    nd.access(writes=[a]).__enter__()
    gc.collect()
    until(lambda: not scheduler.pending)
    assert a.item() == 0


def test_misuse_is_named():
    with pytest.raises(TypeError, match="access: reads must hold"):
        nd.access([np.ones(2)])
    with pytest.raises(ValueError, match="read-only"):
        nd.access(writes=[nd.broadcast_to(nd.ones(1), (2,))])
    with pytest.raises(RuntimeError, match="access cannot be captured"):
        nd.cond(True, nd.access, nd.access)
    turn = nd.access()
    with turn, pytest.raises(RuntimeError, match="already entered"), turn:
        pass


async def give_up(**items):
    with trio.move_on_after(0):
        async with nd.access(**items):
            pytest.fail("entered")


async def test_a_turn_that_was_given_up_closes_no_cycle():
    mine, theirs = Var(), Var()

    async def other_task():
        async with nd.access(reads=[theirs]):
            await turn_was_given_up.wait()
            await mine.ready()

    turn_was_given_up = trio.Event()
    async with trio.open_nursery() as nursery, nd.access(writes=[mine]):
        nursery.start_soon(other_task)
        await trio.testing.wait_all_tasks_blocked()
        await give_up(writes=[theirs])
        turn_was_given_up.set()
        await trio.testing.wait_all_tasks_blocked()


async def test_a_write_that_was_given_up_is_in_no_readers_way():
    a = nd.zeros(4)
    async with nd.access(reads=[a]), trio.open_nursery() as nursery:
        for part in a, a[1:]:
            nursery.start_soon(partial(give_up, writes=[part]))
        await trio.testing.wait_all_tasks_blocked()
        assert (await (a + 1)).tolist() == [1] * 4


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize("waiting", [1, 30])
async def test_turns_that_were_given_up_do_not_pile_up(whole, waiting):
    a, timeouts, order = nd.zeros(4), [], []
    part = a if whole else a[1:]

    async def request(timeout):
        with timeout:
            async with nd.access(writes=[part]):
                order.append(timeout)

    async with trio.open_nursery() as nursery, nd.access(writes=[part]):
        for _ in range(300):
            timeouts.append(trio.CancelScope())
            nursery.start_soon(request, timeouts[-1])
            if len(timeouts) > waiting:
                timeouts.pop(0).cancel()
            await trio.testing.wait_all_tasks_blocked()
        assert len(scheduler.pending) <= 1 + waiting + waiting // 6
        assert order == []
    assert order == timeouts


def test_waits_that_timed_out_do_not_pile_up(gate):
    a = nd.zeros((40, 2))
    for part in *a, *[a] * 20:
        gate.hold_reading(part)
    counts = set()
    for _ in range(100):
        for part in a, a[:, 0], a[3]:
            with pytest.raises(TimeoutError):
                part.wait_to_write(0)
        counts.add(len(scheduler.pending))
    assert len(counts) == 1

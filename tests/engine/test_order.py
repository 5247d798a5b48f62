import random
import threading
from functools import partial

import pytest

import ndflow as nd
from ndflow.engine import Var
from ndflow.engine._operation import Operation
from ndflow.engine._scheduler import scheduler
from tests.helpers import DEADLINE, occupy_worker


@pytest.mark.parametrize("seed", range(3))
def test_random_jobs_give_what_a_plain_loop_gives(any_engine, seed):
    generator = random.Random(seed)
    variables = [Var() for _ in range(6)]
    actual, expected = list(range(6)), list(range(6))

    def job(state, reads, writes):
        total = sum(state[i] for i in reads)
        for i in writes:
            state[i] = (3 * state[i] + total + 1) % 1_000_003

    for _ in range(2000):
        reads, writes = (generator.choices(range(6), k=generator.randint(0, 3)) for _ in "rw")
        job(expected, reads, writes)
        nd.push(
            lambda reads=reads, writes=writes: job(actual, reads, writes),
            [variables[i] for i in reads],
            [variables[i] for i in writes],
            device=nd.cpu(generator.randrange(2)),
            priority=generator.randrange(3),
        )
    nd.waitall()
    assert actual == expected


def test_reads_of_one_variable_run_together():
    nd.configure(workers=3, engine="threaded")
    variable, barrier, arrived = Var(), threading.Barrier(3), []
    for _ in range(3):
        nd.push(lambda: arrived.append(barrier.wait(DEADLINE)), reads=[variable])
    nd.waitall()
    assert sorted(arrived) == [0, 1, 2]


def test_a_write_waits_for_earlier_reads(gate):
    variable, log = Var(), []
    gate.hold_reading(variable)
    variable.wait_to_read(DEADLINE)
    with pytest.raises(TimeoutError):
        variable.wait_to_write(0.01)
    variable.wait_to_read(DEADLINE)  # The wait that timed out is in nobody's way.
    nd.push(lambda: log.append("write"), writes=[variable])
    with pytest.raises(TimeoutError):
        variable.wait_to_read(0.01)
    assert log == []
    gate.open()
    variable.wait_to_write(DEADLINE)
    assert log == ["write"]


def test_priority_goes_first_and_then_age():
    nd.configure(workers=1, engine="threaded")
    release, log = occupy_worker(), []
    for name, priority in ("a", 0), ("b", 5), ("c", -1), ("d", 5), ("e", 0):
        nd.push(lambda name=name: log.append(name), priority=priority)
    release.set()
    nd.waitall()
    assert "".join(log) == "bdaec"


def test_a_freed_successor_does_not_pass_a_higher_priority():
    nd.configure(workers=1, engine="threaded")
    release, variable, log = occupy_worker(), Var(), []
    nd.push(lambda: log.append("first"), writes=[variable], priority=9)
    nd.push(lambda: log.append("successor"), reads=[variable])
    nd.push(lambda: log.append("urgent"), priority=1)
    release.set()
    nd.waitall()
    assert log == ["first", "urgent", "successor"]


def test_each_device_has_its_own_workers():
    nd.configure(workers=1, engine="threaded")
    release, variable, threads = occupy_worker(nd.cpu(0)), Var(), []
    with nd.cpu(1):
        nd.push(lambda: threads.append(threading.current_thread().name), writes=[variable])
    variable.wait_to_read(DEADLINE)
    release.set()
    assert "cpu(1)" in threads[0]


def test_the_serial_engine_takes_the_oldest_ready_operation():
    nd.configure(engine="serial", workers=4)
    release, variable, log = occupy_worker(), Var(), []
    for number in range(20):
        nd.push(
            lambda number=number: log.append(number),
            writes=[variable] if number % 3 == 0 else [],
            device=nd.cpu(number % 2),
            priority=number,
        )
    assert log == []
    release.set()
    nd.waitall()
    assert log == list(range(20))


def test_an_asynchronous_operation_holds_its_variables_but_no_worker():
    nd.configure(workers=1)
    held, free, callbacks = Var(), Var(), []
    nd.push_async(callbacks.append, writes=[held])
    nd.push(lambda: None, writes=[free])
    free.wait_to_read(DEADLINE)
    with pytest.raises(TimeoutError):
        held.wait_to_read(0)
    callbacks[0]()
    held.wait_to_read(DEADLINE)
    with pytest.raises(RuntimeError, match="called twice"):
        callbacks[0]()


def test_pushes_from_many_threads_are_atomic():
    first, second, count = Var(), Var(), [0]

    def increment():
        count[0] += 1

    def pusher(order):
        for _ in range(500):
            nd.push(increment, writes=order)

    orders = [[first, second], [second, first]] * 2
    threads = [threading.Thread(target=pusher, args=[order]) for order in orders]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(DEADLINE)
    first.wait_to_read(DEADLINE)
    assert count == [2000]


def test_a_pushed_function_may_wait_for_its_own_work(any_engine):
    variable, results = Var(), []

    def nested():
        total = (nd.ones(100_000) * 2).sum()
        results.append((total.item(), total.device))

    for _ in range(3):
        nd.push(nested, writes=[variable], device=nd.cpu(1))
    variable.wait_to_read(DEADLINE)
    assert results == [(200_000, nd.cpu(1))] * 3


def test_waitall_covers_what_pushed_functions_push():
    log = []
    nd.push(lambda: nd.push(lambda: nd.push(lambda: log.append("third"))))
    nd.waitall()
    assert log == ["third"]


def test_a_wait_that_could_never_end_raises():
    own, other, later = Var(), Var(), Var()
    nd.push(own.wait_to_read, writes=[own])
    with pytest.raises(RuntimeError, match="ordered behind it"):
        own.wait_to_read(DEADLINE)

    pushed = threading.Event()
    nd.push(lambda: (pushed.wait(DEADLINE), later.wait_to_read()), writes=[other])
    nd.push(lambda: None, reads=[other], writes=[later])
    pushed.set()
    with pytest.raises(RuntimeError, match="ordered behind it"):
        later.wait_to_read(DEADLINE)

    nd.push(nd.waitall)
    with pytest.raises(RuntimeError, match="would wait for that operation itself"):
        nd.waitall()


def test_started_work_ends_before_more_begins():
    nd.configure(workers=1, engine="threaded")
    release, log = occupy_worker(), []
    for number in range(3):
        nd.push(partial(nd.push, partial(log.append, number)))
    nd.push(partial(log.append, "last"))
    release.set()
    nd.waitall()
    assert log == [0, 1, 2, "last"]


def test_an_endless_chain_starves_nobody():
    nd.configure(workers=1, engine="threaded")
    chain, other, stop = Var(), Var(), threading.Event()

    def link():
        if not stop.is_set():
            nd.push(link, writes=[chain])

    nd.push(link, writes=[chain])
    nd.push(stop.set, writes=[other])
    other.wait_to_read(DEADLINE)
    assert stop.is_set()


def test_a_finished_operation_keeps_nothing_alive():
    variable = Var()._variable
    operation = Operation("job", ("file", 1), nd.cpu(), lambda: None, writes=[variable])
    scheduler.push(operation)
    nd.waitall()
    assert (operation.function, operation.writes, variable.ledger) == (None, (), {})

"""Writes that are lined up behind one another run together, and nothing but the time shows it."""

import random
import threading

import numpy as np
import pytest

import ndflow as nd
from ndflow.engine._scheduler import scheduler
from ndflow.ops import writes
from ndflow.ops.native import cache, relay
from tests.helpers import (
    DEADLINE,
    Dropped,
    Gate,
    assert_cancelled,
    assert_same,
    fail,
    memory_stats,
    occupy_worker,
)

HOST = np.random.default_rng(0).random((600, 520), np.float32)


@pytest.fixture(autouse=True)
def threaded(no_timer):
    nd.configure(engine="threaded", native=True, workers=2)


@pytest.fixture
def lengths(monkeypatch):
    """The number of writes in each relay that has started."""
    found, start = [], writes.start_followers

    def count(leader, followers):
        if has_started := start(leader, followers):
            found.append(1 + len(followers))
        return has_started

    monkeypatch.setattr(writes, "start_followers", count)
    return found


def sweep(u, times=1):
    for _ in range(times):
        u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
    return u


def let_run(gate):
    scheduler.release_held()
    gate.open()


def sweep_together(times):
    gate = Gate()
    u = sweep(gate.hold(HOST), times)
    let_run(gate)
    assert_same(u, sweep(HOST.copy(), times))


@pytest.mark.parametrize("workers", [1, 2, 4])
def test_sweeps_run_together(lengths, workers):
    nd.configure(workers=workers)
    sweep_together(20)
    assert lengths == [20]


def test_writes_of_every_kind_of_overlap_keep_their_order(lengths):
    def program(u, v):
        for _ in range(3):
            v[1:] = u[:-1] + v[:-1]
            u *= v
            u[::-1] = u - v

    program(nd.array(HOST), nd.array(HOST))  # Only kernels that are compiled can follow.
    nd.waitall()
    lengths.clear()
    gate, expected = Gate(), [HOST.copy(), HOST / 2]
    arrays = [gate.hold(host) for host in expected]
    program(*arrays)
    program(*expected)
    let_run(gate)
    assert_same(arrays, expected)
    assert sum(lengths) >= 8


@pytest.mark.parametrize("seed", range(3))
def test_random_writes_agree_with_numpy(lengths, seed):
    def program(arrays):
        choose = random.Random(seed).randrange

        def window():
            row, column = choose(3), choose(3)
            return arrays[choose(2)][row : row + 590, column : column + 510]

        for _ in range(40):
            window()[...] = (window() + window()) * 0.5

    gate, expected = Gate(), [HOST.copy(), HOST / 2]
    arrays = [gate.hold(host) for host in expected]
    program(arrays)
    program(expected)
    let_run(gate)
    assert_same(arrays, expected)
    assert lengths


def test_a_relay_is_brief(lengths, monkeypatch):
    monkeypatch.setattr(writes, "_MOST_NANOSECONDS", 300_000)
    sweep_together(12)
    assert 1 < max(lengths) < 6


def test_a_relay_shares_its_scratch_memory(lengths):
    gate = Gate()
    u = sweep(gate.hold(HOST), 10)
    before = memory_stats()
    let_run(gate)
    u.wait_to_read(DEADLINE)
    after = memory_stats()
    assert lengths == [10]
    assert (after.allocations, after.in_use) == (before.allocations + 1, before.in_use)


def test_a_helper_may_come_after_the_end(lengths):
    release = occupy_worker()
    sweep_together(4)
    release.set()
    nd.waitall()
    assert lengths == [4]


def test_a_worker_naps_while_another_is_stuck_in_a_kernel(monkeypatch):
    run, naps = relay.Relay.run, []

    def run_with_one_inside(self):
        def leave(seconds):
            naps.append(self._words[-1])
            self._words[3] -= 2

        self._words[3] += 2
        monkeypatch.setattr(relay, "time", type("Clock", (), {"sleep": leave}))
        run(self)

    nd.configure(workers=1)
    monkeypatch.setattr(relay.Relay, "run", run_with_one_inside)
    sweep_together(3)
    assert naps == [0]  # The last kernel had not begun.


def test_a_write_that_waits_for_something_else_holds_up_none_before_it(lengths):
    first, second = Gate(), Gate()
    u = sweep(first.hold(HOST), 3)
    u[1:300] += second.hold(HOST[1:300])
    let_run(first)
    assert_same(u[300:], sweep(HOST.copy(), 3)[300:])
    second.open()
    assert lengths == [3]


def test_a_reader_sees_the_sweeps_before_it(lengths):
    gate = Gate()
    u = sweep(gate.hold(HOST), 2)
    middle = u + 1
    sweep(u, 3)
    let_run(gate)
    assert_same([middle, u], [sweep(HOST.copy(), 2) + 1, sweep(HOST.copy(), 5)])
    assert lengths == [2, 3]


def test_a_failure_sticks_only_to_the_write_that_reads_it(lengths):
    gate, bad = Gate(), fail(HOST[:300])
    u = sweep(gate.hold(HOST), 2)
    u[:300] += bad
    let_run(gate)
    assert_same(u[300:], sweep(HOST.copy(), 2)[300:])
    with pytest.raises(KeyError):
        u.wait_to_read(DEADLINE)
    assert lengths == [2]


def test_writes_run_alone_if_there_is_no_memory_for_a_relay(lengths, monkeypatch):
    def refuse(passes):
        raise MemoryError

    monkeypatch.setattr(writes, "Relay", refuse)
    sweep_together(3)
    assert not lengths


def test_a_cancellation_while_a_relay_is_planned_drops_the_followers(lengths, monkeypatch):
    planned, cancelled, arrays = threading.Event(), threading.Event(), []

    def pause(passes):
        planned.set()
        assert cancelled.wait(DEADLINE)
        return relay.Relay(passes)

    def request():
        with nd.scope():
            arrays.append(sweep(gate.hold(HOST), 3))
            let_run(gate)
            assert planned.wait(DEADLINE)
            raise Dropped

    judge, gate = scheduler.judge, Gate()
    monkeypatch.setattr(scheduler, "judge", lambda scope: (judge(scope), cancelled.set()))
    monkeypatch.setattr(writes, "Relay", pause)
    with pytest.raises(Dropped):
        request()
    assert_cancelled(*arrays)
    assert not lengths


def test_a_relay_adds_little_scratch_memory(gate, lengths):
    def reverse(u):
        for k in range(12):
            u[k:] = u[k:][::-1] * 0.5
        return u

    host = np.arange(600_000.0)
    reverse(nd.array(host)).wait_to_read(DEADLINE)  # It compiles the kernels.
    u = reverse(gate.hold(host))
    let_run(gate)
    assert_same(u, reverse(host.copy()))
    assert lengths == []


def test_a_relay_compiles_nothing_for_its_followers(gate, lengths, monkeypatch):
    monkeypatch.setattr(cache, "_kernels", {})
    u = gate.hold(HOST)
    u += 1
    u += 1
    u *= 2
    let_run(gate)
    assert_same(u, (HOST + 1 + 1) * 2)
    assert lengths == [2]

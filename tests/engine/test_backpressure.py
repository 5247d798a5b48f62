import threading

import numpy as np
import pytest

import ndflow as nd
from ndflow.engine import Var
from ndflow.engine._scope import root_scope
from tests.helpers import DEADLINE, Gate, occupy_worker


def test_a_caller_is_held_back_while_the_queue_moves(monkeypatch):
    monkeypatch.setattr("ndflow.engine._backpressure.BUSY_PATIENCE_SECONDS", 30)
    nd.configure(max_pending_ops=20)
    variable, most = Var(), 0
    for _ in range(2000):
        nd.push(lambda: None, writes=[variable])
        most = max(most, len(root_scope.operations))
    assert most <= 20


def test_a_queue_that_cannot_move_admits_more(gate):
    nd.configure(max_pending_ops=5)
    variable, log = gate.hold(Var()), []
    for number in range(50):
        nd.push(lambda number=number: log.append(number), writes=[variable])
    gate.open()
    nd.waitall()
    assert log == list(range(50))


def test_uploads_do_not_pile_up(monkeypatch):
    monkeypatch.setattr("ndflow.engine._backpressure.BUSY_PATIENCE_SECONDS", 30)
    host = np.ones((200, 200))
    nd.configure(max_pending_bytes=4 * host.nbytes)
    with nd.cpu(11):
        w = nd.ones((200, 200))
        for _ in range(300):
            w = (w @ nd.array(host)) * 0
        w.wait_to_read()
        assert nd.memory_stats().peak <= 10 * host.nbytes


def test_spare_workers_do_not_compute_far_ahead(monkeypatch):
    monkeypatch.setattr("ndflow.engine._workers.STALL_SECONDS", 30)
    nd.configure(workers=3, engine="threaded", max_pending_bytes=2**20)
    with nd.cpu(14):
        w = nd.ones((256, 256))
        for _ in range(200):
            w = (w @ nd.sort(nd.ones((256, 256)))) * 0
        w.wait_to_read(DEADLINE)
        assert nd.memory_stats().peak <= 12 * 2**19


@pytest.mark.parametrize("needed", [False, True])
def test_deferred_work_holds_nobody_up_while_a_worker_is_stuck(gate, monkeypatch, needed):
    if not needed:
        monkeypatch.setattr("ndflow.engine._workers.STALL_SECONDS", 2 * DEADLINE)
    nd.configure(workers=2, engine="threaded", max_pending_bytes=1)
    release, start, total = occupy_worker(), Gate(), gate.hold(1.0) + 0
    source = start.hold(nd.ones(10_000))
    for _ in range(5):
        total = total + (early := nd.sort(source))
    unrelated = nd.argsort(source)
    start.open()
    unrelated.wait_to_read(DEADLINE / 2)
    if needed:
        early.wait_to_read(DEADLINE / 2)
    release.set()
    gate.open()
    assert total.max().item() == 6


def test_other_threads_work_does_not_keep_a_stuck_queue_shut(gate):
    nd.configure(max_pending_ops=5)
    variable, pushed = gate.hold(Var()), threading.Event()

    def chatter():
        if not pushed.is_set():
            nd.push(chatter)

    nd.push(chatter)
    for _ in range(8):
        nd.push(lambda: None, writes=[variable])
    pushed.set()
    assert len(root_scope.operations) >= 9

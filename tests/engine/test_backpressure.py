import numpy as np

import ndflow as nd
from ndflow.engine import Var
from ndflow.engine._operation import root_scope


def test_a_caller_is_held_back_while_the_queue_moves(monkeypatch):
    monkeypatch.setattr("ndflow.engine._backpressure._STALL_SECONDS", 30)
    nd.configure(max_pending_ops=20)
    variable, most = Var(), 0
    for _ in range(2000):
        nd.push(lambda: None, writes=[variable])
        most = max(most, root_scope.pending)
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
    monkeypatch.setattr("ndflow.engine._backpressure._STALL_SECONDS", 30)
    host = np.ones((200, 200))
    nd.configure(max_pending_bytes=4 * host.nbytes)
    with nd.cpu(11):
        w = nd.ones((200, 200))
        for _ in range(300):
            w = (w @ nd.array(host)) * 0
        w.wait_to_read()
        assert nd.memory_stats().peak <= 10 * host.nbytes

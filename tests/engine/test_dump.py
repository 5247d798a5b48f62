import re
import threading

import ndflow as nd
from ndflow.engine import Var
from ndflow.engine._scheduler import scheduler
from tests.helpers import DEADLINE, LARGE, endless, occupy_worker, this_line, until


def entries():
    """Return the dump's entries by the operation's name, with the numbers taken out."""
    parts = re.split(r"^#\d+ ", nd.engine.dump(), flags=re.MULTILINE)[1:]
    return {part.split("'")[1]: re.sub(r"#\d+", "#", part) for part in parts}


def test_an_idle_engine_has_nothing_to_show():
    (nd.ones(3) + 1).asnumpy()
    assert nd.engine.dump() == "0 unfinished operations"


def test_it_names_each_operation_its_line_and_what_it_waits_for(gate):
    nd.configure(workers=1, engine="threaded")
    log, other = gate.hold(Var("log")), Var()
    release = occupy_worker()
    nd.push(lambda: None, reads=[log], name="reader")
    line = this_line(-1)
    nd.push(lambda: None, writes=[log], name="writer")
    nd.push(lambda: None, writes=[other], name="queued")
    found = entries()
    release.set()
    assert "started, and waits for done() on cpu(0)\n  writes 'log'" in found["gate"]
    assert "running on cpu(0)" in found["<lambda>"]
    assert line in found["reader"]
    assert "waits for # 'gate' (read after write)" in found["reader"]
    assert "waits for # 'reader' (write after read)" in found["writer"]
    assert "waits for # 'gate' (write after write)" in found["writer"]
    assert "ready, and waits for a worker" in found["queued"]


def test_it_shows_held_ops_blocked_threads_and_turns():
    x = nd.zeros(LARGE)
    with nd.access(writes=[x]):
        y = x + 1
        assert "waits for # 'access'" in entries()["add"]
        thread = threading.Thread(target=y.wait_to_read, args=[DEADLINE])
        thread.start()
        until(lambda: any(other.name == "read" for other in list(scheduler.pending)))
        found = entries()
    thread.join(DEADLINE)
    assert "held until its block ends" in found["access"]
    assert "waits for # 'add'" in found["read"]


def test_it_shows_loops_and_cancellation(gate):
    shared, x = nd.zeros(1), gate.hold([1.0])
    with nd.scope() as scope:
        endless()
        assert "running on" in entries()["while_loop"]
        shared[...] = x
        nd.sort(x)
        scope.cancel()
        found = entries()
    assert "cancelled, but it is spared" in found["assign"]
    assert "its scope is cancelled" in found["sort"]


def test_a_wide_wait_is_cut_short(gate):
    a = nd.zeros((100, 1))
    for row in range(100):
        gate.hold(a[row])
    a.sum()
    assert entries()["sum"].count("waits for # 'gate'") == 8
    assert "waits for more" in entries()["sum"]

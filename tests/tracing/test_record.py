import _thread
import json
import operator
import queue
import threading
from collections import defaultdict

import numpy as np
import pytest
import trio

import ndflow as nd
from ndflow.engine import Var
from ndflow.ops.native import cache
from tests.helpers import DEADLINE, LARGE, fail, memory_stats, this_line
from tests.tracing.reading import details, events, next_line


def arrows(path):
    """Return each arrow as the names of the innermost slices that hold its two ends."""

    def holder(end):
        inside = [
            event
            for event in events(path, "X")
            if event["tid"] == end["tid"] and event["ts"] < end["ts"] < event["ts"] + event["dur"]
        ]
        return min(inside, key=lambda event: event["dur"])["name"]

    finishes = {event["id"]: event for event in events(path, "f")}
    return sorted((holder(start), holder(finishes[start["id"]])) for start in events(path, "s"))


@pytest.mark.parametrize("one_by_one", [False, True])
def test_there_is_an_arrow_for_each_dependency(tmp_path, one_by_one):
    path, variable = tmp_path / "trace.json", Var()
    with nd.tracing(path):
        for name in "write", "read 1", "read 2", "overwrite":
            role = "reads" if name.startswith("read") else "writes"
            nd.push(lambda: None, name=name, **{role: [variable]})
            if one_by_one:
                nd.waitall()
        nd.waitall()
    assert arrows(path) == [
        ("read 1", "overwrite"),
        ("read 2", "overwrite"),
        ("write", "overwrite"),
        ("write", "read 1"),
        ("write", "read 2"),
    ]


def test_each_worker_has_a_named_track(tmp_path):
    nd.configure(workers=2, engine="threaded")
    path, barrier = tmp_path / "trace.json", threading.Barrier(2)
    with nd.tracing(path):
        for _ in range(2):
            nd.push(lambda: barrier.wait(DEADLINE), name='say "hi"')
        nd.waitall()
    names = {event["tid"]: event["args"]["name"] for event in events(path, "M")}
    slices = events(path, "X", "operation")
    assert len({names[event["tid"]] for event in slices}) == 2
    assert all(names[event["tid"]].startswith("cpu(0) worker") for event in slices)
    assert {(event["name"], event["args"]["file"]) for event in slices} == {('say "hi"', __file__)}
    header = json.loads(path.read_text())["otherData"]
    assert (header["format"], header["version"]) == ("ndflow-trace", 1)


def test_inline_ops_and_loops_are_recorded(tmp_path):
    path, x = tmp_path / "trace.json", nd.array([1.0, 2.0])
    with nd.tracing(path) as trace:
        nd.foreach(lambda row, states: (row * 2, states), (x + 1) - 1, None)
        nd.waitall()
    assert {("add", "subtract"), ("subtract", "foreach")} <= set(arrows(path))
    assert [event["name"] for event in events(path, "b")] == ["foreach"]
    assert "2  multiply" in trace.summary()


def test_a_block_that_raises_still_leaves_a_whole_file(tmp_path, gate):
    path, held = tmp_path / "trace.json", gate.hold([1.0])

    def traced():
        with nd.tracing(path):
            nd.negative(held)
            raise KeyError

    with pytest.raises(KeyError):
        traced()
    assert [(e["name"], e["args"]["outcome"]) for e in events(path, "i")] == [
        ("negative", "unfinished")
    ]
    assert list(tmp_path.iterdir()) == [path]


def test_traces_nest_and_follow_each_other():
    with nd.tracing() as outer:
        nd.push(lambda: None)
        with nd.tracing() as inner:
            nd.push(lambda: None)
    with nd.tracing() as later:
        pass
    assert [trace.summary().split()[0] for trace in (outer, inner, later)] == ["2", "1", "0"]


def test_a_bad_path_is_refused_before_the_work(tmp_path):
    with pytest.raises(FileNotFoundError, match="folder does not exist"):
        nd.tracing(tmp_path / "missing" / "trace.json").__enter__()


def test_a_small_result_is_followed_into_other_kinds_of_call(tmp_path):
    path, x = tmp_path / "trace.json", nd.array([1.0, 2.0]) * 2
    with nd.tracing(path):
        y, line = -x, this_line()
        total = y.sum()
        x += y
        nd.push(lambda *buffers: None, reads=[total, x], name="push")
        nd.waitall()
    assert arrows(path) == [
        ("add", "push"),
        ("negative", "add"),
        ("negative", "sum"),
        ("sum", "push"),
    ]
    first = events(path, "X")[0]["args"]
    assert f"{first['file']}:{first['line']}\n" == line


@pytest.mark.parametrize(
    "statement",
    [
        "x + x",
        "x += 1",
        "nd.tanh(x)",
        "x.sum()",
        "x @= x",
        "x[0] = 3",
        "x[1:] * 2",
        "nd.arange(3)",
        "np.add.at(x, 0, 1)",
        "nd.linalg.norm(x)",
        "nd.grad(lambda x: (x * x).sum())(x)",
    ],
)
@pytest.mark.parametrize("names", [{}, {"__name__": "script"}], ids=["nameless", "named"])
def test_a_small_op_has_the_innermost_line_of_the_users(path, statement, names):
    source = f"def inner(x):\n    pass\n    {statement}\n    pass\ninner(x)"
    code = compile(source, "script.py", "exec")
    names = {**names, "nd": nd, "np": np, "x": nd.array(np.ones((2, 2)))}
    with nd.tracing(path):
        exec(code, names)
        exec(code, names)  # The first time, nothing is known of its module.
    found = [event["args"] for event in events(path, "X", "operation")]
    assert any(each["inline"] for each in found)
    assert {(each["file"], each["line"]) for each in found} == {("script.py", 3)}


@pytest.mark.parametrize("function", [operator.add, operator.pow])
def test_a_small_op_needs_no_caller(path, function):
    x, results = nd.array([2.0, 2.0]), queue.SimpleQueue()
    with nd.tracing(path):
        # Nothing on this thread's stack is Python's but the operator.
        _thread.start_new_thread(list, (map(results.put, map(function, [x], [x])),))
        assert results.get(timeout=DEADLINE).tolist() == [4, 4]
        line = next_line()
        function(x, x)
    _, later = events(path, "X", "operation")
    assert (later["args"]["file"], later["args"]["line"]) == (__file__, line)


def test_a_small_op_has_the_names_and_regions_of_its_arrays(path):
    early, late = nd.named(nd.array(np.ones((3, 2))), "early"), nd.array(np.ones(2, np.float32))
    rows = nd.named(early[early[:, 0] > 0], "rows")
    rows.wait_to_read(DEADLINE)
    with nd.tracing(path):
        nd.named(early * late, "product")
        early[1:, 1].sum()
        rows[:2].max()
        nd.named(late, "late")
    found = details(path)
    assert found["multiply"]["reads"] == ["early: float64[3, 2]", "late: float32[2]"]
    assert found["multiply"]["writes"] == ["product: float64[3, 2]"]
    assert found["sum"]["reads"] == ["early[1:3, 1:2]: float64[2]"]
    assert found["max"]["reads"] == ["rows[0:2, 0:2]: float64[2, 2]"]


def test_small_results_that_look_alike_are_told_apart(path):
    x = nd.array([1.0, 2.0])
    with nd.tracing(path):
        for _ in range(50):
            x + x
    assert len({event["args"]["writes"][0] for event in events(path, "X", "operation")}) == 50
    assert not arrows(path)


def test_an_operation_has_its_arrays_its_times_and_what_it_waited_for_last(path, gate):
    source, target = nd.array(np.zeros((2, 3), np.float32)), nd.array(np.zeros(8, np.int8))
    nd.named(source, "source")
    with nd.tracing(path):
        gate.hold_reading(target)
        nd.push(lambda _: None, writes=[source], name="early")
        line = next_line()
        nd.push(lambda *_: None, [source], [target[2:5], Var("log")], name="late")
        source.wait_to_read(DEADLINE)
        gate.open()
        nd.waitall()
        nd.named(target, "target")  # It has its name from the start.
    found = details(path)
    late = found["late"]
    assert (late["file"], late["line"], late["device"]) == (__file__, line, "cpu(0)")
    assert late["reads"] == ["source: float32[2, 3]"]
    assert sorted(late["writes"]) == ["log", "target[2:5]: int8[3]"]
    assert late["needs"] == [found["early"]["id"]]
    assert late["waited_for"] == found["gate"]["id"]
    assert (late["dependency"], late["variable"]) == ("write after read", "target")
    (run,) = (event for event in events(path, "X") if event["name"] == "late")
    assert late["pushed"] < found["gate"]["finished"] <= late["ready"] <= run["ts"]
    assert "waited_for" not in found["early"]


@pytest.mark.parametrize(
    ("earlier", "later", "kind"),
    [
        ("writes", "reads", "read after write"),
        ("reads", "writes", "write after read"),
        ("writes", "writes", "write after write"),
    ],
)
def test_each_kind_of_dependency_is_told_apart(path, earlier, later, kind):
    variable, pushed = Var(), threading.Event()
    with nd.tracing(path):
        nd.push(lambda: pushed.wait(DEADLINE), **{earlier: [variable]})
        nd.push(lambda: None, name="later", **{later: [variable]})
        pushed.set()
        nd.waitall()
    assert details(path)["later"]["dependency"] == kind


def test_it_says_how_each_operation_ended(path, gate):
    held = gate.hold(Var())
    with nd.tracing(path):
        nd.push(lambda: None, name="fine")
        fail(Var())
        with nd.scope() as scope:
            nd.push(lambda: None, [held], name="dropped")
            scope.cancel()
        gate.open()
        nd.waitall()
    outcomes = {name: found["outcome"] for name, found in details(path).items()}
    assert outcomes == {"fine": "ok", "explode": "failed", "dropped": "cancelled"}


def test_a_fused_group_lists_its_members_and_its_compile(path, no_timer, monkeypatch):
    nd.configure(native=True, engine="threaded")
    monkeypatch.setattr(cache, "_kernels", {})
    x = nd.array(np.ones(LARGE))
    with nd.tracing(path):
        line = next_line()
        x = x * x
        x = x - 0.5
        x.wait_to_read(DEADLINE)
    members = details(path)["fused(multiply, subtract)"]["members"]
    assert members == [["multiply", __file__, line], ["subtract", __file__, line + 1]]
    assert {event["args"]["line"] for event in events(path, "X", "compile")} == {line + 1}


def test_a_capture_shows_at_the_first_call_only(path):
    function = nd.compile(lambda x: nd.sort(x))
    with nd.tracing(path):
        line = next_line()
        function(nd.ones(3))
        function(nd.ones(3))
    captures = [x["args"]["line"] for x in events(path, "X", "compile") if x["name"] == "capture"]
    assert captures == [line]


@pytest.mark.parametrize("steps", [0, 3, 5000])
def test_loops_have_their_steps_and_a_branch_its_side(path, steps):
    with nd.tracing(path):
        _, (count,) = nd.while_loop(lambda i: i < steps, lambda i: (None, [i + 1]), [0])
        nd.foreach(lambda row, total: (None, total + row), nd.ones(steps), nd.zeros(()))
        nd.cond(count > 0, lambda: count + 1, lambda: count - 1)
        nd.waitall()
    found = details(path)
    assert found["while_loop"]["steps"] == found["foreach"]["steps"] == steps
    assert found["cond"]["branch"] == ("then" if steps else "else")


def test_a_turn_is_a_link_between_the_work_before_and_after_it(path):
    x = nd.array([1.0])
    with nd.tracing(path):
        with nd.access(writes=[x]):
            pass
        nd.push(lambda _: None, [x], name="after")
        nd.waitall()
    found = details(path)
    assert found["after"]["needs"] == [found["access"]["id"]]


def test_the_counters_follow_the_queue_and_the_memory(path, gate):
    with nd.cpu(6), nd.tracing(path):
        held = gate.hold(np.zeros(1 << 13))
        for _ in range(5):
            nd.push(lambda _: None, [held])
        gate.open()
        nd.waitall()
        del held
    counters = defaultdict(list)
    for event in events(path, "C"):
        for key, value in event["args"].items():
            counters[event["name"], key].append(value)
    assert counters["cpu(6) queue", "waiting"] == [1, 2, 3, 4, 5, 4, 3, 2, 1, 0]
    assert max(counters["cpu(6) memory", "bytes"]) == 8 << 13


async def test_each_task_has_its_own_spans(path):
    async def request(name, mine, other):
        with nd.span(name):
            mine.set()
            await other.wait()
            nd.push(lambda: None, name=name)

    first, second = trio.Event(), trio.Event()
    with nd.tracing(path):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(request, "a", first, second)
            nursery.start_soon(request, "b", second, first)
        await nd.drain()
    assert {name: found["span"] for name, found in details(path).items()} == {"a": "a", "b": "b"}


def test_names_must_be_text_and_a_placeholder_takes_none():
    with pytest.raises(TypeError, match="named: the name must be a string"):
        nd.named(nd.ones(2), 3)
    with pytest.raises(TypeError, match="named: x must be an ndflow array, got ndarray"):
        nd.named(np.ones(2), "x")
    with pytest.raises(TypeError, match="span: the name must be a string"), nd.span(None):
        pass
    assert nd.compile(lambda x: nd.named(x + 1, "sum"))(nd.ones(1)).item() == 2


def test_a_trace_keeps_no_array_alive():
    with nd.cpu(5), nd.tracing() as trace:
        nd.cumsum(nd.array(np.ones(1 << 16))).wait_to_read(DEADLINE)
        assert memory_stats().in_use == 0
    assert trace.summary().startswith("1 operation in")

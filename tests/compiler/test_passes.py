"""Each pass on its own, by what it leaves of a graph; and then what it must leave alone."""

from functools import partial

import numpy as np
import pytest

import ndflow as nd
from ndflow.ops.compiler.effects import is_view
from ndflow.ops.compiler.grouping import grouped
from ndflow.ops.compiler.invariants import hoisted, with_constants
from ndflow.ops.compiler.simplification import simplified
from tests.helpers import DEADLINE, assert_same, fail, plain

X = np.arange(6.0).reshape(2, 3)


def program_of(function, *hosts):
    return nd.compile(function).graph(*map(nd.array, hosts))._program


def ops(graph):
    return [node.name for node in graph.nodes if not is_view(node)]


def test_repeats_dead_code_and_needless_copies_go():
    def function(x):
        unused = nd.exp(x)
        unused[0] = 1
        return (x[0] * 2 + 1) * (x[0] * 2 + 1) - x.copy()

    graph = simplified(program_of(function, X).graph)
    assert ops(graph) == ["multiply", "add", "multiply", "subtract"]


def test_a_loop_does_not_stack_what_nothing_reads():
    def function(x):
        (_, squares), total = nd.foreach(lambda r, s: ((nd.exp(r), r * r), s + r), x, x[0])
        return squares, total

    (loop,) = (x for x in simplified(program_of(function, X).graph).nodes if x.subgraphs)
    assert ops(simplified(*loop.subgraphs)) == ["multiply", "add"]
    assert_same(nd.compile(function)(X), (X * X, X[0] + X.sum(0)))


def test_constants_are_computed_at_capture():
    graph, _, bound = program_of(lambda x: x * nd.sqrt(nd.arange(3.0) + 1), X)
    numbers = dict(zip(graph.inputs[1:], bound, strict=True))
    constant, product = with_constants(graph, numbers).nodes
    np.testing.assert_array_equal(constant.call.attributes["buffer"], np.sqrt([1, 2, 3]))
    assert product.name == "multiply"


def test_invariants_are_split_off_but_not_a_broadcast():
    graph = program_of(lambda x, w: (w * w).sum() + x + w[0][:, None] * w[1] @ x[0], X[:1], X).graph
    prologue, rest = hoisted(graph, graph.inputs[1:])
    assert ops(prologue) == ["multiply", "sum"]
    assert ops(rest) == ["add", "multiply", "matmul", "add"]


def test_runs_of_small_ops_become_groups_around_the_others():
    def function(x):
        y = nd.sort(x * x + x - 1)
        return nd.tan(y + 1).sum(0) * y + 2

    graph = grouped(program_of(function, X).graph)
    assert ops(graph) == ["native", "sort", "add", "tan", "native"]
    assert_same(nd.compile(function)(X), np.tan(X * X + X).sum(0) * (X * X + X - 1) + 2, 1e-12)


# Each looks like work for a pass, but for a write or for who gets the result.
PROGRAMS = """
p, q = a * 2, a * 2; p += 1; out = p + q
p, q = a * 2, a * 2; q += 1; out = p + q
p = a * 2; a += 1; out = p + a * 2
p = row * 2; data[i] += 1; out = p + row * 2
p = a.copy(); a[0] = i; out = p + a
p = row.copy(); data[i] = -1; out = p
a, b = a + b, a + b; out = a - 1; b[0] = i
b[1] = i; out = b * 1; a, b = fixed + 1, fixed + 1
p = fixed * 2; p[0] += i; out = p
out = data[0] * 2 + 1; data[0] += 1
out = a * 0.0 + a * -0.0 + 1 / (xp.zeros(3) * -0.0) + xp.arange(3) // 2 * 2.0 + (a > 2) * True
p = xp.zeros(3); p[i % 3] = 1; out = p + xp.zeros(3)
""".strip().splitlines()


@pytest.mark.parametrize("way", ["replayed", "mixed", "native"])
@pytest.mark.parametrize("body", PROGRAMS)
def test_a_pass_keeps_the_meaning_of_python(body, way):
    def run(xp, flow, data, fixed):
        def step(row, states):
            names = dict(zip("iab", states, strict=True), xp=xp, row=row, data=data, fixed=fixed)
            exec(body, names)
            out = xp.cumsum(names["out"]) if way == "mixed" else names["out"]
            return out, (names["i"] + 1, names["a"], names["b"])

        return flow.foreach(step, data, (0, xp.ones(3), xp.zeros(3))), data

    hosts = np.arange(12.0).reshape(4, 3), np.arange(3.0)
    function = partial(run, nd, nd)
    found = (function if way == "replayed" else nd.compile(function))(*map(nd.array, hosts))
    with np.errstate(all="ignore"):
        assert_same(found, run(np, plain, *hosts))


@pytest.mark.parametrize(
    ("unused", "expected"),
    [
        ("x[i] + 1", IndexError),
        ("x[nd.stack([i])]", IndexError),
        ("i**-i", ValueError),
        ("nd.zeros(2).__setitem__(i, 1)", IndexError),
        ("x[x > 0] + x", ValueError),
        ("bad + 1", KeyError),
    ],
)
def test_dead_code_still_fails(unused, expected):
    bad = fail([1.0]) if "bad" in unused else None

    def function(x, i):
        eval(unused, {"nd": nd, "x": x, "i": i, "bad": bad})
        return x * 2 + x * 3

    compiled = nd.compile(function)
    for _ in range(3):
        with pytest.raises(expected):
            compiled(nd.arange(3.0), nd.array(7)).wait_to_read(DEADLINE)


def test_an_invariant_is_computed_once_and_not_for_a_loop_of_no_steps():
    weights = nd.array([3.0, 1.0, 2.0])

    def count_sorts(steps):
        with nd.tracing() as trace:
            _, total = nd.foreach(
                lambda x, s: (None, s + nd.sort(weights)), nd.ones(steps), weights
            )
            assert_same(total, np.array([3.0, 1, 2]) + steps * np.arange(1, 4))
        return sum(event.name == "sort" for event in trace._events)

    assert [count_sorts(0), count_sorts(5)] == [0, 1]


def test_each_call_draws_anew_and_plans_once():
    def function(x):
        return nd.foreach(lambda r, s: (r * 2 + 1 + nd.random.random(3), s), x, None)[0]

    def calls(native):
        nd.configure(native=native)
        nd.random.seed(1)
        compiled = nd.compile(function)
        return [compiled(X).asnumpy() for _ in range(2)]

    first, second = calls(native=True)
    assert len(np.unique([first % 1, second % 1])) == 12
    np.testing.assert_array_equal([first, second], calls(native=False))


def test_a_copy_stays_for_a_users_op():
    is_contiguous = nd.register_op("is_contiguous", lambda x: x * 0 + x.flags.c_contiguous)
    assert nd.compile(lambda x: is_contiguous(x.copy()))(nd.array(X).T).asnumpy().all()


def test_a_long_chain_of_views_needs_no_recursion():
    def function(x):
        y = (x * 2 + x - 1)[x[:, 0] >= 0]
        for _ in range(1200):
            y = y[::-1]
        return y + 1

    assert_same(nd.compile(function)(X), X * 3)

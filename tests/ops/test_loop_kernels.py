"""Loops of small ops, which run as one kernel, against plain Python."""

import numpy as np
import pytest

import ndflow as nd
from ndflow.ops.control import loop
from tests.helpers import DEADLINE, assert_cancelled, assert_same, notes, plain, until


@pytest.fixture(
    autouse=True, params=["cpu", "compiling_double", pytest.param("gpu", marks=pytest.mark.gpu)]
)
def device(request, monkeypatch):
    """Run the test on each kind of device, where even a short loop becomes a kernel."""
    monkeypatch.setattr(loop, "_OPS_WORTH_A_KERNEL", 0)
    if request.param != "cpu":
        request.getfixturevalue(request.param)
    with nd.cpu() if request.param == "cpu" else nd.gpu() as device:
        yield device


def launches(trace):
    """Count the launches of loop kernels, and check that no step was run from the host."""
    names = [event.name for event in trace._events]
    assert len(names) < 100
    return sum(name.endswith("(steps)") for name in names)


def lstm(xp, flow, inputs, input_weights, state_weights):
    def step(x, states):
        h, c = states
        gates = x @ input_weights + h @ state_weights
        i, f, o = (1 / (1 + xp.exp(-gates[:, k * 8 : k * 8 + 8])) for k in range(3))
        c = f * c + i * xp.tanh(gates[:, 24:])
        h = o * xp.tanh(c)
        return h, (h, c)

    return flow.foreach(step, inputs, (xp.zeros((2, 8), "f4"), xp.zeros((2, 8), "f4")))


def test_a_recurrent_network_takes_one_launch():
    shapes = (200, 2, 5), (5, 32), (8, 32)
    hosts = [np.random.default_rng(0).normal(size=shape).astype("f4") / 3 for shape in shapes]
    with nd.tracing() as trace:
        assert_same(lstm(nd, nd, *map(nd.array, hosts)), lstm(np, plain, *hosts), rtol=1e-5)
    assert launches(trace) == 1


def test_a_long_while_loop_takes_few_read_backs():
    def collatz(n, total):
        following = nd.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1)
        return n, (following, total + n)

    with nd.tracing() as trace:
        path, (_, total) = nd.while_loop(lambda n, _: n != 1, collatz, (nd.array(63728127), 0))
        path.wait_to_read(DEADLINE)
    expected = [63728127]
    while expected[-1] != 2:
        expected.append(expected[-1] // 2 if expected[-1] % 2 == 0 else 3 * expected[-1] + 1)
    assert (path.tolist(), total.item()) == (expected, sum(expected))
    assert 1 < launches(trace) <= 4


# Bodies in `xp`, for a counter `i`, variables `a` and `b` of shape (4, 6), and a closure `table`.
BODIES = """
a, b = b, a + 1; out = a[1:, ::2]
a[1:] = a[:-1]; b += a.T.reshape(4, 6); out = b[::-1]
table[i] = table[i - 1] + a[i % 4]; out = table[-1 - i, 2]
a[i % 4, i % 6] += 5; out = xp.stack([a.sum(0), b.max(0), a.mean(0) * 4, b.min(0)], 1)
a = a @ table[:6] % 7; out = xp.concat([a[0] @ b.T, a @ b[1], (a[0] @ b[0])[None]])
b = xp.where(a > i, a, b - 1); out = (b > 3).any(1, keepdims=True) & (b > 1).all()
a = flow.cond(b.sum() % 3 < 1, lambda: a + table[i], lambda: b); b = b + 1; out = a[0, :2].prod()
out = a * 2; a = xp.stack([table[0]] * 4) + a; b[0] = table[i]
b = (b + table[a[0].argmax()] + i**2) % 4; out = xp.where(b > 2, np.nan, b).argmin(1) + b.argmax()
out, (b,) = flow.foreach(lambda x, s: (x @ s[0].T, (s[0] + x,)), a, (b,)); b %= 5
out = xp.stack([a, b]) @ table.T + (a[:, :1] @ table.T[:1]); b = xp.sin(a) ** 2 + xp.sign(b - 1)
a = xp.clip(a * (i / 4), 0, 9); out = (a.astype("f2") + 1).astype("i1") * (i // 3)
""".strip().splitlines()


@pytest.mark.parametrize("body", BODIES)
def test_a_body_means_what_it_does_in_python(body, device):
    def run(xp, flow):
        table = xp.array(np.arange(60.0).reshape(10, 6) % 5)

        def step(i, a, b):
            names = {"np": np, "xp": xp, "flow": flow, "table": table, "i": i, "a": a, "b": b}
            exec(body, names)
            return names["out"], (i + 1, names["a"], names["b"])

        start = np.arange(24.0).reshape(4, 6)
        first = (0, xp.array(start), xp.array(start % 3))
        outputs, (_, *finals) = flow.while_loop(lambda i, a, b: i < 9, step, first)
        return [outputs, *finals, table]

    with nd.tracing() as trace:
        assert_same(run(nd, nd), run(np, plain), rtol=1e-12)
    if device is nd.cpu() and '"f2"' in body:  # A CPU's kernels have no half precision.
        assert not any("(steps)" in event.name for event in trace._events)
    else:
        assert launches(trace) == 1


def test_every_thread_reads_a_counter_before_it_moves_on():
    host = np.arange(6000.0).reshape(10, 600)
    table = nd.array(host)
    rows, _ = nd.while_loop(
        lambda i, row: i < 5, lambda i, row: (row * 2, (i + 1, table[i])), (0, nd.zeros(600))
    )
    assert_same(rows[1:], host[:4] * 2)


def test_temporaries_that_outgrow_shared_memory():
    host = np.random.default_rng(0).random((3, 9000))
    with nd.tracing() as trace:
        _, total = nd.foreach(lambda x, s: (None, s * 2 + x[::-1]), nd.array(host), nd.zeros(9000))
        assert_same(total, (4 * host[0] + 2 * host[1] + host[2])[::-1])
    assert launches(trace) == 1


@pytest.mark.parametrize(
    ("expression", "expected", "message"),
    [
        ("table[i]", IndexError, "index 300 is out of bounds for axis 0 with size 300"),
        ("table[0] * (1 // (i - 7))", ZeroDivisionError, "zero"),
        ("table[0] + i * 2**61", OverflowError, "does not fit in int64"),
        ("table[0] + (-(2**63) + 3 - i)", OverflowError, "does not fit in int64"),
        ("table[0] + (2**63 - 3 + i)", OverflowError, "does not fit in int64"),
        ("table[0] + -(i * 0 - 2**62 - 2**62)", OverflowError, "does not fit in int64"),
        ("table[0] + (i * 0 - 2**62 - 2**62) // -1", OverflowError, "does not fit in int64"),
        ("table[-1 - i]", IndexError, "index -301 is out of bounds"),
        ("table[0].astype('i1') + i", OverflowError, "128 out of bounds for int8"),
    ],
)
def test_an_error_in_the_kernel_is_the_cpus(expression, expected, message):
    table = nd.arange(300)
    with nd.tracing() as trace:
        outputs, _ = nd.while_loop(
            lambda i: True, lambda i: (eval(expression, {"table": table, "i": i}), [i + 1]), [0]
        )
        with pytest.raises(expected, match=message) as caught:
            outputs.wait_to_read(DEADLINE)
    assert "inside operation 'while_loop'" in notes(caught)
    assert launches(trace) >= 1


def test_an_endless_kernel_lets_other_work_in_and_can_be_cancelled():
    with nd.tracing() as trace, nd.scope() as scope:
        _, endless = nd.while_loop(lambda x: x[0] >= 0, lambda x: (None, x + 1), nd.zeros(4))
        until(lambda: sum("(steps)" in event.name for event in list(trace._events)) > 2)
        assert (nd.arange(4) * 2).tolist() == [0, 2, 4, 6]
        scope.cancel()
    assert_cancelled(endless)

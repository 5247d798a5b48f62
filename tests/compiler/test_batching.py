"""Products that leave a loop, and loops whose rows are shared among the workers."""

from functools import partial

import numpy as np
import pytest

import ndflow as nd
from ndflow.ops.compiler import batching
from ndflow.ops.control import loop
from ndflow.ops.native import loops
from tests.autograd.oracle import differences
from tests.helpers import assert_same, plain

STEPS, ROWS, WIDTH = 11, 8, 9

# How many products leave the loop, for a body with a slice `x`, a state `h`, weights `w` and `v`,
# and the outside arrays `total` and `bias`.
BODIES = """
1: h = xp.tanh(x @ w + h @ v); out = h
2: h = xp.tanh(x @ w @ v.T + h); out = h
1: h = xp.tanh(x @ (w * 2)[::-1] + h); out = h
2: h = xp.tanh(x @ w + h); out = h @ v
1: out = x @ w
1: out = w @ h[0]; h = h + x
0: p = x @ w; p[0] = 1; h = h + p; out = h
0: h = xp.tanh(x @ total + h); total += 0.1; out = h
1: total += x.T @ h; h = xp.tanh(h + x); out = h
1: total += x.T @ h; h *= 0.5; h += x; out = h
1: total += h.T @ x; h *= 0.5; h += x; out = h
2: total += x.T @ h; total += (h * 2)[:, ::-1].T @ x; h = h + x; out = h
2: p = h * x; total += x.T @ p; bias += p.sum(0); h = h + x; out = p
1: total += x[0][:, None] * h[1]; h = h + x; out = h
0: total += x.T @ h; out = total[0] * 1
0: total += x.T @ h; total *= 0.5; out = h
0: p = x.T @ h; total += p; out = p
0: data[-1] += 1; h = h + x @ w; out = h
""".strip().splitlines()


def recur(body, xp, flow, data, w, v, total, bias):
    def step(x, states):
        names = {"xp": xp, "x": x, "h": states[0], "w": w, "v": v}
        names |= {"data": data, "total": total, "bias": bias}
        exec(body, names)
        return names["out"], (names["h"],)

    return flow.foreach(step, data, (xp.ones((data.shape[1], WIDTH)),)), total, bias


def hosts(steps=STEPS, rows=ROWS):
    generator, square = np.random.default_rng(0), (WIDTH, WIDTH)
    shapes = (steps, rows, WIDTH), square, square, square, (WIDTH,)
    return [generator.normal(size=shape) / 3 for shape in shapes]


@pytest.fixture(autouse=True)
def eager_kernels(monkeypatch):
    monkeypatch.setattr(loop, "_OPS_WORTH_A_KERNEL", 0)


@pytest.mark.parametrize("way", ["compiled", "in blocks"])
@pytest.mark.parametrize("case", BODIES)
def test_batched_products_give_what_each_steps_would(case, way, monkeypatch):
    count, body = case.split(": ", 1)
    function = partial(recur, body, nd, nd)
    if way == "compiled":
        function = nd.compile(function)
        lines = function.explain(*map(nd.array, hosts())).splitlines()
        listed = [x.split(": ")[1].split("  [")[0] for x in lines if "steps at once" in x]
        counts = [int(x[0]) if x[0].isdigit() else 1 for text in listed for x in text.split(", ")]
        assert sum(counts) == int(count)
    else:
        monkeypatch.setattr(batching, "_BLOCK_BYTES", 10 * ROWS * WIDTH * 8)
    assert_same(function(*map(nd.array, hosts())), recur(body, np, plain, *hosts()), 1e-11)


@pytest.mark.parametrize("vectors", ["x @ w + h @ v", "w @ x + v @ h"])
@pytest.mark.parametrize("is_while", [False, True])
def test_gradients_of_weights_are_one_product(vectors, is_while):
    def loss(xp, flow, w, v):
        def step(x, h):
            return xp.tanh(eval(vectors, {"x": x, "h": h, "w": w, "v": v}))

        data, start = xp.array(hosts()[0][:, 0]), xp.ones(WIDTH)
        if is_while:
            test, body = lambda i, h: i < STEPS, lambda i, h: (h, (i + 1, step(data[i], h)))
            return flow.while_loop(test, body, (0, start))[0].sum()
        return flow.foreach(lambda x, s: (s[0], (step(x, *s),)), data, (start,))[0].sum()

    weights = hosts()[1:3]
    with nd.tracing() as trace:
        found = nd.grad(partial(loss, nd, nd), (0, 1))(*map(nd.array, weights))
        assert_same(found, differences(partial(loss, np, plain), weights), 1e-6)
    assert sum(event.name == "matmul" for event in trace._events) == 3 - is_while


def test_a_long_loop_keeps_its_added_stacks_small(monkeypatch):
    monkeypatch.setattr(batching, "_BLOCK_BYTES", 1 << 18)
    data, w = nd.ones((4000, 8)), nd.ones((8, 504))
    nd.waitall()
    sizes = []
    allocate = type(pool := loops.pool_of(nd.cpu())).allocate
    monkeypatch.setattr(pool, "allocate", lambda *x: sizes.append(x[0]) or allocate(pool, *x))
    assert_same(nd.foreach(lambda x, s: (None, s + x @ w), data, w[0])[1], np.full(504, 32001.0))
    assert (64, 504) in sizes
    assert max(map(np.prod, sizes)) <= 1 << 18


SHARED = """
4: h = xp.tanh(x @ w + h @ v); out = h
4: h[:, 1:] = h[:, :-1] * 0.5 + x[:, 1:]; out = h.sum(1, keepdims=True) * x
4: p = xp.zeros_like(x); p[:, ::2] = h[:, ::2]; h = p + x[::-1] + (w * v)[0]; out = h.argmax(1)
1: h = h[::-1] + x; out = h
1: h = h + h[0] * x; out = h
1: h[1:] = h[:-1] + x[1:]; out = h
1: h = h + x; out = h.sum(0)
1: h = xp.tanh(x @ h.T @ h); out = h
1: h = (h + x).reshape(WIDTH, -1).T * 1; out = h
1: bias[:] = bias * 0.5 + 1; h = h + bias; out = h
1: h = h + x; data[-1, :, 0] = h[::-1, 0]; out = h
""".strip().splitlines()


@pytest.mark.parametrize("case", SHARED)
def test_rows_are_shared_only_if_independent_and_keep_their_bits(case, monkeypatch):
    count, body = case.replace("WIDTH", str(WIDTH)).split(": ", 1)
    monkeypatch.setattr(loops, "_LEAST_TO_SHARE", 0)
    shares, share_rows = [], loops.share_rows
    monkeypatch.setattr(loops, "share_rows", lambda *x: shares.append(share_rows(*x)) or shares[-1])

    def run(workers):
        nd.configure(workers=workers)
        (outputs, (state,)), *_ = found = recur(body, nd, nd, *map(nd.array, hosts(rows=16)))
        assert_same(found, recur(body, np, plain, *hosts(rows=16)), 1e-11)
        return outputs.asnumpy().tobytes(), state.asnumpy().tobytes()

    assert run(1) == run(5)
    assert [parts for _, parts in shares] == [1, int(count)]


def test_a_block_is_bounded_by_its_work_too():
    run = nd.compile(lambda x, w: nd.foreach(lambda r, s: (None, s + r @ w), x, w[0])[1])
    assert "up to 64 steps" in run.explain(nd.empty((999, 4096)), nd.empty((4096, 4096)))


@pytest.mark.parametrize("rows", [8, 16])
def test_shared_rows_keep_their_bits_beside_a_large_matrix(rows):
    generator = np.random.default_rng(0)
    data, w = (generator.normal(size=x).astype("f4") for x in [(3, rows, 300), (300, 300)])

    def run(workers):
        nd.configure(workers=workers)
        weights = nd.array(w)
        _, state = nd.foreach(lambda x, h: (None, h @ weights + x), data, data[0])
        return state.asnumpy().tobytes()

    assert run(1) == run(4)

"""Gradients through loops, branches and masks, in cases whose right values are known."""

import numpy as np
import pytest

import ndflow as nd
from ndflow.autograd import record
from tests.autograd.test_recording import floats, leaf
from tests.helpers import DEADLINE, assert_same

pytestmark = pytest.mark.usefixtures("device", "any_engine")


def column(*values):
    return floats(*values).reshape(-1, 1)


def test_requests_are_honoured_for_data_and_closures():
    data, w = leaf([[1], [2], [3]], "null"), leaf([2], "add")
    w.grad[:] = 100
    with record():
        outputs, _ = nd.foreach(lambda x, _: (x * w, None), data, None)
    outputs.backward()
    assert_same(w.grad, floats(106))
    assert data.grad is None


@pytest.mark.parametrize(("wish", "factor"), [("write", 1), ("add", 2), ("null", None)])
def test_requests_are_honoured_at_any_depth(wish, factor):
    data, state, w, unused = (leaf(x, wish) for x in ([[1, -1], [2, 3]], [1], [2], [5]))
    always = leaf([1])

    def body(row, total):
        def step(i, total):
            kept = nd.boolean_mask(row, row > 0).sum()
            return None, (i + 1, total + nd.cond(w > 0, lambda: kept * w, lambda: unused * 1))

        return None, nd.while_loop(lambda i, _: i < 3, step, (0, total))[1][1]

    for _ in range(2):
        with record():
            y = nd.foreach(body, data, state)[1] * always
        y.backward()
    once = [floats([6, 0], [6, 6]), floats(1), floats(18), floats(0)]
    assert_same([x.grad for x in (data, state, w, unused)], [factor and factor * x for x in once])


@pytest.mark.parametrize("steps", [3, 0])
def test_a_state_that_is_emitted_and_passed_on(steps):
    s = leaf([2])
    with record():
        outputs, (_, final) = nd.while_loop(
            lambda i, s: i < steps, lambda i, s: (s, (i + 1, s)), (0, s)
        )
    nd.autograd.backward([outputs, final])
    assert_same([outputs, final, s.grad], [column(*[2] * steps), floats(2), floats(steps + 1)])


def test_a_foreach_over_no_rows():
    data, s = leaf(np.zeros((0, 2))), leaf([1, 2])
    with record():
        outputs, final = nd.foreach(lambda x, s: (x + s, s + x), data, s)
    nd.autograd.backward([outputs, final])
    nothing = np.zeros((0, 2))
    assert_same([outputs, final, data.grad, s.grad], [nothing, floats(1, 2), nothing, floats(1, 1)])


@pytest.mark.parametrize(("limit", "rows"), [(5, [10, 11]), (1, [10])])
def test_only_the_steps_that_ran_count_and_the_test_does_not(limit, rows):
    s, bound = leaf([0]), leaf([2])
    bound.grad[:] = 9
    with record():
        outputs, _ = nd.while_loop(lambda s: s < bound, lambda s: (s + 10, s + 1), s, limit)
    outputs.backward()
    assert_same([outputs, s.grad, bound.grad], [column(*rows), floats(len(rows)), floats(0)])


@pytest.mark.parametrize(("sign", "wanted"), [(1, (4, 4, 4, 0, 0)), (-1, (9, 9, 0, 6, 0))])
def test_chained_branches(sign, wanted):
    x, a, b, p = leaf(1), leaf(2), leaf(3), leaf(sign)

    def choose(x):
        return nd.cond(p > 0, lambda: x * a, lambda: x * b)

    with record():
        y = choose(choose(x))
    y.backward()
    assert_same((y, x.grad, a.grad, b.grad, p.grad), tuple(map(float, wanted)))


def test_a_branch_with_no_inputs():
    x = leaf([3])
    with record():
        y = nd.cond(x == 0, lambda: nd.ones(1), lambda: 2 * x)
    y.backward()
    assert_same([y, x.grad], [floats(6), floats(2)])


def test_the_other_branch_does_not_poison_the_gradient():
    gradient = nd.grad(lambda x: nd.cond(x > 0, lambda: nd.log(x), lambda: x))
    assert_same([gradient(0.0), gradient(2.0)], [1.0, 0.5])


def test_arguments_bind_by_position():
    d, s = leaf([[1], [2]]), leaf([3])
    with record():
        outputs, states = nd.foreach(
            lambda x, s: (x[0] * x[1], [s[0] + x[0], 2 * s[1]]), [d, d], [s, s]
        )
    nd.autograd.backward([outputs, *states])
    assert_same([outputs, states], [column(1, 4), [floats(6), floats(12)]])
    assert_same([d.grad, s.grad], [column(3, 5), floats(5)])


def test_data_that_the_body_ignores_gets_zeros():
    d, s = leaf([[1], [2]]), leaf([3])
    d.grad[:] = 9
    with record():
        outputs, final = nd.foreach(lambda x, s: (s, 2 * s), d, s)
    nd.autograd.backward([outputs, final])
    assert_same(
        [outputs, final, d.grad, s.grad], [column(3, 6), floats(12), column(0, 0), floats(7)]
    )


def test_a_mask_scatters_back():
    data = leaf(np.arange(1, 10).reshape(3, 3))
    with record():
        kept = nd.boolean_mask(data, nd.array([0, 1, 0]))
    kept.backward()
    assert_same(data.grad, floats([0, 0, 0], [1, 1, 1], [0, 0, 0]))


def test_a_mask_that_keeps_nothing():
    data = leaf(np.ones((2, 2)))
    with record():
        kept = nd.boolean_mask(data, nd.array([0, 0])) + 1
        total = kept.sum()
    total.backward()
    assert_same([kept, total, data.grad], [np.zeros((0, 2)), 0.0, np.zeros((2, 2))])


def test_one_mask_in_two_calls():
    data, mask = leaf([[1], [2], [3]]), leaf([1, 0, 1])
    mask.grad[:] = 9
    with record():
        total = nd.boolean_mask(data, mask).sum() + nd.boolean_mask(data, mask).sum()
    total.backward()
    assert_same([data.grad, mask.grad], [column(2, 0, 2), floats(0, 0, 0)])


def test_backward_returns_before_a_trip_count_a_branch_or_a_mask_is_known(gate):
    x = leaf([1, 2, 3])
    steps, choice, mask = gate.hold(2), gate.hold(True), gate.hold([1, 0, 1])
    with record():
        kept = nd.boolean_mask(x, mask)
        rows, _ = nd.while_loop(lambda i, s: i < steps, lambda i, s: (s, (i + 1, s * s)), (0, kept))
        y = nd.cond(choice, lambda: rows * 10, lambda: -rows)
    y.backward()
    assert not x.grad.is_ready()
    gate.open()
    assert_same(x.grad, floats(30, 0, 70))


def test_the_gradient_sees_the_draws_of_the_forward_pass():
    def noisy(x):
        rows, _ = nd.foreach(lambda _, s: (x * nd.random.normal(size=3), s), nd.ones(4), None)
        return rows.sum()

    value, gradient = nd.value_and_grad(noisy)(1.0)
    assert_same(gradient, value.asnumpy(), 1e-12)


def test_a_failed_loop_fails_the_gradient():
    x, table = leaf([1]), nd.ones(2)
    with record():
        rows, _ = nd.foreach(lambda i, _: (x * table[i], None), nd.arange(3), None)
    rows.backward()
    with pytest.raises(IndexError):
        x.grad.wait_to_read(DEADLINE)

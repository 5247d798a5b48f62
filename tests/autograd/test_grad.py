"""`grad` and `value_and_grad`, as functions of functions."""

import numpy as np
import pytest

import ndflow as nd
from ndflow.autograd import record
from tests.autograd.test_recording import floats, leaf
from tests.helpers import assert_same, cpu_only, memory_stats

pytestmark = pytest.mark.usefixtures("device")


def test_a_gradient_has_the_structure_of_its_argument():
    def loss(weights, x, *, scale):
        return (weights["w"] * x + weights["more"][0]).sum() * scale

    weights = {"w": nd.array([1.0, 2]), "more": [3.0, np.ones(2)]}
    value, gradients = nd.value_and_grad(loss, (0, -1))(weights, floats(4, 5), scale=2)
    wanted = {"w": floats(8, 10), "more": [4.0, floats(0, 0)]}
    assert_same((value, gradients), (40.0, (wanted, floats(2, 4))))


def test_extra_results_come_back_beside_the_gradient():
    gradient, extra = nd.grad(lambda x: (x * x, {"twice": 2 * x, "n": 1}), has_aux=True)(3.0)
    assert_same([gradient, extra["twice"]], [6.0, 6.0])
    assert extra["n"] == 1


def test_derivatives_of_any_order_go_through_a_loop():
    def power(x):
        return nd.while_loop(lambda y: y < 20, lambda y: (None, y * x), x)[1]

    function, values = power, []
    for _ in range(3):
        function = nd.grad(function)
        values.append(function(2.0))
    assert_same(values, [5 * 16.0, 20 * 8.0, 60 * 4.0])


def test_an_inner_gradient_is_not_confused_with_an_outer():
    assert_same(nd.grad(lambda x: x * nd.grad(lambda y: x + y)(x))(1.0), 1.0)
    assert_same(nd.grad(lambda x: x * nd.grad(lambda y: x * y)(2.0))(3.0), 6.0)


def test_only_the_argument_counts_and_it_does_not_change():
    x = nd.array([1.0, 2])

    def function(y):
        y *= x
        return y.sum()

    assert_same([nd.grad(function)(x), x], [floats(1, 2), floats(1, 2)])


def test_gradients_have_memory_of_their_own():
    first, second = nd.grad(lambda a, b: (a + b).sum(), (0, 1))(nd.ones(2), nd.ones(2))
    first += 1
    assert_same([first, second], [floats(2, 2), floats(1, 1)])


def test_a_recording_follows_a_gradient():
    x = leaf([1, 2])
    with record():
        penalty = (nd.grad(lambda x: (x**3).sum())(x) ** 2).sum()
    penalty.backward()
    assert_same(x.grad, floats(36, 288))


def test_a_loop_of_descent_steps_can_be_differentiated():
    def final(rate):
        slope = nd.grad(lambda w: w * w)
        return nd.foreach(lambda _, w: (None, w - rate * slope(w)), nd.ones(3), 1.0)[1]

    assert_same(nd.value_and_grad(final)(0.25), (0.5**3, -6 * 0.5**2))


@cpu_only
def test_statistics_that_the_function_updates_keep_no_history():
    running = nd.zeros(10_000)

    def loss(w):
        h = nd.tanh(w)
        running[...] = 0.9 * running + 0.1 * h * h
        return h.sum()

    def in_use_after(calls):
        for _ in range(calls):
            nd.grad(loss)(nd.ones(10_000))
        nd.configure()
        return memory_stats().in_use

    assert in_use_after(2) >= in_use_after(20)
    with record():
        nd.push(lambda buffer: None, reads=[running])


@cpu_only
def test_a_loop_variable_that_never_changes_is_saved_once():
    def step(i, state, w):
        return None, (i + 1, nd.tanh(state @ w.T), w)

    w = nd.eye(100)
    w.attach_grad()
    before = memory_stats().in_use
    with record():
        _, (_, state, _) = nd.while_loop(lambda i, *_: i < 50, step, (0, nd.ones(100), w))
    state.wait_to_read()
    assert memory_stats().in_use - before < 10 * 8 * w.size


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: nd.grad(lambda x: x)(nd.ones(2)), r"scalar, got shape \(2,\)"),
        (lambda: nd.grad(lambda x: (x, x))(1.0), "has_aux=True"),
        (lambda: nd.grad(lambda x: x, has_aux=True)(1.0), "must return a pair"),
        (lambda: nd.grad(lambda x: x * 1.0)(1), "argument 0 must hold real floats"),
        (lambda: nd.grad(lambda x: x)({"a": "text"}), r"argument 0\['a'\] must be an array"),
        (lambda: nd.grad(lambda x: x, 1)(1.0), "1 positional"),
        (lambda: nd.grad(3), "must be a function"),
    ],
)
def test_misuse_is_refused(misuse, message):
    with pytest.raises(TypeError, match=message):
        misuse()
    assert not nd.autograd.is_recording()

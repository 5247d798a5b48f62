"""`compile`: what is captured and when, and that it means what the plain function means."""

import functools
import gc
import threading
import weakref

import numpy as np
import pytest

import ndflow as nd
from tests.helpers import DEADLINE, assert_same, fail, masked, notes, this_line

pytestmark = pytest.mark.usefixtures("device")

SCALE = 2


def counted(function):
    """Return the function compiled, and a list that grows at each capture."""
    captures = []

    def counting(*arguments, **named):
        captures.append(None)
        return function(*arguments, **named)

    return nd.compile(counting), captures


def test_arguments_and_results_may_be_nested():
    @nd.compile
    def function(pair, *, table):
        return {"sum": pair[0] + table["x"][0], "rest": (pair[1], None)}, "text"

    result, text = function((nd.ones(2), np.arange(2)), table={"x": [nd.ones(2)]})
    assert_same(result, {"sum": np.full(2, 2.0), "rest": (np.arange(2), None)})
    assert text == "text"


def test_floats_are_weak_inputs_and_other_numbers_are_static():
    function, captures = counted(lambda x, factor: x * factor)
    x = nd.ones(2, "float32")
    for factor in 0.5, 2.5:
        assert_same(function(x, factor), np.full(2, factor, "float32"))
    assert len(captures) == 1
    for factor in 1, True, 2, 1:
        assert_same(function(x, factor), np.full(2, factor, "float32"))
    assert len(captures) == 4
    for other in np.ones(3, "float32"), np.ones(2):
        assert_same(function(other, 0.5), other * 0.5)
    assert len(captures) == 6


def test_it_returns_at_once_and_takes_unknown_shapes(gate):
    function, captures = counted(lambda x: nd.cond(x.sum() > 2, lambda: x[x > 1], lambda: -x))
    results = [function(masked(gate.hold(host))) for host in ([1, 2, 3], [1])]
    assert not any(result.is_ready() for result in results)
    gate.open()
    assert_same(results, [np.array([2, 3]), np.array([-1])])
    assert len(captures) == 1


def test_an_optimiser_step_writes_to_arguments_and_closures(any_engine):
    velocity, rate = nd.zeros(2), nd.array(0.25)

    @nd.compile
    def step(w):
        velocity[...] = 0.5 * velocity + nd.grad(lambda w: (w * w).sum())(w)
        w -= rate * velocity

    w = nd.array([4.0, 8])
    step(w)
    rate[...] = 0.125  # A later write to a closure is seen.
    step(w)
    assert_same([w, velocity], [np.array([1.0, 2]), np.array([8.0, 16])])


def test_a_step_reads_the_gradients_of_its_arguments():
    @nd.compile
    def step(weights):
        for w in weights:
            if w.grad is not None:
                w -= 0.5 * w.grad

    weights = [nd.ones(1), nd.ones(1)]
    step(weights)
    weights[1].attach_grad()
    weights[1].grad[:] = 4
    step(weights)
    assert_same(weights, [np.ones(1), -np.ones(1)])
    assert step.graph(weights).inputs == ["weights[0]", "weights[1]", "weights[1].grad"]
    assert nd.compile(lambda w: -w).graph(weights[1]).inputs == ["w"]


def test_a_write_in_a_branch_spares_what_a_gradient_needs():
    def function(x):
        h = x * 1
        y = nd.sin(h)
        nd.cond(x[0] > 0, lambda: h.__imul__(0), lambda: h)
        return y.sum()

    assert_same(nd.grad(nd.compile(function))(nd.ones(1)), np.cos([1.0]))


def test_rebinding_an_array_in_the_function_is_refused_and_undone():
    w = nd.ones(1)

    def rebind():
        nonlocal w
        w = w - 1

    with pytest.raises(TypeError, match="rebinds `w`"):
        nd.compile(rebind)()
    assert_same(w, np.ones(1))
    with pytest.raises(TypeError, match="changes a list or dict"):
        nd.compile(lambda table: table.update(w=table["w"] - 1))({"w": w})


def test_rebinding_an_attribute_or_an_item_is_refused_and_undone():
    class Model:
        def __init__(self):
            self.w, self.layers = nd.ones(1), [{"w": nd.ones(1)}]

        @nd.compile
        def step(self):
            self.w = self.w * 2

    def step_layer():
        model.layers[0]["w"] = model.layers[0]["w"] * 2

    model = Model()
    for function, name in (model.step, r"\.w"), (nd.compile(step_layer), r"\['w'\]"):
        with pytest.raises(TypeError, match=f"rebinds `{name}`"):
            function()
    assert_same([model.w, model.layers[0]["w"]], [np.ones(1)] * 2)


def test_a_paused_update_works_under_a_recording():
    @nd.compile
    def update(w):
        with nd.autograd.pause():
            w -= 0.5 * w

    w = nd.ones(1)
    w.attach_grad()
    with nd.autograd.record():
        update(w)
        y = w * w
        with pytest.raises(RuntimeError, match="attached cannot be written"):
            nd.compile(lambda w: w.__imul__(2))(w)
    y.backward()
    assert_same([w, w.grad], [np.full(1, 0.5), np.ones(1)])


def test_the_names_of_a_function_argument_count_too():
    def scaled(x):
        return x * factor

    def apply(function, x):
        return function(x)

    direct, curried = nd.compile(apply), nd.compile(functools.partial(apply, scaled))
    for factor in 2, 3:
        assert_same([direct(scaled, nd.array(1)), curried(nd.array(1))], [factor] * 2)


def test_a_result_is_an_argument_itself_or_has_memory_of_its_own():
    x = nd.zeros(2)
    same, first, second = nd.compile(lambda x: (x, x[:], x[:]))(x)
    assert same is x
    first += 1
    assert_same([x, first, second], [np.zeros(2), np.ones(2), np.zeros(2)])


@pytest.mark.parametrize(
    "pick",
    [
        lambda x: (x, x),
        lambda x: (x[1:], x[:-1]),
        lambda x: (x[:2], x[2:]),
        lambda x: (x.T, x.T),
        lambda x: (x[:, ::2], x[:, 1::2]),
    ],
)
def test_arguments_that_share_memory_behave_as_in_python(pick):
    def function(a, b, whole):
        a += 1
        a.reshape(-1)[0] = -1
        b *= 2
        return a + b + whole.sum()

    host = np.arange(16.0).reshape(4, 4)
    x = nd.array(host)
    closing = nd.compile(lambda a, b: function(a, b, x))
    for compiled in closing, lambda a, b: nd.compile(function)(a, b, x):
        assert_same([compiled(*pick(x)), x], [function(*pick(host), host), host])


def test_rebinding_a_name_captures_again(monkeypatch):
    w = nd.array(1)
    function, captures = counted(lambda: w * SCALE)
    results = [function(), function()]
    w = nd.array(5)
    results.append(function())
    monkeypatch.setitem(globals(), "SCALE", 3)
    assert_same([*results, function()], [2, 2, 10, 15])
    assert len(captures) == 3


def test_the_cache_is_bounded_and_goes_with_the_function():
    function, captures = counted(lambda x, n: x + n)
    for n in *range(65), 64, 0:
        assert_same(function(nd.array(1), n), n + 1)
    assert len(captures) == 66
    reference = weakref.ref(function)
    del function
    gc.collect()
    assert reference() is None


def test_four_threads_make_the_first_call(device):
    inside, results = threading.Barrier(4), {}

    @nd.compile
    def function(x):
        inside.wait(DEADLINE)
        return nd.foreach(lambda row, total: (None, total + row), x, 0)[1]

    def call(n):
        results[n] = function(nd.full(3, n, device=device))

    threads = [threading.Thread(target=call, args=[n]) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(DEADLINE)
    assert_same([results[n] for n in range(4)], [0, 3, 6, 9])


def test_each_call_draws_what_the_plain_function_draws():
    def draw():
        return nd.random.normal(size=2) + nd.random.uniform(size=2)

    runs = []
    for function in draw, nd.compile(draw):
        nd.random.seed(1)
        runs.append([function().tolist() for _ in range(3)])
    assert runs[0] == runs[1]
    assert runs[0][0] != runs[0][1]


def test_it_works_as_a_method_and_inside_captured_code():
    class Model:
        def __init__(self, w):
            self.w = nd.array(w)

        @nd.compile
        def apply(self, x):
            return x * self.w

    double, triple = Model(2), Model(3)
    rows, _ = nd.foreach(lambda x, _: (double.apply(x), None), nd.arange(3), None)
    assert_same([double.apply(rows), triple.apply(rows)], [np.arange(3) * 4, np.arange(3) * 6])


def test_a_failure_names_its_line_and_fails_the_results():
    function = nd.compile(lambda x, i: x[i] + 1)
    line = this_line(-1)
    with pytest.raises(IndexError) as caught:
        function(nd.ones(2), nd.array(5)).wait_to_read(DEADLINE)
    assert line in notes(caught)
    with pytest.raises(KeyError):
        function(fail([1.0, 2]), nd.array(0)).wait_to_read(DEADLINE)
    assert_same(function(nd.ones(2), nd.array(1)), 2.0)


@pytest.mark.parametrize(
    ("function", "argument", "error", "message"),
    [
        (lambda x: x if x > 0 else -x, 1.0, TypeError, "nd.cond"),
        (lambda x: x, {1}, TypeError, "neither an array nor hashable"),
        (lambda x: object(), 1.0, TypeError, "result must be an array"),
        (lambda x: x.__iadd__(1), np.ones(2), ValueError, "NumPy arrays passed to a compiled"),
        (lambda x: nd.push(print), 1.0, RuntimeError, "register_op"),
    ],
)
def test_misuse_is_refused(function, argument, error, message):
    with pytest.raises(error, match=message):
        nd.compile(function)(argument)


def test_reading_an_outside_array_in_python_is_refused():
    flag = nd.array(True)
    with pytest.raises(RuntimeError, match="frozen at capture"):
        nd.compile(lambda x: x if flag else -x)(1.0)


def test_a_gradient_that_is_attached_again_is_followed():
    weights = [nd.array([1.0, 2.0])]
    read = nd.compile(lambda: weights[0].grad + 0)
    for scale in 3.0, 5.0:
        weights[0].attach_grad()
        with nd.autograd.record():
            loss = (scale * weights[0]).sum()
        loss.backward()
        assert_same(read(), np.full(2, scale))

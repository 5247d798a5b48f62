import threading

import numpy as np
import pytest

import ndflow as nd
from ndflow.ops.inference import default_storage, same_type
from tests.helpers import DEADLINE, assert_same, cpu_only, masked, notes

pytestmark = pytest.mark.usefixtures("device")

F4, F8 = np.dtype("f4"), np.dtype("f8")


def like_input(inputs, outputs, **attributes):
    return inputs, [inputs[0]] * len(outputs)


def test_without_a_shape_rule_the_shape_is_dynamic(any_engine, gate):
    tile = nd.register_op("tile", lambda x, reps: np.tile(x, reps))
    reps = [2, 1]
    tiled = tile(gate.hold(np.arange(2, dtype="f4")), reps=reps)
    reps[0] = 9
    following = [(tiled + 1)[1], tiled.T, tiled.sum(), tiled[0, 1], tiled.reshape(-1)]
    assert [array.known_shape for array in (tiled, *following)] == [None] * 3 + [(), None, (None,)]
    gate.open()
    host = np.array([[0, 1], [0, 1]], "f4")
    assert_same(following, [host[1] + 1, host.T, host.sum(), host[0, 1], host.ravel()])


def test_a_write_that_depends_on_an_unknown_rank_is_refused():
    x = nd.register_op("copy", np.copy)(nd.zeros((2, 2)))
    with pytest.raises(ValueError, match="rank of x is unknown"):
        x[0][0] = 1
    x[0, ...][0] = 1
    assert x.tolist() == [[1, 0], [0, 0]]


def test_rules_give_shapes_and_dtypes_at_the_call():
    split = nd.register_op(
        "frexp",
        np.frexp,
        num_outputs=2,
        infer_shape=like_input,
        infer_dtype=lambda inputs, outputs: (inputs, [inputs[0], "intc"]),
    )
    results = split(masked(np.array([[8.0, 3.0]])))
    assert [(r.known_shape, r.dtype) for r in results] == [((None, 2), F8), ((None, 2), np.intc)]
    assert_same(results, np.frexp([[8.0, 3.0]]))


def test_the_default_rules():
    assert same_type([None, F4], [None]) == ([F4, F4], [F4])
    assert same_type([None], [F8, None]) == ([F8], [F8, F8])
    assert same_type([None], [None]) == ([None], [None])
    assert default_storage([None, "csr"], [None]) == (["default", "csr"], ["default"])


@cpu_only
def test_compute_runs_on_a_worker_and_shares_no_memory():
    kept, threads = np.ones(2), []

    def compute(x):
        threads.append((threading.current_thread() is threading.main_thread(), x.flags.writeable))
        return kept

    result = nd.register_op("kept", compute)(nd.ones(2))
    result += 1
    assert (result.tolist(), kept.tolist(), threads) == ([2, 2], [1, 1], [(False, False)])


def test_an_op_may_use_ndflow_and_run_in_a_loop(any_engine):
    total = nd.register_op("total", lambda x: (nd.ones(100_000) * x.item()).sum().asnumpy())
    outputs, _ = nd.foreach(lambda x, states: (total(x), states), nd.arange(3.0), None)
    assert outputs.tolist() == [0, 100_000, 200_000]


@pytest.mark.parametrize(
    ("options", "inputs", "expected", "message"),
    [
        ({}, ["f4", "f8"], TypeError, "same dtype, got float32 and float64"),
        ({}, [], TypeError, "dtype of a result is unknown"),
        ({"infer_shape": lambda i, o: [(2,)]}, ["f4"], TypeError, r"return \(inputs, outputs\)"),
        ({"infer_shape": lambda i, o: ([(3,)], o)}, ["f4"], ValueError, r"\(3,\) as input 0"),
        ({"infer_stype": lambda i, o: (i, ["coo"])}, ["f4"], ValueError, "'coo'; choose"),
    ],
)
def test_a_rule_that_fails_raises_at_the_call(options, inputs, expected, message):
    op = nd.register_op("mine", np.add, **options)
    with pytest.raises(expected, match=f"mine: .*{message}"):
        op(*[nd.ones(2, dtype) for dtype in inputs])


@pytest.mark.parametrize(
    ("compute", "expected", "message"),
    [
        (lambda x: x[:1], ValueError, r"returned shape \(1,\), but infer_shape gave \(2,\)"),
        (lambda x: x > 0, TypeError, "returned bool where float64 was inferred"),
        (lambda x: (x, x), ValueError, "must return 1 result"),
        (lambda x: nd.random.rand(2), RuntimeError, "pass it a random array"),
    ],
)
def test_a_wrong_result_is_raised_at_the_read(compute, expected, message):
    result = nd.register_op("mine", compute, infer_shape=like_input)(nd.ones(2))
    with pytest.raises(expected, match=message) as caught:
        result.wait_to_read(DEADLINE)
    assert "'mine'" in notes(caught)


@cpu_only
def test_the_inputs_are_read_only():
    with pytest.raises(ValueError, match="read-only"):
        nd.register_op("mine", lambda x: x.fill(0))(nd.ones(2)).wait_to_read(DEADLINE)


def test_a_gradient_gets_the_output_the_inputs_and_the_attributes(gate):
    scaled = nd.register_op(
        "scaled",
        lambda x, w, power: w * x**power,
        gradient=lambda g, y, x, w, power: (g * power * y / x, None),
    )
    first = nd.grad(lambda x, w: scaled(x, w, power=3).sum(), (0, 1))
    x, w = gate.hold([2.0]), nd.array([5.0])
    results = [*first(x, w), nd.grad(lambda x: first(x, w)[0].sum())(x)]
    gate.open()
    assert [result.tolist() for result in results] == [[60], [0], [60]]


def test_with_several_outputs_a_gradient_gets_tuples():
    both = nd.register_op(
        "both",
        lambda x: (np.sin(x), np.cos(x)),
        num_outputs=2,
        gradient=lambda g, y, x: (g[0] * y[1] - g[1] * y[0],),
    )
    assert_same(nd.grad(lambda x: both(x)[1].sum())(nd.ones(2)), -np.sin([1.0, 1]), rtol=1e-15)


@pytest.mark.parametrize(
    ("gradient", "expected", "message"),
    [
        (lambda g, y, x: g, TypeError, "must return a tuple of 1, .* got NDArray"),
        (lambda g, y, x: (g, g), TypeError, "must return a tuple of 1, .* got 2"),
        (lambda g, y, x: ("g",), TypeError, "for input 0 must be an array or None, got str"),
        (lambda g, y, x: (g * 1j,), TypeError, "for input 0 must be real"),
        (lambda g, y, x: (g.sum(),), ValueError, r"for input 0 has shape \(\), but .* \(2,\)"),
        (lambda g, y, x: (masked(g)[:1],), ValueError, r"for input 0 has shape \(1,\)"),
    ],
)
def test_a_malformed_gradient_is_an_error(gradient, expected, message):
    op = nd.register_op("mine", np.copy, infer_shape=like_input, gradient=gradient)
    with pytest.raises(expected, match=f"the gradient of mine {message}"):
        nd.grad(lambda x: op(x).sum())(nd.ones(2)).wait_to_read(DEADLINE)

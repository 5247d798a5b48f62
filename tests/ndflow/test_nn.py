import numpy as np
import pytest

import ndflow as nd
from tests.helpers import assert_same, masked

special = pytest.importorskip("scipy.special")  # A GPU's machine may lack it.
pytestmark = pytest.mark.usefixtures("device")

ORACLES = {
    "elu": lambda x: np.where(x > 0, x, np.exp(x) - 1),
    "leaky_relu": lambda x: np.maximum(x, x / 100),
    "silu": lambda x: x * special.expit(x),
    "softplus": lambda x: np.logaddexp(0, x),
    "gelu": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "layer_norm": lambda x: (x - x.mean(-1)[:, None]) / np.sqrt(x.var(-1)[:, None] + 1e-5),
    "log_softmax": lambda x: special.log_softmax(x, -1),
    "relu": lambda x: x * (x > 0),
    "sigmoid": special.expit,
    "softmax": lambda x: special.softmax(x, -1),
}
POINT = np.array([[-2.0, 0.3, 0.3, 4], [0.1, -0.2, 0.4, 0.2]])
WEIGHTS = np.cos(np.arange(8.0)).reshape(2, 4)

every_function = pytest.mark.parametrize("name", ORACLES)


@every_function
def test_values_and_gradients(name):
    function, oracle = getattr(nd.nn, name), ORACLES[name]
    steps = 1e-6 * np.eye(8).reshape(8, 2, 4)
    slopes = [((oracle(POINT + h) - oracle(POINT - h)) * WEIGHTS).sum() / 2e-6 for h in steps]
    assert_same(function(POINT), oracle(POINT), rtol=1e-14)
    assert_same(function(POINT.astype("f4")), oracle(POINT).astype("f4"), rtol=1e-6)
    gradient = nd.grad(lambda x: (function(x) * WEIGHTS).sum())(nd.array(POINT))
    assert_same(gradient, np.reshape(slopes, (2, 4)), rtol=1e-8)


@every_function
@pytest.mark.parametrize(("dtype", "size"), [("f2", 1e4), ("f4", 1e30), ("f8", 1e300)])
def test_large_inputs_overflow_nothing(name, dtype, size):
    function, x = getattr(nd.nn, name), np.array([-size, size], dtype)
    value, slope = {
        "elu": ([-1, x[1]], [0, 2]),
        "leaky_relu": ([0.01 * x[0], x[1]], [0.01, 2]),
        "silu": ([0, x[1]], [0, 2]),
        "softplus": ([0, x[1]], [0, 2]),
        "gelu": ([0, x[1]], [0, 2]),
        "layer_norm": ([-1, 1], [0, 0]),
        "log_softmax": ([2 * x[0], 0], [1, -1]),
        "relu": ([0, x[1]], [0, 2]),
        "sigmoid": ([0, 1], [0, 0]),
        "softmax": ([0, 1], [0, 0]),
    }[name]
    assert_same(function(x), np.array(value, dtype))
    gradient = nd.grad(lambda x: (function(x) * np.array([1, 2], dtype)).sum())(nd.array(x))
    assert_same(gradient, np.array(slope, dtype))


@every_function
def test_an_unknown_or_empty_axis_causes_no_wait(name, gate):
    function = getattr(nd.nn, name)
    results = [function(masked(gate.hold(x)).T) for x in (POINT.T, np.ones((0, 2)))]
    gate.open()
    assert_same(results, [ORACLES[name](POINT), np.ones((2, 0))], rtol=1e-14)


@every_function
def test_integers_are_taken_and_complex_numbers_refused(name):
    function, x = getattr(nd.nn, name), np.array([[1, -3, 2]])
    assert_same(function(x), ORACLES[name](x), rtol=1e-14)
    with pytest.raises(TypeError, match=f"{name}: expected real numbers"):
        function(x * 1j)


def test_derivatives_at_zero():
    zero, slope = nd.array(0.0), nd.grad(nd.nn.sigmoid)
    assert [float(nd.grad(f)(zero)) for f in (nd.nn.relu, nd.nn.gelu)] == [0, 0.5]
    assert [float(f(zero)) for f in (slope, nd.grad(slope))] == [0.25, 0]


def test_the_tails_keep_their_digits_and_nan_passes():
    assert float(nd.nn.sigmoid(-100.0)) == pytest.approx(np.exp(-100), rel=1e-14, abs=0)
    assert_same(nd.nn.relu([np.nan, -np.inf]), np.array([np.nan, 0]))
    assert_same(nd.nn.gelu([-np.inf, np.inf]), np.array([0, np.inf]))


def test_an_element_masked_with_infinity_gets_no_weight_and_no_gradient():
    x = nd.array([[0.0], [-np.inf], [0]])
    assert nd.nn.softmax(x, axis=0).tolist() == [[0.5], [0], [0.5]]
    assert nd.grad(lambda x: nd.nn.softmax(x, 0)[0, 0])(x).tolist() == [[0.25], [0], [-0.25]]


def test_layer_norm_takes_a_weight_a_bias_and_an_axis():
    weight, bias = np.array([[2.0, 3]]), np.array([[5.0, 7]])
    wanted = (POINT.T - POINT.mean(1)) / np.sqrt(POINT.var(1) + 0.5) * weight + bias
    assert_same(nd.nn.layer_norm(POINT.T, weight, bias, axis=0, eps=0.5), wanted, rtol=1e-14)


def test_a_vector_of_weights_lies_along_the_normalised_axis():
    x, weight, bias = np.arange(6.0).reshape(2, 3) ** 2, np.array([1.0, 10]), np.array([3.0, 4])
    wanted = nd.nn.layer_norm(x.T, weight, bias).asnumpy().T
    assert_same(nd.nn.layer_norm(x, weight, bias, axis=0), wanted, 1e-12)


def test_the_gradient_of_gelu_does_not_hide_a_nan():
    assert_same(nd.grad(nd.nn.gelu)(np.nan), np.nan)

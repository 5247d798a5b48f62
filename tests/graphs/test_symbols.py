"""Making symbols and graphs, and calling them."""

import warnings

import numpy as np
import pytest

import ndflow as nd
from tests.helpers import assert_same, masked, notes, this_line

HOST = np.arange(6.0).reshape(2, 3)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((3,), TypeError, "name must be a string"),
        (("",), ValueError, "must not be empty"),
        (("x", (2, -1)), ValueError, "symbol 'x': .*None means unknown"),
        (("x", (2.0,)), TypeError, "extent must be an integer"),
        (("x", (True,)), TypeError, "extent must be an integer"),
        (("x", "23"), TypeError, "extent must be an integer"),
        (("x", None, "text"), TypeError, "symbol 'x': .*not understood"),
        (("x", None, str), TypeError, "bools and numbers"),
        (("x", None, None, "dense"), ValueError, "'default', 'csr' or 'row_sparse'"),
        (("x", (3,), None, "csr"), ValueError, "two axes"),
    ],
)
def test_a_bad_symbol_is_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        nd.symbol(*arguments)


def test_a_symbol_shows_what_is_known():
    x = nd.symbol("x", [None, np.int64(3)], "f4")
    assert (x.known_shape, x.dtype, x.stype) == ((None, 3), np.float32, None)
    assert nd.symbol("x", 3).known_shape == (3,)
    assert nd.symbol("x", stype="csr").known_shape == (None, None)
    with pytest.raises(RuntimeError, match="has a value only inside"):
        x.asnumpy()


def test_outputs_must_be_symbols():
    x = nd.symbol("x")
    for outputs, found in [(nd.ones(2), "an array that no"), ([x, 1], "int"), ([[x]], "list")]:
        with pytest.raises(TypeError, match=f"computed from nd.symbol, got {found}"):
            nd.Graph(outputs)
    with pytest.raises(ValueError, match="at least one"):
        nd.Graph([])
    with pytest.raises(TypeError, match=r"computed from nd\.symbol"):
        nd.foreach(lambda row, state: (nd.Graph(row), state), nd.ones(2), None)
    with pytest.raises(ValueError, match="two different symbols are named 'x'"):
        nd.Graph(x + nd.symbol("x"))


def test_a_call_returns_a_list():
    w, x, _ = nd.symbol("w"), nd.symbol("self"), nd.symbol("unused")
    graph = nd.Graph(x @ w)
    assert graph.inputs == ["w", "self"]
    assert_same(graph(self=HOST, w=nd.ones(3)), [HOST.sum(1)])
    assert_same(nd.Graph((x.sum(), -x))(self=[1, 2]), [np.int64(3), np.array([-1, -2])])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({}, r"the inputs \['x'\] are missing"),
        ({"x": HOST, "y": HOST}, r"\['y'\] are not among the inputs, \['x'\]"),
        ({"x": HOST.T}, r"input 'x' must have shape \(None, 3\), got \(3, 2\)"),
        ({"x": HOST[0]}, r"must have shape \(None, 3\), got \(3,\)"),
        ({"x": HOST.astype("f4")}, "must have dtype float64, got float32"),
        ({"x": [[1j, 2, 3]]}, "must have dtype float64, got complex128"),
        ({"x": None}, "input 'x': .*bools and numbers"),
    ],
)
def test_a_bad_call_is_refused(arrays, message):
    with pytest.raises(TypeError, match=message):
        nd.Graph(nd.symbol("x", (None, 3), float) + 1)(**arrays)


def test_position_storage_and_device_are_checked_too():
    graph = nd.Graph(-nd.symbol("x", stype="default"))
    with pytest.raises(TypeError, match="by name"):
        graph(HOST)
    with pytest.raises(TypeError, match="storage type default, got csr"):
        graph(x=nd.array(HOST).tostype("csr"))
    with pytest.raises(TypeError, match="to_device"):
        graph(x=nd.ones(2, device=nd.cpu(1)))


def test_an_op_that_refuses_its_inputs_names_its_line():
    product, line = nd.symbol("x") @ nd.symbol("w"), this_line()
    with pytest.raises(ValueError, match="not aligned") as caught:
        nd.Graph(product)(x=HOST, w=HOST)
    assert f"'matmul' at {line}" in notes(caught)


def test_python_numbers_take_the_dtype_of_their_input():
    graph = nd.Graph(nd.symbol("x", dtype="f4") * nd.symbol("n", dtype="u1"))
    assert_same(graph(x=[1, 2.5], n=2), [np.array([2, 5], "f4")])
    with pytest.raises(OverflowError, match="input 'n'"):
        graph(x=1, n=300)
    with pytest.raises(TypeError, match="uint8, got float64"):
        graph(x=1, n=1.5)


def test_a_shape_that_depends_on_data_is_checked_without_waiting(gate):
    graph = nd.Graph(nd.symbol("x", (2, 3))[1])
    source = gate.hold(HOST)
    (right,), (wrong,) = graph(x=masked(source)), graph(x=masked(nd.concat([source, source])))
    gate.open()
    assert_same(right, HOST[1])
    with pytest.raises(ValueError, match=r"input 'x' must have shape \(2, 3\), got \(4, 3\)"):
        wrong.wait_to_read()


def test_results_have_memory_of_their_own():
    x, bound = nd.symbol("x"), nd.array(HOST)
    doubled = x * 2
    chosen = nd.cond(x.sum() > 0, lambda: bound, lambda: x)
    outputs = [x, x.T, doubled, doubled, doubled[0], nd.broadcast_to(x, (2, 2, 3)), chosen]
    argument = nd.array(HOST)
    results = nd.Graph(outputs)(x=argument)
    for result in results:
        result += 1
    expected = [HOST, HOST.T, HOST * 2, HOST * 2, HOST[0] * 2, np.stack([HOST, HOST]), HOST]
    assert_same(results, [x + 1 for x in expected])
    assert_same([argument, bound], [HOST, HOST])


@pytest.mark.parametrize("shape", [None, (3, 2)])
def test_writes_to_a_symbol_never_reach_the_caller(shape):
    x, y = nd.symbol("x", shape), nd.symbol("y", shape)
    before = x + 0
    x[0] = -1

    def accumulate(row, state):
        y[1, ...] += row
        return None, state

    nd.foreach(accumulate, x, None)
    argument = nd.array(HOST)
    results = nd.Graph([before, x, y])(x=argument.T, y=argument.T)
    assert_same(
        results,
        [HOST.T, np.array([[-1.0, -1], [1, 4], [2, 5]]), np.array([[0.0, 3], [3, 12], [2, 5]])],
    )
    assert_same(argument, HOST)


def test_a_symbol_that_is_written_may_turn_out_sparse():
    x = nd.symbol("x")
    x[...] *= 2
    x[0, 1:] = 7
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", nd.sparse.FallbackWarning)
        (result,) = nd.Graph(x)(x=nd.array(HOST).tostype("csr"))
    assert result.stype == "csr"
    assert_same(result, np.array([[0.0, 7, 7], [6, 8, 10]]))


def test_a_compiled_function_writes_to_its_arguments():
    @nd.compile
    def step(w, rate):
        w[0] -= rate * w[1]
        return w.sum()

    graph = step.graph(nd.zeros((3, 2), "f4"), 0.1)
    base, expected = nd.array(HOST, "f4"), HOST.astype("f4")
    expected[:, 0] -= 2 * expected[:, 1]
    assert_same(graph(w=base.T, rate=2), [expected.sum()])
    assert_same(base, expected)
    with pytest.raises(ValueError, match="writes to input 'w'"):
        graph(w=expected.T, rate=0.5)


def test_bound_arrays_are_read_at_each_call_and_never_written():
    bound, x = nd.ones(2), nd.symbol("x")
    graph = nd.Graph(x + bound)
    bound *= 5
    assert_same(graph(x=1), [np.full(2, 6.0)])
    with pytest.raises(TypeError, match="a symbol has no value to write to an array"):
        bound += x


def test_an_array_like_a_symbol_is_a_symbol():
    x = nd.symbol("x", (2, 3), float, "default")
    results = [nd.zeros_like(x), nd.empty_like(x)]
    for result in results:
        result[...] = x[0]
    assert_same(nd.Graph(results)(x=HOST), [HOST[[0, 0]]] * 2)


def test_what_needs_more_of_a_symbol_says_so():
    x = nd.symbol("x")
    for function, message in [
        (lambda: x.shape, "give nd.symbol a shape"),
        (lambda: x.ndim, "give nd.symbol a shape"),
        (lambda: len(nd.symbol("x", (None,))), "use x.shape"),
        (lambda: nd.ones(3)[x], "give nd.symbol a dtype"),
        (lambda: nd.linspace(0, x), "pass dtype="),
    ]:
        with pytest.raises(TypeError, match=message):
            function()


def test_each_call_draws_anew():
    graph = nd.Graph(nd.random.normal(nd.symbol("mean")))
    assert graph(mean=0.0)[0].item() != graph(mean=0.0)[0].item()


def test_a_call_is_recorded():
    x, w = nd.symbol("x"), nd.symbol("w", (3,))
    w *= 2
    graph = nd.Graph(nd.foreach(lambda row, total: (None, total + row @ (w * w)), x, 0.0)[1])
    weights = nd.ones(3)
    weights.attach_grad()
    with nd.autograd.record():
        (total,) = graph(x=HOST, w=masked(weights))
    total.backward()
    assert_same(weights.grad, 8 * HOST.sum(0))
    assert_same(nd.grad(lambda x: graph(x=x, w=weights)[0])(nd.array(HOST)), np.full((2, 3), 4.0))


def test_a_graph_is_called_in_loops_and_on_symbols():
    state = nd.symbol("state")
    state += nd.symbol("row") * nd.symbol("count", (), "f8") + nd.ones(3)
    cell = nd.Graph(state)

    def run(data):
        def body(row, states):
            return None, [cell(state=states[0], row=row, count=states[1])[0], states[1] + 1]

        return nd.foreach(body, data, [nd.zeros(3), 1])[1][0]

    expected = HOST[0] + 2 * HOST[1] + 2
    assert_same(run(nd.array(HOST)), expected)
    assert_same(nd.compile(run)(nd.array(HOST)), expected)
    assert_same(nd.Graph(run(nd.symbol("data")))(data=HOST), [expected])


def test_a_long_chain_needs_no_recursion():
    y = nd.symbol("x")
    for _ in range(1500):
        y = -y
    graph = nd.Graph(y)
    assert_same(graph(x=HOST), [HOST])
    assert graph.infer_shape(x=(2, 3))[1] == [(2, 3)]


def _average(x):
    return nd.foreach(lambda row, mean: (None, mean * 0.9 + row.sum()), x, 0.0)[1]


def _filled(x):
    x = x.copy()
    x[0, 1:] = 7
    x *= 2
    return x


FUNCTIONS = [
    _average,
    _filled,
    nd.zeros_like,
    nd.ones_like,
    lambda x: nd.empty_like(x) > nd.inf,
    lambda x: nd.full_like(x, 3),
    lambda x: x**0.5,
    lambda x: x**2.0,
    lambda x: 2**x,
    lambda x: nd.clip(x, 1, 4),
    lambda x: nd.clip(x, None, 4.5),
    lambda x: nd.where(x > 2, x, 0),
    lambda x: nd.where(x > 2, 1, 0.5),
    lambda x: nd.asarray(x, "f8"),
    lambda x: nd.array([x, x]),
    lambda x: x.astype(float, copy=False),
    lambda x: x[x > 2],
    lambda x: x[nd.argmax(x[:, 0])],
    lambda x: x[1, 2] + x[::-1, None],
    lambda x: x.mean(0) + x.std() + x.cumsum(1),
    lambda x: x.ravel(),
    lambda x: nd.count_nonzero(x),
    lambda x: nd.unique(x),
    lambda x: nd.argsort(x),
    lambda x: nd.round(x, 1),
    lambda x: nd.arange(nd.take(x.argsort(), 2)) * x[0, 1],
    lambda x: nd.arange(x.sum().astype("i1") + (x[0, 0] > 0)),
    lambda x: nd.full((2,), x.max()),
    lambda x: nd.linspace(x.min(), x.max(), 3, dtype="f8"),
    lambda x: nd.random.uniform(x, x),
    lambda x: nd.nn.sigmoid(x),
    lambda x: nd.nn.relu(x),
    lambda x: nd.nn.gelu(x),
    lambda x: nd.nn.softmax(x),
    lambda x: nd.nn.log_softmax(x),
    lambda x: nd.nn.layer_norm(x),
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_function_of_an_unknown_symbol_gives_what_it_gives_at_once(function):
    for shape in None, (2, 3):
        graph = nd.Graph(function(nd.symbol("x", shape)))
        for dtype in "f4", "i2":
            argument = nd.array(HOST, dtype)
            expected = function(argument).asnumpy()
            assert_same(graph(x=argument), [expected], rtol=1e-6)
            assert graph.infer_dtype(x=dtype)[1] == [expected.dtype]


def test_grad_refuses_a_function_that_closes_over_a_symbol():
    x = nd.symbol("x")
    with pytest.raises(TypeError, match="a symbol cannot be differentiated"):
        nd.grad(lambda w: (x @ w).sum())(nd.ones(3))

"""Inference over whole graphs: in both directions, through subgraphs, and only what is forced."""

import warnings

import numpy as np
import pytest

import ndflow as nd
from tests.helpers import assert_same, this_line


def symbols(names):
    return map(nd.symbol, names.split())


def dtypes(graph, **known):
    """As text, because None compares equal to float64."""
    inputs, outputs = graph.infer_dtype(**known)
    return " ".join(map(str, [*inputs.values(), "->", *outputs]))


def test_a_state_fixes_the_operands_of_its_next_value():
    x, w, data = nd.symbol("x", (None, 3)), *symbols("w data")
    _, state = nd.foreach(lambda row, state: (None, x @ w), data, nd.zeros((8, 5)))
    assert nd.Graph(state).infer_shape() == ({"x": (8, 3), "w": (3, 5), "data": None}, [(8, 5)])


def test_the_length_of_data_follows_from_the_other_data():
    a, b = symbols("a b")
    graph = nd.Graph(nd.foreach(lambda rows, _: (rows[0] @ rows[1], None), [a, b], None)[0])
    assert graph.infer_shape(a=(7, 2), b=(None, None, 4)) == (
        {"a": (7, 2), "b": (7, 2, 4)},
        [(7, 4)],
    )
    assert graph.infer_shape(a=(7, 2)) == ({"a": (7, 2), "b": None}, [None])


def test_what_uses_a_stack_tells_of_the_data():
    data = nd.symbol("data")
    rows, _ = nd.foreach(lambda row, _: (nd.tanh(row), None), data, None)
    assert nd.Graph(nd.stack([rows, nd.ones((4, 2))])).infer_shape()[0] == {"data": (4, 2)}


def test_a_branch_learns_dtype_storage_and_rank_from_the_other_but_no_extent():
    p, a, b = symbols("p a b")
    graph = nd.Graph(nd.cond(p, lambda: -a, lambda: b))
    assert dtypes(graph, b="f4") == "None float32 float32 -> float32"
    assert graph.infer_stype(b="csr") == ({"p": "default", "a": "csr", "b": "csr"}, ["csr"])
    assert graph.infer_shape(b=(2, 3)) == (
        {"p": None, "a": (None, None), "b": (2, 3)},
        [(None, None)],
    )
    assert graph.infer_shape(p=(None,), a=(4, 3), b=(2, 3)) == (
        {"p": (1,), "a": (4, 3), "b": (2, 3)},
        [(None, 3)],
    )


def test_a_mask_leaves_one_extent_unknown():
    x, mask = symbols("x mask")
    graph = nd.Graph(nd.boolean_mask(x, mask))
    assert graph.infer_shape(x=(5, 3)) == ({"x": (5, 3), "mask": (5,)}, [(None, 3)])
    assert graph.infer_shape(x=(None, 3), mask=4) == ({"x": (4, 3), "mask": (4,)}, [(None, 3)])
    assert dtypes(graph, x="f4") == "float32 None -> float32"
    assert nd.Graph(x[x > 0]).infer_shape(x=(5, 3))[1] == [(None,)]


def test_a_loop_variable_keeps_the_extents_that_every_step_keeps():
    cache, w = symbols("cache w")

    def step(cache):
        row = nd.tanh(cache[-1:] @ w)
        return row, nd.concat([cache, row])

    graph = nd.Graph(list(nd.while_loop(lambda cache: nd.extent(cache) < 5, step, cache)))
    assert graph.infer_shape(cache=(1, 3), w=(3, 3))[1] == [(None, None, 3), (None, 3)]
    assert graph.infer_shape(cache=(None, None), w=(3, 3))[0]["cache"] == (None, 3)
    h = nd.symbol("h")
    graph = nd.Graph(list(nd.while_loop(lambda h: h.sum() < 9, lambda h: (h, h * 2), h)))
    assert graph.infer_shape(h=(8, 5))[1] == [(None, 8, 5), (8, 5)]
    assert dtypes(graph, h="f4") == "float32 -> float32 float32"


def test_extents_are_not_equated_across_steps():
    v, other = symbols("v other")
    graph = nd.Graph(nd.while_loop(lambda v: v.sum() < 9, lambda v: (None, other), v)[1])
    assert graph.infer_shape(v=(2,)) == ({"v": (2,), "other": (None,)}, [(None,)])
    assert graph.infer_shape(v=(2,), other=(3,))[1] == [(None,)]
    assert dtypes(graph, other="i8") == "int64 int64 -> int64"


def test_a_stack_may_have_no_rows_to_take_a_dynamic_extent_from():
    x, mask = symbols("x mask")
    rows, _ = nd.while_loop(lambda v: v.sum() > 9, lambda v: (v, nd.boolean_mask(v, mask)), x)
    graph = nd.Graph(rows)
    assert graph(x=np.ones(3), mask=np.ones(3))[0].shape == (0, 0)
    assert graph.infer_shape(mask=(3,), x=(None,)) == ({"x": (3,), "mask": (3,)}, [(None, None)])


def test_a_branch_may_be_guarded_against_what_a_mask_gives():
    x, mask = nd.symbol("x", (5,)), nd.symbol("mask")
    kept = nd.boolean_mask(x, mask)
    total = nd.cond(nd.extent(kept) == 2, lambda: kept @ nd.ones(2), lambda: kept @ kept)
    assert nd.Graph([kept, total]).infer_shape()[1] == [(None,), ()]


def test_a_body_may_be_guarded_against_an_empty_start():
    v, w = symbols("v w")
    _, last = nd.while_loop(lambda v: nd.extent(v) > 0, lambda v: (None, v @ w), v)
    graph = nd.Graph(last)
    assert graph(v=np.ones(0), w=np.ones((2, 2)))[0].shape == (0,)
    assert graph.infer_shape(v=(0,), w=(2, 2))[1] == [(None,)]


def test_branches_may_need_different_extents_of_one_gradient():
    def loss(x):
        return nd.cond(x.sum() > 0, lambda: x[1:], lambda: -x).sum()

    graph = nd.compile(nd.grad(loss)).graph(nd.ones((3, 2)))
    assert graph.infer_shape() == ({"x": (3, 2)}, [(3, 2)])


def test_knowledge_crosses_nested_functions_both_ways():
    data, state, w, p = symbols("data state w p")

    def outer(block, state):
        def inner(row, state):
            return None, nd.cond(p, lambda: nd.stack([row @ w, state]).sum(0), lambda: state)

        return nd.foreach(inner, block, state)

    graph = nd.Graph(nd.foreach(outer, data, state)[1])
    inputs, outputs = graph.infer_shape(data=(2, 4, 3), state=(5,))
    assert (inputs["w"], outputs) == ((3, 5), [(5,)])
    assert graph.infer_shape(w=(3, 5), data=(None,) * 3) == (
        {"data": (None, None, 3), "state": (5,), "w": (3, 5), "p": None},
        [(5,)],
    )


def test_broadcasting_and_promotion_force_little():
    a, b = symbols("a b")
    graph = nd.Graph(a + b)
    assert graph.infer_shape(a=(2, 3)) == ({"a": (2, 3), "b": None}, [None])
    assert graph.infer_shape(a=(2, 1), b=(None, None))[1] == [(2, None)]
    assert dtypes(graph, a="f4") == "float32 None -> None"
    assert dtypes(graph, a="f4", b=None) == "float32 None -> None"
    assert dtypes(nd.Graph(a > b)) == "None None -> bool"
    assert dtypes(nd.Graph([a * 2, a * 0.5]), a="i1") == "int8 -> int8 float64"


def test_a_python_number_takes_the_dtype_that_the_body_gives_it():
    data = nd.symbol("data")
    graph = nd.Graph(nd.foreach(lambda x, mean: (None, mean * 0.9 + x), data, 0)[1])
    assert dtypes(graph) == "None -> None"
    assert dtypes(graph, data="f4") == "float32 -> float32"
    assert dtypes(graph, data="i8") == "int64 -> float64"


def test_an_op_without_rules_has_one_dtype_and_dense_storage():
    hypot = nd.register_op("plain_hypot", np.hypot)
    a, b, c = symbols("a b c")
    graph = nd.Graph(nd.cond(True, lambda: hypot(a, b), lambda: c))
    assert dtypes(graph) == "None None None -> None"
    for name in "abc":
        assert dtypes(graph, **{name: "f4"}) == "float32 float32 float32 -> float32"
    with pytest.raises(TypeError, match="same dtype, got float32 and float64"):
        graph.infer_dtype(a="f4", b="f8")
    assert graph.infer_stype(a="csr") == ({"a": "csr", "b": "default", "c": "default"}, ["default"])
    assert graph.infer_shape(a=(2,), b=(2,))[1] == [None]
    with pytest.raises(TypeError, match="conflict of storage types"):
        graph.infer_stype(c="csr")


def test_a_users_rules_run_backward():
    def same(inputs, outputs):
        known = inputs[0] or outputs[0]
        return [known], [known]

    op = nd.register_op("plain_copy", np.copy, infer_shape=same, infer_stype=same)
    x, y = symbols("x y")
    graph = nd.Graph(nd.foreach(lambda row, _: (None, op(x)), nd.ones(1), y)[1])
    assert graph.infer_shape(y=(2, 3))[0]["x"] == (2, 3)
    assert graph.infer_stype(y="csr")[0]["x"] == "csr"
    assert graph.infer_stype() == ({"x": None, "y": None}, [None])


def test_storage_follows_the_kernels():
    a, v = nd.symbol("a", (3, 3)), nd.symbol("v", (3,))
    graph = nd.Graph([a @ v, a.T * 2, a + a, a[1:], nd.exp(a), a.tostype("row_sparse")])
    expected = ["default", "csr", "csr", "csr", "default", "row_sparse"]
    assert graph.infer_stype(a="csr") == ({"a": "csr", "v": "default"}, expected)
    assert graph.infer_stype()[1] == [*["default"] * 5, "row_sparse"]
    host = np.eye(3, k=1)
    results = nd.Graph([a.T * 2, a[1:]])(a=nd.array(host).tostype("csr"))
    assert [result.stype for result in results] == ["csr", "csr"]
    assert_same(results, [host.T * 2, host[1:]])


def test_storage_that_hangs_on_an_unknown_rank_stays_unknown():
    a, scale = nd.symbol("a", None, float, "csr"), nd.symbol("scale", None, float, "default")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", nd.sparse.FallbackWarning)
        graph = nd.Graph(-(a * scale))
    assert graph.infer_stype()[1] == [None]
    assert graph(a=nd.ones((2, 2)).tostype("csr"), scale=2)[0].stype == "csr"


def test_a_conflict_names_the_node_the_line_and_both_sides():
    x, w, data = symbols("x w data")
    squashed, earlier = nd.tanh(x), this_line().strip()
    product, line = squashed @ w, this_line()
    with pytest.raises(ValueError, match="a conflict of shapes") as caught:
        nd.Graph(product).infer_shape(x=(2, 3), w=(4, 5))
    text = str(caught.value)
    assert f"operation 'matmul' at {line}" in text
    assert f"operand 0 has shape (2, 3), from 'tanh' at {earlier} and input 'x'" in text
    assert "operand 1 has shape (4, 5), from input 'w'" in text

    (_, state), line = nd.foreach(lambda row, state: (None, x), data, w), this_line()
    with pytest.raises(TypeError, match="a conflict of dtypes") as caught:
        nd.Graph(state).infer_dtype(x="f4", w="i8")
    for part in f"'foreach' at {line}", "float32, from", "int64, from", "input 'x'", "input 'w'":
        assert part in str(caught.value)


def test_a_users_rule_may_raise_anything():
    def rule(inputs, outputs):
        assert inputs[0] in (None, (2,)), "only pairs"
        return inputs, outputs

    graph = nd.Graph(nd.register_op("plain_pair", np.copy, infer_shape=rule)(nd.symbol("x")))
    with pytest.raises(ValueError, match=r"(?s)'plain_pair' at .*only pairs"):
        graph.infer_shape(x=(3,))


def test_what_the_caller_gives_is_checked():
    graph = nd.Graph(-nd.symbol("x", (None, 3, 1), "f4"))
    for call, error, message in [
        (lambda: graph.infer_shape(y=(1,)), TypeError, r"\['y'\] are not among the inputs"),
        (lambda: graph.infer_shape(x=(-1, 3, 1)), ValueError, "input 'x': .*None means unknown"),
        (lambda: graph.infer_shape(x=(2, 4, 1)), ValueError, r"\(None, 3, 1\), got \(2, 4, 1\)"),
        (lambda: graph.infer_dtype(x="f8"), TypeError, "must have dtype float32, got float64"),
        (lambda: graph.infer_dtype(x=str), TypeError, "bools and numbers"),
        (lambda: graph.infer_stype(x="dense"), ValueError, "storage type must be"),
        (lambda: graph.infer_stype(x="csr"), ValueError, "input 'x': a csr array has two axes"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert graph.infer_shape(x=(2, None, None))[1] == [(2, 3, 1)]
    assert graph.infer_shape()[1] == [(None, 3, 1)]


def test_a_compiled_gradient_is_inferred_too():
    def loss(w, data):
        return nd.foreach(lambda x, h: (None, nd.tanh(h @ w + x)), data, nd.zeros(3))[1].sum()

    graph = nd.compile(nd.grad(loss)).graph(nd.ones((3, 3)), nd.ones((4, 3)))
    assert graph.infer_shape() == ({"w": (3, 3), "data": (4, 3)}, [(3, 3)])
    assert dtypes(graph) == "float64 float64 -> float64"
    assert graph.infer_stype()[1] == ["default"]


@pytest.mark.parametrize("activation", [nd.nn.relu, nd.nn.sigmoid, nd.nn.gelu, lambda h: h * h])
def test_a_shape_flows_back_through_an_array_that_is_used_twice(activation):
    x, w = nd.symbol("x", (None, 3)), nd.symbol("w")
    _, state = nd.foreach(lambda *_: (None, activation(x @ w)), nd.ones(2), nd.zeros((8, 5)))
    assert nd.Graph(state).infer_shape()[0] == {"x": (8, 3), "w": (3, 5)}


def test_a_fill_value_does_not_take_the_shape_that_it_fills():
    x = nd.symbol("x", dtype="f8")
    assert nd.Graph(nd.full((2, 3), x) * x).infer_shape(x=(3,)) == ({"x": (3,)}, [(2, 3)])


def test_an_extent_that_is_used_as_an_integer_is_followed():
    x, w = nd.symbol("x", (None, 2, 3)), nd.symbol("w", (None, 5))
    rows = x.shape[0]
    graph = nd.Graph([x.reshape(rows, -1) @ w, nd.zeros((rows, 7)), nd.arange(rows), x[1:rows]])
    assert graph.infer_shape(x=(4, 2, 3)) == (
        {"x": (4, 2, 3), "w": (6, 5)},
        [(4, 5), (4, 7), (4,), (3, 2, 3)],
    )
    assert graph.infer_shape()[1] == [(None, 5), (None, 7), (None,), (None, 2, 3)]


def test_data_of_two_lengths_names_both():
    a, b = symbols("a b")
    graph = nd.Graph(nd.foreach(lambda rows, _: (rows[0], None), [a, b], None)[0])
    with pytest.raises(ValueError, match=r"(?s)\(6, 2\), from input 'b'.*\(7,\).*input 'a'"):
        graph.infer_shape(a=(7, 2), b=(6, 2))


def test_a_graph_that_is_called_on_a_symbol_keeps_what_its_input_declares(tmp_path):
    inner = nd.Graph(nd.symbol("x", dtype="f4", stype="csr") * 2)
    nd.Graph(inner(x=nd.symbol("y"))).save(tmp_path / "outer")
    graph, matrix = nd.Graph.load(tmp_path / "outer"), nd.eye(2, dtype="f4").tostype("csr")
    assert dtypes(graph) == "float32 -> float32"
    assert graph.infer_stype() == ({"y": "csr"}, ["csr"])
    assert_same(graph(y=matrix)[0], 2 * np.eye(2, dtype="f4"))
    with pytest.raises(TypeError, match="'x' must have dtype float32, got float64"):
        graph(y=matrix.astype("f8"))
    with pytest.raises(TypeError, match="'x' must have storage type csr, got default"):
        graph(y=matrix.tostype("default"))


def test_a_rule_that_trips_over_the_unknown_is_told_so():
    rule = lambda inputs, outputs: (inputs, [inputs[0][:1]])  # noqa: E731
    row_sums = nd.register_op("row_sums", lambda x: x.sum(1), infer_shape=rule)
    with pytest.raises(TypeError, match="row_sums: infer_shape must accept None"):
        row_sums(nd.symbol("x"))

"""Graphs as text and as DOT."""

import re
import shutil
import subprocess
import textwrap
import warnings

import numpy as np
import pytest

import ndflow as nd


@pytest.fixture
def mixed():
    data, table = nd.symbol("data", (None, 3), "f4"), nd.symbol("table", (3, 3), "f4", "csr")

    def body(row, total):
        return row[0], total + nd.cond(row[0] > 0, lambda: table @ row, lambda: table.sum(0))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", nd.sparse.FallbackWarning)
        return nd.Graph(list(nd.foreach(body, data, nd.zeros(3, "f4"))))


def test_each_node_shows_its_types_and_whether_it_falls_back(mixed):
    expected = """\
        graph(data, table):
          data : (None, 3) float32 default
          table : (3, 3) float32 csr
          %1 = bound array : (3,) float32 default
          %2, %3 = foreach(data, %1) : (None,) float32 default, (3,) float32 default
            body(%4, %5):
              %4 : (3,) float32 default
              %5 : (3,) float32 default
              %6 = %4[0] : () float32 default
              %7 = copy(%6) : () float32 default
              %8 = %4[0] : () float32 default
              %9 = copy(%8) : () float32 default
              %10 = greater(%9, 0) : () bool default
              %11 = cond(%10) : (3,) float32 default
                then():
                  %12 = matmul(table, %4) : (3,) float32 default
                  return %12
                else():
                  %13 = sum(table, axis=0) : (3,) float32 default [falls back]
                  return %13
              %14 = add(%5, %11) : (3,) float32 default
              return %7, %14
          return %2, %3"""
    assert str(mixed) == repr(mixed) == textwrap.dedent(expected)


def test_what_is_unknown_or_elsewhere_is_marked():
    assert "%2 = copy(%1) : ? ? default on cpu(1)" in str(
        nd.Graph((nd.symbol("x") + 1).to_device(nd.cpu(1)))
    )


def test_a_conflict_is_shown_and_not_raised():
    x = nd.symbol("x", (None,))
    text = str(nd.Graph([x @ nd.ones(2), x @ nd.ones(3)]))
    assert "x : (None,) ? ?" in text
    assert "a conflict of shapes in operation 'matmul'" in text


@pytest.mark.parametrize(
    "view",
    [
        "x[1]",
        "x[:, 1:, ::2]",
        "x[::-1, 2]",
        "x[1, 1::-1, 1:3]",
        "x[1, 2, 3]",
        "transpose(x)",
        "reshape(x, shape=(6, 4))",
        "broadcast_to(x, shape=(2, 2, 3, 4))",
    ],
)
def test_a_view_reads_as_it_was_written(view):
    graph = nd.compile(lambda x: eval(view, vars(nd).copy(), {"x": x})).graph(nd.ones((2, 3, 4)))
    assert f"%1 = {view} :" in str(graph)


def test_a_view_that_is_spelt_as_an_index_picks_the_same_elements():
    rng, host = np.random.default_rng(0), np.arange(24).reshape(4, 1, 6)
    x = nd.symbol("x", host.shape, host.dtype, "default")
    checked = 0
    for _ in range(150):
        cuts = [slice(rng.integers(n), None, rng.choice([-2, -1, 1, 3])) for n in host.shape]
        axes = rng.permutation(3).tolist()
        for line in re.findall(r"%1 = (x\[.*) :", str(nd.Graph(x[*cuts].transpose(axes)))):
            checked += 1
            assert np.array_equal(eval(line, {"x": host}), host[*cuts].transpose(axes))
    assert checked > 20


def test_a_compiled_function_shows_its_writes_and_its_gradient(gate):
    def loss(weights, data, rate):
        weights["w"][0] *= rate
        _, (_, h) = nd.while_loop(
            lambda i, h: i < 2, lambda i, h: (None, (i + 1, h @ weights["w"])), (0, data[data > 0])
        )
        return (h * outside).sum()

    outside = gate.hold(2.0)  # Printing must not wait for it.
    arguments = {"w": nd.ones((3, 3))}, nd.ones(3), 0.5
    forward = nd.compile(loss).graph(*arguments)
    assert str(forward).startswith("graph(weights['w'], data, rate):")
    assert "assign(weights['w'][0], " in str(forward)
    backward = nd.compile(nd.grad(loss, 1)).graph(*arguments)
    for graph in forward, backward:
        assert "?" not in str(graph)
        assert "conflict" not in str(graph)
        assert graph.to_dot().count("subgraph") == str(graph).count("):\n") - 1
    assert "foreach(" in str(backward)


def test_a_loaded_graph_prints_its_numbers_but_not_what_it_writes(tmp_path):
    count = nd.array(0)

    def step(x):
        count[...] += 1
        return x * 2.5

    nd.compile(step).graph(nd.ones(2)).save(tmp_path / "step")
    text = str(nd.Graph.load(tmp_path / "step"))
    assert "multiply(x, 2.5)" in text
    assert text.count("bound array") == 1


def test_a_long_chain_prints():
    y = nd.symbol("x", (2,), float)
    for _ in range(1100):
        y = -y
    graph = nd.Graph(y)
    assert str(graph).endswith("%1100 = negative(%1099) : (2,) float64 default\n  return %1100")
    assert graph.to_dot().count("->") == 1101


@pytest.fixture
def awkward():
    name = 'a"]; b -> c [label="\\N&lt;\n<b>\\'
    op = nd.register_op(name, lambda x, **attributes: x)
    return nd.Graph(op(nd.symbol(name), **{name: name, "table": np.eye(40)}) + nd.symbol("%1"))


def test_names_stay_text(awkward):
    assert len(str(awkward).splitlines()) == 6
    assert "add(%1, '%1')" in str(awkward)
    statement = r'  n\d+ (-> n\d+|\[label="([^"\\&]|\\["\\n]|&amp;)*"(, shape=\w+)?\]);'
    for line in awkward.to_dot().splitlines()[2:-1]:
        assert re.fullmatch(statement, line)


def test_dot_has_a_cluster_for_each_function_and_edges_into_it(mixed):
    dot = mixed.to_dot()
    nodes = {label: node for node, label in re.findall(r'(n\d+) \[label="([^"\\]*)', dot)}
    assert re.findall(r'label="(\w+)";', dot) == ["body", "then", "else"]
    assert f"{nodes['table : (3, 3) float32 csr']} -> {nodes['matmul(table, %4)']};" in dot
    assert dot.count("falls back") == 1


@pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
def test_graphviz_reads_it(mixed, awkward):
    for graph in mixed, awkward:
        drawn = subprocess.run(
            ["dot", "-Tsvg"], input=graph.to_dot(), capture_output=True, text=True
        )
        assert (drawn.returncode, drawn.stderr) == (0, "")
        assert drawn.stdout.count('class="node"') == len(re.findall(r"\n +n\d+ \[", graph.to_dot()))

"""Sparse arrays as users meet them. A warning is an error here, so no fallback goes unseen."""

import contextlib
import pickle
import sys
import tracemalloc
import warnings

import numpy as np
import pytest
import scipy.sparse

import ndflow as nd
from ndflow.ops import plans
from tests.helpers import assert_same

STYPES = ["csr", "row_sparse"]
each_stype = pytest.mark.parametrize("stype", STYPES)

MATRIX = np.array([[1, 2, 0], [0, 0, 0], [0, -1, 0.5]])
VECTOR = np.array([0.3, -0.2, 0.9])
ROWS = np.array([2, 0, 2])


def stored(stype, host=MATRIX):
    return nd.array(host).tostype(stype)


@contextlib.contextmanager
def fallbacks(*names):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
        nd.waitall()
    assert [str(x.message).split()[0] for x in caught] == list(names)
    assert all((x.category, x.filename) == (nd.sparse.FallbackWarning, __file__) for x in caught)


@contextlib.contextmanager
def within_bytes(most):
    """Count both the pools' memory and that which NumPy and SciPy take for themselves."""
    nd.waitall()
    nd.empty_cache()
    before = nd.memory_stats().in_use
    tracemalloc.start()
    try:
        yield
        nd.waitall()
        after = nd.memory_stats()
        assert max(tracemalloc.get_traced_memory()[1], after.in_use + after.pooled - before) < most
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "lil", "dok", "dia", "bsr"])
@pytest.mark.parametrize("kind", ["array", "matrix"])
def test_every_scipy_format_becomes_csr(form, kind):
    matrix = getattr(scipy.sparse, f"{form}_{kind}")(MATRIX.astype(np.float32))
    x = nd.array(matrix)
    assert (x.stype, x.shape) == ("csr", (3, 3))
    assert_same(x, MATRIX.astype(np.float32))
    assert_same(nd.asarray(matrix, dtype=int), MATRIX.astype(int))


def test_scipy_matrices_are_copied_both_ways_and_duplicates_add_up():
    matrix = scipy.sparse.csr_array(([1.0, 2, 3], [1, 0, 1], [0, 3, 3]), (2, 2))
    x = nd.array(matrix)
    assert matrix.indices.tolist() == [1, 0, 1]
    matrix.data[:] = 9
    nd.sparse.to_scipy(x).data[:] = 9
    assert nd.sparse.to_scipy(x).toarray().tolist() == [[2, 4], [0, 0]]
    matrix.indices[0] = 2
    with pytest.raises(ValueError, match="malformed"):
        nd.array(matrix)


@each_stype
def test_conversions_return_at_once_and_keep_values(stype, gate):
    x = gate.hold(MATRIX).tostype(stype)
    others = [x.tostype(other) for other in ("default", *STYPES)]
    assert [other.stype for other in others] == ["default", *STYPES]
    gate.open()
    assert_same([*others, pickle.loads(pickle.dumps(x))], [MATRIX] * 4)
    with pytest.raises(ValueError, match="two axes"):
        nd.ones(3).tostype("csr")
    with pytest.raises(ValueError, match="storage type must be"):
        x.tostype("coo")


def test_division_by_zero_gives_the_dense_answer():
    x = nd.array(scipy.sparse.csr_array([[0, 2], [3, 0]]))
    expected = np.array([[np.nan, np.inf], [np.inf, np.nan]])
    assert_same([x / 0, nd.compile(lambda a, b: a / b)(x, 0.0)], [expected] * 2)


@each_stype
def test_the_fallback_warns_once_for_each_op(stype):
    x = stored(stype)
    with fallbacks("exp", "sum", "tanh", "assign", "twice"):
        for _ in range(2):
            assert_same(
                [nd.exp(x), nd.exp(x.astype("f4")).astype(float)], [np.exp(MATRIX)] * 2, 1e-6
            )
            assert_same(x.sum(0), MATRIX.sum(0))
        rows, _ = nd.foreach(lambda row, state: (nd.tanh(x) @ row, state), nd.eye(3), ())
        assert_same(rows, np.tanh(MATRIX).T, 1e-12)
        x[1] = 7
        assert (x.stype, x[1].tolist()) == (stype, [7, 7, 7])
        assert_same(nd.register_op("twice", lambda a: 2 * a)(x), 2 * x.asnumpy())


def test_a_fallback_made_an_error_stops_the_call():
    x = stored("csr")
    for _ in range(2):
        with pytest.raises(nd.sparse.FallbackWarning, match="tostype"):
            x[1] = 7
    assert_same(x, MATRIX)


def test_without_scipy_the_call_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy.sparse", None)
    plans._recall.cache_clear()  # It remembers the calls that were made with SciPy.
    for make in (
        lambda: stored("csr"),
        lambda: nd.sparse.zeros("row_sparse", (2, 2)),
        lambda: nd.sparse.from_rows([0], [[1.0]], (2, 1)),
        lambda: nd.ones((2, 2)).attach_grad(stype="row_sparse"),
    ):
        with pytest.raises(ImportError, match="pip install scipy"):
            make()


# Programs give what they give on a dense matrix, and so do their gradients.


def products(a, v):
    square = v[:, None] * v
    return a @ v + v @ a + a.T @ v + (a @ square + square @ a + a @ (v[:, None, None] * square))[0]


def arithmetic(a, v):
    total = a * 2 - a / 3
    total += a
    return (total + v[:, None] * v) @ v


def rows(a, v):
    return a[ROWS] @ v + a[1] + (a[1:] @ v).sum() + (a[v > 0] @ v).sum()


def closed_over_by_loops(a, v):
    def step(i, h):
        _, h = nd.foreach(lambda x, h: (None, nd.tanh(a @ h + x)), v, h)
        return None, (i + 1, h + a[i] + a[i, 1] + a[::-1][[0, 1], ...].tostype("default")[0])

    return nd.while_loop(lambda i, h: i < 2, step, (0, v))[1][1]


def closed_over_by_branches(a, v):
    chosen = nd.cond(v[0] > 0, lambda: a * 2, lambda: a + a)
    return nd.cond(v[1] > 0, lambda: a[ROWS] @ v, lambda: v @ chosen) + chosen @ v


def a_loop_variable(a, v):
    _, (_, total) = nd.while_loop(
        lambda i, m: i < 2, lambda i, m: (None, (i + 1, m / 2 + a)), (0, a)
    )
    assert total.stype == a.stype
    return total @ v


@each_stype
@pytest.mark.parametrize(
    "program",
    [products, arithmetic, rows, closed_over_by_loops, closed_over_by_branches, a_loop_variable],
)
def test_storage_changes_no_value_and_no_gradient(program, stype):
    both = nd.value_and_grad(lambda a, v: nd.sin(program(a, v)).sum(), (0, 1))
    value, (by_a, by_v) = both(stored("default"), nd.array(VECTOR))
    expected = value.asnumpy(), (by_a.asnumpy(), by_v.asnumpy())
    for function in both, nd.compile(both):
        result = function(stored(stype), nd.array(VECTOR))
        assert [gradient.stype for gradient in result[1]] == [stype, "default"]
        assert_same(result, expected, 1e-12)


def test_a_second_derivative_through_a_row_sparse_sum_over_steps():
    def slope(a):
        gradient = nd.grad(lambda a: closed_over_by_loops(a, nd.array(VECTOR)).sum())(a)
        return (gradient @ VECTOR).sum()

    assert_same(nd.grad(slope)(stored("row_sparse")), nd.grad(slope)(MATRIX).asnumpy(), 1e-12)


@each_stype
def test_a_compiled_function_sees_and_makes_writes_to_a_sparse_closure(stype):
    a = stored(stype)

    @nd.compile
    def step(v):
        a[...] *= 2
        return a @ v

    assert_same(step(VECTOR), 2 * MATRIX @ VECTOR, 1e-12)
    a += stored(stype)
    assert_same([step(VECTOR), a], [6 * MATRIX @ VECTOR, 6 * MATRIX], 1e-12)
    assert a.stype == stype


def test_what_a_loop_stacks_takes_the_fallback():
    a = stored("csr")
    with fallbacks("foreach"):
        assert_same(nd.foreach(lambda row, s: (row, s), a, ())[0], MATRIX)
    with fallbacks("foreach"):
        assert_same(nd.foreach(lambda x, s: (a, s), nd.ones(2), ())[0], np.stack([MATRIX] * 2))
    with fallbacks("foreach"):  # The gradient needs each step's own matrix.
        scales = nd.array([1.0, 2.0])
        loop = nd.grad(lambda v: nd.foreach(lambda x, h: (None, x * a.T @ h), scales, v)[1].sum())
        assert_same(loop(VECTOR), 2 * MATRIX @ MATRIX @ np.ones(3))
    with pytest.raises(TypeError, match="storage type csr before a step but default after"):
        nd.foreach(lambda x, m: (None, m + np.ones((3, 3))), nd.ones(2), a)


LOOK_UPS = {
    "indices": lambda table: table[ROWS],
    "take": lambda table: nd.take(table, [[2], [5]], axis=-2),
    "one row": lambda table: table[3] * table[nd.array(ROWS)[0]],
    "a slice": lambda table: table[3:5],
    "a mask": lambda table: table[nd.array(np.arange(len(table), dtype=np.uint16) == 60000)],
    "compiled": nd.compile(lambda table: table[ROWS]),
    "a loop": lambda table: nd.foreach(
        lambda i, h: (None, h * table[i] + table[i[0]]),
        nd.array([ROWS, ROWS + 1]),
        nd.ones((3, 32)),
    )[1],
    "a branch": lambda table: nd.cond(table[0, 0] > 0, lambda: table[ROWS], lambda: table[:3]),
}


@pytest.mark.parametrize("look_up", LOOK_UPS.values(), ids=LOOK_UPS)
def test_the_gradient_of_a_look_up_stores_only_its_rows(look_up):
    table = nd.random.uniform(1, 2, (2**16, 32), dtype=np.float32)
    expected = nd.grad(lambda table: (look_up(table) ** 2).sum())(table).asnumpy()
    used = np.flatnonzero(expected.any(1))
    for request, times in ("write", 1), ("add", 2):
        with within_bytes(expected.nbytes / 4):
            table.attach_grad(request, stype="row_sparse")
            for _ in range(2):
                with nd.autograd.record():
                    loss = (look_up(table) ** 2).sum()
                loss.backward()
            assert_same(nd.sparse.to_rows(table.grad), (used, times * expected[used]), 1e-6)
    updated = table.asnumpy()[used] - expected[used]
    with within_bytes(expected.nbytes / 4):
        table -= 0.5 * table.grad
    assert_same(table[used], updated, 1e-5)


def test_writing_a_row_sparse_gradient_forgets_the_earlier_rows():
    table = nd.sparse.from_rows([7], [[1.0, 2]], (10**12, 2))
    table.attach_grad()
    for row in 7, 10**11:
        with nd.autograd.record():
            loss = (table[[row, row]] @ nd.array([3.0, 4])).sum()
        loss.backward()
        assert_same(nd.sparse.to_rows(table.grad), (np.array([row]), np.array([[6.0, 8]])))


def test_a_row_sparse_gradient_of_a_view_or_of_other_uses_is_still_right():
    for table in nd.array(MATRIX), nd.array(MATRIX.ravel()).reshape(3, 3):
        table.attach_grad(stype="row_sparse")
        with nd.autograd.record():
            loss = table[ROWS].sum() + table[:, 0].sum()
        loss.backward()
        assert_same(table.grad, np.array([[2.0, 1, 1], [1, 0, 0], [3, 2, 2]]))


def test_conjugate_gradients_on_a_million_rows():
    """The dense matrix would take 8 TB. This one has two eigenvalues, so it takes two steps."""
    size = 10**6
    columns = np.arange(size, dtype=np.int32).reshape(-1, 2).repeat(2, 0).ravel()
    parts = np.tile([3.0, 1, 1, 3], size // 2), columns, np.arange(0, 2 * size + 1, 2)
    host = scipy.sparse.csr_array(parts)
    matrix, b = nd.array(host), nd.arange(size) / size

    def step(x, r, p, norm):
        product = matrix @ p
        rate = norm / (p @ product)
        r = r - rate * product
        following = r @ r
        return following, (x + rate * p, r, r + following / norm * p, following)

    nd.configure(native=False)  # Compiling would take longer than all the rest.
    norms, (x, *_) = nd.while_loop(lambda x, r, p, n: n > 1e-15, step, (0 * b, b, b, b @ b), 50)
    assert len(norms) == 2
    assert np.abs(host @ x.asnumpy() - b.asnumpy()).max() < 1e-9


def subtract(table, rows):
    table -= 0.5 * rows


def subtract_through_a_view(table, rows):
    table[...] -= 0.5 * rows


@pytest.mark.parametrize("update", [subtract, subtract_through_a_view])
def test_a_captured_update_touches_only_the_stored_rows(update):
    table = nd.ones((500_000, 2))
    rows = nd.sparse.from_rows([1], [[1.0, 2.0]], table.shape)
    with within_bytes(2_000_000):
        nd.compile(update)(table, rows)
        nd.foreach(lambda *_: (update(table, rows), None), nd.ones(2), None)
    assert_same(table[:3], np.array([[1, 1], [-0.5, -2], [1, 1]]))


def test_a_captured_sum_that_is_no_update_is_left_alone():
    def program(x, y, z, s):
        x[...] = y + s
        y[...] = total = y + s
        z[::-1] = z + s
        z.T[...] -= s
        return x, y, z, total

    results = [
        run(*(nd.array(MATRIX * k) for k in (2, 3, 4)), stored("csr"))
        for run in (program, nd.compile(program))
    ]
    for plain, compiled in zip(*results, strict=True):
        assert_same(compiled, plain.asnumpy())


@pytest.mark.parametrize("derive", [lambda a: a.T, lambda a: (2 * a - a.T).T])
def test_a_loop_gradient_keeps_sparse_what_the_body_derives_from_a_closure(derive):
    def loss(x, a):
        step = lambda _, x: (None, nd.tanh(derive(a) @ x))  # noqa: E731
        return nd.foreach(step, nd.ones(3), x)[1].sum()

    def slope(x, a):
        return (nd.grad(loss)(x, a) ** 2).sum()

    for f in nd.grad(loss), nd.compile(nd.grad(loss)), nd.grad(slope):
        np.testing.assert_allclose(f(VECTOR, stored("csr")), f(VECTOR, nd.array(MATRIX)))


def test_the_gradient_of_an_unused_sparse_argument_is_never_dense():
    table = nd.sparse.zeros("row_sparse", (500_000, 2))
    with within_bytes(2_000_000):
        gradient = nd.grad(lambda table: nd.ones(()))(table)
    assert nd.sparse.to_rows(gradient)[0].shape == (0,)


def test_a_scipy_matrix_in_the_wrong_place_says_what_to_write():
    with pytest.raises(TypeError, match=r"convert it with nd\.array"):
        nd.compile(lambda a: a)(scipy.sparse.csr_array(MATRIX))
    with pytest.raises(TypeError, match="return a dense array"):
        nd.register_op("thinned", scipy.sparse.csr_array)(MATRIX).wait_to_read()

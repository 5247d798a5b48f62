"""`nd.linalg`, beyond what its ops' samples show."""

import itertools

import numpy as np
import pytest

import ndflow as nd
from tests.autograd.oracle import differences
from tests.helpers import DEADLINE, assert_same, masked, notes, this_line

MATRIX = np.array([[4, 1, 0], [2, 5, 1], [0, 1, 3]])
DTYPES = ["?", "i1", "i8", "f4", "f8", "c8", "c16"]


def test_dtypes_are_numpys():
    for first, second in itertools.product(DTYPES, repeat=2):
        a, b = MATRIX.astype(first), MATRIX[0].astype(second)
        assert_same(nd.linalg.solve(a, b), np.linalg.solve(a, b))
    with pytest.raises(TypeError, match="solve: float16 is unsupported"):
        nd.linalg.solve(MATRIX.astype("f2"), MATRIX)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_form_of_svd_is_numpys(dtype):
    for full, hermitian in itertools.product([False, True], repeat=2):
        host = (MATRIX if hermitian else np.stack([MATRIX[:2], MATRIX[1:]])).astype(dtype)
        ours, theirs = (xp.linalg.svd(host, full, hermitian=hermitian) for xp in (nd, np))
        assert_same([ours.U, ours.S, ours.Vh], list(theirs))
        assert_same(*(xp.linalg.svd(host, full, False, hermitian) for xp in (nd, np)))


def test_a_singular_matrix_fails_at_the_read(any_engine):
    x, line = nd.linalg.solve(nd.ones((2, 2)), nd.ones(2)), this_line()
    with pytest.raises(nd.linalg.LinAlgError, match="Singular") as caught:
        (x + 1).wait_to_read(DEADLINE)
    assert line.strip() in notes(caught)


def test_an_svd_of_nan_fails_all_its_results():
    for result in nd.linalg.svd(nd.full((3, 3), np.nan)):
        with pytest.raises(np.linalg.LinAlgError, match="did not converge"):
            result.wait_to_read(DEADLINE)


@pytest.mark.parametrize(
    ("a", "b", "error", "message"),
    [
        ((2,), (2,), np.linalg.LinAlgError, "two-dimensional"),
        ((3, 2), (2,), np.linalg.LinAlgError, "must be square"),
        ((2, 2), (), ValueError, "not aligned"),
        ((3, 2, 2), (3, 2), ValueError, "stack of vectors"),
        ((3, 2, 2), (2, 2, 1), ValueError, "broadcast"),
    ],
)
def test_bad_shapes_raise_as_soon_as_they_are_known(a, b, error, message):
    with pytest.raises(error, match=message):
        nd.linalg.solve(nd.ones(a), nd.ones(b))
    with pytest.raises(error, match=message):
        nd.linalg.solve(masked(np.ones(a)), nd.ones(b)).wait_to_read(DEADLINE)


def test_a_large_system_is_numpys_bit_for_bit_whatever_runs_beside_it(any_engine):
    host = np.random.default_rng(0).normal(size=(400, 400))
    expected, a = np.linalg.solve(host, host[0]), nd.array(host)
    before, x, after = a @ a, nd.linalg.solve(a, a[0]), a @ a
    assert_same(x, expected)
    assert_same(before, after.asnumpy())


def test_the_values_have_a_gradient_even_where_the_vectors_do_not():
    for host in np.eye(3), np.diag([2.0, 1, 0])[:, :2], np.zeros((2, 3)):
        gradient = nd.grad(lambda a: (nd.linalg.svd(a).S ** 2).sum())(nd.array(host))
        assert_same(gradient, 2 * host, 1e-12)


def test_full_matrices_have_a_gradient_but_for_their_extra_vectors():
    host = MATRIX[:, :2].astype(float)
    (expected,) = differences(lambda a: np.linalg.svd(a).U[0, 1] ** 2, [host])
    assert_same(nd.grad(lambda a: nd.linalg.svd(a).U[0, 1] ** 2)(nd.array(host)), expected, 1e-6)
    assert nd.isnan(nd.grad(lambda a: nd.linalg.svd(a).U[0, 2])(nd.array(host))).all()


def test_a_compiled_loop_may_solve():
    @nd.compile
    def iterate(a, x):
        return nd.foreach(lambda _, x: (None, nd.linalg.solve(a, x)), nd.zeros(2), x)[1]

    expected = np.linalg.solve(MATRIX @ MATRIX, np.ones(3))
    assert_same(iterate(nd.array(MATRIX), nd.ones(3)), expected, 1e-12)


def test_lstsq_of_single_precision_keeps_small_singular_values():
    x = np.linspace(0, 1000, 20_000, dtype="f4")
    a, b = np.stack([x, np.ones_like(x)], 1), 2 * x + 500 + np.sin(x)
    assert_same(nd.linalg.lstsq(a, b), np.linalg.lstsq(a, b), 1e-5)


@pytest.mark.parametrize(
    ("host", "rcond"),
    [
        (np.eye(3), None),
        (np.linalg.qr(MATRIX).Q[:, :2], None),
        (np.eye(3, 4), None),
        (MATRIX * 1.0, 0.5),  # This drops a singular value that is far from 0.
    ],
)
def test_gradients_of_least_squares_allow_equal_and_dropped_singular_values(host, rcond):
    def function(xp, a):
        solution = xp.linalg.lstsq(a, np.array([1.0, 2, 4]), rcond)[0]
        return xp.sin(xp.linalg.pinv(a, rcond) @ MATRIX).sum() + xp.sin(solution).sum()

    (slopes,) = differences(lambda a: function(np, a), [host])
    np.testing.assert_allclose(nd.grad(lambda a: function(nd, a))(nd.array(host)), slopes, 0, 1e-7)

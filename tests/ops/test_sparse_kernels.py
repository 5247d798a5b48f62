"""Sparse kernels against dense NumPy. A warning is an error here, so none of these falls back."""

import operator

import numpy as np
import pytest

import ndflow as nd
from ndflow.ops.sparse.kernels import TOSTYPE
from tests.helpers import assert_same, masked

STYPES = ["csr", "row_sparse"]
DTYPES = [bool, np.int8, np.uint64, np.float16, np.float32, np.longdouble, np.complex128]
SHAPES = [(5, 4), (0, 4), (5, 0), (1, 1)]
each_stype = pytest.mark.parametrize("stype", STYPES)


def sample(shape=(5, 4), dtype=float, seed=0):
    """Small whole numbers, so that sums are exact in any order. Some rows are all zero."""
    random = np.random.default_rng(seed)
    host = random.integers(1, 4, shape) * (random.random(shape) < 0.5)
    host[seed % 2 + 1 :: 3] = 0
    return host.astype(dtype)


def stored(host, stype):
    return nd.asarray(host)._apply(TOSTYPE, stype=stype)


def check(actual, expected, stype):
    assert actual.stype == stype
    assert_same(actual, np.asarray(expected))


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


@each_stype
@pytest.mark.parametrize("dtype", DTYPES)
def test_conversions_keep_values(stype, dtype):
    for shape in SHAPES:
        host = sample(shape, dtype)
        x = stored(host, stype)
        check(x.copy(), host, stype)
        check(x.astype(np.complex64), host.astype(np.complex64), stype)
        for other in [*STYPES, "default"]:
            check(stored(x, other), host, other)


@each_stype
@pytest.mark.parametrize("dtype", DTYPES)
def test_products_both_ways_round(stype, dtype):
    for rows, columns in SHAPES:
        host = sample((rows, columns), dtype)
        x = stored(host, stype)
        for shape in (columns,), (columns, 3), (columns, 0), (2, 3, columns, 2):
            right = sample(shape, dtype, seed=1)
            check(x @ right, host @ right, "default")
        for shape in (rows,), (3, rows), (2, 3, 2, rows):
            left = sample(shape, dtype, seed=1)
            check(nd.array(left) @ x, left @ host, "default")


def test_products_promote_wrap_and_round_as_numpy_does():
    for first, second in (np.int8, np.int8), (np.int8, np.float16), (bool, bool), (bool, float):
        host, other = np.ones((2, 256), first), np.full(256, 3, second)
        check(stored(host, "csr") @ other, host @ other, "default")
    halves = np.ones((1, 4096), np.float16)  # A sum in float16 would stop at 2048.
    check(stored(halves, "csr") @ halves[0], halves @ halves[0], "default")


@each_stype
@pytest.mark.parametrize("special", [np.inf, -np.inf, np.nan, complex(1, np.inf)])
def test_an_unstored_zero_times_infinity_is_nan(stype, special):
    host = sample((4, 4))
    other = np.ones((4, 4), type(special))
    other[1, 2] = other[0, 0] = special
    x = stored(host, stype)
    check(x @ other, (host[:, :, None] * other).sum(1), "default")
    check(nd.array(other) @ x, (other[:, :, None] * host).sum(1), "default")


@each_stype
@pytest.mark.parametrize("factor", [2, -0.5, 0, np.inf, np.nan, 1j, np.float32(3)])
def test_scaling(stype, factor):
    for dtype in bool, np.int8, np.float16, float:
        host = sample(dtype=dtype)
        x = stored(host, stype)
        check(x * factor, host * factor, stype)
        check(nd.array(factor) * x, np.array(factor) * host, stype)
        check(x / factor, host / factor, stype)


@each_stype
def test_division_by_zero_gives_the_dense_answer(stype):
    check(stored([[0, 2], [3, 0]], stype) / 0, [[np.nan, np.inf], [np.inf, np.nan]], stype)


@each_stype
def test_what_scaling_left_unstored_is_nan_to_every_kernel(stype):
    plain = sample((4, 4))
    plain[0] = 1
    x, host, y, ones = stored(plain, stype) / 0, plain / 0, stored(plain.T, stype), np.ones(4)
    check(x @ ones, host @ ones, "default")
    check(nd.array(ones) @ x, ones @ host, "default")
    check(x + y, host + plain.T, stype)
    check(x - plain, host - plain, "default")
    check(x[[1, 0]], host[[1, 0]], stype)
    check(x.astype(bool), host.astype(bool), stype)
    check(x.astype(bool) @ ones, host.astype(bool) @ ones, "default")
    for other in STYPES:
        check(stored(x, other), host, other)
    np.testing.assert_array_equal(nd.sparse.to_scipy(x).toarray(), host)
    dense = nd.ones((4, 4))
    dense -= x
    check(dense, 1 - host, "default")


@each_stype
def test_negation_keeps_the_sign_of_zero(stype):
    host = sample()
    check(1 / stored(-stored(host, stype), "default"), 1 / -host, "default")


@each_stype
@pytest.mark.parametrize("combine", [operator.add, operator.sub])
def test_sums(stype, combine):
    for shape in SHAPES:
        first, second = sample(shape, np.int8), sample(shape, np.float32, seed=1)
        x, expected = stored(first, stype), combine(first, second)
        check(combine(x, x), combine(first, first), stype)
        for other in STYPES:
            check(combine(x, stored(second, other)), expected, stype if other == stype else "csr")
        check(combine(x, second), expected, "default")
        check(combine(nd.array(second), x), combine(second, first), "default")


@each_stype
def test_bools_add_as_or(stype):
    first, second = sample(dtype=bool), sample(dtype=bool, seed=1)
    check(stored(first, stype) + stored(second, stype), first | second, stype)
    with pytest.raises(TypeError, match="negative"):
        -stored(first, stype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_transposition(dtype):
    for shape in SHAPES:
        host = sample(shape, dtype)
        x = stored(host, "csr")
        for transposed in x.T, x.mT, x.transpose(1, 0), nd.moveaxis(x, 0, 1):
            check(transposed, host.T, "csr")
        check(x.transpose(0, 1), host, "csr")


KEEP = np.array([True, False, False, True, True])
ROW_KEYS = [
    *np.s_[1:4, ::-2, 3:1, :, ..., 2:100],
    np.s_[1:, :],
    [4, 0, 0, -2],
    [],
    np.array([3], np.uint8),
    KEEP,
    (KEEP, ...),
]


@each_stype
def test_row_selection(stype):
    host = sample(dtype=np.float16)
    x = stored(host, stype)
    for key in ROW_KEYS:
        check(x[key], host[key], stype)
    for key in 3, -1, (0, 1), np.s_[0, 1:], [[0, 1], [-1, 0]]:
        check(x[key], host[key], "default")
    two = nd.array([1, 1]).sum()
    check(x[two], host[2], "default")
    check(x[two:], host[2:], stype)
    check(nd.take(x, [3, 3], axis=0), host[[3, 3]], stype)
    check(nd.take(x, [[3], [0]], axis=-2), host[[[3], [0]]], "default")
    check(nd.boolean_mask(x, KEEP * 0.5), host[KEEP], stype)
    check(x[KEEP & False][[]], host[:0], stype)


@each_stype
def test_a_row_out_of_range_is_an_index_error(stype):
    x = stored(sample(), stype)
    with pytest.raises(IndexError, match="index 5 is out of bounds"):
        x[[5]]
    for index in 5, -6:
        picked = x[nd.array([index])]
        with pytest.raises(IndexError, match=f"index {index} is out of bounds"):
            picked.wait_to_read()


@pytest.mark.parametrize("shape", [(6,), (6, 2, 3), (6, 0, 3)])
def test_row_sparse_arrays_have_any_rank(shape):
    host = sample(shape)
    x = stored(host, "row_sparse")
    check(x + 2 * x[::-1], host + 2 * host[::-1], "row_sparse")
    check(x[3], host[3], "default")
    check(x - host, host - host, "default")


@each_stype
def test_whole_writes(stype):
    first, second = sample(), sample(dtype=np.float32, seed=1)
    x = nd.sparse.zeros(stype, (5, 4))
    before = x.copy()
    for source in [*STYPES, "default"]:
        x[...] = stored(second, source)
        x += stored(first, source)
        x[:] *= 2
        check(x, 2 * (first + second), stype)
    x[:] = [1, 0, 0, 2]
    check(x, np.tile([1.0, 0, 0, 2], (5, 1)), stype)
    x[:, :] = 0
    check(x, np.zeros((5, 4)), stype)
    check(before, np.zeros((5, 4)), stype)


@each_stype
def test_writes_to_dense_arrays(stype):
    host, expected = sample(), np.ones((10, 4), np.float32)
    dense = nd.array(expected)
    for target, value in (dense, stored(host, stype)), (expected, host):
        target[::2] -= 0.5 * value
        target[5:] += value
        target[1::2] = value
    check(dense, expected, "default")


@each_stype
def test_shapes_that_depend_on_data(stype, gate):
    host = sample()
    x = stored(masked(gate.hold(host)), stype)
    results = [(x + x)[1:], x @ np.ones(4), x - host]
    wrong = x + stored(sample((3, 4)), stype)
    assert x.known_shape == (None, 4)
    assert not x.is_ready()
    gate.open()
    assert_same(results, [(2 * host)[1:], host @ np.ones(4), host - host])
    assert x.shape == (5, 4)
    with pytest.raises(ValueError, match="could not be broadcast"):
        wrong.wait_to_read()


def test_extents_that_turn_out_to_broadcast():
    host = sample()
    check(stored(masked(host[:1]), "csr") + stored(host, "csr"), host[:1] + host, "csr")


@pytest.mark.parametrize("dtype", DTYPES)
def test_rows_add_up(dtype):
    rows, values = np.array([[4, -1], [0, 4], [2, 0]]), sample((3, 2, 3), dtype)
    expected = np.zeros((5, 3), dtype)
    np.add.at(expected, rows, values)
    x = nd.sparse.from_rows(rows, values, (5, 3))
    check(x, expected, "row_sparse")
    assert_same(nd.sparse.to_rows(x), (np.array([0, 2, 4]), expected[[0, 2, 4]]))
    check(nd.sparse.from_rows([], values[:0, 0], (5, 3)), np.zeros_like(expected), "row_sparse")

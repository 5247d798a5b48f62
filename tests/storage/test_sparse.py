import numpy as np
import pytest
import scipy.sparse

from ndflow.storage.pool import Pool
from ndflow.storage.sparse import LAYOUTS, Csr, as_layout, check_shape, from_scipy, to_scipy

HOST = np.array([[0.0, 2, 0], [0, 0, 0], [3, 0, np.nan]])


def test_only_what_is_not_zero_is_stored():
    rows = as_layout(HOST, "row_sparse")
    assert rows.rows.tolist() == [0, 2]
    for matrix in as_layout(HOST, "csr"), as_layout(rows, "csr"):
        assert (matrix.starts.tolist(), matrix.columns.tolist()) == ([0, 1, 1, 3], [1, 0, 2])
    assert as_layout(matrix, "row_sparse").rows.tolist() == [0, 2]


@pytest.mark.parametrize("stype", LAYOUTS)
def test_a_broadcast_zero_is_never_walked(stype):
    zeros = as_layout(np.broadcast_to(0.0, (10, 10**15)), stype)
    assert (zeros.shape, zeros.values.size) == ((10, 10**15), 0)


def test_columns_beyond_32_bits():
    matrix = Csr.from_keys((2, 2**40), np.array([5, 2**41 - 1]), np.ones(2), np.zeros(()))
    assert matrix.take(np.array([1, 0])).columns.tolist() == [2**40 - 1, 5]
    with pytest.raises(ValueError, match="more elements than an index can count"):
        check_shape("csr", (2**30, 2**40))


def test_duplicates_add_up_and_columns_are_sorted_in_a_copy():
    given = scipy.sparse.csr_array(([1.0, 2, 4], [2, 0, 2], [0, 3]), (1, 3))
    matrix = from_scipy(given)
    assert (matrix.columns.tolist(), matrix.values.tolist()) == ([0, 2], [2, 5])
    assert given.indices.tolist() == [2, 0, 2]
    back = to_scipy(matrix)
    assert not np.shares_memory(back.data, matrix.values)
    assert not np.shares_memory(back.indices, matrix.columns)


@pytest.mark.parametrize(
    ("format", "spoil"),
    [
        ("csr", lambda x: x.indices.put(0, 3)),
        ("csc", lambda x: x.indices.put(0, -1)),
        ("csr", lambda x: x.indptr.put(1, 3)),
        ("csr", lambda x: x.indptr.put(3, 0)),
        ("csr", lambda x: setattr(x, "data", x.data[:1])),
        ("bsr", lambda x: x.indices.put(0, 7)),
        ("coo", lambda x: x.row.put(0, 3)),
        ("lil", lambda x: x.rows[0].__setitem__(0, 9)),
        ("lil", lambda x: x.rows[0].append(2)),
    ],
)
def test_a_malformed_matrix_is_refused(format, spoil):
    given = scipy.sparse.csr_array(HOST).asformat(format)
    spoil(given)
    with pytest.raises(ValueError, match=f"SciPy {format} array is malformed"):
        from_scipy(given)


def test_a_pool_counts_shared_arrays_once():
    pool, other = Pool(), Pool()
    matrix = as_layout(np.eye(1000), "csr").counted_by(pool)
    assert pool.stats().in_use == matrix.nbytes
    scaled = matrix.map(np.negative).counted_by(pool)
    assert pool.stats().in_use == matrix.nbytes + scaled.values.nbytes
    moved = scaled.counted_by(other)
    del matrix, scaled
    assert (pool.stats().in_use, other.stats().in_use) == (0, moved.nbytes)

"""What samples cannot show: gradients at ties and zeros, what rules keep, and `scatter_add`."""

import numpy as np
import pytest

import ndflow as nd
from ndflow.ops.families import indexing
from ndflow.ops.families.indexing import SCATTER_ADD, Indices
from ndflow.ops.registry import Slice
from tests.helpers import DEADLINE, assert_same, fail, masked
from tests.ops.registry_oracles import OPS

pytestmark = pytest.mark.usefixtures("device")

INF, NAN = np.inf, np.nan


def gradient_of(function):
    return nd.grad(lambda x: function(x).sum())


def overwritten(values):
    target = nd.zeros(3)
    target[[2, 0, -1]] = values
    return target


CORNERS = {
    "maximum": (lambda x: nd.maximum(x, 1), [0, 1, 2], [0, 0.5, 1]),
    "minimum": (lambda x: nd.minimum(1, x), [0, 1, 2], [1, 0.5, 0]),
    "maximum of itself": (lambda x: nd.maximum(x, x), [1], [1]),
    "clip": (lambda x: nd.clip(x, 0, 2), [-1, 0, 1, 2, 3], [0, 0.5, 1, 0.5, 0]),
    "max": (nd.max, [3, 1, 3], [0.5, 0, 0.5]),
    "max of NaN": (nd.max, [3, NAN], [0, 1]),
    "min": (lambda x: x.min(1), [[1, 1], [2, 0]], [[0.5, 0.5], [0, 1]]),
    "abs": (abs, [-2, 0, 2], [-1, 0, 1]),
    "hypot": (lambda x: nd.hypot(x, 0), [0, 3], [0, 1]),
    "std": (nd.std, [2, 2], [0, 0]),
    "base of zero": (lambda x: x ** np.arange(4), [0, 0, 0, 0], [0, 1, 0, 0]),
    "unsigned exponent": (lambda x: x ** np.arange(3, dtype="u1"), [50, 50, 50], [0, 1, 100]),
    "exponent of zero": (lambda x: 0**x, [0, 2], [0, 0]),
    "logaddexp": (lambda x: nd.logaddexp(x, [-INF, INF, 0]), [-INF, 0, 1e300], [0.5, 0, 1]),
    "prod": (lambda x: x.prod(1), [[2, 0, 3], [0, 0, 5]], [[0, 6, 0], [0, 0, 0]]),
    "prod that underflows": (nd.prod, [1e-200, 1e-200], [1e-200, 1e-200]),
    "where": (lambda x: nd.where([True, False], x, 1) * INF, [1, 1], [INF, 0]),
    "sort": (lambda x: nd.sort(x) * [1, 2, 3], [5, 5, 1], [2, 3, 1]),
    "unique": (lambda x: nd.unique(x) * [1, 4], [5, 1, 5], [2, 1, 2]),
    "repeated write": (overwritten, [1, 2, 3], [0, 1, 1]),
    "late count": (
        lambda x: nd.linspace(x[0], x[1], nd.extent(masked(np.ones(3)))),
        [0, 1],
        [1.5, 1.5],
    ),
    "late key": (lambda x: x[nd.array([0, 1]).argmax(), [0, 0]], [[1], [2]], [[0], [2]]),
}


@pytest.mark.parametrize(("function", "point", "wanted"), CORNERS.values(), ids=CORNERS)
def test_the_gradient_at_a_corner(function, point, wanted):
    gradient = gradient_of(function)(nd.array(point, float))
    np.testing.assert_allclose(gradient.asnumpy(), np.array(wanted, float), 1e-15, strict=True)


def test_higher_derivatives_of_a_product_are_exact_at_zeros():
    second = gradient_of(gradient_of(nd.prod))
    assert second(nd.array([0.0, 0, 5])).tolist() == [5, 5, 0]
    assert gradient_of(second)(nd.zeros(3)).tolist() == [2, 2, 2]


def test_a_mean_in_half_precision_may_count_more_than_that_holds():
    assert_same(nd.grad(nd.mean)(nd.ones(1 << 17, "f2")), np.full(1 << 17, 2.0**-17, "f2"))


@pytest.mark.parametrize(
    ("name", "kept"),
    [
        ("ufuncs_add", [[], []]),
        ("ufuncs_multiply", [[1], [0]]),
        ("ufuncs_exp", [[1]]),
        ("ufuncs_tanh", [[1]]),
        ("matmul", [[1], [0]]),
        ("where", [[], [0], [0]]),
        ("mean", [[]]),
        ("concat", [[], []]),
        ("take", [[1], []]),
        ("boolean_mask", [[1], []]),
    ],
)
def test_a_rule_keeps_only_what_it_reads(name, kept):
    keeps = OPS[name].gradient.keeps
    assert [list(keeps(position, len(kept), 1)) for position in range(len(kept))] == kept


@pytest.mark.parametrize("key", [(Indices(),), (Indices(), Slice())], ids=["rows", "general"])
class TestScatterAdd:
    def test_many_repeats_add_up(self, key, monkeypatch):
        monkeypatch.setattr(indexing, "_ADDED_AT_ONCE", 20)
        generator = np.random.default_rng(0)
        rows, values = generator.integers(-5, 5, 37, "i1"), generator.integers(9, size=(37, 3))
        result = nd.ones((5, 3))._apply(SCATTER_ADD, values, rows, key=key)
        assert_same(result, 1 + np.eye(5)[rows].T @ values)

    def test_the_values_may_overlap_the_target(self, key):
        target = nd.array([[1.0], [2], [4]])
        assert target._apply(SCATTER_ADD, target, [1, 2, 2], key=key).tolist() == [[1], [3], [10]]

    def test_a_bad_index_writes_nothing(self, key):
        target = nd.zeros((2, 2))._apply(SCATTER_ADD, 1.0, [0, 2], key=key)
        with pytest.raises(IndexError, match="index 2 is out of bounds for axis 0 with size 2"):
            target.wait_to_read(DEADLINE)
        target.clear_error()
        assert target.tolist() == [[0, 0], [0, 0]]

    def test_it_does_not_end_a_failure(self, key):
        target = fail(np.zeros((2, 2)))._apply(SCATTER_ADD, 1.0, [0, 1], key=key)
        with pytest.raises(KeyError):
            target.wait_to_read(DEADLINE)

"""The layers of `nd.nn`, against plain loops and finite differences."""

import itertools

import numpy as np
import pytest

import ndflow as nd
from tests.autograd.oracle import differences
from tests.helpers import DEADLINE, assert_same, masked

pytestmark = pytest.mark.usefixtures("device")


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def check(function, oracle, *hosts):
    """Compare values, and the gradients of a weighted sum of them."""
    expected = oracle(*hosts)
    weights = np.cos(np.arange(expected.size)).reshape(expected.shape)
    assert_same(function(*map(nd.array, hosts)), expected, 1e-12)
    gradient = nd.grad(lambda *xs: (function(*xs) * weights).sum(), tuple(range(len(hosts))))
    slopes = differences(lambda *xs: (oracle(*xs) * weights).sum(), hosts)
    assert_same(gradient(*map(nd.array, hosts)), slopes, 1e-6)


def windows(x, size, stride, padding, dilation=(1, 1), fill=0):
    """Return an array of (batch, channel, row, column, row in window, column in window)."""
    x = np.pad(x, [(0, 0), (0, 0), *zip(padding, padding, strict=True)], constant_values=fill)
    spans = [(n - 1) * gap + 1 for n, gap in zip(size, dilation, strict=True)]
    every = np.lib.stride_tricks.sliding_window_view(x, spans, (2, 3))
    return every[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]


@pytest.mark.parametrize(
    ("size", "stride", "padding", "dilation", "groups"),
    [
        ((3, 3), (1, 1), (1, 1), (1, 1), 1),
        ((2, 3), (2, 1), (0, 2), (1, 2), 2),
        ((1, 1), (2, 3), (0, 0), (1, 1), 1),
        ((5, 4), (1, 1), (0, 0), (1, 1), 2),
    ],
)
def test_conv2d(size, stride, padding, dilation, groups):
    def oracle(x, w, b):
        parts = np.split(windows(x, size, stride, padding, dilation), groups, 1)
        pairs = zip(parts, np.split(w, groups), strict=True)
        return (
            np.hstack([np.einsum("ncyxij,ocij->noyx", *pair) for pair in pairs]) + b[:, None, None]
        )

    def function(x, w, b):
        options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        return nd.nn.conv2d(x, w, b, **options)

    check(function, oracle, normal(2, 2, 5, 4), normal(4, 2 // groups, *size), normal(4))


@pytest.mark.parametrize(
    ("size", "stride", "padding"), [((2, 2), None, (0, 0)), ((3, 2), (2, 1), (1, 1))]
)
@pytest.mark.parametrize(
    ("name", "reduce", "fill"), [("max", np.max, -np.inf), ("avg", np.mean, 0)]
)
def test_pooling(name, reduce, fill, size, stride, padding):
    check(
        lambda x: getattr(nd.nn, f"{name}_pool2d")(x, size, stride=stride, padding=padding),
        lambda x: reduce(windows(x, size, stride or size, padding, fill=fill), (4, 5)),
        normal(1, 2, 5, 4) - 3,
    )


def test_pooling_keeps_integers_whole():
    x = np.full((1, 1, 2, 2), -100, "i1")
    assert_same(nd.nn.max_pool2d(x, 2, padding=1), x)
    assert_same(nd.nn.avg_pool2d(x, 2), np.full((1, 1, 1, 1), -100.0))


@pytest.mark.parametrize(("axis", "others"), [(1, (0, 2)), (-1, (0, 1))])
def test_batch_norm(axis, others):
    x = normal(4, 3, 3)

    def oracle(x, w, b):
        scaled = (x - x.mean(others, keepdims=True)) / np.sqrt(x.var(others, keepdims=True) + 1e-5)
        return scaled * np.expand_dims(w, others) + np.expand_dims(b, others)

    def train(x, w, b):
        return nd.nn.batch_norm(x, None, None, w, b, training=True, axis=axis)

    check(train, oracle, x, normal(3), np.arange(3.0))
    mean, variance, array = nd.zeros(3), nd.ones(3), nd.array(x)
    array.attach_grad()
    with nd.autograd.record():
        nd.nn.batch_norm(array, mean, variance, training=True, momentum=0.25, axis=axis).backward()
    expected = [x.mean(others) / 4, 0.75 + x.var(others, ddof=1) / 4]
    assert_same([mean, variance], expected, 1e-12)
    centre, spread = (np.expand_dims(vector, others) for vector in expected)
    found = nd.nn.batch_norm(x, mean, variance, axis=axis, eps=0.5)
    assert_same(found, (x - centre) / np.sqrt(spread + 0.5), 1e-12)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_cross_entropy_of_classes_and_of_probabilities(reduction):
    labels, reduce = np.array([[0, 2], [1, 1]]), getattr(np, reduction, np.asarray)

    def oracle(logits, targets):
        scores = logits - np.log(np.exp(logits).sum(1, keepdims=True))
        return np.asarray(reduce(-(targets * scores).sum(1)))

    def function(logits, targets):
        return nd.nn.cross_entropy(logits, targets, axis=1, reduction=reduction)

    hard = np.eye(3)[labels].swapaxes(1, 2)
    check(lambda x: function(x, labels), lambda x: oracle(x, hard), normal(2, 3, 2))
    check(function, oracle, normal(2, 3, 2), hard / 2)


def test_a_class_that_is_ruled_out_costs_nothing():
    logits = nd.array([0.0, -np.inf, 0])
    for labels in 0, [1.0, 0, 0]:
        assert_same(nd.nn.cross_entropy(logits, labels), np.log(2), 1e-15)
        assert nd.grad(nd.nn.cross_entropy)(logits, nd.array(labels)).tolist() == [-0.5, 0, 0.5]


def test_embedding_and_one_hot():
    indices = np.array([[2, 0], [2, -1]])
    check(lambda w: nd.nn.embedding(indices, w), lambda w: w[indices], normal(4, 3))
    assert_same(nd.nn.one_hot(indices, 4), np.eye(4)[indices])
    assert_same(nd.nn.one_hot(1, 3, bool), np.array([False, True, False]))
    with pytest.raises(IndexError, match="index 4 is out of bounds"):
        nd.nn.one_hot(nd.array([4]), 4).wait_to_read(DEADLINE)


@pytest.mark.parametrize("dtype", ["f4", "u1", "?"])
@pytest.mark.parametrize(("length", "k"), [(5, 0), (5, 5), (40, 3), (1031, 3), (1024, 1)])
def test_top_k_takes_the_earlier_of_equals_and_nan_first(dtype, length, k):
    host = np.random.default_rng(0).integers(0, 200, (2, length, 2)).astype(dtype)
    host[1, -1, 0], host[0, length // 2, 1] = (np.nan, np.nan) if dtype == "f4" else (255, 255)
    expected = np.empty((2, k, 2), np.intp)
    for i, j in itertools.product(range(2), repeat=2):
        line = np.nan_to_num(host[i, :, j].astype(float), nan=1e9)
        expected[i, :, j] = sorted(range(length), key=lambda n, line=line: -line[n])[:k]
    assert_same(nd.nn.top_k(host, k, 1), (np.take_along_axis(host, expected, 1), expected))


def test_the_gradient_of_top_k():
    check(lambda x: nd.nn.top_k(x, 2)[0], lambda x: np.sort(x)[:, :-3:-1], normal(2, 5))


def test_unknown_extents_cause_no_wait(gate):
    x, w, labels = normal(3, 2, 4, 4), normal(3, 2, 3, 3), np.array([0, 2, 1])

    def network(images):
        hidden = nd.nn.batch_norm(nd.nn.conv2d(images, w, padding=1), training=True)
        logits = nd.nn.avg_pool2d(nd.nn.max_pool2d(hidden, 2), 2)[:, :, 0, 0]
        return [nd.nn.cross_entropy(logits, labels), *nd.nn.top_k(logits, 2, 0)]

    results = [network(masked(gate.hold(x))), network(masked(gate.hold(x.T)).T)]
    gate.open()
    assert_same(results, [[array.asnumpy() for array in network(x)]] * 2, 1e-12)


@pytest.mark.parametrize(
    ("call", "expected", "message"),
    [
        ("conv2d(x[0], w)", ValueError, r"conv2d: expected \(batch, channel"),
        ("conv2d(x, w[0])", ValueError, "weight must have four known extents"),
        ("conv2d(x, w, groups=2)", ValueError, "do not make 2 groups"),
        ("conv2d(x, w, dilation=2)", ValueError, "spans 5 does not fit axis 2"),
        ("conv2d(x, w, stride=(1, 0))", ValueError, "stride must be one integer or two, each 1"),
        ("max_pool2d(x, 2, padding=2)", ValueError, "would fill a window"),
        ("batch_norm(x[:, :1], [0, 0], [1, 1])", ValueError, "x has 1 channels, but a vector"),
        ("batch_norm(x)", TypeError, "or training=True"),
        ("batch_norm(x[:, :, 0, 0], training=True)", ValueError, "two values a channel"),
        ("batch_norm(x, x[0, :, 0, 0], training=True)", TypeError, "so pass nd.array"),
        ("cross_entropy(x[0, 0], [0, 1])", ValueError, r"labels of shape \(4,\), got \(2,\)"),
        ("cross_entropy(x, x, reduction='max')", ValueError, "mean, sum or none"),
        ("embedding([0.5], w)", TypeError, "embedding: indices must be integers"),
        ("top_k(x, 5)", ValueError, "from 0 to the axis's length, 4, got 5"),
    ],
)
def test_bad_arguments_are_named(call, expected, message):
    with pytest.raises(expected, match=message):
        eval(call, {**vars(nd.nn), "x": normal(1, 2, 4, 4), "w": normal(2, 2, 3, 3)})


@pytest.mark.parametrize("labels", [[0, 1, 0], [[1.0, 0]] * 3])
def test_lengths_that_depend_on_data_are_not_broadcast(labels):
    with pytest.raises(ValueError, match="reshape"):
        nd.nn.cross_entropy(masked(normal(1, 2)), labels).wait_to_read(DEADLINE)


@pytest.mark.parametrize("rows", [0, 1])
def test_too_small_a_batch_leaves_the_statistics(rows):
    mean, variance = nd.zeros(2), nd.ones(2)
    nd.nn.batch_norm(masked(np.ones((rows, 2))), mean, variance, training=True)
    assert_same([mean, variance], [np.zeros(2), np.ones(2)])


def test_half_precision_is_summed_in_single():
    def half(values):
        return np.array(values, "f2")

    assert_same(nd.nn.batch_norm(half([[300], [-300]]), training=True), half([[1], [-1]]))
    assert_same(nd.nn.avg_pool2d(half(np.full((1, 1, 56, 56), 1e-4)), 56), half([[[[1e-4]]]]))
    assert_same(nd.nn.softmax(half([0] * 70_000))[0], half(1 / 70_000))
    assert_same(nd.nn.layer_norm(half([6e4, 6e4, -6e4])), half([0.5**0.5, 0.5**0.5, -(2**0.5)]))


def test_host_data_joins_the_arrays_and_a_symbol_keeps_its_dtype():
    x, w = normal(1, 2, 3, 3).astype("f4"), normal(2, 2, 1, 1).astype("f4")
    there = nd.array(x, device=nd.cpu(1))
    assert nd.nn.conv2d(there, w, w[:, 0, 0, 0]).device is nd.cpu(1)
    normalised = nd.nn.batch_norm(x, there[0, :, 0, 0], 1.0)
    assert (normalised.device, normalised.dtype) == (nd.cpu(1), np.float32)
    graph = nd.Graph(nd.nn.max_pool2d(nd.symbol("x", (None,) * 4), 2, padding=1))
    assert_same(graph(x=x), [nd.nn.max_pool2d(x, 2, padding=1).asnumpy()])

"""On random programs, whatever is inferred from partial knowledge is what a run gives."""

import random
import warnings

import numpy as np
import pytest

import ndflow as nd
from ndflow.ops.shapes import compatible
from tests.helpers import assert_same

twice = nd.register_op("twice", lambda x, y: np.concatenate([x.ravel(), y.ravel()]))


def written(a, b):
    a = a.copy()
    a[...] = b
    return a


def positive_rows(a, b):
    return nd.boolean_mask(a, b > 0)


PLAIN = [
    lambda a, b: a + b,
    lambda a, b: a - b,
    lambda a, b: a * b,
    lambda a, b: a @ b,
    lambda a, b: a @ b,
    lambda a, b: a * 2,
    lambda a, b: 0.5 * a,
    lambda a, b: -a,
    lambda a, b: nd.tanh(a),
    lambda a, b: nd.where(a > 0, b, 0),
    lambda a, b: a.astype("f4"),
    lambda a, b: a.tostype("csr"),
    lambda a, b: a.T,
    lambda a, b: a[1:],
    lambda a, b: a[..., None],
    lambda a, b: a.reshape(-1),
    lambda a, b: a.sum(),
    lambda a, b: a.sum(0),
    lambda a, b: a.sum(-1, keepdims=True),
    lambda a, b: nd.zeros_like(a),
    lambda a, b: nd.concat([a, b]),
    lambda a, b: nd.stack([a, b], -1),
    lambda a, b: nd.take(a, [0, 0], 0),
    lambda a, b: a[a > 0],
    positive_rows,
    positive_rows,
    written,
    twice,
]


def draw(rng, depth):
    """Return a random function of two arrays. Most fail for most arrays."""
    if not depth or rng.random() < 0.3:
        return rng.choice(PLAIN)
    f, g = draw(rng, depth - 1), draw(rng, depth - 1)
    steps, part, holds = rng.randrange(3), rng.randrange(2), rng.random() < 0.5

    def looped(a, b):
        def step(i, v):
            return g(v, b), (i + 1, f(v, b))

        rows, (_, last) = nd.while_loop(lambda i, v: i < steps, step, (0, a))
        return last if part else rows

    return rng.choice(
        [
            lambda a, b: f(g(a, b), b),
            lambda a, b: f(a, g(b, a)),
            lambda a, b: nd.cond(holds, lambda: f(a, b), lambda: g(b, a)),
            lambda a, b: nd.cond(holds, lambda: f(a, b), lambda: a),
            lambda a, b: nd.foreach(lambda x, s: (g(x, s), f(s, x)), a, b)[part],
            lambda a, b: nd.foreach(lambda x, s: (f(*x), s), [a, b], None)[0],
            lambda a, b: nd.foreach(lambda x, s: (s, s * 2 + f(x, b).sum()), a, 1)[part],
            looped,
            looped,
        ]
    )


def argument(rng):
    shape = [rng.choice([1, 2, 2, 2, 3]) for _ in range(rng.choice([0, 1, 1, 2, 2, 2, 3]))]
    host = np.random.default_rng(rng.randrange(1000)).integers(-2, 3, shape)
    array = nd.array(host, rng.choice(["f4", "f4", "f8", "i8"]))
    is_sparse = len(shape) == 2 and rng.random() < 0.3
    return array.tostype(rng.choice(["csr", "row_sparse"])) if is_sparse else array


def program(rng, arrays):
    """Return calls that succeed on these arrays, each of which may use the results so far."""
    calls, values = [], list(arrays)
    while len(calls) < 4:
        function, operands = draw(rng, rng.randrange(3)), rng.choices(range(len(values)), k=2)
        try:
            with nd.scope():
                result = function(*(values[i] for i in operands))
        except (TypeError, ValueError, IndexError, ExceptionGroup):
            continue
        calls.append((function, operands))
        values.append(result)
    return calls, values[len(arrays) :]


def partly(rng, shape):
    return rng.choice([None, shape, tuple(rng.choice([extent, None]) for extent in shape)])


def check(seed):
    """Return how many facts were inferred and not given."""
    rng = random.Random(seed)
    arrays = {name: argument(rng) for name in "abc"}
    calls, results = program(rng, arrays.values())
    values = [
        nd.symbol(
            name,
            rng.choice([None, partly(rng, x.shape)]),
            rng.choice([None, None, x.dtype]),
            rng.choice([None, None, x.stype]),
        )
        for name, x in arrays.items()
    ]
    for function, operands in calls:
        values.append(function(*(values[i] for i in operands)))
    graph = nd.Graph(values)
    actual = graph(**arrays)
    expected = [*arrays.values(), *results]
    assert_same(actual, [x.asnumpy() for x in expected], rtol=1e-5)
    assert [x.stype for x in actual] == [x.stype for x in expected]
    assert "conflict" not in str(graph)
    count = 0
    for _ in range(3):
        _, shapes = graph.infer_shape(**{name: partly(rng, x.shape) for name, x in arrays.items()})
        assert all(compatible(shape, x.shape) for shape, x in zip(shapes, actual, strict=True))
        given = {name: rng.choice([None, x.dtype]) for name, x in arrays.items()}
        dtypes = graph.infer_dtype(**given)[1]
        assert all(a is None or a == x.dtype for a, x in zip(dtypes, actual, strict=True))
        # An input that is left out is taken to be dense.
        given = {name: x.stype for name, x in arrays.items() if x.stype != "default"}
        stypes = graph.infer_stype(**given)[1]
        assert all(a in (None, x.stype) for a, x in zip(stypes, actual, strict=True))
        count += sum(fact is not None for fact in shapes[3:] + dtypes[3:] + stypes[3:])
    return count


@pytest.mark.parametrize("first", [0, 20, 40])
def test_what_is_inferred_is_what_a_run_gives(first):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", nd.sparse.FallbackWarning)
        assert sum(map(check, range(first, first + 20))) > 300

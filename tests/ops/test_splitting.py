"""Products and sorts that are cut into pieces, with the least size of a piece made tiny."""

import threading

import numpy as np
import pytest

import ndflow as nd
from ndflow.engine._settings import settings
from ndflow.ops import multiplying, sorting
from tests.helpers import DEADLINE, assert_same


@pytest.fixture(autouse=True)
def tiny_pieces(monkeypatch):
    for name in "_UNTHREADED", "_LEAST_PIECE", "_LEAST_FIRST_SIDE", "_LEAST_SIDE":
        monkeypatch.setattr(multiplying, name, 2)
    monkeypatch.setattr(sorting, "_LEAST_PIECE", 4)
    monkeypatch.setattr(sorting, "_LEAST_PART_OF_LINE", 4)
    monkeypatch.setattr(settings, "cores", 16)
    nd.configure(engine="serial")  # Small calls would otherwise run inline.


@pytest.mark.parametrize("dtypes", ["ff", "dD", "bf", "ii", "??", "ee"])
def test_products_are_numpys(dtypes):
    generator = np.random.default_rng(0)
    stacks = [(), (), (1,), (3,), (2, 1), (11,)]
    for _ in range(60):
        rows, inner, columns = generator.choice([1, 2, 3, 9, 70], 3)
        stack = stacks[generator.integers(len(stacks))]
        lefts = [(inner,), (rows, inner), (*stack, rows, inner), (1, rows, inner)]
        rights = [(inner,), (inner, columns), (*stack, inner, columns), (4, 1, 1, inner, columns)]
        a, b = (
            generator.integers(-2, 3, shapes[generator.integers(4)]).astype(dtype)
            for shapes, dtype in zip((lefts, rights), dtypes, strict=True)
        )
        assert_same(nd.array(a) @ nd.array(b), a @ b)
        assert_same(nd.flip(nd.array(a)) @ nd.array(b.T).T, np.flip(a) @ b)


@pytest.mark.parametrize("shape", [(40, 40), (200, 7), (3, 1)])
def test_a_matrix_by_its_own_transpose(shape):
    host = np.random.default_rng(0).integers(-9, 9, shape).astype(float)
    x = nd.array(host)
    assert_same([x.T @ x, x @ x.T], [host.T @ host, host @ host.T])


@pytest.mark.parametrize("dtype", ["f4", "f8", "i2", "u8", "?", "c8"])
def test_sorts_are_numpys(dtype):
    generator = np.random.default_rng(0)
    for shape in (1001,), (2, 77), (77, 3), (3, 1, 40):
        host = generator.integers(0, 30, shape).astype(dtype)
        if host.dtype.kind in "fc":
            host[generator.random(shape) < 0.6] = np.nan
        for axis in range(-len(shape), 1):
            assert_same(nd.sort(nd.array(host)[::-1], axis), np.sort(host[::-1], axis))


@pytest.mark.parametrize("options", [{"stable": True}, {"kind": "stable"}, {"kind": "mergesort"}])
def test_a_stable_sort_keeps_the_order_of_zeros(options):
    host = np.random.default_rng(0).choice([-0.0, 0.0, 1], (2, 500))
    assert nd.sort(host, **options).asnumpy().tobytes() == np.sort(host, stable=True).tobytes()


@pytest.mark.parametrize("module", [multiplying, sorting])
def test_other_workers_take_pieces_and_the_bits_stay(module, monkeypatch):
    host = np.random.default_rng(0).choice([-0.0, 0.0, 0.1, 1 / 3], 20_000)
    call = nd.sort if module is sorting else lambda x: nd.matmul(x, x)
    alone = call(host).asnumpy()
    together, run_pieces = threading.Barrier(2), module.run_pieces

    def in_pairs(function, pieces, most):
        pieces = list(pieces)
        meet = together.wait if len(pieces) > 1 else lambda deadline: None
        run_pieces(lambda *piece: (meet(DEADLINE), function(*piece)), pieces, most)
        counts.append(len(pieces))

    counts = []
    monkeypatch.setattr(module, "run_pieces", in_pairs)
    nd.configure(engine="threaded", workers=2)
    assert call(host).asnumpy().tobytes() == alone.tobytes()
    assert counts[-1] >= 16


@pytest.mark.parametrize("rows", [2, 16])
def test_a_few_rows_times_a_large_transposed_matrix(rows):
    generator = np.random.default_rng(0)
    x, w = (generator.integers(-9, 9, shape).astype("f4") for shape in [(rows, 300), (9001, 300)])
    assert_same(nd.array(x) @ nd.array(w).T, x @ w.T)

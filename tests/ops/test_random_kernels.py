"""Seeded random programs on large arrays: against NumPy, and fused against alone bit for bit."""

import math

import numpy as np
import pytest

import ndflow as nd
from tests.helpers import LARGE

DTYPES = ["?", "i1", "u1", "i2", "u4", "i8", "u8", "f4", "f4", "f8", "f8"]
EXTENTS = [1, 2, 3, 5, 8, 16, 17, 31, 33, 100, 257, 1025, 9001]
REDUCTIONS = ["sum", "mean", "max", "min", "prod", "any", "all", "argmax", "argmin"]
PRODUCERS = [
    "a",
    "a",
    "a.copy()",
    "cut(a.astype('f8')) * 0.5",
    "xp.maximum(a, b)",
    "cut(a.astype('f4')) - b",
    "xp.where(cut(a > b), a, row)",
    "cut(a == row) | cut(b < a)",
]


class Author:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.dtype = np.dtype(self.pick(DTYPES))
        self.bases, self.views = {}, {}

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def shape(self, elements):
        """Return odd extents, one of which makes up the size."""
        shape = [self.pick(EXTENTS) for _ in range(self.random.integers(4))]
        while math.prod(shape) > elements:
            shape.pop()
        shape.insert(self.random.integers(len(shape) + 1), -(-elements // math.prod(shape)))
        return tuple(shape)

    def values(self, shape):
        """They are small whole numbers, so that sums and products are exact and searches tie."""
        choices = self.pick([[-1, 1], [0, 0, 0, 1], range(-9, 10), range(100)])
        values = self.random.choice(choices, shape).astype(self.dtype)
        if self.dtype.kind == "f" and self.random.random() < 0.4:
            places = self.random.integers(values.size, size=3)
            values.flat[places] = self.random.choice([np.nan, -np.nan, np.inf, -np.inf], 3)
        return values

    def add(self, name, shape):
        """Add a variable: a whole array, or a permuted and strided view."""
        order, steps = range(len(shape)), [1] * len(shape)
        if self.random.random() < 0.5:
            order = self.random.permutation(len(shape)).tolist()
            steps = [self.pick([1, 1, -1, 2]) for _ in shape]
        self.bases[name] = self.values([shape[axis] * abs(steps[axis]) for axis in order])
        key = tuple(slice(None, None, step) for step in steps)
        self.views[name] = lambda base: base.transpose(np.argsort(order).tolist())[key]

    def add_operands(self, shape):
        self.add("a", shape)
        self.add("b", tuple(self.pick([1, extent, extent]) for extent in shape))
        self.add("row", (1, *shape[1:]))

    def reduction(self, rank, names=REDUCTIONS):
        name = self.pick(names)
        axes = tuple(np.flatnonzero(self.random.random(rank) < 0.5).tolist())
        axis = self.pick([None, *range(rank), *([] if "arg" in name else [axes] * 2)])
        return f".{name}(axis={axis}, keepdims={self.pick([False, True])})"

    def run(self, source, xp, cut=lambda array: array):
        scope = {name: view(xp.array(self.bases[name])) for name, view in self.views.items()}
        scope |= {"xp": xp, "cut": cut}
        try:
            exec(source, scope)
            return np.asarray(scope["out"])
        except ValueError:  # as for the maximum of no rows
            return np.array("ValueError")


def stored(array):
    nd.waitall()  # Unlike a wait on the array, this leaves its shape unknown.
    return array


def check_bits(author, source):
    nd.configure(engine="threaded", native=True, workers=3)
    fused = author.run(source, nd)
    nd.configure(workers=1)
    alone = author.run(source, nd, stored)
    assert (fused.shape, fused.tobytes()) == (alone.shape, alone.tobytes()), source
    return fused


def check(author, source):
    fused = check_bits(author, source)
    nd.configure(native=False)
    expected = author.run(source, nd)
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(fused, expected, 1e-4, err_msg=source, strict=True)
    else:
        np.testing.assert_array_equal(fused, expected, source, strict=True)


@pytest.mark.parametrize("seed", range(44))
def test_reductions(seed, no_timer):
    author = Author(seed)
    shape = author.shape(author.pick([LARGE, 5 * LARGE]))
    author.add_operands(shape)
    check(author, f"out = cut({author.pick(PRODUCERS)}){author.reduction(len(shape))}")


@pytest.mark.parametrize("seed", range(12))
def test_terms_are_added_in_one_order(seed, no_timer):
    """With terms that cancel, any other order gives other bits."""
    author = Author(seed)
    shape, dtype = author.shape(5 * LARGE), author.pick(["f4", "f8"])
    sizes = [sign * 2.0**power for sign in (1, -1) for power in (100, 45, -10)]
    author.values = lambda shape: author.random.choice(sizes, shape).astype(dtype)
    author.add_operands(shape)
    terms = author.pick(["a.copy()", "xp.maximum(a, b)", f"a[xp.arange({shape[0]}) != 1]"])
    check_bits(author, f"out = cut({terms}){author.reduction(len(shape), ['sum'])}")


@pytest.mark.parametrize("seed", range(22))
def test_masks(seed, no_timer):
    author = Author(seed)
    shape = author.shape(5 * LARGE)
    author.add_operands(shape)
    author.add("b", shape)
    author.bases["mask"] = author.random.random(shape[0]) < author.pick([0, 0.01, 0.3, 0.9, 1])
    author.views["mask"] = lambda base: base[::-1]
    ending = author.pick(["", *[author.reduction(len(shape))] * 3])
    source = f"a, b = cut(a[mask]), cut(b[mask]); out = cut({author.pick(PRODUCERS)}); del a, b"
    check(author, f"{source}; out = out{ending}")


@pytest.mark.parametrize("seed", range(22))
def test_overlapping_writes(seed, no_timer):
    author = Author(seed)
    shape = author.shape(author.pick([LARGE, 8 * LARGE]))
    margins = [author.pick([0, 1, 2, 7, extent // 40]) for extent in shape]
    author.add("out", tuple(map(sum, zip(shape, margins, strict=True))))

    def window(turns=False):
        starts = [author.random.integers(margin + 1) for margin in margins]
        key = ", ".join(f"{i}:{i + extent}" for i, extent in zip(starts, shape, strict=True))
        return f"out[{key}]" + author.pick(["", "", "", "[::-1]", "[..., :1]"]) * turns

    value = f"xp.where(cut({window()} > {window(True)}), {window()}, {window()})"
    check(author, f"{window()} = cut({value})")

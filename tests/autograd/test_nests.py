"""Seeded random nests of loops, branches and masks, against plain Python and its differences."""

import os
import random

import numpy as np
import pytest

from tests.autograd.oracle import check

SEEDS = range(*map(int, os.environ.get("NDFLOW_NEST_SEEDS", "0:12").split(":")))


class Writer:
    """Makes pieces. A piece maps `(library, x, names)` to a bounded vector of three elements.

    `names` are the vectors that enclosing pieces have bound, and `names[0]` is a matrix.
    """

    def __init__(self, seed):
        self.random = random.Random(seed)

    def piece(self, depth):
        if depth == 0:
            return self.random.choice([self.mix, self.mask, self.write, self.product])()
        outer = [self.foreach, self.masked_foreach, self.while_loop, self.growing, self.cond]
        nested, after = self.random.choice(outer)(depth - 1), self.piece(0)
        return lambda xp, x, names: after(xp, nested(xp, x, names), names)

    def vector(self):
        choice = self.random.randrange(100)
        return lambda names: names[1 + choice % (len(names) - 1)]

    def mix(self):
        other, shift = self.vector(), self.random.uniform(-1, 1)
        return lambda xp, x, names: xp.sin(x * other(names) + shift)

    def product(self):
        return lambda xp, x, names: xp.tanh(names[0][:3] @ x + 0.3)

    def mask(self):
        other, level = self.vector(), self.random.uniform(-0.5, 0.9)
        return lambda xp, x, names: xp.cos(x + xp.boolean_mask(other(names), x > level).sum())

    def write(self):
        other = self.vector()

        def piece(xp, x, names):
            y = x + 0.1
            y[1:] += xp.sin(other(names)[:-1] * x[0])
            y[0] = x[2] * x[1]
            return xp.sin(y)

        return piece

    def foreach(self, depth, rows=lambda xp, x, matrix: matrix[1:3]):
        inner = self.piece(depth)

        def piece(xp, x, names):
            def body(row, state):
                new = inner(xp, state + row, [*names, row, state])
                return (new * row).sum(), new

            outputs, final = xp.foreach(body, rows(xp, x, names[0]), x)
            return xp.sin(final + outputs.sum())

        return piece

    def masked_foreach(self, depth):
        level = self.random.uniform(-0.3, 0.8)
        return self.foreach(depth, lambda xp, x, m: xp.boolean_mask(m[:3], x > level))

    def while_loop(self, depth):
        inner, level = self.piece(depth), self.random.uniform(-1.5, 0.3)

        def piece(xp, x, names):
            def step(i, state):
                new = inner(xp, state, [*names, state])
                return new[0] * i, (i + 1, new)

            outputs, (_, final) = xp.while_loop(lambda i, s: (i < 2) & (s[1] > level), step, (0, x))
            return xp.sin(final + outputs.sum())

        return piece

    def growing(self, depth):
        inner, limit = self.piece(depth), self.random.choice([3, 5, 8])

        def piece(xp, x, names):
            def step(cache):
                new = inner(xp, cache[-3:] * 0.9, names)
                return cache.mean(), (xp.concat([cache, new]),)

            outputs, (cache,) = xp.while_loop(lambda cache: cache.shape[0] < limit, step, (x,))
            return xp.sin(cache[-3:] + cache.sum() + outputs.sum())

        return piece

    def cond(self, depth):
        branches = self.random.sample([self.piece(depth), self.piece(max(depth - 1, 0))], 2)
        level = self.random.uniform(-0.3, 0.8)
        return lambda xp, x, names: xp.cond(
            x[0] > level, lambda: branches[0](xp, x, names), lambda: branches[1](xp, -x, names)
        )


@pytest.mark.parametrize("seed", SEEDS)
def test_a_nest_three_deep(seed):
    piece, generator = Writer(seed).piece(3), np.random.default_rng(seed)

    def program(xp, matrix, x, w):
        return (piece(xp, x, [matrix, w]) * w).sum()

    hosts = (generator.uniform(-1, 1, shape) for shape in [(3, 3), 3, 3])
    check(program, *hosts, second_order=seed % 6 == 0)

"""Programs with views, writes and control flow, against finite differences of plain Python."""

import numpy as np
import pytest

from tests.autograd.oracle import check

pytestmark = pytest.mark.usefixtures("device")

MATRIX = np.random.default_rng(0).normal(size=(4, 3))
VECTOR = np.array([0.7, -0.4, 1.2])
PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


@program
def views(xp, m, v):
    parts = m[1:, ::-1].T, m.reshape(2, 6)[1, 1:4], m[2, 1], m.T.reshape(-1)[2:5], m[None, 0]
    return sum((xp.sin(part) * v).sum() for part in parts)


@program
def broadcasts(xp, m, v):
    wide = xp.broadcast_to(v[:, None], (2, 3, 4))[1:, :, 1:]
    return (xp.sin(wide) * m[:3]).sum() + (xp.broadcast_to(m[0, 0], (3,)) ** 2 * v).sum()


@program
def writes_to_slices(xp, m, v):
    out = xp.zeros((4, 3))
    out[0] = v
    for i in range(1, 4):
        out[i] = xp.tanh(out[i - 1] * m[i])
    out[::2, 1] = m[0, 0]
    out[1:] += out[:-1]
    return (out * out).sum()


@program
def writes_in_place(xp, m, v):
    h = m + v
    h *= v
    row = h[1]
    h /= 2 + m * m
    xp.sin(h[0], out=h[2])
    return (row * v).sum() + (h + 1).prod()


@program
def writes_through_indices(xp, m, v):
    h = m * 1
    h[np.array([2, 0, 2])] = m[1:] * v
    h[h > 0.3] = v[0] ** 2
    h[np.array([1, 3])] += v
    return (xp.sin(h)[np.array([0, 0, 1, 2, 3])] * v).sum()


@program
def masks(xp, m, v):
    kept = xp.boolean_mask(m, m[:, 0] < 0.5)
    kept[1:, 0] = v[1] * v[2]
    grown = xp.broadcast_to(kept[None], (2, *kept.shape))[1]
    return (xp.sin(kept.T.reshape(-1)[1:]) ** 2).sum() + (grown * v).mean() + kept[-1, 1] ** 3


@program
def empty_mask(xp, m, v):
    return ((m[m[:, 0] > 9] + 1) * v).sum() + (v * v).sum()


@program
def a_recurrence(xp, m, v):
    def step(row, h):
        h = xp.tanh(h @ m[1:] + row)
        return h * row, h

    outputs, h = xp.foreach(step, m, v)
    return (outputs**2).sum() + h.prod()


@program
def states_that_swap(xp, m, v):
    _, (a, _) = xp.foreach(lambda x, s: (None, (s[1], xp.sin(s[0]) + s[1] * x)), m, (v, v * 2))
    return (a * a).sum()


@program
def a_state_that_never_changes(xp, m, v):
    def body(row, states):
        h, w = states
        return xp.sin(w[1] * h), (xp.tanh(w[:3].T @ h + row), w)

    outputs, (h, w) = xp.foreach(body, m, (v, m))
    return outputs.sum() + (h * w).sum()


@program
def a_state_that_becomes_active_late(xp, m, v):
    states = xp.ones(3), xp.ones(3), xp.ones(3)
    _, (a, _, _) = xp.foreach(lambda x, s: (None, (s[0] * s[1], s[1] + s[2], x * v)), m, states)
    return a.sum()


@program
def python_numbers_as_states(xp, m, v):
    def step(row, states):
        total, count, rate = states
        return total, (total + rate * (row * v).sum() ** 2 + m[count, 0], count + 1, rate * 0.5)

    totals, (total, _, _) = xp.foreach(step, m, (0, 0, 1.0))
    return totals.sum() * total


@program
def a_state_written_in_place(xp, m, v):
    def step(i, h):
        h[i % 3] = xp.sin(h[i % 3 - 1] * m[i, 0])
        h *= xp.cos(h * v)
        return h[1:], (i + 1, h)

    outputs, (_, h) = xp.while_loop(lambda i, h: i < 4, step, (0, v))
    return (outputs**2).sum() + h.sum()


@program
def a_closure_written_in_a_loop(xp, m, v):
    table = m * 0.5

    def step(i):
        table[i] = xp.tanh(table[i - 1] * v + table[i])
        return table[0] * table[i], (i + 1,)

    outputs, _ = xp.while_loop(lambda i: i < 4, step, (1,))
    return (outputs**2).sum() + table.prod()


@program
def a_closure_overwritten_whole(xp, m, v):
    scratch, total = v * 1, xp.zeros(3)

    def step(row, state):
        total[...] += scratch * scratch
        scratch[...] = xp.sin(row * v)
        return None, state

    xp.foreach(step, m, ())
    return (total * scratch).sum()


@program
def a_growing_cache(xp, m, v):
    def step(cache):
        row = xp.tanh((cache @ v) @ cache + m[cache.shape[0] - 1])
        return row, (xp.concat([cache * 0.9, row[None]]),)

    rows, (cache,) = xp.while_loop(lambda cache: cache.shape[0] < 4, step, (m[:1],))
    return (rows**2).sum() + xp.sin(cache).sum()


@program
def a_shrinking_list(xp, m, v):
    def step(rest):
        rest = xp.sin(rest * v[0])
        return (rest * rest).sum(), (rest[rest > rest.mean()],)

    sums, _ = xp.while_loop(lambda rest: rest.shape[0] > 1, step, (m.reshape(-1),))
    return (sums**2).sum()


@program
def no_steps(xp, m, v):
    def step(a, b):
        return a.sum(), (xp.concat([a, a * v[0]]), b * m[0])

    sums, (a, b) = xp.while_loop(lambda a, b: a.sum() > 9, step, (v * v, m[1]))
    return sums.sum() + xp.sin(a).sum() * b.sum()


@program
def masked_data(xp, m, v):
    kept = m[m[:, 0] < 0.5][:, v > 0]
    outputs, h = xp.foreach(lambda x, h: (xp.sin(x * h), (x * x).sum() * h), kept, v[0])
    return outputs.sum() * h


@program
def a_mask_in_a_body(xp, m, v):
    sums, _ = xp.foreach(lambda x, s: ((xp.sin(x * v)[x > 0] ** 2).sum(), s), m, ())
    return (sums**2).sum()


@program
def an_unused_variable_with_an_infinite_derivative(xp, m, v):
    def step(x, change):
        following = xp.minimum(x + 1, m[0] * 0 + 2.5)
        return None, (following, xp.sqrt(((following - x) ** 2).sum()))

    _, (x, _) = xp.while_loop(lambda x, change: change > 0, step, (v, 1.0))
    return (x * v * v).sum()


@program
def chained_branches(xp, m, v):
    h = v
    for i in range(4):
        h = xp.cond(m[i, 0] > 0, lambda h=h, i=i: xp.sin(h * m[i]), lambda h=h: h * h + v)
    return h.sum()


@program
def branches_of_different_sizes(xp, m, v):
    def choose(pred):
        return xp.cond(pred, lambda: xp.sin(m[m > 0]), lambda: v * v)

    return (choose(v[0] > 0) ** 2).sum() * (choose(v[1] > 0) ** 2).sum()


@program
def branches_that_write(xp, m, v):
    h = m * 1

    def write():
        h[1] *= xp.sin(h[0] * v)
        return h[1]

    first = xp.cond(v[0] > 0, write, lambda: v)
    second = xp.cond(v[1] > 0, write, lambda: h[2] * v)
    return (first * second).sum() + (h * h).sum()


@program
def a_nest(xp, m, v):
    log = xp.zeros(4)

    def outer(i, h):
        def inner(row, s):
            def note():
                log[i] += (row * s).sum()
                return xp.sin(s * v)

            s = xp.cond(row[0] > 0, note, lambda: xp.tanh(s + row))
            return s.sum(), s

        sums, h = xp.foreach(inner, m[i:], h)
        return (sums * sums).sum(), (i + 1, h)

    sums, (_, h) = xp.while_loop(lambda i, h: i < 3, outer, (0, v))
    return sums.sum() + h.sum() + (log * log).sum()


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_gradients_match_differences(program):
    check(program, MATRIX, VECTOR)

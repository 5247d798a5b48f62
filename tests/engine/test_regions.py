import random
import threading

import numpy as np
import pytest

import ndflow as nd
from ndflow.engine import _regions
from ndflow.engine._monitor import lock
from ndflow.engine._scheduler import scheduler
from tests.helpers import DEADLINE, assert_same

PARTS = {
    "rows": lambda a, i: a[2 * i : 2 * i + 2],
    "columns": lambda a, i: a[:, 2 * i : 2 * i + 2],
    "tiles": lambda a, i: a[i // 2 * 4 : i // 2 * 4 + 4, i % 2 * 4 : i % 2 * 4 + 4],
    "transposed": lambda a, i: a.T[2 * i : 2 * i + 2, ::-1],
    "flat": lambda a, i: a.reshape(-1)[16 * i : 16 * i + 16],
}


@pytest.mark.parametrize("part", PARTS.values(), ids=PARTS)
def test_pushed_functions_on_disjoint_views_run_at_the_same_time(part):
    nd.configure(workers=4, engine="threaded")
    a, expected, all_running = nd.zeros((8, 8)), np.zeros((8, 8)), threading.Barrier(4)
    for i in range(4):
        nd.push(lambda view, i=i: (all_running.wait(DEADLINE), view.fill(i)), writes=[part(a, i)])
        part(expected, i)[...] = i
    assert_same(a, expected)


@pytest.mark.parametrize("count", [4, 3000])
def test_built_in_ops_pass_any_number_of_stuck_regions(gate, count):
    a = nd.zeros((count + 1, 2))
    for row in range(count):
        gate.hold(a[row])
    total = a[:count].sum()
    a[count] += 5
    assert_same(a[count], np.full(2, 5.0))
    assert not total.is_ready()


def test_a_wide_read_adds_no_false_dependency(gate):
    a, stuck = nd.zeros((100, 2)), type(gate)()
    stuck.hold(a[0])
    for row in range(1, 100):
        a[row] = gate.hold([row, row])
    total = a.sum()
    gate.open()
    assert_same(a[1:].sum(), np.float64(9900))
    assert not total.is_ready()
    stuck.open()


def nothing(*buffers):
    pass


def shuffled(i, n):
    return i * 7919 % n


PATTERNS = {
    "one row": lambda a, i, n: nd.push(nothing, writes=[a[0]]),
    "each row": lambda a, i, n: nd.push(nothing, writes=[a[i]]),
    "shuffled rows": lambda a, i, n: nd.push(nothing, writes=[a[shuffled(i, n)]]),
    "tiles": lambda a, i, n: nd.push(nothing, writes=[a[i // 40, i % 40, ...]]),
    "rows between whole reads": lambda a, i, n: (
        nd.push(nothing, writes=[a[i]]),
        nd.push(nothing, [a]),
    ),
    "whole reads, then rows": lambda a, i, n: nd.push(
        nothing, *([[a]] if i < n / 2 else [[], [a[i]]])
    ),
    "rows, then columns": lambda a, i, n: nd.push(nothing, writes=[a[i] if i < n / 2 else a[:, i]]),
    "a column among cells": lambda a, i, n: (
        [nd.push(nothing, writes=[a[i, j, ...]]) for j in (0, 1)],
        nd.push(nothing, [a[:, 0]]),
    ),
    "growing prefixes": lambda a, i, n: nd.push(nothing, [a[:i]], [a[i]]),
    "shrinking suffixes": lambda a, i, n: nd.push(nothing, [a[i + 1 :]], [a[i]]),
}


@pytest.mark.parametrize("pattern", PATTERNS.values(), ids=PATTERNS)
def test_the_work_of_a_push_does_not_follow_what_is_pending(monkeypatch, gate, pattern):
    nd.configure(max_pending_ops=10**6)
    comparisons = []
    overlap = _regions.overlap
    monkeypatch.setattr(_regions, "overlap", lambda *two: comparisons.append(1) or overlap(*two))

    def work_per_push(n):
        a = gate.hold(nd.empty((n, n), nd.int8))
        before = set(scheduler.pending)
        comparisons.clear()
        for i in range(n):
            pattern(a, i, n)
        with lock:
            links = sum(len(other.blockers) for other in scheduler.pending if other not in before)
        return (links + len(comparisons)) / n

    # Sixteen times as many are pending. A tree's depth may add a little.
    assert work_per_push(3200) <= 2.5 * work_per_push(200)


@pytest.mark.parametrize("seed", range(5))
def test_the_index_finds_and_forgets_every_claim(monkeypatch, seed):
    monkeypatch.setattr(_regions, "FAN_OUT", 3)
    chance, index, boxes = random.Random(seed), _regions.RegionIndex(), {}

    def flatten(found):
        return {n for item in found for n in (item if type(item) is frozenset else [item])}

    for number in range(2000):
        low, column = chance.randrange(200), chance.randrange(3)
        boxes[number] = (low, low + 1), (column, column + 1)
        index.add(number, boxes[number], alone=False)
        if len(boxes) > 100:
            gone = chance.choice(list(boxes))
            index.discard(gone, boxes.pop(gone))
        query = chance.choice([(0, 200), (low, low + 50)]), (column, column + 1)
        found = flatten(index.overlapping(query, lambda items: frozenset(flatten(items))))
        assert found & boxes.keys() == {n for n in boxes if _regions.overlap(query, boxes[n])}
    for number, box in boxes.items():
        index.discard(number, box)
    assert not index

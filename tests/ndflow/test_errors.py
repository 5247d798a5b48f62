"""A failure sticks to exactly the elements that would have been written."""

import contextlib
import gc

import numpy as np
import pytest

import ndflow as nd
from tests.helpers import (
    DEADLINE,
    LARGE,
    assert_same,
    cpu_only,
    fail,
    memory_stats,
    notes,
    this_line,
)

pytestmark = pytest.mark.usefixtures("device")


def failed_elements(x):
    def has_failed(index):
        try:
            x[index].wait_to_read(DEADLINE)
        except KeyError:
            return True
        return False

    return [i for i, index in enumerate(np.ndindex(x.shape)) if has_failed(index)]


def test_a_failure_that_depends_on_values_is_raised_at_the_read(any_engine):
    picked = nd.arange(3)[nd.array([5])]
    line = this_line(-1)
    derived = picked + 1
    for array in picked, derived, picked:
        with pytest.raises(IndexError, match="index 5 is out of bounds") as caught:
            array.asnumpy()
        assert line in notes(caught)
    assert derived.is_ready()


def test_a_failed_tile_spares_the_others(any_engine):
    a = nd.zeros((3, 4))
    fail(a[1:, ::2])
    assert failed_elements(a) == [4, 6, 8, 10]
    assert_same(a[:, 1::2] + 1, np.ones((3, 2)))
    assert_same(a[[0, 1], [0, 1]], np.zeros(2))
    assert_same(a[nd.array([True, False, False])], np.zeros((1, 4)))
    with pytest.raises(KeyError):
        a.sum().item()


def test_a_failure_ends_where_it_is_overwritten(any_engine):
    a = fail([0.0] * 2) + nd.zeros((2, 2))
    a[0] = 1
    assert failed_elements(a) == [2, 3]
    a[[1], [0]] = 2
    assert failed_elements(a) == [3]
    a[1, 1] += 1
    assert failed_elements(a) == [3]
    a[1, 1] = 3
    assert a.tolist() == [[1, 1], [2, 3]]


def test_a_failed_value_fails_only_the_elements_that_it_is_assigned_to(any_engine):
    a, bad = nd.zeros(6), fail(1.0)
    a[nd.array([1, 4])] = bad
    a[nd.array([0, 0, 1]).argmax()] = bad
    assert failed_elements(a) == [1, 2, 4]


@pytest.mark.parametrize("size", [0, 3, LARGE])
def test_an_update_by_a_failed_array_spares_its_sources(any_engine, size):
    w, source = nd.ones(size), nd.ones(size)
    doubled = source * 2
    w -= doubled * fail(1.0)
    with pytest.raises(KeyError):
        w.wait_to_read(DEADLINE)
    assert_same(doubled, np.full(size, 2.0))
    w[...] = source
    assert_same(w, np.ones(size))


def test_a_failed_allocation_fails_that_result_alone():
    huge = nd.ones((2**30, 2**28))
    for array in huge, huge[0, :2] + 1:
        with pytest.raises(MemoryError):
            array.wait_to_read(DEADLINE)
    assert_same(nd.ones(LARGE) + 1, np.full(LARGE, 2.0))


def test_floating_point_trouble_gives_no_warning(any_engine):
    for size in 2, 10_000, LARGE:
        zeros = nd.zeros(size, "f4")
        assert_same(1 / zeros, np.full(size, np.inf, "f4"))
        assert_same(zeros * 1e300, np.full(size, np.nan, "f4"))


def test_an_index_that_its_own_write_changes_ends_no_other_failure(any_engine):
    a = nd.array([0, 5, 5, 5])
    fail(a[3:])
    a[a[:1]] = 3
    assert failed_elements(a) == [3]


@pytest.mark.parametrize("size", [3, LARGE])
def test_which_failure_wins_does_not_depend_on_fusion(any_engine, size):
    a, b = fail(np.ones(size), "a"), fail(np.ones(size), "b")
    with pytest.raises(KeyError, match=r"^'b'"):
        (b + a * 2).wait_to_read(DEADLINE)
    result = nd.cond(True, lambda: (a * 2, 1)[1], lambda: 2)
    with pytest.raises(KeyError, match=r"^'a'"):
        result.wait_to_read(DEADLINE)


@cpu_only
def test_neither_a_failure_nor_a_capture_keeps_inputs_alive():
    gc.disable()
    try:
        with nd.cpu(15):
            x, target = nd.ones(LARGE), nd.zeros(1)
            nd.push(lambda read, written: 1 / 0, [x], [target])
            for result in target, nd.cond(x[:2][x[:2] > 0], x.sum, x.sum):
                with pytest.raises((ZeroDivisionError, ValueError)):
                    result.wait_to_read(DEADLINE)
            assert nd.cond(True, x.sum, x.sum).item() == LARGE
            del x
            assert memory_stats().in_use == 0
    finally:
        gc.enable()


def test_a_failure_of_part_of_an_impossible_array_harms_no_worker():
    huge = nd.zeros((2**31, 2**31), nd.int8)
    huge[0, 0] = 1
    with pytest.raises(MemoryError):
        huge.wait_to_read(DEADLINE)
    with contextlib.suppress(MemoryError):
        nd.waitall()


@cpu_only
def test_the_cause_of_a_failure_keeps_no_buffer_alive():
    def inner(buffer):
        raise KeyError

    def outer(buffer):
        try:
            inner(buffer)
        except KeyError as error:
            raise OSError from error

    device, variable = nd.cpu(31), nd.engine.Var()
    nd.push(outer, [nd.ones(LARGE, device=device)], [variable])
    with pytest.raises(OSError, match=r"^"):
        variable.wait_to_read(DEADLINE)
    assert memory_stats(device).in_use == 0

import numpy as np
import pytest

import ndflow as nd
from ndflow.engine._monitor import is_inside
from ndflow.ops.stains import Stains
from tests.helpers import DEADLINE, LARGE, assert_same, cpu_only, fail, masked, notes

pytestmark = pytest.mark.usefixtures("device")


def assert_failed(array, kind=KeyError):
    with pytest.raises(kind):
        array.wait_to_read(DEADLINE)


@pytest.mark.parametrize("size", [3, LARGE])
def test_an_update_that_never_started_is_undone(any_engine, size):
    w, source = nd.ones(size) * 2, nd.ones(size)
    g = source * fail([1.0])
    w -= g
    w *= 3
    assert_failed(w)
    w.clear_error()
    assert_same([w, source], [np.full(size, 2.0), np.ones(size)])
    assert_failed(g)


def test_it_never_waits_and_keeps_its_place(any_engine, gate):
    w = nd.ones(2)
    w[gate.hold([7])] = 0
    before = w + 1
    w.clear_error()
    w += 1
    gate.open()
    assert_same(w, np.full(2, 2.0))
    nd.waitall()  # The failure counts as seen.
    assert_failed(before, IndexError)


@pytest.mark.parametrize(
    "make",
    [
        lambda: fail([1.0]),
        lambda: fail([1.0]) + 1,
        lambda: nd.ones(LARGE) + fail([1.0]),
        lambda: masked(fail([1.0])),
        lambda: fail([1.0]).__iadd__(fail([1.0])),
    ],
    ids=["half written", "never computed", "never fused", "no shape", "lost before"],
)
def test_it_raises_if_there_are_no_good_values(any_engine, make):
    x = make()
    assert_failed(x)
    with pytest.raises(KeyError) as caught:
        x.clear_error()
    assert "no good values" in notes(caught)
    assert_failed(x)


def test_lost_values_stay_failed_if_that_was_not_known_at_the_call(gate):
    x = gate.hold([1.0]) + fail([1.0])
    x.clear_error()
    gate.open()
    assert_failed(x)


def test_it_goes_element_by_element():
    a, bad = nd.arange(8.0).reshape(4, 2), fail([1.0, 1.0])
    a[0], a[1] = bad, bad
    fail(a[2], "half written")
    a[0].clear_error()
    assert_same(a[::3], np.array([[0.0, 1.0], [6.0, 7.0]]))
    assert_failed(a[1])
    with pytest.raises(KeyError, match="half written"):
        a.clear_error()
    assert_same(a[1], np.array([2.0, 3.0]))
    a[2] = 0
    assert a.sum().item() == 19


def test_a_good_array_is_left_alone():
    x = nd.arange(3)
    x.clear_error()
    assert_same(x, np.arange(3))


def test_a_read_raises_the_failure_of_its_first_failed_element():
    a = nd.zeros(3)
    a[2:], a[1:2] = fail([1.0], "earlier"), fail([1.0], "later")
    for view, message in (a, "later"), (a[::-1], "earlier"):
        with pytest.raises(KeyError, match=message):
            view.wait_to_read(DEADLINE)


def test_a_read_only_view_is_refused():
    with pytest.raises(ValueError, match="read-only"):
        nd.broadcast_to(nd.ones(2), (2, 2)).clear_error()


def test_a_power_that_fails_midway_has_written_nothing(any_engine):
    w = nd.array([2, 3, 4])
    w **= nd.array([2, -1, 2])
    assert_failed(w, ValueError)
    w.clear_error()
    assert_same(w, np.array([2, 3, 4]))


@cpu_only
@pytest.mark.parametrize("part", [np.s_[...], np.s_[::-1, 1:]], ids=["whole", "view"])
def test_it_holds_the_engines_lock_for_a_piece_at_a_time(monkeypatch, part):
    a, labels_of, sizes = nd.ones((700, 1000)), Stains._labels_of, []
    a[1:] = fail([1.0])
    fail(a[0, 5:6], "half written")

    def spy(stains, elements):
        labels = labels_of(stains, elements)
        sizes.append(labels.size if is_inside() else 0)
        return labels

    monkeypatch.setattr(Stains, "_labels_of", spy)
    with pytest.raises(KeyError, match="half written"):
        a[part].clear_error()
    monkeypatch.undo()
    assert max(sizes) <= 2**18
    assert_failed(a[0, 5:6])
    a[0, 5] = 1
    assert_same(a[part], np.ones((700, 1000))[part])

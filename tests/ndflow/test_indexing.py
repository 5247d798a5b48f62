import itertools
import math

import numpy as np
import pytest
import trio
import trio.testing
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import ndflow as nd
from tests.helpers import LARGE, assert_same, masked

pytestmark = pytest.mark.usefixtures("device")


@st.composite
def indexed(draw):
    """Draw an array and a key that mixes every kind of entry."""
    shape = draw(arrays.array_shapes(max_dims=4, min_side=0, max_side=4))
    named = draw(st.integers(0, len(shape)))
    has_ellipsis = draw(st.booleans())
    before = draw(st.integers(0, named)) if has_ellipsis else named
    key = []
    for extent in shape[:before] + shape[len(shape) - named + before :]:
        choices = [st.slices(extent), arrays.arrays(bool, extent)]
        if extent:
            integers = st.integers(-extent, extent - 1)
            sizes = st.sampled_from([(), (1,), (2,), (2, 1)])
            choices += [integers, arrays.arrays(int, sizes, elements=integers)]
        key.append(draw(st.one_of(choices)))
    if has_ellipsis:
        key.insert(before, ...)
    for extra in draw(st.lists(st.sampled_from([None, True]), max_size=2, unique=True)):
        key.insert(draw(st.integers(0, len(key))), extra)
    return np.arange(math.prod(shape)).reshape(shape), tuple(key)


@settings(max_examples=500)
@given(indexed(), st.booleans(), st.booleans())
def test_reading_and_writing_match_numpy(drawn, unknown, keys_are_arrays):
    host, key = drawn
    try:
        expected = np.array(host[key])
    except IndexError:
        return
    x = masked(host) if unknown else nd.array(host)
    ours = tuple(nd.array(e) if keys_are_arrays and type(e) is np.ndarray else e for e in key)
    assert_same(x[ours].copy(), expected)
    host[key] = x[ours] = -expected - 1
    host[key] += 3
    x[ours] += 3
    assert_same(x, host)


def test_views_share_memory(any_engine):
    a = nd.ones(6)
    views = [a[:4:2], a.reshape(2, 3).T, a[1, ...], nd.broadcast_to(a, (2, 6))]
    copies = [a[[0, 2]], a[1], a.reshape(2, 3).T.reshape(6), a[nd.array(1)]]
    a[:] = 0
    assert [view.asnumpy().max() for view in views] == [0] * 4
    assert [copy.asnumpy().min() for copy in copies] == [1] * 4


@pytest.mark.parametrize("size", [6, LARGE, 1_000_000])
def test_overlap_acts_as_if_the_source_were_copied_first(any_engine, size):
    for statement in "a[1:] = a[:-1]", "a[1:] += a[:-1]", "a[:] = a[::-1] * 2 + a", "a -= a[1:2]":
        a, host = nd.arange(size), np.arange(size)
        exec(statement, {"a": a})
        exec(statement, {"a": host})
        assert_same(a, host)


def test_scalars_are_snapshots(any_engine):
    a = nd.array([1.0, 2.0])
    a[0], a[1] = a[1], a[0]
    best = loss = a.sum()
    loss += 1
    assert (a.tolist(), best.item(), loss.item()) == ([2, 1], 3, 4)
    with pytest.raises(TypeError, match="scalar result cannot be written"):
        best[...] = 0


def test_an_array_can_stand_for_an_integer_without_a_wait(gate):
    a, held = nd.arange(12).reshape(4, 3), gate.hold([0, 9, 1])
    count = gate.hold(2)
    row, head = a[held.argmax()], a[:count]
    count += 1  # The view keeps the value that it was given.
    row[:] = -1
    assert (row.known_shape, head.known_shape) == ((3,), (None, 3))
    gate.open()
    assert head.tolist() == [[0, 1, 2], [-1, -1, -1]]


def test_disjoint_tiles_do_not_wait_for_each_other(gate):
    a = nd.zeros((4, 4))
    gate.hold(a[:2, :2])
    a[:2, 2:] += 1
    a[2:] = a[:2, 2:].sum()
    assert_same(a[:, 2:], np.array([[1.0, 1], [1, 1], [4, 4], [4, 4]]))
    assert not a[1].is_ready()


def test_order_holds_among_many_regions(gate):
    a, one, snapshots = nd.zeros(600), gate.hold(1.0), []
    for i in range(600):
        a[i] = one * i
        snapshots.append(a[i // 2] + a[(i + 1) % 600])
    gate.open()
    assert_same(a, np.arange(600.0))
    assert_same(nd.stack(snapshots), np.arange(600) // 2 * 1.0)


@pytest.mark.parametrize("shape", [(0,), (0, 3), (2, 0), (0, 0)])
def test_an_empty_axis_of_a_mask_fits_any_axis(shape, device):
    host, mask = np.ones((2, 3)), np.zeros(shape, bool)
    x = nd.array(host)
    x[mask] = 5
    assert_same([x, x[nd.array(mask)]], [host, host[mask]])


def test_a_mask_patches_a_scalar_and_nothing_that_it_came_from_or_went_to(gate, device):
    x = gate.hold([1.0, 5])
    low, high = x[0], x[1]
    earlier = [high * 2, high.reshape(1)]
    for scalar in low, high:
        scalar[scalar > 3] = 3
    gate.open()
    assert_same([low, high, x, *earlier], [1.0, 3.0, np.array([1.0, 5]), 10.0, np.array([5.0])])
    assert nd.isscalar(high)


@pytest.mark.parametrize("name", ["scale", "holder[0]"])
def test_a_compiled_function_sees_a_patched_scalar(name):
    scale, captures = nd.array([2.0, 3]).sum(), []
    names = {"scale": scale, "holder": [scale], "note": lambda: captures.append(1)}
    function = nd.compile(eval(f"lambda x: note() or x * {name}", names))
    before = function(nd.ones(1))
    scale[scale > 3] = 2
    assert_same([before, function(nd.ones(1))], [np.array([5.0]), np.array([2.0])])
    scale.attach_grad()
    function(nd.ones(1))
    scale -= 1
    assert_same(function(nd.ones(1)), np.array([1.0]))
    assert len(captures) == 3


def test_gradients_follow_a_patched_scalar_or_the_patch_is_refused():
    def function(x):
        total = (x * x).sum()
        earlier = total * 2
        total[total > 3] = x[0] * 10
        return total + earlier

    assert_same(nd.grad(function)(nd.array([2.0, 3])), np.array([18.0, 12]))
    assert_same(nd.grad(function)(nd.array([0.5, 1])), np.array([3.0, 6]))
    x = nd.ones(2)
    x.attach_grad()
    with nd.autograd.record():
        total = x.sum()
    total.attach_grad()
    with pytest.raises(TypeError, match="scalar result cannot be written"):
        total[total > 3] = 1


@pytest.mark.parametrize("wait", [nd.NDArray.ready, lambda x: x])
async def test_a_wait_does_not_undo_what_another_task_did_meanwhile(gate, wait):
    x = gate.hold([2.0, 3])
    patched, attached = x.sum(), x.sum()

    async def wait_for(array):
        await wait(array)

    async with trio.open_nursery() as nursery:
        for array in x, patched, attached:
            nursery.start_soon(wait_for, array)
        await trio.testing.wait_all_tasks_blocked()
        x.flags.writeable = False
        patched[patched > 3] = 1
        attached.attach_grad()
        gate.open()
    with nd.autograd.record():
        square = attached * attached
    square.backward()
    assert (x.flags.writeable, patched.item(), attached.grad.item()) == (False, 1, 10)


@pytest.mark.parametrize("question", [np.shares_memory, np.may_share_memory])
def test_views_share_memory_as_numpys_do(question):
    host = np.zeros((4, 6))
    x = nd.array(host)
    keys = ..., np.s_[:, ::2], np.s_[::-1, 1::2], np.s_[:1], np.s_[1:], np.s_[:0]
    for first, second in itertools.combinations_with_replacement(keys, 2):
        assert question(x[first], x[second]) == question(host[first], host[second])
    assert not any(question(x, other) for other in (x.copy(), host, nd.zeros(3, device=nd.cpu())))


def test_scalars_share_memory_with_themselves_alone():
    first, second = (nd.linalg.det(nd.eye(2) * factor) for factor in (1, 3))
    assert np.shares_memory(first, first)
    assert not np.may_share_memory(first, second)

import numpy as np
import pytest

import ndflow as nd
from tests.helpers import DEADLINE, assert_same, cpu_only, fail, masked, notes, this_line

pytestmark = pytest.mark.usefixtures("device")


def test_the_known_mask(any_engine):
    kept = nd.boolean_mask(nd.array([[1, 2, 3], [4, 5, 6], [7, 8, 9]]), nd.array([0, 1, 0]))
    assert_same(kept, np.array([[4, 5, 6]]))


@pytest.mark.parametrize("axis", [0, 1, 2, -1])
@pytest.mark.parametrize("dtype", ["?", "i1", "u8", "f2", "f8", "c8"])
def test_a_mask_of_any_dtype_on_any_axis(axis, dtype):
    data = np.arange(27, dtype="i2").reshape(3, 3, 3)
    mask = np.array([0.25 if dtype[0] in "fc" else 2, 0, 1]).astype(dtype)
    for view in (lambda x: x), (lambda x: x.T[::-1]):
        expected = np.compress(mask != 0, view(data), axis)
        assert_same(nd.boolean_mask(view(nd.array(data)), mask, axis), expected)


def test_masks_and_what_follows_return_before_their_inputs_are_ready(any_engine, gate):
    data, mask = nd.arange(8.0).reshape(4, 2), gate.hold([True, False, True, False])
    kept, out = data[mask], nd.zeros((2, 2))
    results = [
        nd.boolean_mask(data, mask),
        nd.multiply(kept, 2, out=out),
        kept.sum(0),
        kept[1:].reshape(-1),
        nd.unique(kept // 2),
        nd.nonzero(mask)[0],
        nd.extent(kept),
    ]
    known = [(None, 2), (2, 2), (2,), (None,), (None,), (None,), ()]
    assert [result.known_shape for result in results] == known
    assert not any(result.is_ready() for result in results)
    gate.open()
    values = [[[0, 1], [4, 5]], [[0, 2], [8, 10]], [4, 6], [4, 5], [0, 2], [0, 2], 2]
    assert [result.tolist() for result in results] == values


def test_a_shape_is_unknown_until_the_program_waits_for_it(any_engine):
    kept = masked(np.ones((3, 2)))
    nd.waitall()
    assert kept.is_ready()
    assert kept.known_shape == (kept + 1).known_shape == (None, 2)
    assert (kept.shape, kept.known_shape, (kept + 1).known_shape) == ((3, 2),) * 3


def test_the_shape_does_not_wait_for_later_writes(gate):
    kept = gate.hold(masked(np.ones(3)))
    assert nd.extent(kept).item() == len(kept) == 3
    assert not kept.is_ready()


def test_a_mask_that_keeps_nothing():
    kept = nd.boolean_mask(nd.ones((2, 2)), [0, 0]) + 1
    assert (kept.shape, kept.sum().item()) == ((0, 2), 0)


def test_views_of_an_unknown_shape_are_real_views(any_engine):
    kept = masked(np.zeros((3, 2)))
    kept[1:][::-1][0] = 5
    kept[:1].reshape(-1)[0] = 7
    kept[:, :1].reshape(-1)[:] = kept[::2].reshape(-1)[:] = 8  # not proved views, so copies
    kept.T.reshape(-1)[:] = 9
    assert kept.tolist() == [[7, 0], [0, 0], [5, 5]]


@pytest.mark.parametrize(
    ("use", "expected", "message"),
    [
        (lambda kept: kept + nd.ones((3, 2)), ValueError, "add: .* broadcast"),
        (lambda kept: kept[2], IndexError, "index 2 is out of bounds"),
        (lambda kept: kept.reshape(3), ValueError, "reshape: cannot"),
        (lambda kept: kept[2:].max(), ValueError, "max: .* no elements"),
        (lambda kept: nd.boolean_mask(kept, [1, 0, 1]), IndexError, "mask has length 3"),
    ],
)
def test_checks_finish_when_the_op_runs(any_engine, use, expected, message):
    result = use(masked(np.ones((2, 2))))
    with pytest.raises(expected, match=message) as caught:
        result.wait_to_read(DEADLINE)
    assert __file__ in notes(caught)


@cpu_only
def test_an_output_that_turns_out_not_to_fit_is_not_written(any_engine):
    host = np.zeros(3)
    out = nd.asarray(host, copy=False)
    nd.add(masked(np.ones(2)), 1, out=out)
    line = this_line(-1)
    with pytest.raises(ValueError, match=r"shape \(2,\), does not fit") as caught:
        out.wait_to_read(DEADLINE)
    assert line in notes(caught)
    assert host.tolist() == [0, 0, 0]


def test_a_failed_mask_has_no_shape():
    kept = nd.boolean_mask(nd.ones(2), fail([1, 0]))
    kept[...] = 0
    with pytest.raises(KeyError):
        len(kept)
    with pytest.raises(KeyError):
        kept.asnumpy()


@pytest.mark.parametrize(
    ("mask", "axis", "message"),
    [
        ([[1, 0]], 0, "must be 1-D"),
        (1, 0, "must be 1-D"),
        ([1], 0, "length 1"),
        ([1, 0], 2, "axis 2"),
    ],
)
def test_a_mask_that_cannot_fit_is_refused_at_the_call(mask, axis, message):
    with pytest.raises(ValueError, match=f"boolean_mask: .*{message}"):
        nd.boolean_mask(nd.ones((2, 2)), mask, axis)

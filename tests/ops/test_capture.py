"""What capture refuses, and how it says so."""

import numpy as np
import pytest

import ndflow as nd
from tests.helpers import assert_same

pytestmark = pytest.mark.usefixtures("device")


def loop(body, state=None):
    return nd.while_loop(lambda s: True, body, nd.ones(2, "i4") if state is None else state, 2)


def scan(body, data=None):
    return nd.foreach(body, nd.ones((3, 2)) if data is None else data, nd.ones(2))


def branch(first, second):
    return nd.cond(True, lambda: first, lambda: second)


@pytest.mark.parametrize(
    ("call", "expected", "message"),
    [
        (lambda: loop(lambda s: (None, s if s[0] > 0 else -s)), TypeError, "`if`.*nd.cond"),
        (lambda: loop(lambda s: (float(s[0]), s)), TypeError, r"float\(\).*nd.cond"),
        (lambda: loop(lambda s: (np.asarray(s), s)), TypeError, "placeholder"),
        (lambda: loop(lambda s: (len(s[s > 0]), s)), TypeError, r"x.shape\[0\]"),
        (lambda: loop(lambda s: (nd.push(print), s)), RuntimeError, "register_op"),
        (lambda: loop(lambda s: s), TypeError, r"pair \(step_output, new_loop_vars\)"),
        (
            lambda: loop(lambda s: (None, [s, s])),
            ValueError,
            r"expected array, got \[array, array\]",
        ),
        (lambda: loop(lambda s: ("text", s)), TypeError, "step_output must be an array"),
        (
            lambda: loop(lambda s: (None, s.astype("f4"))),
            TypeError,
            "loop_vars has dtype int32 .* float32",
        ),
        (
            lambda: loop(lambda d: (None, {"h": d["h"][0]}), {"h": nd.ones(2)}),
            ValueError,
            r"\['h'\] has shape",
        ),
        (lambda: loop(lambda s: (None, s.to_device(nd.cpu(1)))), ValueError, "to_device"),
        (lambda: loop(lambda s: (None, nd.array(1)), 0.5), TypeError, "dtype float64 .* int64"),
        (lambda: loop(print, []), ValueError, "at least one"),
        (
            lambda: nd.while_loop(lambda s: s, lambda s: (s, s), nd.ones(2)),
            ValueError,
            "one element",
        ),
        (
            lambda: nd.while_loop(lambda s: None, lambda s: (s, s), nd.ones(1)),
            TypeError,
            "result of cond",
        ),
        (lambda: nd.while_loop(print, print, 0, -1), ValueError, "max_iterations"),
        (lambda: nd.while_loop(print, print, 0, 1.5), ValueError, "max_iterations"),
        (lambda: nd.while_loop(print, print, 0, nd.ones(2)), ValueError, "max_iterations"),
        (lambda: scan(lambda x, s: (x, s[:1])), ValueError, "only while_loop lets extents change"),
        (lambda: scan(lambda x, s: (x.__iadd__(1), s)), ValueError, "read-only"),
        (lambda: scan(lambda x, s: (x @ nd.ones(3), s)), ValueError, "matmul"),
        (
            lambda: scan(
                lambda x, s: (nd.asarray(np.ones(2), device=nd.cpu(), copy=False).__iadd__(x), s)
            ),
            ValueError,
            "read-only",
        ),
        (lambda: scan(print, []), ValueError, "at least one array"),
        (lambda: scan(print, [1, 2]), ValueError, "rank 1 or more"),
        (lambda: scan(print, [nd.ones(2), nd.ones(3)]), ValueError, "equally long"),
        (lambda: scan(print, nd.ones(2, device=nd.cpu(1))), ValueError, "to_device"),
        (lambda: nd.cond(nd.ones(2), print, print), ValueError, "one element"),
        (lambda: nd.cond(True, nd.ones(1), print), TypeError, "then_func must be a function"),
        (
            lambda: branch(nd.ones(1), nd.ones(1, "f4")),
            TypeError,
            "float64 in then_func but float32",
        ),
        (lambda: branch(nd.ones(1), nd.ones((1, 1))), ValueError, "ranks must be equal"),
        (lambda: branch({"a": 1}, {"b": 1}), ValueError, "same structure"),
    ],
)
def test_a_mistake_is_raised_at_the_call_and_leaves_no_mode_behind(call, expected, message):
    with pytest.raises(expected, match=message):
        call()
    assert_same(nd.ones(2) + 1, np.full(2, 2.0))


def test_a_placeholder_that_escapes_cannot_be_used():
    leaked = []
    scan(lambda x, s: (leaked.append(x), s))
    (x,) = leaked
    uses = [
        lambda: x + 1,
        lambda: x[0],
        x.asnumpy,
        lambda: scan(lambda _, s: (x, s)),
        lambda: scan(lambda r, s: (r, s), x),
    ]
    for use in uses:
        with pytest.raises(RuntimeError, match="return it from the function"):
            use()
    assert "placeholder" in repr(x)


def test_a_value_that_the_loop_changes_cannot_be_frozen():
    counter = nd.zeros(())

    def body(s):
        counter[...] = int(counter) + 1
        return None, s

    with pytest.raises(RuntimeError, match="frozen at capture"):
        loop(body)
    assert counter.item() == 0


def test_variables_that_share_memory_are_refused_only_if_it_could_show():
    closure = nd.ones(2)

    def shares(writes):
        def body(x, states):
            first, second = states
            if writes:
                second += 1
            return second, (closure, first)

        return nd.foreach(body, nd.ones(3), (nd.zeros(2), nd.zeros(2)))

    assert shares(writes=False)[0].tolist() == [[0, 0], [0, 0], [1, 1]]
    with pytest.raises(ValueError, match=r"states\[0\] shares memory.*copy\(\)"):
        shares(writes=True)


def test_a_slice_of_data_that_the_body_changes_cannot_be_carried():
    data = nd.ones((3, 2))

    def body(row, state):
        data[:] += 1
        return None, row

    with pytest.raises(ValueError, match="shares memory"):
        scan(body, data)

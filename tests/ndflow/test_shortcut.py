"""Small results, which have no chunk or variable until something asks for one."""

import pytest

import ndflow as nd
from tests.helpers import assert_cancelled, fail


@pytest.fixture
def fresh():
    nd.configure(engine="threaded")
    result = nd.array([1.0, 2.0]) + 1
    assert result._known is None
    return result


def test_one_shares_its_memory_with_its_views(fresh):
    fresh[1:] += 10
    assert (fresh + fresh).tolist() == [4, 26]


def test_one_is_ordered_behind_a_write_to_it(fresh, gate):
    gate.hold(fresh)
    fresh[0] = 5
    results = [fresh + 1, nd.ones(2) + fresh, -fresh]
    assert not any(result.is_ready() for result in results)
    gate.open()
    assert [result.tolist() for result in results] == [[6, 4], [6, 4], [-5, -3]]


def test_one_can_fail(fresh):
    with pytest.raises(KeyError):
        (fail(fresh) + 1).wait_to_read()


def test_one_belongs_to_the_scope_that_made_it_and_not_to_the_first_that_uses_it(fresh, gate):
    held = gate.hold([1.0, 1.0])
    with nd.scope() as scope:
        inner = nd.array([1.0, 2.0]) + 1
        inner += held
        fresh += held
        scope.cancel()
        gate.open()
    assert fresh.tolist() == [3, 4]
    assert_cancelled(inner)

"""Seeded random programs, run on ndflow and on NumPy with plain Python control flow."""

import pytest

from ndflow._stress.hosts import Host
from ndflow._stress.performance import perform
from ndflow._stress.runner import watch
from ndflow._stress.writer import Outline
from tests.helpers import DEADLINE


def check(seed, n, statements, depth):
    outline = Outline(n, episodes=1, statements=statements, depth=depth)
    complaint = watch(lambda: perform(seed, outline, [(Host(), 1)]), DEADLINE)
    assert complaint is None, complaint


@pytest.mark.parametrize("seed", range(25))
def test_views_and_in_place_writes(any_engine, seed):
    check(seed, n=3, statements=40, depth=0)


@pytest.mark.parametrize("seed", range(3))
def test_views_and_in_place_writes_in_native_code(any_engine, seed):
    check(seed, n=259, statements=20, depth=0)


@pytest.mark.parametrize("seed", range(20))
def test_nested_control_flow(any_engine, seed):
    check(seed, n=3, statements=16, depth=3)


@pytest.mark.parametrize("seed", range(2))
def test_nested_control_flow_in_native_code(any_engine, seed):
    check(seed, n=259, statements=10, depth=2)

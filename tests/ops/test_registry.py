"""Each op's sample calls: values against NumPy, and gradients against finite differences."""

import numpy as np
import pytest

import ndflow as nd
from ndflow.ops import dispatch
from ndflow.ops.families import indexing, numbers
from ndflow.ops.gradients import CONSTANT
from ndflow.ops.registry import ViewOp, WriteOp
from tests.autograd.oracle import check_second_order, differences
from tests.helpers import assert_same, masked
from tests.ops.registry_oracles import OPS, every_op, expected

FLOWING = {name: op for name, op in OPS.items() if op.gradient is not CONSTANT and name != "detach"}


def call(op, arrays, attributes):
    if isinstance(op, ViewOp):
        return [arrays[0]._apply(op, **attributes)]
    if isinstance(op, WriteOp):
        return [nd.array(arrays[0])._apply(op, *arrays[1:], **attributes)]
    values = dispatch.apply(op, [array._value for array in arrays], attributes)
    return list(map(nd.NDArray._wrap, values))


def with_unknown_length(array):
    return masked(array) if array.ndim else array


def takes_unknown_lengths(op):
    """A window is taken only of memory whose shape is known."""
    return op.name != "strided"


def test_the_search_finds_ops_wherever_they_are_kept():
    assert {indexing.GATHER, indexing.INDEX, numbers.OPERATORS[np.add]} <= set(OPS.values())
    assert OPS["ufuncs_add"].kernel is np.add


@every_op
def test_an_op_has_a_gradient_rule_and_a_sample_of_size_zero(op):
    assert op.gradient is not None or isinstance(op, ViewOp)
    arrays = [x for s in op.samples() for x in (*s.inputs, *expected(op, *s))]
    assert arrays
    assert any(x.size == 0 for x in arrays) or all(x.ndim == 0 for x in arrays)


@every_op
def test_values_shapes_and_dtypes_are_numpys(op, device):
    for hosts, attributes in op.samples():
        wanted, arrays = expected(op, hosts, attributes), list(map(nd.array, hosts))
        assert_same(call(op, arrays, attributes), wanted, 1e-12)
        if takes_unknown_lengths(op):
            assert_same(call(op, list(map(with_unknown_length, arrays)), attributes), wanted, 1e-12)


def weighed(library, results, wanted):
    """Return a scalar that depends, and not linearly, on each element of the float results."""
    total = library.zeros(())
    for result, like in zip(results, wanted, strict=True):
        if like.dtype.kind == "f":
            weights = np.linspace(0.5, 1.5, like.size).reshape(like.shape)
            total = total + (library.sin(result.astype(float)) * weights).sum()
    return total


@pytest.mark.parametrize("op", FLOWING.values(), ids=FLOWING)
def test_gradients_match_differences(op, device):
    for hosts, attributes in op.samples():
        floats = [i for i, host in enumerate(hosts) if host.dtype == float]
        wanted = expected(op, hosts, attributes)
        if floats and all(x.dtype == float or x.dtype.kind in "biu" for x in wanted):
            check_gradients(op, hosts, attributes, floats, wanted)


def check_gradients(op, hosts, attributes, floats, wanted):
    def among_the_others(chosen):
        chosen = dict(zip(floats, chosen, strict=True))
        return [chosen.get(position, host) for position, host in enumerate(hosts)]

    def plain(*chosen):
        return weighed(np, expected(op, among_the_others(chosen), attributes), wanted)

    def function(*chosen, prepare=lambda array: array):
        arrays = [prepare(nd.asarray(item)) for item in among_the_others(chosen)]
        return weighed(nd, call(op, arrays, attributes), wanted)

    points = [hosts[position] for position in floats]
    gradient, slopes = nd.grad(function, range(len(points))), differences(plain, points)
    assert_same(gradient(*map(nd.array, points)), slopes, 1e-6)
    if takes_unknown_lengths(op):
        assert_same(gradient(*map(nd.array, points), prepare=with_unknown_length), slopes, 1e-6)
    check_second_order(function, plain, points)

"""The oracle for gradients: plain Python loops on NumPy arrays, and finite differences of them."""

import numpy as np

import ndflow as nd
from tests.helpers import assert_same, plain


def differences(function, hosts, step=1e-6):
    """Return the central differences of `function(*hosts)` by each element of each host array."""
    gradients = []
    for position, host in enumerate(hosts):
        gradient = np.zeros_like(host)
        for index in np.ndindex(host.shape):
            sides = []
            for sign in 1, -1:
                moved = [np.array(other) for other in hosts]
                moved[position][index] += sign * step
                sides.append(function(*moved))
            gradient[index] = (sides[0] - sides[1]) / (2 * step)
        gradients.append(gradient)
    return tuple(gradients)


def recorded(function, arrays):
    for array in arrays:
        array.attach_grad()
    with nd.autograd.record():
        value = function(*arrays)
    value.backward()
    return value, tuple(array.grad for array in arrays)


def check(program, *hosts, second_order=True):
    """Check `program(library, *arrays)`, a scalar, in every way that it can be differentiated."""
    hosts = [np.array(host, float) for host in hosts]
    everything = range(len(hosts))

    def expected(*hosts):
        return np.float64(program(plain, *hosts))

    def function(*arrays):
        return program(nd, *arrays)

    def arrays():
        return list(map(nd.array, hosts))

    truth = expected(*map(np.array, hosts)), differences(expected, hosts)
    both = nd.value_and_grad(function, everything)
    assert_same(recorded(function, arrays()), truth, 1e-6)
    assert_same(nd.compile(function)(*arrays()), truth[0], 1e-12)
    assert_same(nd.compile(both)(*arrays()), truth, 1e-6)
    assert_same(nd.value_and_grad(nd.compile(function), everything)(*arrays()), truth, 1e-6)
    if second_order:
        check_second_order(function, expected, hosts)


def check_second_order(function, expected, hosts, step=1e-4):
    """Compare the gradient of the slope along a direction with differences of differences."""
    generator = np.random.default_rng(0)
    directions = [generator.normal(size=host.shape) for host in hosts]
    everything = range(len(hosts))

    def slope(*arrays):
        gradients = nd.grad(function, everything)(*arrays)
        return sum((g * d).sum() for g, d in zip(gradients, directions, strict=True))

    def expected_slope(*hosts):
        def at(distance):
            moved = zip(hosts, directions, strict=True)
            return expected(*(np.array(host + distance * d) for host, d in moved))

        return (at(step) - at(-step)) / (2 * step)

    actual = nd.grad(slope, everything)(*map(nd.array, hosts))
    assert_same(actual, differences(expected_slope, hosts, step), 1e-4)

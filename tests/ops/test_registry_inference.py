"""Built-in rules, in both directions: they infer what is forced, and nothing else."""

import itertools

import numpy as np
import pytest

from ndflow.ops.families.elementwise import UFUNCS
from ndflow.ops.families.products import MATMUL
from ndflow.ops.registry import Slice
from ndflow.ops.shapes import compatible
from ndflow.storage.layout import Layout
from tests.ops.registry_oracles import OPS, every_op, expected

F4, F8, BOOL = np.dtype("f4"), np.dtype("f8"), np.dtype(bool)


def partly(shape):
    """Return ways to know a shape: wholly, not at all, by rank, and but for one extent."""
    hidden = [(*shape[:axis], None, *shape[axis + 1 :]) for axis in range(len(shape))]
    return list(dict.fromkeys([shape, None, (None,) * len(shape), *hidden]))


def inferred(rule, known, count, attributes):
    inputs, outputs = rule(list(known[:count]), list(known[count:]), **attributes)
    return [*inputs, *outputs]


def some(choices, limit=60):
    combinations = list(itertools.product(*choices))
    order = np.random.default_rng(0).permutation(len(combinations))
    return [combinations[position] for position in order[:limit]]


@every_op
def test_what_is_inferred_from_some_facts_is_true(op):
    for inputs, attributes in op.samples():
        arrays = [*inputs, *expected(op, inputs, attributes)]
        shapes, dtypes = [x.shape for x in arrays], [x.dtype for x in arrays]
        for known in some(map(partly, shapes)):
            found = inferred(op.infer_shape, known, len(inputs), attributes)
            assert all(compatible(*pair) for pair in zip(found, shapes, strict=True)), known
        for known in some((dtype, None) for dtype in dtypes):
            found = inferred(op.infer_dtype, known, len(inputs), attributes)
            assert all(a is None or a == b for a, b in zip(found, dtypes, strict=True)), known


@pytest.mark.parametrize("op", [UFUNCS[np.add], MATMUL], ids=lambda op: op.name)
def test_broadcasting_is_sound_for_all_small_shapes(op):
    shapes = [shape for rank in range(4) for shape in itertools.product((1, 2), repeat=rank)]
    checked = 0
    for left, right in itertools.product(shapes, repeat=2):
        try:
            truth = [left, right, getattr(np, op.name)(np.ones(left), np.ones(right)).shape]
        except ValueError:
            continue
        for known in some(map(partly, truth), 30):
            assert all(map(compatible, inferred(op.infer_shape, known, 2, {}), truth)), known
            checked += 1
    assert checked > 2000


def solved(rule, known, attributes, merge):
    """Apply a rule of an op with one output until it has nothing to add."""
    for _ in range(3):
        known = list(map(merge, known, inferred(rule, known, len(known) - 1, attributes)))
    return known


def merge_shapes(old, new):
    assert compatible(old, new)
    if old is None or new is None:
        return new if old is None else old
    return tuple(b if a is None else a for a, b in zip(old, new, strict=True))


_ = None
REDUCE = {"axis": 1, "keepdims": False}


@pytest.mark.parametrize(
    ("name", "attributes", "known", "forced"),
    [
        ("matmul", {}, [(_, 3), _, (8, 5)], [(8, 3), (3, 5), (8, 5)]),
        ("matmul", {}, [_, (3, 5), (5,)], [(3,), (3, 5), (5,)]),
        ("matmul", {}, [(2, _), (3, _), _], [(2, 3), (3, _), (2, _)]),
        ("matmul", {}, [(1, 4, 3), _, (2, 4, 5)], [(1, 4, 3), (2, 3, 5), (2, 4, 5)]),
        ("matmul", {}, [(2, 4, 3), _, (2, 4, 5)], [(2, 4, 3), _, (2, 4, 5)]),
        ("matmul", {}, [_, _, (8, 5)], [_, _, (8, 5)]),
        ("ufuncs_exp", {}, [_, (2, _)], [(2, _), (2, _)]),
        ("ufuncs_add", {}, [(3,), _, (2, 3)], [(3,), (2, _), (2, 3)]),
        ("ufuncs_add", {}, [(2, 3), _, (2, 3)], [(2, 3), _, (2, 3)]),
        ("ufuncs_add", {}, [(_, _), (_, 1), (1, 4)], [(1, 4), (1, 1), (1, 4)]),
        ("ufuncs_add", {}, [_, _, ()], [(), (), ()]),
        ("copy", {}, [(2, _), (_, 3)], [(2, 3), (2, 3)]),
        ("concat", {"axis": 0}, [(2, _), _, (5, 3)], [(2, 3), (3, 3), (5, 3)]),
        ("concat", {"axis": -1}, [_, _, (5, 3)], [(5, _), (5, _), (5, 3)]),
        ("concat", {"axis": 0}, [(2, 3), _, _], [(2, 3), (_, 3), (_, 3)]),
        ("stack", {"axis": 1}, [(4, _), _, (_, _, 3)], [(4, 3), (4, 3), (4, 2, 3)]),
        ("transpose", {"axes": None}, [_, (2, 3)], [(3, 2), (2, 3)]),
        ("moveaxis", {"source": 0, "destination": -1}, [_, (2, 3, 4)], [(4, 2, 3), (2, 3, 4)]),
        ("expand_dims", {"axis": -1}, [_, (2, _)], [(2,), (2, 1)]),
        ("squeeze", {"axis": 0}, [_, (2,)], [(1, 2), (2,)]),
        ("squeeze", {"axis": None}, [_, (2,)], [_, (2,)]),
        ("sum", REDUCE, [_, (2, 4)], [(2, _, 4), (2, 4)]),
        ("sum", REDUCE | {"axis": None}, [_, _], [_, ()]),
        ("reshape", {"shape": (2, 6)}, [(_, 3), _], [(4, 3), (2, 6)]),
        ("reshape", {"shape": (-1,)}, [(_, 3), (12,)], [(4, 3), (12,)]),
        ("reshape", {"shape": (-1,)}, [(_, _), (12,)], [(_, _), (12,)]),
        ("reshape", {"shape": (0,)}, [(_, 0), _], [(_, 0), (0,)]),
        ("index", {"key": (0, Slice(1))}, [_, (2, 5)], [(_, _, 5), (2, 5)]),
        ("take", {"axis": 0, "extremes": ()}, [(9, _), _, (2, 3, 4)], [(9, 4), (2, 3), (2, 3, 4)]),
        ("boolean_mask", {"axis": 0}, [_, (4,), (2, 3)], [(4, 3), (4,), (2, 3)]),
        ("boolean_mask", {"axis": 0}, [(4, 3), _, _], [(4, 3), (4,), (_, 3)]),
    ],
)
def test_shapes_that_are_forced(name, attributes, known, forced):
    assert solved(OPS[name].infer_shape, known, attributes, merge_shapes) == forced


@pytest.mark.parametrize(
    ("name", "attributes", "known", "forced"),
    [
        ("ufuncs_negative", {}, [_, F4], [F4, F4]),
        ("ufuncs_exp", {}, [_, F8], [_, F8]),  # An int32 would give that too.
        ("ufuncs_add", {}, [F4, _, F4], [F4, _, F4]),
        ("ufuncs_add", {}, [F8, _, _], [F8, _, _]),
        ("ufuncs_add", {}, [_, _, BOOL], [BOOL, BOOL, BOOL]),
        ("ufuncs_less", {}, [_, _, _], [_, _, BOOL]),
        ("ufuncs_isnan", {}, [_, _], [_, BOOL]),
        ("any", REDUCE, [_, _], [_, BOOL]),
        ("argmax", REDUCE, [_, _], [_, np.dtype(np.intp)]),
        ("max", REDUCE, [_, F8], [F8, F8]),
        ("sum", REDUCE | {"dtype": F4}, [_, _], [_, F4]),
        ("astype", {"dtype": F8}, [_, _], [_, F8]),
        ("copy", {}, [_, F8], [F8, F8]),
        ("boolean_mask", {"axis": 0}, [_, _, F8], [F8, _, F8]),
        ("take", {"axis": 0, "extremes": ()}, [F4, _, _], [F4, _, F4]),
    ],
)
def test_dtypes_that_are_forced(name, attributes, known, forced):
    found = solved(OPS[name].infer_dtype, known, attributes, lambda a, b: b if a is None else a)
    assert list(map(str, found)) == list(map(str, forced))


@pytest.mark.parametrize(
    ("name", "attributes", "inputs", "output", "message"),
    [
        ("matmul", {}, [(2, 2, 3), _], (), "no product of shapes"),
        ("strided", {"window": Layout(1, (2,), (3,))}, [(4,)], _, "lies outside"),
        ("strided", {"window": Layout(1, (3,), (-1,))}, [(4,)], _, "lies outside"),
        ("concat", {"axis": 0}, [(4,), _], (3,), "add up to more"),
        ("reshape", {"shape": (-1,)}, [(_, 3)], (10,), "has the 10 elements"),
    ],
)
def test_an_impossible_call_raises(name, attributes, inputs, output, message):
    with pytest.raises(ValueError, match=message):
        OPS[name].infer_shape(inputs, [output], **attributes)

"""What each relation between slots forces: of their shapes, dtypes and storage types.

A relation takes its link and what is known of each of the link's slots, with None for nothing,
and returns what that forces. It may return less than it was given: the solver merges.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ndflow.ops.families.numbers import OPERATORS
from ndflow.ops.graphs.network import Dynamism, Link, Network, Variable
from ndflow.ops.inference import (
    CSR,
    DENSE,
    ROW_SPARSE,
    SPARSE,
    Known,
    Rule,
    default_storage,
    dtype_rule,
)
from ndflow.ops.registry import Call, ElementwiseOp, Late, substitute
from ndflow.ops.shapes import Shape, compatible, generalize, intersect
from ndflow.ops.sparse.choice import Choice, choose, may_give_sparse
from ndflow.storage.pool import DType
from ndflow.storage.sparse import check_shape

_NUMBERS = {"b": np.dtype(bool), "i": int, "f": float, "c": complex}
# Beyond this many, the combinations of unknown inputs are not tried.
_MOST_TRIED = 3
# No choice of kernel tells higher ranks apart.
_RANKS = {DENSE: (0, 1, 2, 3), CSR: (2,), ROW_SPARSE: (1, 2, 3)}


class Weak(NamedTuple):
    """The dtype of a Python number, which fits in with others and so forces none."""

    held_as: DType

    def __str__(self) -> str:
        return f"a Python {type(self.held_as.type(0).item()).__name__}"


class Aspect:
    """One field of the types. The defaults are for a field that control flow cannot change."""

    noun: str

    def __init__(self, network: Network) -> None:
        self.network = network

    def recorded(self) -> Known:
        raise NotImplementedError

    def check(self, slot: int, fact: Any) -> None:
        """Raise if an input cannot be as the caller says."""

    def merge(self, known: Any, learnt: Any) -> Any:
        """Return all that both say, as `known` itself if that is all. Neither is None."""
        if known != learnt:
            raise TypeError(f"{known} is not {learnt}")
        return known

    def computes(self, link: Link, facts: Known) -> Known:
        """An op's inputs, its late inputs, and its outputs."""
        raise NotImplementedError

    def same(self, link: Link, facts: Known) -> Known:
        return [self._common(facts)] * len(facts)

    def enters(self, link: Link, facts: Known) -> Known:
        """A closure outside a function, and inside it."""
        return self.same(link, facts)

    def either(self, link: Link, facts: Known) -> Known:
        """What each branch returns, and the result."""
        return self.same(link, facts)

    def carries(self, link: Link, facts: Known) -> Known:
        """A loop variable at the start, before a step, after it, at the end, and in any test."""
        return self.either(link, facts)

    def keeps(self, link: Link, facts: Known) -> Known:
        """Like `carries`, for a variable that keeps its shape."""
        return self.carries(link, facts)

    def slices(self, link: Link, facts: Known) -> Known:
        """Data, a slice of it, and a 1-D array with an element for each step."""
        return self.stacks(link, facts)

    def stacks(self, link: Link, facts: Known) -> Known:
        """Like `slices`, for a step output."""
        raise NotImplementedError

    def joins(self, link: Link, facts: Known) -> Known:
        """The 1-D outputs of all the steps, end to end, and that of one step."""
        return self.stacks(link, facts)

    def tests(self, link: Link, facts: Known) -> Known:
        """An array of one element."""
        return facts

    def matches(self, link: Link, facts: Known) -> Known:
        """Arrays of one shape."""
        return facts

    def measures(self, link: Link, facts: Known) -> Known:
        """An array, and a 1-D one that is as long as the axis that the op names."""
        return facts

    def sizes(self, link: Link, facts: Known) -> Known:
        """Like `computes`, but a late input that is an extent is a 1-D array of that length."""
        return facts

    def guess(self, variable: Variable, initial: Any, before: Any) -> Any:
        """Return what a loop variable is before the first step, if that is more than `before`."""
        return None

    def widen(self, guess: Any, after: Any, before: Any) -> Any:
        """Return a guess that also covers what a step made of it, if that is more than `before`."""
        raise NotImplementedError

    def defaults(self) -> Iterator[tuple[Link, int, Any]]:
        """Yield what to assume of slots once nothing more is forced, and the link that asks."""
        yield from ()

    def _common(self, facts: Sequence[Any]) -> Any:
        common = None
        for fact in facts:
            if fact is not None:
                common = fact if common is None else self.merge(common, fact)
        return common


def _split(link: Link, facts: Known) -> tuple[Known, Known, Known]:
    end = len(facts) - link.call.op.num_outputs
    return facts[: end - link.call.late], facts[end - link.call.late : end], facts[end:]


def _apply(rule: Rule, call: Call, inputs: Known, outputs: Known) -> tuple[Known, Known]:
    return rule(list(inputs), list(outputs), **call.attributes)


def _agreed(rows: Sequence[Sequence[Any]]) -> Known:
    return [column[0] if len(set(column)) == 1 else None for column in zip(*rows, strict=True)]


def _rank_of(shape: Shape) -> Shape:
    return shape and (None,) * len(shape)


class Shapes(Aspect):
    noun = "shape"

    def recorded(self) -> Known:
        return [type.shape for type in self.network.types]

    def merge(self, known: Any, learnt: Any) -> Any:
        if known == learnt:
            return known
        if not compatible(known, learnt):
            raise ValueError(f"{known} is not {learnt}")
        merged = intersect(known, learnt)
        return known if merged == known else merged

    def computes(self, link: Link, facts: Known) -> Known:
        inputs, late, outputs = _split(link, facts)
        inputs, outputs = _apply(link.call.op.infer_shape, link.call, inputs, outputs)
        return [*inputs, *[()] * len(late), *outputs]

    def enters(self, link: Link, facts: Known) -> Known:
        return [self._outside(link.slots[0], facts[1]), facts[0]]

    def either(self, link: Link, facts: Known) -> Known:
        first, second, _ = facts
        if any(self.network.dynamism[slot] is Dynamism.RANK for slot in link.slots):
            # The call cannot compare such ranks, so they are free to differ.
            is_alike = compatible(_rank_of(first), _rank_of(second))
            return [None, None, generalize(first, second) if is_alike else None]
        rank = self._common_rank(facts)
        return [rank, rank, generalize(first, second) or rank]

    def carries(self, link: Link, facts: Known) -> Known:
        initial, before, after, *others = facts
        rank = self._common_rank(facts)
        general = generalize(initial, after) or rank
        # The body is first captured with the initial extents, so it must accept those.
        start = self._outside(link.slots[0], rank if before is None else before)
        if start and initial:  # But it may be guarded against empty arrays.
            start = tuple(0 if n == 0 else need for n, need in zip(initial, start, strict=True))
        end = None if initial is None else general
        return [start, general, rank, end, *[general] * (len(others) - 1)]

    def keeps(self, link: Link, facts: Known) -> Known:
        inside = self._common(facts)
        outside = self._common([facts[0], facts[3], self._outside(link.slots[0], inside)])
        return [outside, inside, inside, outside]

    def slices(self, link: Link, facts: Known) -> Known:
        whole, row, steps = facts
        if whole == ():
            raise ValueError("the data must have rank 1 or more")
        if whole is not None and not compatible(whole[:1], steps):
            raise ValueError(f"the loop has {steps[0]} steps, by its other data or its outputs")
        inside = None if row is None else (None, *row)
        outside = self._outside(link.slots[0], inside) or _rank_of(whole)
        return [outside and (*steps, *outside[1:]), whole and whole[1:], whole and whole[:1]]

    def stacks(self, link: Link, facts: Known) -> Known:
        whole, row, steps = facts
        if self.network.dynamism[link.slots[1]] is Dynamism.RANK:
            return facts  # After no steps it is 1-D, whatever the row would have been.
        if whole == ():
            raise ValueError("stacked outputs have rank 1 or more")
        return [None if row is None else (*steps, *row), whole and whole[1:], whole and whole[:1]]

    def joins(self, link: Link, facts: Known) -> Known:
        return [(None,), (None,)]

    def tests(self, link: Link, facts: Known) -> Known:
        return [facts[0] and (1,) * len(facts[0])]

    def matches(self, link: Link, facts: Known) -> Known:
        return self.same(link, facts)

    def measures(self, link: Link, facts: Known) -> Known:
        return [None, facts[0] and (facts[0][link.call.attributes["axis"]],)]

    def sizes(self, link: Link, facts: Known) -> Known:
        inputs, rulers, outputs = _split(link, facts)

        def fill(item: Any) -> Any:
            extent = (rulers[item.number] or [None])[0] if type(item) is Late else None
            return item if extent is None else extent

        attributes = {name: substitute(item, fill) for name, item in link.call.attributes.items()}
        inputs, outputs = link.call.op.infer_shape(inputs, outputs, **attributes)
        return [*inputs, *rulers, *outputs]

    def guess(self, variable: Variable, initial: Any, before: Any) -> Any:
        if variable.keeps_shape or initial is None or before is None:
            return None
        return self._if_more(initial, before)

    def widen(self, guess: Any, after: Any, before: Any) -> Any:
        return None if after is None else self._if_more(generalize(guess, after), before)

    def _if_more(self, shape: Any, known: Any) -> Any:
        merged = intersect(known, shape)
        return None if merged == known else merged

    def _common_rank(self, shapes: Known) -> Any:
        ranks = set(map(_rank_of, shapes)) - {None}
        if len(ranks) > 1:
            raise ValueError("the ranks must be equal")
        return ranks.pop() if ranks else None

    def _outside(self, slot: int, inside: Shape) -> Shape:
        """Return as much of what a function needs of a slot as is sure to be checked."""
        level = self.network.dynamism[slot]
        if level is Dynamism.ROWS:
            return inside and (None, *inside[1:])
        return None if level is Dynamism.RANK else _rank_of(inside) if level else inside


class ShapesAtCall(Shapes):
    """Only what a call knows: nothing is learnt of a dynamic extent from how it is used."""

    matches, sizes = Aspect.matches, Aspect.sizes

    def computes(self, link: Link, facts: Known) -> Known:
        learnt = super().computes(link, facts)
        split = len(facts) - link.call.op.num_outputs
        return [*map(self._outside, link.slots, learnt[:split]), *learnt[split:]]

    def keeps(self, link: Link, facts: Known) -> Known:
        if not self.network.dynamism[link.slots[0]]:
            return super().keeps(link, facts)
        return [None, facts[0], None, facts[0]]


class Dtypes(Aspect):
    noun = "dtype"

    def recorded(self) -> Known:
        facts: Known = [type.dtype for type in self.network.types]
        for slot in self.network.weak:
            facts[slot] = None if facts[slot] is None else Weak(facts[slot])
        return facts

    def merge(self, known: Any, learnt: Any) -> Any:
        super().merge(held_as(known), held_as(learnt))
        return known

    def computes(self, link: Link, facts: Known) -> Known:
        call = link.call
        inputs, late, outputs = _split(link, facts)
        for dtype in map(held_as, late):
            if dtype is not None and dtype.kind not in "iu":
                raise TypeError(f"only an integer array can stand for an integer, got {dtype}")
        outputs = list(map(held_as, outputs))
        op, numbers = call.op, tuple(x if type(x) is Weak else None for x in inputs)
        if not (isinstance(op, ElementwiseOp) and any(numbers) and not call.attributes):
            inputs, outputs = _apply(op.infer_dtype, call, [*map(held_as, inputs)], outputs)
            return [*inputs, *late, *outputs]
        is_untyped = self.network.types[link.slots[-1]].dtype is None
        if all(numbers) and is_untyped and op.kernel in OPERATORS:  # as in `evaluation`
            (dtype,) = Call(OPERATORS[op.kernel], {}).dtypes([*map(held_as, inputs)])
            return [*inputs, Weak(dtype)]
        arrays = [fact for fact in inputs if type(fact) is not Weak]
        arrays, outputs = _with_numbers(op, numbers)(arrays, outputs)
        remaining = iter(arrays)
        return [*(number or next(remaining) for number in numbers), *outputs]

    def either(self, link: Link, facts: Known) -> Known:
        common = self._common([fact for fact in facts if type(fact) is not Weak])
        return [None if type(fact) is Weak else common for fact in facts]

    def stacks(self, link: Link, facts: Known) -> Known:
        common = held_as(self._common(facts[:2]))
        return [common, common, *facts[2:]]

    def guess(self, variable: Variable, initial: Any, before: Any) -> Any:
        return initial if type(initial) is Weak and before is None else None

    def widen(self, guess: Any, after: Any, before: Any) -> Any:
        """A Python number takes the dtype that the body gives it, as it does at capture."""
        if after is None or (type(guess) is Weak) is not (type(after) is Weak):
            return guess if type(after) is Weak else after
        wider = np.result_type(held_as(guess), held_as(after))
        return Weak(wider) if type(guess) is Weak else wider


def held_as(fact: Any) -> Any:
    return fact.held_as if type(fact) is Weak else fact


@functools.cache
def _with_numbers(op: ElementwiseOp, numbers: tuple[Weak | None, ...]) -> Rule:
    """Make the rule for the arrays among an op's inputs. The `numbers` take dtypes from those."""

    def result(*arrays: DType) -> Any:
        remaining = iter(arrays)
        given: Known = [next(remaining) if x is None else _NUMBERS[x.held_as.kind] for x in numbers]
        rows = zip(numbers, given, op.promote(*given), strict=True)
        dtypes = [own if number is None else np.dtype(dtype) for number, own, dtype in rows]
        return op.infer_dtype(dtypes, [None])[1][0]

    return dtype_rule(result)


class Stypes(Aspect):
    noun = "storage type"

    def __init__(self, network: Network, shapes: Known) -> None:
        super().__init__(network)
        self._shapes = shapes

    def recorded(self) -> Known:
        """Only the inputs' hold: the others were chosen when fewer ranks may have been known."""
        inputs = set(self.network.root.inputs)
        return [x.stype if slot in inputs else None for slot, x in enumerate(self.network.types)]

    def computes(self, link: Link, facts: Known) -> Known:
        inputs, late, outputs = _split(link, facts)
        op = link.call.op
        if None not in inputs:
            outputs = _agreed([choice.stypes for choice in self.choices(link, inputs)])
        elif not may_give_sparse(op):
            outputs = [DENSE] * len(outputs)
        elif op.infer_stype is not default_storage:
            inputs, outputs = _apply(op.infer_stype, link.call, inputs, outputs)
        elif set(outputs).intersection(SPARSE) and inputs.count(None) <= _MOST_TRIED:
            # Only a sparse kernel gives a sparse result, and few inputs have one.
            options = ([stype] if stype else [DENSE, *SPARSE] for stype in inputs)
            fitting = [
                stypes
                for stypes in itertools.product(*options)
                for choice in self.choices(link, stypes)
                if all(b in (None, a) for a, b in zip(choice.stypes, outputs, strict=True))
            ]
            if not fitting:
                raise TypeError("it has no kernel with such a result; convert it with tostype")
            inputs = _agreed(fitting)
        return [*inputs, *late, *outputs]

    def choices(self, link: Link, stypes: Sequence[str]) -> list[Choice]:
        """Return what an op may choose for such inputs. It looks at ranks, which may be unknown."""
        options = []
        has_sparse = any(stype in SPARSE for stype in stypes)
        for slot, stype in zip(link.slots, [*stypes, *[DENSE] * link.call.late], strict=False):
            shapes = [self._shapes[slot]]
            if self.network.dynamism[slot] is Dynamism.RANK:
                shapes = [None]  # The op will not know it either.
            elif shapes == [None] and has_sparse and may_give_sparse(link.call.op):
                shapes = [(None,) * rank for rank in _RANKS[stype]]
            type = self.network.types[slot]
            options.append([type._replace(shape=shape, stype=stype) for shape in shapes])
        return [choose(link.call, types) for types in itertools.product(*options)]

    def falls_back(self, link: Link, stypes: Known) -> bool:
        facts = [stypes[slot] for slot in link.slots]
        if link.relation != "computes":
            return link.relation in ("slices", "stacks") and any(x in SPARSE for x in facts[:2])
        inputs = _split(link, facts)[0]
        return None not in inputs and all(x.falls_back for x in self.choices(link, inputs))

    def check(self, slot: int, fact: Any) -> None:
        check_shape(fact, self._shapes[slot])

    def stacks(self, link: Link, facts: Known) -> Known:
        return [DENSE, *facts[1:]]

    def slices(self, link: Link, facts: Known) -> Known:
        return [None, DENSE, None]

    def defaults(self) -> Iterator[tuple[Link, int, Any]]:
        """Only inputs are assumed: what is computed from them follows, or else is in doubt."""
        for slot in self.network.root.inputs:
            if link := self._default_user(slot):
                yield link, slot, DENSE

    def _default_user(self, start: int) -> Link | None:
        """Find an op without a storage rule that is given this array, or one stored like it."""
        network, seen, frontier = self.network, {start}, [start]
        while frontier:
            slot = frontier.pop()
            for link in map(network.links.__getitem__, network.watchers[slot]):
                if link.relation in ("same", "enters", "either", "carries", "keeps"):
                    frontier += set(link.slots) - seen
                    seen.update(link.slots)
                elif link.call.op.infer_stype is default_storage:
                    return link
        return None

"""Reductions as rules on lanes. Each lane reduces some of one result's terms, in their order."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ndflow.ops.families import reductions
from ndflow.ops.families.elementwise import UFUNCS
from ndflow.ops.loops.numbers import FLOAT, INTEGER
from ndflow.ops.native.lanes import Lanes, Operand
from ndflow.ops.registry import Op
from ndflow.storage.pool import DType

_COMBINING: dict[Op, Any] = {
    reductions.SUM: operator.add,
    reductions.PROD: operator.mul,
    reductions.MAX: UFUNCS[np.maximum].lanes,
    reductions.MIN: UFUNCS[np.minimum].lanes,
    reductions.ANY: operator.or_,
    reductions.ALL: operator.and_,
}


class Rule(NamedTuple):
    start: list[Lanes]  # the state after the first term
    step: Callable[..., list[Lanes]]  # from a term, its position and the state, to the next state
    finish: Callable[..., Lanes]  # from the state to the result
    merge: Callable[..., list[Lanes]]  # from the states of two sets of terms to that of both


def neutral(op: Op, dtype: DType) -> float:
    """Return a term that changes no result."""
    if op in (reductions.PROD, reductions.ALL):
        return 1
    if op in (reductions.SUM, reductions.MEAN, reductions.ANY):
        return 0
    if dtype.kind in "iu":
        limits: Sequence[float] = np.iinfo(dtype).min, np.iinfo(dtype).max
    else:
        limits = (-math.inf, math.inf) if dtype.kind == "f" else (0, 1)
    return limits[op in (reductions.MIN, reductions.ARGMIN)]


def rule_of(op: Op, first: Lanes, dtype: DType, count: Operand) -> Rule:
    if op in (reductions.ARGMAX, reductions.ARGMIN):
        return _search(">" if op is reductions.ARGMAX else "<", first)
    if op in (reductions.SUM, reductions.MEAN) and dtype.kind == "f":
        return _sum(first, dtype, count if op is reductions.MEAN else 1)
    combine = _COMBINING[op]
    return Rule(
        [first.astype(dtype)],
        lambda term, position, total: [combine(total, term.astype(dtype))],
        lambda total: total,
        lambda one, other: [combine(*one, *other)],
    )


def _search(symbol: str, first: Lanes) -> Rule:
    """As in NumPy, the first NaN wins."""

    def beats(term: Lanes, best: Lanes) -> Lanes:
        return (term.compare(symbol, best) | term.is_nan()) & ~best.is_nan()

    def step(term: Lanes, position: Lanes, best: Lanes, at: Lanes) -> list[Lanes]:
        wins = beats(term, best)
        return [wins.select(term, best), wins.select(position, at)]

    def merge(one: Sequence[Lanes], other: Sequence[Lanes]) -> list[Lanes]:
        (best, at), (term, position) = one, other
        wins = beats(term, best) | (~beats(best, term) & position.compare("<", at))
        return [wins.select(term, best), wins.select(position, at)]

    start = first.compare("==", 0).astype(INTEGER).constant(0)
    return Rule([first, start], step, lambda best, at: at, merge)


def _sum(first: Lanes, dtype: DType, divisor: Operand) -> Rule:
    """Add in float64, and for a float64 result also add up the errors of rounding."""

    def add(term: Lanes, total: Lanes, error: Lanes) -> list[Lanes]:
        new = total + term
        taken = new - total
        return [
            new,
            error + ((total - (new - taken)) + (term - taken)) if dtype == FLOAT else error,
        ]

    def finish(total: Lanes, error: Lanes) -> Lanes:
        total = abs(error).compare("<", math.inf).select(total + error, total)
        return (total / divisor).astype(dtype)

    start = first.astype(dtype).astype(FLOAT)
    return Rule(
        [start, start.constant(0)],
        lambda term, position, total, error: add(term.astype(dtype).astype(FLOAT), total, error),
        finish,
        lambda one, other: add(other[0], one[0], one[1] + other[1]),
    )

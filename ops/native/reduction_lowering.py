"""Lowering a large reduction to LLVM IR. `reduction` has the scheme, and gives the words."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from llvmlite import ir

from ndflow.ops.loops.numbers import FLOAT, INTEGER
from ndflow.ops.native import folds
from ndflow.ops.native.lanes import Lanes, element_type
from ndflow.ops.native.memory import INDEX
from ndflow.ops.native.program import Fold, Spread, Stride
from ndflow.ops.native.reduction import SEARCHES
from ndflow.ops.native.tile_lowering import Range, Team, Tiles, with_one_nan
from ndflow.storage.pool import DType

State: TypeAlias = list[Lanes]


class _Box(NamedTuple):
    """Where some terms are."""

    address: Any
    result_stride: Any
    term_stride: Any


class Folding:
    def __init__(self, fold: Fold, source: DType, team: Team, tiles: Tiles) -> None:
        self._fold, self._source, self._tiles = fold, source, tiles
        self._team, self._builder = team, team.builder
        self._results = team.next_word(), team.next_word()  # the period, and how many a box has
        self._terms = team.next_word(), team.next_word()
        count, self._boxes, self._runs = (team.next_word() for _ in range(3))  # of one group
        self._batch, self._all_runs = team.next_word(), team.next_word()
        buffer_bytes, self._plane_bytes = team.next_word(), team.next_word()
        self._is_stored = self._builder.icmp_signed("!=", team.next_word(), INDEX(0))
        self._stored_strides = team.next_word(), team.next_word()
        self._last_stored = team.advance(tiles.addresses[0], team.next_word(), INDEX(1))
        # The first counter is of the workers, and each of the others of a group's finished runs.
        self._counters = team.counters()
        self._states, self._out = team.next_pointer(), team.next_pointer()
        self._worker = self._builder.sub(team.count(self._counters, INDEX(0), 1), INDEX(1))
        self._buffer = team.advance(tiles.addresses[-1], self._worker, buffer_bytes)

        zeros = Lanes(self._builder, ir.VectorType(element_type(source), fold.width)(None), source)
        self._neutral = zeros.constant(folds.neutral(fold.op, source))
        divisor = team.repeat(count, INTEGER, fold.width).astype(FLOAT)
        self._rule = folds.rule_of(fold.op, self._neutral, fold.dtype, divisor)

    def emit(self) -> None:
        team, builder, fold, tiles = self._team, self._builder, self._fold, self._tiles
        kept = [loop for loop, is_reduced in enumerate(fold.reduced) if not is_reduced]
        reduced = [loop for loop, is_reduced in enumerate(fold.reduced) if is_reduced]
        add_box = self._add_by_terms if fold.spread is Spread.TERMS else self._add_by_results
        is_one_run = builder.icmp_signed("==", self._runs, INDEX(1))
        run_length = team.count_pieces(self._boxes, self._runs)
        with team.jobs() as job, team.loop(*team.piece(job, self._batch, self._all_runs)) as index:
            group, run = builder.udiv(index, self._runs), builder.urem(index, self._runs)
            first, results = self._span(group, *self._results)
            slot = builder.select(is_one_run, self._worker, index)
            with team.loop(INDEX(0), results, fold.width) as result:
                self._store(slot, result, self._rule.start)
            ranges = tiles.ranges(group, kept)
            with team.loop(*team.piece(run, run_length, self._boxes)) as number:
                box = self._fetch(ranges | tiles.ranges(number, reduced))
                add_box(box, slot, results, *self._span(number, *self._terms))
            with builder.if_then(self._is_last_run(group, is_one_run)):
                self._finish(builder.sub(slot, run), first, results)

    def _span(self, box: Any, period: Any, size: Any) -> tuple[Any, Any]:
        """Return the first of a box's results, or of its terms, and their number."""
        builder, per_period = self._builder, self._team.count_pieces(period, size)
        start, stop = self._team.piece(builder.urem(box, per_period), size, period)
        before = builder.mul(builder.udiv(box, per_period), period)
        return builder.add(before, start), builder.sub(stop, start)

    def _fetch(self, ranges: Mapping[int, Range]) -> _Box:
        """Compute a box into the buffer, unless it can be read where it is stored."""
        builder, itemsize = self._builder, INDEX(self._source.itemsize)
        if self._fold.spread is Spread.RESULTS:
            buffered = _Box(self._buffer, itemsize, builder.mul(self._results[1], itemsize))
        else:
            buffered = _Box(self._buffer, builder.mul(self._terms[1], itemsize), itemsize)
        stored = _Box(self._tiles.corner(0, ranges), *self._stored_strides)
        fits = builder.icmp_unsigned("<=", stored.address, self._last_stored)
        is_in_place = builder.and_(self._is_stored, fits)
        with builder.if_then(builder.not_(is_in_place)):
            self._tiles.compute(ranges, {-1: self._buffer})
        return _Box(*map(partial(builder.select, is_in_place), stored, buffered))

    def _add_by_results(self, box: _Box, slot: Any, results: Any, first: Any, terms: Any) -> None:
        """Each lane takes one result's terms, in their order."""
        team, width = self._team, self._fold.width
        kind = Stride.CONTIGUOUS if self._fold.spread is Spread.RESULTS else Stride.SCATTERED
        with team.loop(INDEX(0), results, width) as result:
            start = team.advance(box.address, result, box.result_stride)

            def step(index: Any, state: State) -> State:
                address = team.advance(start, index, box.term_stride)
                term = team.load(address, self._source, kind, box.result_stride, width)
                position = team.repeat(self._builder.add(first, index), INTEGER, width)
                return self._rule.step(term, position, *state)

            state = self._carry(INDEX(0), terms, 1, self._load(slot, result, width), step)
            self._store(slot, result, state)

    def _add_by_terms(self, box: _Box, slot: Any, results: Any, first: Any, terms: Any) -> None:
        """The lanes share out one result's terms, and are then merged pairwise."""
        team, builder, width = self._team, self._builder, self._fold.width
        # Positions count from the box's first term, in integers about as narrow as the terms.
        narrow = np.dtype(f"i{max(self._source.itemsize, 2)}")
        lanes = ir.VectorType(element_type(narrow), width)(list(range(width)))

        def positions(index: Any) -> Lanes:
            start = team.repeat(builder.trunc(index, element_type(narrow)), narrow, width)
            return start + Lanes(builder, lanes, narrow)

        whole = builder.sub(terms, builder.urem(terms, INDEX(width)))
        is_left = positions(whole).compare("<", team.repeat(terms, INTEGER, width).astype(narrow))
        is_search = self._fold.op in SEARCHES
        start = self._rule.start
        start = [start[0], start[1].astype(narrow)] if is_search else start
        with team.loop(INDEX(0), results) as result:
            row = team.advance(box.address, result, box.result_stride)

            def step(index: Any, state: State, is_real: Lanes | None = None) -> State:
                term = self._vector(row, index, self._source, width)
                term = is_real.select(term, self._neutral) if is_real else term
                return self._rule.step(term, positions(index), *state)

            state = step(whole, self._carry(INDEX(0), whole, width, start, step), is_left)
            while state[0].value.type.count > 1:
                state = self._rule.merge(*zip(*map(_halves, state), strict=True))
            if is_search:
                state[1] = state[1].astype(INTEGER) + team.repeat(first, INTEGER, 1)
            self._store(slot, result, self._rule.merge(self._load(slot, result, 1), state))

    def _is_last_run(self, group: Any, is_one_run: Any) -> Any:
        builder, before = self._builder, self._builder.block
        with builder.if_then(builder.not_(is_one_run)):
            finished = self._team.count(self._counters, builder.add(group, INDEX(1)), 1)
            is_all, counted = builder.icmp_signed("==", finished, self._runs), builder.block
        is_last = builder.phi(is_all.type)
        is_last.add_incoming(is_one_run, before)
        is_last.add_incoming(is_all, counted)
        return is_last

    def _finish(self, first_slot: Any, first: Any, results: Any) -> None:
        """The results go by way of the buffer, because the output has no room for idle lanes."""
        team, builder, width = self._team, self._builder, self._fold.width
        itemsize = INDEX(self._fold.dtype.itemsize)

        def merge(result: Any, run: Any, state: State) -> State:
            return self._rule.merge(state, self._load(builder.add(first_slot, run), result, width))

        with team.loop(INDEX(0), results, width) as result:
            state = self._load(first_slot, result, width)
            state = self._carry(INDEX(1), self._runs, 1, state, partial(merge, result))
            finished = with_one_nan(self._rule.finish(*state))
            team.store(
                team.advance(self._buffer, result, itemsize), finished, Stride.CONTIGUOUS, None
            )
        arguments = [team.advance(self._out, first, itemsize), self._buffer]
        arguments += [builder.mul(results, itemsize), ir.IntType(1)(0)]
        signature = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        builder.call(ir.Function(team.module, signature, "llvm.memcpy.p0.p0.i64"), arguments)

    def _carry(
        self, start: Any, stop: Any, step: int, state: State, body: Callable[[Any, State], State]
    ) -> State:
        """Loop, perhaps not at all, with a state in registers, and return its last value."""
        builder, before = self._builder, self._builder.block

        def merged() -> State:
            phis = [Lanes(builder, builder.phi(part.value.type), part.dtype) for part in state]
            for phi, part in zip(phis, state, strict=True):
                phi.value.add_incoming(part.value, before)
            return phis

        with self._team.loop(start, stop, step) as index:
            inside = merged()
            following, end = body(index, inside), builder.block
        after = merged()
        for phi, part in zip(inside + after, following * 2, strict=True):
            phi.value.add_incoming(part.value, end)
        return after

    # A slot has the states of one run's results, with a plane for each part of a state.

    def _plane(self, slot: Any, part: int) -> Any:
        number = self._builder.add(self._builder.mul(slot, INDEX(2)), INDEX(part))
        return self._team.advance(self._states, number, self._plane_bytes)

    def _load(self, slot: Any, result: Any, width: int) -> State:
        return [
            self._vector(self._plane(slot, part), result, lanes.dtype, width)
            for part, lanes in enumerate(self._rule.start)
        ]

    def _store(self, slot: Any, result: Any, state: State) -> None:
        for part, lanes in enumerate(state):
            itemsize = INDEX(lanes.dtype.itemsize)
            address = self._team.advance(self._plane(slot, part), result, itemsize)
            self._team.store(address, lanes, Stride.CONTIGUOUS, None)

    def _vector(self, array: Any, index: Any, dtype: DType, width: int) -> Lanes:
        address = self._team.advance(array, index, INDEX(dtype.itemsize))
        return self._team.load(address, dtype, Stride.CONTIGUOUS, None, width)


def _halves(lanes: Lanes) -> list[Lanes]:
    builder, value, half = lanes.builder, lanes.value, lanes.value.type.count // 2
    masks = [ir.VectorType(ir.IntType(32), half)(list(range(i, i + half))) for i in (0, half)]
    return [Lanes(builder, builder.shuffle_vector(value, value, x), lanes.dtype) for x in masks]

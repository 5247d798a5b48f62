"""A loop of small ops as machine code, which a worker runs without the GIL."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ndflow.engine._operation import Operation
from ndflow.ops.families import reductions
from ndflow.ops.loops.flattening import Flat
from ndflow.ops.loops.kernel import PAUSED, REPORT, REPORT_SHAPE, LoopKernel, Parts
from ndflow.ops.loops.numbers import BOOL, INTEGER, call
from ndflow.ops.loops.passes import fuse, hoist, in_every_block
from ndflow.ops.loops.statements import (
    Apply,
    Block,
    Branch,
    Constant,
    Fold,
    Guard,
    Map,
    Product,
    Repeat,
    Routine,
    Statement,
    Temporaries,
    Unsuitable,
    expression_of,
    scratch_offsets,
    sources,
    terms,
    walk,
)
from ndflow.ops.native import panels
from ndflow.ops.native.cache import kernel_for
from ndflow.ops.native.functions import BY_LANE, DTYPES, computes, converts, lanes_in_loop
from ndflow.ops.native.program import VECTOR_BYTES
from ndflow.ops.view import View
from ndflow.storage.device import pool_of
from ndflow.storage.pool import Buffer

# Rough times, in nanoseconds. A statement that takes longer is better shared among the workers.
_MOST_FOR_A_STATEMENT = 500_000
_MOST_FOR_A_STEP = 4_000_000
_LAUNCH = 2_000_000
_MOST_UNMETERED = 20  # A branch that takes no longer is not worth counting.
_PER_TERM, _PER_LANE_CALL, _PER_FOLDED, _PER_MULTIPLIED_BYTE = 0.3, 10, 1.5, 0.01
# The time to compile grows faster than their number.
_MOST_STATEMENTS = 1000


class _Optimised(NamedTuple):
    flat: Flat
    cost: float  # of a step
    scratch_bytes: int


class CpuLoop(LoopKernel):
    def __init__(self, parts: Parts) -> None:
        # A compiled function runs the same graphs at every call.
        known, key = parts.call.attributes["body"].notes, parts.geometry()
        if key not in known:
            known[key] = _optimise(parts)
        if known[key] is None:
            raise Unsuitable
        flat, cost, self._scratch_bytes = known[key]
        super().__init__(parts, flat)
        self.most_steps = max(int(_LAUNCH / cost), 1)
        self._routine: Routine = flat.routine
        self._scratch: Buffer | None = None

    def attach(
        self, operation: Operation, first: int, last: int, stacks: Sequence[View], report: View
    ) -> None:
        operation.function = partial(self._launch, first, last, stacks, report)

    def _launch(self, first: int, last: int, stacks: Sequence[View], report: View) -> None:
        is_first = self._scratch is None
        if self._scratch is None:
            self._kernel = kernel_for(self._routine)
            self._scratch = pool_of(self.device).allocate((self._scratch_bytes,), np.dtype(np.int8))
        status = np.empty(REPORT_SHAPE, REPORT.dtype)
        buffers = [status, self._scratch, *map(View.buffer, self.parts.arrays)]
        buffers += map(View.buffer_to_overwrite, stacks)
        words = first, last, is_first, *(buffer.ctypes.data for buffer in buffers)
        began = time.thread_time_ns()  # Not the clock, which would count the wait for the GIL.
        self._kernel((ctypes.c_int64 * len(words))(*words))
        taken = max(time.thread_time_ns() - began, 1)
        steps = int(status[0]) - first
        self.most_steps = max(min(steps * _LAUNCH // taken, 8 * self.most_steps), 1)
        report.chunk.buffer = status


def _optimise(parts: Parts) -> _Optimised | None:
    try:
        flat = parts.flatten()
    except Unsuitable:
        return None
    statements = list(walk(flat.routine.step))
    if len(statements) > _MOST_STATEMENTS or not all(map(_is_supported, statements)):
        return None
    if any(_own_cost(statement) > _MOST_FOR_A_STATEMENT for statement in statements):
        return None
    routine = fuse(hoist(panels.arrange(flat.routine)))
    if (cost := _cost(routine.step) + 1) > _MOST_FOR_A_STEP:
        return None
    routine = _metered(routine)
    return _Optimised(
        flat._replace(routine=routine), cost, scratch_offsets(routine, VECTOR_BYTES)[1]
    )


def _metered(routine: Routine) -> Routine:
    """Count the work of costly branches, and end a launch that has done too much of it.

    A launch's length follows the pace of the last one, which may have taken only cheap branches.
    """
    temporaries = Temporaries(routine.arguments, routine.temporaries)
    spent = temporaries.add((), INTEGER)

    def charged(arm: Block) -> Block:
        cost = int(_cost(arm, with_branches=False))
        return (Map(spent, call(np.add, spent, cost)), *arm) if cost > _MOST_UNMETERED else arm

    def rewrite(block: Block) -> Block:
        return tuple(
            Branch(x.condition, (charged(x.blocks[0]), charged(x.blocks[1])))
            if isinstance(x, Branch)
            else x
            for x in block
        )

    step = in_every_block(routine.step, rewrite)
    if step == routine.step:
        return routine
    reset = Map(spent, Constant(0, INTEGER))
    stop = reset, Guard(Constant(1, BOOL), PAUSED, ())
    pause = Branch(call(np.greater, spent, 4 * _LAUNCH), (stop, ()))
    return Routine(
        routine.arguments, tuple(temporaries.sizes), (*routine.prologue, reset), (pause, *step)
    )


def _calls(statement: Statement) -> list[Apply]:
    expression = expression_of(statement)
    return [term for term in terms(expression) if isinstance(term, Apply)] if expression else []


def _is_supported(statement: Statement) -> bool:
    match statement:
        case Map(target, value) if not converts(value.dtype, target.dtype):
            return False
        case Product(target) if target.dtype.kind == "b":
            return False
        case Fold(target, source, op) if op not in (reductions.ARGMAX, reductions.ARGMIN):
            adds_truths = target.dtype.kind == "b" and op in (reductions.SUM, reductions.PROD)
            return converts(source.dtype, target.dtype) and not adds_truths
    return DTYPES.issuperset(place.dtype for place in sources(statement)) and all(
        computes(lanes_in_loop(op)[1], [x.dtype for x in operands], computed, dtype)
        for op, operands, computed, dtype in _calls(statement)
    )


def _own_cost(statement: Statement) -> float:
    match statement:
        case Product(target, left):
            return target.size * left.shape[2] * target.dtype.itemsize * _PER_MULTIPLIED_BYTE
        case Fold(_, source):
            return source.size * _PER_FOLDED
    each = sum(_PER_LANE_CALL if call.op in BY_LANE else _PER_TERM for call in _calls(statement))
    return (each + _PER_TERM) * (statement.target.size if isinstance(statement, Map) else 1)


def _cost(block: Block, *, with_branches: bool = True) -> float:
    total = 0.0
    for statement in block:
        if isinstance(statement, Branch) and not with_branches:
            continue
        blocks = getattr(statement, "blocks", ())
        inner = max((_cost(x, with_branches=with_branches) for x in blocks), default=0)
        times = statement.times if isinstance(statement, Repeat) else 1
        total += times * (_own_cost(statement) + inner)
    return total

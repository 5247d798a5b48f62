"""Writing statements: temporaries, copies, guards, and views as places."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ndflow.ops.families.indexing import INDEX, free_axes
from ndflow.ops.loops import numbers
from ndflow.ops.loops.numbers import BOOL, INTEGER
from ndflow.ops.loops.statements import (
    Block,
    Expression,
    Guard,
    Map,
    Place,
    Repeat,
    Statement,
    Temporaries,
    Unsuitable,
    apply,
    store,
)
from ndflow.ops.registry import Call, ElementwiseOp, Late
from ndflow.ops.shapes import FixedShape
from ndflow.storage.device import Device
from ndflow.storage.pool import Buffer, DType

Explain: TypeAlias = Callable[..., object]


class Check(NamedTuple):
    """How the host raises the error of a `Guard`, from the values that it reported."""

    call: Call
    dtypes: tuple[DType, ...]
    explain: Explain


class Writer:
    def __init__(self, arguments: int, device: Device) -> None:
        self.statements: list[Statement] = []
        self.checks: list[Check] = []
        self.temporaries = Temporaries(arguments)
        self.device = device

    def map(self, out: Place, op: ElementwiseOp, /, *inputs: Place, **attributes: Any) -> None:
        value = apply(op, *(place.broadcast(out.shape) for place in inputs), **attributes)
        if out.size:
            self.statements.append(Map(out.broadcast(out.shape), value))

    def copy(self, source: Place, dtype: DType | None = None) -> Place:
        out = self.temporaries.add(source.shape, source.dtype if dtype is None else dtype)
        self.assign((out, source))
        return out

    def assign(self, *pairs: tuple[Place, Place]) -> None:
        """Copy sources to targets, as if all the sources were read first."""
        moves = [(target, source) for target, source in pairs if target != source and target.size]
        bases = {target.base for target, _ in moves}
        moves = [(to, self.copy(value) if value.base in bases else value) for to, value in moves]
        self.statements += (store(*pair) for pair in moves)

    def convert(self, call: Call, value: Place, dtype: DType) -> Place:
        """Give a Python number another dtype. As in NumPy, an integer must fit."""
        if value.dtype == dtype:
            return value
        if dtype.kind in "iu" and value.dtype.kind == "i":
            fails = numbers.misfits(value, dtype)
            self.guard(call, fails, [value], lambda host: np.array(host.item(), dtype))
        elif dtype.kind in "iu" and value.dtype != BOOL:
            raise Unsuitable(f"native code does not convert {value.dtype} to {dtype}")
        return self.copy(value, dtype)

    def guard(
        self, call: Call, fails: Expression, values: Sequence[Place], explain: Explain
    ) -> None:
        self.checks.append(Check(call, tuple(value.dtype for value in values), explain))
        self.statements.append(Guard(fails, len(self.checks), tuple(values)))

    def block(self, write: Callable[[], None]) -> Block:
        outer, self.statements = self.statements, []
        write()
        block, self.statements = tuple(self.statements), outer
        return block

    def repeat(self, times: int, write: Callable[[int], None]) -> None:
        """Write a loop. `write` is given the temporary that counts its steps."""
        counter = self.temporaries.add((), INTEGER)
        block = self.block(lambda: write(counter.memory))
        self.statements.append(Repeat(counter, times, (block,)))

    def view(
        self, call: Call, source: Place, late: Sequence[Place], explain: Explain | None = None
    ) -> Place:
        """Apply a view op. `explain` raises the error of a bad index, if not the op's own."""

        def check_shapes(
            *hosts: Buffer, call: Call = call, shape: FixedShape = source.shape
        ) -> None:
            call.bind(hosts).shapes([shape])

        if late:
            source, call = self._rows(call, source, late, explain or check_shapes)
        (shape,) = call.shapes([source.shape])
        layout = call.op.kernel(source.layout, shape, **call.attributes)
        return self.view(call, self.copy(source), ()) if layout is None else source.viewed(layout)

    def _rows(
        self, call: Call, source: Place, late: Sequence[Place], explain: Explain
    ) -> tuple[Place, Call]:
        """Move a place to the rows that late integers pick, which then are the first ones."""
        key = call.attributes.get("key", ())
        if call.op is not INDEX or sum(type(entry) is Late for entry in key) != len(late):
            raise Unsuitable("a view takes an array for a bound or an extent")

        axis, moves = 0, []
        for entry in key:
            if type(entry) is Late:
                if not source.shape[axis]:
                    raise Unsuitable("it indexes an empty axis")
                counted, fails = numbers.position(late[entry.number], source.shape[axis])
                self.guard(call, fails, late, explain)
                index = self.temporaries.add((), INTEGER)
                self.statements.append(Map(index, counted))
                moves.append((index.memory, source.layout.strides[axis]))
            axis += free_axes(key, len(source.shape)) if entry is ... else entry is not None
        moved = source._replace(moves=(*source.moves, *moves))
        return moved, call.bind([np.zeros((), int)] * len(late))

"""Views of real memory, which are also the engine's accesses to it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ndflow.engine._failure import add_note
from ndflow.engine._ledger import Box
from ndflow.engine._scheduler import scheduler
from ndflow.engine._site import describe
from ndflow.engine._variable import EVERYTHING, Access, Variable, failure_in
from ndflow.ops.shapes import FixedShape, Shape, is_fixed
from ndflow.ops.values import Type, Value, with_operands
from ndflow.storage.chunk import Chunk
from ndflow.storage.device import Device
from ndflow.storage.layout import Layout
from ndflow.storage.pool import Buffer, DType

if TYPE_CHECKING:
    from ndflow.ops.fusion import Held


class TrackedChunk(Chunk):
    """A chunk, and what orders the operations on it."""

    # Made on first use: most small results are computed inline and never need one.
    variable: Variable | None = None
    # For a shape that depends on data. Only the chunk's maker writes it, so a wait for the
    # shape does not wait for later writes.
    shape_variable: Variable | None = None
    # The write to this chunk that is being held back for fusion.
    held: Held | None = None
    # Bytes of host data that no queued operation has been charged for yet.
    uploaded = 0


class View(Value):
    operands: tuple[View, ...]

    def __init__(self, chunk: TrackedChunk, shape: Shape) -> None:
        self.chunk = chunk
        self.shape = shape

    @staticmethod
    def new(type: Type) -> View:
        """Return the whole of a chunk that has no memory yet."""
        chunk = TrackedChunk(type.device, type.dtype, type.shape)
        if not is_fixed(type.shape):
            chunk.shape_variable = Variable()
        return View(chunk, type.shape)

    @staticmethod
    def of(buffer: Buffer, device: Device) -> View:
        """Return a view of a C-contiguous buffer that is ready."""
        chunk = TrackedChunk(device, buffer.dtype, buffer.shape)
        chunk.buffer = buffer
        return View(chunk, buffer.shape)

    @property
    def dtype(self) -> DType:
        return self.chunk.dtype

    @property
    def device(self) -> Device:
        return self.chunk.device

    def base_shape(self) -> Shape:
        return self.chunk.shape

    def prerequisites(self) -> list[Access]:
        """Return what must be read to learn where this view's elements are."""
        found = reads_of(self.operands) if self.operands else []
        if self.chunk.shape_variable is not None:
            found.append(self.chunk.shape_variable)
        return found

    # The methods below are for an operation that holds the prerequisites.

    def chunk_shape(self) -> FixedShape:
        buffer = self.chunk.buffer
        shape = self.chunk.shape if buffer is None else buffer.shape
        assert is_fixed(shape)
        return shape

    def settled(self) -> View:
        """Return the same view with nothing left unknown, or raise what its steps raise."""
        if not self.steps and is_fixed(self.shape):
            return self
        view = View(self.chunk, self.layout.shape if self.layout else self.chunk_shape())
        view.layout = self.layout
        view.kind = self.kind
        for step, operands in with_operands(self.steps, self.operands):
            try:
                call = step.call.bind([operand.buffer() for operand in operands])
                derived = view.derive(call)
            except Exception as error:
                add_note(error, f"raised by {describe(step.call.op.name, step.call.where)}")
                raise
            assert derived is not None
            view = derived
        return view

    def buffer(self) -> Buffer:
        layout = self.settled().layout if self.steps else self.layout
        buffer = self.chunk.buffer
        if buffer is None:
            buffer = self.chunk.materialize()
        return buffer if layout is None else layout.window(buffer)

    def buffer_to_overwrite(self) -> Buffer:
        return self.chunk.materialize(clear=False) if self.is_whole() else self.buffer()

    # The engine's `Access` protocol.

    @property
    def variable(self) -> Variable:
        chunk = self.chunk
        variable: Variable = chunk.variable or chunk.__dict__.setdefault("variable", Variable())
        return variable

    @property
    def box(self) -> Box:
        if self.layout is None or not self.element_count():
            return None
        return self.layout.bounds(self.chunk_shape())

    def element_count(self) -> int:
        return math.prod(self.chunk_shape())

    def elements(self, select: Callable[[Buffer], Buffer] | None = None) -> int:
        """Return the elements in view, or those of them that `select` picks.

        Where that cannot be worked out, because an index is bad, the answer is a superset.
        """
        known = failure_in(self.prerequisites()) is None
        if (select is None and self.is_whole()) or not (known or self.layout):
            return EVERYTHING
        try:
            return self._bits(
                self.settled().layout if known else self.layout, select if known else None
            )
        except (IndexError, ValueError, TypeError, MemoryError):
            return EVERYTHING if select is None else self.elements()

    def _bits(self, layout: Layout | None, select: Callable[[Buffer], Buffer] | None) -> int:
        count = self.element_count()
        if not count:
            return EVERYTHING  # An empty array can still have failed.
        layout = layout or Layout.contiguous(self.chunk_shape())
        marks = np.zeros(count, np.bool_)
        if select is None:
            layout.window(marks)[...] = True
        else:
            marks[select(layout.window(np.arange(count)))] = True
        return int.from_bytes(np.packbits(marks, bitorder="little").tobytes(), "little")


class Part:
    """An access that is ordered like its view, but may touch fewer of its elements."""

    def __init__(self, view: View) -> None:
        self.view = view

    @property
    def variable(self) -> Variable:
        return self.view.variable

    @property
    def box(self) -> Box:
        return self.view.box

    def element_count(self) -> int:
        return self.view.element_count()

    def elements(self) -> int:
        raise NotImplementedError


def reads_of(views: Iterable[View]) -> list[Access]:
    """Return the accesses of an operation that reads `views`."""
    accesses: list[Access] = []
    for view in views:
        accesses.append(view)
        if view.operands or view.chunk.shape_variable is not None:
            accesses += view.prerequisites()
    return accesses


def creations_of(views: Sequence[View]) -> list[Access]:
    """Return the accesses of the operation that gives new `views` their shapes and contents."""
    shapes = [view.chunk.shape_variable for view in views if view.chunk.shape_variable]
    return [*views, *shapes]


def constant(value: Any, dtype: DType | None, device: Device) -> View:
    """Return a number as a 0-d array. Like any op, it overflows to infinity without a warning."""
    return View.of(scheduler.context.copy().run(np.array, value, dtype), device)

"""Views of real memory, which are also the engine's accesses to it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ndflow.engine._failure import Failure, add_note
from ndflow.engine._ledger import Ledger
from ndflow.engine._load import Charge
from ndflow.engine._operation import Operation
from ndflow.engine._regions import Box
from ndflow.engine._scheduler import scheduler
from ndflow.engine._scope import current_scope
from ndflow.engine._site import describe
from ndflow.engine._variable import (
    ALL,
    SHAPE,
    SOME,
    Access,
    Claim,
    Mark,
    Progress,
    Variable,
    failure_in,
)
from ndflow.ops.remote import agent_of
from ndflow.ops.shapes import FixedShape, Shape, is_fixed
from ndflow.ops.stains import Elements, Stain, Stains, are_intact, restained
from ndflow.ops.values import Type, Value, with_operands
from ndflow.storage.chunk import Chunk, Twin
from ndflow.storage.device import Device
from ndflow.storage.layout import Layout
from ndflow.storage.pool import Buffer, DType
from ndflow.storage.sparse import DENSE

if TYPE_CHECKING:
    from ndflow.ops.fusion import Held


# Picks elements from an array of the view's shape.
Select: TypeAlias = Callable[[Buffer], Buffer]


class TrackedChunk(Chunk):
    """A chunk, and what orders the operations on it."""

    # Made on first use: most small results are computed inline and never need one.
    variable: Variable | None = None
    # For a shape that depends on data. Only the chunk's maker writes it, so a wait for the
    # shape does not wait for later writes.
    shape_variable: Variable | None = None
    # The write to this chunk that is being held back for fusion.
    held: Held | None = None
    # For backpressure, once an operation has been pushed that finds it in memory.
    charge: Charge | None = None
    mark: Mark | None = None  # It stands for the chunk in a trace, and is made on first use too.
    # In an actor, this is told of each change of the stains, and so is the driver.
    mirror: Callable[[Elements, Stain | None, int], None] | None = None
    history: Any = None  # what gradients need to know of it: see `autograd.tape`
    number: Any = None  # the value of a `constant`, so that printing a graph need not read it

    def __init__(self, device: Device, dtype: DType, shape: Shape) -> None:
        self.device, self.dtype, self.shape = device, dtype, shape  # A call costs 2% of a small op.
        self.home = current_scope.get()

    def marked(self) -> Mark:
        """Return the mark. Call it under the engine's lock."""
        self.mark = mark = self.mark or [self.shape, self.dtype, None]
        return mark


class _ShapeVariable(Variable):
    __slots__ = ()

    coverage = SHAPE


class View(Value):
    operands: tuple[View, ...]

    def __init__(self, chunk: TrackedChunk, shape: Shape) -> None:
        self.chunk = chunk
        self.shape = shape

    @staticmethod
    def new(type: Type) -> View:
        """Return the whole of a chunk that has no memory yet."""
        chunk = TrackedChunk(type.device, type.dtype, type.shape)
        if type.stype != DENSE:
            chunk.stype = type.stype
        if not is_fixed(type.shape):
            chunk.shape_variable = _ShapeVariable(chunk.home)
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

    @property
    def stype(self) -> str:
        return self.chunk.stype

    @property
    def type(self) -> Type:
        chunk = self.chunk
        return Type(self.shape, chunk.dtype, chunk.device, chunk.stype)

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
        view.kind, view.is_detached, view.maker = self.kind, self.is_detached, self.maker
        for step, operands in with_operands(self.steps, self.operands):
            try:
                call = step.call.bind([operand.contents() for operand in operands])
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

    def contents(self) -> Any:
        """Return the buffer of a dense view, and the present layout of a sparse one.

        Those of a remote device are copies, which take a round trip.
        """
        if isinstance(self.chunk.buffer, Twin):
            return agent_of(self.device).fetch(self)
        buffer: Any = self.buffer()
        return buffer if self.chunk.stype == DENSE else buffer.contents

    def buffer_to_overwrite(self) -> Buffer:
        return self.chunk.materialize(clear=False) if self.is_whole() else self.buffer()

    # The engine's `Access` protocol.

    @property
    def variable(self) -> Variable:
        chunk = self.chunk
        if chunk.variable is None:
            chunk.__dict__.setdefault("variable", Variable(chunk.home))
        return chunk.variable  # type: ignore[return-value]

    @property
    def ledger(self) -> Ledger[Operation]:
        return (self.chunk.variable or self.variable).ledger

    @property
    def box(self) -> Box:
        if self.layout is None or 0 in (shape := self.chunk_shape()):
            return None
        return self.layout.bounds(shape)

    def failure(self, select: Select | None = None) -> Failure | None:
        stains: Stains | None = self.variable.stains
        try:
            return stains.first_failure(self.elements(select)) if stains else None
        except MemoryError:
            return stains.any_failure() if stains else None

    def record(
        self, failure: Failure | None, progress: Progress, select: Select | None = None
    ) -> None:
        elements = self._outline() if progress is Progress.DROPPED else self.elements(select)
        stain = Stain(failure, progress is not Progress.TOUCHED) if failure else None
        self.restain(elements, stain)

    def claim(self) -> Claim:
        chunk, layout = self.chunk, self.layout
        mark = chunk.mark or chunk.marked()
        if layout is None and self.shape == chunk.shape:
            return mark
        extents = self.chunk_shape() if layout and chunk.shape_variable else chunk.shape
        return mark, self.shape, layout, extents, ALL

    def rename(self, name: str) -> None:
        """Name the whole chunk, in dumps and in traces. Call it under the engine's lock."""
        self.variable.name = self.chunk.marked()[-1] = name

    def element_count(self) -> int:
        return math.prod(self.chunk_shape())

    def elements(self, select: Select | None = None) -> Elements:
        """Return the elements in view, or those of them that `select` picks.

        Where that cannot be worked out, as with a bad index, the answer is a superset.
        """
        if select is None and self.is_whole():
            return None
        if failure_in(self.prerequisites()) or not self.element_count():
            return self._outline()
        try:
            layout = self.settled().layout
            if select is None:
                return layout
            positions = (layout or Layout.contiguous(self.chunk_shape())).positions(select)
            return np.unique_counts(
                positions
            ).values  # It sorts, which is far quicker than hashing.
        except (IndexError, ValueError, TypeError, MemoryError, RuntimeError):
            return self._outline() if select is None else self.elements()

    def restain(self, elements: Elements, stain: Stain | None) -> None:
        """Give some of the chunk's elements a stain, or none."""
        if elements is not None and 0 in elements.shape:
            return
        variable = self.variable
        if stain and stain.intact:
            is_new = elements is None and self.chunk.buffer is None
            stain = stain._replace(intact=not is_new and are_intact(variable.stains, elements))
        size = 0 if elements is None else self.element_count()
        variable.stains = restained(variable.stains, elements, stain, size)
        if self.chunk.mirror:
            self.chunk.mirror(elements, stain, size)

    def _outline(self) -> Elements:
        """Return a superset of the elements that needs none of the prerequisites."""
        return None if self.box is None else self.layout  # An empty array can still have failed.


class Part:
    """An access that is ordered like its view, but may touch fewer of its elements."""

    def __init__(self, view: View) -> None:
        self.view = view

    @property
    def variable(self) -> Variable:
        return self.view.variable

    @property
    def ledger(self) -> Ledger[Operation]:
        return self.view.ledger

    @property
    def box(self) -> Box:
        return self.view.box

    def failure(self) -> Failure | None:
        return self.view.failure()

    def record(self, failure: Failure | None, progress: Progress) -> None:
        self.view.record(failure, progress)

    def claim(self) -> Claim:
        claim = self.view.claim()
        if isinstance(claim, tuple):
            return *claim[:-1], SOME
        return claim, self.view.shape, None, None, SOME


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


def quietly(function: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """Call NumPy with no floating-point warnings.

    Not `np.errstate`, which sets a context variable: in a finalizer, that can crash Python 3.11.
    """
    return scheduler.context.copy().run(function, *arguments, **named)


def constant(value: Any, dtype: DType | None, device: Device) -> View:
    """Return a number as a 0-d array. Like any op, it overflows to infinity without a warning."""
    view = View.of(quietly(np.array, value, dtype), device)
    view.chunk.number = value
    return view

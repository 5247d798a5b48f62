"""Capture: calling a Python function on placeholders, and recording its ops as a graph.

Python code is imperative and the graph is not. A `Cell` bridges them: it stands for one piece of
memory and names the slot with its current contents, and placeholders are views of cells. So a
write through one view is seen through all the others, as with real arrays.

A *symbol* is a placeholder that belongs to no function. Its slots are `Term`s, and each call on
symbols is a small capture of its own.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias

from ndflow.engine._finalizers import SHIELDED, on_collection
from ndflow.engine._regions import overlap
from ndflow.engine._site import Site, user_site
from ndflow.ops.families.views import DETACH, STRIDED
from ndflow.ops.graph import UPDATE, Graph, GraphBuilder
from ndflow.ops.registry import Call
from ndflow.ops.shapes import Shape
from ndflow.ops.terms import Term, TermBuilder
from ndflow.ops.values import IMMUTABLE, Kind, Step, Type, Value, with_operands
from ndflow.ops.view import TrackedChunk, View, constant
from ndflow.storage.device import Device
from ndflow.storage.layout import Layout
from ndflow.storage.pool import DType

active: ContextVar[Capture | None] = ContextVar("ndflow.capture", default=None)
# While calls are recorded for gradients: the `autograd.tape.Tape`.
taping: ContextVar[Any] = ContextVar("ndflow.taping", default=None)


class Cell:
    history: Any = None  # as on a chunk

    def __init__(self, capture: Capture, type: Type, slot: int, outer: Base | None = None) -> None:
        # Weak, or the cycle would keep closed-over arrays until the garbage collector came.
        self.capture = weakref.ref(capture)
        self.type = type
        self.first_slot = self.slot = slot
        self.outer = outer  # for a closure: the memory that it stands for outside the function

    @property
    def is_written(self) -> bool:
        return self.slot != self.first_slot

    @property
    def is_symbolic(self) -> bool:
        return isinstance(self.slot, Term)


Base: TypeAlias = TrackedChunk | Cell
# A region of real memory that captured code uses.
Footprint: TypeAlias = tuple[TrackedChunk, Layout | None]


class Placeholder(Value):
    def __init__(self, cell: Cell, kind: Kind = Kind.WRITABLE) -> None:
        self.cell = cell
        self.shape = cell.type.shape
        self.kind = kind

    @property
    def dtype(self) -> DType:
        return self.cell.type.dtype

    @property
    def device(self) -> Device:
        return self.cell.type.device

    @property
    def stype(self) -> str:
        return self.cell.type.stype

    def base_shape(self) -> Shape:
        return self.cell.type.shape


def origin(base: Base) -> Base:
    """Follow closures outwards, to the memory that `base` stands for."""
    while isinstance(base, Cell) and base.outer is not None:
        base = base.outer
    return base


def memory_of(value: Value) -> Base:
    assert isinstance(value, View | Placeholder)
    return value.chunk if isinstance(value, View) else origin(value.cell)


@contextmanager
def taped(tape: object) -> Iterator[None]:
    shield = on_collection.set(SHIELDED)  # Finalizers must be neither recorded nor captured.
    token = taping.set(tape)
    try:
        yield
    finally:
        taping.reset(token)
        on_collection.reset(shield)


def whole(base: Base) -> Value:
    return Placeholder(base) if isinstance(base, Cell) else View(base, base.shape)


def base_of(value: Value) -> Base:
    """Return what stands for a value's memory here: under capture, a cell of this function."""
    assert isinstance(value, View | Placeholder)
    base = value.chunk if isinstance(value, View) else value.cell
    recording = active.get()
    return base if recording is None else recording.cell_for(base)


def path_of(value: Value, site: Site | None = None) -> tuple[Step, ...]:
    """Return the view ops that lead from a value's base to the value."""
    path = value.steps
    if (layout := value.layout) is not None:
        path = Step(Call(STRIDED, {"window": layout}, site), layout.shape), *path
    return (*path, Step(Call(DETACH, {}, site), value.shape)) if value.is_detached else path


def may_overlap(first: View, second: View) -> bool:
    """Tell whether two views of one chunk may have an element in common."""
    one, other = first.box, second.box
    return one is None or other is None or overlap(one, other)


def is_symbol(value: Value) -> bool:
    return type(value) is Placeholder and value.cell.is_symbolic


def symbol(name: str, type: Type) -> Placeholder:
    return Placeholder(Cell(Capture(user_site(), symbolic=True), type, Term.new(type, name)))


def current(values: Iterable[Value]) -> Capture | None:
    """Return what records a call on `values`, or None if the call is to run."""
    recording = active.get()
    if recording is None:
        for value in values:
            if type(value) is Placeholder:
                if not value.cell.is_symbolic:
                    raise escaped()
                recording = recording or Capture(user_site(), symbolic=True)
    return recording


def number(value: Any, dtype: DType | None, device: Device) -> View:
    """Return a number as a 0-d array. A function's equal numbers are one input of its graph."""
    view, recording = constant(value, dtype, device), active.get()
    if recording is None:
        return view
    return recording.numbers.setdefault((repr(value), view.dtype, device), view).clone()


def refuse(what: str, advice: str) -> None:
    """Raise if a function is being captured."""
    if active.get() is not None:
        raise RuntimeError(
            f"{what} cannot be captured in a loop body, a branch or a compiled function; {advice}"
        )


def escaped() -> RuntimeError:
    return RuntimeError(
        "this array is a symbol, which has a value only inside nd.Graph, or a placeholder from a "
        "captured function, and has no value outside that function; return it from the function, "
        "instead of assigning it to an outside name"
    )


class Capture:
    """The recording of one function."""

    def __init__(self, site: Site, *, symbolic: bool = False) -> None:
        self.site = site
        self.parent = active.get()
        self.is_paused: bool = self.parent is not None and self.parent.is_paused  # by autograd
        self._is_taped = taping.get() is not None  # as a whole
        self.asks_if_taped = False
        self._is_symbolic = symbolic
        self.parameters: list[Placeholder] = []
        self.results: list[Placeholder] = []
        self.closures: dict[Base, Cell] = {}
        # Of real memory, here and in nested functions. A footprint maps to whether it is written.
        self.footprints: dict[Footprint, bool] = {}
        self.numbers: dict[object, View] = self.parent.numbers if self.parent else {}
        self.read_by_python: set[TrackedChunk] = set()
        self._builder = TermBuilder() if symbolic else GraphBuilder()
        self._result_slots: list[int] = []
        self._open = symbolic

    @contextmanager
    def recording(self) -> Iterator[None]:
        with taped(None):  # The op that runs the function goes on the tape as a whole.
            token = active.set(self)
            self._open = True
            try:
                yield
            finally:
                self._open = False
                active.reset(token)

    def ask_if_taped(self) -> bool:
        """Tell whether a call here will be recorded, and note that the function depends on it."""
        if self.is_paused:
            return False
        self.asks_if_taped = True
        return self._is_taped or (self.parent is not None and self.parent.ask_if_taped())

    def add_parameter(self, type: Type, kind: Kind) -> None:
        cell = Cell(self, type, self._builder.add_slot(type))
        self.parameters.append(Placeholder(cell, kind))

    def add_result(self, value: Value) -> None:
        self.results.append(self.adopt(value))
        self._result_slots.append(self.read(value))

    def record(self, call: Call, inputs: Sequence[int], types: Sequence[Type]) -> list[Placeholder]:
        slots = self._builder.add_node(call, inputs, types)
        return [Placeholder(Cell(self, *pair)) for pair in zip(types, slots, strict=True)]

    def record_write(self, call: Call, target: Value, inputs: Sequence[Value]) -> None:
        placeholder = self.adopt(target)
        cell = self.writable(placeholder.cell)
        others = [self.read(value) for value in (*placeholder.operands, *inputs)]
        update = Call(UPDATE, {"steps": path_of(placeholder, self.site), "write": call}, call.site)
        (cell.slot,) = self._builder.add_node(update, [cell.slot, *others], [cell.type])
        if isinstance(base := origin(cell), TrackedChunk):
            self.footprints[base, placeholder.layout] = True

    def read(self, value: Value) -> int:
        """Return a slot with the contents that `value` has at this point of the function."""
        placeholder = self.adopt(value.detached() if self.is_paused else value)
        slot = placeholder.cell.slot
        for step, operands in with_operands(path_of(placeholder, self.site), placeholder.operands):
            inputs = [slot, *map(self.read, operands)]
            type = placeholder.type._replace(shape=step.shape)
            (slot,) = self._builder.add_node(step.call, inputs, [type])
        if value.kind in IMMUTABLE:
            self._builder.mark(slot, value.kind)
        return slot

    def writable(self, cell: Cell) -> Cell:
        if self._is_symbolic and cell.outer is not None:
            raise TypeError(
                "a symbol has no value to write to an array; write to another symbol, or use "
                "nd.compile, whose functions may write to arrays"
            )
        return cell

    def adopt(self, value: Value) -> Placeholder:
        """Return `value` as a placeholder of this function, closing over it if it is not one."""
        if isinstance(value, View):
            self.footprints.setdefault((value.chunk, value.layout), False)
            cell = self.cell_for(value.chunk)
        else:
            assert isinstance(value, Placeholder)
            cell = self.cell_for(value.cell)
        placeholder = Placeholder(cell, value.kind)
        placeholder.shape, placeholder.layout = value.shape, value.layout
        placeholder.steps, placeholder.operands = value.steps, value.operands
        placeholder.geometry = value.geometry
        placeholder.is_detached, placeholder.maker = value.is_detached, value.maker
        return placeholder

    def cell_for(self, base: Base) -> Cell:
        if self._open and isinstance(base, Cell) and base.is_symbolic:
            return base if self._is_symbolic else self._closure(base)
        if not self._open or (isinstance(base, Cell) and not self._is_within(base.capture())):
            raise escaped()
        if isinstance(base, Cell) and base.capture() is self:
            return base
        return self._closure(base)

    def graph(self, closures: Sequence[Base], written: Sequence[Base]) -> Graph:
        """Return the graph from parameters and `closures` to results and the `written` ones."""
        inputs = [placeholder.cell for placeholder in self.parameters]
        inputs += map(self._closure, closures)
        outputs = [*self._result_slots, *(self._closure(base).slot for base in written)]
        return self._builder.build([cell.first_slot for cell in inputs], outputs)

    def _closure(self, base: Base) -> Cell:
        if base not in self.closures:
            array = whole(base)
            slot = (
                Term.new(array.type, array)
                if self._is_symbolic and isinstance(array, View)
                else self._builder.add_slot(array.type)
            )
            self.closures[base] = Cell(self, array.type, slot, base)
        return self.closures[base]

    def _is_within(self, other: Capture | None) -> bool:
        capture: Capture | None = self
        while capture is not None and capture is not other:
            capture = capture.parent
        return capture is not None

"""The outputs of a loop's steps, gathered as it runs."""

from __future__ import annotations

from typing import Any

from ndflow.ops import eager
from ndflow.ops.control.driver import Driver, Steps
from ndflow.ops.families.indexing import ASSIGN, INDEX
from ndflow.ops.registry import Call, Slice
from ndflow.ops.shapes import Shape, size_of
from ndflow.ops.values import Type
from ndflow.ops.view import View
from ndflow.storage.device import pool_of


def index(driver: Driver, view: View, entry: Any) -> View:
    return eager.view(Call(INDEX, {"key": (entry,)}, driver.call.site), view)


class Stack:
    """One output of all the steps so far, in a buffer that doubles when it is full."""

    def __init__(self, driver: Driver, name: str, type: Type, capacity: int) -> None:
        self._driver = driver
        self._name = name
        self._type = type  # of the whole stack
        self._capacity = capacity
        self.count = 0
        self._rows: View | None = None
        self._row_shape: Any = None

    def append(self, row: View) -> Steps[None]:
        row = yield from self._driver.settle(row)
        self._store(self.extend(row.shape, 1), self.count, row)
        self.count += 1

    def append_all(self, rows: View) -> None:
        shape: Any = rows.shape
        end = self.count + shape[0]
        self._store(self.extend(shape[1:], shape[0]), Slice(self.count, end), rows)
        self.count = end

    def extend(self, row_shape: Shape, rows: int) -> View:
        """Return the buffer, with room for so many more rows."""
        if self._rows is None:
            self._row_shape, self._capacity = row_shape, max(self._capacity, rows)
            self._rows = self._allocate()
        elif row_shape != self._row_shape:
            raise ValueError(
                f"{self._driver.call.op.name}: {self._name} has shape {self._row_shape} at step 0 "
                f"but {row_shape} at step {self.count}; outputs are stacked, so to collect "
                "pieces of different sizes, concat them into a while_loop variable"
            )
        elif self.count + rows > self._capacity:
            self._capacity = max(2 * self._capacity, self.count + rows)
            full, self._rows = self.finish(), self._allocate()
            self._store(self._rows, Slice(stop=self.count), full)
        return self._rows

    def finish(self) -> View:
        if self._rows is not None:
            return index(self._driver, self._rows, Slice(stop=self.count))
        extents = self._type.shape or (0,)
        shape = (0, *(extent or 0 for extent in extents[1:]))
        return View.of(pool_of(self._type.device).zeros(shape, self._type.dtype), self._type.device)

    def _allocate(self) -> View:
        return View.new(self._type._replace(shape=(self._capacity, *self._row_shape)))

    def _store(self, rows: View, entry: Any, value: View) -> None:
        call = Call(ASSIGN, {"fit": "exact"}, self._driver.call.site)
        eager.write(call, index(self._driver, rows, entry), [value])


class Chain(Stack):
    """A 1-D output of all the steps so far, joined end to end."""

    def append(self, row: View) -> Steps[None]:
        row = yield from self._driver.settle(row)
        end = self.count + (size_of(row.shape) or 0)
        self._store(self.extend((), end - self.count), Slice(self.count, end), row)
        self.count = end

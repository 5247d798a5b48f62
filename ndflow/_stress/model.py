"""The serial model: NumPy arrays whose elements can fail, and control flow as plain Python.

It shares no code with the engine. Beside each element is a *mark*: 0 if it is good, and otherwise
the label of its failure, negated if the element's contents are lost.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np

from ndflow.storage.pool import Buffer

Body: TypeAlias = Callable[..., tuple["Array", Any]]


class _Stopped(Exception):
    """An operation has failed inside a loop or a branch."""

    def __init__(self, label: int) -> None:
        self.label = label


def _operator(ufunc: np.ufunc) -> Callable[[Array, Any], Array]:
    return lambda self, other: self.model.compute(ufunc, self, other)


class Array:
    __slots__ = ("marks", "model", "values")

    def __init__(self, model: Model, values: Buffer, marks: Buffer) -> None:
        self.model = model
        self.values = values
        self.marks = marks

    def failure(self) -> int:
        """Return the label of the first failed element, or 0."""
        if not np.count_nonzero(self.marks):
            return 0
        return abs(int(self.marks[self.marks != 0][0]))

    def fail(self, label: int, *, lost: bool = False, index: Any = ...) -> None:
        self.marks[index] = -label if lost or (self.marks[index] < 0).any() else label

    def clear_error(self) -> None:
        self.marks[self.marks > 0] = 0

    __add__ = _operator(np.add)
    __sub__ = _operator(np.subtract)
    __mul__ = _operator(np.multiply)
    __mod__ = _operator(np.remainder)
    __xor__ = _operator(np.bitwise_xor)
    __gt__ = _operator(np.greater)
    __eq__ = _operator(np.equal)  # type: ignore[assignment]

    def __iadd__(self, other: Any) -> Array:
        self.model.write(self, ..., self + other)
        return self

    def __getitem__(self, index: Any) -> Array:
        if isinstance(index, Array):
            return self._masked(index)
        view = Array(self.model, self.values[index], self.marks[index])
        return view if view.values.ndim else view.copy()

    def _masked(self, mask: Array) -> Array:
        if mask.failure():
            return self.model.array(self.values.copy(), first_failure([self, mask]))
        # Only the rows that are picked are read, and in the order of their memory.
        failed = np.argwhere(self.marks)
        failed = failed[mask.values[failed[:, 0]]]
        first = failed[np.argmin(failed @ self.marks.strides)] if len(failed) else None
        label = 0 if first is None else abs(int(self.marks[*first]))
        return self.model.array(self.values[mask.values], label)

    def __setitem__(self, index: Any, value: Array | int) -> None:
        is_itself = isinstance(value, Array) and (
            value.values.__array_interface__ == self.values.__array_interface__
        )
        if not is_itself:
            self.model.write(self, index, value)

    @property
    def T(self) -> Array:
        return Array(self.model, self.values.T, self.marks.T)

    def reshape(self, *shape: int) -> Array:
        return Array(self.model, self.values.reshape(shape), self.marks.reshape(shape))

    def copy(self) -> Array:
        return self.model.compute(np.array, self)

    def sum(self, axis: int | None = None) -> Array:
        return self.model.compute(lambda values: values.sum(axis), self)


def first_failure(operands: Iterable[Array | int]) -> int:
    for operand in operands:
        if isinstance(operand, Array) and (label := operand.failure()):
            return label
    return 0


def _values(operand: Array | int) -> Any:
    return operand.values if isinstance(operand, Array) else operand


class Model:
    """Stands in for the `ndflow` namespace."""

    def __init__(self) -> None:
        self._is_captured = False
        # A failed loop fails all that it might have written. To learn what that is, the model
        # rehearses its functions: their writes are listed here, and not made.
        self.rehearsed: list[Array] | None = None

    def array(self, values: Any, label: int = 0) -> Array:
        """Return a new array. One that has failed never had contents."""
        values = np.asarray(values, order="C")
        marks = np.zeros(values.shape, np.int32)
        if label:
            self._stop_if_captured(label)
            marks[...] = -label
        return Array(self, values, marks)

    def compute(self, function: Callable[..., Any], *operands: Array | int) -> Array:
        return self.array(function(*map(_values, operands)), first_failure(operands))

    def write(self, target: Array, index: Any, value: Array | int) -> None:
        if isinstance(index, Array) and (label := index.failure()):
            self.fail_write(target, label)
        elif label := first_failure([value]):
            self.fail_write(target, label, _values(index))
        elif self.rehearsed is not None:
            self.rehearsed.append(target)
        else:
            target.values[_values(index)] = np.array(_values(value))
            target.marks[_values(index)] = 0

    def fail_write(self, target: Array, label: int, index: Any = ...) -> None:
        """Fail a write that has not started."""
        self._stop_if_captured(label)
        if self.rehearsed is not None:
            self.rehearsed.append(target)
        else:
            target.fail(label, index=index)

    def maximum(self, first: Array, second: Array) -> Array:
        return self.compute(np.maximum, first, second)

    def where(self, condition: Array, first: Array, second: int) -> Array:
        return self.compute(np.where, condition, first, second)

    def sort(self, source: Array, axis: int) -> Array:
        return self.compute(np.sort, source, axis)

    def subtract(self, first: Array, second: int, out: Array) -> None:
        self.write(out, ..., first - second)

    def cond(
        self, predicate: Array, then_func: Callable[[], Array], else_func: Callable[[], Array]
    ) -> Array:
        def run() -> list[Array]:
            if self.rehearsed is not None:
                then_func()
                return [else_func().copy()]
            return [(then_func if predicate.values else else_func)().copy()]

        return self._control([predicate], run)[0]

    def foreach(self, body: Body, data: Array, initial: Array) -> list[Array]:
        def run() -> list[Array]:
            outputs, state = [], initial.copy()
            for step in range(len(data.values)):
                output, state = body(data[step], state)
                outputs.append(output.copy().values)
            return [self.array(outputs), state]

        return self._control([data, initial], run)

    def while_loop(
        self, test: Callable[[Array, int], bool], body: Body, initial: tuple[Array, int]
    ) -> tuple[Array, tuple[Array, None]]:
        """The variables are an array and a counter, whose final value no program uses."""

        def run() -> list[Array]:
            outputs, state, counter = [], initial[0].copy(), initial[1]
            while test(state, counter):
                output, (state, counter) = body(state, counter)
                outputs.append(output.copy().values)
            return [self.array(outputs), state]

        outputs, state = self._control([initial[0]], run)
        return outputs, (state, None)

    def _control(self, operands: list[Array], run: Callable[[], list[Array]]) -> list[Array]:
        label = first_failure(operands)
        if self._is_captured:
            self._stop_if_captured(label)
            return run()
        starts = not label
        self._is_captured = True
        try:
            if starts:
                try:
                    return run()
                except _Stopped as stopped:
                    label = stopped.label
            written: list[Array] = []
            self.rehearsed = written
            results = run()
        finally:
            self._is_captured, self.rehearsed = False, None
        for target in written:
            target.fail(label, lost=starts)
        return [self.array(result.values, label) for result in results]

    def _stop_if_captured(self, label: int) -> None:
        if label and self._is_captured and self.rehearsed is None:
            raise _Stopped(label)

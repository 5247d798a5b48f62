"""Symbols, and the graphs that are built from them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ndflow._convert import ArrayLike, DTypeLike, optional_dtype, to_value
from ndflow._ndarray import NDArray, wrap
from ndflow.engine._site import user_site
from ndflow.ops import capture, evaluation
from ndflow.ops.graph import Program
from ndflow.ops.terms import program_of
from ndflow.ops.values import Type
from ndflow.storage.device import choose_device


def symbol(name: str, shape: Any = None, dtype: DTypeLike = None, stype: Any = None) -> NDArray:
    """Return a named placeholder. None means unknown, also for one axis."""
    known: Any = optional_dtype(dtype)
    return wrap(capture.symbol(name, Type(shape, known, choose_device(None), stype)))


class Graph:
    """The computation of some symbols."""

    __module__ = "ndflow"

    def __init__(self, outputs: Sequence[NDArray]) -> None:
        reader = capture.Capture(user_site(), symbolic=True)
        terms: Any = [reader.read(output._value) for output in outputs]
        self._program = program_of(terms)

    @classmethod
    def _of(cls, program: Program) -> Graph:
        graph = object.__new__(cls)
        graph._program = program
        return graph

    @property
    def inputs(self) -> list[str]:
        return list(self._program.names)

    def __call__(self, /, **arrays: ArrayLike) -> list[NDArray]:
        graph, names, bound = self._program
        inputs = [to_value(arrays[name]) for name in names]
        return list(map(wrap, evaluation.evaluate(evaluation.redrawn(graph), [*inputs, *bound])))

"""The slots of symbols. Each holds what it is made from, so a graph lives as long as its uses."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from ndflow.ops.families.elementwise import COPY
from ndflow.ops.graph import GraphBuilder, Node, Program
from ndflow.ops.registry import Call
from ndflow.ops.values import Kind, Type
from ndflow.ops.view import View

_numbers = itertools.count()


class _Making(NamedTuple):
    call: Call
    inputs: tuple[Term, ...]
    outputs: dict[int, Type]  # by number, since terms that held each other would be a cycle


class Term(int):
    """A slot whose number is its place in the program. An input's source is a name or an array."""

    type: Type
    source: str | View | _Making
    kind: Kind | None = None

    @staticmethod
    def new(type: Type, source: str | View | _Making) -> Term:
        term = Term(next(_numbers))
        term.type, term.source = type, source
        return term


class TermBuilder(GraphBuilder):
    def add_node(self, call: Call, inputs: Any, types: Sequence[Type]) -> tuple[int, ...]:
        making = _Making(call, tuple(inputs), {})
        terms = tuple(Term.new(type, making) for type in types)
        making.outputs.update((int(term), term.type) for term in terms)
        return terms

    def mark(self, slot: Any, kind: Kind) -> None:
        slot.kind = kind


def program_of(outputs: Sequence[Term]) -> Program:
    """Return all that `outputs` are made from, in program order."""
    found, frontier = set(outputs), list(outputs)
    while frontier:
        if isinstance(source := frontier.pop().source, _Making):
            frontier += set(source.inputs) - found
            found.update(source.inputs)
    writers = {
        slot: term.source.call
        for term in found
        if isinstance(term.source, _Making)
        for slot in Node(term.source.call, term.source.inputs, ()).written
    }
    builder = GraphBuilder()
    slots: dict[int, int] = {}
    named: dict[str, int] = {}
    bound: dict[View, int] = {}
    by_chunk: dict[object, int] = {}
    for term in sorted(found):
        source = term.source
        if isinstance(source, str):
            if source in named:
                raise ValueError(
                    f"Graph: two different symbols are named {source!r}; reuse one, or rename it"
                )
            slots[term] = named[source] = builder.add_slot(term.type)
            if term in writers:  # The caller's array must not change.
                copy = Call(COPY, {}, writers[term].site)
                (slots[term],) = builder.add_node(copy, [named[source]], [term.type])
        elif isinstance(source, View):
            if source.chunk not in by_chunk:
                by_chunk[source.chunk] = bound[source] = builder.add_slot(term.type)
            slots[term] = by_chunk[source.chunk]
        elif term not in slots:
            inputs = [slots[other] for other in source.inputs]
            made = builder.add_node(source.call, inputs, list(source.outputs.values()))
            slots.update(zip(source.outputs, made, strict=True))
        if term.kind:
            builder.mark(slots[term], term.kind)
    graph = builder.build([*named.values(), *bound.values()], [slots[term] for term in outputs])
    return Program(graph, tuple(named), tuple(bound))

"""A listing as text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ndflow.ops.graphs.listing import Function, Listing, Variable

_INDENT = "  "


def to_text(listing: Listing) -> str:
    arrays = [variable for variable in listing.bound if not variable.is_number]
    lines = _function("graph", listing.main, arrays, "")
    return "\n".join([*lines, *listing.conflict.splitlines()])


def _function(
    name: str, function: Function, bound: Sequence[Variable], outer: str
) -> Iterator[str]:
    indent = outer + _INDENT
    yield f"{outer}{name}({_names(function.parameters)}):"
    for variable in function.parameters:
        yield f"{indent}{variable.name} : {variable.type}"
    for variable in bound:
        yield f"{indent}{variable.name} = bound array : {variable.type}"
    for line in function.lines:
        text = line.call
        if line.results:
            types = ", ".join(result.type for result in line.results)
            text = f"{_names(line.results)} = {text} : {types}"
        yield f"{indent}{text}{' [falls back]' * line.falls_back}"
        for label, inner in line.functions.items():
            yield from _function(label, inner, (), indent + _INDENT)
    yield f"{indent}return {_names(function.results)}".rstrip()


def _names(variables: Sequence[Variable]) -> str:
    return ", ".join(variable.name for variable in variables)

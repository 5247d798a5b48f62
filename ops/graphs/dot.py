"""A listing in Graphviz's DOT language. Users' names appear only in labels, escaped."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from ndflow.ops.graphs.listing import Function, Line, Listing, Variable

# Graphviz reads backslash codes and HTML entities even in a quoted label.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;", "\n": "\\n"})


def to_dot(listing: Listing) -> str:
    drawing = _Drawing()
    drawing.add_sources([variable for variable in listing.bound if not variable.is_number], 1)
    drawing.add_function(listing.main, 1)
    # An edge inside a cluster would pull its outside end in, so they all come last.
    return "\n".join(["digraph {", "  node [shape=box];", *drawing.nodes, *drawing.edges, "}\n"])


class _Drawing:
    def __init__(self) -> None:
        self.nodes: list[str] = []
        self.edges: list[str] = []
        self._makers: dict[int, str] = {}  # by the variable's number
        self._numbers = itertools.count()

    def add_sources(self, variables: Sequence[Variable], depth: int) -> list[str]:
        for variable in variables:
            label = [f"{variable.name} : {variable.type}"]
            self._makers[variable.number] = self._add_node(label, ", shape=ellipse", depth)
        return [self._makers[variable.number] for variable in variables]

    def add_function(self, function: Function, depth: int) -> tuple[list[str], str]:
        """Return the nodes of its parameters, and that of its results."""
        parameters = self.add_sources(function.parameters, depth)
        for line in function.lines:
            self._add_line(line, depth)
        names = ", ".join(result.name for result in function.results)
        end = self._add_node([f"return {names}"], ", shape=plaintext", depth)
        self._connect(function.results, end)
        return parameters, end

    def _add_line(self, line: Line, depth: int) -> None:
        label = [line.call, *(f"{result.name} : {result.type}" for result in line.results)]
        style = ", color=red" if line.falls_back else ""
        node = self._add_node(label + ["falls back"] * line.falls_back, style, depth)
        self._connect(line.operands, node)
        self._makers.update((result.number, node) for result in line.results)
        indent = "  " * depth
        for name, function in line.functions.items():
            self.nodes.append(
                f'{indent}subgraph cluster_{node}_{name} {{\n{indent}  label="{name}";'
            )
            parameters, end = self.add_function(function, depth + 1)
            self.nodes.append(f"{indent}}}")
            self.edges += [f"  {node} -> {parameter} [style=dashed];" for parameter in parameters]
            self.edges.append(f"  {end} -> {node} [style=dashed];")

    def _add_node(self, label: Iterable[str], style: str, depth: int) -> str:
        node, text = f"n{next(self._numbers)}", "\n".join(label).translate(_ESCAPES)
        self.nodes.append(f'{"  " * depth}{node} [label="{text}"{style}];')
        return node

    def _connect(self, variables: Iterable[Variable], node: str) -> None:
        makers = (self._makers[x.number] for x in variables if not x.is_number)
        self.edges += [f"  {maker} -> {node};" for maker in dict.fromkeys(makers)]

"""Nested lists, tuples and dicts of arrays, taken apart into leaves and put together again."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from ndflow.ops.control.binding import SignatureError


def _children(tree: Any) -> Iterable[tuple[Any, Any]] | None:
    """Return a node's keys and children, or None for a leaf. None is a node with no children."""
    if isinstance(tree, dict):
        return tree.items()
    if isinstance(tree, (list, tuple)):  # A union would be built anew at each call.
        return enumerate(tree)
    return () if tree is None else None


def leaves(tree: Any, name: str) -> dict[str, Any]:
    """Return the leaves in order, each under a name such as `states[1]['h']`."""
    children = _children(tree)
    if children is None:
        return {name: tree}
    return {
        path: leaf
        for key, child in children
        for path, leaf in leaves(child, f"{name}[{key!r}]").items()
    }


def take_apart(tree: Any, found: list[Any]) -> Hashable:
    """Add the leaves to `found`, and return a key of all but the leaves."""
    children = _children(tree)
    if children is None:
        found.append(tree)
        return None
    return type(tree), *[(type(key), key, take_apart(child, found)) for key, child in children]


def rebuild(model: Any, items: Iterator[Any]) -> Any:
    """Return a tree shaped like `model`, with its leaves taken from `items`."""
    if isinstance(model, dict):
        rebuilt = copy.copy(model)  # of the same class
        for key, child in model.items():
            rebuilt[key] = rebuild(child, items)
        return rebuilt
    if isinstance(model, list | tuple):
        children = [rebuild(child, items) for child in model]
        return type(model)(*children) if hasattr(model, "_fields") else type(model)(children)
    return None if model is None else next(items)


def matching_leaves(tree: Any, model: Any, name: str, rule: str) -> dict[str, Any]:
    """Return the leaves of `tree` in the order of `model`'s, which must have the same ones.

    Lists and tuples are interchangeable, and the order of a dict's keys does not matter.
    """
    found, expected = leaves(tree, name), leaves(model, name)
    if found.keys() != expected.keys():
        raise SignatureError(f"{rule}: expected {_outline(model)}, got {_outline(tree)}")
    return {path: found[path] for path in expected}


class _Leaf:
    def __repr__(self) -> str:
        return "array"


def _outline(tree: Any) -> str:
    return repr(rebuild(tree, iter(_Leaf, None)))

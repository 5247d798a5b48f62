"""Attributes as JSON. A tuple is a list, and what JSON lacks is an object with one field: a tag."""

from __future__ import annotations

import math
import reprlib
from typing import Any

import numpy as np

from ndflow.ops.dtypes import check_dtype
from ndflow.ops.families.indexing import Indices, Mask
from ndflow.ops.graphs.archive import Reader, Writer, dtype_name, named_dtype
from ndflow.ops.graphs.fields import expect, expect_all, fields
from ndflow.ops.keys import Key
from ndflow.ops.registry import Late, Slice
from ndflow.storage.layout import Layout

_PYTHON_TYPES = {"bool": bool, "int": int, "float": float, "complex": complex}


class Encoder:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        # Each run draws new keys, so all that matters is which of them are equal.
        self._draws: dict[Key, int] = {}

    def encode(self, item: Any) -> Any:
        kind = type(item)
        if item is None or kind in (bool, int, str) or (kind is float and math.isfinite(item)):
            return item
        if kind is tuple:
            return list(map(self.encode, item))
        tag, content = self._tagged(item, kind)
        return {tag: content}

    def _tagged(self, item: Any, kind: type) -> tuple[str, Any]:
        if kind is float:
            return "float", str(item)
        if kind is complex:
            return "complex", self.encode((item.real, item.imag))
        if kind is bytes:
            return "bytes", item.hex()
        if kind is list:
            return "list", self.encode(tuple(item))
        if kind is set:
            return "set", sorted(self.encode(tuple(item)), key=repr)
        if kind is dict:
            return "dict", self.encode(tuple(item.items()))
        if kind is slice:
            return "slice", self.encode((item.start, item.stop, item.step))
        if item is ...:
            return "ellipsis", None
        if kind is Slice:
            return "range", self.encode(tuple(item))
        if kind is Indices:
            return "indices", self.encode(item.extremes)
        if kind is Mask:
            return "mask", None
        if kind is Late:
            return "late", item.number
        if kind is Key:
            return "draw", self._draws.setdefault(item, len(self._draws))
        if kind is Layout:
            return "window", {name: self.encode(part) for name, part in item._asdict().items()}
        if isinstance(item, np.dtype) and item.isnative:
            return "dtype", dtype_name(check_dtype(item))
        if kind is type and item in _PYTHON_TYPES.values():
            return "number_type", item.__name__
        if kind is type and item in np.sctypeDict.values():
            return "scalar_type", dtype_name(check_dtype(item))
        if kind is np.ndarray or isinstance(item, np.generic):
            check_dtype(item.dtype)
            return "array" if kind is np.ndarray else "scalar", self._writer.add_array(item[...])
        raise TypeError(
            f"a file cannot hold a value of type {kind.__name__}; use numbers, strings, dtypes, "
            "NumPy arrays, and tuples, lists and dicts of them"
        )


def decode(item: Any, reader: Reader) -> Any:
    if type(item) is list:
        return tuple([decode(part, reader) for part in item])
    if type(item) is not dict:
        return item
    match list(item.items()):
        case [("float", "nan" | "inf" | "-inf" as text)]:
            return float(text)
        case [("complex", [real, imaginary])]:
            parts = decode([real, imaginary], reader)
            if set(map(type, parts)) == {float}:
                return complex(*parts)
        case [("bytes", str(digits))]:
            return bytes.fromhex(digits)
        case [("list", list(parts))]:
            return list(decode(parts, reader))
        case [("set", list(parts))]:
            return set(decode(parts, reader))
        case [("dict", list(pairs))]:
            return dict(decode(list(expect_all(pairs, list, "a dict's pairs")), reader))
        case [("slice" | "range" as tag, [_, _, _] as parts)]:
            return (slice if tag == "slice" else Slice)(*decode(parts, reader))
        case [("ellipsis", None)]:
            return ...
        case [("indices", extremes)]:
            return Indices(expect_all(extremes, int, "the extremes"))
        case [("mask", None)]:
            return Mask()
        case [("late", number)]:
            return Late(expect(number, int, "the number of a late input"))
        case [("draw", number)]:
            return Key(0, expect(number, int, "the number of a draw"))
        case [("window", window)]:
            return Layout(*decode(fields(window, "a window", "offset", "shape", "strides"), reader))
        case [("dtype", name)]:
            return named_dtype(name)
        case [("number_type", str(name))] if name in _PYTHON_TYPES:
            return _PYTHON_TYPES[name]
        case [("scalar_type", name)]:
            return named_dtype(name).type
        case [("array", reference)]:
            return reader.array(reference).copy()
        case [("scalar", {"shape": []} as reference)]:
            return reader.array(reference)[()]
    raise ValueError(f"{reprlib.repr(item)} is no known value")

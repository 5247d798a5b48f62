"""Keeping an exception without keeping what its frames refer to.

A failed array holds its exception. If that held frames, of the function that raised it or of a
reader, those would hold the array in turn, and its memory would wait for the garbage collector.
"""

from __future__ import annotations

import builtins
from collections.abc import Generator
from contextlib import suppress
from types import FrameType, FunctionType, GetSetDescriptorType, MemberDescriptorType, TracebackType
from typing import Any, TypeVar

Error = TypeVar("Error", bound=BaseException)

_FIELDS = MemberDescriptorType, GetSetDescriptorType


def detach(error: Error) -> Error:
    """Give an exception, and those chained to it, tracebacks that have lines but no variables."""
    errors: list[BaseException] = [error]
    known = {id(error)}
    for item in errors:
        BaseException.with_traceback(item, _outline(item.__traceback__))
        members = item.exceptions if isinstance(item, BaseExceptionGroup) else ()
        for other in (item.__cause__, item.__context__, *members):
            if other is not None and id(other) not in known:
                known.add(id(other))
                errors.append(other)
    return error


def _outline(entry: TracebackType | None) -> TracebackType | None:
    """An exception that is raised again keeps its old outline, which is shared, not copied."""
    frames = []
    while entry is not None and entry.tb_frame.f_code.co_names != _CODE.co_names:
        frames.append((entry.tb_frame, entry.tb_lineno or 0))
        entry = entry.tb_next
    for frame, line in reversed(frames):
        entry = TracebackType(entry, _stand_in(frame, line), 0, line)
    return entry


def _template() -> Generator[None]:
    yield


_CODE = _template.__code__.replace(co_names=("<stand-in>",))
_NO_COLUMNS = 0xE8  # In a line table: one instruction, followed by its change of line.


def _line_table(offset: int) -> bytes:
    """Put every instruction `offset` lines below the first. Debuggers need a frame's own line."""
    table = [_NO_COLUMNS]
    rest = abs(offset) << 1 | (offset < 0)
    while rest >= 64:  # six bits at a time
        table.append(64 | rest & 63)
        rest >>= 6
    return bytes([*table, rest, *(_NO_COLUMNS, 0) * (len(_CODE.co_code) // 2 - 1)])


def _stand_in(frame: FrameType, line: int) -> FrameType:
    """A cleared frame still has its closure and its callers. A new generator's has neither."""
    real = frame.f_code
    code = _CODE.replace(
        co_filename=real.co_filename,
        co_name=real.co_name,
        co_qualname=real.co_qualname,
        co_firstlineno=real.co_firstlineno,
        co_linetable=_line_table(line - real.co_firstlineno),
    )
    stand_in: FrameType = FunctionType(code, frame.f_globals)().gi_frame
    return stand_in


def duplicate(error: Error) -> Error:
    """Return a copy for a reader to raise, or the exception itself if it cannot be copied.

    Not `copy.copy`, which calls the class with `args`: that fails, or changes the message, for most
    classes that have an `__init__`.
    """
    kind = type(error)
    builtin: Any = next(base for base in kind.__mro__ if vars(builtins).get(base.__name__) is base)
    arguments = (error.message, error.exceptions) if isinstance(error, BaseExceptionGroup) else ()
    if hasattr(kind, "__del__"):
        return error
    try:
        copy: Error = builtin.__new__(kind, *arguments)
    except TypeError:  # An extension's class, with state of its own.
        return error
    vars(copy).update(vars(error))
    if isinstance(notes := vars(error).get("__notes__"), list):
        vars(copy)["__notes__"] = list(notes)
    for base in kind.__mro__[:-1]:
        for name, field in vars(base).items():
            if isinstance(field, _FIELDS) and name != "__dict__":
                with suppress(AttributeError):  # It is not set, or cannot be.
                    value = field.__get__(error)
                    # A built-in field reads as None while it is unset, but prints otherwise.
                    if value is not None or "__slots__" in vars(base):
                        field.__set__(copy, value)
    # Setting the cause has changed this.
    vars(BaseException)["__suppress_context__"].__set__(copy, error.__suppress_context__)
    return copy

"""Keeping an exception without keeping what its frames refer to.

A failed array holds its exception. If that held frames, of the function that raised it or of a
reader, those would hold the array in turn, and its memory would wait for the garbage collector.
"""

from __future__ import annotations

from collections.abc import Generator
from contextlib import suppress
from traceback import walk_tb
from types import FrameType, FunctionType, GetSetDescriptorType, MemberDescriptorType, TracebackType
from typing import Any, TypeVar

Error = TypeVar("Error", bound=BaseException)

_FIELDS = MemberDescriptorType, GetSetDescriptorType


def detach(error: Error) -> Error:
    """Give an exception, and those chained to it, tracebacks that have lines but no variables."""
    errors: list[BaseException] = [error]
    known = {id(error)}
    for item in errors:
        outline = None
        for frame, line in reversed(list(walk_tb(item.__traceback__))):
            outline = TracebackType(outline, _stand_in(frame), 0, line or 0)
        BaseException.with_traceback(item, outline)
        members = item.exceptions if isinstance(item, BaseExceptionGroup) else ()
        for other in (item.__cause__, item.__context__, *members):
            if other is not None and id(other) not in known:
                known.add(id(other))
                errors.append(other)
    return error


def _template() -> Generator[None]:
    yield


# With no position for any instruction, Python prints the traceback's own line and marks no columns.
_CODE = _template.__code__.replace(co_linetable=b"\xf8" * (len(_template.__code__.co_code) // 2))


def _stand_in(frame: FrameType) -> FrameType:
    """A cleared frame still has its closure and its callers. A new generator's has neither."""
    real = frame.f_code
    code = _CODE.replace(
        co_filename=real.co_filename, co_name=real.co_name, co_firstlineno=real.co_firstlineno
    )
    stand_in: FrameType = FunctionType(code, frame.f_globals)().gi_frame
    return stand_in


def duplicate(error: Error) -> Error:
    """Return a copy for a reader to raise, or the exception itself if it cannot be copied.

    Not `copy.copy`, which calls the class with `args`: that fails, or changes the message, for most
    classes that have an `__init__`.
    """
    kind = type(error)
    builtin: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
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
    fields = [
        field
        for base in kind.__mro__[:-1]
        for name, field in vars(base).items()
        if isinstance(field, _FIELDS) and name != "__dict__"
    ]
    # Setting the cause changes `__suppress_context__`, so that comes last.
    for field in *fields, vars(BaseException)["__suppress_context__"]:
        with suppress(AttributeError):  # It is not set, or cannot be.
            if (value := field.__get__(error)) is not None:
                field.__set__(copy, value)
    return copy

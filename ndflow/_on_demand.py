"""The public names for graphs and functions. They are slow to import, so they load at first use.

Invariant: `_importing` is held meanwhile, so a forked child never finds a module half imported.
"""

from __future__ import annotations

import importlib
import os
import sys
import threading
from typing import Any

# A fork takes locks in reverse order of registration, and must take the engine's last.
import ndflow.engine  # noqa: F401

_MODULES = {
    "compile": "ndflow._compile",
    **dict.fromkeys(["cond", "foreach", "while_loop"], "ndflow._control"),
    **dict.fromkeys(["grad", "value_and_grad"], "ndflow._grad"),
    **dict.fromkeys(["Graph", "symbol"], "ndflow._graph"),
}
_CONTROL_GRADIENTS = "ndflow.ops.autograd.branches", "ndflow.ops.autograd.loops"

_importing = threading.RLock()


def load(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'ndflow' has no attribute {name!r}")
    with _importing:
        for module in *_MODULES.values(), *_CONTROL_GRADIENTS:
            importlib.import_module(module)
    function = getattr(sys.modules[_MODULES[name]], name)
    setattr(sys.modules["ndflow"], name, function)
    return function


def list_names() -> list[str]:
    return sorted({*vars(sys.modules["ndflow"]), *_MODULES})


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_importing.acquire,
        after_in_parent=_importing.release,
        after_in_child=_importing.release,
    )

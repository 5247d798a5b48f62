"""Importing late what many programs never need.

Invariant: `importing` is held meanwhile, so a forked child never finds a module half imported.
Take it only outside the engine's lock.
"""

from __future__ import annotations

import os
import threading

# A fork takes locks in reverse order of registration, and must take the engine's last.
import ndflow.engine  # noqa: F401

importing = threading.RLock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=importing.acquire,
        after_in_parent=importing.release,
        after_in_child=importing.release,
    )

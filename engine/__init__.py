"""The dependency engine: variables, the scheduler, workers, waits and traces.

It knows nothing of arrays. Work is pushed with `ndflow.push` and `ndflow.push_async`.
"""

from ndflow.engine import _lifecycle
from ndflow.engine._dump import dump
from ndflow.engine._var import Var

__all__ = ["Var", "dump"]

_lifecycle.install()

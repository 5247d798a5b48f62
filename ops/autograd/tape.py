"""The tape: while it is in `capture.taping`, each call on a followed array becomes a node."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from ndflow.ops import capture, dispatch
from ndflow.ops.autograd.branches import BranchNode
from ndflow.ops.autograd.calls import CallNode, SparseViewNode, WriteNode, kept_by
from ndflow.ops.autograd.history import history_of, origin_of, set_maker, use_of
from ndflow.ops.autograd.loops import LoopNode
from ndflow.ops.control.binding import Binding, Signature
from ndflow.ops.control.kernels import COND
from ndflow.ops.registry import Call, Op, ViewOp
from ndflow.ops.values import Value


class Tape:
    """What `dispatch` calls. The nodes are held by the arrays that they made, not here."""

    def __init__(self, *, copies: bool) -> None:
        self.copies = copies  # a saved value before it is overwritten, instead of losing it

    def replaying(self) -> AbstractContextManager[None]:
        """While a graph's calls are made again, treat saved values as captured code does."""
        return capture.taped(_COPYING)

    def follows(self, values: Iterable[Value]) -> bool:
        return any(map(origin_of, values))

    def needs_gradients(self, values: Iterable[Value]) -> bool:
        return any(node and not node.is_constant for node in map(origin_of, values))

    def record(self, call: Call, inputs: Sequence[Value], results: Sequence[Value]) -> None:
        if isinstance(call.op, ViewOp) and self.follows(inputs):
            set_maker(results, SparseViewNode(call, inputs, results[0]))
        elif self.follows(inputs):
            set_maker(results, CallNode(call, inputs, results))

    def record_write(self, call: Call, target: Value, inputs: Sequence[Value]) -> bool:
        """Record a write that is about to be made. Tell whether there was anything to record."""
        if target.is_detached and any(map(use_of, inputs)):
            raise RuntimeError(
                f"{call.op.name}: a recorded value cannot be written to a detached array, which "
                "shares its memory with the original; write to a copy() of it"
            )
        if target.is_detached or not self.follows([target, *inputs]):
            return False
        node, history = WriteNode(call, target, inputs), history_of(target)
        history.overwrite(target, *node.label, is_whole=False)
        history.set_origin(node)
        return True

    def record_control(
        self, binding: Binding, call: Call, operands: Sequence[Value], results: Sequence[Signature]
    ) -> Sequence[Value]:
        """Apply a control-flow op, and record it."""
        node = (BranchNode if call.op is COND else LoopNode)(binding, call, operands)
        return node.apply(binding, call, operands, results)

    def shield(self, op: Op, inputs: Sequence[Value], target: Value) -> list[Value]:
        """Copy the inputs that an op saves and then overwrites itself, as in `x *= y`."""
        kept = kept_by(op.gradient, tuple(self.needs_gradients([value]) for value in inputs), 1)
        memory = capture.memory_of(target)
        return [
            dispatch.copy(value) if i in kept and capture.memory_of(value) is memory else value
            for i, value in enumerate(inputs)
        ]


_TAPE, _COPYING = Tape(copies=False), Tape(copies=True)


@contextmanager
def recording(is_on: bool) -> Iterator[None]:
    """Turn the tape on or off. A function that is being captured remembers a pause."""
    function = capture.active.get()
    was_paused = function is not None and function.is_paused
    try:
        if function is not None:
            function.is_paused = not is_on
        with capture.taped(_TAPE if is_on else None):
            yield
    finally:
        if function is not None:
            function.is_paused = was_paused

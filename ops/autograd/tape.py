"""The tape: while it is in `capture.taping`, each call on a followed array becomes a node."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ndflow.ops import capture, dispatch
from ndflow.ops.autograd.calls import CallNode, SparseViewNode, WriteNode, kept_by
from ndflow.ops.autograd.history import history_of, origin_of, replaying, set_maker, use_of
from ndflow.ops.registry import Call, Op, ViewOp
from ndflow.ops.values import Value

if TYPE_CHECKING:
    from ndflow.ops.control.binding import Binding, Signature


class Tape:
    """What `dispatch` calls. The nodes are held by the arrays that they made, not here."""

    is_closed = False  # Its nodes count for nothing any more.

    @contextmanager
    def replaying(self) -> Iterator[None]:
        token = replaying.set(True)
        try:
            yield
        finally:
            replaying.reset(token)

    def check_write(self, name: str, targets: Iterable[Value]) -> None:
        """Refuse what would leave it unclear which value of an array its gradient is by."""
        for target in targets:
            if not target.is_detached and history_of(target).is_attached(target.layout):
                raise RuntimeError(
                    f"{name}: an array with a gradient attached cannot be written to while "
                    "recording; write to a copy() of it, or inside `with nd.autograd.pause():`"
                )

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
        if not replaying.get() or self.needs_gradients(inputs):  # A graph has no pause to show.
            self.check_write(call.op.name, [target])
        node, history = WriteNode(call, target, inputs), history_of(target)
        history.overwrite(target, *node.label, is_whole=False)
        history.set_origin(node)
        return True

    def record_control(
        self, binding: Binding, call: Call, operands: Sequence[Value], results: Sequence[Signature]
    ) -> Sequence[Value]:
        """Apply a control-flow op, and record it."""
        # These bring in all of control flow, which is loaded only for a program that uses it.
        from ndflow.ops.autograd.branches import BranchNode
        from ndflow.ops.autograd.loops import LoopNode
        from ndflow.ops.control.kernels import COND

        self.check_write(call.op.name, binding.regions(written=True))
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


@contextmanager
def recording(tape: Tape | None) -> Iterator[None]:
    """Use a tape, or none. A function that is being captured remembers a pause."""
    function = capture.active.get()
    was_paused = function is not None and function.is_paused
    try:
        if function is not None:
            function.is_paused = tape is None
        with capture.taped(tape):
            yield
    finally:
        if function is not None:
            function.is_paused = was_paused


@contextmanager
def temporary() -> Iterator[Tape]:
    """Give the tape that is on, or else one whose nodes end with the block."""
    own = Tape()
    try:
        yield capture.taping.get() or own
    finally:
        own.is_closed = True

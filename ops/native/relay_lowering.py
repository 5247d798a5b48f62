"""The LLVM IR that takes a worker through the kernels of a `relay`."""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from ndflow.ops.native.memory import INDEX, Function
from ndflow.ops.native.program import GATE_CLOSED

_WORKER = 2  # what each one inside adds to a gate
# About a fifth of a millisecond: longer than a job, unless its worker has lost its core.
_MOST_SPINS = 1 << 19


def lower() -> str:
    function = Function()
    builder = function.builder
    with function.loop(INDEX(0), function.word(0)) as position:
        first = builder.add(builder.mul(position, INDEX(3)), INDEX(1))
        kernel, words, gate = (
            function.advance(function.words, builder.add(first, INDEX(word)), INDEX(8))
            for word in range(3)
        )
        _pass_through(builder, gate, kernel, words)
        _await_end(function, gate)
    builder.ret_void()
    return str(function.module)


def _pass_through(builder: Any, gate: Any, kernel: Any, words: Any) -> None:
    def is_open(state: Any) -> Any:
        return builder.icmp_signed("==", builder.and_(state, INDEX(GATE_CLOSED)), INDEX(0))

    # It looks first, so that a late worker does not make an ended kernel seem busy.
    with builder.if_then(is_open(_look_at(builder, gate))):
        with builder.if_then(is_open(builder.atomic_rmw("add", gate, INDEX(_WORKER), "acq_rel"))):
            entry = builder.inttoptr(builder.load(kernel, typ=INDEX), builder.function.type)
            builder.call(entry, [builder.load(words, typ=ir.PointerType())])
            builder.atomic_rmw("or", gate, INDEX(GATE_CLOSED), "acq_rel")
        builder.atomic_rmw("sub", gate, INDEX(_WORKER), "acq_rel")


def _await_end(function: Function, gate: Any) -> None:
    """Go on once a kernel has ended, or return if that takes long."""
    builder = function.builder
    ended = builder.append_basic_block()
    with function.loop(INDEX(0), INDEX(_MOST_SPINS)):
        has_ended = builder.icmp_signed("==", _look_at(builder, gate), INDEX(GATE_CLOSED))
        with builder.if_then(has_ended):
            builder.branch(ended)
    builder.ret_void()
    builder.position_at_end(ended)


def _look_at(builder: Any, gate: Any) -> Any:
    return builder.load_atomic(gate, "acquire", 8, typ=INDEX)

"""Compiling a program to machine code."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable
from contextlib import suppress

from llvmlite import binding

from ndflow.ops.loops.statements import Routine
from ndflow.ops.native import loop_lowering, lowering
from ndflow.ops.native.memory import ENTRY
from ndflow.ops.native.program import Program


@functools.cache
def host() -> tuple[str, str]:
    """Return this processor's name and features. Without them, LLVM emits no wide vectors."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    features = ""
    with suppress(RuntimeError):  # LLVM cannot detect them on every platform.
        features = binding.get_host_cpu_features().flatten()
    return binding.get_host_cpu_name(), features


class Kernel:
    """Machine code, which lives as long as this object. A call releases the GIL."""

    def __init__(self, program: Program | Routine) -> None:
        name, features = host()
        target = binding.Target.from_triple(binding.get_process_triple())
        machine = target.create_target_machine(cpu=name, features=features, opt=2, jit=True)
        # The IR is vectorised already, so it goes straight to the code generator. It has a
        # context of its own, because a context never frees its constants.
        self._context = binding.create_context()
        source = (
            loop_lowering.lower(program)
            if isinstance(program, Routine)
            else lowering.lower(program)
        )
        module = binding.parse_assembly(source, self._context)
        self._engine = binding.create_mcjit_compiler(module, machine)
        self._engine.finalize_object()
        address = self._engine.get_function_address(ENTRY)
        self._function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)

    def __call__(self, arguments: ctypes.Array[ctypes.c_int64]) -> None:
        self._function(arguments)

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if hasattr(self, "_engine") and not is_exiting():  # By then llvmlite is half gone.
            self._engine.close()  # before the context that it uses

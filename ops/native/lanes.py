"""Vector values in LLVM IR, with Python's operators, so that a kernel reads like a formula.

No instruction carries a fast-math flag: LLVM may not reorder or contract anything, and so an
op gives the same bits whatever it is fused with, and at any vector width.
"""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir

from ndflow.storage.pool import DType

Operand: TypeAlias = "Lanes | float"

_BOOL = np.dtype(bool)


def element_type(dtype: DType) -> Any:
    """Return the IR type of an element in a register. In memory, a bool is a byte."""
    if dtype.kind == "f":
        return ir.FloatType() if dtype.itemsize == 4 else ir.DoubleType()
    return ir.IntType(1 if dtype.kind == "b" else 8 * dtype.itemsize)


class Spelled(ir.FormattedConstant):  # type: ignore[misc]
    """A vector constant in LLVM's short form. Writing out every lane slows a compilation."""

    def __init__(self, type: Any, text: str) -> None:
        self.type, self.constant = type, text


class Lanes:
    """A vector of elements of one dtype. Its operators add instructions through `builder`."""

    def __init__(self, builder: Any, value: Any, dtype: DType) -> None:
        self.builder = builder
        self.value = value
        self.dtype = dtype

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    def constant(self, number: float) -> Lanes:
        element = float(self.dtype.type(number)) if self.is_float else int(number)
        return self._like(Spelled(self.value.type, f"splat ({self.value.type.element(element)})"))

    def __add__(self, other: Operand) -> Lanes:
        return self._binary("fadd" if self.is_float else "add", other)

    def __sub__(self, other: Operand) -> Lanes:
        return self._binary("fsub" if self.is_float else "sub", other)

    def __mul__(self, other: Operand) -> Lanes:
        return self._binary("fmul" if self.is_float else "mul", other)

    def __truediv__(self, other: Operand) -> Lanes:
        return self._binary("fdiv", other)

    def truncating_quotient(self, other: Operand) -> Lanes:
        return self._binary("sdiv" if self.dtype.kind == "i" else "udiv", other)

    def truncating_remainder(self, other: Operand) -> Lanes:
        return self._binary("frem", other)

    def __and__(self, other: Operand) -> Lanes:
        return self._binary("and_", other)

    def __or__(self, other: Operand) -> Lanes:
        return self._binary("or_", other)

    def __xor__(self, other: Operand) -> Lanes:
        return self._binary("xor", other)

    def __lshift__(self, bits: int) -> Lanes:
        return self._binary("shl", bits)

    def __rshift__(self, bits: int) -> Lanes:
        return self._binary("ashr" if self.dtype.kind == "i" else "lshr", bits)

    def __invert__(self) -> Lanes:
        return self ^ (1 if self.dtype == _BOOL else -1)

    def __neg__(self) -> Lanes:
        return (
            self._like(self.builder.fneg(self.value)) if self.is_float else self.constant(0) - self
        )

    def __abs__(self) -> Lanes:
        return self.call("fabs") if self.is_float else self.compare("<", 0).select(-self, self)

    def compare(self, symbol: str, other: Operand) -> Lanes:
        """Compare as IEEE does: with a NaN, only `!=` holds."""
        builder = self.builder
        if self.is_float:
            emit = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        else:
            emit = builder.icmp_signed if self.dtype.kind == "i" else builder.icmp_unsigned
        return Lanes(builder, emit(symbol, self.value, self._lift(other)), _BOOL)

    def is_nan(self) -> Lanes:
        return self.compare("!=", self)

    def select(self, if_true: Operand, if_false: Lanes) -> Lanes:
        chosen = self.builder.select(self.value, if_false._lift(if_true), if_false.value)
        return if_false._like(chosen)

    def call(self, intrinsic: str, *others: Operand) -> Lanes:
        """Call an LLVM intrinsic whose arguments and result all have this float type."""
        vector = self.value.type
        name = f"llvm.{intrinsic}.v{vector.count}f{8 * self.dtype.itemsize}"
        module = self.builder.module
        signature = ir.FunctionType(vector, [vector] * (1 + len(others)))
        function = module.globals.get(name) or ir.Function(module, signature, name)
        return self._like(self.builder.call(function, [self.value, *map(self._lift, others)]))

    def multiply_add(self, factor: Operand, term: Operand) -> Lanes:
        """Return `self * factor + term`, rounded once on a processor that can."""
        return self.call("fmuladd", factor, term)

    def part(self, start: int, count: int) -> Lanes:
        lanes = ir.VectorType(ir.IntType(32), count)([*range(start, start + count)])
        return self._like(self.builder.shuffle_vector(self.value, self.value, lanes))

    def reinterpret(self, dtype: DType) -> Lanes:
        return self._convert("bitcast", dtype)

    def astype(self, dtype: DType) -> Lanes:
        """Convert as NumPy does. Floats to integers are left out: C does not define them all."""
        if dtype == self.dtype:
            return self
        if dtype == _BOOL:
            return self.compare("!=", 0)
        widens = dtype.itemsize > self.dtype.itemsize or self.dtype == _BOOL
        signed = self.dtype.kind == "i"
        if self.is_float:
            return self._convert("fpext" if widens else "fptrunc", dtype)
        if dtype.kind == "f":
            return self._convert("sitofp" if signed else "uitofp", dtype)
        return self._convert(("sext" if signed else "zext") if widens else "trunc", dtype)

    def _convert(self, instruction: str, dtype: DType) -> Lanes:
        vector = ir.VectorType(element_type(dtype), self.value.type.count)
        return Lanes(self.builder, getattr(self.builder, instruction)(self.value, vector), dtype)

    def _binary(self, instruction: str, other: Operand) -> Lanes:
        return self._like(getattr(self.builder, instruction)(self.value, self._lift(other)))

    def _lift(self, operand: Operand) -> Any:
        return (operand if isinstance(operand, Lanes) else self.constant(operand)).value

    def _like(self, value: Any) -> Lanes:
        return Lanes(self.builder, value, self.dtype)

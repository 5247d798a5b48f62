"""CUDA source for elementwise ops: one call as an expression, and a fused group as a kernel."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ndflow.ops.native.program import Instruction, Stride
from ndflow.ops.registry import ElementwiseOp
from ndflow.storage.pool import DType

ENTRY = "kernel"

# The prelude has every elementwise op for real numbers, and these for complex ones too.
_COMPLEX = frozenset(
    [
        "absolute",
        "add",
        "astype",
        "conjugate",
        "copy",
        "divide",
        "equal",
        "full",
        "logical_and",
        "logical_not",
        "logical_or",
        "logical_xor",
        "multiply",
        "negative",
        "not_equal",
        "positive",
        "square",
        "subtract",
        "where",
    ]
)


class Program(NamedTuple):
    """What a kernel depends on. Its arguments are, in order:

    - each array: a pointer, or with a `CONSTANT` stride, the element itself;
    - the number of threads, and the extent of each loop but the first (of the last, in packs);
    - for each pointer and loop, the stride in elements.
    """

    instructions: tuple[Instruction, ...]
    arrays: tuple[tuple[DType, Stride], ...]  # the inputs, then the output
    loops: int
    width: int  # of a pack: how many neighbouring elements one thread computes
    is_huge: bool  # Counting its threads takes 64 bits, which are slow to divide.


def has_function(op: ElementwiseOp, dtypes: Sequence[DType]) -> bool:
    """Tell whether the prelude computes `op` in these dtypes."""
    return op.name in _COMPLEX or all(dtype.kind != "c" for dtype in dtypes)


def may_raise(op: ElementwiseOp, dtypes: Sequence[DType]) -> bool:
    """An integer to a negative power is an error, which no kernel can raise."""
    return op.kernel is np.power and dtypes[1].kind == "i"


def cast(operand: str, dtype: DType) -> str:
    return f"cast<{dtype.name}>({operand})"


def expression(op: ElementwiseOp, operands: Sequence[str], dtypes: Sequence[DType]) -> str:
    """Return `op` applied to operands that are first converted to `dtypes`."""
    arguments = [
        f"widen({cast(operand, dtype)})" if dtype == np.float16 else cast(operand, dtype)
        for operand, dtype in zip(operands, dtypes, strict=True)
    ]
    call = f"{op.name}({', '.join(arguments)})"
    return f"narrow({call})" if np.dtype(np.float16) in dtypes else call


def kernel(parameters: Sequence[str], body: Sequence[str]) -> str:
    """Return a kernel's source, which follows the prelude."""
    head = f'extern "C" __global__ void {ENTRY}({", ".join(parameters)}) {{'
    return "\n".join(["namespace nd {", head, *body, "}", "}"])


@functools.lru_cache(maxsize=1024)
def lower(program: Program) -> str:
    return kernel(list(_parameters(program)), list(_body(program)))


def _parameters(program: Program) -> Iterator[str]:
    *inputs, (output, _) = program.arrays
    for array, (dtype, stride) in enumerate(inputs):
        yield f"const {dtype.name}{'' if stride is Stride.CONSTANT else '*'} array{array}"
    yield f"{output.name}* array{len(inputs)}"
    yield "const int64 count"
    yield from (f"const int64 extent{loop}" for loop in range(1, program.loops))
    for array, (_, stride) in enumerate(program.arrays):
        if stride is not Stride.CONSTANT:
            yield from (f"const int64 stride{array}_{loop}" for loop in range(program.loops))


def _body(program: Program) -> Iterator[str]:
    counter, width = "uint64" if program.is_huge else "uint32", program.width
    yield f"{counter} rest = {counter}(blockIdx.x) * blockDim.x + threadIdx.x;"
    yield f"if (rest >= {counter}(count)) return;"
    for loop in range(program.loops - 1, 0, -1):
        yield f"const int64 index{loop} = rest % {counter}(extent{loop});"
        yield f"rest /= {counter}(extent{loop});"
    yield "const int64 index0 = rest;"

    def pack(array: int) -> str:
        dtype, stride = program.arrays[array]
        lanes = width if stride is Stride.CONTIGUOUS else 1
        offset = " + ".join(f"index{loop} * stride{array}_{loop}" for loop in range(program.loops))
        return f"*(Pack<{dtype.name}, {lanes}>*)(array{array} + {offset} * {width})"

    output = len(program.arrays) - 1
    registers = []
    for array, (_, stride) in enumerate(program.arrays[:output]):
        if stride is Stride.CONSTANT:
            registers.append(f"array{array}")
        else:
            yield f"const auto pack{array} = {pack(array)};"
            registers.append(f"pack{array}.lanes[{'lane' if stride is Stride.CONTIGUOUS else 0}]")
    dtype = program.arrays[output][0]
    yield f"Pack<{dtype.name}, {width}> result;"
    yield "#pragma unroll"
    yield f"for (int lane = 0; lane < {width}; ++lane) {{"
    for op, sources, dtypes in program.instructions:
        value = expression(op, [registers[source] for source in sources], dtypes)
        registers.append(f"value{len(registers)}")
        yield f"    const auto {registers[-1]} = {value};"
    yield f"    result.lanes[lane] = {cast(registers[-1], dtype)};"
    yield "}"
    yield f"{pack(output)} = result;"

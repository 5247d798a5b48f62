"""The generated source, as NVIDIA's own compiler sees it. That needs no GPU."""

import contextlib
import shutil
import subprocess

import numpy as np
import pytest

import ndflow as nd
from ndflow.ops.families.elementwise import ASTYPE, CLIP, UFUNCS, WHERE
from ndflow.ops.gpu import compiler, source
from tests.gpu.double.compiler import Module
from tests.gpu.test_kernels import DTYPES
from tests.ops import test_loop_kernels

pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")


def check_with_nvcc(folder, sources):
    numbered = (text.replace("void kernel(", f"void kernel{i}(") for i, text in enumerate(sources))
    (folder / "kernels.cu").write_text("\n".join([compiler.prelude(), *numbered]))
    command = ["nvcc", "-arch=sm_90", "-ptx", *compiler.OPTIONS, "kernels.cu"]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return (folder / "kernels.ptx").read_text()


def test_every_elementwise_op_compiles_for_every_dtype(tmp_path):
    dtypes = list(map(np.dtype, DTYPES))
    calls = [(ASTYPE, [a], (b,)) for a in dtypes for b in dtypes]
    for op, count in [*((op, ufunc.nin) for ufunc, op in UFUNCS.items()), (WHERE, 3), (CLIP, 3)]:
        for dtype in dtypes:
            with contextlib.suppress(TypeError):
                calls.append((op, [dtype] * count, op.promote(*[dtype] * count)))
    lines = [
        f"out[{i}] = cast<float64>({source.expression(op, [f'*{a}_' for a in given], computed)});"
        for i, (op, given, computed) in enumerate(calls)
        if source.has_function(op, computed)
    ]
    parameters = ["float64* out", *(f"const {dtype}* {dtype}_" for dtype in dtypes)]
    kernels = [source.kernel(parameters, lines[i : i + 40]) for i in range(0, len(lines), 40)]
    assert len(lines) > 900
    assert check_with_nvcc(tmp_path, kernels).count(".entry") == len(kernels)


def test_fused_groups_and_loops_compile(compiling_double, monkeypatch, tmp_path):
    sources, load = [], Module.load
    monkeypatch.setattr(
        Module, "load", lambda module, text: (sources.append(text), load(module, text))
    )
    compiler.kernel_for.cache_clear()
    with nd.gpu():
        a = nd.ones((8, 16), "f4")
        (a * a + a).wait_to_read()
        (a.T[::2] + a[:, 0]).wait_to_read()
        for body in test_loop_kernels.BODIES:
            test_loop_kernels.test_a_body_means_what_it_does_in_python(body, nd.gpu())
    ptx = check_with_nvcc(tmp_path, [text.removeprefix(compiler.prelude()) for text in sources])
    assert "ld.global.v4.f32" in ptx.replace(".nc", "")
    assert "fma.rn.f32" not in ptx

"""Builds generated CUDA source with g++, so that its logic runs where there is no GPU."""

import ctypes
import functools
import hashlib
import os
import re
import shutil
import subprocess
import threading
from pathlib import Path

import numpy as np

from ndflow.ops.gpu.compiler import prelude
from tests.gpu.double.arrays import Array
from tests.helpers import ROOT

IS_AVAILABLE = shutil.which("g++") is not None

_CACHE = ROOT / ".pytest_cache" / "double"
_COMMAND = "g++", "-std=c++17", "-fPIC", "-ffp-contract=off", "-fsigned-char", "-w"
_running = threading.Lock()  # The shim's variables are global.


def _build(text, source_suffix, suffix, *options):
    """Return the source file. What it compiles to is beside it, with `suffix` added."""
    source = _CACHE / (
        hashlib.sha256(repr((text, _COMMAND, options)).encode()).hexdigest()[:24] + source_suffix
    )
    target = Path(f"{source}{suffix}")
    if not target.exists():
        _CACHE.mkdir(parents=True, exist_ok=True)
        unique = f"{source}.{os.getpid()}.{threading.get_ident()}"
        Path(unique).write_text(text)
        os.replace(unique, source)
        done = subprocess.run([*_COMMAND, *options, source, "-o", unique], capture_output=True)
        assert done.returncode == 0, done.stderr.decode()[:3000] + text
        os.replace(unique, target)
    return source


@functools.cache
def _header():
    text = re.sub(r'asm\("cvt.f32.f16.*', "wide = from_half(x.bits);", prelude())
    text = re.sub(r'asm\("cvt.rn.f16.f64.*', "half.bits = to_half(x);", text)
    return _build(Path(__file__).with_name("host.h").read_text() + text, ".hpp", ".gch")


class Module:
    def __init__(self, machine):
        self._machine = machine

    def load(self, source):
        source = source.removeprefix(prelude())
        parameters = re.search(r"void kernel\((.*)\) \{", source)[1].split(", ")
        self._types = [parameter.rpartition(" ")[0] for parameter in parameters]
        unpacked = ", ".join(f"*({kind}*)values[{i}]" for i, kind in enumerate(self._types))
        self._packs = re.findall(r"Pack<\w+, (\d+)>\*\)\(array(\d+)", source)
        has_barriers = "__syncthreads" in source
        run = "run_block_with_barriers(call)" if has_barriers else "run_grid(call, blocks, threads)"
        text = f"""#include "{_header().name}"
            {source}
            namespace nd {{
            static void** values;
            static void call() {{ kernel({unpacked}); }}
            extern "C" void run(void** given, int blocks, int threads) {{ values = given; {run}; }}
            }}"""
        built = _build(text, ".cpp", ".so", "-shared", "-Wl,-Bsymbolic", "-fno-gnu-unique")
        self._run = ctypes.CDLL(f"{built}.so").run

    def get_function(self, name):
        return self._launch

    def _launch(self, grid, block, arguments):
        for lanes, position in self._packs:  # A GPU faults where a CPU would not mind.
            array = arguments[int(position)]
            assert array.data.ptr % (int(lanes) * array.itemsize) == 0, "misaligned address"
        reads, writes, values = [], [], []
        for kind, argument in zip(self._types, arguments, strict=True):
            assert kind.endswith("*") == isinstance(argument, Array)
            if isinstance(argument, Array):
                (reads if kind.startswith("const") else writes).append(argument.use)
                argument = np.uint64(argument.data.ptr)
            values.append(np.array(argument))
            assert values[-1].size == 1

        def command():
            pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
            with _running:
                self._run(pointers, *grid, *block)

        command.memory = [view for _, view in reads + writes]
        self._machine.launches += 1
        self._machine.current().launch(command, reads, writes)

"""Running a measurement in a process of its own."""

from __future__ import annotations

import compileall
import json
import os
import subprocess
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent


def compile_bytecode() -> None:
    """Do for a checkout what installing did for the peers, or an import would time this too."""
    for folder in "engine", "ndflow", "ops", "storage":
        compileall.compile_dir(ROOT / folder, quiet=2)


def run(python: str, module: str, *arguments: str, cache: str) -> Any:
    """Return the JSON that a module prints. `cache` is a folder for ndflow's kernels."""
    environment = {**os.environ, "NDFLOW_CACHE": "1", "NDFLOW_CACHE_DIR": cache}
    command = [python, "-m", f"benchmarks.{module}", *arguments]
    output = subprocess.run(command, stdout=subprocess.PIPE, env=environment, check=True)
    return json.loads(output.stdout)

"""Installs the project as users do, and runs the example away from the checkout."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import ROOT

PIP = [sys.executable, "-m", "pip"]


def run(*command, folder):
    result = subprocess.run(list(map(str, command)), cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def wheel(source):
    run(sys.executable, "-m", "build", "--no-isolation", folder=source)  # by way of an sdist
    return next(source.glob("dist/*.whl"))


def git_url(source):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in ["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "test"]:
        run("git", *arguments, folder=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_it_runs_beside_a_users_own_engine_module(tmp_path, package):
    source, environment, work = tmp_path / "source", tmp_path / "environment", tmp_path / "work"
    leftovers = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
    shutil.copytree(ROOT, source, symlinks=True, ignore=leftovers)
    venv.create(environment, symlinks=True)
    python = environment / "bin" / "python"
    (packages,) = environment.glob("lib/*/site-packages")
    options = ["--no-deps", "--no-build-isolation", "--no-index", "--target", packages]
    run(*PIP, "install", *options, package(source), folder=tmp_path)
    assert {path.name.partition("-")[0] for path in packages.iterdir()} == {"bin", "ndflow"}
    # The dependencies are borrowed, so that no package index is needed.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    work.mkdir()
    shutil.copy(source / "examples" / "kmeans.py", work)
    shutil.rmtree(source)
    for name in "engine", "ops", "storage":
        (work / f"{name}.py").write_text("raise ImportError('this is not part of ndflow')")
    np.save(work / "points.npy", np.repeat([[0.0], [1.0], [10.0], [11.0]], 20_000, 0))
    output = run(python, "kmeans.py", "points.npy", "--clusters", "2", folder=work)
    assert "Best inertia: 20000\n" in output
    where = run(python, "-c", "import ndflow; print(ndflow.engine.__file__)", folder=work)
    assert Path(where.strip()).is_relative_to(packages)
    assert (packages / "ndflow" / "py.typed").exists()
    viewer = "engine/_timeline/viewer"
    assert {*os.listdir(packages / "ndflow" / viewer)} == {*os.listdir(ROOT / viewer)}


def test_gpu_check_looks_wherever_there_are_gpu_tests(request):
    script = (ROOT / "scripts" / "gpu-check").read_text()
    marked = {item.path for item in request.session.items if item.get_closest_marker("gpu")}
    folders = {path.relative_to(ROOT / "tests").parts[0] for path in marked}
    assert folders <= set(re.search(r"suites=\((.*)\)", script)[1].replace("tests/", "").split())

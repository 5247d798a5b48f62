"""What `nd.gpu` says when something is missing."""

import sys
import types

import numpy as np
import pytest

import ndflow as nd
from ndflow.storage import device
from tests.helpers import run_python


def no_driver():
    raise RuntimeError("cudaErrorInsufficientDriver: CUDA driver version is insufficient")


def cupy_with(version, count):
    runtime = types.SimpleNamespace(getDeviceCount=count)
    return types.SimpleNamespace(__version__=version, cuda=types.SimpleNamespace(runtime=runtime))


@pytest.mark.parametrize(
    ("cupy", "message"),
    [
        (None, "needs CuPy, which is not installed; install ndflow's cuda12 or cuda13 extra"),
        (cupy_with("13.6.0", lambda: 1), "needs CuPy 14 or later, found 13.6.0"),
        (cupy_with("14.2.0", no_driver), "no usable GPU: cudaErrorInsufficientDriver"),
        (cupy_with("14.2.0", lambda: 0), r"there is no gpu\(0\): CUDA sees 0"),
    ],
)
def test_one_line_says_what_is_missing(monkeypatch, cupy, message):
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(device, "_gpus", {})
    with pytest.raises(RuntimeError, match=message) as caught:
        nd.gpu()
    assert "\n" not in str(caught.value)
    assert all(repr(found).startswith("cpu") for found in nd.devices())


def test_a_cupy_that_does_not_load_is_told_from_none(monkeypatch, tmp_path):
    (tmp_path / "cupy.py").write_text("raise ImportError('\\n====\\nlibcudart is missing\\n====')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    monkeypatch.setattr(device, "_gpus", {})
    with pytest.raises(RuntimeError, match=r"does not load \(libcudart is missing\)"):
        nd.gpu()


def test_cupy_is_loaded_only_for_a_gpu():
    source = "import sys; print((nd.ones(70000) + 1).sum(), 'cupy' in sys.modules)"
    assert run_python(source).stdout == "140000.0 False\n"


def test_bad_arguments(double):
    with pytest.raises(ValueError, match="0 or more"):
        nd.gpu(-1)
    with pytest.raises(RuntimeError, match=r"no gpu\(2\)"):
        nd.gpu(2)
    with pytest.raises(ValueError, match="unable to avoid a copy"):
        nd.asarray(np.ones(2), device=nd.gpu(), copy=False)
    if np.dtype("g").itemsize > 8:
        with pytest.raises(TypeError, match="a GPU has no float128"):
            nd.array(np.ones(2, "g"), device=nd.gpu())

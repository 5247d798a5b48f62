"""What each format holds, against NumPy and the safetensors library."""

import json
import os
import struct
import sys

import numpy as np
import pytest
import scipy.sparse
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import ndflow as nd
from tests.files.support import assert_bits, load_one, only, several
from tests.helpers import assert_same, masked

MXNET_DTYPES = ["bool", "uint8", "int8", "int32", "int64", "float16", "float32", "float64"]
WIDER_DTYPES = [*MXNET_DTYPES, "int16", "uint16", "uint32", "uint64"]
DTYPES = {
    ".params": MXNET_DTYPES,
    ".safetensors": WIDER_DTYPES,
    ".npz": [*WIDER_DTYPES, "complex64", "complex128"],
}
MATRIX = np.arange(12.0).reshape(3, 4)


@several
@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_any_dict_comes_back_to_the_bit(path, data):
    arrays = hnp.arrays(
        st.sampled_from(DTYPES[path.suffix]), hnp.array_shapes(min_dims=0, min_side=0, max_side=3)
    )
    names = st.text(st.characters(codec="utf-8", exclude_characters="\0\\"), max_size=5)
    expected = data.draw(st.dictionaries(names, arrays, min_size=1, max_size=3))
    nd.save(path, {name: nd.array(array) for name, array in expected.items()})
    loaded = nd.load(path)
    assert loaded.keys() == expected.keys()
    assert path.suffix == ".safetensors" or list(loaded) == list(expected)
    for name, array in expected.items():
        assert_bits(loaded[name], array)


def test_one_array_comes_back_and_the_content_tells_the_format(path):
    nd.save(path, nd.array(MATRIX))
    loaded = nd.load(path.rename(path.with_name("renamed.npz")))
    assert_same(loaded, [MATRIX] if path.suffix == ".params" else MATRIX)


@several
@pytest.mark.parametrize("count", [0, 1, 12])
def test_a_list_comes_back_as_a_list(path, count):
    expected = [np.full(2, number, ["int8", "float64"][number % 2]) for number in range(count)]
    nd.save(path, tuple(map(nd.array, expected)))
    assert_same(nd.load(path), expected)


@several
@pytest.mark.parametrize("names", [["0", "1"], ["arr_0"], ["a", "a.npy"], ["", "../x/"], []])
def test_a_dict_comes_back_as_a_dict_whatever_its_names(path, names):
    expected = {name: np.full(2, len(name)) for name in names}
    nd.save(path, expected)
    assert_same(nd.load(path), [] if path.suffix == ".params" and not names else expected)


@several
def test_views_masks_and_host_data_are_saved_by_their_values(path):
    x, trained = nd.array(MATRIX), nd.ones(2)
    trained.attach_grad()
    pairs = {
        "big-endian": (MATRIX.astype(">f8").T, MATRIX.T),
        "broadcast": (nd.broadcast_to(x[0], (2, 4)), MATRIX[[0, 0]]),
        "element": (x[1, 2], MATRIX[1, 2]),
        "masked": (masked(MATRIX)[1:], MATRIX[1:]),
        "number": (7, np.int64(7)),
        "scalar": (np.float32(2), np.float32(2)),
        "trained": (trained, np.ones(2)),
        "view": (x.T[::-2], MATRIX.T[::-2]),
    }
    with nd.autograd.record():
        nd.save(path, {name: saved for name, (saved, _) in pairs.items()})
    loaded = nd.load(path)
    for name, (_, expected) in pairs.items():
        assert_same(loaded[name], expected)


def test_a_loaded_array_is_an_ordinary_one(path):
    expected = np.arange(5000.0)
    nd.save(path, expected)
    before = nd.memory_stats(nd.cpu(1)).in_use
    x = load_one(path, device=nd.cpu(1))
    assert nd.memory_stats(nd.cpu(1)).in_use - before == expected.nbytes
    x += 1
    assert_same(x, expected + 1)
    with nd.cpu(1):
        assert load_one(path).device is x.device is nd.cpu(1)
    assert_same(load_one(path), expected)


@only(".params")
def test_sparse_arrays_stay_sparse(path):
    dense = np.array([[0, 2, 0], [0, 0, 0], [3, 0, 4]], np.float32)
    csr = nd.array(dense).tostype("csr")
    huge = nd.sparse.from_rows([10**11], [[1.0, 2.0]], (10**12, 2))
    nd.save(
        path, [csr, csr.tostype("row_sparse"), scipy.sparse.csc_array(dense), csr * np.inf, huge]
    )
    *loaded, huge = nd.load(path)
    assert [x.stype for x in loaded] == ["csr", "row_sparse", "csr", "csr"]
    assert_same(
        loaded, [dense, dense, dense, np.where(dense, np.float32(np.inf), np.float32(np.nan))]
    )
    assert_same(nd.sparse.to_rows(huge), (np.array([10**11]), np.array([[1.0, 2.0]])))


@only(".npy")
@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize("dtype", ["?", ">i2", ">f8", "<c8", "g"])
def test_numpys_arrays_load_in_any_order_of_bytes_and_axes(path, version, dtype):
    expected = np.arange(24).reshape(2, 3, 4).astype(dtype)
    for stored in expected, np.asfortranarray(expected):
        with path.open("wb") as file:
            np.lib.format.write_array(file, stored, version)
        assert_same(nd.load(path).reshape(-1), expected.astype(expected.dtype.name).reshape(-1))


@only(".npz")
@pytest.mark.parametrize("savez", [np.savez, np.savez_compressed])
def test_numpys_archives_load(path, savez):
    large = np.asfortranarray(np.arange(300_000).reshape(3, -1) // 1000)
    savez(path, MATRIX, large)
    assert_same(nd.load(path), [MATRIX, large])
    savez(path, z=MATRIX, empty=MATRIX[:0], a=np.float32(1))
    assert_same(nd.load(path), {"z": MATRIX, "empty": MATRIX[:0], "a": np.float32(1)})


def test_numpy_opens_what_ndflow_writes(tmp_path):
    nd.save(tmp_path / "a.npy", nd.array(MATRIX))
    np.save(tmp_path / "b.npy", MATRIX)
    assert (tmp_path / "a.npy").read_bytes() == (tmp_path / "b.npy").read_bytes()
    for data, name in (MATRIX, "arr_0"), ([0 * MATRIX, MATRIX], "arr_1"), ({"é": MATRIX}, "é"):
        nd.save(tmp_path / "a.NPZ", data)
        with np.load(tmp_path / "a.NPZ") as archive:
            np.testing.assert_array_equal(archive[name], MATRIX, strict=True)


@only(".safetensors")
def test_the_safetensors_library_agrees(path, safetensors):
    expected = {dtype: MATRIX.astype(dtype) for dtype in WIDER_DTYPES}
    nd.save(path, expected)
    assert path.read_bytes() == safetensors.numpy.save(expected)
    safetensors.numpy.save_file(expected, path, {"format": "pt"})
    assert_same(dict(sorted(nd.load(path).items())), dict(sorted(expected.items())))


@only(".safetensors")
@pytest.mark.parametrize("length", [80, 0x112])  # The second is how a .params file begins.
def test_bfloat16_becomes_float32(path, length):
    header = json.dumps({"w": {"dtype": "BF16", "shape": [3], "data_offsets": [0, 6]}})
    halves = struct.pack("<3H", 0x3FC0, 0xC2F7, 0x7F80)
    path.write_bytes(struct.pack("<Q", length) + header.ljust(length).encode() + halves)
    assert_same(nd.load(path), {"w": np.array([1.5, -123.5, np.inf], np.float32)})


@only(".safetensors")
def test_without_the_library_one_line_says_what_to_install(path, monkeypatch):
    nd.save(path, MATRIX)
    monkeypatch.setitem(sys.modules, "safetensors.numpy", None)
    for call in lambda: nd.save(path, MATRIX), lambda: nd.load(path):
        with pytest.raises(ImportError, match=r"^[^\n]*pip install safetensors$"):
            call()


@pytest.mark.parametrize(
    ("path", "make", "error", "message"),
    [
        (".pt", lambda x: x, ValueError, r"must end in \.npy, \.npz, \.safetensors or \.params"),
        (".npy", lambda x: [x], ValueError, "holds one array, not a list of 1"),
        (".npy", lambda x: x.tostype("csr"), TypeError, "it is csr, and only .params"),
        (
            ".npz",
            lambda x: {"w": x.tostype("row_sparse")},
            TypeError,
            "array 'w': it is row_sparse",
        ),
        (".npz", lambda x: {1: x}, TypeError, "keys must be strings, got 1"),
        (".npz", lambda x: {"a\0b": x}, ValueError, "cannot hold the name"),
        (".npz", lambda x: {"a" * 70_000: x}, ValueError, "cannot hold the name"),
        (".npz", lambda x: {"a": {"b": x}}, TypeError, "array 'a': expected an array, got dict"),
        (".npz", lambda x: [x, [x]], TypeError, "array 1: expected an array, got list"),
        (".npz", lambda x: [1, 2], TypeError, "use nd.array"),
        (".npz", lambda x: None, TypeError, "got NoneType"),
        (".npz", lambda x: [x, np.array([None])], TypeError, "not dtype object"),
        (".params", lambda x: {"\ud800": x}, ValueError, "surrogates"),
        (".params", lambda x: [x.astype("uint16")], TypeError, "array 0: MXNet 1.9 has no uint16"),
        (
            ".params",
            lambda x: [x.sum(), x.tostype("csr")],
            ValueError,
            "both a 0-d array and a sparse",
        ),
        (".safetensors", lambda x: x * 1j, TypeError, "safetensors has no complex128"),
        (".safetensors", lambda x: x.tostype("csr"), TypeError, "it is csr"),
        (".safetensors", lambda x: {"__metadata__": x}, ValueError, "keeps the name"),
    ],
    indirect=["path"],
)
@pytest.mark.parametrize("save", [nd.save, nd.save_async])
def test_what_a_format_cannot_hold_is_refused_before_any_wait(
    path, make, error, message, save, gate
):
    with pytest.raises(error, match=message) as caught:
        save(path, make(gate.hold(MATRIX)))
    assert str(caught.value).startswith(f"cannot save {path}: ")
    assert os.listdir(path.parent) == []

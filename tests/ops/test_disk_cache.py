"""The cache of kernels on disk: what it finds again, and what it must never trust."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ndflow as nd
from ndflow.engine._settings import Settings, settings
from ndflow.ops.families.elementwise import UFUNCS
from ndflow.ops.native import cache, disk, fingerprint, kernel
from tests.helpers import LARGE, assert_same, run_python

KEY, OTHER_KEY, CODE = "a" * 64, "a" * 63 + "b", bytes(range(256))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    nd.configure(native=True)
    monkeypatch.setattr(settings, "cache_folder", str(tmp_path / "cache"))
    monkeypatch.setattr(settings, "imported_at", time.time() + 60)  # however new the checkout is
    fingerprint._sources.cache_clear()
    yield tmp_path / "cache"
    fingerprint._sources.cache_clear()


@pytest.fixture
def file(folder):
    disk.save(KEY, CODE)
    assert disk.load(KEY) == CODE
    (path,) = folder.glob("*/*")
    return path


@pytest.fixture
def compilations(monkeypatch):
    """Return a function that counts the compilations of a new process's first call."""
    compiled, compile = [], kernel._compile
    monkeypatch.setattr(kernel, "_compile", lambda x: (compiled.append(x), compile(x))[1])

    def count():
        compiled.clear()
        monkeypatch.setattr(cache, "_kernels", {})
        assert_same(-nd.array(np.ones(LARGE)), -np.ones(LARGE))
        return len(compiled)

    return count


def test_another_process_compiles_nothing_and_gets_the_same_bits(folder):
    source = """
        import numpy as np, sys, zlib
        from ndflow.ops.native import fingerprint, kernel
        fingerprint._TICK_SECONDS = 0
        compiled, compile = [], kernel._compile
        kernel._compile = lambda program: (compiled.append(program), compile(program))[1]
        x = nd.array(np.random.default_rng(0).random((40_000, 4), "f4"))
        step = lambda w: lambda row, h: (None, nd.sin(h @ w + row))
        slope = nd.grad(lambda w: nd.foreach(step(w), x[:3000], x[0])[1].sum())
        for result in lambda: nd.tanh(x), lambda: x[x[:, 0] > 0.5].mean(0), lambda: slope(x[:4]):
            print(zlib.crc32(result().asnumpy()))
        print(len(compiled), file=sys.stderr)
    """
    environment = {**os.environ, "NDFLOW_CACHE": "1", "NDFLOW_CACHE_DIR": str(folder)}
    cold, warm = (run_python(source, env=environment) for _ in range(2))
    assert int(cold.stderr) == len(list(folder.glob("*/*"))) > 1
    assert (warm.stdout, warm.stderr) == (cold.stdout, "0\n")


def test_a_damaged_file_is_replaced(folder, compilations):
    assert (compilations(), compilations()) == (1, 0)
    (path,) = folder.glob("*/*")
    path.write_bytes(path.read_bytes()[:-1])
    assert (compilations(), compilations()) == (1, 0)


def test_another_processor_or_compiler_has_other_keys(compilations, monkeypatch):
    compilations()
    monkeypatch.setattr(kernel, "host", lambda: ("", ""))
    assert compilations() == 1
    monkeypatch.setattr(kernel.binding, "llvm_version_info", (1, 0, 0))
    assert (compilations(), compilations()) == (1, 0)


def test_a_folder_that_cannot_be_made_is_no_error(folder, compilations):
    folder.touch()
    assert (compilations(), compilations()) == (1, 1)


def test_an_edit_changes_the_key_even_if_it_keeps_the_size_and_date(tmp_path, monkeypatch):
    def key():
        fingerprint._sources.cache_clear()
        return fingerprint.key_of((), ())

    monkeypatch.setattr(fingerprint, "_FOLDERS", [tmp_path])
    assert key() is None  # There is no source to go by.
    (source := tmp_path / "lowering.py").write_text("a + b")
    first, before = key(), source.stat()
    assert key() == first
    while source.stat().st_ctime_ns == before.st_ctime_ns:
        source.write_text("a - b")
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert key() not in (first, None)
    monkeypatch.setattr(settings, "imported_at", before.st_ctime)
    assert key() is None  # This process may hold the code from before the edit.


def test_programs_that_differ_have_different_keys():
    numbers = [0, False, 0.0, -0.0, "0", None, np.float32(0), np.int32(0), (0,), ((0,),), ()]
    programs = [*numbers, *map(np.dtype, ["<i4", ">i4", "u4"]), UFUNCS[np.add], UFUNCS[np.less]]
    assert len({fingerprint.key_of(program, ()) for program in programs} - {None}) == len(programs)
    assert fingerprint.key_of((lambda: 0,), ()) is None


def test_a_name_identifies_any_op_that_a_program_may_hold():
    result = run_python("""
        import collections, gc, ndflow.ops.native.kernel
        from ndflow.ops.registry import Op, WriteOp
        nd.compile
        ops = [x for x in gc.get_objects() if isinstance(x, Op) and not isinstance(x, WriteOp)]
        print(set(collections.Counter((type(x), x.name, x.num_outputs) for x in ops).values()))
    """)
    assert result.stdout == "{1}\n"


def test_no_changed_byte_or_length_goes_unnoticed(file):
    whole = file.read_bytes()
    flipped = [whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :] for i in range(len(whole))]
    for contents in [*flipped, *(whole[:i] for i in range(len(whole))), whole + b"\n"]:
        file.write_bytes(contents)
        assert disk.load(KEY) is None


def test_a_file_serves_only_its_own_key(file):
    shutil.copy(file, file.with_name(OTHER_KEY))
    assert disk.load(OTHER_KEY) is None


@pytest.mark.parametrize("mode", [0o720, 0o702])
def test_what_others_can_write_is_ignored(file, mode):
    file.chmod(mode)
    assert disk.load(KEY) is None
    file.chmod(0o600)
    file.parent.chmod(mode)
    disk.save(OTHER_KEY, CODE)
    assert disk.load(KEY) is None
    assert list(file.parent.iterdir()) == [file]


def test_another_users_files_are_ignored(file, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: file.stat().st_uid + 1)
    assert disk.load(KEY) is None


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda path: os.symlink("moved", path)])
def test_only_a_plain_file_is_read(file, make):
    file.rename(file.with_name("moved"))
    make(file)
    assert disk.load(KEY) is None
    disk.save(KEY, CODE)
    assert sorted(path.name for path in file.parent.iterdir()) == [KEY, "moved"]


def test_the_least_recently_used_go_first_and_others_files_stay(file, monkeypatch):
    monkeypatch.setattr(disk, "_SHELF_BYTES", 3 * disk._LEAST_FILE_BYTES)
    disk.save(OTHER_KEY, CODE)
    draft, notes = file.with_name(f"{KEY}.{'0' * 16}"), file.with_name("notes.txt")
    for age, path in enumerate([notes, file, draft, file.with_name(OTHER_KEY)]):
        path.touch()
        os.utime(path, (age, age))
    disk.load(KEY)
    for digit in "012":
        disk.save("a" * 63 + digit, CODE if digit != "2" else bytes(disk._SHELF_BYTES))
    assert sorted(path.name[-1] for path in file.parent.iterdir()) == ["0", "1", "a", "t"]


def test_a_reader_never_meets_half_of_a_save(file, monkeypatch):
    seen, replace = [], os.replace

    def look_first(*names, **folders):
        with ThreadPoolExecutor() as other:
            seen.append(other.submit(disk.load, KEY).result())
        replace(*names, **folders)

    monkeypatch.setattr(os, "replace", look_first)
    disk.save(KEY, b"new")
    assert [*seen, disk.load(KEY)] == [CODE, b"new"]


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"XDG_CACHE_HOME": "/caches"}, "/caches/ndflow"),
        ({"XDG_CACHE_HOME": "relative"}, "/home/me/.cache/ndflow"),
        ({"XDG_CACHE_HOME": "/caches", "NDFLOW_CACHE_DIR": "~/mine"}, "/home/me/mine"),
        ({"NDFLOW_CACHE_DIR": "/mine", "NDFLOW_CACHE": "off"}, None),
    ],
)
def test_the_environment_chooses_the_folder(environment, expected, monkeypatch):
    monkeypatch.setattr(os, "environ", {"HOME": "/home/me", **environment})
    monkeypatch.setattr("sys.platform", "linux")
    assert Settings().cache_folder == expected

import threading

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import ndflow as nd
from ndflow.ops import blas
from ndflow.ops.registry import Op
from tests.helpers import DEADLINE, ROOT, run_python, until


def counts():
    return {entry["num_threads"] for entry in threadpool_info() if entry["user_api"] == "blas"}


@pytest.fixture(autouse=True)
def two_threads():
    with threadpool_limits(2, "blas"):
        if counts() != {2}:
            pytest.skip("this BLAS has no threads to limit")
        yield


def test_functions_get_one_thread_and_the_program_gets_its_threads_back(any_engine):
    seen = []
    probe = nd.register_op("probe", lambda x: (seen.append(counts()), x)[1])
    for index in range(4):  # on several threads in turn
        with nd.cpu(index):
            nd.push(lambda: seen.append(counts()))
            nd.push_async(lambda done: (seen.append(counts()), done()))
            probe(nd.ones((300, 300)) @ nd.ones((300, 300)))
        nd.waitall()
        assert counts() == {2}
    assert seen == [{1}] * 12


def test_products_get_one_thread_on_whichever_thread_they_run(monkeypatch):
    seen, matmul = {}, np.matmul
    x = nd.ones((300, 300))

    def spy(*buffers):
        seen[threading.current_thread()] = counts()
        matmul(*buffers)

    spy.resolve_dtypes = matmul.resolve_dtypes
    nd.waitall()
    monkeypatch.setattr(np, "matmul", spy)
    for index in range(3):
        y = x.to_device(nd.cpu(index))
        (y @ y).wait_to_read(DEADLINE)
    assert len(seen) >= 3  # Helpers may have taken pieces.
    assert all(count == {1} for count in seen.values())


def test_a_library_that_is_loaded_later_is_limited_too():
    result = run_python("""
        from threadpoolctl import threadpool_info
        nd.push(lambda: None)
        nd.waitall()
        import scipy.linalg
        nd.push(lambda: print({entry["num_threads"] for entry in threadpool_info()}))
    """)
    assert result.stdout == "{1}\n"


class Factorisation:
    """A pushed call that runs alone, and stays until it is told to end."""

    def __init__(self):
        self.started, self.ends, self.counts = threading.Event(), threading.Event(), []
        self.result = nd.zeros(1)._apply(Op("probe", self._kernel, work=lambda *shapes: np.inf))

    def _kernel(self, x):
        blas.run_alone(self._run)
        return x

    def _run(self):
        self.counts.append(counts())
        self.started.set()
        assert self.ends.wait(DEADLINE)
        self.counts.append(counts())

    def finish(self):
        self.ends.set()
        self.result.wait_to_read(DEADLINE)
        assert self.counts == [{2}, {2}]


@pytest.fixture
def workers(monkeypatch):
    nd.configure(engine="threaded", workers=4)
    monkeypatch.setattr(blas, "_MOST_IDLE_SECONDS", 2 * DEADLINE)


def test_only_a_matrixs_shape_decides_the_threads(any_engine, monkeypatch):
    seen, solve = [], np.linalg._linalg._umath_linalg.solve1

    def spy(*buffers, **options):
        seen.append(counts())
        return solve(*buffers, **options)

    monkeypatch.setattr(np.linalg._linalg._umath_linalg, "solve1", spy)
    for stack, size in (1, 3), (40, 100), (1, 400):
        a = nd.broadcast_to(nd.eye(size), (stack, size, size))
        nd.linalg.solve(a, nd.ones(size)).wait_to_read(DEADLINE)
    assert [*seen, counts()] == [{1}, {1}, {2}, {2}]


def test_nothing_starts_a_call_beside_a_factorisation(workers):
    small, seen, first = nd.array(np.ones((30, 30))), [], Factorisation()
    assert first.started.wait(DEADLINE)
    product = small @ small  # It would have run inline.
    nd.push(lambda: seen.append(counts()))
    until(lambda: len(blas._line) == 3)
    second = Factorisation()
    until(lambda: len(blas._line) == 4)
    assert not any([seen, product.is_ready(), second.started.is_set()])
    first.finish()
    assert second.started.wait(DEADLINE)
    assert seen == [{1}]
    second.finish()


def test_a_factorisation_waits_for_a_function_but_not_for_those_behind_it(workers):
    turn, started, ends, seen = nd.engine.Var(), threading.Event(), threading.Event(), []
    nd.push(lambda: (started.set(), ends.wait(DEADLINE), seen.append(counts())), writes=[turn])
    nd.push(lambda: seen.append(factorisation.ends.is_set()), writes=[turn])
    assert started.wait(DEADLINE)
    factorisation = Factorisation()
    until(lambda: blas._patience)
    ends.set()
    assert factorisation.started.wait(DEADLINE)
    factorisation.finish()
    nd.waitall()
    assert seen == [{1}, True]


def test_other_work_goes_on_while_a_factorisation_waits(workers):
    nd.configure(workers=2)
    started, ends, matrix = threading.Event(), threading.Event(), nd.array(np.ones((200, 200)))
    nd.push(lambda: (started.set(), ends.wait(DEADLINE)))
    assert started.wait(DEADLINE)
    factorisation = Factorisation()
    until(lambda: blas._patience)
    products = [matrix @ matrix for _ in range(3)]
    until(lambda: len(blas._line) == 4)
    assert nd.sort(matrix)[0, 0].item() == 1
    assert not factorisation.started.is_set()
    ends.set()
    factorisation.finish()
    assert [product[0, 0].item() for product in products] == [200] * 3


def test_a_small_complex_product_gets_one_thread(monkeypatch):
    held, run_shared = [], blas.run_shared
    monkeypatch.setattr(blas, "run_shared", lambda work: held.append(1) or run_shared(work))
    assert (nd.ones(90, "c8") @ nd.ones((90, 90), "c8"))[0].item() == 90
    assert held


def test_a_function_may_wait_for_a_factorisation(workers, any_engine):
    seen = []
    nd.push(lambda: (Factorisation().finish(), seen.append(counts())))
    nd.waitall()
    assert seen == [{1}]


@pytest.mark.parametrize("spins", [False, True])
def test_a_function_that_blocks_is_not_waited_for_for_ever(workers, monkeypatch, spins):
    monkeypatch.setattr(blas, "_MOST_IDLE_SECONDS", 0.01)
    monkeypatch.setattr(blas, "_MOST_BUSY_SECONDS", 0.01)
    started, ends, seen = threading.Event(), threading.Event(), []

    def function():
        started.set()
        while not ends.wait(0 if spins else DEADLINE):
            pass
        seen.append(counts())

    nd.push(function)
    assert started.wait(DEADLINE)
    Factorisation().finish()
    ends.set()
    nd.waitall()
    assert [*seen, counts()] == [{1}, {2}]


def test_a_fork_waits_for_a_factorisation_and_the_child_can_run_its_own():
    result = run_python(
        """
        import os, warnings
        from tests.ops.test_blas import Factorisation
        warnings.simplefilter("ignore", DeprecationWarning)
        first = Factorisation()
        first.started.wait()
        os.register_at_fork(before=first.ends.set)
        if child := os.fork():
            print(os.waitpid(child, 0)[1])
        else:
            print(len(first.counts), nd.linalg.solve(nd.eye(400), nd.ones(400)).sum())
    """,
        cwd=ROOT,
    )
    assert result.stdout == "2 400.0\n0\n"

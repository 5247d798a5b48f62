import threading

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import ndflow as nd
from tests.helpers import DEADLINE, run_python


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
    assert list(seen.values()) == [{1}] * 3


def test_a_library_that_is_loaded_later_is_limited_too():
    result = run_python("""
        from threadpoolctl import threadpool_info
        nd.push(lambda: None)
        nd.waitall()
        import scipy.linalg
        nd.push(lambda: print({entry["num_threads"] for entry in threadpool_info()}))
    """)
    assert result.stdout == "{1}\n"

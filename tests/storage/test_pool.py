import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ndflow.storage import pool as pools
from ndflow.storage.pool import Pool, size_class

BYTE = np.dtype(np.uint8)


@given(st.integers(1024, 2**45))
def test_size_classes_waste_little(size):
    assert size <= size_class(size) <= size * 1.0625
    assert size_class(size_class(size)) == size_class(size)


def test_a_freed_buffer_is_reused_and_counted():
    pool = Pool()
    buffer = pool.allocate((64, 64), np.dtype(np.float32))
    address = buffer.ctypes.data
    assert address % 64 == 0
    assert pool.stats() == pools.MemoryStats(in_use=16384, peak=16384, pooled=0, allocations=1)
    del buffer
    assert pool.stats() == pools.MemoryStats(in_use=0, peak=16384, pooled=16384, allocations=1)
    assert pool.allocate((16380,), BYTE).ctypes.data == address


def test_a_block_is_not_reused_while_any_view_lives():
    pool = Pool()
    view = pool.allocate((4096,), BYTE)[100:].reshape(2, -1).T
    assert not np.shares_memory(view, pool.allocate((4096,), BYTE))


def test_the_cap_gives_back_the_sizes_used_longest_ago():
    pool = Pool(cap=13000)
    for size in 2048, 4096, 8192:
        pool.allocate((size,), BYTE)
    assert pool.stats().pooled == 4096 + 8192
    pool.allocate((16384,), BYTE)  # larger than the cap
    assert pool.stats().pooled == 4096 + 8192
    pool.empty()
    assert pool.stats().pooled == 0


def test_a_failed_allocation_empties_the_pool_and_retries(monkeypatch):
    pool = Pool()
    pool.allocate((8192,), BYTE)

    class ScarceBlock(pools._Block):
        def __init__(self, size):
            if pool.stats().pooled:
                raise MemoryError
            super().__init__(size)

    monkeypatch.setattr(pools, "_Block", ScarceBlock)
    buffer = pool.allocate((4096,), BYTE)
    assert (buffer.size, pool.stats().pooled) == (4096, 0)


def test_an_impossible_allocation_is_not_counted():
    pool = Pool()
    with pytest.raises(MemoryError):
        pool.allocate((2**60,), BYTE)
    assert pool.stats() == pools.MemoryStats(0, 0, 0, 0)


def test_a_buffer_may_die_while_the_pool_is_locked():
    pool = Pool()
    buffer = pool.allocate((4096,), BYTE)
    with pool._lock:
        del buffer
    assert pool.stats().in_use == 0


def test_an_adopted_buffer_is_counted_but_not_pooled():
    pool = Pool()
    buffer = pool.adopt(np.arange(1000.0))
    assert (buffer[999], pool.stats().in_use) == (999, 8000)
    del buffer
    assert (pool.stats().in_use, pool.stats().pooled) == (0, 0)

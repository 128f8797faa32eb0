import random

from proxy.drivers.llama.binding.buffers import BufferPool


def test_a_dropped_buffer_is_lent_again_and_a_full_pool_gives_new_ones():
    pool = BufferPool(3 << 12)
    first, second, third = (pool.take(5000) for _ in range(3))
    address, view = first.ctypes.data, first[10:]
    assert address not in (second.ctypes.data, third.ctypes.data)
    del first
    assert pool.take(5000).ctypes.data != address  # a view of it is still in use
    del view
    assert pool.take(5000).ctypes.data == address


def test_buffers_that_are_in_use_never_overlap():
    pool, rng, held = BufferPool(1 << 16), random.Random(0), {}
    for _ in range(500):
        key = rng.randrange(8)
        held[key] = pool.take(rng.randrange(20_000))
        held[key][:] = key
        assert all((buffer == key).all() for key, buffer in held.items())

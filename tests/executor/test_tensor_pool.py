"""Large results reuse memory, but never memory that anyone can still see."""

import weakref

import pytest
import torch

import fastcnn
from fastcnn import torch_private
from fastcnn.executor import allocators, native
from fastcnn.problems import TensorSpec

MIB = 1 << 20


@pytest.fixture(autouse=True)
def fresh_pool():
    fastcnn.empty_cache()
    yield
    fastcnn.empty_cache()


def allocate(size=2 * MIB, slack_bytes=0):
    return allocators.make_allocator(
        TensorSpec((size,), (1,), torch.uint8, torch.device("cpu")), slack_bytes
    )()


def get_pool_bytes():
    return allocators.pool.get_total_bytes()


def test_a_released_result_is_reused():
    allocate().fill_(7)
    assert (allocate() == 7).all()
    assert get_pool_bytes() == 2 * MIB


@pytest.mark.parametrize(
    "keep",
    [
        lambda t: t,
        lambda t: t[5:],
        lambda t: t.detach(),
        lambda t: t.numpy(),
        lambda t: t.untyped_storage(),
        torch.utils.dlpack.to_dlpack,
    ],
)
def test_memory_that_is_still_reachable_is_not_reused(keep):
    tensor = allocate()
    address, _kept = tensor.data_ptr(), keep(tensor)
    del tensor
    assert allocate().data_ptr() != address


def test_shared_or_resized_memory_is_not_reused():
    allocate().share_memory_()
    assert not allocate().is_shared()
    allocate().resize_(3 * MIB)
    assert allocate().untyped_storage().nbytes() == 2 * MIB
    allocate().untyped_storage().resize_(0)
    assert allocate().untyped_storage().nbytes() == 2 * MIB


def test_changing_sizes_keep_little():
    for size in range(200):
        allocate(8 * MIB + size)
    assert get_pool_bytes() <= 9 * MIB


@pytest.mark.parametrize(("saved_bytes", "expected_bytes"), [(0, 9), (10 * MIB, 18)])
def test_the_cache_limit_includes_bytes_saved_by_fusion(saved_bytes, expected_bytes):
    first = allocate(8 * MIB, saved_bytes)
    allocate(MIB)
    del first
    allocate(9 * MIB)
    assert get_pool_bytes() == expected_bytes * MIB


def test_the_limit_holds_while_results_are_in_use(monkeypatch):
    pool = native.extension.TensorPool(torch_private.get_storage_use_count, 5 * MIB)
    monkeypatch.setattr(allocators, "pool", pool)
    results = [allocate() for _ in range(6)]
    assert get_pool_bytes() == 4 * MIB
    assert len({result.data_ptr() for result in results}) == 6


def test_memory_that_numpy_has_borrowed_does_not_stop_a_later_resize():
    allocate().numpy()
    assert allocate().resize_(3 * MIB).numel() == 3 * MIB


def test_a_large_block_outlasts_small_ones_until_it_is_stale():
    large, small = allocate(32 * MIB), allocate(2 * MIB)
    storage = weakref.ref(large.untyped_storage())
    del large, small
    for offset in range(100):
        allocate(MIB + offset)
        assert offset > 8 or storage() is not None
    assert storage() is None

"""The executor's programs, memory plan and guard."""

import itertools
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastcnn.executor import ProgramBuilder, get_portable_signature, get_signature, native
from fastcnn.executor.memory_plan import ALIGNMENT_BYTES, Allocation, assign_offsets
from fastcnn.problems import TensorSpec

X = torch.arange(24.0).view(1, 2, 3, 4)


@pytest.fixture(params=["native", "portable"])
def builder(request, monkeypatch):
    if request.param == "portable":
        monkeypatch.setattr(native, "extension", None)
    return ProgramBuilder(X.device)


@given(st.lists(st.tuples(st.integers(1, 5000), st.integers(0, 9), st.integers(0, 4))))
def test_live_buffers_never_overlap(requests):
    allocations = [Allocation(size, start, start + length) for size, start, length in requests]
    offsets, arena_bytes = assign_offsets(allocations)
    for offset, allocation in zip(offsets, allocations, strict=True):
        assert offset % ALIGNMENT_BYTES == 0 and offset + allocation.byte_count <= arena_bytes
    for (i, a), (j, b) in itertools.combinations(zip(offsets, allocations, strict=True), 2):
        if a.first_use <= b.last_use and b.first_use <= a.last_use:
            assert i + a.byte_count <= j or j + b.byte_count <= i


def test_a_chain_of_buffers_takes_the_memory_of_two():
    assert assign_offsets([Allocation(1024, index, index + 1) for index in range(9)])[1] == 2048


def test_conversions_copy_only_where_they_must(builder):
    x = builder.add_input(TensorSpec.from_tensor(X))
    channels_last = builder.convert(x, x.spec.as_dense(channels_last=True))
    flat = x.spec.reshape((1, 24))
    outputs = (
        builder.convert(x, flat),
        builder.convert(channels_last, flat._replace(dtype=torch.half)),
    )
    view, copy = builder.build(outputs)([X])
    assert view.data_ptr() == X.data_ptr() and view.shape == (1, 24)
    assert torch.equal(copy, X.flatten(1).half())


def test_a_tensor_is_freed_after_its_last_use(builder):
    inputs = [X.clone()]
    get_input, are_alive = weakref.ref(inputs[0]), []
    y = builder.add_input(TensorSpec.from_tensor(X))
    for _ in range(2):
        y = builder.call(
            lambda t: are_alive.append(get_input() is not None) or -t, y, result=y.spec
        )
    assert torch.equal(builder.build((y,))(inputs)[0], X)
    assert are_alive == [True, False]


def test_a_callbacks_error_reaches_the_caller(builder):
    builder.call(torch.Tensor.item, builder.add_input(TensorSpec.from_tensor(X)))
    with pytest.raises(RuntimeError, match="24 elements"):
        builder.build(())([X])


@pytest.mark.parametrize("make_signature", [get_signature, get_portable_signature])
def test_signatures_differ_wherever_a_plan_may(make_signature):
    values = [
        *(X, X.double(), X.int(), X.mT, X[..., :2], X[0], X.clone().requires_grad_()),
        *(None, 1, 1.0, True, "1", (1,), (1, 1), ((1,), 1), ((1, 1),), ("a", "b"), ("ab", "")),
    ]
    signatures = {make_signature([value]) for value in values}
    assert len(signatures) == len(values) and None not in signatures
    assert make_signature([X]) == make_signature([X + 1])


@pytest.mark.parametrize("make_signature", [get_signature, get_portable_signature])
def test_a_tensor_that_a_kernel_cannot_read_has_no_signature(make_signature):
    class Subclass(torch.Tensor):
        pass

    negated = torch.complex(X, X).conj().imag
    for value in X.to_sparse(), X.to_mkldnn(), X.as_subclass(Subclass), negated, object():
        assert make_signature([X, value]) is None

"""Copies test data into a given layout, and detects a kernel's stray or missing writes."""

import contextlib
from unittest import mock

import torch

import fastcnn
from fastcnn.executor import allocators
from fastcnn.problems import TensorSpec

GUARD_BYTES = 256  # A multiple of every alignment that a kernel may test for.
POISON = 0xFF  # A NaN in every floating-point type.
MASK_POISON = 0xFE  # Neither BLOCKED nor a position in any tested window.
_INTEGER_DTYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def copy_to_spec(values, spec, *, misaligned=False):
    """A copy that matches the spec, one element past an aligned address if `misaligned`."""
    if values is None:
        return None
    flat = torch.empty(spec.numel + misaligned, dtype=spec.dtype, device=spec.device)
    return flat.as_strided(spec.shape, spec.strides, int(misaligned)).copy_(values)


def _find_true_indices(flags):
    """The keys of the true `flags`, with one synchronization: parallel workers share the GPU."""
    values = torch.stack(list(flags.values())).tolist() if flags else []
    return [index for index, value in zip(flags, values, strict=True) if value]


def find_differing_indices(actual_tensors, expected_tensors):
    """The indices at which two sequences of tensors differ in any bit. None is skipped."""
    flags = {}
    for index, (first, second) in enumerate(zip(actual_tensors, expected_tensors, strict=True)):
        if first is not None:
            bits = _INTEGER_DTYPES[first.element_size()]
            flags[index] = (first.detach().view(bits) != second.detach().view(bits)).any()
    return _find_true_indices(flags)


def assert_matches_spec(what, tensor, spec):
    if spec is None:
        assert tensor is None, f"{what} should be None"
        return
    assert tensor is not None, f"{what} is missing"
    actual = TensorSpec(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)
    expected = spec._replace(device=torch.empty(0, device=spec.device).device)
    assert actual == expected, f"{what} is {actual}, not {expected}"


@contextlib.contextmanager
def poison_allocations():
    """Fills each allocation and a guard region on each side with poison. Yields a guard check."""
    guards = []
    fastcnn.empty_cache()  # Reused memory would hold an earlier result in place of poison.

    def empty(spec):
        poison = MASK_POISON if spec.dtype == torch.uint8 else POISON
        size = spec.numel * spec.dtype.itemsize + 2 * GUARD_BYTES
        buffer = torch.full((size,), poison, dtype=torch.uint8, device=spec.device)
        guards.append((spec, poison, buffer[:GUARD_BYTES], buffer[-GUARD_BYTES:]))
        return (
            buffer[GUARD_BYTES:-GUARD_BYTES].view(spec.dtype).as_strided(spec.shape, spec.strides)
        )

    def assert_guards_intact():
        flags = {
            i: (torch.cat(guard_bytes) != poison).any()
            for i, (_, poison, *guard_bytes) in enumerate(guards)
        }
        overrun = [guards[index][0] for index in _find_true_indices(flags)]
        guards.clear()
        assert not overrun, f"wrote outside {overrun}"

    def make_allocator(spec, slack_bytes=0):
        return lambda: spec.empty()  # It looks the method up at each call.

    with (
        mock.patch.object(TensorSpec, "empty", empty),
        mock.patch.object(allocators, "make_allocator", make_allocator),
    ):
        yield assert_guards_intact

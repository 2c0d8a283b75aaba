"""Dropout from a seed, with the mask of the CUDA kernel."""

import functools

import torch
from torch import Tensor

from ...problems import DropoutProblem, Tensors
from .kernel import make_backward_kernels, make_forward_kernels, upcast_half

_WORD_MASK = 2**32 - 1
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_INCREMENTS = 0x9E3779B9, 0xBB67AE85


def generate_philox_words(seed: Tensor, counters: Tensor) -> Tensor:
    """Philox4x32-10 (Salmon et al., 2011). Returns four 32-bit words for each 64-bit counter."""
    keys = [seed, seed >> 32]
    zeros = torch.zeros_like(counters)
    words = [counters & _WORD_MASK, counters >> 32 & _WORD_MASK, zeros, zeros]
    for _ in range(10):
        # The products wrap around in int64, which preserves their 64 bits.
        first, second = words[0] * _MULTIPLIERS[0], words[2] * _MULTIPLIERS[1]
        mixed = second >> 32 ^ words[1] ^ keys[0], second, first >> 32 ^ words[3] ^ keys[1], first
        words = [word & _WORD_MASK for word in mixed]
        keys = [key + increment for key, increment in zip(keys, _KEY_INCREMENTS, strict=True)]
    return torch.stack(words, -1)


def compute_forward(problem: DropoutProblem, x: Tensor, seed: Tensor) -> Tensors:
    count = problem.output.numel
    words = generate_philox_words(seed, torch.arange((count + 3) // 4, device=problem.device))
    is_kept = words.flatten()[:count].view(problem.shape) >= problem.threshold
    x = upcast_half(x)
    return x * (is_kept.to(x.dtype) * problem.scale), None


def compute_gradients(
    problem: DropoutProblem, output_mask: tuple[bool, ...], grad: Tensor, seed: Tensor
) -> Tensors:
    return compute_forward(problem, grad, seed)


forward = functools.partial(make_forward_kernels, compute_forward)
backward = functools.partial(make_backward_kernels, compute_gradients)

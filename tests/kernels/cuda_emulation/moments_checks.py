"""Checks of the batch statistics in the conv's epilogue, in the emulator and on a GPU."""

import dataclasses
import itertools

import torch

from fastcnn import backends
from fastcnn.backends.cuda.moments import run_conv_and_norm
from tests.support.cases import CHANNELS_LAST, make_conv, make_norm

# Each is large enough that a norm of its own would reduce in a separate launch.
CONVS = [
    make_conv(3, 3, (15, 13), 6, 3, padding=1, **CHANNELS_LAST),
    make_conv(2, 8, (13, 15), 16, 1, has_bias=False, **CHANNELS_LAST),
    make_conv(1, 8, (13, 27), 40, 1, stride=(1, 2), **CHANNELS_LAST),
    make_conv(17, 2, (7, 9), 8, 1),
]


def make_norm_problem(conv):
    norm = make_norm(
        *(conv.batch_size, conv.out_channels, conv.conv_size, "relu"),
        channels_last=conv.output_channels_last,
        has_running_stats=False,
        has_weight=False,
        has_bias=False,
    )
    return dataclasses.replace(norm, device=conv.device, dtype=conv.dtype)


def make_operands(conv, offset):
    """The output's mean is near `offset`. Its first channel is constant."""
    generator = torch.Generator().manual_seed(0)
    x, weight, bias = (
        spec and spec.empty().copy_(torch.randn(spec.shape, generator=generator))
        for spec in conv.operands
    )
    weight[0] = 0
    return x, weight, None if bias is None else bias + offset


def check_moments(conv, offset, kernel_count=None):
    conv = dataclasses.replace(conv, allow_inexact_zeros=True)
    operands = make_operands(conv, offset)
    norm_kernel = backends.list_kernels("cuda", make_norm_problem(conv))[0]
    direct = (k for k in backends.list_kernels("cuda", conv) if k.name.startswith("cuda/direct"))
    kernels = list(itertools.islice(direct, kernel_count))
    assert kernels
    for kernel in kernels:
        output, y, stats, is_fused = run_conv_and_norm(kernel, norm_kernel, operands)
        assert is_fused
        variance, mean = torch.var_mean(output.double(), (0, 2, 3), correction=0)
        assert ((stats[0] - mean).abs() <= 1e-7 * mean.abs() + 1e-6 * variance.sqrt()).all()
        torch.testing.assert_close(stats[2].double(), variance, rtol=1e-5, atol=0)
        assert not y[:, 0].any()
        scale = stats[1, :, None, None]
        expected = ((output.float() - stats[0, :, None, None]) * scale).relu().to(y.dtype)
        torch.testing.assert_close(y, expected)
        repeated = run_conv_and_norm(kernel, norm_kernel, operands)
        assert torch.equal(repeated[2], stats)

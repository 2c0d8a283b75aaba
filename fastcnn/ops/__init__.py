"""The differentiable ops, one per file. Each takes torch's arguments, and uses the ATen fallback
for a call that has no faster kernel or whose arguments are invalid."""

from ..runtime.decompositions import register_onnx_decompositions
from .conv import conv
from .conv_bn import conv_bn_inference, conv_bn_training
from .conv_transpose import conv_transpose
from .dropout import dropout
from .flops import register_flop_formulas
from .group_norm import group_norm, instance_norm
from .layer_norm import layer_norm
from .linear import linear
from .loss import cross_entropy
from .norm import activate, batch_norm
from .pool import adaptive_avg_pool, avg_pool, max_pool
from .scale import scale
from .upsample import upsample

register_flop_formulas()
register_onnx_decompositions()

__all__ = [
    "activate",
    "adaptive_avg_pool",
    "avg_pool",
    "batch_norm",
    "conv",
    "conv_bn_inference",
    "conv_bn_training",
    "conv_transpose",
    "cross_entropy",
    "dropout",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "linear",
    "max_pool",
    "scale",
    "upsample",
]

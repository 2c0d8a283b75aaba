"""Layer norm over the channels of an image, a residual and an activation in one op."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..problems import Activation, LayerNormProblem, TensorSpec
from ..runtime.library import register_op
from .autocast import Float32OnGpuOp
from .group_norm import ImageNorm


class LayerNorm(Float32OnGpuOp, ImageNorm):
    name = "layer_norm"
    problem_type = LayerNormProblem

    def is_stock_channels_last(self, x: TensorSpec) -> bool:
        return True

    def describe_statistics(self, x: TensorSpec, groups: int) -> dict[str, Any] | None:
        return {}

    def normalize(self, x: Tensor, weight: Any, bias: Any, eps: float, groups: int) -> Tensor:
        pixels = x.permute(0, 2, 3, 1)
        return F.layer_norm(pixels, (x.shape[1],), weight, bias, eps).permute(0, 3, 1, 2)


LAYER_NORM = register_op(LayerNorm())


def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    activation: Activation = "none",
    negative_slope: float = 0.0,
    residual: Tensor | None = None,
    keeps_layout: bool = False,
) -> Tensor:
    """activation(layer_norm(x) + residual), over dimension 1 of the 4-D `x`.

    The result is channels-last, as that of torch's layer norm between two permutes is. With
    `keeps_layout` it has the layout of `x`.
    """
    tensors = x, weight, bias, residual
    return LAYER_NORM.run(tensors, eps, activation, negative_slope, keeps_layout, 0)

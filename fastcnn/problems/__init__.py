"""Problem descriptors: the validated sizes, layouts and options of a kernel call, without data.

A problem is hashable, so plans are cached by it. It defines each tensor's shape and strides once,
for the kernels of every backend and for the fake implementations that tracers use.
"""

from ..activations import ACTIVATIONS, Activation
from .base import BLOCKED, BackwardConfig, Pair, Problem, Tensors
from .blocked import BlockedProblem
from .cat import CatProblem
from .conv import ConvProblem, Epilogue
from .conv_bn_inference import ConvBnInferenceProblem
from .conv_bn_training import ConvBnTrainingProblem
from .conv_transpose import ConvTransposeProblem
from .deferred_norm import DeferredNormProblem
from .dropout import DropoutProblem
from .group_norm import GroupNormProblem
from .layer_norm import LayerNormProblem
from .linear import LinearProblem
from .loss import LossProblem
from .norm import NormProblem, Statistics
from .pool import PoolProblem
from .scale import ScaleProblem
from .spec import TensorSpec
from .upsample import UpsampleProblem

__all__ = [
    "ACTIVATIONS",
    "BLOCKED",
    "Activation",
    "BackwardConfig",
    "BlockedProblem",
    "CatProblem",
    "ConvBnInferenceProblem",
    "ConvBnTrainingProblem",
    "ConvProblem",
    "ConvTransposeProblem",
    "DeferredNormProblem",
    "DropoutProblem",
    "Epilogue",
    "GroupNormProblem",
    "LayerNormProblem",
    "LinearProblem",
    "LossProblem",
    "NormProblem",
    "Pair",
    "PoolProblem",
    "Problem",
    "ScaleProblem",
    "Statistics",
    "TensorSpec",
    "Tensors",
    "UpsampleProblem",
]

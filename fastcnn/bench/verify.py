"""Checks fastcnn's results on a case against float64, and counts its FLOPs and bytes."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from . import models
from .cases import Case
from .implementations import FASTCNN, CaseData, Implementation

BASELINE_ERROR_FACTOR = 4  # An error up to this many times the baseline's is rounding.

_WeightedLayer = torch.nn.Conv2d | torch.nn.ConvTranspose2d | torch.nn.Linear
_NONSMOOTH_ACTIVATIONS = {torch.nn.ReLU, torch.nn.ReLU6, torch.nn.LeakyReLU, torch.nn.Hardswish}


class ResultMismatchError(Exception):
    pass


class VerificationResult(NamedTuple):
    error: float  # The largest relative error, by norm, over the output and the gradients.
    flops: int  # Of dense direct convolutions and matrix products.
    bytes: int  # Each input, parameter, output and gradient, once.


def verify_case(
    case: Case, data: CaseData, dtype: torch.dtype, uses_freeze: bool = False
) -> VerificationResult:
    """Raises ResultMismatchError unless the output and every gradient agree with torch's."""
    candidate = Implementation(FASTCNN, case, data, dtype, uses_freeze)
    baseline, reference = (
        Implementation("eager", case, data, precision) for precision in (dtype, torch.float64)
    )
    if case.network:
        for implementation in (candidate, baseline, reference):
            implementation.module.eval()  # Their dropout masks would differ.
            if not case.inference:
                models.set_batch_norms_to_training(implementation.module)
    actual = candidate.compute_results()
    if case.op == "dropout" and not case.inference:
        _copy_dropout_mask(actual[1], case.options["p"], baseline, reference)
    flops = _count_flops(reference.module)
    # cuDNN's search among slow float64 kernels would take longer than the benchmark.
    with torch.backends.cudnn.flags(enabled=True, benchmark=False):
        expected = reference.compute_results()

    errors = []
    triples = zip(actual, baseline.compute_results(), expected, strict=True)
    for index, (actual_tensor, baseline_tensor, expected_tensor) in enumerate(triples):
        error = _compute_relative_error(actual_tensor, expected_tensor)
        tolerance = max(
            _get_tolerance(baseline, dtype, index > 0),
            BASELINE_ERROR_FACTOR * _compute_relative_error(baseline_tensor, expected_tensor),
        )
        if not error <= tolerance:
            name = f"gradient {index} of {len(actual) - 1}" if index else "the output"
            raise ResultMismatchError(
                f"{name} differs from float64 by {error:.1e}; tolerance {tolerance:.1e}"
            )
        errors.append(error)

    grad_outputs = () if case.inference else (candidate.grad_output,)
    accessed_tensors = (*candidate.inputs, *grad_outputs, *candidate.module.parameters(), *actual)
    return VerificationResult(
        max(errors), sum(flops), sum(tensor.nbytes for tensor in accessed_tensors)
    )


def _count_flops(module: torch.nn.Module) -> list[int]:
    """Returns a list to which each conv or linear call appends its forward and backward FLOPs."""
    flops = []

    def count_layer_flops(layer: _WeightedLayer, inputs: tuple[Tensor], y: Tensor) -> None:
        pass_count = 1 + y.requires_grad + inputs[0].requires_grad
        per_filter_tensor = inputs[0] if isinstance(layer, torch.nn.ConvTranspose2d) else y
        flops.append(pass_count * 2 * per_filter_tensor.numel() * layer.weight[0].numel())

    for layer in module.modules():
        if isinstance(layer, _WeightedLayer):
            layer.register_forward_hook(count_layer_flops)
    return flops


def _compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    if actual.shape != expected.shape:
        return math.inf
    return ((actual - expected).norm() / expected.norm().clamp_min(1e-300)).item()


def _get_tolerance(implementation: Implementation, dtype: torch.dtype, is_gradient: bool) -> float:
    layer_types = {type(module) for module in implementation.module.modules()}
    uses_tf32 = implementation.grad_output.is_cuda and layer_types & {
        torch.nn.Conv2d,
        torch.nn.ConvTranspose2d,
    }
    rounding = max(2e-3 if uses_tf32 else 1e-5, torch.finfo(dtype).eps)
    # Rounding flips some ReLU masks and argmax indices, and each flip changes a gradient term.
    is_nonsmooth = layer_types & _NONSMOOTH_ACTIVATIONS or implementation.case.op == "model"
    return 3 * math.sqrt(rounding) if is_gradient and is_nonsmooth else rounding


def _copy_dropout_mask(gradient: Tensor, p: float, *references: Implementation) -> None:
    """Recovers the mask from `gradient`, checks it against `p`, and applies it in `references`."""
    keep_mask = gradient != 0
    dropped_fraction = 1 - keep_mask.sum().item() / keep_mask.numel()
    if abs(dropped_fraction - p) > 6 * math.sqrt(p * (1 - p) / keep_mask.numel()):
        raise ResultMismatchError(f"dropout({p}) dropped a fraction of {dropped_fraction:.4f}")
    scale = 1 / (1 - p) if p < 1 else 0.0
    for implementation in references:
        implementation.forward = (keep_mask.to(implementation.grad_output.dtype) * scale).mul

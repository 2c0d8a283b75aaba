"""What the ops share that take x, a weight, a bias and a residual, and end in an activation."""

from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from ..activations import is_gradient_from_output
from ..dispatch import get_forced_backend
from ..problems import ACTIVATIONS, Tensors, TensorSpec
from ..problems.affine import AFFINE_OPERAND_NAMES, RESIDUAL
from ..runtime.dispatcher import dispatch_op
from ..runtime.guards import requires_gradient
from ..runtime.op import Op
from .arguments import are_compatible
from .norm import activate


class AffineOp(Op):
    """Its options are a named tuple that includes `activation` and `negative_slope`."""

    operand_names = AFFINE_OPERAND_NAMES
    tensor_schema = "Tensor x, Tensor? weight, Tensor? bias, Tensor? residual"

    def is_enabled(self) -> bool:
        return get_forced_backend() != "cuda"

    def estimate_saved_ns(self, x: TensorSpec, *others: Any) -> float:
        return x.numel

    def get_passthrough_index(self, problem: Any) -> int | None:
        return RESIDUAL if problem.activation == "none" else None

    def dispatch(self, tensors: Tensors, options: Any) -> Tensor:
        """Runs the op. An activation whose gradient needs the sum with the residual runs apart."""
        if not (is_compiling() or self.is_enabled()):
            return self.run_fallback(*tensors, *options)
        activation = options.activation
        needs_sum = activation != "none" and not is_gradient_from_output(activation)
        if needs_sum and self.has_unsaved_summand(tensors) and requires_gradient(tensors):
            z = dispatch_op(self, tensors, options._replace(activation="none", negative_slope=0.0))
            return activate(z, activation, options.negative_slope)
        return dispatch_op(self, tensors, options)

    def has_unsaved_summand(self, tensors: Tensors) -> bool:
        """Whether the backward pass would lack a tensor to recompute the activation's input."""
        return tensors[RESIDUAL] is not None


def describe_images(
    x: TensorSpec, residual: TensorSpec | None, activation: str, negative_slope: float
) -> dict[str, Any] | None:
    """Returns the problem's fields that these arguments determine, or None if they are invalid."""
    if len(x.shape) != 4 or not are_compatible(x, residual) or activation not in ACTIVATIONS:
        return None
    if residual is not None and residual.shape != x.shape:
        return None
    return {
        "device": x.device,
        "dtype": x.dtype,
        "batch_size": x.shape[0],
        "channels": x.shape[1],
        "input_size": (x.shape[2], x.shape[3]),
        "has_residual": residual is not None,
        "activation": activation,
        "negative_slope": negative_slope,
    }


def are_numbers(*values: Any) -> bool:
    return all(type(value) in (float, int) for value in values)

"""What defines an op. Its subclasses are in `fastcnn.ops`."""

import importlib
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from ..problems import Problem, Tensors, TensorSpec

Options = tuple[Any, ...]


class SavedArgument(NamedTuple):
    """A tensor to save for backward. The indices count the operands, then the forward results."""

    source_index: int
    # Torch lets a caller overwrite what its own op does not save. A "snapshot" is a copy of such
    # an operand. An "unread" one keeps its geometry for the kernel, but no version check.
    kind: Literal["reference", "snapshot", "unread"] = "reference"
    history_index: int | None = None  # It stands in for this operand, in a second derivative.


class Op:
    """An op takes tensors, then options, in the order of its schemas."""

    name: ClassVar[str]
    operand_names: ClassVar[tuple[str, ...]]  # As its function in `fastcnn.ops` names them.
    tensor_schema: ClassVar[str]
    option_schema: ClassVar[str]
    problem_type: ClassVar[type[Problem]]
    # Autocast runs the op in its low precision, in float32, or (None) in the dtype given.
    autocast: ClassVar[str | None] = None
    # The op whose TF32 setting in `torch.backends` applies.
    tf32_setting: ClassVar[str | None] = None
    # Whether the last operand is a seed, which is drawn for each call that passes None.
    takes_seed: ClassVar[bool] = False
    # Whether `run_fallback` calls other ops, each of which enforces a forced backend.
    is_composite: ClassVar[bool] = False

    # Takes the other arguments of the op's function, by name. Returns hashable options of exact
    # types, or None if they are so unusual that torch should judge them.
    parse_options: Callable[..., Options | None]
    # Takes the operands' specs, the options and `training`. None leaves the call to torch.
    describe: Callable[..., Problem | None]
    # Takes the operands and the options, and makes the same call in torch's own operators.
    run_fallback: Callable[..., Tensor]

    def is_enabled(self) -> bool:
        """False if the forced backend leaves this op to torch."""
        return True

    def is_differentiable(self, output_mask: tuple[bool, ...]) -> bool:
        """Whether the kernels can compute the gradients of these operands."""
        return True

    def estimate_saved_ns(self, x: TensorSpec, *others: Any) -> float:
        """Returns roughly the time that the CPU kernels save over torch's."""
        return math.inf

    def call_registered(self, problem: Any, tensors: Tensors, options: Options) -> Tensor:
        """Makes the same call through the operator that tracers see."""
        registered = getattr(torch.ops.fastcnn, self.name).default
        return registered(*tensors, *options, problem.training)[0]

    def list_saved(self, problem: Any, output_mask: Sequence[bool]) -> list[SavedArgument | None]:
        """Returns the backward kernel's arguments, then any that only a second derivative reads."""
        operands, results = problem.operands, problem.results
        indices = [index if spec else None for index, spec in enumerate((*operands, *results))]
        return [
            None
            if index is None
            else SavedArgument(
                index, "snapshot" if index in problem.snapshot_indices else "reference"
            )
            for index in problem.select_saved_tensors(
                tuple(indices[: len(operands)]), *indices[len(operands) :]
            )
        ]

    def get_gradient_specs(self, problem: Any, grad: TensorSpec) -> tuple[TensorSpec | None, ...]:
        """Returns each operand's gradient as stock torch lays it out, given the incoming one."""
        specs: tuple[TensorSpec | None, ...] = problem.operands
        return specs

    def get_passthrough_index(self, problem: Any) -> int | None:
        """Returns the operand, if any, whose gradient is the incoming one as it is."""
        return None

    def get_duplicate_index(self, problem: Any) -> int | None:
        """Returns the index of the operand, if any, whose gradient equals the first operand's."""
        return None

    def bind_view_gradients(self, problem: Any) -> Callable[[Tensor], Sequence[Tensor]] | None:
        """If the gradients are views, which no kernel could beat, returns their function of the
        incoming one. `get_gradient_specs` has their strides, unless they are expanded."""
        return None

    def compute_gradients(
        self, problem: Any, output_mask: tuple[bool, ...], grad: Tensor, *saved: Any
    ) -> Tensors:
        """Runs the backward pass in operators that autograd, vmap and tracers can see."""
        module = importlib.import_module(f"..backends.torch.{problem.op_name}", __package__)
        gradients: Tensors = module.compute_gradients(problem, output_mask, grad, *saved)
        return gradients

    def _get_autocast_dtype(self, device_type: str) -> torch.dtype | None:
        if not (self.autocast and device_type in ("cpu", "cuda")):
            return None
        if not torch.is_autocast_enabled(device_type):
            return None
        return torch.get_autocast_dtype(device_type) if self.autocast == "low" else torch.float32

    def cast(self, tensors: Tensors) -> Tensors:
        """Returns the tensors as autocast would pass them to torch's operator."""
        assert tensors[0] is not None
        dtype = self._get_autocast_dtype(tensors[0].device.type)
        if dtype is None:
            return tensors
        return tuple(t.to(dtype) if t is not None and _is_cast(t.dtype) else t for t in tensors)

    def cast_specs(self, specs: Sequence[TensorSpec | None]) -> Sequence[TensorSpec | None]:
        """As `cast`."""
        dtype = specs[0] and self._get_autocast_dtype(specs[0].device.type)
        if dtype is None:
            return specs
        return [s._replace(dtype=dtype) if s and _is_cast(s.dtype) else s for s in specs]


def _is_cast(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype != torch.float64


def generate_seed(device: torch.device) -> Tensor:
    """Draws from the device's generator, which gives each replay of a CUDA graph a new seed."""
    return torch.randint(2**63 - 1, (), dtype=torch.int64, device=device)

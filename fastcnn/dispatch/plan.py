"""The kernels chosen for one problem."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from ..backends import Kernel
from ..problems import BackwardConfig, ConvProblem, Problem, TensorSpec

# Returns the kernel for a pass (None is the forward pass), and whether the selection may be cached.
KernelSelector = Callable[[Problem, BackwardConfig | None], tuple[Kernel, bool]]


class DispatchPaths(NamedTuple):
    """The two differentiable implementations that autotuning compares. Both take the operands."""

    fallback: Callable[..., Tensor]
    planned: Callable[..., Tensor]  # Takes the plan first.


class BackwardSelection(NamedTuple):
    kernel: Kernel
    grad_spec: TensorSpec  # The layout in which the kernel reads the incoming gradient.
    is_cacheable: bool


class Plan:
    """A problem with its forward kernel. Backward kernels are selected on first use."""

    def __init__(self, problem: Problem, select_kernel: KernelSelector) -> None:
        self.problem = problem
        self.forward, self.is_cacheable = select_kernel(problem, None)
        # A launch has more host overhead than an ATen call. CUDA graph replay removes that
        # overhead, and an execution plan shares it among its ops.
        self.use_in_eager = self.use_in_cuda_graph = self.use_in_execution_plan = True
        self._kernel_selector = select_kernel
        self._backward: dict[BackwardConfig, Kernel] = {}

    def select_backward(
        self, output_mask: tuple[bool, ...], frees_saved: bool, grad: TensorSpec
    ) -> BackwardSelection:
        config = BackwardConfig(output_mask, self._select_grad_spec(grad), frees_saved)
        kernel, is_cacheable = self._backward.get(config), True
        if kernel is None:
            kernel, is_cacheable = self._kernel_selector(self.problem, config)
            if is_cacheable:
                self._backward[config] = kernel
        return BackwardSelection(kernel, config.grad, is_cacheable)

    @property
    def is_tuning_pending(self) -> bool:
        return False

    def record_calls(self, count: int) -> None:
        """Counts calls towards autotuning, whether they ran on the kernels or on the fallback."""

    def compare_with_fallback(self, output_mask: tuple[bool, ...], paths: DispatchPaths) -> None:
        """Sets each `use_in_*` flag to whether the kernels are preferred to the ATen fallback."""
        self.use_in_eager = self.use_in_cuda_graph = (
            self.use_in_execution_plan
        ) = not self.forward.is_torch

    def _select_grad_spec(self, grad: TensorSpec) -> TensorSpec:
        """Returns the output's spec, or a conv's other layout if that saves copying `grad`."""
        problem, output = self.problem, self.problem.output
        if isinstance(problem, ConvProblem) and not output.has_layout(grad.strides):
            other = output.as_dense(channels_last=not problem.output_channels_last)
            if other.has_layout(grad.strides):
                return other
        return output

    @property
    def kernel_names(self) -> list[str]:
        """The forward kernel and the backward ones used so far; empty for the ATen fallback."""
        if not (self.use_in_eager or self.use_in_cuda_graph or self.use_in_execution_plan):
            return []
        backward = dict.fromkeys(kernel.name for kernel in self._backward.values())
        return [self.forward.name, *backward]

    def __repr__(self) -> str:
        description = ", ".join(self.kernel_names) or "stock torch"
        if self.use_in_eager != self.use_in_cuda_graph:
            description += " (outside CUDA graphs)" if self.use_in_eager else " (in CUDA graphs)"
        elif self.use_in_execution_plan and not self.use_in_eager:
            description += " (in execution plans)"
        return f"{self.problem}: {description}"

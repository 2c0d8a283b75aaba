"""The kernel checkers of the norms and of `scale`."""

import torch

from . import affine_reference, memory, norm_reference
from .bounds import Bounds, assert_within
from .kernel_checker import KernelChecker, list_backward_configs
from .reference import Expected

_STATISTIC_NAMES = ("the mean", "the inverse deviation", "the variance")
_RUNNING_STATISTIC_NAMES = ("the running mean", "the running variance")


class NormKernelChecker(KernelChecker):
    reference = norm_reference

    def wrap_to_return_running_statistics(self, kernel):
        """Wraps `kernel` to update copies of the running statistics and return them."""

        def run(*operands):
            spec = self.problem.parameter
            running = [
                memory.copy_to_spec(t, spec, misaligned=self.misaligned) for t in operands[4:]
            ]
            return *kernel.run(*operands[:4], *running), *running

        return kernel._replace(run=run) if self.problem.mutated_indices else kernel

    def forward(self, problem):
        values, expected = self.copy_to_device(self.operands), self.expected
        specs = problem.output, problem.saved, *[problem.parameter] * len(problem.mutated_indices)
        for kernel in map(self.wrap_to_return_running_statistics, self.list_kernels(problem)):
            with self.annotate_errors(kernel, f"forward, training={problem.training}"):
                output, stats, *running = self.run(kernel, values, problem.operands, specs)
                self.check_activated_output(kernel, output)
                if stats is not None:
                    self.check_vectors(_STATISTIC_NAMES, stats, expected.stats)
                self.check_vectors(_RUNNING_STATISTIC_NAMES, running, expected.running)
                if self.data.kind == "offset" and problem.statistics == "batch":
                    constant = float(self.operands[0][0, 0, 0, 0])
                    assert stats[::2, 0].tolist() == [constant, 0], "a constant channel varies"

    def check_activated_output(self, kernel, output):
        expected = self.expected.output
        if self.problem.activation == "gelu":  # Torch's own is inf or NaN at inf, by dtype.
            output = output.masked_fill(output.isnan() & expected.value.isposinf(), torch.inf)
        assert_within("the output", output, expected, self.get_bounds(kernel))

    def check_vectors(self, names, actual, expected):
        """An infinite input may leave its channel's statistics infinite or NaN."""
        for name, vector, (value, size) in zip(names, actual, expected, strict=False):
            vector, value = (t.masked_fill(t.isinf(), torch.nan) for t in (vector, value))
            assert_within(name, vector, Expected(value, size), Bounds.for_dtype(vector.dtype))

    def backward(self):
        problem = self.problem
        operands = x, weight, bias, *_ = self.operands[0].nan_to_num(1, 1, 1), *self.operands[1:]
        stats = None
        if problem.saved is not None:
            rows = [row.value for row in norm_reference.forward(problem, *operands).stats]
            stats = torch.stack(rows).to(problem.saved.dtype).double()
        z = norm_reference.compute_preactivation(x, weight, bias, stats)
        grad, output, activation_argument = self.make_backward_arguments(z)
        expected = norm_reference.backward(problem, grad, x, weight, activation_argument, stats)
        self.check_backward_configs(grad, operands, output, stats, expected)

    def make_backward_arguments(self, z):
        """Returns `grad`, the output, and the one of it and `z` that determines the derivative."""
        problem = self.problem
        grad = self.data.make_values(problem.output)
        output = self.expected.output.value.to(problem.dtype).double()
        if problem.uses_output_as_mask:
            z = output
        else:
            grad = grad.masked_fill(norm_reference.is_near_breakpoint(problem, z), 0)
        is_masked = norm_reference.is_gradient_masked(problem, z) & (grad != 0)
        return torch.where(is_masked, self.data.inject_nonfinite(grad, 0.3), grad), output, z

    def check_backward_configs(self, grad, operands, output, stats, expected):
        problem = self.problem
        values = self.copy_to_device([grad, *problem.select_saved_tensors(operands, output, stats)])
        specs = problem.select_saved_tensors(problem.operands, problem.output, problem.saved)
        for config in list_backward_configs(problem, self.quick):
            self.check_backward_config(config, values, [config.grad, *specs], expected)


class AffineKernelChecker(NormKernelChecker):
    reference = affine_reference

    def forward(self, problem):
        values, specs = self.copy_to_device(self.operands), problem.results
        for kernel in self.list_kernels(problem):
            with self.annotate_errors(kernel, f"forward, training={problem.training}"):
                output, stats = self.run(kernel, values, problem.operands, specs)
                self.check_activated_output(kernel, output)
                if stats is not None:
                    self.check_vectors(_STATISTIC_NAMES, stats, self.expected.stats)
                if stats is not None and self.data.kind == "offset":
                    assert stats[0, 0, 0] == self.operands[0][0, 0, 0, 0], "a constant set varies"

    def backward(self):
        problem = self.problem
        operands = x, weight, bias, _ = self.operands[0].nan_to_num(1, 1, 1), *self.operands[1:]
        stats = None
        if problem.saved is not None:
            rows = [row.value for row in affine_reference.forward(problem, *operands).stats]
            stats = torch.stack(rows).to(problem.saved.dtype).double()
        z = affine_reference.compute_preactivation(problem, x, weight, bias, stats)
        grad, output, activation_argument = self.make_backward_arguments(z)
        expected = affine_reference.backward(problem, grad, x, weight, activation_argument, stats)
        self.check_backward_configs(grad, operands, output, stats, expected)

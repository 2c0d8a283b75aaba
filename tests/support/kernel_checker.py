"""Checks the kernels of one problem on one kind of data. See `kernel_harness`."""

import contextlib

import torch

from fastcnn import backends
from fastcnn.problems import BLOCKED, BackwardConfig
from fastcnn.problems.affine import AffineProblem

from . import memory, reference
from .bounds import Bounds, assert_no_mismatch, assert_within
from .reference import Expected

_GRADIENT_NAMES = tuple(f"the {name} gradient" for name in ("input", "weight", "bias", "residual"))


def list_backward_configs(problem, quick=False):
    """One BackwardConfig of each kind that autograd can produce."""
    output = problem.output
    if problem.op_name == "upsample":
        return [BackwardConfig((True,), output)]
    if problem.op_name in ("pool", "loss"):
        output_mask = (True,) if problem.op_name == "pool" else (True, False, False)
        frees_saved_options = (True,) if quick and problem.op_name == "pool" else (False, True)
        return [
            BackwardConfig(output_mask, output, frees_saved) for frees_saved in frees_saved_options
        ]
    if isinstance(problem, AffineProblem):
        is_present = tuple(spec is not None for spec in problem.operands)
        patterns = [
            (1, 1, 1, 1),
            (1, 0, 0, 0),
            (0, 1, 1, 0),
            (0, 0, 1, 1),
            (0, 0, 0, 1),
            (1, 1, 1, 0),
        ]
        output_masks = [
            tuple(bool(a and b) for a, b in zip(is_present, (*pattern, 0, 0), strict=False))
            for pattern in patterns[: 1 if quick else None]
        ]
        return [
            BackwardConfig(output_mask, output)
            for output_mask in dict.fromkeys(output_masks)
            if any(output_mask)
        ]
    bias = problem.has_bias
    configs = [BackwardConfig((True, True, bias), output)]
    if quick:
        return configs
    configs.append(BackwardConfig((True, False, False), output, frees_saved=True))
    configs.append(BackwardConfig((False, True, bias), output, frees_saved=True))
    if bias:
        configs.append(BackwardConfig((False, False, True), output))
        configs.append(BackwardConfig((True, True, False), output, frees_saved=True))
    if problem.op_name == "conv":
        other = problem.make_spec(*output.shape, channels_last=not problem.output_channels_last)
        configs.append(BackwardConfig((True, True, bias), other, frees_saved=True))
    return configs


class KernelChecker:
    """One problem on one kind of data."""

    reference = reference

    def __init__(self, backend, data, quick, misaligned, only):
        self.backend, self.data, self.problem = backend, data, data.problem
        self.quick, self.misaligned, self.only = quick, misaligned, only
        self.is_gemm = self.problem.op_name in ("conv", "linear")
        self.operands = data.make_operands()
        self.expected = self.reference.forward(self.problem, *self.operands)
        self.assert_guards_intact = None
        self.names = set()

    def list_kernels(self, problem, config=None):
        listed = backends.list_kernels(self.backend, problem, config)
        assert listed, f"{self.backend} lists no kernel for {problem}, {config or 'forward'}"
        names = [kernel.name for kernel in listed]
        assert len(set(names)) == len(names), f"kernels share a name: {names}"
        return self.only(listed)

    @contextlib.contextmanager
    def annotate_errors(self, kernel, task):
        self.names.add(kernel.name)
        try:
            yield
        except Exception as error:
            error.add_note(f"{kernel.name} on {self.data.kind}: {task}\n{self.problem}")
            raise

    def copy_to_device(self, values):
        return [None if value is None else value.to(self.problem.device) for value in values]

    def is_exact(self, kernel):
        return kernel.exact and self.data.kind != "reals"

    def get_bounds(self, kernel):
        return Bounds.for_dtype(
            self.problem.dtype,
            tf32=getattr(self.problem, "tf32", False),
            exact_terms=self.is_gemm and self.is_exact(kernel),
        )

    def run(self, kernel, values, specs, result_specs, reusable=None):
        """Runs `kernel` and returns its results. Checks their specs, stray writes and
        determinism."""
        runs = []
        for _ in range(1 if self.quick else 2):
            arguments = [
                memory.copy_to_spec(value, spec, misaligned=self.misaligned)
                for value, spec in zip(values, specs, strict=True)
            ]
            copies = [None if tensor is None else tensor.clone() for tensor in arguments]
            with torch.no_grad():
                runs.append(kernel.run(*arguments))
            written = [
                index
                for index in memory.find_differing_indices(arguments, copies)
                if index != reusable
            ]
            assert not written, f"wrote argument {written[0]}"
        self.assert_guards_intact()
        for index, (result, spec) in enumerate(zip(runs[0], result_specs, strict=True)):
            memory.assert_matches_spec(f"result {index}", result, spec)
        changed = [] if self.quick else memory.find_differing_indices(*runs)
        assert not changed, f"result {changed[0]} does not repeat"
        return [None if result is None else result.cpu() for result in runs[0]]

    def forward(self, problem):
        values, result_specs = self.copy_to_device(self.operands), (problem.output, problem.saved)
        for kernel in self.list_kernels(problem):
            with self.annotate_errors(kernel, f"forward, training={problem.training}"):
                output, saved = self.run(kernel, values, problem.operands, result_specs)
                finite_images = slice(None)
                if self.is_gemm and self.data.nonfinite_values:
                    self.check_nonfinite_image(output, saved)
                    finite_images = slice(1, None)
                self.check_output(kernel, output, finite_images)
                if saved is not None:
                    self.check_saved(kernel, saved, finite_images)

    def check_nonfinite_image(self, output, mask):
        """A non-finite value may spread within its image, but it may not vanish."""
        value = self.expected.output.value
        lost = ~value.isfinite() & output.isfinite()
        assert_no_mismatch(lost, "a non-finite value is lost", got=output, expected=value)
        if mask is not None:
            is_masked = ~reference.decode_pool_mask(self.problem, mask).any(-1)
            assert_no_mismatch(is_masked & output.isnan(), "NaN passes no gradient", mask=mask)

    def check_output(self, kernel, output, images):
        expected = self.expected.output
        if output.dim():
            output, expected = output[images], Expected(*(t[images] for t in expected))
        assert_within("the output", output, expected, self.get_bounds(kernel))
        if self.is_gemm and self.expected.activation_mask is not None and self.is_exact(kernel):
            is_flipped = (output <= 0) != (expected.value <= 0)
            assert_no_mismatch(is_flipped, "the ReLU differs", got=output, expected=expected.value)

    def check_saved(self, kernel, saved, images):
        if self.problem.op_name == "loss":
            assert_within("grad_logits", saved, self.expected.grad_logits, self.get_bounds(kernel))
        elif self.problem.op_name == "pool" or self.is_exact(kernel):
            mask, expected = saved[images], self.expected.activation_mask[images]
            assert_no_mismatch(mask != expected, "the mask differs", got=mask, expected=expected)
        else:
            windows = Expected(*(t[images] for t in self.expected.windows))
            self.check_rounded_mask(saved[images], windows, self.get_bounds(kernel))

    def check_rounded_mask(self, mask, windows, bounds):
        """Each mask entry must be correct for some values within the rounding error."""
        tolerance = bounds.get_element_bound(windows, self.problem.dtype)
        low, high = windows.value - tolerance, windows.value + tolerance
        is_selected = reference.decode_pool_mask(self.problem, mask)
        if self.problem.epilogue == "max":
            min_maximum = low.amax(-1, keepdim=True).clamp(min=0)
            may_be_argmax = (is_selected & (high >= min_maximum)).any(-1)
            is_valid = may_be_argmax | ((mask == BLOCKED) & (low <= 0).all(-1))
        else:
            is_valid = torch.where(is_selected, high > 0, low <= 0).all(-1) & (mask < 16)
        assert_no_mismatch(~is_valid, "the mask is wrong", got=mask, window=windows.value)

    def make_grad_outputs(self):
        problem, activation_mask = self.problem, self.expected.activation_mask
        grad = self.data.make_values(problem.output)
        if problem.op_name == "loss":  # A `grad` of 1 takes a fast path.
            return [grad.masked_fill(grad == 0, 2), torch.ones_like(grad)]
        if problem.op_name == "pool":
            return [self.data.inject_nonfinite(grad, 0.05)]
        if (
            self.data.nonfinite_values and activation_mask is not None
        ):  # A mask selects zero: it does not multiply.
            is_mask = activation_mask.dtype == torch.uint8
            is_masked = (
                ~reference.decode_pool_mask(problem, activation_mask).any(-1)
                if is_mask
                else activation_mask <= 0
            )
            grad = torch.where(is_masked, self.data.inject_nonfinite(grad, 0.3), grad)
        return [grad]

    def backward(self):
        problem, activation_mask, operands = (
            self.problem,
            self.expected.activation_mask,
            self.operands,
        )
        mask_spec = problem.saved or problem.output
        if activation_mask is not None:
            activation_mask = activation_mask.to(mask_spec.dtype).to(activation_mask.dtype)
        values, specs = [activation_mask], [mask_spec]
        if self.is_gemm:
            # 0 x inf is unspecified, so only the activation mask keeps its non-finite values.
            operands = (operands[0].nan_to_num(1, 1, 1), *operands[1:])
            values, specs = [*operands[:2], activation_mask], [*problem.operands[:2], mask_spec]
        for grad in self.make_grad_outputs():
            expected = reference.backward(problem, grad, operands, activation_mask)
            arguments = self.copy_to_device([grad, *values])
            for config in list_backward_configs(problem, self.quick):
                self.check_backward_config(config, arguments, [config.grad, *specs], expected)

    def check_backward_config(self, config, values, specs, expected):
        problem = self.problem
        required = zip(problem.operands, config.output_mask, strict=True)
        result_specs = [spec if needed else None for spec, needed in required]
        reusable = len(values) - 1 if config.frees_saved and problem.saved else None
        for kernel in self.list_kernels(problem, config):
            with self.annotate_errors(kernel, config):
                results = self.run(kernel, values, specs, result_specs, reusable)
                for name, result, expected_gradient in zip(
                    _GRADIENT_NAMES, results, expected, strict=False
                ):
                    if result is not None:
                        assert_within(name, result, expected_gradient, self.get_bounds(kernel))


class UpsampleKernelChecker(KernelChecker):
    def make_grad_outputs(self):
        return [self.data.inject_nonfinite(self.data.make_values(self.problem.output), 0.005)]

    def backward(self):
        (grad,), (config,) = self.make_grad_outputs(), list_backward_configs(self.problem, True)
        expected = reference.backward(self.problem, grad, self.operands, None)
        self.check_backward_config(config, self.copy_to_device([grad]), [config.grad], expected)

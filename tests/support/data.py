"""Seeded operands for a problem: float64 on the CPU, exactly representable in its dtype."""

import math

import torch

NAN, INF = math.nan, math.inf


class DataGenerator:
    """Generates operands of one `kind`:

    integers    many exact ties and zeros, and no rounding, so masks must equal the reference's
    reals       normally distributed
    -inf        integers with some -inf
    nonfinite   integers with NaN, inf and -inf at some indices
    offset      for a norm: one statistic over equal values, and others with mean >> deviation
    """

    def __init__(self, problem, kind):
        self.problem, self.kind = problem, kind
        self.generator = torch.Generator().manual_seed(0)
        self.nonfinite_values = {"-inf": (-INF,), "nonfinite": (NAN, INF, -INF)}.get(kind, ())

    def make_values(self, spec):
        if self.kind == "reals":
            return torch.randn(spec.shape, generator=self.generator).to(spec.dtype).double()
        # Long sums get smaller terms, so that the result is exact in bfloat16.
        weight = getattr(self.problem, "weight", None)
        maximum = 1 if weight and math.prod(weight.shape[1:]) > 200 else 2
        return torch.randint(-maximum, maximum + 1, spec.shape, generator=self.generator).double()

    def make_uniform(self, shape):
        return torch.rand(shape, generator=self.generator)

    def inject_nonfinite(self, tensor, fraction):
        for nonfinite_value in self.nonfinite_values:
            tensor = tensor.masked_fill(self.make_uniform(tensor.shape) < fraction, nonfinite_value)
        return tensor

    def make_operands(self):
        if self.problem.op_name == "loss":
            return self._make_loss_operands()
        if self.problem.op_name == "norm":
            return self._make_norm_operands()
        if self.problem.op_name in ("group_norm", "layer_norm", "scale"):
            return self._make_affine_operands()
        x, *parameters = (spec and self.make_values(spec) for spec in self.problem.operands)
        if self.problem.op_name == "upsample":
            return (self.inject_nonfinite(x, 0.01),)
        if self.problem.op_name == "pool":
            return (self.inject_nonfinite(x, 0.7 if self.kind == "-inf" else 0.1),)
        # Only the first image gets non-finite values, so the others must stay finite.
        first = x[0].view(-1)
        for nonfinite_value in self.nonfinite_values:
            first[torch.randint(len(first), (), generator=self.generator)] = nonfinite_value
        return x, *parameters

    def _make_norm_operands(self):
        problem = self.problem
        x, *others, variance = (spec and self.make_values(spec) for spec in problem.operands)
        x = 3 * x  # Reaches every breakpoint of every activation.
        if self.kind == "offset":
            x = 1e4 + torch.randn(x.shape, generator=self.generator)
            x[:, 0] = 1000.1
            x[0, 2::3, 0, 0] = 0  # The first value is a poor estimate of the mean.
        for index, nonfinite_value in enumerate(self.nonfinite_values):
            x[-1, 2 * index % problem.channels, -1, 0] = nonfinite_value
        if variance is not None:
            variance = (variance.abs() + 0.25).to(problem.parameter.dtype).double()
        return x.to(problem.dtype).double(), *others, variance

    def _make_affine_operands(self):
        problem = self.problem
        x, *others = (spec and self.make_values(spec) for spec in problem.operands)
        x = 3 * x
        if self.kind == "offset":
            x = 1e4 + torch.randn(x.shape, generator=self.generator)
            x[-1, 0, 0, 0] = 0
            if problem.op_name == "layer_norm":
                x[0, :, 0, 0] = 1000.1
            else:
                x[0, : problem.channels // problem.groups] = 1000.1
        for index, nonfinite_value in enumerate(self.nonfinite_values):
            x[-1, 2 * index % problem.channels, -1, index % x.shape[3]] = nonfinite_value
        return x.to(problem.dtype).double(), *others

    def _make_loss_operands(self):
        problem = self.problem
        logits = (3 * self.make_values(problem.input)).to(problem.dtype).double()
        logits = self.inject_nonfinite(
            logits, 0.3 if self.kind == "-inf" else 0.2 / problem.classes
        )
        shape = problem.target.shape
        if problem.soft_target:  # The rows do not quite sum to one.
            target = (self.make_uniform(shape) * 2 / problem.classes).to(problem.dtype).double()
        else:
            target = torch.randint(problem.classes, shape, generator=self.generator)
            target.view(-1)[0] = problem.classes - 1
            target.view(-1)[2::5] = problem.ignore_index
        weight = (0.5 + self.make_uniform(problem.classes)).to(problem.dtype).double()
        return logits, target, weight if problem.has_weight else None

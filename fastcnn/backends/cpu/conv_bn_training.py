"""A convolution with a training-mode batch norm.

The conv accumulates the statistics as it stores its output. Only the norm reads that output, so the
last backward pass overwrites it with its gradient.
"""

from torch import Tensor

from ...executor import Buffer, Buffers, ProgramBuilder, Routine
from ...problems import BackwardConfig, ConvBnTrainingProblem, NormProblem, Problem
from .. import Kernel
from . import conv, make_native_kernel, norm
from .launch import ForwardRoutine


def make_forward_routine(
    problem: Problem, norm_problem: NormProblem, conv_kernel: object, computes_statistics: bool
) -> Routine:
    """If the results of `problem` omit the conv's output, the norm is deferred."""
    output_spec, conv_output_spec, stats_spec = problem.results
    norm_kernel = make_native_kernel(
        "norm_forward",
        norm_problem,
        has_precomputed_statistics=computes_statistics,
        output_deferred=conv_output_spec is None,
    )
    slack_bytes = max(norm_problem.slack_bytes, problem.bytes_saved_by_fusion)

    def emit(
        builder: ProgramBuilder, x: Buffer, weight: Buffer, bias: Buffer, *others: Buffer
    ) -> Buffers:
        conv_output, stats = builder.allocate(conv_output_spec), builder.allocate(stats_spec)
        output = builder.allocate(output_spec, slack_bytes)
        z = conv_output or output
        builder.launch(conv_kernel, x, weight, bias, z, stats if computes_statistics else None)
        builder.launch(norm_kernel, z, *others, output, stats)
        return output, conv_output, stats

    return Routine(problem.device, emit)


def forward(problem: ConvBnTrainingProblem) -> list[Kernel]:
    def append_norm(kernel: Kernel) -> Kernel:
        assert isinstance(kernel.run, ForwardRoutine)
        computes_statistics = kernel.name not in conv.WITHOUT_NORM
        routine = make_forward_routine(
            problem, problem.norm, kernel.run.native_kernel, computes_statistics
        )
        return kernel._replace(run=routine, is_batch_separable=False)

    return [append_norm(kernel) for kernel in conv.forward(problem.conv, "compute_statistics")]


def prepend_norm(problem: ConvBnTrainingProblem, config: BackwardConfig, kernel: Kernel) -> Kernel:
    """Returns a kernel that runs the norm's backward pass, then the conv's `kernel`."""
    norm_config = config._replace(output_mask=(True, *config.output_mask[3:]))
    (norm_kernel,) = norm.backward(problem.norm, norm_config, overwrites_x=True)

    def emit(
        builder: ProgramBuilder,
        grad: Buffer,
        x: Buffer,
        weight: Buffer,
        conv_output: Buffer,
        *saved_tensors: Buffer | None,
    ) -> Buffers:
        if not config.frees_saved:
            conv_output = builder.call(Tensor.clone, conv_output, result=conv_output.spec)
        arguments = grad, conv_output, *saved_tensors
        grad, *others = builder.run(norm_kernel.run, arguments, problem.norm.operands)
        return *builder.run(kernel.run, (grad, x, weight, None), problem.conv.operands), *others

    return kernel._replace(run=Routine(problem.device, emit))


def backward(problem: ConvBnTrainingProblem, config: BackwardConfig) -> list[Kernel]:
    conv_config = BackwardConfig(config.output_mask[:3], problem.conv.output)
    return [
        prepend_norm(problem, config, each) for each in conv.backward(problem.conv, conv_config)
    ]

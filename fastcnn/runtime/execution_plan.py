"""A sequence of kernels, compiled into one forward program and its backward programs."""

import copy
import functools
import operator
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import torch_private
from ..executor import Buffer, Constant, ProgramBuilder, RunProgram
from ..problems import Tensors, TensorSpec
from . import batch_tiling
from .backward import BackwardEmitter, SavedItem
from .in_place_cat import find_pixel_strides
from .op import generate_seed
from .partial_backward import restrict_steps
from .step import Step

# In training, a larger buffer is a tensor of its own, so that it is freed after its last use.
# An allocation costs as much as a small kernel, which on a GPU is one of several megabytes.
_MAX_ARENA_MEMBER_BYTES = {"cpu": 128 << 10, "cuda": 4 << 20}
# With this many times those bytes in its values, a plan repays a search for gradients to skip.
_LARGE_PLAN_FACTOR = 8


class _SavedBuffer(NamedTuple):
    buffer: Buffer
    value: int | None  # The differentiable value whose history it has.
    is_stand_in: bool = False  # It does not hold that value.


class ExecutionPlan:
    """The result is the last step's output, converted to `output_spec`.

    Each of `counters` is an input to increment: a batch norm's `num_batches_tracked`.
    `constants` are the inputs that are the same tensor, with the same values, in every call.
    """

    def __init__(
        self,
        input_specs: Sequence[TensorSpec | None],
        steps: Sequence[Step],
        output_spec: TensorSpec,
        counters: Sequence[int] = (),
        constants: Mapping[int, Constant] | None = None,
    ) -> None:
        self.constants = constants or {}
        self.input_specs, self.steps, self.device = input_specs, steps, output_spec.device
        self.is_training = steps[-1].plan.problem.training
        self.value_specs: Mapping[int, TensorSpec | None] = dict(enumerate(input_specs)) | {
            step.output: step.plan.problem.output for step in steps
        }
        self.saved_specs: Sequence[TensorSpec] = ()
        self.saved_items: Sequence[tuple[SavedItem | None, ...]] = ()
        self.hidden_items: Sequence[SavedItem] = ()
        self._max_member_bytes = _MAX_ARENA_MEMBER_BYTES.get(self.device.type, 0)
        self._backward_programs: dict[Hashable, RunProgram] = {}
        self._restricted_plans: dict[tuple[bool, ...], ExecutionPlan] = {}
        total_bytes = sum(spec.nbytes for spec in self.value_specs.values() if spec)
        self.is_large = total_bytes > _LARGE_PLAN_FACTOR * self._max_member_bytes
        # Returns the output and, in training, the handle or None, then the tensors to save.
        self.run_forward = self._build_forward(output_spec, counters)

    def _build_forward(self, output_spec: TensorSpec, counters: Sequence[int]) -> RunProgram:
        builder = ProgramBuilder(self.device)
        buffers = {
            value: builder.add_input(spec, self.constants.get(value))
            for value, spec in enumerate(self.input_specs)
        }
        inputs = set(buffers.values())
        if counters:
            builder.call(_increment_counters, *(buffers[value] for value in counters))
        saved: list[list[_SavedBuffer | None]] = []
        snapshots: list[tuple[Buffer, Buffer]] = []
        groups = list(batch_tiling.group_steps(self.steps, self.value_specs))
        untiled_steps = [step for group, tile_size in groups if not tile_size for step in group]
        strides = find_pixel_strides(self.steps, untiled_steps)
        for group, tile_size in groups:
            if tile_size is None:
                saved += [_emit_step(builder, step, buffers, snapshots, strides) for step in group]
                continue
            saved += [[]] * len(group)
            later_operands = (value for step in self.steps[len(saved) :] for value in step.operands)
            exports = {group[-1].output, *later_operands}
            batch_tiling.emit_tiled(builder, group, tile_size, buffers, exports)
        output = builder.convert(buffers[self.steps[-1].output], output_spec)
        if output.spec != output_spec:
            output = Buffer(output_spec, base=output)
        if not self.is_training:
            return builder.build((output,))
        _emit_snapshots(builder, snapshots)
        saved_buffers = [each.buffer for items in saved for each in items if each]
        if len(self.steps) > 1:
            builder.pack_arena(saved_buffers, (output,), self._max_member_bytes, is_scratch=False)
        roots = list(dict.fromkeys(buffer.locate()[0] for buffer in saved_buffers))
        self._record_saved(saved, roots, {output, *inputs})
        return builder.build((output, self._emit_handle(builder), *roots), self._max_member_bytes)

    def _record_saved(
        self, saved: list[list[_SavedBuffer | None]], roots: list[Buffer], visible: set[Buffer]
    ) -> None:
        """Autograd knows the history of the `visible` buffers."""
        indices = {root: index for index, root in enumerate(roots)}

        def make_item(each: _SavedBuffer) -> SavedItem:
            root, offset = each.buffer.locate()
            hidden_value = each.value if each.is_stand_in or root not in visible else None
            return SavedItem(indices[root], offset, each.buffer.spec, hidden_value)

        self.saved_specs = [root.spec for root in roots]
        self.saved_items = [tuple(each and make_item(each) for each in items) for items in saved]
        items = dict.fromkeys(item for items in self.saved_items for item in items if item)
        self.hidden_items = [item for item in items if item.hidden_value is not None]

    def _emit_handle(self, builder: ProgramBuilder) -> Buffer | None:
        """See `autograd`."""
        if not self.hidden_items:
            return None
        shape = (sum(item.spec.numel for item in self.hidden_items),)
        dtype = functools.reduce(torch.promote_types, {i.spec.dtype for i in self.hidden_items})
        options: dict[str, Any] = {"dtype": dtype, "device": self.device}
        make_handle = functools.partial(torch.empty_strided, shape, (0,), **options)
        handle: Buffer = builder.call(
            make_handle, result=TensorSpec(shape, (0,), dtype, self.device)
        )
        return handle

    def restrict_gradients(self, input_mask: tuple[bool, ...]) -> "ExecutionPlan":
        """Returns a plan whose backward pass may omit the gradients outside `input_mask`."""
        plan = self._restricted_plans.get(input_mask)
        if plan is None:
            plan = copy.copy(self)
            plan.steps, plan._restricted_plans = restrict_steps(self.steps, input_mask), {}
            if plan.steps != self.steps:
                plan._backward_programs = {}
            self._restricted_plans[input_mask] = plan
        return plan

    def run_backward(self, signature: Hashable, tensors: list[Any], frees_saved: bool) -> Tensors:
        """`tensors` are the gradients of the output and of the handle, then the saved tensors.

        The list is emptied. Returns the gradient of each input.
        """
        program = self._backward_programs.get((signature, frees_saved))
        if program is None:
            builder = ProgramBuilder(self.device)
            emitter = BackwardEmitter(self, builder, frees_saved)
            inputs = [
                builder.add_input(None if t is None else TensorSpec.from_tensor(t)) for t in tensors
            ]
            program = builder.build(emitter.emit(*inputs), self._max_member_bytes)
            if emitter.is_cacheable:
                self._backward_programs[signature, frees_saved] = program
        return program(tensors)


def _increment_counters(*counters: Tensor) -> None:
    # A fused launch would increment only once a counter that is listed twice.
    if len(set(map(id, counters))) == len(counters):
        torch_private.foreach_add(counters, 1)
    else:
        for counter in counters:
            counter.add_(1)


def _emit_step(
    builder: ProgramBuilder,
    step: Step,
    buffers: dict[int, Buffer],
    snapshots: list[tuple[Buffer, Buffer]],
    pixel_strides: Mapping[int, int],
) -> list[_SavedBuffer | None]:
    """Emits the forward kernel, and returns what to save. Appends each snapshot and its source."""
    problem = step.plan.problem
    operands: list[Any] = [
        None if value is None or spec is None else builder.convert(buffers[value], spec)
        for value, spec in zip(step.operands, problem.operands, strict=True)
    ]
    if step.op.takes_seed and operands[-1] is None:
        generate = functools.partial(generate_seed, problem.device)
        operands[-1] = builder.call(generate, result=problem.operands[-1])
    kernel = step.plan.forward
    if kernel.make_strided and step.output in pixel_strides:
        kernel = kernel._replace(run=kernel.make_strided(pixel_strides[step.output]))
    results = builder.run(kernel.run, tuple(operands), problem.results)
    results[0].is_strided_output = step.output in pixel_strides
    buffers[step.output] = results[0]
    if not problem.training:
        return []
    pairs = zip(step.operands, step.output_mask, strict=True)
    values = [value if is_required else None for value, is_required in pairs]
    values += [step.output, *[None] * (len(results) - 1)]
    saved: list[_SavedBuffer | None] = []
    for argument in step.op.list_saved(problem, step.output_mask):
        if argument is None:
            saved.append(None)
            continue
        buffer, value = (*operands, *results)[argument.source_index], values[argument.source_index]
        if argument.kind == "snapshot":
            snapshots.append((Buffer(buffer.spec), buffer))
            buffer = snapshots[-1][0]
        elif argument.kind == "unread" and not buffer.locate()[0].is_allocated:
            # `.data` has a version counter of its own.
            unversioned = builder.call(operator.attrgetter("data"), buffer, result=buffer.spec)
            buffer, value = unversioned, None
        if argument.history_index is None:
            saved.append(_SavedBuffer(buffer, value))
        else:
            saved.append(_SavedBuffer(buffer, values[argument.history_index], is_stand_in=True))
    return saved


def _concatenate(*vectors: Tensor) -> Tensor:
    return torch.cat(vectors)


def _emit_snapshots(builder: ProgramBuilder, snapshots: Sequence[tuple[Buffer, Buffer]]) -> None:
    """Copies all the vectors of a dtype in one call, and makes each snapshot a region of that."""
    for dtype in dict.fromkeys(source.spec.dtype for _, source in snapshots):
        copies, sources = zip(*(p for p in snapshots if p[1].spec.dtype == dtype), strict=True)
        spec = sources[0].spec.reshape((sum(source.spec.numel for source in sources),))
        flat, offset = builder.call(_concatenate, *sources, result=spec), 0
        for region in copies:
            region.base, region.offset = flat, offset
            offset += region.spec.nbytes

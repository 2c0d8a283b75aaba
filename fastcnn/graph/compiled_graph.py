"""Runs a fused graph: as one execution plan where it can, and else partition by partition."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .. import torch_private
from ..backends import gpu
from ..dispatch import Plan, cached_runners
from ..executor import Constant, get_signature
from ..problems import TensorSpec
from ..runtime.batch_blocking import block_activations
from ..runtime.dispatcher import is_faster_than_aten, is_launch_bound
from ..runtime.execution_plan import ExecutionPlan
from ..runtime.guards import current_observer, get_mode
from ..runtime.norm_deferral import defer_norms
from ..runtime.owned_runners import OwnedRunners
from ..runtime.plan_cache import Runner, get_plan, make_runner
from ..runtime.step import Step
from .ir import Node, Value, list_free_values, list_inputs
from .lowering import LoweredNode, lower
from .op_table import run_node
from .partition import partition


class CompiledGraph:
    """Nodes of fastcnn's ops, of which only the last has a result that is used elsewhere.

    `run` takes a tensor for each of `inputs`, and specializes itself for each signature.
    """

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.nodes, self.inputs, self.output = nodes, list_free_values(nodes), nodes[-1].output

    def run(self, *tensors: Tensor) -> Tensor:
        mode = get_mode(tensors[0])
        signature = mode and get_signature(tensors)
        if signature is None:
            return interpret(self.nodes, self.inputs, list(tensors))
        key = self, mode, signature
        runner = cached_runners.get(key)
        if runner is None:
            runner, is_cacheable = specialize(self.nodes, self.inputs, tensors)
            if is_cacheable:
                cached_runners.add(key, runner)
        return runner(list(tensors))


class FrozenGraph(CompiledGraph):
    """A graph whose inputs in `constants` are the same tensors, unchanged, in every call."""

    def __init__(self, nodes: Sequence[Node], constants: Mapping[Value, Constant]) -> None:
        super().__init__(nodes)
        self.constants = {value: constants[value] for value in self.inputs if value in constants}
        self.variable_indices = [i for i, value in enumerate(self.inputs) if value not in constants]
        self._runners = OwnedRunners()

    def run(self, *tensors: Tensor) -> Tensor:
        return self.get_runner(tensors)[0](list(tensors))

    def get_runner(self, tensors: Sequence[Tensor]) -> tuple[Runner, bool]:
        """As `specialize`."""
        mode = get_mode(tensors[0])
        signature = mode and get_signature([tensors[index] for index in self.variable_indices])
        if signature is None:
            return functools.partial(interpret, self.nodes, self.inputs), False
        if (runner := self._runners.get_runner((mode, signature))) is not None:
            return runner, True
        # A CUDA graph capture would record the folding instead of running it.
        is_capturing = tensors[0].is_cuda and gpu.is_capturing()
        if is_capturing or get_signature(tuple(tensors)) is None:
            return lambda inputs: CompiledGraph(self.nodes).run(*inputs), False
        runner, is_cacheable = specialize(self.nodes, self.inputs, tensors, self.constants)
        if is_cacheable:
            self._runners.add_runner((mode, signature), runner)
        return runner, is_cacheable


class GraphInterceptor:
    """An observer that runs each graph itself, in place of the runner from `specialize`."""

    def run_graph(
        self, nodes: Sequence[Node], inputs: Sequence[Value], tensors: list[Tensor]
    ) -> Tensor:
        raise NotImplementedError


Stage = Node | CompiledGraph


class _Schedule(NamedTuple):
    stages: Sequence[Stage]
    released_values: Sequence[Sequence[Value]]  # For each stage, those that it is the last to use.


def _make_schedule(stages: Sequence[Stage]) -> _Schedule:
    last_uses = {}
    for index, stage in enumerate(stages):
        for value in stage.inputs if isinstance(stage, CompiledGraph) else list_inputs(stage):
            last_uses[value] = index
    released_values: list[list[Value]] = [[] for _ in stages]
    for value, index in last_uses.items():
        released_values[index].append(value)
    return _Schedule(stages, released_values)


def _run_schedule(
    schedule: _Schedule, inputs: Sequence[Value], observer: Any, tensors: list[Tensor]
) -> Tensor:
    values = dict(zip(inputs, tensors, strict=True))
    tensors.clear()
    for stage, released in zip(*schedule, strict=True):
        if isinstance(stage, CompiledGraph):
            values[stage.output] = stage.run(*[values[value] for value in stage.inputs])
        elif observer is None:
            values[stage.output] = run_node(stage, values)
        else:
            values[stage.output] = observer.run_nodes([stage], run_node, stage, values)
        for value in released:
            del values[value]
    return values[schedule.stages[-1].output]


def interpret(nodes: Sequence[Node], inputs: Sequence[Value], tensors: list[Tensor]) -> Tensor:
    """Runs the nodes one by one, as eager calls that a tracer can see."""
    return _run_schedule(_make_schedule(nodes), inputs, None, tensors)


def specialize(
    nodes: Sequence[Node],
    inputs: Sequence[Value],
    tensors: Sequence[Tensor],
    constants: Mapping[Value, Constant] | None = None,
) -> tuple[Runner, bool]:
    """Returns the runner for inputs of this signature, and whether it may be cached."""
    observer = current_observer.get()
    if isinstance(observer, GraphInterceptor):
        return functools.partial(observer.run_graph, nodes, inputs), False

    def schedule_stages(stages: Sequence[Stage]) -> Runner:
        return functools.partial(_run_schedule, _make_schedule(stages), inputs, observer)

    # Saved-tensor hooks, such as a checkpoint's, expect each op's own tensors and not an arena.
    if torch_private.has_saved_tensors_hooks() or not tensors[0].numel():
        return schedule_stages(nodes), True
    lowered = lower(nodes, dict(zip(inputs, tensors, strict=True)))
    if constants:
        lowered = [_specialize_for_constants(each, constants) for each in lowered]
    nodes = [each.node for each in lowered]
    plans = _select_plans(lowered)
    is_cacheable = all(plan.is_cacheable for plan in plans.values())
    ranges = partition(nodes, [nodes[-1].output], _measure_gradients(lowered, plans, set(inputs)))
    if len(ranges) > 1:
        groups = [nodes[indices.start : indices.stop] for indices in ranges]
        if constants:
            return schedule_stages(
                [FrozenGraph(group, constants) for group in groups]
            ), is_cacheable
        stages = [CompiledGraph(group) if len(group) > 1 else group[0] for group in groups]
        return schedule_stages(stages), is_cacheable
    if not plans or (len(plans) == 1 and not is_faster_than_aten(*plans.values())):
        return schedule_stages(nodes), is_cacheable
    runner = make_runner(_build_plan(lowered, plans, inputs, tensors, constants or {}))
    if observer is not None:
        runner = functools.partial(observer.run_nodes, nodes, runner)
    return runner, is_cacheable


def _specialize_for_constants(
    lowered: LoweredNode, constants: Mapping[Value, Constant]
) -> LoweredNode:
    if (description := lowered.description) is None:
        return lowered
    is_constant = [value is None or value in constants for value in description.operands]
    problem = description.problem.specialize_for_constants(is_constant)
    return lowered._replace(description=description._replace(problem=problem))


def _select_plans(lowered: Sequence[LoweredNode]) -> dict[Value, Plan]:
    """Returns the kernels of each node that has a problem, by its output."""
    described = {each.node.output: each.description for each in lowered if each.description}
    if len(described) == 1:
        ((op, problem, *_),) = described.values()
        is_activation = any(each.node.op == "activation" for each in lowered)
        if is_activation or is_launch_bound(op, *problem.operands):  # type: ignore[arg-type]
            return {}  # The op's function decides whether to call torch.
    return {
        value: get_plan(each.op, each.problem, each.output_mask, each.options)
        for value, each in described.items()
    }


def _measure_gradients(
    lowered: Sequence[LoweredNode], plans: dict[Value, Plan], inputs: set[Value]
) -> list[int | None]:
    """Returns what `partition` takes. The nodes behind one with no problem are lowered later.

    Those that equal it run alone too. Otherwise each would nest the remaining nodes one level
    deeper, and hold its input until they end.
    """
    sizes: list[int | None] = []
    inputs = inputs | {
        node.output
        for node, _, _ in lowered
        if node.op == "to_layout" and node.operands["x"] in inputs  # As a 1-D conv's weight.
    }
    unknown = next((each.node for each in lowered if each.spec is None), None)
    for node, spec, description in lowered:
        if unknown is not None and spec is None:
            sizes.append(None if (node.op, node.options) == (unknown.op, unknown.options) else 0)
        elif description is None:
            sizes.append(0)
        elif node.output in plans and not plans[node.output].use_in_execution_plan:
            sizes.append(None)
        else:
            specs = description.problem.select_gradient_specs(description.output_mask)
            pairs = list(zip(description.operands, specs, strict=True))[1:]
            sizes.append(sum(spec.nbytes for value, spec in pairs if spec and value in inputs))
    return sizes


def _build_plan(
    lowered: Sequence[LoweredNode],
    plans: dict[Value, Plan],
    inputs: Sequence[Value],
    tensors: Sequence[Tensor],
    constants: Mapping[Value, Constant],
) -> ExecutionPlan:
    numbers: dict[Value | None, Any] = {value: number for number, value in enumerate(inputs)}
    steps: list[Step] = []
    for node, _, description in lowered:
        if description is None:  # A view: its users convert its source as they need it.
            numbers[node.output] = numbers[node.operands["x"]]
            continue
        numbers[node.output] = len(inputs) + len(steps)
        operands = tuple(map(numbers.get, description.operands))
        plan, mask = plans[node.output], description.output_mask
        steps.append(Step(description.op, plan, operands, numbers[node.output], mask))
    counters = [numbers[each.node.counter] for each in lowered if each.node.counter is not None]
    output_spec = lowered[-1].spec
    assert output_spec is not None
    return ExecutionPlan(
        list(map(TensorSpec.from_tensor, tensors)),
        defer_norms(block_activations(steps)),
        output_spec,
        counters,
        {numbers[value]: constant for value, constant in constants.items()},
    )

"""Reports how `accelerate` fuses and runs a model."""

import contextlib
import copy
import inspect
import random
import types
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx, nn

from .. import torch_private
from ..dispatch import cached_runners
from ..graph.ir import VIEW_OPS, Node, Origin
from ..nn.monkey_patches import find_patched_function
from ..problems import TensorSpec
from ..runtime.execution_plan import ExecutionPlan
from ..runtime.guards import current_observer
from ..runtime.plan_cache import Runner
from ..table import format_table
from . import fx_ops
from .cache import Session
from .model import Accelerator, attach_all, check_model, restore
from .redirection import REPLACEMENTS
from .rewrite import rewrite
from .tensor_trees import map_tensors

_VIEW_CALLS = {"getitem", "view", "reshape", "flatten", "squeeze", "unsqueeze"}


class ChainReport(NamedTuple):
    """One kernel call."""

    module: str  # The path of the chain's first module.
    steps: str  # As in "conv + relu + max_pool".
    shape: tuple[int, ...]  # Of its result.
    layout: str
    kernels: str
    plan: int | None  # Chains with equal values run in one native call, as one autograd node.

    def format_cells(self) -> tuple[str, ...]:
        shape = "x".join(map(str, self.shape))
        return self.module, self.steps, shape, self.layout, self.kernels, str(self.plan or "")


@dataclass(repr=False)
class Explanation:
    chains: list[ChainReport] = field(default_factory=list)  # In the order in which they ran.
    left: Counter[str] = field(default_factory=Counter)  # Captured calls that torch still runs.
    uncaptured: list[str] = field(default_factory=list)  # Why code ran outside any graph.

    def __str__(self) -> str:
        rows: list[tuple[str, ...]] = [("module", "chain", "result", "layout", "kernels", "plan")]
        rows += [chain.format_cells() for chain in self.chains]
        table = format_table(rows, len(rows[0])).splitlines()
        lines = table if self.chains else ["No chain was captured: the model runs as it did."]
        if self.left:
            calls = ", ".join(f"{name} ({count})" for name, count in self.left.items())
            lines.append(f"Left to torch, as part of no chain: {calls}")
        return "\n".join(lines + [f"Not captured: {reason}" for reason in self.uncaptured])


class _Observer:
    """Records the plans and nodes of a call as they run."""

    def __init__(self, model: nn.Module, explanation: Explanation) -> None:
        self.explanation = explanation
        self.paths = {id(module): path for path, module in model.named_modules()}
        self.call_stack: list[str] = []  # The paths of the entry points that are running.
        self.plans: list[ExecutionPlan] = []

    def get_path(self, module: nn.Module) -> str:
        return self.paths.get(id(module), "")

    def observe_plan(self, plan: ExecutionPlan, runner: Runner) -> Runner:
        def run_observed(inputs: list[Any]) -> Tensor:
            self.plans.append(plan)
            return runner(inputs)

        return run_observed

    def run_nodes(self, nodes: Sequence[Node], run: Callable[..., Tensor], *args: Any) -> Tensor:
        """`run(*args)` is one plan for all the nodes, or the eager call of a single one."""
        plan_count = len(self.plans)
        result = run(*args)
        steps = [step for plan in self.plans[plan_count:] for step in plan.steps]
        nodes = [node for node in nodes if node.op not in VIEW_OPS]
        if len(nodes) > 1:
            for node, step in zip(nodes, steps, strict=True):
                problem, kernel = step.plan.problem, step.plan.forward.name
                spec = getattr(problem, "plain", problem).output
                self._add_chain(node, spec, kernel, len(self.plans), problem.private_layout_name)
        elif steps:
            kernels = ", ".join(step.plan.forward.name for step in steps)
            self._add_chain(nodes[0], TensorSpec.from_tensor(result), kernels, len(self.plans))
        elif nodes and nodes[0].op in ("activation", "aten_activation", "pad"):
            self.explanation.left.update(origin.name for origin in nodes[0].origins)
        elif nodes:
            reason = f"torch: no faster kernel for this call in {result.dtype}"
            self._add_chain(nodes[0], TensorSpec.from_tensor(result), reason, None)
        return result

    def _add_chain(
        self, node: Node, spec: TensorSpec, kernels: str, plan: int | None, private_layout: str = ""
    ) -> None:
        first = node.origins[0]
        # A captured graph knows paths within the module that was captured.
        prefix = self.call_stack[-1] if first.call_index >= 0 else ""
        path = ".".join(filter(None, (prefix, first.module_path)))
        label = " + ".join(origin.name.removeprefix("batch_") for origin in node.origins)
        layout = "channels-last" if spec.is_channels_last else "NCHW"
        layout = private_layout or (layout if len(spec.shape) == 4 else "")
        self.explanation.chains.append(ChainReport(path, label, spec.shape, layout, kernels, plan))


def explain(model: nn.Module | Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Prints, and returns, how the accelerated model runs `model(*args, **kwargs)`.

    `model` is a module, or a method of one, such as `vae.decode`. This runs a copy on copies of
    the tensors among the arguments, so the model and the generators stay as they are.
    """
    module: Any = model.__self__ if inspect.ismethod(model) else model
    check_model(module, "explain")
    explanation = Explanation()
    if torch_private.has_global_module_hooks():
        explanation.uncaptured.append("a global module hook must see every layer")
    elif torch_private.is_intercepted():
        explanation.uncaptured.append("a tracer, a dispatch mode or a function transform is active")
    elif patched_name := find_patched_function():
        explanation.uncaptured.append(f"{patched_name} is patched, and must see each of its calls")
    else:
        with _preserve_generators():
            module = restore(_copy_model(module))
            call = types.MethodType(model.__func__, module) if inspect.ismethod(model) else module
            args, kwargs = map_tensors(torch.clone, (args, kwargs))
            _run_observed(module, lambda: call(*args, **kwargs), explanation)
    print(explanation)
    return explanation


@contextlib.contextmanager
def _preserve_generators() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _run_observed(model: nn.Module, call: Callable[[], object], explanation: Explanation) -> None:
    """Runs `call`, a call of the model, through `accelerate`'s code, and records each decision."""
    observer = _Observer(model, explanation)

    def fastcnn_explaining(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        fallback_ops = [fx_ops.get_name(call) for call in rewrite(module) if _launches_kernel(call)]

        def run_graph(*inputs: Any) -> Any:
            explanation.left.update(fallback_ops)
            return module.forward(*inputs)

        return run_graph

    def report_function(function: Any) -> Callable[..., Tensor]:
        origin = Origin(function.__name__.removesuffix("2d"), "", call_index=0)
        nodes = [Node("opaque", {}, {}, origins=(origin,))]
        return lambda *args, **kwargs: observer.run_nodes(nodes, lambda: function(*args, **kwargs))

    class ReportingAccelerator(Accelerator):
        replacements = {key: report_function(value) for key, value in REPLACEMENTS.items()}  # noqa: RUF012

        def is_small_call(self, layer: nn.Linear, args: Any) -> bool:
            return False  # The dispatcher decides the same, and reports it.

        def run(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
            observer.call_stack.append(observer.get_path(module))
            try:
                return super().run(module, args, kwargs)
            finally:
                observer.call_stack.pop()

        def descend(self, module: nn.Module, args: Any, kwargs: Any, reason: str | None) -> Any:
            line = f"{observer.call_stack[-1] or type(module).__name__}: {reason}"
            if reason is not None and line not in explanation.uncaptured:
                explanation.uncaptured.append(line)
            return super().descend(module, args, kwargs, reason)

    attach_all(model, Session(fastcnn_explaining), ReportingAccelerator)
    token = current_observer.set(observer)
    try:
        call()
    finally:
        current_observer.reset(token)
        # Their keys hold the observer, and with it the plans.
        cached_runners.clear()


def _copy_model(model: nn.Module) -> nn.Module:
    """`deepcopy` rejects non-leaf tensors, such as stored activations and normalised weights."""
    values = (value for module in model.modules() for value in vars(module).values())
    non_leaf_copies = {id(v): v.detach() for v in values if isinstance(v, Tensor) and not v.is_leaf}
    return copy.deepcopy(model, non_leaf_copies)


def _launches_kernel(call: fx.Node) -> bool:
    result = torch_private.get_example_value(call)
    return result is not None and result.dim() > 0 and fx_ops.get_name(call) not in _VIEW_CALLS

"""A model's Python does what it does without fastcnn, whether or not a graph could express it."""

import collections
import dataclasses
import functools
import itertools
import logging
import math
import random
import threading
import time
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fastcnn
from fastcnn import dispatch
from fastcnn.capture import allow_list
from fastcnn.capture.compile_backend import fastcnn_backend
from tests.support.model_pairs import assert_close

from .support import (
    LambdaModule,
    SmallCnn,
    assert_same_step,
    has_run_fused_conv,
    make_images,
    make_model_pair,
)

pytestmark = pytest.mark.no_launch_threshold

CALL_COUNT = 3
counter = 0


class State:
    """What a construct reads and modifies. Each run has a new one."""

    def __init__(self):
        self.events = []
        self.count = itertools.count()
        self.cycle = itertools.cycle([1, 2])
        self.iterator = iter([1, 2, 3])
        self.generator = (value for value in [1, 2, 3])
        self.queue = collections.deque([1, 2, 3])
        self.table = collections.defaultdict(int)
        self.python_rng = random.Random(0)
        self.numpy_rng = np.random.default_rng(0)
        self.torch_rng = torch.Generator().manual_seed(0)
        self.get_cached = functools.lru_cache(self.record)

    def record(self, value=None):
        self.events.append(value)
        return len(self.events)

    @functools.cached_property
    def cached_attribute(self):
        return self.record()

    @property
    @functools.cache  # noqa: B019
    def cached_getter(self):
        return torch.rand(())


def shuffle(state, y):
    order = list(range(6))
    random.shuffle(order)
    return order


def increment_global(state, y):
    global counter
    counter += 1
    return counter


def catch_runtime_error(state, y):
    try:
        return torch.linalg.cholesky(-torch.eye(2) - y.abs().sum())
    except RuntimeError:
        return "caught"


def assert_on_tensor(state, y):
    assert y.abs().sum() < 0


def raise_after_mutation(state, y):
    state.record()
    return y[y.new_tensor([9], dtype=torch.long)]


def raise_without_grad(state, y):
    with torch.no_grad():
        return y[y.new_tensor([9], dtype=torch.long)]


def register_tensor_hook(state, y):
    y.register_hook(lambda grad: state.events.append(grad.shape))


def retain_grad(state, y):
    y.retain_grad()
    return y.retains_grad


def use_autocast(state, y):
    with torch.autocast("cpu"):
        return (y @ y).dtype


def return_generator(state, y):
    return (torch.is_grad_enabled() for _ in range(2))


CONSTRUCTS = {
    "random.shuffle": shuffle,
    "random.sample": lambda state, y: random.sample(range(9), 3),
    "random.Random": lambda state, y: state.python_rng.choice(range(99)),
    "np.random": lambda state, y: float(np.random.rand()),
    "np.random.Generator": lambda state, y: state.numpy_rng.random(),
    "np.median": lambda state, y: float(np.median([1.0, 2.0, 4.0, 8.0])),
    "torch.Generator": lambda state, y: torch.rand((), generator=state.torch_rng),
    "time": lambda state, y: time.monotonic() > 0,
    "itertools.count": lambda state, y: next(state.count),
    "itertools.cycle": lambda state, y: next(state.cycle),
    "iterator": lambda state, y: next(state.iterator),
    "generator": lambda state, y: next(state.generator),
    "deque": lambda state, y: state.queue.popleft(),
    "defaultdict": lambda state, y: state.table[len(state.table)],
    "lru_cache": lambda state, y: state.get_cached(1),
    "cached getter": lambda state, y: state.cached_getter,
    "cached_property": lambda state, y: state.cached_attribute,
    "set order": lambda state, y: list({size * 3 for size in (9, 1, 5)}),
    "warning": lambda state, y: warnings.warn("from forward", stacklevel=1),
    "logging": lambda state, y: logging.getLogger(__name__).warning("from forward"),
    "print": lambda state, y: print("from forward"),
    "global": increment_global,
    "handler": catch_runtime_error,
    "assert": assert_on_tensor,
    "error in no_grad": raise_without_grad,
    "is_compiling": lambda state, y: torch.compiler.is_compiling(),
    "is_exporting": lambda state, y: torch.compiler.is_exporting(),
    "autocast": use_autocast,
    "retain_grad": retain_grad,
    "tensor hook": register_tensor_hook,
    "mutation, then error": raise_after_mutation,
    "returned generator": return_generator,
}
QUICK_CONSTRUCTS = "random.shuffle", "np.random", "lru_cache", "set order", "handler", "assert"
QUICK_CONSTRUCTS += ("mutation, then error",)
COMPILED_CONSTRUCTS = [
    pytest.param(name, marks=() if name in QUICK_CONSTRUCTS else pytest.mark.slow)
    for name in CONSTRUCTS
]


def observe(construct, prepare, capsys, caplog):
    """Everything that the calls of a model with this construct return, raise or emit."""
    global counter
    counter = 0
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    caplog.clear()
    state = State()

    def forward(model, x):
        y = model.small(x)
        return y, construct(state, y)

    model, outcomes = prepare(LambdaModule(forward, small=SmallCnn())), []
    with warnings.catch_warnings(record=True, action="always") as emitted:
        for _ in range(CALL_COUNT):
            try:
                y, value = model(make_images())
            except Exception as error:
                outcomes.append((type(error), torch.is_grad_enabled()))
                continue
            y.sum().backward()
            with torch.no_grad():
                outcomes.append(list(value) if hasattr(value, "__next__") else value)
    messages = [str(warning.message) for warning in emitted if warning.filename == __file__]
    logged = [record.message for record in caplog.records if record.name == __name__]
    return outcomes, state.events, messages, capsys.readouterr().out, logged


@pytest.mark.parametrize("name", CONSTRUCTS)
def test_construct_is_preserved(name, capsys, caplog):
    expected = observe(CONSTRUCTS[name], lambda model: model, capsys, caplog)
    dispatch.clear()
    assert observe(CONSTRUCTS[name], fastcnn.accelerate, capsys, caplog) == expected
    assert has_run_fused_conv()


def compile_model(model):
    torch.compiler.reset()
    return torch.compile(model, backend=fastcnn_backend)


@pytest.mark.parametrize("name", COMPILED_CONSTRUCTS)
def test_construct_is_preserved_by_the_compile_backend(name, capsys, caplog):
    expected = observe(CONSTRUCTS[name], lambda model: model, capsys, caplog)
    dispatch.clear()
    assert observe(CONSTRUCTS[name], compile_model, capsys, caplog) == expected
    assert has_run_fused_conv()


@dataclasses.dataclass
class Output:
    logits: torch.Tensor


Pair = collections.namedtuple("Pair", "first second")


def test_pure_python_is_captured():
    def forward(model, x):
        assert x.ndim == 4, f"expected 4 dimensions, got {x.ndim}"
        outputs = collections.OrderedDict()
        for index, (name, layer) in enumerate(model.branches.items()):
            outputs[f"{name}{index}"] = layer(x) / math.sqrt(len(x))
        total = sum(y for y in outputs.values() if isinstance(y, torch.Tensor))
        scale = functools.partial(torch.mul, other=max(x.shape))
        return Pair(Output(scale(total)).logits, torch.cat([y.T for y in outputs.values()]))

    model = LambdaModule(forward, branches=nn.ModuleDict({"a": SmallCnn(), "b": SmallCnn()}))
    assert not fastcnn.explain(model, make_images()).uncaptured
    assert_same_step(*make_model_pair(model))


def test_a_default_device_is_captured():
    def forward(model, x):
        return model.small(x), torch.ones(1)

    model = fastcnn.accelerate(LambdaModule(forward, small=SmallCnn()))
    x = make_images()
    with torch.device("meta"):
        assert not fastcnn.explain(model, x).uncaptured
        assert [y.device.type for y in model(x)] == ["cpu", "meta"]
    assert [y.device.type for y in model(x)] == ["cpu", "cpu"]


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * x.sigmoid() * (1 + x * (1 - x.sigmoid()))


@pytest.mark.parametrize("prepare", [fastcnn.accelerate, compile_model])
@pytest.mark.parametrize("swish", [lambda x: Swish.apply(x), Swish.apply], ids=["class", "alias"])
def test_second_derivative_of_a_custom_function(prepare, swish):
    def get_penalty_gradient(model):
        x = make_images().requires_grad_()
        (grad,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), model.small.conv.weight)[0]

    model = LambdaModule(lambda model, x: swish(model.small(x)), small=SmallCnn())
    expected = get_penalty_gradient(model)
    dispatch.clear()
    assert_close(get_penalty_gradient(prepare(model)), expected)
    assert has_run_fused_conv()


def make_checkpointed_model(reentrant):
    layers = {"conv": nn.Conv2d(3, 4, 3, bias=False), "norm": nn.BatchNorm2d(4)}
    block = LambdaModule(lambda block, x: block.norm(block.conv(x)).relu(), **layers)
    return LambdaModule(lambda m, x: checkpoint(m.block, x, use_reentrant=reentrant), block=block)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_batch_norm(reentrant):
    """The second size is captured between the first size's forward pass and its recomputation."""
    reference, optimized = make_model_pair(make_checkpointed_model(reentrant))
    for model in (reference, optimized):
        outputs = [model(make_images(2, 3, size, size).requires_grad_()) for size in (5, 8)]
        dispatch.clear()
        sum((y * make_images(*y.shape)).sum() for y in outputs).backward()
    assert "conv_bn_training" in [plan.problem.op_name for plan in dispatch.plans()]
    for actual, expected in zip(optimized.parameters(), reference.parameters(), strict=True):
        assert_close(actual.grad, expected.grad)
    torch.testing.assert_close(optimized.state_dict(), reference.state_dict())


def test_checkpointed_batch_norm_with_the_compile_backend():
    reference = make_checkpointed_model(reentrant=False)
    compiled = compile_model(make_checkpointed_model(reentrant=False))
    compiled._orig_mod.load_state_dict(reference.state_dict())
    assert_same_step(reference, compiled, fallback_ops=None)


def test_the_compile_backend_runs_a_late_hook():
    reference = SmallCnn()
    compiled = compile_model(reference)
    assert_same_step(reference, compiled)
    reference.conv.register_forward_hook(lambda _, x, y: -y)
    assert_same_step(reference, compiled)


def test_parameters_can_be_swapped():
    model = fastcnn.accelerate(SmallCnn())
    model(make_images()).sum().backward()
    torch.utils.swap_tensors(model.conv.bias, nn.Parameter(torch.ones(4)))
    assert model.conv.bias.tolist() == [1] * 4


def test_capture_does_not_rewind_the_draws_of_another_thread(monkeypatch):
    draws, get_node_violation = [], allow_list.get_node_violation

    def draw():
        draws.append((random.random(), torch.rand((), dtype=torch.float64).item()))

    def draw_during_capture(node):
        if not draws:
            (thread := threading.Thread(target=draw)).start()
            thread.join()
        return get_node_violation(node)

    model, x = fastcnn.accelerate(SmallCnn().eval()), make_images()
    monkeypatch.setattr(allow_list, "get_node_violation", draw_during_capture)
    setter = random.setstate
    model(x)
    draw()
    assert len(draws) == 2 and not set(draws[0]) & set(draws[1])
    assert random.setstate is setter

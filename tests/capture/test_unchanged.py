"""`accelerate` preserves a model's behaviour."""

import copy
import importlib.metadata
import io
import pickle
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.utils.checkpoint import checkpoint

import fastcnn
from fastcnn import dispatch
from tests.support import torchscript
from tests.support.model_pairs import assert_close, list_planned_ops

from .support import (
    LambdaModule,
    SmallCnn,
    assert_same_step,
    has_run_fused_conv,
    make_images,
    make_model_pair,
    run_step,
)

pytestmark = pytest.mark.no_launch_threshold


@pytest.fixture
def model_pair():
    """A reference model and an accelerated copy, after a first call."""
    reference, optimized = make_model_pair(SmallCnn())
    assert_same_step(reference, optimized)
    assert has_run_fused_conv()
    return reference, optimized


def test_class_state_and_restore():
    model = SmallCnn()
    before = set(vars(model))
    assert fastcnn.accelerate(fastcnn.accelerate(model)) is model
    assert type(model) is SmallCnn
    assert type(model.conv) is nn.Conv2d
    model(make_images())
    torch.save(model.state_dict(), file := io.BytesIO())
    assert b"fastcnn" not in file.getvalue()
    reference = SmallCnn()
    reference.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert set(vars(fastcnn.restore(model))) == before
    assert_same_step(reference, model, fallback_ops=None)
    assert not list_planned_ops()


@pytest.mark.parametrize("function", [fastcnn.accelerate, fastcnn.restore, fastcnn.explain])
def test_only_modules_are_accepted(function):
    with pytest.raises(TypeError, match=r"takes a torch\.nn\.Module, not function"):
        function(lambda x: x)


def test_an_earlier_optimizer_trains_it():
    reference = SmallCnn()
    optimized = copy.deepcopy(reference)
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (reference, optimized)]
    fastcnn.accelerate(optimized)
    for model, optimizer in zip((reference, optimized), optimizers, strict=True):
        for _ in range(3):
            optimizer.zero_grad()
            model(make_images()).square().sum().backward()
            optimizer.step()
    assert_same_step(reference, optimized)


def compute_grad_cam(model):
    recorded = {}
    handles = [
        model.conv.register_forward_hook(lambda _, x, y: recorded.update(y=y)),
        model.conv.register_full_backward_hook(lambda _, dx, dy: recorded.update(dy=dy[0])),
    ]
    model(make_images().requires_grad_())[:, 0].sum().backward()
    for handle in handles:
        handle.remove()
    return (recorded["dy"].mean((2, 3), keepdim=True) * recorded["y"]).sum(1)


@pytest.mark.parametrize("called_before", [False, True])
def test_grad_cam(called_before):
    reference, optimized = make_model_pair(SmallCnn())
    if called_before:
        optimized(make_images().requires_grad_())
    assert_close(compute_grad_cam(optimized), compute_grad_cam(reference))
    assert_same_step(reference, optimized)
    assert has_run_fused_conv()


def test_later_hooks_change_the_result(model_pair):
    for model in model_pair:
        model.conv.register_forward_hook(lambda _, x, y: -y)
    assert_same_step(*model_pair, fallback_ops=["MaxPool2D"])
    for model in model_pair:
        model.register_forward_pre_hook(lambda _, x: x[0] * 2)
    assert_same_step(*model_pair, fallback_ops=["MaxPool2D"])


@pytest.mark.parametrize("called_before", [False, True])
def test_global_hooks_see_every_layer(called_before):
    optimized, recorded = fastcnn.accelerate(SmallCnn()), []
    if called_before:
        optimized(make_images())
    with register_module_forward_hook(lambda module, x, y: recorded.append(type(module))):
        optimized(make_images())
        assert "global module hook" in str(fastcnn.explain(optimized, make_images()))
    assert recorded == [nn.Conv2d, nn.Linear, SmallCnn]


def test_train_eval_and_frozen_layers():
    reference, optimized = make_model_pair(
        nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU())
    )
    for change in (nn.Module.train, nn.Module.eval, lambda m: m.train()[0].requires_grad_(False)):
        change(reference), change(optimized)
        assert_same_step(reference, optimized)
        assert list_planned_ops() == (
            ["conv_bn_training"] if optimized.training else ["conv", "norm"]
        )


def test_a_cumulative_average():
    assert_same_step(*make_model_pair(nn.Sequential(nn.BatchNorm2d(3, momentum=None), nn.ReLU())))


def test_changed_attributes_and_layers(model_pair):
    head = nn.Linear(4, 5)
    for model in model_pair:
        model.conv.padding = (1, 1)
    assert_same_step(*model_pair)
    for model in model_pair:
        model.head = head
    assert_same_step(*model_pair)
    assert has_run_fused_conv()


def test_data_dependent_control_flow():
    def function(m, x):
        y = m.small(x)
        return y * 2 if x.sum() > 0 else -y

    reference, optimized = make_model_pair(LambdaModule(function, small=SmallCnn()))
    for x in (make_images().abs(), -make_images().abs()):
        assert_same_step(reference, optimized, x)
        assert has_run_fused_conv()
    assert "branching" in " ".join(fastcnn.explain(optimized, make_images()).uncaptured)


def test_shared_modules_skips_views_and_stored_activations():
    def function(m, x):
        m.stored = y = m.relu(m.conv(x))
        return (m.relu(m.conv(y)) + x).view(2, -1)

    reference, optimized = make_model_pair(
        LambdaModule(function, conv=nn.Conv2d(32, 32, 1), relu=nn.ReLU())
    )
    assert_same_step(reference, optimized, make_images(2, 32, 3, 3))
    assert_close(optimized.stored, reference.stored)
    assert optimized.stored.stride() == reference.stored.stride()


def test_a_forward_that_changes_with_every_call():
    def function(m, x):
        m.calls += 1
        return (x * m.calls).relu()

    optimized = fastcnn.accelerate(LambdaModule(function))
    optimized.calls = 0
    assert [optimized(torch.ones(1)).item() for _ in range(20)] == list(range(1, 21))


def test_changing_sizes(model_pair):
    for shape in [(3, 3, 8, 8), (5, 3, 11, 9), (4, 3, 6, 12), (1, 3, 7, 7)]:
        assert_same_step(*model_pair, make_images(*shape))
        assert has_run_fused_conv()


def test_twenty_variants_of_one_class():
    for width in range(1, 21):
        dispatch.clear()
        fastcnn.accelerate(SmallCnn(width))(make_images())
        assert has_run_fused_conv()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_fast_and_separate(model_pair, clone):
    reference, optimized = model_pair
    duplicate = clone(optimized)
    nn.init.zeros_(optimized.conv.weight)
    assert_same_step(reference, duplicate)
    assert has_run_fused_conv()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference(model_pair, mode):
    dispatch.clear()
    with mode():
        assert_close(model_pair[1](make_images()), model_pair[0](make_images()))
    assert has_run_fused_conv()


def test_autocast(model_pair):
    with torch.autocast("cpu"):
        expected, actual = (model(make_images()) for model in model_pair)
    assert actual.dtype == torch.bfloat16
    assert_close(actual, expected)


def test_a_shallow_copy_runs_its_own_attributes():
    optimized = fastcnn.accelerate(LambdaModule(lambda m, x: x + 1))
    duplicate = copy.copy(optimized)
    duplicate.function = lambda m, x: x - 1
    assert (optimized(torch.zeros(())), duplicate(torch.zeros(()))) == (1, -1)


def test_autocast_of_one_layer():
    def function(m, x):
        with torch.autocast("cpu"):
            y = m.conv(x)
        return y.relu()

    reference, optimized = make_model_pair(LambdaModule(function, conv=nn.Conv2d(3, 4, 3)))
    assert_close(optimized(make_images()), reference(make_images()))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_dropout(reentrant):
    def function(m, x):
        return checkpoint(m.block, x, use_reentrant=reentrant)

    block = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Dropout(0.5))
    dispatch.clear()
    y = fastcnn.accelerate(LambdaModule(function, block=block))(make_images().requires_grad_())
    assert "conv" in list_planned_ops()
    (y * (grad := torch.randn_like(y))).sum().backward()
    assert_close(block[0].bias.grad, (2 * grad * (y != 0)).sum((0, 2, 3)))


def test_gradient_penalty(model_pair):
    def compute_penalty_gradient(model):
        x = make_images().requires_grad_()
        (input_gradient,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(input_gradient.square().sum(), model.conv.weight)[0]

    assert_close(*map(compute_penalty_gradient, reversed(model_pair)))


def test_a_data_parallel_replica_runs_its_own_layers(model_pair):
    other = SmallCnn()
    replica = model_pair[1]._replicate_for_data_parallel()
    replica.conv, replica.head = other.conv, other.head
    assert_close(replica(make_images()), other(make_images()))
    assert_same_step(*model_pair)
    assert has_run_fused_conv()


def train_on_one_rank(rank, store):
    torch.distributed.init_process_group("gloo", f"file://{store}", world_size=2, rank=rank)
    torch.manual_seed(0)
    reference, optimized = map(nn.parallel.DistributedDataParallel, make_model_pair(SmallCnn()))
    for _ in range(2):
        for model in (reference, optimized):
            model(make_images() + rank).square().sum().backward()
    assert has_run_fused_conv()
    for actual, expected in zip(optimized.parameters(), reference.parameters(), strict=True):
        assert_close(actual.grad, expected.grad)
    torch.distributed.destroy_process_group()


def test_distributed_data_parallel(tmp_path):
    torch.multiprocessing.spawn(train_on_one_rank, (tmp_path / "store",), nprocs=2)


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize(
    "transform",
    [
        lambda model: torch.compile(model, backend="eager", fullgraph=True),
        lambda model: torch.compile(nn.Sequential(model), backend="eager", fullgraph=True),
        lambda model: fastcnn.accelerate(nn.Sequential(model)),
        lambda model: torch.export.export(model, (make_images(),)).module(),
        lambda model: torch.export.export(model, (make_images(),), strict=True).module(),
        lambda model: torchscript.trace(model, make_images()),
        torchscript.script,
        torch.fx.symbolic_trace,
        lambda model: torch.fx.symbolic_trace(nn.Sequential(model)),
        lambda model: lambda x: torch.vmap(model)(x[None])[0],
    ],
)
def test_tracers(transform):
    reference, optimized = make_model_pair(SmallCnn())
    x = make_images() + 1
    assert_close(transform(optimized)(x), reference(x))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_onnx_export(model_pair, dynamo, tmp_path):
    onnx_reference = pytest.importorskip("onnx.reference")
    pytest.importorskip("onnxscript" if dynamo else "onnx")
    reference, optimized = model_pair
    path = str(tmp_path / "small.onnx")
    torch.onnx.export(optimized, (make_images(),), path, dynamo=dynamo, input_names=["x"])
    (y,) = onnx_reference.ReferenceEvaluator(path).run(None, {"x": (make_images() + 1).numpy()})
    assert_close(torch.from_numpy(y), reference(make_images() + 1))


def test_bad_input_raises_torchs_error_and_later_calls_work():
    reference, optimized = make_model_pair(SmallCnn())
    with pytest.raises(RuntimeError, match="to have 3 channels") as raised:
        optimized(make_images(2, 5, 8, 8))
    assert raised.type is RuntimeError
    assert_same_step(reference, optimized)
    assert has_run_fused_conv()


def test_a_failed_capture_descends_to_the_layers(monkeypatch):
    def fail(graph):
        raise ValueError("injected")

    monkeypatch.setattr(fastcnn.capture.rewrite, "fuse", fail)
    reference, optimized = make_model_pair(SmallCnn())
    assert_same_step(reference, optimized, fallback_ops=["MaxPool2D"])
    assert list_planned_ops() == ["conv", "linear"]
    assert "injected" in str(fastcnn.explain(optimized, make_images()))


def test_explain_changes_nothing(capsys):
    model = nn.Sequential(nn.ReLU(True), nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout())
    model.append(nn.Sequential(nn.Softplus(), nn.MaxPool2d(2)))
    x, state, generator = make_images(), copy.deepcopy(model.state_dict()), torch.get_rng_state()
    report = fastcnn.explain(model, x)
    assert capsys.readouterr().out == f"{report}\n"
    assert [chain.module for chain in report.chains] == ["1", "3", "4.1"]
    assert report.chains[0][1:4] == ("conv + norm", (2, 4, 6, 6), "NCHW")
    assert report.chains[-1].kernels.startswith("cpu")
    assert report.left == {"relu": 1, "softplus": 1}
    torch.testing.assert_close((model.state_dict(), x), (state, make_images()), rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator)


def test_no_global_setting_changes():
    def get_settings():
        return torch._dynamo.config.get_config_copy(), torch.backends.cudnn.benchmark

    import torch._dynamo

    before, inside = get_settings(), []
    record_settings = torch.compiler.disable(lambda: inside.append(get_settings()))
    run_step(
        fastcnn.accelerate(LambdaModule(lambda m, x: (m.a(x), record_settings())[0], a=SmallCnn())),
        make_images(),
    )
    assert inside == [before] == [get_settings()]


def test_the_compile_backend_is_an_entry_point():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    value = project["entry-points"]["torch_dynamo_backends"]["fastcnn"]
    backend = importlib.metadata.EntryPoint("fastcnn", value, "").load()
    reference = SmallCnn()
    assert_same_step(reference, torch.compile(reference, backend=backend, fullgraph=True))
    assert has_run_fused_conv()


def test_import_does_not_import_dynamo():
    code = "import sys, fastcnn; fastcnn.accelerate; assert 'torch._dynamo' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)

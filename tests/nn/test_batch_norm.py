"""BatchNorm2d keeps its statistics as torch's does."""

import pytest
import torch

import fastcnn.nn.functional as F
from fastcnn import dispatch, nn
from tests.support import torch_functional as stock_functions
from tests.support import torchscript
from tests.support.model_pairs import assert_close, assert_same_step, make_model_pair

pytestmark = pytest.mark.no_launch_threshold

OPTIONS = [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}]


def make_images(*shape):
    """Independent of `grad_output`: otherwise a batch norm's input gradient is only rounding."""
    return torch.randn(shape or (2, 3, 10, 13), generator=torch.Generator().manual_seed(2))


def assert_same_state(reference, optimized):
    torch.testing.assert_close(optimized.state_dict(), reference.state_dict())


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("scripted", [False, True])
def test_training_then_evaluation(options, scripted):
    reference, optimized = make_model_pair(lambda nn: nn.BatchNorm2d(3, **options))
    optimized = torchscript.script(optimized) if scripted else optimized
    for step, training in enumerate([True, True, True, False]):
        ran = assert_same_step(
            reference.train(training), optimized.train(training), make_images() * (step + 1) + step
        )
        assert ran == ([] if scripted else ["norm"])
        assert_same_state(reference, optimized)


def test_tracking_switched_off_later_keeps_the_statistics():
    reference, optimized = make_model_pair(lambda nn: nn.BatchNorm2d(3))
    reference.track_running_stats = optimized.track_running_stats = False
    for training in (True, False):
        assert_same_step(reference.train(training), optimized.train(training), make_images())
        assert_same_state(reference, optimized)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("momentum", [0.1, 1 / 7])
@pytest.mark.parametrize("batch", [0, 2])
def test_statistics_update_without_gradients(mode, momentum, batch):
    reference, optimized = make_model_pair(lambda nn: nn.BatchNorm2d(3, momentum=momentum))
    with mode():
        assert_close(optimized(make_images(batch, 3, 4, 5)), reference(make_images(batch, 3, 4, 5)))
    assert_same_state(reference, optimized)


@pytest.mark.parametrize(
    ("shape", "cause"), [((3, 4, 5), "expected 4D input"), ((1, 3, 1, 1), "more than 1 value")]
)
def test_bad_input(shape, cause):
    with pytest.raises(ValueError, match=cause):
        nn.BatchNorm2d(3)(make_images(*shape))


@pytest.mark.parametrize("momentum", [0.1, None])
def test_compile(momentum):
    torch.compiler.reset()
    reference, optimized = make_model_pair(lambda nn: nn.BatchNorm2d(3, momentum=momentum))
    compiled = torch.compile(optimized, backend="aot_eager", fullgraph=momentum is not None)
    for batch in (2, 3, 4):
        assert assert_same_step(reference, compiled, make_images(batch, 3, 4, 5)) == ["norm"]
        assert_same_state(reference, optimized)


@pytest.mark.parametrize("training", [True, False])
def test_export(training):
    reference, optimized = (
        layer.train(training) for layer in make_model_pair(lambda nn: nn.BatchNorm2d(3))
    )
    exported = torch.export.export(optimized, (make_images() + 1,)).module()
    dispatch.clear()
    assert_close(exported(make_images()), reference(make_images()))
    assert [plan.forward.name for plan in dispatch.plans()] == ["cpu/norm"]
    assert_same_state(reference, exported)


def test_torchs_tools_take_it_for_a_batch_norm():
    net = torch.nn.Sequential(nn.BatchNorm2d(3))
    assert type(torch.nn.SyncBatchNorm.convert_sync_batchnorm(net)[0]) is torch.nn.SyncBatchNorm


def test_batch_norm_relu_scripts():
    def block(x, residual):
        return F.batch_norm_relu(x, None, None, training=True, residual=residual)

    x = make_images()
    expected = stock_functions.batch_norm_relu(x, None, None, training=True, residual=x)
    assert_close(torchscript.script(block)(x, x), expected)

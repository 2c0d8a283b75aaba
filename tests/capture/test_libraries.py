"""`accelerate` inside the training and inference code of other libraries."""

import copy
import runpy
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastcnn
from fastcnn import dispatch
from tests.support.model_pairs import assert_close, list_planned_ops

from .support import SmallCnn, get_fallback_ops, has_run_fused_conv, make_images, make_model_pair

pytestmark = pytest.mark.no_launch_threshold


def assert_same_parameters(actual, expected):
    for actual_tensor, expected_tensor in zip(
        actual.parameters(), expected.parameters(), strict=True
    ):
        assert_close(actual_tensor, expected_tensor)


def assert_same_result(actual, expected):
    """Compares the class, the dictionary entries and the attributes of two results."""
    assert type(actual) is type(expected)
    assert (list(actual), list(vars(actual))) == (list(expected), list(vars(expected)))
    assert all(getattr(actual, name) is value for name, value in actual.items())
    torch.testing.assert_close(vars(actual), vars(expected), rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore:::lightning")
def test_lightning_training_step(graphs):
    lightning = pytest.importorskip("lightning")

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = SmallCnn()

        def training_step(self, batch):
            return F.cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    loader = torch.utils.data.DataLoader([(make_images(), torch.tensor([0, 1]))] * 3, None)
    reference, optimized = make_model_pair(Classifier())
    dispatch.clear()
    for model in (reference, optimized):
        lightning.Trainer(accelerator="cpu", max_epochs=2, barebones=True).fit(model, loader)
    assert_same_parameters(optimized, reference)
    assert has_run_fused_conv() and len(graphs) == 1


def test_stable_baselines3_train(graphs, tmp_path):
    stable_baselines3 = pytest.importorskip("stable_baselines3")
    from stable_baselines3.common.envs import FakeImageEnv

    def train(prepare):
        agent = stable_baselines3.DQN(
            "CnnPolicy",
            FakeImageEnv(screen_height=36, screen_width=36),
            learning_rate=0.1,
            buffer_size=8,
            policy_kwargs={"optimizer_class": torch.optim.SGD},
            seed=0,
            device="cpu",
        )
        agent.get_env().envs[0].observation_space.seed(0)
        agent.set_logger(stable_baselines3.common.logger.Logger(None, []))
        agent.learn(8)
        prepare(agent.policy)
        agent.train(3, batch_size=4)
        return agent

    dispatch.clear()
    actual, expected = train(fastcnn.accelerate), train(lambda policy: None)
    assert_same_parameters(actual.policy, expected.policy)
    assert list_planned_ops().count("conv+relu") == 6  # With gradients, and without.
    assert len(graphs) == 2
    actual.save(tmp_path / "agent.zip")
    assert_same_parameters(type(actual).load(tmp_path / "agent.zip").policy, expected.policy)


def test_diffusers_vae_decode():
    diffusers = pytest.importorskip("diffusers")
    reference, optimized = make_model_pair(
        diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=2)
    )
    z = make_images(2, 4, 4, 4)
    actual = optimized.decode(z)
    assert_same_result(actual, reference.decode(z))
    assert not get_fallback_ops([actual.sample])


def test_diffusers_unet_is_captured_with_its_result(graphs):
    diffusers = pytest.importorskip("diffusers")
    unet = diffusers.UNet2DModel(
        block_out_channels=(8,),
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        layers_per_block=1,
        norm_num_groups=2,
        add_attention=False,
    )
    reference, optimized = make_model_pair(unet)
    for timesteps in torch.tensor([[1, 2], [30, 4]]):
        actual = optimized(make_images(), timesteps)
        assert_same_result(actual, reference(make_images(), timesteps))
    assert not get_fallback_ops([actual.sample]) and len(graphs) == 1


@pytest.mark.parametrize("options", [{}, {"output_hidden_states": True}])
def test_transformers_resnet_is_captured_with_its_result(graphs, options):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])
    reference, optimized = make_model_pair(transformers.ResNetForImageClassification(config))
    x = make_images(2, 3, 16, 16)
    results = [optimized(x, **options) for _ in range(2)]
    assert results[0] is not results[1]
    assert_same_result(results[1], reference(x, **options))
    assert not get_fallback_ops([results[1].logits]) and len(graphs) == 1


def test_faster_rcnn_on_varying_sizes(graphs):
    torchvision = pytest.importorskip("torchvision")
    detection, ops = torchvision.models.detection, torchvision.ops
    stages = [
        ops.Conv2dNormActivation(channels, 8, stride=2, norm_layer=ops.FrozenBatchNorm2d)
        for channels in (3, 8)
    ]
    model = detection.FasterRCNN(
        detection.backbone_utils.BackboneWithFPN(
            nn.Sequential(*stages), {"0": "0", "1": "1"}, [8, 8], 8
        ),
        num_classes=2,
        min_size=32,
        max_size=128,
        rpn_anchor_generator=detection.anchor_utils.AnchorGenerator(((16,),) * 3, ((1.0,),) * 3),
        rpn_post_nms_top_n_train=4,
    )
    reference, optimized = make_model_pair(model)
    targets = [{"boxes": torch.tensor([[4.0, 4.0, 24.0, 28.0]]), "labels": torch.tensor([1])}] * 2
    graph_counts = []
    for size in (32, 32), (32, 64), (96, 32), (32, 128):
        images, losses = list(make_images(2, 3, *size)), []
        for model in (reference, optimized):
            torch.manual_seed(0)
            losses.append(model(images, targets))
        torch.testing.assert_close(*losses)
        assert "Convolution" not in get_fallback_ops(losses[1].values())
        graph_counts.append(len(graphs))
    assert graph_counts[1] == graph_counts[-1]
    report = fastcnn.explain(optimized, images, targets)
    assert all(line.startswith(("FasterRCNN:", "rpn:", "roi_heads:")) for line in report.uncaptured)
    assert "Tensor.item" in report.uncaptured[0]


def test_timm_model_on_varying_sizes(graphs):
    timm = pytest.importorskip("timm")
    reference = timm.create_model("test_resnet", zero_init_last=False).eval()
    optimized = fastcnn.accelerate(copy.deepcopy(reference))
    with torch.no_grad():
        for size in (64, 64), (70, 90), (101, 66), (80, 80):
            assert_close(optimized(make_images(1, 3, *size)), reference(make_images(1, 3, *size)))
    assert len(graphs) == 2


@pytest.mark.slow
def test_the_benchmark_script_runs(monkeypatch, capsys):
    for package in ("torchvision", "lightning", "stable_baselines3", "diffusers"):
        pytest.importorskip(package)
    script = str(Path(__file__).parents[2] / "examples" / "accelerate_speed.py")
    monkeypatch.setattr(sys, "argv", [script, "--tiny"])
    jobs = runpy.run_path(script, run_name="__main__")["JOBS"]
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == list(jobs)

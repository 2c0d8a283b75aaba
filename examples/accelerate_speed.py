"""Benchmarks `accelerate` against stock eager inside other libraries' code, on the CPU.

The jobs `shapes`, `detection` and `update_bn` run once, captures and planning included. The others
report the median of a steady state. Each needs its library: torchvision, lightning,
stable-baselines3 or diffusers.
"""

import argparse
import copy
import logging
import random
import warnings
from collections.abc import Callable

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn

import fastcnn
from fastcnn import timing
from fastcnn.bench import models

Prepare = Callable[[nn.Module], object]  # Accelerates a model in place, or does nothing.
CPU = torch.device("cpu")


def make_resnet() -> nn.Module:
    return torchvision.models.resnet18(num_classes=10)


def make_shapes_job(prepare: Prepare, is_tiny: bool) -> timing.Call:
    """ResNet-18 at inference, with a new image size on each of 150 calls."""
    model, sizes = make_resnet(), range(33, 64) if is_tiny else range(224, 513)
    models.calibrate_batch_norms(model, torch.randn(2, 3, 64, 64))
    prepare(model.eval())
    images = [torch.randn(1, 3, *random.sample(sizes, 2)) for _ in range(3 if is_tiny else 150)]
    return torch.no_grad()(lambda: [model(image) for image in images])


def make_detection_job(prepare: Prepare, is_tiny: bool) -> timing.Call:
    """100 training steps of Faster R-CNN with frozen batch norms, on varying image sizes."""
    detection, size = torchvision.models.detection, 64 if is_tiny else 256
    backbone = detection.backbone_utils.resnet_fpn_backbone(backbone_name="resnet18", weights=None)
    model = detection.FasterRCNN(
        backbone, 3, min_size=size, max_size=2 * size, box_batch_size_per_image=size // 4
    )
    prepare(model)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=1e-5)
    target = {"boxes": torch.tensor([[4.0, 8.0, 44.0, 56.0]]), "labels": torch.tensor([1])}
    batches = [
        [torch.rand(3, *random.sample(range(size, size * 3 // 2), 2)) for _ in range(2)]
        for _ in range(2 if is_tiny else 100)
    ]

    def train() -> None:
        for images in batches:
            sum(model(images, [target] * len(images)).values()).backward()
            optimizer.step()
            optimizer.zero_grad()

    return train


def make_update_bn_job(prepare: Prepare, is_tiny: bool) -> timing.Call:
    """`swa_utils.update_bn` of ResNet-18 over 100 batches."""
    prepare(model := make_resnet())
    batches = [torch.randn(2, 3, 32, 32)] if is_tiny else [torch.randn(16, 3, 128, 128)] * 100
    return lambda: torch.optim.swa_utils.update_bn(batches, model)


def make_lightning_job(prepare: Prepare, is_tiny: bool) -> timing.Call:
    """Five steps of `Trainer.fit`, whose `training_step` calls a ResNet-18."""
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.net = make_resnet()

        def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
            return F.cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.SGD(self.parameters(), lr=1e-4)

    prepare(model := Classifier())
    x = torch.randn(2, 3, 32, 32) if is_tiny else torch.randn(16, 3, 128, 128)
    batches = [(x, torch.randint(10, (len(x),)))] * (1 if is_tiny else 5)
    loader = torch.utils.data.DataLoader(batches, batch_size=None)
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    return lambda: lightning.Trainer(accelerator="cpu", max_epochs=1, barebones=True).fit(
        model, loader
    )


def make_dqn_job(prepare: Prepare, is_tiny: bool) -> timing.Call:
    """Four gradient steps of stable-baselines3's `DQN.train` on 84x84 frames."""
    import stable_baselines3
    from stable_baselines3.common.envs import FakeImageEnv

    size, batch_size = (36, 2) if is_tiny else (84, 32)
    environment = FakeImageEnv(screen_height=size, screen_width=size, n_channels=4)
    agent = stable_baselines3.DQN("CnnPolicy", environment, buffer_size=64, device="cpu")
    agent.learn(64)  # Only fills the replay buffer.
    prepare(agent.policy)
    return lambda: agent.train(4, batch_size)


def make_vae_job(prepare: Prepare, is_tiny: bool) -> timing.Call:
    """`decode` of diffusers' `AutoencoderKL`."""
    import diffusers

    widths = (32,) if is_tiny else (64, 128, 256)
    vae = diffusers.AutoencoderKL(
        block_out_channels=widths,
        down_block_types=("DownEncoderBlock2D",) * len(widths),
        up_block_types=("UpDecoderBlock2D",) * len(widths),
    )
    prepare(vae.eval())
    z = torch.randn(1, 4, 4, 4) if is_tiny else torch.randn(1, 4, 32, 32)
    return torch.no_grad()(lambda: vae.decode(z))


def make_unet_job(prepare: Prepare, is_tiny: bool) -> timing.Call:
    """The forward and backward pass of diffusers' `UNet2DModel`."""
    import diffusers

    widths = (32,) if is_tiny else (64, 128, 128)
    unet = diffusers.UNet2DModel(
        block_out_channels=widths,
        down_block_types=("DownBlock2D",) * len(widths),
        up_block_types=("UpBlock2D",) * len(widths),
        layers_per_block=1 if is_tiny else 2,
    )
    prepare(unet)
    x = torch.randn(2, 3, 4, 4) if is_tiny else torch.randn(8, 3, 32, 32)
    timesteps = torch.randint(1000, (len(x),))
    return lambda: F.mse_loss(unet(x, timesteps).sample, x).backward()


def make_transformer_job(prepare: Prepare, is_tiny: bool) -> timing.Call:
    """The forward and backward pass of a small transformer, which has no conv to gain on."""
    layer = nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0, batch_first=True)
    prepare(model := nn.Sequential(*(copy.deepcopy(layer) for _ in range(1 if is_tiny else 4))))
    x = torch.randn(2, 4, 64) if is_tiny else torch.randn(8, 32, 64)
    return lambda: model(x).square().mean().backward()


COLD_JOBS = {
    "shapes": make_shapes_job,
    "detection": make_detection_job,
    "update_bn": make_update_bn_job,
}
JOBS = COLD_JOBS | {
    "lightning": make_lightning_job,
    "dqn": make_dqn_job,
    "vae": make_vae_job,
    "unet": make_unet_job,
    "transformer": make_transformer_job,
}


def time_job(name: str, is_tiny: bool) -> dict[str, float]:
    calls = {}
    for implementation, prepare in ("stock", id), ("fastcnn", fastcnn.accelerate):
        random.seed(0)
        torch.manual_seed(0)
        calls[implementation] = JOBS[name](prepare, is_tiny)
    if is_tiny or name in COLD_JOBS:
        return {key: timing.time_call(call, CPU) for key, call in calls.items()}
    candidates = {key: timing.Candidate(call) for key, call in calls.items()}
    for call in calls.values():
        call()
    return timing.time_interleaved(candidates, CPU, budget=2)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("jobs", nargs="*", choices=list(JOBS), help="default: all")
parser.add_argument("--tiny", action="store_true", help="only check that the jobs run")
arguments = parser.parse_args()
warnings.filterwarnings("ignore", module="lightning")
for name in arguments.jobs or JOBS:
    stock, accelerated = time_job(name, arguments.tiny).values()
    print(
        f"{name:12} stock {stock:8.3f} s  fastcnn {accelerated:8.3f} s {stock / accelerated:6.2f}x",
        flush=True,
    )

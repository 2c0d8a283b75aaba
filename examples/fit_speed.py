"""Benchmarks an epoch of `fit` on LeNet, and augmentation, against hand-written baselines.

It needs torchvision. The implementations are timed in turn, and each value is a median.
"""

import argparse
from collections.abc import Callable
from types import ModuleType

import torch
from torchvision.transforms import InterpolationMode, v2

import fastcnn
from fastcnn import networks, timing
from fastcnn.cli import argument_types
from fastcnn.cnn import optimizers

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--images", type=argument_types.parse_count, default=60_000)
parser.add_argument(
    "--epochs", type=argument_types.parse_count, default=2, help="in each timed call"
)
parser.add_argument("--device", type=argument_types.parse_device, default="auto")
arguments = parser.parse_args()
device, lenet = arguments.device, networks.TUTORIAL["lenet"]

pixels = torch.randint(256, (arguments.images, *lenet.image), dtype=torch.uint8, device=device)
labels = torch.randint(10, (arguments.images,), device=device)
floats = (pixels / 255 - 0.31) / 0.31


def run_benchmark(
    title: str, calls: dict[str, Callable[[], object]], seconds_per_unit: float, unit: str
) -> None:
    """Prints each call's time, and its ratio to that of the first call."""
    for call in calls.values():
        call()
    candidates = {name: timing.Candidate(call) for name, call in calls.items()}
    seconds = timing.time_interleaved(candidates, device, budget=0.5)
    print(title)
    for name, time in seconds.items():
        ratio = time / next(iter(seconds.values()))
        print(f"  {name:36}{time / seconds_per_unit:10.2f} {unit}  {ratio:6.2f}x")


def make_fit_call(x: torch.Tensor, normalize: tuple[float, float] | bool) -> Callable[[], object]:
    """The returned call includes input validation and, on a GPU, graph capture."""
    net = fastcnn.CNN(lenet.list_layers(), normalize=normalize, device=device, seed=0)
    recipe = {"optimizer": lenet.optimizer, "lr": lenet.lr, "batch_size": lenet.batch_size}
    return lambda: net.fit(x, labels, epochs=arguments.epochs, verbose=False, **recipe)


def make_training_loop(nn: ModuleType, shuffle: bool) -> Callable[[], None]:
    module = lenet.build(nn).to(device)
    optimizer = optimizers.make_optimizer(lenet.optimizer, module.parameters(), lenet.lr)
    prepared_batches = list(
        zip(floats.split(lenet.batch_size), labels.split(lenet.batch_size), strict=True)
    )

    def run_epochs() -> None:
        for _ in range(arguments.epochs):
            batches = iter(prepared_batches)
            if shuffle:
                order = torch.randperm(len(labels), device=device).split(lenet.batch_size)
                batches = ((floats[rows], labels[rows]) for rows in order)
            for x, y in batches:
                optimizer.zero_grad()
                nn.functional.cross_entropy(module(x), y).backward()
                optimizer.step()

    return run_epochs


def benchmark_augmentation(shape: tuple[int, ...]) -> None:
    batch = torch.randint(256, shape, dtype=torch.uint8, device=device)
    augment = fastcnn.data.Augment(flip=True, shift=0.1, zoom=0.2, shear=0.2, rotate=15)
    affine = v2.RandomAffine(15, (0.1, 0.1), (0.8, 1.2), 11, InterpolationMode.BILINEAR)
    torchvision_transform = v2.Compose([v2.RandomHorizontalFlip(), affine])
    calls = {
        "Augment": lambda: augment(batch / 255),
        "torchvision, an image at a time": lambda: (
            torch.stack([torchvision_transform(x) for x in batch]) / 255
        ),
    }
    run_benchmark(
        f"Augmenting {'x'.join(map(str, shape))}", calls, len(batch) * 1e-6, "us an image"
    )


implementations = {
    "fit on floats": make_fit_call(floats, False),
    "fit on bytes": make_fit_call(pixels, lenet.normalize),
    "bare fastcnn steps on ready batches": make_training_loop(fastcnn.nn, shuffle=False),
    "hand-written stock loop": make_training_loop(torch.nn, shuffle=True),
}
run_benchmark(
    f"LeNet on {len(labels):,} images, {device}",
    implementations,
    arguments.epochs * 1e-3,
    "ms an epoch",
)
for size in ((256, 1, 28, 28), (64, 3, 64, 64)):
    benchmark_augmentation(size)

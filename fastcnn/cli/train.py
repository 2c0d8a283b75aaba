"""Train a tutorial network or a pretrained timm model, on a standard dataset or your images."""

import functools
import os
import statistics
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .. import data, networks
from ..cnn import CNN, History, backbones, serialization
from ..data import directories, download
from ..data.names import escape_unprintable
from . import argument_types

_DEFAULT_VALIDATION_FRACTION = 0.2
_DEFAULT_SIZE = 64
_BACKBONE_RECIPE = networks.Network((), optimizer="adamw", lr=5e-4, batch_size=32, epochs=5)
_AUGMENT = data.Augment(flip=True, shear=0.2, zoom=0.2)


def configure_parser(parser: ArgumentParser) -> None:
    parser.epilog = "Defaults come from each network's recipe:\n" + "\n".join(
        f"  {name:10} {net.optimizer}, lr {net.lr}, batch size {net.batch_size}, "
        f"epochs {net.epochs}"
        for name, net in (networks.TUTORIAL | {"timm": _BACKBONE_RECIPE}).items()
    )
    add = parser.add_argument
    add(
        "name",
        help=f"{', '.join(networks.TUTORIAL)}, or a pretrained timm model such as resnet18",
    )
    add(
        "--data",
        help="fashion-mnist, mnist, a directory of IDX files, or one with a subdirectory of images "
        "for each class (default: a bundled sample)",
    )
    add("--save", type=Path, metavar="FILE", help="write the model here, for the other commands")
    add(
        "--size",
        type=argument_types.parse_count,
        help=f"the side length for images from class directories (default: {_DEFAULT_SIZE}, or "
        "the size that a timm model was trained at)",
    )
    add("--nested", action="store_true", help="--data holds classes, even if they look like splits")
    add("--grey", action="store_true", help="read class directories as grayscale")
    argument_types.add_dark_files_argument(parser)
    add(
        "--validation",
        type=argument_types.parse_fraction,
        metavar="FRACTION",
        help="the fraction of each class to validate on (default: the test set if there is one, "
        f"otherwise {_DEFAULT_VALIDATION_FRACTION})",
    )
    add("--augment", action="store_true", help="flip, shear and zoom the training images")
    add("--epochs", type=argument_types.parse_count)
    add("--lr", type=argument_types.parse_positive_float)
    add(
        "--momentum",
        type=argument_types.parse_fraction,
        help="SGD's momentum, or Adam's first beta",
    )
    add("--batch-size", type=argument_types.parse_count)
    argument_types.add_device_argument(parser)
    add("--seed", type=int, default=0)
    add("--compare", action="store_true", help="also train stock PyTorch from the same weights")


class _Datasets(NamedTuple):
    train: data.Split | data.Folder
    validation: data.Split | data.Folder | float | None
    class_count: int


def _load_datasets(arguments: Namespace, size: int) -> _Datasets:
    source = arguments.data and os.path.expanduser(arguments.data)
    if source is None:
        print("Using the bundled sample of Fashion-MNIST. For all of it: --data fashion-mnist")
        dataset = data.sample()
    elif download.is_idx_source(source):
        dataset = data.load(source)
    else:
        channels, nested = 1 if arguments.grey else 3, arguments.nested
        read_directory = functools.partial(data.folder, size=size, channels=channels, nested=nested)
        train_directory, validation_directory = Path(source), None
        if not nested:
            train_directory, validation_directory = directories.find_training_directories(
                train_directory
            )
        if validation_directory and arguments.validation is None:
            print(
                escape_unprintable(
                    f"Training on {train_directory} and validating on {validation_directory}"
                )
            )
        train = read_directory(train_directory)
        if validation_directory is None:
            return _Datasets(train, _DEFAULT_VALIDATION_FRACTION, len(train.classes))
        return _Datasets(train, read_directory(validation_directory), len(train.classes))
    return _Datasets(*dataset, dataset.classes)


def _get_backbone_config(name: str) -> Any:
    try:
        return None if name in networks.TUTORIAL else backbones.get_backbone_config(name)
    except ValueError as error:
        raise ValueError(
            f"invalid choice: {name!r} is not one of {', '.join(networks.TUTORIAL)}, and {error}"
        ) from None


def run_command(arguments: Namespace) -> int:
    network = networks.TUTORIAL.get(arguments.name, _BACKBONE_RECIPE)
    backbone = _get_backbone_config(arguments.name)
    if arguments.save:
        serialization.prepare_output_path(arguments.save)
    size = arguments.size or (backbone.input_size[-1] if backbone else _DEFAULT_SIZE)
    train, validation, class_count = _load_datasets(arguments, size)
    if arguments.validation is not None:
        validation = arguments.validation or None
    image_count, *image_shape = train.images.shape
    if isinstance(validation, float):
        sizes = f"{image_count:,} images ({validation:.0%} held out)"
    else:
        sizes = f"{image_count:,} training and {len(validation.labels) if validation else 0:,} "
        sizes += "validation images"
    shape_text = "x".join(map(str, image_shape))
    print(f"{sizes} of {shape_text}, in {class_count} classes, on {arguments.device}")

    normalize: Any = network.normalize
    if backbone:
        is_rgb = image_shape[0] == len(backbone.mean)
        normalize = tuple(
            v if is_rgb else statistics.mean(v) for v in (backbone.mean, backbone.std)
        )

    def build_module() -> torch.nn.Module:
        torch.manual_seed(arguments.seed % 2**64)  # Gives the same initial weights as `CNN` does.
        if backbone:
            return backbones.build_backbone(arguments.name, tuple(image_shape), class_count, True)
        return network.build(torch.nn, tuple(image_shape), class_count)

    def fit(title: str, model: Any, **options: Any) -> tuple[CNN, History]:
        options |= {"normalize": normalize, "device": arguments.device}
        net = CNN(model, input_shape=image_shape, layout="NCHW", seed=arguments.seed, **options)
        net.allow_dark_files = arguments.allow_dark_files
        size = sum(parameter.numel() for parameter in net.module.parameters())
        print(f"\n{arguments.name} ({size:,} parameters) on {title}", flush=True)
        return net, net.fit(
            train,
            epochs=arguments.epochs or network.epochs,
            batch_size=arguments.batch_size or network.batch_size,
            optimizer=network.optimizer,
            lr=arguments.lr or network.lr,
            momentum=arguments.momentum,
            validation=validation,
            augment=_AUGMENT if arguments.augment else None,
            layout="NCHW",
        )

    net, fastcnn_history = fit(
        "fastcnn", build_module() if backbone else network.list_layers(class_count)
    )
    net.backbone = arguments.name if backbone else None
    if path := arguments.save:
        # An interrupted run must not overwrite a completed one.
        if fastcnn_history.interrupted and path.exists():
            path = path.with_name(f"{path.name}.interrupted")
        net.save(path)
        print(f"Saved the model to {escape_unprintable(path)}")
    if fastcnn_history.interrupted:
        raise KeyboardInterrupt
    if arguments.compare:
        loss = torch.nn.functional.cross_entropy
        _, baseline_history = fit("stock PyTorch", build_module(), loss=loss, accelerate=False)
        if baseline_history.interrupted:
            raise KeyboardInterrupt
        _print_comparison(fastcnn_history, baseline_history)
    return 0


def _get_median_epoch_seconds(history: History) -> float:
    """Excludes the first epoch, which includes start-up costs, unless it is the only one."""
    return statistics.median(epoch.seconds for epoch in history[1:] or history)


def _print_comparison(fastcnn_history: History, baseline_history: History) -> None:
    print()
    for title, history in (("fastcnn", fastcnn_history), ("stock PyTorch", baseline_history)):
        last_epoch = history[-1]
        score = f"validation {last_epoch.validation}" if last_epoch.validation else last_epoch.train
        print(f"{title:13}  {score}  |  {_get_median_epoch_seconds(history):.3f} s an epoch")
    ratio = _get_median_epoch_seconds(baseline_history) / _get_median_epoch_seconds(fastcnn_history)
    print(f"fastcnn ran at {ratio:.1f}x the speed of stock eager PyTorch.")
    print("`fastcnn bench` also compares with channels-last and torch.compile.")

"""Benchmark cases. Built-in and user-defined cases are described by strings of one syntax."""

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch

from .. import networks
from . import models, zoo
from .norm_block import ACTIVATIONS, NormBlock

NETWORKS = networks.TUTORIAL | networks.OTHER

# Each op's options, with their defaults.
DEFAULT_OPTIONS: dict[str, dict[str, Any]] = {
    "step": {"net": "lenet"},
    "model": {"net": "resnet18"},
    "conv": {"out": 16, "k": 3, "stride": 1, "pad": 0, "dilation": 1, "groups": 1}
    | {"relu": 1, "pool": "none", "dx": 1},
    "convt": {"out": 16, "k": 2, "stride": 2, "pad": 0, "groups": 1},
    "maxpool": {"k": 2, "stride": 2, "pad": 0},
    "avgpool": {"k": 2, "stride": 2, "pad": 0},
    "sumpool": {"k": 2, "stride": 2, "pad": 0},
    "globalpool": {},
    "norm": {"act": "relu", "residual": 0, "frozen": 0},
    "loss": {"smoothing": 0.0, "soft": 0},
    "linear": {"out": 128, "relu": 1},
    "dropout": {"p": 0.5},
}
CHOICES = {"net": tuple(NETWORKS), "pool": ("none", "max", "avg"), "act": tuple(ACTIVATIONS)}
FLAGS = ("nhwc", "infer")
RANKS = {"loss": (2, 4), "linear": (2, 3), "dropout": (1, 2, 3, 4)}  # The default is 4.


@dataclass(frozen=True)
class Case:
    """A module's forward and backward pass or, for "step" and "model", a whole training step."""

    suite: str
    name: str
    op: str
    shape: tuple[int, ...]
    options: dict[str, Any]
    channels_last: bool
    inference: bool = False  # Only the forward pass, in eval mode.

    @property
    def network(self) -> networks.Network | None:
        if self.op == "model":
            return models.get_recipe(self.options["net"])
        return NETWORKS[self.options["net"]] if self.op == "step" else None

    @property
    def requires_input_grad(self) -> bool:
        return not self.network and not self.inference and bool(self.options.get("dx", 1))

    def build(self, nn: ModuleType) -> torch.nn.Module:
        return _BUILDERS[self.op](nn, self.shape, **self.options)


def parse_case(description: str, suite: str = "custom") -> Case:
    """Parses `OP:SHAPE[,KEY=VALUE...][,nhwc][,infer]`, as in `conv:64x3x32x32,out=16,nhwc`."""
    op, _, arguments = description.partition(":")
    sizes, *tokens = arguments.split(",")
    try:
        if op not in DEFAULT_OPTIONS:
            raise ValueError(f"OP must be one of {', '.join(DEFAULT_OPTIONS)}, not {op!r}")
        shape = _parse_shape(sizes, RANKS.get(op, (4,)))
        if "nhwc" in tokens and len(shape) != 4:
            raise ValueError(f"nhwc requires a 4-D shape, not {shape}")
        options = dict(_parse_option(op, token) for token in tokens if token not in FLAGS)
    except ValueError as error:
        raise ValueError(f"cannot parse the case {description!r}: {error}") from None
    return Case(
        suite,
        description,
        op,
        shape,
        DEFAULT_OPTIONS[op] | options,
        "nhwc" in tokens,
        "infer" in tokens,
    )


def make_inference_case(case: Case) -> Case:
    return case if case.inference else parse_case(f"{case.name},infer", case.suite)


def _parse_shape(description: str, ranks: tuple[int, ...]) -> tuple[int, ...]:
    sizes = description.split("x")
    if len(sizes) not in ranks or not all(size.isdecimal() and int(size) for size in sizes):
        count = " or ".join(map(str, ranks))
        raise ValueError(f"SHAPE must be {count} positive sizes joined by x, not {description!r}")
    return tuple(map(int, sizes))


def _parse_option(op: str, token: str) -> tuple[str, Any]:
    key, _, value = token.partition("=")
    if key not in DEFAULT_OPTIONS[op]:
        raise ValueError(
            f"{op} has no option {key!r}, only {', '.join([*DEFAULT_OPTIONS[op], *FLAGS])}"
        )
    if op == "model":
        models.check_model_name(value)
    elif key in CHOICES and value not in CHOICES[key]:
        raise ValueError(f"{key} must be one of {', '.join(CHOICES[key])}, not {value!r}")
    return key, type(DEFAULT_OPTIONS[op][key])(value)


def _build_conv(nn: ModuleType, shape: tuple[int, ...], **options: Any) -> torch.nn.Module:
    arguments = (options[key] for key in ("out", "k", "stride", "pad", "dilation", "groups"))
    layers = [nn.Conv2d(shape[1], *arguments)]
    if options["relu"]:
        layers.append(nn.ReLU())
    if options["pool"] != "none":
        layers.append(nn.MaxPool2d(2) if options["pool"] == "max" else nn.AvgPool2d(2))
    return nn.Sequential(*layers)


def _build_linear(nn: ModuleType, shape: tuple[int, ...], out: int, relu: int) -> torch.nn.Module:
    linear = nn.Linear(shape[-1], out)
    return nn.Sequential(linear, nn.ReLU()) if relu else linear


_BUILDERS: dict[str, Callable[..., torch.nn.Module]] = {
    "step": lambda nn, shape, net: NETWORKS[net].build(nn, shape[1:]),
    "model": models.build_model,
    "conv": _build_conv,
    "convt": lambda nn, shape, out, k, stride, pad, groups: nn.ConvTranspose2d(
        shape[1], out, k, stride, pad, groups=groups
    ),
    "maxpool": lambda nn, shape, k, stride, pad: nn.MaxPool2d(k, stride, pad),
    "avgpool": lambda nn, shape, k, stride, pad: nn.AvgPool2d(k, stride, pad),
    "sumpool": lambda nn, shape, k, stride, pad: nn.AvgPool2d(k, stride, pad, divisor_override=1),
    "globalpool": lambda nn, shape: nn.AdaptiveAvgPool2d(1),
    "norm": NormBlock,
    "loss": lambda nn, shape, smoothing, soft: nn.CrossEntropyLoss(label_smoothing=smoothing),
    "linear": _build_linear,
    "dropout": lambda nn, shape, p: nn.Dropout(p),
}


def _format_step_cases(networks_by_name: dict[str, networks.Network]) -> list[str]:
    return [
        f"step:{'x'.join(map(str, (net.batch_size, *net.image)))},net={name}"
        for name, net in networks_by_name.items()
    ]


def list_standard_cases(device: torch.device) -> list[Case]:
    """Returns the built-in cases. The large ones use a larger batch on a GPU, to saturate it."""
    scale = 8 if device.type == "cuda" else 1
    pools = [
        "maxpool:64x16x24x24",
        f"maxpool:{16 * scale}x64x112x112",
        f"maxpool:{16 * scale}x64x112x112,k=3,pad=1",
        f"avgpool:{16 * scale}x64x112x112",
        f"sumpool:{32 * scale}x96x55x55,k=3",
        f"globalpool:{128 * scale}x512x14x14",
    ]
    suites = {
        "tutorial": _format_step_cases(networks.TUTORIAL),
        "small-net": _format_step_cases(networks.OTHER),
        "block": [
            "conv:256x1x28x28,out=6,k=5,pool=max,dx=0",
            "conv:256x6x12x12,out=16,pool=max",
            f"conv:{256 * scale}x1x28x28,out=32,k=5,pool=max,dx=0",
            f"conv:{8 * scale}x3x224x224,out=16,pad=1,pool=max,dx=0",
            f"conv:{8 * scale}x3x224x224,out=16,pad=1,pool=max,dx=0,nhwc",
            f"conv:{32 * scale}x8x45x61,out=16,pool=avg",
            f"conv:{32 * scale}x16x56x56,out=32,pad=1,pool=max",
            f"conv:{32 * scale}x16x56x56,out=32,pad=1,pool=max,nhwc",
        ],
        "other-conv": [
            f"conv:{8 * scale}x64x56x56,out=64,pad=1",
            f"conv:{8 * scale}x128x28x28,out=128,pad=1,pool=max,nhwc",
            f"conv:{8 * scale}x256x14x14,out=512,k=1,nhwc",
            f"conv:{8 * scale}x3x224x224,out=64,k=7,stride=2,pad=3,relu=0,dx=0",
            f"conv:{8 * scale}x96x28x28,out=96,pad=1,groups=96,nhwc",
            f"conv:{8 * scale}x144x56x56,out=144,stride=2,pad=1,groups=144,relu=0",
            f"convt:{8 * scale}x64x28x28,out=32,k=4,pad=1",
            "conv:1x32x128x128,out=32,pad=2,dilation=2",
        ],
        "pool-nchw": pools,
        "pool-nhwc": [f"{pool},nhwc" for pool in pools],
        "norm": [
            f"norm:{32 * scale}x64x56x56,residual=1",
            f"norm:{32 * scale}x64x56x56,residual=1,nhwc",
            f"norm:{32 * scale}x512x7x7,residual=1",
            f"norm:{32 * scale}x256x14x14,nhwc",
            f"norm:{16 * scale}x96x28x28,act=silu,nhwc",
            f"norm:{8 * scale}x3x224x224,act=none",
        ],
        "loss": [
            "loss:256x10",
            f"loss:{131072 * scale}x50",
            f"loss:{8192 * scale}x1000",
            f"loss:{8192 * scale}x1000,soft=1,smoothing=0.1",
            f"loss:{128 * scale}x100000",
            f"loss:{8 * scale}x21x256x256",
            f"loss:{8 * scale}x21x256x256,nhwc",
        ],
        "linear": [
            "linear:256x400,out=120",
            "linear:256x12544,out=10,relu=0",
            "linear:200x9216,out=128",
            f"linear:{512 * scale}x1024,out=1024",
        ],
        "dropout": ["dropout:200x32x12x12,p=0.2", f"dropout:{32 * scale}x64x56x56,nhwc"],
    }
    return [
        parse_case(description, suite)
        for suite, descriptions in suites.items()
        for description in descriptions
    ]


def list_model_cases(keywords: list[str], batch_size: int | None) -> list[Case]:
    """Returns the whole-model cases. The slow suite "models" is included only if requested."""
    suites = models.make_suites(batch_size)
    if not any(
        keyword == "models" or keyword.startswith("models/") or keyword in zoo.MODELS
        for keyword in keywords
    ):
        del suites["models"]
    return [
        parse_case(description, suite)
        for suite, descriptions in suites.items()
        for description in descriptions
    ]


def select_cases(cases: list[Case], keywords: list[str]) -> list[Case]:
    """Returns the cases whose "suite/name" contains a keyword, or all if `keywords` is empty."""
    labels = [f"{case.suite}/{case.name}" for case in cases]
    for keyword in keywords:
        if not any(keyword in label for label in labels):
            raise ValueError(f"no case matches {keyword!r}: see `fastcnn bench --list`")
    return [
        case
        for case, label in zip(cases, labels, strict=True)
        if not keywords or any(keyword in label for keyword in keywords)
    ]

"""Generates the source code of random models, so that a failure can print the whole model.

A model is a DAG of `nn.Sequential` blocks, single layers and tensor expressions. Each candidate is
run on stock torch while the model is built, and is discarded if torch rejects it.
"""

import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F

CHANNEL_COUNTS = (1, 3, 4, 16, 16, 16, 32)
MAX_ELEMENT_COUNT = 40_000

ACTIVATIONS = (
    *["nn.ReLU({inplace})"] * 6,
    *("nn.ReLU6({inplace})", "nn.LeakyReLU(0.1, {inplace})", "nn.GELU()"),
    *("nn.SiLU({inplace})", "nn.Hardswish({inplace})", "nn.Hardsigmoid({inplace})"),
    *("nn.Sigmoid()", "nn.GELU('tanh')"),
)
POOLS = (
    *("nn.MaxPool2d(2)", "nn.MaxPool2d(2)", "nn.MaxPool2d(3, 1, 1)", "nn.MaxPool2d(3, 2, 1)"),
    *("nn.AvgPool2d(2)", "nn.AvgPool2d(3, 1, 1)"),
    *("nn.AdaptiveAvgPool2d(1)", "nn.AdaptiveAvgPool2d(2)"),
)
# fastcnn's dropout draws other bits than torch's, so `p` is too small to drop any element.
DROPOUT = "nn.Dropout(1e-12, {inplace})"
OTHER_LAYERS = (
    *["nn.InstanceNorm2d({channels})"] * 2,
    *("nn.InstanceNorm2d({channels}, affine=True)", "nn.GroupNorm(4, {channels})"),
    "nn.Upsample(size=(7, 9), mode='bilinear', align_corners=True)",
    *("nn.GroupNorm(1, {channels})", "nn.PReLU({channels})", "nn.Tanh()", "nn.Softmax(1)"),
    *("nn.Upsample(scale_factor=2)", "nn.ReflectionPad2d(1)", "nn.PixelShuffle(2)"),
)
UNARY_EXPRESSIONS = (
    # Ops through which a planner may pass another layout than stock's.
    *("{a}.sigmoid()", "torch.tanh({a})", "-{a}", "{a} * 0.5", "{a}.clamp(-1, 1)", "{a}.relu()"),
    *("F.elu({a})", "F.mish({a})", "F.hardsigmoid({a})", "F.silu({a})", "F.hardtanh({a})"),
    *("F.pad({a}, (1, 0, 0, 1))", "F.pad({a}, (1, 1, 1, 1), 'replicate')"),
    "F.interpolate({a}, scale_factor=2.0)",
    "F.interpolate({a}, scale_factor=2.0, mode='bilinear')",
    *("{a}.mean((2, 3), keepdim=True)", "{a}.mean(1, keepdim=True)"),
    "{a} * F.adaptive_avg_pool2d({a}, 1).sigmoid()",
    "{a} * {a}.mean((2, 3)).sigmoid()[:, :, None, None].expand_as({a})",
    "torch.linspace(1, 2, {a}.shape[1], dtype={a}.dtype).view(-1, 1, 1) * {a}",
    "{a} + {a}.mean((1, 2, 3), keepdim=True)",
    "{a} * {a}.sigmoid()",
    "F.layer_norm({a}.permute(0, 2, 3, 1), ({a}.shape[1],), eps=0.1).permute(0, 3, 1, 2)",
    # In-place ops, which every other reader of the operand sees.
    *("{a}.relu_()", "{a}.mul_(0.5)", "{a}.add_(1)", "{a}[:, :1].mul_(2)"),
    # Ops whose result, or whose success, depends on the operand's strides.
    *("{a}.transpose(2, 3)", "{a}[:, :, 1:]", "{a}[:1]", "{a}.contiguous()", "{a}.detach()"),
    *("{a}.view({a}.shape[0], -1).view({a}.shape)", "{a}.flatten(1)", "{a}.flip(3)"),
    "{a}.permute(0, 2, 3, 1).view(-1).view({a}.shape)",
)
BINARY_EXPRESSIONS = (
    *("{a} + {b}", "{b} + {a}", "{a}.add_({b})", "({a} + {b}).relu()", "({b} + {a}).relu_()"),
    *("F.silu({a} + {b})", "{a} * {b}.sigmoid()", "{a} - {b}", "torch.cat(({b}, {a}), 1)"),
    *("torch.cat(({a}, {b}, {a}), 1)", "{a}.mul_({b}.mean((2, 3), keepdim=True))"),
)
BUFFER_EXPRESSIONS = (
    *("{norm}.running_mean.clone()", "{norm}.running_var.sum()", "{norm}.running_var * 2"),
    *("{norm}.running_mean[:1].clone()", "{norm}.num_batches_tracked.clone()"),
)


@dataclass(frozen=True)
class InputSpec:
    shape: tuple[int, ...]
    layout: str
    requires_grad: bool

    def make_tensor(self, dtype=torch.float32):
        batch_size, channels, height, width = self.shape
        values = torch.randn(self.shape).to(dtype)
        if self.layout == "channels_last":
            values = values.to(memory_format=torch.channels_last)
        elif self.layout == "unsqueezed_hwc" and batch_size == 1:
            values = values.view(height, width, channels).permute(2, 0, 1).unsqueeze(0)
        elif self.layout == "cropped":
            values = F.pad(values, (1, 1)).to(memory_format=torch.channels_last)[..., 1:-1]
        return values.detach().requires_grad_(self.requires_grad)


@dataclass(frozen=True)
class Case:
    source: str
    inputs: tuple[InputSpec, ...]
    derivative_order: int  # 0 is inference, and 2 adds a gradient penalty.
    overwrites_biases: bool = False  # Between the forward and the backward pass.

    def build_model(self, namespace):
        """Returns the model, with `namespace` as the source's `nn`."""
        scope = {"torch": torch, "F": F, "nn": namespace, "__name__": __name__}
        exec(self.source, scope)
        return scope["Model"]()

    def __str__(self):
        options = {name: value for name, value in vars(self).items() if name != "source"}
        return f"{self.source}\n{options}"


def format_source(definitions, input_names, statements):
    lines = [
        "class Model(torch.nn.Module):",
        "    def __init__(self):",
        *(f"        {line}" for line in ("super().__init__()", *definitions)),
        f"    def forward(self, {', '.join(input_names)}):",
        *(f"        {line}" for line in statements),
    ]
    return "\n".join(lines)


class CaseBuilder:
    def __init__(self, rng):
        self.rng = rng
        self.training = rng.random() < 0.75
        self.channels_last_probability = rng.choice((0, 0, 0, 1, 0.5))
        self.module = torch.nn.Module()
        self.definitions, self.statements, self.inputs = [], [], {}
        self.tensors = {}  # Each variable's value on stock torch.
        self.current = None  # The variable that the next statement usually reads.
        self.buffer_reads = []

    def evaluate(self, expression, **variables):
        """Returns the expression's value on stock torch, or None if torch rejects it."""
        scope = {"torch": torch, "F": F, "nn": torch.nn, "self": self.module}
        try:
            return eval(expression, scope | self.tensors | variables)
        except (RuntimeError, ValueError, IndexError):
            return None

    def add_input(self, shape):
        layouts = ("contiguous",) * 4 + ("channels_last",) * 3 + ("unsqueezed_hwc", "cropped")
        spec = InputSpec(tuple(shape), self.rng.choice(layouts), self.rng.random() < 0.8)
        name = f"x{len(self.inputs)}"
        self.inputs[name], self.tensors[name] = spec, spec.make_tensor()
        return name

    def add_statement(self, expression):
        value = self.evaluate(expression)
        if value is None or not 0 < value.numel() <= MAX_ELEMENT_COUNT:
            return None
        name = f"v{len(self.statements)}"
        self.statements.append(f"{name} = {expression}")
        self.tensors[name] = value
        return name

    def draw_conv(self, channels, keeps_shape):
        rng = self.rng
        out_channels = channels if keeps_shape else rng.choice(CHANNEL_COUNTS)
        size = rng.choice((1, 3, 3, 3, 5))
        options = f"{size}, padding={size // 2}, bias={rng.random() < 0.7}"
        if rng.random() < 0.15:
            out_channels, options = channels, f"{options}, groups={channels}"
        # oneDNN can crash in the backward pass of a strided, channels-last 1x1 convolution.
        if not keeps_shape and size > 1 and rng.random() < 0.25:
            options += ", stride=2"
        if rng.random() < 0.1:
            layer = f"nn.ConvTranspose2d({channels}, {out_channels}, {options})"
        else:
            options += ", padding_mode='reflect'" * (rng.random() < 0.07)
            layer = f"nn.Conv2d({channels}, {out_channels}, {options})"
        is_channels_last = rng.random() < self.channels_last_probability
        return layer + ".to(memory_format=torch.channels_last)" * is_channels_last

    def draw_layer(self, kind, x, keeps_shape):
        rng, channels = self.rng, x.shape[1]
        norm_options = rng.choice(
            ("", "", "", "", ", affine=False", ", momentum=None", ", track_running_stats=False")
        )
        layer = {
            "conv": self.draw_conv(channels, keeps_shape),
            "norm": f"nn.BatchNorm2d({channels}{norm_options})",
            "activation": rng.choice(ACTIVATIONS),
            "pool": rng.choice(POOLS),
            "dropout": DROPOUT,
            "other": rng.choice(OTHER_LAYERS),
            "flatten": "nn.Flatten()",
            "linear": f"nn.Linear({x.shape[-1]}, {rng.choice((1, 5, 16))})",
        }[kind].format(channels=channels, inplace=rng.random() < 0.5)
        if x.dim() == 3:
            layer = layer.replace("2d(", "1d(").removesuffix(
                ".to(memory_format=torch.channels_last)"
            )
        if kind in ("conv", "norm", "linear") and rng.random() < 0.12:
            layer += ".requires_grad_(False)"
        if kind in ("norm", "dropout") and (not self.training or rng.random() < 0.1):
            layer += ".eval()"
        return layer

    def draw_layer_kinds(self):
        rng = self.rng
        probabilities = {"conv": 0.85, "norm": 0.5, "activation": 0.6, "pool": 0.3}
        kinds = [
            kind
            for _ in range(rng.choice((1, 1, 2)))
            for kind, probability in probabilities.items()
            if rng.random() < probability
        ]
        for _ in range(rng.choice((0, 1, 1, 2))):
            extra_kind = rng.choice(("other", "other", "dropout", *probabilities))
            kinds.insert(rng.randint(0, len(kinds)), extra_kind)
        return kinds

    def add_block(self, operand, kinds, keeps_shape=False):
        x, layers = self.tensors[operand].detach().clone(), []
        for kind in kinds:
            layer = self.draw_layer(kind, x, keeps_shape)
            y = self.evaluate(f"{layer}(x)", x=x)
            fits = y is not None and 0 < y.numel() <= MAX_ELEMENT_COUNT
            # A later norm would amplify the rounding error of such a constant result.
            fits = fits and not (layer == "nn.Softmax(1)" and x.shape[1] == 1)
            if fits and (not keeps_shape or y.shape == x.shape):
                x = y.detach()
                layers.append(layer)
        if not layers:
            return None
        definition = layers[0] if len(layers) == 1 else f"nn.Sequential({', '.join(layers)})"
        name = f"block{len(self.definitions)}"
        self.definitions.append(f"self.{name} = {definition}")
        self.module.add_module(name, self.evaluate(definition))
        return self.add_statement(f"self.{name}({operand})")

    def add_buffer_read(self):
        names = [
            "self." + "".join(f"[{part}]" if part.isdigit() else part for part in path.split("."))
            for path, module in self.module.named_modules()
            if getattr(module, "running_mean", None) is not None
        ]
        if names:
            expression = self.rng.choice(BUFFER_EXPRESSIONS).format(norm=names[-1])
            self.buffer_reads.append(self.add_statement(expression))

    def add_binary_op(self, operand):
        rng, shape = self.rng, self.tensors[operand].shape
        others = [name for name, t in self.tensors.items() if t.shape == shape and name != operand]
        if rng.random() < 0.55:
            other, operand = operand, self.add_block(operand, self.draw_layer_kinds(), True)
        else:
            other = rng.choice(others) if others and rng.random() < 0.7 else self.add_input(shape)
        expression = rng.choice(BINARY_EXPRESSIONS)
        return operand and self.add_statement(expression.format(a=operand, b=other))

    def add_node(self):
        rng, operand = self.rng, self.current
        weights = {"block": 4, "binary": 4, "unary": 3, "shared": 1, "buffer": 1.5, "sequence": 1}
        (kind,) = rng.choices(list(weights), list(weights.values()))
        if kind == "sequence":
            return self.add_sequence_block(operand)
        if kind == "block":
            return self.add_block(operand, self.draw_layer_kinds())
        if kind == "binary":
            return self.add_binary_op(operand)
        if kind == "unary":
            return self.add_statement(rng.choice(UNARY_EXPRESSIONS).format(a=operand))
        if kind == "shared" and self.definitions:
            index = rng.randrange(len(self.definitions))
            return self.add_statement(f"self.block{index}({operand})")
        return self.add_buffer_read()

    def add_sequence_block(self, operand):
        """Runs 1-D layers on the pixels of each image."""
        shape = self.tensors[operand].shape
        sequence = self.add_statement(f"{operand}.flatten(2)")
        result = self.add_block(sequence, self.draw_layer_kinds(), keeps_shape=True)
        if result and self.rng.random() < 0.5:
            result = self.add_statement(f"({result} + {sequence}).relu()")
        return result and self.add_statement(f"{result}.unflatten(2, {tuple(shape[2:])})")

    def add_head(self):
        """Ends the model with a classifier, a per-pixel loss or neither."""
        rng = self.rng
        kind = rng.choice(("classifier", "loss", "none", "none"))
        if kind == "classifier":
            optional = [name for name in ("activation", "dropout", "linear") if rng.random() < 0.5]
            kinds = ["pool"] * rng.randint(0, 1) + ["flatten", "linear", *optional]
            self.current = self.add_block(self.current, kinds) or self.current
        if kind == "loss" or (kind == "classifier" and rng.random() < 0.5):
            logits = self.tensors[self.current]
            target = f"torch.zeros({tuple(logits[:, 0].shape)}, dtype=torch.int64)"
            loss = self.add_statement(f"F.cross_entropy({self.current}, {target})")
            self.current = loss or self.current

    def build_case(self):
        rng = self.rng
        size = rng.choice(((8, 8), (8, 8), (6, 9), (12, 12), (1, 8), (4, 1), (1, 1), (16, 16)))
        shape = (rng.choice((1, 1, 2, 3)), rng.choice(CHANNEL_COUNTS), *size)
        self.current = self.add_input(shape)
        for _ in range(rng.randint(2, 7)):
            name = self.add_node()
            if name is not None and self.tensors[name].dim() == 4:
                self.current = name
        self.add_head()
        intermediates = [name for name in self.tensors if name[0] == "v" and rng.random() < 0.15]
        outputs = dict.fromkeys((self.current, *intermediates, *filter(None, self.buffer_reads)))
        statements = [*self.statements, f"return ({', '.join(outputs)},)"]
        source = format_source(self.definitions, self.inputs, statements)
        order = rng.choice((0, 1, 1, 1, 2, 2))
        return Case(source, tuple(self.inputs.values()), order, rng.random() < 0.2)


def generate_cases(seed, index):
    """Yields the candidates for one test. torch may still reject a candidate's backward pass."""
    rng = random.Random(f"{seed}/{index}")
    while True:
        yield CaseBuilder(rng).build_case()

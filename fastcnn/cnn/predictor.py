"""A module with its preprocessing and classes: evaluation, prediction and saving."""

import contextlib
import dataclasses
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from .. import capture, nn, torch_private
from .. import layers as layer_types
from ..data import DataError, Folder, arrays
from ..data.adapters import Examples, make_examples, wrap_iterable_dataset
from ..data.input_spec import InputSpec
from ..data.labels import Label
from ..data.loaders import LoaderExamples
from ..data.names import escape_unprintable
from ..data.preprocessing import Preprocessing, Statistic
from ..layers import Layer, parse_layers
from . import cuda_graph, limits, serialization, summary
from .contexts import use_mode, use_seed
from .criterion import Criterion, Loss
from .distributed import resolve_device
from .export import export_net
from .inference import Inference
from .report import Report
from .signals import make_signal_detector
from .targets import TargetFormat, infer_target_format
from .user_metrics import parse_metrics

Device = torch.device | str | None

_CPU = torch.device("cpu")


class Predictor:
    """The base class of `CNN`, with everything except training."""

    def __init__(
        self,
        model: Sequence[Layer] | torch.nn.Module,
        *,
        input_shape: Sequence[int] | None = None,
        layout: str | None = None,
        classes: Sequence[Label] | None = None,
        normalize: bool | tuple[Statistic, Statistic] = False,
        loss: str | Loss = "cross_entropy",
        task: str | None = None,
        device: Device = None,
        seed: int | None = None,
        accelerate: bool = True,
    ) -> None:
        self._criterion = Criterion(loss, task, classes)
        self._preprocessing = Preprocessing()
        self._measures_normalization = normalize is True
        if not isinstance(normalize, bool | None):
            if not hasattr(normalize, "__len__") or len(normalize) != 2:
                raise ValueError(f"normalize= must be True or (mean, std), not {normalize!r}")
            self._preprocessing.set_normalization(*normalize)
        self.layout = arrays.parse_layout(layout)
        self.seed = int(torch.randint(2**62, ())) if seed is None else int(seed)
        self._has_explicit_seed = seed is not None
        self._accelerates = accelerate
        self.epochs_trained = 0
        self.input_shape: tuple[int, ...] | None = None  # (C, H, W), or (C, L) for signals.
        self.backbone: str | None = None  # The name under which `load` builds a timm model.
        self.layers: tuple[Layer, ...] | None = None
        self._module: torch.nn.Module | None = None
        self._initial_weight_sum: float | None = None
        self._inspected_shape: tuple[int, ...] | None = None
        if isinstance(model, torch.nn.Module):
            weight = next(model.parameters(), None)
            if weight is None:
                raise ValueError("the module has no parameters")
            self._device = resolve_device(device or (None if weight.is_cpu else weight.device))
            self._module = model.to(self._device)
            if accelerate and not _is_fused_sequential(model):
                capture.accelerate(model)
        else:
            self._device, self.layers = resolve_device(device), layer_types.validate_layers(model)
            if self._criterion.is_cross_entropy or self._criterion.applies_sigmoid:
                self.layers = remove_bounding_activation(self.layers)
        if input_shape is not None:
            self._build(self._make_input_spec().parse_input_shape(input_shape))

    @property
    def module(self) -> torch.nn.Module:
        if self._module is None:
            raise ValueError("the model has no weights yet: call fit, or pass input_shape= to CNN")
        return self._module

    @property
    def device(self) -> torch.device:
        return self._device if self._module is None else next(self._module.parameters()).device

    @property
    def classes(self) -> list[Label] | None:
        """The label of each output, or both labels of a single sigmoid output."""
        return self._criterion.classes

    @property
    def classifies(self) -> bool:
        return self._criterion.classifies

    @property
    def is_multi_label(self) -> bool:
        return self._inspect_criterion().is_multi_label

    @property
    def allow_dark_files(self) -> bool:
        """Whether a deep file that may have a lower bit depth is read as a dark image."""
        return self._preprocessing.allow_dark_files

    @allow_dark_files.setter
    def allow_dark_files(self, value: bool) -> None:
        self._preprocessing.allow_dark_files = bool(value)

    def evaluate(
        self,
        x: Any,
        y: Any = None,
        *,
        batch_size: int = 256,
        layout: str | None = None,
        metrics: Any = None,
    ) -> Report:
        """Returns the loss, the values of torchmetrics objects, and a classifier's scores."""
        batch_size, metrics = require_positive_int("batch_size", batch_size), parse_metrics(metrics)
        examples, criterion = self._load_examples(x, y, layout, batch_size), self._criterion
        classes = criterion.resolve_classes(examples.iterate_labels)
        target_format = criterion.target_format or self._infer_target_format(examples, layout)
        examples.encode_labels(criterion.make_encoder(examples, classes, target_format, layout))
        return self._inference.evaluate(
            examples, batch_size, metrics, classes=classes if self.classifies else None
        )

    def predict(self, x: Any, *, batch_size: int = 256, layout: str | None = None) -> np.ndarray:
        """Returns labels or masks in the form that `fit` got, or a regression's outputs."""
        criterion = self._criterion
        if not self.classifies:
            return self._run_prediction(x, batch_size, layout, criterion.predict_values)
        indices = self._run_prediction(x, batch_size, layout, criterion.predict_indices)
        are_indices = self.classes is None or criterion.is_multi_label
        return indices if are_indices else np.array(self.classes)[indices]

    def predict_proba(
        self, x: Any, *, batch_size: int = 256, layout: str | None = None
    ) -> np.ndarray:
        """Returns probabilities, whose second axis is in the order of `classes`."""
        if not self.classifies:
            raise ValueError("a regression has no probabilities: use predict")
        return self._run_prediction(x, batch_size, layout, self._criterion.predict_probabilities)

    def summary(self, input_shape: Sequence[int] | None = None) -> None:
        """Prints the layers, their output shapes and parameters, and what is fused."""
        if input_shape is not None:
            self._build(self._make_input_spec().parse_input_shape(input_shape))
        if self.input_shape is None:
            raise ValueError("before fit, summary needs input_shape=")
        summary.print_summary(self.module, self.input_shape)

    def save(self, path: serialization.FilePath) -> None:
        """Writes one file, at exactly this path, for `fastcnn.load`."""
        serialization.write_model_file(path, self._get_saved_contents())

    def export(self, path: serialization.FilePath) -> None:
        """Writes a .onnx or .pt2 file that runs without fastcnn and gives `predict_proba`'s result.

        It takes channels-first batches of any size, in the dtype of the training images.
        """
        criterion = self._inspect_criterion()
        assert self.input_shape is not None
        export_net(path, self.module, self._preprocessing, criterion, self.input_shape)

    def get_file_shape(self) -> tuple[int, ...]:
        """Returns the (C, H, W) at which image files are read."""
        return self._make_input_spec().file_shape

    def _inspect_criterion(self) -> Criterion:
        """Returns the criterion, with the module's output shape recorded."""
        if not self._criterion.output_shape:
            if self.input_shape is None:
                raise ValueError(
                    "the input shape is unknown: call fit, or pass input_shape= to CNN"
                )
            self._inspect_module(torch.zeros(2, *self.input_shape))
        return self._criterion

    def _inspect_module(self, sample: Tensor) -> None:
        with use_mode(self.module, training=False), contextlib.ExitStack() as stack:
            if self._criterion.applies_sigmoid:  # Only the autograd graph shows a final sigmoid.
                stack.enter_context(torch.inference_mode(False))
                stack.enter_context(torch.enable_grad())
                if f"torch.{torch_private.DYNAMO_PACKAGE}" in sys.modules:
                    stack.enter_context(torch.compiler.set_stance("force_eager"))
            # A module that calls `squeeze()` would drop a batch axis of size 1.
            x = self._inference.preprocess(torch.cat([sample] * (2 if len(sample) == 1 else 1)))
            if self._criterion.applies_sigmoid:
                x = x.requires_grad_().clone()
            # Bypass `accelerate`, so that no graph is captured for this small batch.
            self._criterion.inspect_output(torch_private.plain_call(self.module, x))
        self._inspected_shape = tuple(sample.shape[1:])

    def _make_input_spec(self, layout: str | None = None) -> InputSpec:
        detect_signal_layout = make_signal_detector(
            self._module, self.input_shape, arrays.parse_layout(layout) or self.layout
        )
        return InputSpec(
            self.input_shape, layout, self.layout, self._preprocessing, detect_signal_layout
        )

    def _build(self, shape: tuple[int, ...]) -> None:
        """Creates the weights on the first call. Later calls validate `shape` against them."""
        expected_shape = self.input_shape or shape
        if shape != expected_shape and (
            self.layers is not None
            or (shape[0], len(shape)) != (expected_shape[0], len(expected_shape))
        ):
            kind = "images" if len(expected_shape) == 3 else "signals"
            raise DataError(
                f"the model takes {kind} of shape {expected_shape}, with the channels first, "
                f"not {shape}. A single image needs a batch axis, as in x[None]"
            )
        if self._module is None:
            assert self.layers is not None
            if all(type(layer) in layer_types.LAYER_TYPES.values() for layer in self.layers):
                limits.build_on_meta_device(self.layers, shape)
            with use_seed(self.seed % 2**64, _CPU):
                module = layer_types.build_sequential(self.layers, nn, shape)
            takes_logits = self._criterion.classifies or self._criterion.applies_sigmoid
            if takes_logits and type(module[-1]) in (nn.Softmax, nn.LogSoftmax):
                del module[-1]  # Cross-entropy applies softmax itself.
            if next(module.parameters(), None) is None:
                raise ValueError("the layers have no parameters")
            self._module = module.to(self._device)
            self._initial_weight_sum = self._sum_first_weight()
        self.input_shape = expected_shape

    def _sum_first_weight(self) -> float:
        return float(next(self.module.parameters()).detach().cpu().double().sum())

    def _has_initial_weights(self) -> bool:
        """Whether the weights are as `_build` drew them, so that they expect no input scale."""
        is_new = self.layers is not None and self.epochs_trained == 0
        return is_new and self._sum_first_weight() == self._initial_weight_sum

    def _load_examples(
        self,
        x: Any,
        y: Any,
        layout: str | None,
        batch_size: int,
        purpose: Literal["fit", "evaluate", "predict"] = "evaluate",
        classes: Sequence[Label] | None = None,
    ) -> Examples:
        """Reads and validates the data, and builds the module for its shape if necessary."""
        input_spec, preprocessing = self._make_input_spec(layout), self._preprocessing
        if purpose == "fit" and isinstance(x, Folder) and self.layers is None:
            input_spec = input_spec._replace(shape=None)  # The files keep the Folder's size.
        examples = make_examples(
            wrap_iterable_dataset(x, batch_size),
            y,
            input_spec,
            purpose != "predict",
            classes or self.classes,
            is_training=purpose == "fit",
        )
        if purpose == "evaluate" and isinstance(examples, LoaderExamples):
            examples.disable_sharding()
        if purpose != "fit" and self._module is None:
            raise ValueError("the model has no weights yet: call fit first")
        self._build(examples.shape)
        are_images = len(examples.shape) == 3
        if purpose == "fit" and are_images:
            preprocessing.learn_pixel_range(examples.measure_pixels, self.epochs_trained > 0)
            if not self._measures_normalization and self._has_initial_weights():
                preprocessing.learn_float_range(examples.sample_batches)
        sample = next(examples.sample_batches())
        if purpose == "fit":
            preprocessing.learn_input_dtype(examples.dtype, sample)
        elif are_images:
            preprocessing.check_scale(sample)
        is_first_use = not self._criterion.output_shape
        if (purpose != "predict" or is_first_use) and arrays.has_scrambled_channels(sample):
            warnings.warn(
                "the color channels appear to have been moved with reshape or view: use permute "
                "or transpose, or pass the original array in either layout",
                stacklevel=2,
            )
        # A module's output shape may follow its input's, and the targets must match it.
        if purpose == "fit" or is_first_use or examples.shape != self._inspected_shape:
            self._inspect_module(sample[:4])
        return examples

    def _infer_target_format(self, examples: Examples, layout: str | None) -> TargetFormat:
        if self.classifies:
            return TargetFormat()
        output_shape = self._criterion.output_shape
        return infer_target_format(
            examples.label_sample,
            examples.shape,
            output_shape,
            layout or self.layout,
            self._preprocessing.pixel_range,
            examples.iterate_labels,
        )

    @property
    def _inference(self) -> Inference:
        return Inference(self.module, self._preprocessing, self._criterion, self._accelerates)

    def _run_prediction(
        self, x: Any, batch_size: int, layout: str | None, postprocess: Callable[[Tensor], Tensor]
    ) -> np.ndarray:
        batch_size = require_positive_int("batch_size", batch_size)
        examples = self._load_examples(x, None, layout, batch_size, "predict")
        return self._inference.predict(examples, batch_size, postprocess)

    def _get_saved_contents(self) -> dict[str, Any]:
        preprocessing, target_format = self._preprocessing, self._criterion.target_format
        return {
            "layers": self.layers and [layer_types.to_dict(layer) for layer in self.layers],
            "module": type(self.module).__name__,
            "backbone": self.backbone,
            "input_shape": self.input_shape and list(self.input_shape),
            "layout": self.layout,
            "classes": self.classes,
            "has_misleading_indices": self._criterion.has_misleading_indices,
            "targets": target_format and target_format.to_dict(),
            "loss": self._criterion.name,
            "task": self._criterion.task,
            "preprocessing": preprocessing.to_dict(),
            "will_measure": self._measures_normalization and preprocessing.mean is None,
            "seed": self.seed,
            "epochs_trained": self.epochs_trained,
            "weights": self.module.state_dict(),
        }

    def _load_saved_contents(self, contents: dict[str, Any], path: serialization.FilePath) -> None:
        if (
            self.layers
            and contents["layers"]
            and self.layers != (saved := parse_layers(contents["layers"]))
        ):
            # The saved weights were trained with an activation on the last layer.
            self.layers, self._module = tuple(saved), None
        if contents["input_shape"] is not None:
            self._build(tuple(contents["input_shape"]))
        # Reuse the module's own dict: load_state_dict reads submodule versions from its metadata.
        weights = self.module.state_dict()
        weights.clear()
        weights.update(contents["weights"])
        try:
            self.module.load_state_dict(weights)
        except RuntimeError as error:
            message = f"the weights in {path} do not fit this model: {' '.join(str(error).split())}"
            raise serialization.ModelFileError(escape_unprintable(message)) from None
        self._criterion.classes, self.layout = contents["classes"], contents["layout"]
        self._criterion.has_misleading_indices = contents["has_misleading_indices"]
        targets = contents["targets"]
        self._criterion.target_format = targets and TargetFormat.from_dict(targets)
        allow_dark_files = self.allow_dark_files
        self._preprocessing = Preprocessing.from_dict(contents["preprocessing"])
        self.allow_dark_files |= allow_dark_files
        self._measures_normalization = contents.get("will_measure") is True
        self.seed, self.epochs_trained = contents["seed"], contents["epochs_trained"]


def remove_bounding_activation(layers: tuple[Layer, ...]) -> tuple[Layer, ...]:
    """Cross-entropy expects unbounded logits. `_build` handles a final softmax."""
    last_layer: Any = layers[-1]
    if getattr(last_layer, "activation", None) in (None, "softmax", "log_softmax"):
        return layers
    if type(last_layer) not in layer_types.LAYER_TYPES.values():
        return layers
    return (*layers[:-1], dataclasses.replace(last_layer, activation=None))


def _is_fused_sequential(module: torch.nn.Module) -> bool:
    return type(module) is nn.Sequential and all(
        map(cuda_graph.is_builtin_module, module.modules())
    )


def require_positive_int(name: str, count: int) -> int:
    """Returns `count` as a Python int, since torch and JSON reject NumPy integers."""
    if count is True or not isinstance(count, int | np.integer) or count < 1:
        raise ValueError(f"{name} must be at least 1 and an integer, not {count!r}")
    return int(count)

"""What differs between tasks: the loss, and the conversion of outputs and labels."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data import DataError, labels, masks
from ..data.adapters import Examples
from ..data.class_names import has_explicit_labels
from ..data.indexed_examples import Encoder
from ..data.labels import Label
from ..layers import Shape
from ..nn import functional
from .distributed import DistributedContext
from .outputs import extract_tensor, is_sigmoid_output, is_softmax_output
from .targets import CLASSIFICATION_HINT, TargetFormat

Loss = Callable[[Tensor, Tensor], Tensor]

LOSSES: dict[str, Loss] = {
    "cross_entropy": functional.cross_entropy,
    "binary_cross_entropy": F.binary_cross_entropy_with_logits,
    "mse": F.mse_loss,
    "mae": F.l1_loss,
    "huber": F.huber_loss,
}
CUSTOM_LOSS = "custom"  # The name under which a callable loss is saved.
_KERAS_NAMES = {
    "categorical_crossentropy": "cross_entropy",
    "sparse_categorical_crossentropy": "cross_entropy",
    "binary_crossentropy": "binary_cross_entropy",
    "mean_squared_error": "mse",
    "mean_absolute_error": "mae",
}
# "classification" has a softmax over the outputs, and "binary" a sigmoid on each output.
TASKS = ("classification", "binary", "regression")
_TASKS_BY_LOSS = {
    "cross_entropy": ("classification",),
    "binary_cross_entropy": ("binary", "regression"),
    CUSTOM_LOSS: TASKS,
}
_DEFAULT_IGNORE_INDEX = -100


def raise_missing_loss(outputs: Tensor, targets: Tensor) -> Tensor:
    raise ValueError("the model was saved with a custom loss: pass it to fastcnn.load as loss=")


def _is_any_of(loss: Loss, module_type: type, *functions: Loss) -> bool:
    return isinstance(loss, module_type) or any(loss is function for function in functions)


class Criterion:
    """Outputs are (N, outputs, *mask size), and a classifier's targets are (N, *mask size).

    Multi-label and regression targets have the outputs' shape.
    """

    def __init__(self, loss: str | Loss, task: str | None, classes: Sequence[Label] | None) -> None:
        self.name = _KERAS_NAMES.get(loss, loss) if isinstance(loss, str) else CUSTOM_LOSS
        if isinstance(loss, str) and self.name not in LOSSES:
            raise ValueError(f"unknown loss {loss!r}: pass a callable or {', '.join(LOSSES)}")
        if isinstance(loss, type) or not (isinstance(loss, str) or callable(loss)):
            raise TypeError(f"loss= must be a name, a function or a loss object, not {loss!r}")
        self.loss = function = LOSSES[self.name] if isinstance(loss, str) else loss
        self._is_nll = _is_any_of(function, torch.nn.NLLLoss, F.nll_loss)
        self._is_bce = _is_any_of(function, torch.nn.BCELoss, F.binary_cross_entropy)
        self.is_cross_entropy = self._is_nll or _is_any_of(
            function, torch.nn.CrossEntropyLoss, functional.cross_entropy, F.cross_entropy
        )
        is_binary_loss = self._is_bce or _is_any_of(
            function, torch.nn.BCEWithLogitsLoss, F.binary_cross_entropy_with_logits
        )
        is_named_binary = self.name == "binary_cross_entropy"
        self.task = task or (
            "classification" if self.is_cross_entropy or is_named_binary else "regression"
        )
        if self.task == "classification" and is_binary_loss:
            self.task = "binary"
        if self.task not in TASKS:
            raise ValueError(f"task= must be one of {', '.join(TASKS)}, not {task!r}")
        if self.task not in _TASKS_BY_LOSS.get(self.name, ("regression",)):
            raise ValueError(f"loss={loss!r} cannot be used with task={task!r}")
        self.classifies = self.task != "regression"
        self.applies_sigmoid = self.task == "binary" or is_named_binary
        ignore_index = getattr(function, "ignore_index", None)
        self.ignore_index = _DEFAULT_IGNORE_INDEX if ignore_index is None else ignore_index
        self._can_ignore_pixels = (
            self.task != "binary" or is_named_binary or ignore_index is not None
        )
        self.classes = None if classes is None else labels.parse_classes(classes)
        self.class_weights: Tensor | None = None  # Set on the copy that `fit` trains with.
        self.output_shape: tuple[int, ...] = ()  # Of one example. Set by `inspect_output`.
        self.returns_probabilities = False  # In eval mode. Set by `inspect_output`.
        self.target_format: TargetFormat | None = None  # Of a regression. Set by `fit`.
        # Whether the training data was an ImageFolder whose indices look like other class names.
        self.has_misleading_indices = False

    @property
    def is_multi_label(self) -> bool:
        return self.task == "binary" and self.output_shape[0] > 1

    @property
    def is_segmentation(self) -> bool:
        return self.classifies and len(self.output_shape) > 1

    @property
    def _masks_binary_loss(self) -> bool:
        """torch's binary cross-entropy has no `ignore_index`."""
        is_named_binary = self.name == "binary_cross_entropy"
        return is_named_binary and self.is_segmentation and not self.is_multi_label

    @property
    def class_count(self) -> int:
        return max(2, self.output_shape[0])

    def inspect_output(self, result: Any) -> None:
        """Records the shape of an eval-mode output, and whether it holds probabilities."""
        self.output_shape = tuple(self.convert_outputs(result, False).shape[1:])
        if self.task == "classification" and self.output_shape[0] < 2:
            raise ValueError(
                "cross-entropy needs one output for each of two or more classes, but the model's "
                f"output shape is {self.output_shape}: end it with Dense(number of classes), or "
                'pass loss="binary_cross_entropy" for two classes or loss="mse" for regression'
            )
        if self.classifies and self.classes is not None and len(self.classes) != self.class_count:
            raise ValueError(
                f"the model has {self.output_shape[0]} outputs but {len(self.classes)} classes"
            )
        self.returns_probabilities = self.are_probabilities(result)

    def are_probabilities(self, result: Any, autocast_dtype: torch.dtype | None = None) -> bool:
        """Whether the module has already applied the softmax or the sigmoid."""
        if self.applies_sigmoid:
            return is_sigmoid_output(extract_tensor(result), self.returns_probabilities)
        return self.classifies and is_softmax_output(extract_tensor(result), autocast_dtype)

    def convert_outputs(self, result: Any, is_probabilities: bool) -> Tensor:
        """Returns logits, or a regression's outputs, in at least float32."""
        output = extract_tensor(result)
        if output.itemsize < 4:
            output = output.float()
        # These tests come first, since an export would guard on a comparison of the batch size.
        may_lack_batch_axis = output.dim() == len(self.output_shape) and not (
            self.classifies and self.output_shape == (1,)
        )
        if may_lack_batch_axis and output.shape == self.output_shape:
            output = output.unsqueeze(0)  # The module's `squeeze()` removed a batch size of 1.
        if self.classifies and output.dim() != 2 and all(size == 1 for size in output.shape[2:]):
            output = output.flatten(1) if output.dim() > 2 else output.reshape(-1, 1)
        if not is_probabilities:
            return output
        limits = torch.finfo(output.dtype)
        logits = output.clamp_min(limits.tiny).log()
        return logits - (1 - output).clamp_min(limits.eps).log() if self.applies_sigmoid else logits

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if self.task == "classification":
            targets = targets.long()
        elif self.task == "binary" and not self.is_multi_label:
            targets = targets.unsqueeze(1)
        if self._masks_binary_loss:
            return self._compute_masked_loss(outputs, targets)
        if self.class_weights is not None:
            return self._compute_weighted_loss(outputs, targets, self.class_weights)
        if self._is_nll:
            outputs = outputs.log_softmax(1)
        elif self._is_bce and self.applies_sigmoid:
            outputs = outputs.sigmoid()
        if self.task != "classification":
            targets = targets.to(outputs.dtype)
        loss = self.loss(outputs, targets)
        return loss.mean() if loss.dim() else loss

    def _compute_masked_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        is_labelled = targets != self.ignore_index
        targets, weights = targets * is_labelled, is_labelled.to(outputs.dtype)
        if self.class_weights is not None:
            weights *= self.class_weights[targets.long()]
        loss_sum = F.binary_cross_entropy_with_logits(
            outputs, targets.to(outputs.dtype), weights, reduction="sum"
        )
        return loss_sum / is_labelled.sum().clamp_min(1)

    def _compute_weighted_loss(self, outputs: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        weights = weights.to(outputs.dtype)
        if self.task == "classification":
            smoothing = getattr(self.loss, "label_smoothing", 0.0)
            loss_sum = functional.cross_entropy(
                outputs,
                targets,
                weights,
                ignore_index=self.ignore_index,
                reduction="sum",
                label_smoothing=smoothing,
            )
            # torch's mean has NaN gradients for a batch whose classes all have a weight of 0.
            weight_sum = self._get_target_weights(targets, weights).sum()
            return loss_sum / torch.where(weight_sum > 0, weight_sum, 1)
        options: dict[str, Any]
        if self.is_multi_label:
            options = {"pos_weight": weights.view(-1, *[1] * (outputs.dim() - 2))}
        else:
            options = {"weight": weights[targets.long()]}
        return F.binary_cross_entropy_with_logits(outputs, targets.to(outputs.dtype), **options)

    def get_example_weights(self, targets: Tensor) -> Tensor | None:
        """Returns each example's share of the mean loss's divisor, or None if all are equal."""
        if not (self.is_cross_entropy or self._masks_binary_loss):
            return None
        weights = self.class_weights if self.is_cross_entropy else None
        if weights is None:
            weights = getattr(self.loss, "weight", None)
        if weights is None and not self.is_segmentation:
            return None
        return self._get_target_weights(targets, weights).reshape(len(targets), -1).sum(1).float()

    def _get_target_weights(self, targets: Tensor, class_weights: Tensor | None) -> Tensor:
        is_labelled: Tensor = targets != self.ignore_index
        if class_weights is None:
            return is_labelled
        return class_weights[(targets * is_labelled).long()] * is_labelled

    def predict_indices(self, outputs: Tensor) -> Tensor:
        """Returns class indices in the targets' shape: 0 or 1 for each label of a multi-label."""
        if self.task == "classification":
            # Along a strided axis, torch's `max` is several times faster than its `argmax`.
            return outputs.max(1).indices if self.is_segmentation else outputs.argmax(1)
        return (outputs > 0).long() if self.is_multi_label else (outputs[:, 0] > 0).long()

    def predict_probabilities(self, outputs: Tensor) -> Tensor:
        if self.task == "classification":
            return outputs.softmax(1)
        return (outputs if self.is_multi_label else torch.cat([-outputs, outputs], 1)).sigmoid()

    def predict_values(self, outputs: Tensor) -> Tensor:
        """Returns a regression's outputs on the scale and in the layout of its training targets."""
        values = outputs.sigmoid() if self.applies_sigmoid else outputs
        return (self.target_format or TargetFormat()).decode(values)

    def count_correct(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Returns the number of correct predictions, and the number of predictions."""
        if not self.classifies:
            return outputs.new_zeros(2, dtype=torch.int64)
        is_correct = self.predict_indices(outputs) == targets
        is_valid = torch.ones_like(is_correct)
        if self.is_segmentation and not self.is_multi_label:
            is_valid = targets != self.ignore_index
        return torch.stack([(is_correct & is_valid).sum(), is_valid.sum()])

    def resolve_classes(
        self,
        iterate_labels: Callable[[], Iterable[np.ndarray]],
        shard_context: DistributedContext | None = None,
    ) -> list[Label] | None:
        """Returns the model's classes. If it has none yet, they are inferred from the labels."""
        if self.classes is not None or not self.classifies:
            return self.classes
        if self.is_multi_label:
            return list(range(self.class_count))
        batches = iterate_labels()
        if self.is_segmentation:
            batches = (masks.find_mask_labels(batch, self.output_shape) for batch in batches)
        values = np.concatenate(list(batches))
        if shard_context is not None:
            values = np.concatenate(shard_context.all_gather(values))
        if self.is_segmentation:
            return masks.find_mask_classes(values, self.class_count, self.ignore_index)
        return labels.find_classes(values, self.class_count, self.task == "binary")

    def make_encoder(
        self,
        examples: Examples,
        classes: Sequence[Label] | None,
        target_format: TargetFormat,
        layout: str | None,
    ) -> Encoder:
        """Returns the function that converts the labels of `examples` to the loss's targets."""
        shape = self.output_shape
        if classes is None or not self.classifies:
            return functools.partial(self._encode_regression_targets, target_format, shape, layout)
        if self.is_segmentation:
            masks.check_mask_size(examples.label_sample.shape, shape)
        if self.is_multi_label:
            return lambda values: masks.encode_multi_labels(values, shape)
        if self.is_segmentation:
            return functools.partial(self._encode_masks, shape, classes)
        self._require_unambiguous_labels(examples, classes)
        return functools.partial(labels.encode_labels, classes=classes)

    def _encode_masks(
        self, output_shape: Shape, classes: Sequence[Label], values: np.ndarray
    ) -> Tensor:
        targets = masks.encode_masks(values, output_shape, classes, self.ignore_index)
        if not self._can_ignore_pixels and (targets == self.ignore_index).any():
            raise DataError(
                f"the masks have unlabelled pixels ({self.ignore_index}), but this loss has no "
                'ignore_index to skip them: pass loss="binary_cross_entropy"'
            )
        return targets

    def _require_unambiguous_labels(self, examples: Examples, classes: Sequence[Label]) -> None:
        """Labels match classes by name, which is wrong for class indices if names are numeric."""
        are_numbers = labels.are_numbers(examples.label_sample)
        if are_numbers and labels.has_misleading_indices(classes):
            is_explicit = examples.dataset is None or has_explicit_labels(examples.dataset)
            if self.has_misleading_indices or not is_explicit:
                all_labels = np.concatenate(list(examples.iterate_labels()))
                labels.require_unambiguous_numbers(all_labels, classes)
        elif (
            self.has_misleading_indices
            and not isinstance(classes[0], str)
            and examples.label_sample.dtype.kind == "U"
        ):
            raise DataError(
                "the labels are class names, but the model was trained on the integer labels of a "
                "wrapped ImageFolder, which may be class indices. Wrap this data in the same way"
            )

    def _encode_regression_targets(
        self,
        target_format: TargetFormat,
        output_shape: Shape,
        layout: str | None,
        values: np.ndarray,
    ) -> Tensor:
        targets = target_format.encode(values, output_shape, layout)
        shape = (len(values), *output_shape)
        if targets.shape != shape and (
            self.name != CUSTOM_LOSS or (values.size == len(values) and (values % 1 == 0).all())
        ):
            raise DataError(
                f"the outputs have shape {shape}, but the targets have shape {values.shape}: this "
                f"loss needs one target for each output, as in one-hot rows; {CLASSIFICATION_HINT}"
            )
        if self.applies_sigmoid and not 0 <= targets.min() <= targets.max() <= 1:
            raise DataError(
                "binary cross-entropy needs targets from 0 to 1, but they run from "
                f"{targets.min():g} to {targets.max():g}"
            )
        return targets

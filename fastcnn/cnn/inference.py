"""Runs a net over many examples, for `evaluate`, `predict` and validation."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import capture, torch_private
from ..data import DataError
from ..data.adapters import Examples
from ..data.labels import Label
from ..data.preprocessing import Preprocessing
from .accumulator import EvaluationAccumulator
from .contexts import use_mode
from .criterion import Criterion
from .cuda_graph import is_builtin_module
from .distributed import DistributedContext
from .report import Report
from .user_metrics import UserMetrics

# A snapshot saves a fixed time on each batch, and costs a copy of the module and a new plan. Unless
# the module is a Sequential of layers, it also costs a graph capture.
MIN_BATCHES_TO_FREEZE = 64
MIN_BATCHES_TO_FREEZE_AND_CAPTURE = 1024


def _should_freeze(module: torch.nn.Module, batch_count: int) -> bool:
    """Hooks and the user's own `forward` may have side effects, which a copy would hide."""
    if batch_count < MIN_BATCHES_TO_FREEZE or torch_private.has_global_module_hooks():
        return False
    may_capture = batch_count >= MIN_BATCHES_TO_FREEZE_AND_CAPTURE
    return all(
        torch_private.is_plain_call(part)
        and (
            is_builtin_module(part)
            or (may_capture and type(part).__module__.startswith(("timm.", "torchvision.")))
        )
        for part in module.modules()
    )


class Inference(NamedTuple):
    module: torch.nn.Module
    preprocessing: Preprocessing
    criterion: Criterion
    may_freeze: bool

    def preprocess(self, batch: Tensor) -> Tensor:
        weight = next(self.module.parameters())
        return self.preprocessing(batch.to(weight.device), weight.dtype)

    def _iterate_outputs(
        self, examples: Examples, batch_size: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        module, criterion = self.module, self.criterion
        if self.may_freeze and _should_freeze(module, examples.count_batches(batch_size) or 0):
            module = capture.freeze(module)  # For this pass only, so it is never stale.
        for batch in examples.iterate_batches(batch_size):
            images, targets = examples.load_batch(*batch)
            result = module(self.preprocess(images))
            yield criterion.convert_outputs(result, criterion.returns_probabilities), targets

    def evaluate(
        self,
        examples: Examples,
        batch_size: int,
        metrics: dict[str, Any],
        shard_context: DistributedContext | None = None,
        classes: list[Label] | None = None,
    ) -> Report:
        """With `shard_context`, this is a collective call over the examples of all ranks.

        Without `classes` it skips the confusion matrix, whose size is quadratic in their number.
        """
        criterion, device = self.criterion, next(self.module.parameters()).device
        if isinstance(criterion.loss, torch.nn.Module):
            criterion.loss.to(device)
        user_metrics = UserMetrics(metrics, criterion, device, shard_context is not None)
        accumulator, counts = EvaluationAccumulator(criterion, user_metrics, shard_context), None
        if classes is not None:
            shape = (2, 2) if criterion.is_multi_label else (len(classes),)
            accumulator.confusion_counts = torch.zeros(len(classes), *shape, dtype=torch.int64)
            counts = accumulator.confusion_counts.numpy()
        with use_mode(self.module, training=False):
            for outputs, targets in self._iterate_outputs(examples, batch_size):
                accumulator.add_batch(outputs, targets.to(device))
            score = accumulator.compute_score()
        return Report(score, user_metrics.compute(), classes, counts, criterion.is_segmentation)

    def predict(
        self, examples: Examples, batch_size: int, postprocess: Callable[[Tensor], Tensor]
    ) -> np.ndarray:
        # One growing buffer: a tensor kept from each batch would fragment the heap.
        buffer, example_count, result_shapes = bytearray(), 0, set()
        with use_mode(self.module, training=False):
            for outputs, _ in self._iterate_outputs(examples, batch_size):
                if len(nan_indices := outputs.isnan().nonzero()):
                    raise DataError(
                        f"the output is NaN for image {example_count + int(nan_indices[0, 0])}: "
                        "its pixels or the model's weights are not finite"
                    )
                batch_result = postprocess(outputs).cpu().numpy()
                result_shapes.add(batch_result.shape[1:])
                if len(result_shapes) > 1:
                    raise DataError(
                        f"the results have the shapes {sorted(result_shapes)}, so they do not form "
                        "one array: predict each image size separately"
                    )
                buffer += batch_result.tobytes()
                example_count += len(batch_result)
        return np.frombuffer(buffer, batch_result.dtype).reshape(
            example_count, *batch_result.shape[1:]
        )

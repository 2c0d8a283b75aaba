"""Accumulates the loss, the accuracy and the metrics of a pass over the data."""

import math

import torch
from torch import Tensor

from .criterion import Criterion
from .distributed import DistributedContext
from .metrics import Score
from .user_metrics import UserMetrics


class MetricAccumulator:
    """Queues each step's tensors and reduces them in bulk, so a step never waits for the GPU."""

    MAX_QUEUED_ELEMENTS = 1 << 18

    def __init__(
        self, criterion: Criterion, metrics: UserMetrics, distributed: DistributedContext | None
    ) -> None:
        """With `distributed`, the results are collective calls over the examples of all ranks."""
        self.metrics, self._criterion, self._distributed = metrics, criterion, distributed
        self._queue: list[tuple[Tensor, ...]] = []
        self._queued_elements = 0
        # The weighted sum of losses, the sum of weights, and the correct and total predictions.
        self._sums = torch.zeros(4, dtype=torch.float64)

    def add(self, outputs: Tensor, targets: Tensor, mean_loss: Tensor) -> None:
        self._enqueue(outputs, targets, mean_loss.expand(len(targets)))

    def compute_score(self) -> Score:
        self._flush_queue()
        distributed = self._distributed
        totals = distributed.all_reduce_sum(self._sums) if distributed else self._sums.tolist()
        loss, accuracy = (a / b if b else math.nan for a, b in (totals[:2], totals[2:]))
        return Score(loss, accuracy if self._criterion.classifies else None)

    def _enqueue(self, *tensors: Tensor) -> None:
        if self._queue and any(
            new.shape[1:] != old.shape[1:] for new, old in zip(tensors, self._queue[0], strict=True)
        ):
            self._flush_queue()
        self._queue.append(tensors)
        self._queued_elements += tensors[0].numel()
        if self._queued_elements >= self.MAX_QUEUED_ELEMENTS:
            self._flush_queue()

    def _flush_queue(self) -> None:
        steps, self._queue, self._queued_elements = self._queue, [], 0
        if steps:
            columns = zip(*steps, strict=True)
            self._reduce(*(torch.cat(parts) if len(steps) > 1 else parts[0] for parts in columns))

    def _reduce(self, outputs: Tensor, targets: Tensor, losses: Tensor) -> None:
        weights = self._criterion.get_example_weights(targets)
        weights = torch.ones_like(losses) if weights is None else weights
        # The mean loss of a batch whose weights are all 0 is NaN.
        loss_sum = torch.where(weights > 0, losses.double() * weights, 0).sum()
        counts = self._criterion.count_correct(outputs, targets)
        sums = torch.stack([loss_sum, weights.double().sum(), *counts.double()])
        self._sums = self._sums.to(sums.device) + sums
        self.metrics.update(outputs, targets)


class EvaluationAccumulator(MetricAccumulator):
    """Computes the loss on all outputs at once if they fit, since it need not be a mean."""

    MAX_QUEUED_ELEMENTS = 1 << 26

    # Set it to a zero tensor to count each pair of a target and a prediction.
    confusion_counts: Tensor | None = None

    def add_batch(self, outputs: Tensor, targets: Tensor) -> None:
        self._enqueue(outputs, targets)

    def compute_score(self) -> Score:
        if self._distributed is not None and not self._criterion.is_segmentation:
            self._share_loss(self._distributed)
        return super().compute_score()

    def _share_loss(self, distributed: DistributedContext) -> None:
        """Gives the queued examples the loss over the queues of all ranks."""
        columns = zip(*self._queue, strict=True)
        local = [torch.cat(parts) for parts in columns]
        shards = [s for s in distributed.all_gather([tensor.cpu() for tensor in local]) if s]
        if local:
            merged = (torch.cat(parts).to(local[0].device) for parts in zip(*shards, strict=True))
            self._queue = [(*local, self._criterion(*merged).expand(len(local[0])))]

    def _reduce(self, outputs: Tensor, targets: Tensor, losses: Tensor | None = None) -> None:
        criterion = self._criterion
        if losses is None:
            losses = criterion(outputs, targets).expand(len(targets))
        super()._reduce(outputs, targets, losses)
        if (counts := self.confusion_counts) is None:
            return
        # A multi-label task has a 2x2 matrix for each label.
        cells = targets.long() * counts.shape[-1] + criterion.predict_indices(outputs)
        if criterion.is_multi_label:
            cells = cells.movedim(1, -1) + 4 * torch.arange(len(counts), device=cells.device)
        elif criterion.is_segmentation:
            cells = cells[targets != criterion.ignore_index]
        counts += cells.flatten().bincount(minlength=counts.numel()).view_as(counts).cpu()

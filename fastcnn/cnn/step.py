"""One training step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends import gpu
from .criterion import CUSTOM_LOSS, Criterion
from .distributed import Batch, DistributedContext


class StepResult(NamedTuple):
    loss: Tensor
    outputs: Tensor


def get_autocast_dtype(choice: bool | str, device: torch.device) -> torch.dtype | None:
    lacks_bfloat16 = device.type == "cuda" and not gpu.supports_bfloat16(device)
    default = torch.float16 if lacks_bfloat16 else torch.bfloat16
    dtypes: dict[object, torch.dtype | None] = {False: None, True: default}
    dtypes |= {"bfloat16": torch.bfloat16, "float16": torch.float16}
    if choice not in dtypes:
        raise ValueError(
            f'mixed_precision must be True, False, "bfloat16" or "float16", not {choice!r}'
        )
    return dtypes[choice]


@dataclass
class TrainStep:
    """Runs the forward pass, the backward pass and the optimizer on one batch."""

    module: torch.nn.Module
    prepare: Callable[[Tensor, Tensor], Batch]  # Normalizes and augments a raw batch.
    criterion: Criterion
    optimizer: torch.optim.Optimizer
    precision: torch.dtype | None
    scaler: torch.amp.GradScaler  # Enabled for float16 only.
    distributed: DistributedContext
    max_grad_norm: float | None = None
    # Set by the first step, since a module may apply softmax in only one of train and eval mode.
    returns_probabilities: bool | None = None

    def __call__(self, batch: Tensor, targets: Tensor, weight: float = 1.0) -> StepResult:
        x, targets = self.prepare(batch, targets)
        if isinstance(self.optimizer, torch.optim.LBFGS):
            return self._step_with_closure(x, targets, weight)
        result = self._compute_gradients(x, targets, weight)
        if self.max_grad_norm is not None:
            self.scaler.unscale_(self.optimizer)
            parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
            torch.nn.utils.clip_grad_norm_(parameters, self.max_grad_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return result

    def _compute_gradients(self, x: Tensor, targets: Tensor, weight: float) -> StepResult:
        self.optimizer.zero_grad()
        if self.precision is None:
            result = self.module(x)
        else:
            with torch.autocast(x.device.type, self.precision, cache_enabled=False):
                result = self.module(x)
        if self.returns_probabilities is None:
            self.returns_probabilities = self.criterion.are_probabilities(result, self.precision)
        outputs = self.criterion.convert_outputs(result, self.returns_probabilities)
        if self.distributed.world_size == 1:
            loss = self.criterion(outputs, targets)
        else:
            loss, weight = self._compute_distributed_loss(outputs, targets, weight)
        self.scaler.scale(loss if weight == 1 else loss * weight).backward()
        return StepResult(loss.detach(), outputs.detach())

    def _compute_distributed_loss(
        self, outputs: Tensor, targets: Tensor, weight: float
    ) -> tuple[Tensor, float]:
        """Returns a loss and the factor with which DDP's mean gives the global batch's gradient."""
        criterion, distributed = self.criterion, self.distributed
        if criterion.classifies and criterion.name == CUSTOM_LOSS:
            # It need not be the mean of the ranks' losses. Each rank has a summand of its gradient.
            rows = slice(None if weight else 0)
            batch = distributed.gather_batch(outputs[rows], targets[rows])
            return criterion(*batch), distributed.world_size
        if (example_weights := criterion.get_example_weights(targets)) is not None:
            divisor = example_weights.sum().reshape(1) * (weight > 0)
            weight = float(divisor) * distributed.world_size
            weight /= distributed.all_reduce_sum(divisor)[0] or 1
        return criterion(outputs, targets), weight

    def _step_with_closure(self, x: Tensor, targets: Tensor, weight: float) -> StepResult:
        """Runs an optimizer such as LBFGS, which evaluates the loss several times per step."""
        results = []

        def closure() -> float:
            results.append(self._compute_gradients(x, targets, weight))
            # All ranks must see the same loss, or their line searches diverge.
            (loss_sum,) = self.distributed.all_reduce_sum(results[-1].loss.reshape(1) * weight)
            return loss_sum / self.distributed.world_size

        self.optimizer.step(closure)
        return results[0]

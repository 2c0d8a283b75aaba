"""The training loop."""

import copy
import functools
import itertools
import math
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import lr_scheduler

from .. import torch_private
from ..data.adapters import Examples
from ..data.generators import Generator, derive_seed, get_generator_state, set_generator_state
from ..data.loaders import LoaderExamples
from . import checkpoint, progress
from .accumulator import MetricAccumulator
from .batch_transform import BatchTransform
from .contexts import defer_interrupt, iterate_with_seed, use_mode, use_seed
from .cuda_graph import GraphedTrainStep
from .distributed import Batch, DistributedContext, LocalBatch
from .metrics import Epoch, History, Score
from .report import Report
from .step import TrainStep
from .user_metrics import UserMetrics


def _merge_small_batches(batches: Iterator[Batch], min_size: int) -> Iterator[Batch]:
    """Appends a batch smaller than `min_size` to the previous one. Batch norm needs 2 examples."""
    pending_keys, pending_targets = next(batches)
    for keys, targets in batches:
        if len(keys) < min_size <= len(pending_keys):
            keys, targets = torch.cat([pending_keys, keys]), torch.cat([pending_targets, targets])
        else:
            yield pending_keys, pending_targets
        pending_keys, pending_targets = keys, targets
    yield pending_keys, pending_targets


@dataclass
class Trainer:
    """Runs one `fit` call. Each epoch is seeded from `seed` and its index, so resuming is exact."""

    module: torch.nn.Module
    step: TrainStep
    prepare: BatchTransform | None  # Replaces the step's, if the scores need its targets.
    examples: Examples
    is_sharded: bool  # Whether each rank holds different examples.
    validation_source: str  # Describes the validation data, to detect a change on resume.
    validate: Callable[[], Report] | None
    metrics: dict[str, Any]
    user_generators: dict[str, Generator]  # Those that the arguments of `fit` hold.
    distributed: DistributedContext
    device: torch.device
    seed: int
    first_epoch: int  # The number of epochs that the model was trained for before this call.
    batch_size: int
    shuffle: bool
    scheduler: lr_scheduler.LRScheduler | None
    scheduler_interval: str | None
    patience: int | None
    use_cuda_graph: bool
    verbose: bool
    history: History = field(default_factory=History)
    best_weights: dict[str, Tensor] | None = None

    def __post_init__(self) -> None:
        is_cyclic = isinstance(self.scheduler, lr_scheduler.OneCycleLR | lr_scheduler.CyclicLR)
        self.scheduler_interval = self.scheduler_interval or ("batch" if is_cyclic else "epoch")
        if self.scheduler_interval not in ("batch", "epoch"):
            raise ValueError(
                f'scheduler_interval must be "batch" or "epoch", not {self.scheduler_interval!r}'
            )
        self.verbose = self.verbose and self.distributed.is_main_process
        self._local_batch_size = self.batch_size
        if self.is_sharded:
            self._local_batch_size = math.ceil(self.batch_size / self.distributed.world_size)
        step_counts = self.distributed.all_gather(
            self.examples.count_batches(self._local_batch_size)
        )
        self._step_count = max(count or 0 for count in step_counts) or None

    # The two snapshots are first read by `state_dict`, which `fit` calls before the first step.
    @functools.cached_property
    def _initial_groups(self) -> list[checkpoint.Settings]:
        return checkpoint.get_group_settings(self.step.optimizer)

    @functools.cached_property
    def _initial_scheduler(self) -> checkpoint.Settings | None:
        if self.scheduler is None:
            return None
        return checkpoint.get_scheduler_settings(self.scheduler.state_dict())

    def run(self, epochs: int, after_epoch: Callable[[], bool]) -> History:
        """Trains until the history has `epochs` entries, or until `after_epoch` returns True."""
        graphed_step = GraphedTrainStep(self.step, self.device) if self.use_cuda_graph else None
        try:
            while len(self.history) < epochs and not self._should_stop_early():
                label = f"epoch {len(self.history) + 1:{len(str(epochs))}}/{epochs}"
                self._finish_epoch(self._run_epoch(label, graphed_step), label)
                if self.distributed.broadcast(after_epoch()):
                    break
        except KeyboardInterrupt:
            if self.distributed.world_size > 1:
                raise
            self.history.interrupted = True
            if self.verbose:
                print(f"Interrupted after {len(self.history)} complete epochs.", flush=True)
        finally:
            self.step.optimizer.zero_grad()
        self.history.replayed_steps = graphed_step.replay_count if graphed_step else 0
        if self.best_weights is not None:
            self.module.load_state_dict(self.best_weights)
        return self.history

    def _run_epoch(self, label: str, graphed_step: GraphedTrainStep | None) -> Epoch:
        epoch_index = self.first_epoch + len(self.history)
        lr, start = float(self.step.optimizer.param_groups[0]["lr"]), time.perf_counter()
        with use_seed(derive_seed(self.seed, epoch_index, 1 + self.distributed.rank), self.device):
            accumulator = self._train_epoch(epoch_index, label, graphed_step)
            train_score, metrics = accumulator.compute_score(), accumulator.metrics.compute()
            seconds = time.perf_counter() - start
            self.distributed.broadcast_buffers(self.module)
            report = self.distributed.broadcast(self.validate()) if self.validate else None
        if report is not None:
            metrics |= {f"val_{name}": value for name, value in report.metrics.items()}
        return Epoch(train_score, report.score if report else None, seconds, lr, metrics)

    def _train_epoch(
        self, epoch_index: int, label: str, graphed_step: GraphedTrainStep | None
    ) -> MetricAccumulator:
        examples, device, criterion = self.examples, self.device, self.step.criterion
        metrics = UserMetrics(self.metrics, criterion, device, is_sharded=True)
        accumulator = MetricAccumulator(criterion, metrics, self.distributed)
        scheduler = self.scheduler if self.scheduler_interval == "batch" else None
        with (
            use_mode(self.module, training=True),
            progress.show_progress_bar(label, self._step_count, self.verbose) as advance,
            defer_interrupt() as check_interrupt,
        ):
            if graphed_step:
                graphed_step.refresh()
            for keys, targets, weight in self._iterate_batches(epoch_index):
                x, targets = examples.load_batch(keys, targets)
                x, targets = x.to(device), targets.to(device)
                if self.prepare is not None:
                    x, targets = self.prepare(x, targets)
                loss, outputs = (
                    graphed_step(x, targets) if graphed_step else self.step(x, targets, weight)
                )
                if weight:
                    accumulator.add(outputs, targets, loss)
                if scheduler:
                    scheduler.step()
                    if graphed_step:
                        graphed_step.refresh()
                advance()
                check_interrupt()
        return accumulator

    def _iterate_batches(self, epoch_index: int) -> Iterator[LocalBatch]:
        examples, distributed = self.examples, self.distributed
        order = torch.Generator().manual_seed(derive_seed(self.seed, epoch_index, 0))
        if isinstance(examples, LoaderExamples):
            examples.set_epoch(epoch_index)
        batches = examples.iterate_batches(self._local_batch_size, order if self.shuffle else None)
        if isinstance(examples, LoaderExamples) and distributed.world_size > 1:
            if not self.is_sharded:
                batches = distributed.broadcast_batches(batches)
            elif not examples.distributed_samplers:
                # The ranks may slice one random permutation, which needs the same seed on all.
                batches = iterate_with_seed(batches, derive_seed(self.seed, epoch_index, 0, 1))
        if any(isinstance(part, torch_private.BatchNorm) for part in self.module.modules()):
            batches = _merge_small_batches(
                batches, 2 if self.is_sharded else 2 * distributed.world_size
            )
        if self.is_sharded:
            return distributed.synchronize_shards(batches)
        return itertools.starmap(distributed.split_batch, batches)

    def _finish_epoch(self, epoch: Epoch, label: str) -> None:
        self.history.append(epoch)
        if self.verbose:
            print(f"{label}  {epoch}", flush=True)
        if not math.isfinite(epoch.train.loss):
            warnings.warn(
                f"the loss is not finite ({epoch.train.loss}): lower lr, or check the data for NaN",
                stacklevel=2,
            )
        if self.patience is not None and self._count_epochs_since_best() == 0:
            self.best_weights = copy.deepcopy(self.module.state_dict())
        if isinstance(self.scheduler, lr_scheduler.ReduceLROnPlateau):
            self.scheduler.step(epoch.monitored_loss)
        elif self.scheduler and self.scheduler_interval == "epoch":
            self.scheduler.step()

    def _count_epochs_since_best(self) -> int:
        losses = [
            math.inf if math.isnan(epoch.monitored_loss) else epoch.monitored_loss
            for epoch in self.history
        ]
        return len(losses) - 1 - losses.index(min(losses)) if losses else 0

    def _should_stop_early(self) -> bool:
        return self.patience is not None and self._count_epochs_since_best() >= self.patience

    def _get_fixed_settings(self) -> dict[str, object]:
        """Returns the settings that must not change on resume. The keys are saved in files."""
        settings: dict[str, object] = {
            "batch_size": self.batch_size,
            "steps an epoch": self._step_count,
            "shuffle": self.shuffle,
            "optimizer": type(self.step.optimizer).__name__,
            "scheduler": type(self.scheduler).__name__,
            "mixed_precision": str(self.step.precision),
            "early stopping": self.patience is not None,
        }
        if self.scheduler:
            settings["scheduler_interval"] = self.scheduler_interval
        if self.patience is not None or isinstance(self.scheduler, lr_scheduler.ReduceLROnPlateau):
            # Both compare new losses with those in the checkpoint.
            settings |= {"loss": self.step.criterion.name, "validation": self.validation_source}
            if self.validate is None:
                settings["class_weight"] = checkpoint.to_python(self.step.criterion.class_weights)
        return settings

    def _get_loss_state(self) -> dict[str, Any]:
        """Returns the learned parameters of a loss module, such as class centers."""
        loss = self.step.criterion.loss
        return dict(loss.named_parameters()) if isinstance(loss, torch.nn.Module) else {}

    def _list_generators(self) -> list[torch.Generator]:
        return self.examples.list_generators() if isinstance(self.examples, LoaderExamples) else []

    def state_dict(self) -> dict[str, Any]:
        """A collective call, since each rank has its own DataLoader generators."""
        generator_states = [generator.get_state() for generator in self._list_generators()]
        return {
            "settings": self._get_fixed_settings(),
            "history": list(self.history),
            "optimizer": self.step.optimizer.state_dict(),
            "scheduler": self.scheduler and self.scheduler.state_dict(),
            "initial_groups": self._initial_groups,
            "initial_scheduler": self._initial_scheduler,
            "generators": self.distributed.all_gather(generator_states),
            "user_generators": self.distributed.all_gather(
                {path: get_generator_state(each) for path, each in self.user_generators.items()}
            ),
            "scaler": self.step.scaler.state_dict(),
            "best_weights": self.best_weights,
            "loss_state": self._get_loss_state(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, value in self._get_fixed_settings().items():
            checkpoint.require_unchanged(name, state["settings"].get(name, value), value)
        self.history += (
            Epoch(Score(*train), validation and Score(*validation), *others)
            for train, validation, *others in state["history"]
        )
        self.first_epoch -= len(self.history)
        is_scheduler_ahead = (
            isinstance(self.scheduler, lr_scheduler.ReduceLROnPlateau)
            and self.scheduler.last_epoch > state["scheduler"]["last_epoch"]
        )
        self._initial_groups = checkpoint.load_optimizer(
            self.step.optimizer, state["optimizer"], state["initial_groups"], is_scheduler_ahead
        )
        if self.scheduler:
            self._initial_scheduler = checkpoint.load_scheduler(
                self.scheduler, state["scheduler"], state["initial_scheduler"]
            )
        checkpoint.load_state(self.step.scaler, state["scaler"], "scaler")
        if self.distributed.rank < len(state["generators"]):
            states = state["generators"][self.distributed.rank]
            for generator, generator_state in zip(self._list_generators(), states, strict=False):
                generator.set_state(generator_state)
        for saved_states in state["user_generators"][self.distributed.rank :][:1]:
            for path in saved_states.keys() & self.user_generators.keys():
                set_generator_state(self.user_generators[path], saved_states[path])
        self.best_weights = state["best_weights"]
        with torch.no_grad():
            for name, parameter in self._get_loss_state().items():
                parameter.copy_(state.get("loss_state", {}).get(name, parameter))

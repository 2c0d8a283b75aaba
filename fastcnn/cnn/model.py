"""`CNN`, which adds training to `Predictor`, and `load`."""

import copy
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from .. import keras_names
from ..data import Augment, arrays, labels
from ..data.adapters import Examples
from ..data.class_names import contains_misleading_indices
from ..data.generators import derive_seed, find_generators
from ..data.indexed_examples import Encoder, IndexedExamples
from ..data.names import escape_unprintable
from ..data.preprocessing import Preprocessing
from ..layers import parse_layers
from . import class_weights, cuda_graph, optimizers, serialization, sharding
from .backbones import build_backbone
from .batch_transform import make_batch_transform
from .checkpoint import require_unchanged
from .contexts import use_seed
from .criterion import CUSTOM_LOSS, Criterion, Loss, raise_missing_loss
from .distributed import DistributedContext
from .metrics import History
from .predictor import Device, Predictor, remove_bounding_activation, require_positive_int
from .report import Report
from .step import TrainStep, get_autocast_dtype
from .training import Trainer
from .user_metrics import parse_metrics

Callback = Callable[["CNN", History], object]

_NORMALIZATION_BATCH_COUNT = 64


class _TrainingData(NamedTuple):
    train: Examples
    is_train_sharded: bool
    validation: Examples | None
    is_validation_sharded: bool
    encode_labels: Encoder


class CNN(Predictor):
    """A list of `fastcnn.layers`, or any module, to fit, evaluate, predict with and save.

    `loss` is "cross_entropy", "binary_cross_entropy", "mse", "mae", "huber" or a callable of
    outputs and targets. Any callable but torch's cross-entropies gives regression, unless `task` is
    "classification" (a softmax over the outputs) or "binary" (a sigmoid on each).
    `normalize` is (mean, std) on the 0-to-1 scale, or True to measure them on the training images.
    `seed` determines the initial weights and all of training. By default it is drawn from torch's
    global generator.
    """

    optimizer: torch.optim.Optimizer | None = None  # The optimizer of the latest `fit` call.

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> object:
            raise keras_names.make_attribute_error("CNN", name, keras_names.METHODS)

    @keras_names.reject_fit_arguments
    def fit(
        self,
        x: Any,
        y: Any = None,
        *,
        epochs: int = 1,
        batch_size: int = 64,
        optimizer: optimizers.OptimizerChoice = "adam",
        lr: float | None = None,
        momentum: float | None = None,
        weight_decay: float | None = None,
        clip_grad_norm: float | None = None,
        class_weight: class_weights.ClassWeight = None,
        metrics: Any = None,
        scheduler: optimizers.SchedulerChoice = None,
        scheduler_interval: str | None = None,
        validation: Any = None,
        early_stopping: int | None = None,
        callbacks: Callback | Sequence[Callback] | None = None,
        augment: Callable[..., Any] | None = None,
        shuffle: bool = True,
        mixed_precision: bool | str = False,
        checkpoint: serialization.FilePath | None = None,
        resume: bool = False,
        graph: bool = True,
        layout: str | None = None,
        verbose: bool = True,
    ) -> History:
        """Trains on arrays and labels, a class directory, a Dataset or a DataLoader.

        `class_weight` is a dict by label, or "balanced". `metrics` are torchmetrics objects.
        `validation` is data of those kinds, an (x, y) pair, or a fraction of each class.
        `early_stopping` is the patience in epochs. The best weights are restored at the end.
        Each callback is called with (model, history) after each epoch, and returns True to stop.
        `checkpoint` is written after each epoch, and `resume` continues from it if it exists.
        """
        epochs = require_positive_int("epochs", epochs)
        batch_size = require_positive_int("batch_size", batch_size)
        if early_stopping is not None:
            early_stopping = require_positive_int("early_stopping", early_stopping)
        callback_list = [callbacks] if callable(callbacks) else list(callbacks or ())
        if not all(map(_is_function, callback_list)):
            raise TypeError(f"callbacks= must be functions of (model, history), not {callbacks!r}")
        if augment is not None and not _is_function(augment):
            raise TypeError(
                f"augment= must be data.Augment(...) or a function of a batch, not {augment!r}"
            )
        if clip_grad_norm is not None and not (
            _is_number(clip_grad_norm) and 0 < clip_grad_norm < math.inf
        ):
            raise ValueError(f"clip_grad_norm must be a number above 0, not {clip_grad_norm!r}")
        class_weights.check_class_weight(class_weight, self._criterion)
        metrics = parse_metrics(metrics)
        precision = get_autocast_dtype(mixed_precision, self.device)
        distributed = DistributedContext(self.device)
        # Only rank 0 accesses the checkpoint, since the ranks may not share a file system.
        contents = distributed.run_on_main_process(
            lambda: self._read_checkpoint(checkpoint, resume)
        )
        if contents is not None:
            self._load_saved_contents(contents, checkpoint or "the checkpoint")
        self.seed, self.epochs_trained = distributed.broadcast((self.seed, self.epochs_trained))
        saves_checkpoints = distributed.broadcast(checkpoint is not None)
        with use_seed(derive_seed(self.seed), self.device):  # A Dataset may use random numbers.
            data = self._prepare_training_data(x, y, validation, layout, batch_size, distributed)
            criterion = self._make_training_criterion(class_weight, data, distributed)
        module, device = self.module, self.device
        supports_cuda_graph = (
            self.layers is not None
            and distributed.world_size == 1
            and cuda_graph.CudaGraphCapture.supports_device(device)
        )
        resolved_optimizer = optimizers.resolve_optimizer(
            optimizer,
            module,
            supports_cuda_graph,
            lr=lr,
            momentum=momentum,
            weight_decay=weight_decay,
        )
        if clip_grad_norm is not None and isinstance(resolved_optimizer, torch.optim.LBFGS):
            raise ValueError(
                "clip_grad_norm cannot be used with LBFGS, which needs exact gradients"
            )
        if isinstance(criterion.loss, torch.nn.Module):
            criterion.loss.to(device)
        scaler = torch.amp.GradScaler(device.type, enabled=precision == torch.float16)
        normalize = functools.partial(self._preprocessing, dtype=next(module.parameters()).dtype)
        prepare = make_batch_transform(normalize, augment, criterion, data.train)
        scores_need_targets = criterion.is_segmentation or (metrics and not criterion.classifies)
        prepares_in_step = augment is None or not scores_need_targets
        step_transform = prepare if prepares_in_step else lambda x, targets: (x, targets)
        # Replaying a CUDA graph would skip the user's Python code.
        runs_no_user_code = criterion.name != CUSTOM_LOSS and (
            augment is None or type(augment) is Augment
        )
        ddp_module = distributed.wrap_module(module, find_unused_parameters=self.layers is None)

        def validate() -> Report:
            assert data.validation is not None
            shard_context = distributed if data.is_validation_sharded else None
            return self._inference.evaluate(data.validation, batch_size, metrics, shard_context)

        sources = {"x": x, "validation": validation, "augment": augment, "callbacks": callback_list}
        sources |= {"module": module, "loss": criterion.loss}
        trainer = Trainer(
            module=module,
            step=TrainStep(
                ddp_module,
                step_transform,
                criterion,
                resolved_optimizer,
                precision,
                scaler,
                distributed,
                clip_grad_norm,
            ),
            prepare=None if prepares_in_step else prepare,
            examples=data.train,
            is_sharded=data.is_train_sharded,
            validation_source=_describe_validation(validation),
            validate=None if data.validation is None else validate,
            metrics=metrics,
            user_generators=find_generators(sources) if saves_checkpoints else {},
            distributed=distributed,
            device=device,
            seed=self.seed,
            first_epoch=self.epochs_trained,
            batch_size=batch_size,
            shuffle=shuffle,
            scheduler=optimizers.resolve_scheduler(scheduler, resolved_optimizer),
            scheduler_interval=scheduler_interval,
            patience=early_stopping,
            use_cuda_graph=graph and supports_cuda_graph and runs_no_user_code,
            verbose=verbose,
        )
        if contents is not None:
            with serialization.wrap_errors(f"cannot resume from {checkpoint}"):
                trainer.load_state_dict(contents["training"])
        del contents  # It holds a copy of the weights.
        if saves_checkpoints:  # Raises now, not after the first epoch, if it cannot be saved.
            serialization.encode_value(trainer.state_dict(), "training", {})

        def after_epoch() -> bool:
            self.epochs_trained += 1
            results = [callback(self, trainer.history) for callback in callback_list]
            if saves_checkpoints:
                state = trainer.state_dict()
                if checkpoint is not None and distributed.is_main_process:
                    serialization.write_model_file(
                        checkpoint, self._get_saved_contents() | {"training": state}
                    )
            return any(result is True or result is np.True_ for result in results)

        self.optimizer = resolved_optimizer
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*capturable=True")  # For steps that run eagerly.
            return trainer.run(epochs, after_epoch)

    def _make_training_criterion(
        self,
        class_weight: class_weights.ClassWeight,
        data: _TrainingData,
        distributed: DistributedContext,
    ) -> Criterion:
        """Returns a copy, since validation and `evaluate` do not weight the classes."""
        criterion = copy.copy(self._criterion)

        def count_classes() -> torch.Tensor:
            targets = map(data.encode_labels, data.train.iterate_labels())
            # Replicated data counts once for each rank, which leaves the ratios unchanged.
            counts = distributed.all_gather(class_weights.count_classes(targets, criterion))
            return torch.stack(counts).sum(0)

        if class_weight is not None:
            weights = class_weights.resolve_class_weights(class_weight, criterion, count_classes)
            criterion.class_weights = weights.to(self.device, torch.float32)
        return criterion

    def _prepare_training_data(
        self,
        x: Any,
        y: Any,
        validation: Any,
        layout: str | None,
        batch_size: int,
        distributed: DistributedContext,
    ) -> _TrainingData:
        criterion, preprocessing = self._criterion, self._preprocessing
        if self.epochs_trained == 0:  # Discard what a failed `fit` call inferred from its data.
            criterion.target_format = None
            criterion.has_misleading_indices = False
            if self._measures_normalization:
                preprocessing.mean = preprocessing.std = None
        train = self._load_examples(x, y, layout, batch_size, "fit")
        self.input_shape, self.layout = train.shape, arrays.parse_layout(layout) or self.layout
        is_sharded = sharding.detect_sharding(train, distributed, derive_seed(self.seed))
        classes = criterion.resolve_classes(
            train.iterate_labels, distributed if is_sharded else None
        )
        target_format = distributed.broadcast(self._infer_target_format(train, layout))
        if criterion.target_format is not None:  # The weights were trained for that scale.
            target_format = dataclasses.replace(
                criterion.target_format, layout=target_format.layout
            )
        train.encode_labels(
            encoder := criterion.make_encoder(train, classes, target_format, layout)
        )
        if criterion.classifies and self.epochs_trained == 0:
            criterion.has_misleading_indices = contains_misleading_indices(train.dataset)
        if len(train.shape) == 3:
            preprocessing.learn_scale(next(train.sample_batches()), self._measures_normalization)
        output_shape = criterion.output_shape
        validation_examples: Examples | None = None
        is_validation_sharded = is_sharded
        if _is_number(validation):
            if not isinstance(train, IndexedExamples):
                raise ValueError(
                    "a DataLoader cannot be split: pass its Dataset, or separate validation data"
                )
            has_one_class = criterion.classifies and not (
                criterion.is_segmentation or criterion.is_multi_label
            )
            strata = train.targets if has_one_class else torch.zeros_like(train.rows)
            generator = torch.Generator().manual_seed(self.seed % 2**64)
            train_rows, validation_rows = labels.split_stratified(
                strata, float(validation), generator
            )
            train.move_to(self.device)
            train, validation_examples = (
                train.select_rows(train_rows),
                train.select_rows(validation_rows),
            )
        else:
            if validation is not None:
                validation_examples = self._load_examples(
                    validation, None, layout, batch_size, classes=classes
                )
                is_validation_sharded = sharding.detect_sharding(
                    validation_examples, distributed, derive_seed(self.seed)
                )
                encode = criterion.make_encoder(validation_examples, classes, target_format, layout)
                validation_examples.encode_labels(encode)
                if not isinstance(validation_examples, IndexedExamples):
                    for label_batch in validation_examples.iterate_labels():
                        encode(label_batch)  # Reports an unknown class before training.
                validation_examples.move_to(self.device)
            train.move_to(self.device)
        if self._measures_normalization and preprocessing.mean is None:
            preprocessing.measure_normalization(train.sample_batches(_NORMALIZATION_BATCH_COUNT))
        if distributed.world_size > 1:  # Each rank may have measured different images.
            # The examples refer to this object, so it is updated in place.
            vars(preprocessing).update(
                vars(Preprocessing.from_dict(distributed.broadcast(preprocessing.to_dict())))
            )
        # The validation images may have another size.
        criterion.output_shape, self._inspected_shape = output_shape, train.shape
        criterion.classes = classes
        criterion.target_format = None if criterion.classifies else target_format
        return _TrainingData(train, is_sharded, validation_examples, is_validation_sharded, encoder)

    def _read_checkpoint(
        self, checkpoint: serialization.FilePath | None, resume: bool
    ) -> dict[str, Any] | None:
        """Returns the contents of the checkpoint to resume from, or None to start a new run."""
        if checkpoint is None:
            if resume:
                raise ValueError("resume=True requires checkpoint=")
            return None
        if not serialization.prepare_output_path(checkpoint).exists():
            return None
        if not resume:
            raise FileExistsError(
                f"{escape_unprintable(checkpoint)} exists: pass resume=True to continue it, "
                "or delete it"
            )
        contents = serialization.read_model_file(checkpoint)
        if "training" not in contents:
            raise serialization.ModelFileError(
                f"{escape_unprintable(checkpoint)} is a model, not a checkpoint"
            )
        saved_layers = contents["layers"] and parse_layers(contents["layers"])
        if (
            self.layers
            and saved_layers
            and self.layers not in (saved_layers, remove_bounding_activation(saved_layers))
        ):
            raise serialization.ModelFileError(
                f"{escape_unprintable(checkpoint)} was saved from a model with other layers"
            )
        if contents["task"] != self._criterion.task:
            raise serialization.ModelFileError(
                f"{escape_unprintable(checkpoint)} has task={contents['task']!r}, "
                f"not {self._criterion.task!r}"
            )
        with serialization.wrap_errors(f"cannot resume from {checkpoint}"):
            self._require_same_arguments(contents)
        return contents | {"layout": self.layout or contents["layout"]}

    def _require_same_arguments(self, contents: dict[str, Any]) -> None:
        """Raises ValueError if the checkpoint would override an argument of the constructor."""
        if self._has_explicit_seed:
            require_unchanged("seed", contents["seed"], self.seed)
        if self.classes is not None:
            require_unchanged("list of classes", contents["classes"], self.classes)
        saved, new = (
            values["mean"] is not None and (values["mean"], values["std"])
            for values in (contents["preprocessing"], self._preprocessing.to_dict())
        )
        if not (self._measures_normalization and saved):
            require_unchanged("normalize", saved, self._measures_normalization or new)


def _is_number(value: object) -> bool:
    return isinstance(value, float | int | np.number)


def _describe_validation(validation: Any) -> str:
    if _is_number(validation):
        return f"a fraction of {float(validation):g}"
    return "None" if validation is None else "separate data"


def _is_function(value: object) -> bool:
    return callable(value) and not isinstance(value, type)


def load(
    path: serialization.FilePath,
    module: torch.nn.Module | None = None,
    *,
    loss: Loss | None = None,
    device: Device = None,
) -> CNN:
    """Loads a model or a checkpoint. If it was made from a module, pass an equivalent `module`."""
    contents = serialization.read_model_file(path)
    backbone = contents["backbone"] if module is None else None
    if backbone is not None:
        with serialization.wrap_errors(f"cannot load {path}"), torch.random.fork_rng([]):
            shape, class_count = tuple(contents["input_shape"]), len(contents["classes"])
            module = build_backbone(backbone, shape, class_count, pretrained=False)
    if module is None and contents["layers"] is None:
        raise serialization.ModelFileError(
            escape_unprintable(
                f"{path} holds the weights of a custom {contents['module']}, but not its code: "
                "open it with fastcnn.load(path, module)"
            )
        )
    model = parse_layers(contents["layers"]) if module is None else module
    saved_loss = raise_missing_loss if contents["loss"] == CUSTOM_LOSS else contents["loss"]
    net = CNN(model, loss=loss or saved_loss, task=contents["task"], device=device, seed=0)
    net._load_saved_contents(contents, path)
    net._has_explicit_seed, net.backbone = False, backbone
    net.module.eval()
    return net

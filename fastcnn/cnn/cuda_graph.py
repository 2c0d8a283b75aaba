"""Replays the training step as a CUDA graph, after validating it against the eager step."""

import itertools
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch import Tensor

from .. import torch_private
from ..backends import gpu
from ..runtime.replay.capture import CudaGraphCapture, preserve_state
from .step import StepResult, TrainStep

# Graphs and eager calls are autotuned separately, so their kernels may round differently.
_RELATIVE_TOLERANCE = 0.05
_WARM_UP_STEPS = 2


def is_builtin_module(module: torch.nn.Module) -> bool:
    return type(module).__module__.startswith(("torch.nn.", "fastcnn.nn."))


def _is_replayable(step: TrainStep, device: torch.device) -> bool:
    """Whether the step launches the same kernels each time, and has no Python side effects."""
    optimizer, optim = step.optimizer, torch.optim
    return (
        type(optimizer) in (optim.SGD, optim.Adam, optim.AdamW, optim.Adamax)
        and all(
            group.get("fused" if type(optimizer) is optim.SGD else "capturable")
            and isinstance(group["lr"], Tensor)
            and group["lr"].device == device
            for group in optimizer.param_groups
        )
        and not step.scaler.is_enabled()
        and not torch_private.has_global_module_hooks()
        and not torch_private.has_step_hooks(optimizer)
        and all(
            is_builtin_module(submodule)
            and torch_private.is_plain_call(submodule)
            # With momentum=None, batch norm reads num_batches_tracked on the host.
            and getattr(submodule, "momentum", 0) is not None
            for submodule in step.module.modules()
        )
    )


def _get_setting_key(value: object) -> object:
    return value.data_ptr() if isinstance(value, Tensor) else value


def _snapshot_settings(values: dict[str, object]) -> dict[str, object]:
    return {
        name: _get_setting_key(value)
        for name, value in values.items()
        if isinstance(value, Tensor | int | float | str | tuple | None)
    }


def _get_signature(batch: Tensor, targets: Tensor) -> object:
    return batch.shape, batch.dtype, targets.dtype


def _flatten_tensors(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().double().ravel() for tensor in tensors])


class _MutableTensors(NamedTuple):
    """The tensors that a step writes. Validation compares the two groups separately."""

    parameters: list[Tensor]
    state: list[Tensor]  # Buffers, optimizer state and learning rates.


class GraphedTrainStep:
    """Wraps a TrainStep. A batch whose shape or dtype differs from the first runs eagerly."""

    def __init__(self, step: TrainStep, device: torch.device) -> None:
        self.step, self.replay_count = step, 0
        self._device = device
        self._needs_capture = _is_replayable(step, device)
        self._lr_tensors = [group["lr"] for group in step.optimizer.param_groups]
        self._replay: Callable[[], None] | None = None

    def __call__(self, batch: Tensor, targets: Tensor) -> StepResult:
        if self._needs_capture:
            self._needs_capture = False
            graph_capture = CudaGraphCapture(self._device)
            with graph_capture.use_side_stream():
                # This real step allocates the optimizer's state, which must exist before capture.
                result = self.step(batch, targets)
                self._capture_and_validate(graph_capture, batch, targets)
            return result
        if self._replay is None or self._input_signature != _get_signature(batch, targets):
            return self.step(batch, targets)
        self.replay_count += 1
        return self._replay_step(batch, targets)

    def refresh(self) -> None:
        """Call after a scheduler or callback ran. Any change except to `lr` disables the graph."""
        if not (self._needs_capture or self._replay):
            return
        for group, lr_tensor in zip(
            self.step.optimizer.param_groups, self._lr_tensors, strict=False
        ):
            if group["lr"] is not lr_tensor:
                group["lr"] = lr_tensor.fill_(group["lr"])
        if not _is_replayable(self.step, self._device) or (
            self._replay and self._captured_constants != self._snapshot_constants()
        ):
            self._needs_capture, self._replay = False, None

    def _replay_step(self, batch: Tensor, targets: Tensor) -> StepResult:
        assert self._replay is not None
        self._static_batch.copy_(batch)
        self._static_targets.copy_(targets)
        self._replay()
        return StepResult(self._static_result.loss.clone(), self._static_result.outputs.clone())

    def _list_mutable_tensors(self) -> _MutableTensors:
        module, optimizer = self.step.module, self.step.optimizer
        optimizer_values = (value for state in optimizer.state.values() for value in state.values())
        state_tensors = [
            *module.buffers(),
            *(value for value in optimizer_values if isinstance(value, Tensor)),
        ]
        return _MutableTensors(list(module.parameters()), state_tensors + self._lr_tensors)

    def _snapshot_constants(self) -> object:
        """Returns the scalars and tensor addresses that a captured graph treats as constants."""
        parameters, state_tensors = self._list_mutable_tensors()
        return (
            [_snapshot_settings(group) for group in self.step.optimizer.param_groups],
            [
                (type(submodule), _snapshot_settings(vars(submodule)))
                for submodule in self.step.module.modules()
            ],
            [(tensor.data_ptr(), tensor.requires_grad) for tensor in parameters + state_tensors],
        )

    def _capture_and_validate(
        self, graph_capture: CudaGraphCapture, batch: Tensor, targets: Tensor
    ) -> None:
        self._static_batch, self._static_targets = batch.clone(), targets.clone()
        self._input_signature = _get_signature(batch, targets)
        with self._preserve_state(graph_capture):
            # Kernels are validated and loaded only outside a capture.
            for _ in range(_WARM_UP_STEPS):
                self.step(self._static_batch, self._static_targets)
        expected = self._run_validation_steps(graph_capture, self.step, batch, targets)
        gpu.empty_cache()  # The graph's memory pool cannot use cached blocks.
        try:
            with self._preserve_state(graph_capture):
                self._replay, self._static_result = graph_capture.capture(
                    lambda: self.step(self._static_batch, self._static_targets)
                )
        except RuntimeError as capture_error:
            return self._fall_back_to_eager(f"the capture failed: {capture_error}")
        actual = self._run_validation_steps(graph_capture, self._replay_step, batch, targets)
        for actual_effect, expected_effect in zip(actual, expected, strict=True):
            error = (actual_effect - expected_effect).norm()
            if not error <= _RELATIVE_TOLERANCE * expected_effect.norm():  # Also catches NaN.
                return self._fall_back_to_eager("its first replays differed from eager steps")
        self._captured_constants = self._snapshot_constants()

    def _fall_back_to_eager(self, reason: str) -> None:
        self._replay = None
        warnings.warn(f"training without a CUDA graph, because {reason}", stacklevel=2)

    def _run_validation_steps(
        self,
        graph_capture: CudaGraphCapture,
        run_step: Callable[[Tensor, Tensor], StepResult],
        batch: Tensor,
        targets: Tensor,
    ) -> list[Tensor]:
        """Returns the results and state changes of two steps that differ in data and `lr`."""
        effects: list[Tensor] = []
        with self._preserve_state(graph_capture):
            for inputs in ((batch, targets), (batch.roll(1, 0), targets.roll(2, 0))):
                before = [_flatten_tensors(tensors) for tensors in self._list_mutable_tensors()]
                effects += map(Tensor.double, run_step(*inputs))
                effects += (
                    _flatten_tensors(new) - old
                    for new, old in zip(self._list_mutable_tensors(), before, strict=True)
                )
                for lr_tensor in self._lr_tensors:
                    lr_tensor.mul_(0.5)
        return effects

    def _preserve_state(self, graph_capture: CudaGraphCapture) -> AbstractContextManager[None]:
        return preserve_state(graph_capture, itertools.chain(*self._list_mutable_tensors()))

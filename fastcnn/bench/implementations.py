"""Sets up one case to run on fastcnn or on a baseline."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .. import nn
from ..capture import freeze
from ..cnn import optimizers
from . import models, onnx_runtime, openvino_runtime
from .cases import Case

FASTCNN = "fastcnn"
# The baselines that run an exported copy of the model, on threads of their own.
RUNTIMES = {runtime.NAME: runtime.create_session for runtime in (onnx_runtime, openvino_runtime)}
BASELINES = ("eager", "channels-last", "compile", "compile-channels-last", *RUNTIMES)


def is_baseline_applicable(baseline: str, case: Case) -> bool:
    """Channels-last baselines apply only to convolutions: other ops keep their input's layout."""
    has_convolution = case.op in ("conv", "convt", "step", "model")
    if baseline in RUNTIMES:  # ONNX has no sum pool. Loss and dropout are training ops.
        return case.inference and case.op not in ("sumpool", "loss", "dropout")
    return "channels-last" not in baseline or (has_convolution and not case.channels_last)


class CaseData(NamedTuple):
    """The initial values, shared by all implementations of a case."""

    state: dict[str, Tensor]
    x: Tensor
    target: Tensor | None
    grad_output: Tensor

    @staticmethod
    def generate(case: Case, device: torch.device, dtype: torch.dtype) -> "CaseData":
        torch.manual_seed(0)
        if case.network:  # A step in half precision uses autocast.
            dtype = torch.float32
        module = case.build(torch.nn).to(device, dtype)
        x = torch.randn(case.shape, device=device, dtype=dtype)
        if case.op == "model":
            models.calibrate_batch_norms(module, x)
        elif case.op not in ("step", "loss"):
            with torch.no_grad():
                grad_output = torch.randn_like(module(x))
            # No zeros, so that dropout's mask can be recovered from its gradient.
            return CaseData(
                module.state_dict(), x, None, grad_output.masked_fill_(grad_output == 0, 1)
            )
        if case.network:
            target = torch.randint(10, case.shape[:1], device=device)
        elif case.options["soft"]:
            target = torch.randn_like(x).softmax(1)
        else:
            target = torch.randint(case.shape[1], case.shape[:1] + case.shape[2:], device=device)
        return CaseData(module.state_dict(), x, target, x.new_ones(()))


class Implementation:
    """With `uses_freeze`, fastcnn's side of an inference case is `freeze(module)`."""

    def __init__(
        self, name: str, case: Case, data: CaseData, dtype: torch.dtype, uses_freeze: bool = False
    ) -> None:
        self.case, self.data = case, data
        namespace = nn if name == FASTCNN else torch.nn
        uses_autocast = case.network is not None and dtype in (torch.float16, torch.bfloat16)
        storage_dtype = torch.float32 if uses_autocast else dtype
        channels_last = (case.channels_last and name not in RUNTIMES) or "channels-last" in name

        def convert_tensor(tensor: Tensor) -> Tensor:
            memory_format = (
                torch.channels_last
                if channels_last and tensor.dim() == 4
                else torch.contiguous_format
            )
            target_dtype = storage_dtype if tensor.is_floating_point() else tensor.dtype
            return tensor.to(dtype=target_dtype, memory_format=memory_format).detach()

        self.module = case.build(namespace).to(data.x.device, storage_dtype)
        for parameter in self.module.parameters():
            parameter.data = convert_tensor(parameter.data)
        self.reset()
        x = convert_tensor(data.x).requires_grad_(case.requires_input_grad)
        self.inputs = (x,) if data.target is None else (x, convert_tensor(data.target))
        self.grad_output = convert_tensor(data.grad_output)
        self.leaves = [leaf for leaf in (x, *self.module.parameters()) if leaf.requires_grad]

        forward: Callable[..., Tensor] = self.module
        if case.inference:
            self.module.eval()
            self.inputs = self.inputs[:1] if case.network else self.inputs
            if name in RUNTIMES:
                forward = RUNTIMES[name](self.module, x)
            elif name == FASTCNN and uses_freeze:
                forward = freeze(self.module)
        elif case.network:
            loss = namespace.CrossEntropyLoss()
            forward = _compose_with_loss(
                self.module, models.make_loss(loss) if case.op == "model" else loss
            )
        if uses_autocast:
            forward = torch.autocast(x.device.type, dtype, cache_enabled=False)(forward)
        self.forward = torch.compile(forward, dynamic=False) if "compile" in name else forward

    def reset(self) -> None:
        """Restores the weights in place. Many steps on one batch cause denormals or dead units."""
        self.module.load_state_dict(self.data.state)

    def compute_results(self) -> tuple[Tensor, ...]:
        """Returns the output, followed by the gradient of each leaf."""
        if self.case.inference:
            with torch.no_grad():
                return (models.get_first_tensor(self.forward(*self.inputs)),)
        output = self.forward(*self.inputs)
        gradients = torch.autograd.grad(output, self.leaves, self.grad_output, allow_unused=True)
        if self.case.op == "model":
            # Concatenated, because the gradient of a bias before a batch norm is rounding noise.
            gradients = (
                torch.cat([gradient.flatten() for gradient in gradients if gradient is not None]),
            )
        return output.detach(), *gradients

    def make_timed_call(self, capturable: bool = False) -> Callable[[], object]:
        network = self.case.network
        if network is None or self.case.inference:
            return self.compute_results
        optimizer = optimizers.make_optimizer(
            network.optimizer, self.module.parameters(), network.lr, capturable=capturable
        )

        def step() -> None:
            self.forward(*self.inputs).backward()
            optimizer.step()
            optimizer.zero_grad()

        return step


def _compose_with_loss(
    module: torch.nn.Module, loss: Callable[..., Tensor]
) -> Callable[..., Tensor]:
    def forward(x: Tensor, target: Tensor) -> Tensor:
        return loss(module(x), target)

    return forward

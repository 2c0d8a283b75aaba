"""Collective operations for training under `torchrun`. In one process they are no-ops."""

import atexit
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Value = TypeVar("Value")
Batch = tuple[Tensor, Tensor]


class LocalBatch(NamedTuple):
    """One rank's part of a global batch."""

    keys: Tensor
    targets: Tensor
    # Scales the loss so that the mean gradient over ranks is that of the global batch. Every rank
    # must run every step, so a rank without examples repeats some with a weight of 0.
    weight: float


def resolve_device(device: torch.device | str | None) -> torch.device:
    """Returns `device` with its index. The default is this rank's GPU, if each rank has one."""
    if device is not None:
        return torch.empty(0, device=device).device
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > gpu_count:
        return torch.device("cpu")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))


def _destroy_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


class DistributedContext:
    def __init__(self, device: torch.device) -> None:
        is_launched = "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1
        if is_launched and not dist.is_initialized():
            if device.type == "cuda":
                torch.cuda.set_device(device)
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
            atexit.register(_destroy_process_group)
        is_initialized = dist.is_available() and dist.is_initialized()
        self.rank, self.world_size = (
            (dist.get_rank(), dist.get_world_size()) if is_initialized else (0, 1)
        )
        self.is_main_process = self.rank == 0
        self._device = device

    def wrap_module(self, module: torch.nn.Module, find_unused_parameters: bool) -> torch.nn.Module:
        if self.world_size == 1:
            return module
        return torch.nn.parallel.DistributedDataParallel(
            module, find_unused_parameters=find_unused_parameters
        )

    def split_batch(self, keys: Tensor, targets: Tensor) -> LocalBatch:
        """Returns this rank's part of a batch that all ranks hold."""
        if self.world_size == 1:
            return LocalBatch(keys, targets, 1.0)
        if self.rank >= len(keys):
            return LocalBatch(keys[:1], targets[:1], 0.0)
        rows = slice(self.rank, None, self.world_size)
        weight = len(keys[rows]) * self.world_size / len(keys)
        return LocalBatch(keys[rows], targets[rows].contiguous(), weight)

    def broadcast_batches(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Yields rank 0's batches on every rank. The other ranks do not advance `batches`."""
        while True:
            batch = next(batches, ()) if self.is_main_process else ()
            if not (specs := self.broadcast([(tensor.shape, tensor.dtype) for tensor in batch])):
                return
            images, targets = (
                torch.empty(shape, dtype=dtype, device=self._device) for shape, dtype in specs
            )
            for index, tensor in enumerate((images, targets)):
                if batch:
                    tensor.copy_(batch[index])
                dist.broadcast(tensor.view(-1).view(torch.uint8), 0)  # NCCL has no 16-bit integers.
            yield images, targets

    def synchronize_shards(self, batches: Iterator[Batch]) -> Iterator[LocalBatch]:
        """Yields this rank's own batches, and pads them to the length of the longest shard."""
        keys, targets = next(batches)
        local_count = len(keys)
        while global_count := sum(self.all_reduce_sum(torch.tensor([local_count]))):
            yield LocalBatch(keys, targets, local_count * self.world_size / global_count)
            if (batch := next(batches, None)) is None:
                local_count = 0
            else:
                keys, targets = batch
                local_count = len(keys)

    def gather_batch(self, outputs: Tensor, targets: Tensor) -> Batch:
        """Concatenates the outputs and targets of all ranks. Only this rank's keep a gradient."""
        batches = self.all_gather((outputs.detach().cpu(), targets.cpu()))
        batches[self.rank] = outputs, targets
        all_outputs, all_targets = (
            torch.cat([tensor.to(outputs.device) for tensor in tensors])
            for tensors in zip(*batches, strict=True)
        )
        return all_outputs, all_targets

    def run_on_main_process(self, function: Callable[[], Value]) -> Value:
        """Calls `function` on rank 0 only. All ranks return its result, or raise its error."""
        if self.world_size == 1:
            return function()
        result: Any = None
        if self.is_main_process:
            try:
                result = function()
            except (OSError, ValueError) as error:
                result = error
        result = self.broadcast(result)
        if isinstance(result, Exception):
            raise result
        return result

    def all_gather(self, value: Value) -> list[Value]:
        """Returns each rank's value, in the order of the ranks."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def broadcast(self, value: Value) -> Value:
        """Returns rank 0's `value` on every rank."""
        objects = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(objects)
        return objects[0]

    def all_reduce_sum(self, values: Tensor) -> list[float]:
        if self.world_size > 1:
            values = values.to(self._device)
            dist.all_reduce(values)
        return values.tolist()

    def broadcast_buffers(self, module: torch.nn.Module) -> None:
        """Copies rank 0's buffers, such as running statistics, so that all models are equal."""
        for buffer in module.buffers() if self.world_size > 1 else ():
            dist.broadcast(buffer, 0)

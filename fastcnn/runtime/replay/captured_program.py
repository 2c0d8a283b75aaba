"""One pass of an execution plan as a CUDA graph, validated against the launch loop."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import torch_private
from ...backends import gpu
from ...executor import RunProgram
from ...problems import TensorSpec
from .capture import CudaGraphCapture, count_addressed_elements, preserve_state, view_memory

# A larger result is copied alone: the multi-tensor kernel has too few threads for it.
_MAX_BATCHED_BYTES = 1 << 20


class CaptureDeferredError(RuntimeError):
    """The capture may succeed at a later call."""


class CapacityError(CaptureDeferredError):
    """The graph needs more memory than is available to it."""


class ProgramInterface(NamedTuple):
    """How a graph accesses a program's tensors. All but the copied inputs keep their addresses."""

    copied_inputs: Collection[int]
    updated_inputs: Collection[int] = ()  # Updated in place, such as running statistics.
    scratch_inputs: Collection[int] = ()  # The program may overwrite them with any values.
    returned_count: int | None = None  # The leading results that a replay returns, or None for all.
    tolerance: float = 0  # The relative error that validation allows.


def _is_dense(spec: TensorSpec) -> bool:
    return spec.as_dense().match_axis_order(spec).has_layout(spec.strides)


def _allocate_static_input(spec: TensorSpec) -> Tensor:
    memory = torch.empty(count_addressed_elements(spec), dtype=spec.dtype, device=spec.device)
    return memory.as_strided(spec.shape, spec.strides).detach()


def _make_writer(static: Tensor) -> Callable[[Tensor], object]:
    if _is_dense(TensorSpec.from_tensor(static)):
        return static.copy_
    memory = view_memory(static)  # `copy_` rejects an expanded destination.
    return lambda source: memory.copy_(source.as_strided(memory.shape, (1,)))


def _make_reader(static: Tensor) -> Callable[[], Sequence[Tensor]]:
    if _is_dense(TensorSpec.from_tensor(static)):
        return lambda: (static.clone(),)
    memory = view_memory(static)
    return lambda: (memory.clone().as_strided(static.shape, static.stride()),)


def _make_readers(
    results: Sequence[Tensor | None],
) -> tuple[list[Callable[[], Sequence[Tensor]]], list[int]]:
    """Returns functions that copy the results, and each result's index among all the copies.

    The indices start at 1, and 0 stands for None. Small results of one dtype take one launch. They
    are not views of one flat copy, because `.grad` tensors would then share a version counter and
    a storage.
    """
    groups: dict[object, list[int]] = defaultdict(list)
    for index, result in enumerate(results):
        if result is not None:
            spec = TensorSpec.from_tensor(result)
            is_batched = _is_dense(spec) and spec.nbytes <= _MAX_BATCHED_BYTES
            groups[spec.dtype if is_batched else index].append(index)
    readers = []
    for indices in groups.values():
        tensors: list[Any] = [results[index] for index in indices]
        is_batched = len(tensors) > 1
        copy_all = functools.partial(torch_private.foreach_mul, tensors, 1)
        readers.append(copy_all if is_batched else _make_reader(tensors[0]))
    copy_indices = dict(zip(itertools.chain(*groups.values()), itertools.count(1)))
    return readers, [copy_indices.get(index, 0) for index in range(len(results))]


def _copy_to_host(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    return [tensor.to("cpu", copy=True) for tensor in tensors if tensor is not None]


def _are_close(actual: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> bool:
    """The mean of the norms is a floor for each, since a gradient that cancels is all rounding."""

    def compute_norm(tensor: Tensor) -> float:
        return float(torch.linalg.vector_norm(tensor.nan_to_num(0, 0, 0), dtype=torch.float64))

    norms = [compute_norm(tensor) if tensor.is_floating_point() else 0 for tensor in expected]
    mean_norm = sum(norms) / max(len(norms), 1)
    return all(
        torch.equal(result.isfinite(), reference.isfinite())
        and compute_norm(result - reference) <= tolerance * max(norm, mean_norm)
        if reference.is_floating_point()
        else torch.equal(result, reference)
        for result, reference, norm in zip(actual, expected, norms, strict=True)
    )


class CapturedProgram:
    """Construction leaves the inputs and the generator as they were, and raises if it fails.

    `results` are the program's static results, which each replay overwrites. In place of one that
    is an input there is None, and `returned_inputs` maps its index to the input's.
    """

    def __init__(
        self,
        graph_capture: CudaGraphCapture,
        program: RunProgram,
        inputs: Sequence[Any],
        interface: ProgramInterface,
        max_bytes: int,
    ) -> None:
        specs = {index: TensorSpec.from_tensor(inputs[index]) for index in interface.copied_inputs}
        self.nbytes = sum(count_addressed_elements(s) * s.dtype.itemsize for s in specs.values())
        self._check_size(max_bytes)
        with torch.inference_mode(False), torch.no_grad(), torch_private.disable_autocast():
            self.static_inputs = {i: _allocate_static_input(spec) for i, spec in specs.items()}
            self._writers = [(i, _make_writer(static)) for i, static in self.static_inputs.items()]
            arguments = [self.static_inputs.get(i, tensor) for i, tensor in enumerate(inputs)]
            updated = [inputs[index] for index in interface.updated_inputs]
            written = [*updated, *(inputs[index] for index in interface.scratch_inputs)]

            # This run also makes cuDNN select its algorithms on this thread.
            with preserve_state(graph_capture, written):
                for index, write in self._writers:
                    write(inputs[index])
                returned = program(list(arguments))[: interface.returned_count]
                expected = _copy_to_host([*returned, *updated])
            # A kernel that runs now, outside the graph, must not produce the expected result.
            for static in self.static_inputs.values():
                view_memory(static).zero_()
            with preserve_state(graph_capture, written):
                results = self._capture(graph_capture, lambda: program(list(arguments)))
            self._check_size(max_bytes)
            self._readers, self._copy_indices = _make_readers(results[: interface.returned_count])
            with preserve_state(graph_capture, written):
                actual = _copy_to_host([*self.replay(inputs), *updated])
            if not _are_close(actual, expected, interface.tolerance):
                raise RuntimeError("its first replay differed from the launch loop's result")

        indices = {id(tensor): i for i, tensor in enumerate(arguments) if tensor is not None}
        self.returned_inputs = {
            i: indices[id(t)] for i, t in enumerate(results) if id(t) in indices
        }
        self.results = [None if id(tensor) in indices else tensor for tensor in results]

    def _check_size(self, max_bytes: int) -> None:
        if self.nbytes > max_bytes:
            raise CapacityError(f"the graph needs over {max_bytes} bytes")

    def _capture(self, graph_capture: CudaGraphCapture, call: Callable[[], Any]) -> Any:
        graph_capture.reserve_blas_workspace()
        reserved_bytes = gpu.get_reserved_bytes(graph_capture.device)
        self._launch_graph, results = graph_capture.capture(call)
        self.nbytes += max(0, gpu.get_reserved_bytes(graph_capture.device) - reserved_bytes)
        return results

    def replay(self, inputs: Sequence[Any]) -> list[Any]:
        """Reads only the copied inputs. Returns new tensors."""
        for index, write in self._writers:
            write(inputs[index])
        self._launch_graph()
        copies: list[Any] = [None]
        for read in self._readers:
            copies += read()
        return [copies[index] for index in self._copy_indices]

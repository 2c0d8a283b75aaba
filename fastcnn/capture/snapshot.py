"""The private copy of a model that a frozen module runs."""

import copy
import functools
import operator
import types
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import torch_private
from ..nn.layer_types import is_known_layer
from ..nn.monkey_patches import find_patched_function
from ..runtime.owned_runners import OwnedRunners
from .cache import Session
from .frozen_weights import FrozenWeights
from .model import attach_all, restore
from .recording import (
    ObservedAccelerator,
    Recording,
    fastcnn_frozen,
    record_layers,
)
from .tensor_trees import map_tensors


def _list_tensors(model: nn.Module) -> Iterator[Tensor]:
    yield from model.parameters()
    yield from model.buffers()
    for module in model.modules():
        yield from (value for value in vars(module).values() if isinstance(value, Tensor))


def copy_model(model: nn.Module) -> nn.Module:
    """Returns a deep copy that is not accelerated, and whose tensors have no history."""
    if any(map(nn.parameter.is_lazy, _list_tensors(model))):
        raise ValueError(
            "freeze needs initialized weights, but the model has a lazy layer. Call it once first."
        )
    with torch.inference_mode(False):
        # `deepcopy` rejects non-leaf tensors, such as stored activations and normalised weights.
        memo = {id(t): t.detach().clone() for t in _list_tensors(model) if not t.is_leaf}
        result = copy.deepcopy(model, memo)
    # The memo holds every copied container, and under its own id a list of the originals.
    containers = [value for key, value in memo.items() if key != id(memo)]
    for container in (*containers, *map(vars, result.modules())):
        if isinstance(container, dict | list):
            items = container.items() if isinstance(container, dict) else enumerate(container)
            for key, value in list(items):
                if (rebound := _rebind_functions(value, memo)) is not value:
                    container[key] = rebound
    return restore(result)


def _rebind_functions(value: Any, copies: dict[int, Any]) -> Any:
    """`deepcopy` shares functions, so `lambda x: self.conv(x)` would call the original's layer."""
    if type(value) is tuple:
        items = tuple(_rebind_functions(item, copies) for item in value)
        return value if all(map(operator.is_, items, value)) else items
    if not isinstance(value, types.FunctionType):
        return value

    def is_copied(item: Any) -> bool:
        return isinstance(item, nn.Module | Tensor) and id(item) in copies

    def get_copy(item: Any) -> Any:
        return copies[id(item)] if is_copied(item) else item

    cells = value.__closure__ or ()
    contents = list(map(_get_cell_contents, cells))
    defaults, keyword_defaults = value.__defaults__ or (), value.__kwdefaults__ or {}
    if not any(map(is_copied, (*contents, *defaults, *keyword_defaults.values()))):
        return value
    cells = tuple(
        types.CellType(get_copy(item)) if is_copied(item) else cell
        for cell, item in zip(cells, contents, strict=True)
    )
    result = types.FunctionType(
        value.__code__, value.__globals__, None, tuple(map(get_copy, defaults)) or None, cells
    )
    result.__kwdefaults__ = {key: get_copy(item) for key, item in keyword_defaults.items()} or None
    vars(result).update(vars(value))
    return result


def _get_cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable is unbound.
        return None


def _check_no_gradient(args: Any, kwargs: Any) -> None:
    def check_tensor(tensor: Tensor) -> Tensor:
        if tensor.requires_grad:
            raise RuntimeError(
                "A frozen module computes no gradients, but an input has requires_grad=True. "
                "Detach the input, call it under torch.no_grad(), or call the original model."
            )
        return tensor

    if torch.is_grad_enabled():
        map_tensors(check_tensor, (args, kwargs))


def _call_unfrozen(model: nn.Module, names: list[str], values: Sequence[Any]) -> Any:
    """For layers that the importer must call. Recording them again would plan them again."""
    positional_count = len(values) - len(names)
    keywords = dict(zip(names, values[positional_count:], strict=True))
    return model(*values[:positional_count], **keywords)


class Snapshot:
    """Takes ownership of `model`, and runs it as `accelerate` does.

    Its tensors are constants only for a call that runs none of the model's own Python, which could
    write to them without a trace. Such a call is replayed for later arguments of its signature.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = restore(model)
        model.eval()
        for tensor in _list_tensors(model):
            tensor.requires_grad_(False)
        self._has_only_known_layers = all(
            is_known_layer(module) and torch_private.is_plain_call(module)
            for module in model.modules()
        )
        attach_all(model, Session(fastcnn_frozen), ObservedAccelerator)
        self.replays = OwnedRunners()
        self._weights: FrozenWeights | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Snapshot, (self.model,)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Snapshot":
        return Snapshot(copy_model(self.model))

    def run_traced(self, args: Any, kwargs: Any) -> Any:
        """For `torch.compile` and export, which must see the layers."""
        _check_no_gradient(args, kwargs)
        return self.model(*args, **kwargs)

    def run_recorded(self, args: Any, kwargs: Any, key: Hashable | None) -> Any:
        """Runs a call that missed `replays`, and adds it under `key` if it can be replayed."""
        _check_no_gradient(args, kwargs)
        replays, weights = self.replays, self._weights
        if weights is None:
            weights = self._weights = FrozenWeights(_list_tensors(self.model))
        recording = Recording(weights, (*args, *kwargs.values()))
        is_sequential = self._has_only_known_layers and len(args) == 1 and not kwargs
        try:
            with torch.no_grad():
                if is_sequential and key and not find_patched_function():
                    result = record_layers(recording, self.model)
                else:
                    result = recording.record_call(functools.partial(self.model, *args, **kwargs))
        finally:
            if recording.may_have_written and not self._has_only_known_layers:
                self._discard_constants()
        replay = recording.make_replay(result) if key else None
        if key and not replay and self._has_only_known_layers:
            replay = functools.partial(_call_unfrozen, self.model, list(kwargs))
        if replay:
            replays.add_runner(key, replay)
        return map_tensors(weights.copy_if_aliased, result)

    def _discard_constants(self) -> None:
        self._weights, self.replays = None, OwnedRunners()

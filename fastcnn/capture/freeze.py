"""The inference-only module that `freeze` returns."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from ..executor import get_signature
from ..runtime.guards import get_mode
from .model import check_model
from .snapshot import Snapshot, copy_model


def freeze(model: nn.Module) -> "FrozenModule":
    """Returns a new module that computes what `model` computes now in eval mode, for inference.

    It owns a copy of the weights, which it prepares once instead of on every call. `model` is not
    modified, and later changes to it do not reach the copy.
    """
    check_model(model, "freeze")
    return FrozenModule(Snapshot(copy_model(model)))


class FrozenModule(nn.Module):
    """It has no parameters, buffers or children, so nothing can write to its weights.

    `to` and `load_state_dict` replace the snapshot. A call in another thread ends on the old one.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__()
        self._snapshot = snapshot
        self.training = False

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        snapshot = self._snapshot
        if is_compiling():
            return snapshot.run_traced(args, kwargs)
        values = (*args, *kwargs.values()) if kwargs else args
        mode = get_mode(values[0]) if values else None
        signature = mode and get_signature(values)
        if signature is None:
            return snapshot.run_recorded(args, kwargs, None)
        key = mode, signature, *kwargs
        replay = snapshot.replays.get_runner(key)
        return snapshot.run_recorded(args, kwargs, key) if replay is None else replay(values)

    def train(self, mode: bool = True) -> Self:
        """It stays in eval mode, so that it can be a fixed part of a model that trains."""
        return super().train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        if requires_grad:
            raise RuntimeError(
                "requires_grad_(True) is not possible on a frozen module, whose weights are "
                "constants. Train the original model, and call fastcnn.freeze again."
            )
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Has the keys of the original's, with copies of the tensors."""
        return copy_model(self._snapshot.model).state_dict(*args, **kwargs)

    def extra_repr(self) -> str:
        return type(self._snapshot.model).__name__

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """torch calls this for `to`, `half`, `cuda` and the like, also those of a parent."""
        model = self._snapshot.model
        with torch.no_grad():
            is_unchanged = all(fn(t) is t for t in (*model.parameters(), *model.buffers()))
        if not is_unchanged:
            with torch.inference_mode(False):
                self._snapshot = Snapshot(copy_model(model)._apply(fn))
        return self

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """torch calls this for `load_state_dict`, also that of a parent."""
        entries = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        model = copy_model(self._snapshot.model)
        try:
            result = model.load_state_dict(entries, strict=False)
        except RuntimeError as error:
            error_msgs.append(str(error))
            return
        missing_keys += [prefix + key for key in result.missing_keys]
        unexpected_keys += [prefix + key for key in result.unexpected_keys]
        self._snapshot = Snapshot(model)

"""Restores optimizer, scheduler and scaler state, and reconciles it with the new arguments.

A setting counts as changed if it equals neither its value when training started nor its value in
the checkpoint. The second case arises when the caller reuses an optimizer or scheduler object.
"""

import collections
import math
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import lr_scheduler

Settings = dict[str, Any]

# The fused kernels of these optimizers write out of bounds if a state tensor is too small.
_STATE_KEYS = {
    optim.SGD: {"momentum_buffer"},
    optim.Adam: {"step", "exp_avg", "exp_avg_sq"},
    optim.AdamW: {"step", "exp_avg", "exp_avg_sq"},
    optim.Adamax: {"step", "exp_avg", "exp_inf"},
}
# These depend on the current device, so the checkpoint's values are ignored.
_DEVICE_OPTIONS = ("capturable", "fused", "foreach")
# Scheduler state that records progress and is not a setting.
_PROGRESS_KEYS = {"last_epoch", "_step_count", "_last_lr", "T_cur", "T_i"}
_PROGRESS_KEYS |= {"best", "num_bad_epochs", "cooldown_counter"}


def get_group_settings(optimizer: optim.Optimizer) -> list[Settings]:
    """Returns a snapshot of the hyperparameters of each parameter group."""
    return [
        {key: to_python(value) for key, value in group.items() if key != "params"}
        for group in optimizer.param_groups
    ]


def get_scheduler_settings(state: Settings, prefix: str = "") -> Settings:
    """Returns a flat snapshot of a scheduler's `state_dict`, without its progress."""
    settings: Settings = {}
    for key, value in state.items():
        if key in _PROGRESS_KEYS:
            continue
        if isinstance(value, list) and any(isinstance(item, dict) for item in value):
            value = dict(enumerate(value))
        if isinstance(value, dict) and not isinstance(value, collections.Counter):
            settings |= get_scheduler_settings(value, f"{prefix}{key}.")
        else:
            settings[f"{prefix}{key}"] = to_python(value)
    return settings


def load_optimizer(
    optimizer: optim.Optimizer,
    saved: dict[str, Any],
    initial_groups: list[Settings],
    is_scheduler_ahead: bool,
) -> list[Settings]:
    """Loads `saved`, but keeps changed hyperparameters. Returns the updated `initial_groups`.

    `is_scheduler_ahead` says that a reused scheduler has set `lr` since the checkpoint was written.
    """
    new_groups, saved_groups = optimizer.state_dict()["param_groups"], saved["param_groups"]
    if [group["params"] for group in new_groups] != [group["params"] for group in saved_groups]:
        raise ValueError("the checkpoint's optimizer has different parameter groups")
    groups, updated_initial_groups = [], []
    for index, (new, saved_group) in enumerate(zip(new_groups, saved_groups, strict=True)):
        group = new | saved_group | {key: new[key] for key in _DEVICE_OPTIONS if key in new}
        _require_same_structure(group, new, "optimizer")
        # A setting without a recorded initial value counts as unchanged.
        initial = new | (initial_groups[index] if index < len(initial_groups) else {})
        changes = _find_changes(new, group, initial, optimizer)
        if is_scheduler_ahead:
            changes.pop("lr", None)
        updated_initial_groups.append(
            {key: to_python(value) for key, value in (initial | changes).items() if key != "params"}
        )
        group |= changes
        lr = float(group["lr"])
        groups.append(group | {"lr": new["lr"].fill_(lr) if isinstance(new["lr"], Tensor) else lr})
    if keys := _STATE_KEYS.get(type(optimizer)):
        _require_state_shapes(optimizer, saved["state"], keys)
    optimizer.load_state_dict(saved | {"param_groups": groups})
    _match_parameter_strides(optimizer)
    return updated_initial_groups


def load_scheduler(
    scheduler: lr_scheduler.LRScheduler, saved: Settings, initial: Settings | None
) -> Settings:
    """Loads `saved`, unless a setting has changed. Returns the scheduler's initial settings."""
    new, current = get_scheduler_settings(scheduler.state_dict()), get_scheduler_settings(saved)
    if initial is None:  # Not recorded. Only torch's schedulers have known progress keys.
        initial = current if _is_from_torch(scheduler) else new
    for key in sorted(new.keys() & initial.keys()):
        if not (_is_close(new[key], initial[key]) or _is_close(new[key], current.get(key))):
            raise _make_mismatch_error(f"scheduler {key}", initial[key], new[key])
    load_state(scheduler, saved, "scheduler")
    if type(scheduler) is lr_scheduler.LambdaLR:
        _apply_changed_lambdas(scheduler)
    return initial


def load_state(owner: Any, saved: dict[str, Any], name: str) -> None:
    if _is_from_torch(owner):  # The state of another class may change its structure over time.
        _require_same_structure(saved, owner.state_dict(), name)
    owner.load_state_dict(saved)


def require_unchanged(name: str, saved: object, new: object) -> None:
    if saved != new:
        raise _make_mismatch_error(name, saved, new)


def _make_mismatch_error(name: str, saved: object, new: object) -> ValueError:
    return ValueError(
        f"the checkpoint's {name} is {saved}, not {new}. Restore that value, or start a new run "
        "from fastcnn.load(checkpoint)"
    )


def _find_changes(
    new: Settings, current: Settings, initial: Settings, optimizer: optim.Optimizer
) -> Settings:
    """Returns the changed hyperparameters of a group. Raises if one cannot take effect."""
    scheduled_keys = {"lr"} if "initial_lr" in new else set()
    if "max_momentum" in new:  # OneCycleLR and CyclicLR also set the momentum or the first beta.
        scheduled_keys.add("momentum")
        if "betas" in new:
            new = new | {"betas": (current["betas"][0], *new["betas"][1:])}
    changes = {}
    for key, value in new.items():
        if isinstance(value, bool) and current[key] is not value:  # It may need other state.
            raise _make_mismatch_error(key, current[key], value)
        if (
            key in scheduled_keys
            or _is_close(value, initial[key])
            or _is_close(value, current[key])
        ):
            continue
        if key not in optimizer.defaults:  # A scheduler added it, and derives its rates from it.
            raise _make_mismatch_error(key, to_python(initial[key]), to_python(value))
        changes[key] = value
    return changes


def _apply_changed_lambdas(scheduler: lr_scheduler.LambdaLR) -> None:
    """A checkpoint holds no functions, so its rates may come from other `lr_lambdas`."""
    for group, base_lr, function, last_lr in zip(
        scheduler.optimizer.param_groups,
        scheduler.base_lrs,
        scheduler.lr_lambdas,
        scheduler.get_last_lr(),
        strict=True,
    ):
        if not _is_close(lr := float(base_lr * function(scheduler.last_epoch)), last_lr):
            group["lr"] = group["lr"].fill_(lr) if isinstance(group["lr"], Tensor) else lr


def _match_parameter_strides(optimizer: optim.Optimizer) -> None:
    """Saved tensors are contiguous, but fused kernels assume the strides of the parameter."""
    for parameter, state in optimizer.state.items():
        for key, value in state.items() if isinstance(parameter, Tensor) else ():
            if (
                isinstance(value, Tensor)
                and value.shape == parameter.shape
                and value.stride() != parameter.stride()
            ):
                state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def _require_state_shapes(
    optimizer: optim.Optimizer, states: dict[int, dict[str, Any]], keys: set[str]
) -> None:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for index, state in states.items():
        for key in sorted(keys | state.keys()) if state != {} else ():
            value, shape = state.get(key), () if key == "step" else tuple(parameters[index].shape)
            if not (isinstance(value, Tensor) and value.shape == shape):
                raise ValueError(
                    f"the checkpoint's {key} does not fit parameter {index}, of {shape}"
                )


def _is_from_torch(owner: object) -> bool:
    return type(owner).__module__.startswith("torch.")


def to_python(value: Any) -> Any:
    """Copies tensors to Python numbers, since schedulers update a tensor `lr` in place."""
    if isinstance(value, list | tuple):
        return [to_python(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _is_close(first: Any, second: Any) -> bool:
    """Allows for float32 rounding, since `lr` is a tensor on a GPU and a float on the CPU."""
    first, second = to_python(first), to_python(second)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_is_close, first, second))
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=1e-6)
    return bool(first == second)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1)


def _require_same_structure(actual: Any, expected: Any, name: str) -> None:
    """Raises ValueError unless `actual` has the container lengths and leaf types of `expected`."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key in expected.keys() & actual.keys():
            _require_same_structure(actual[key], expected[key], f"{name} {key}")
    elif isinstance(expected, list | tuple) and isinstance(actual, list | tuple):
        if len(actual) != len(expected):
            raise ValueError(
                f"the checkpoint's {name} has {len(actual)} values, not {len(expected)}"
            )
        for actual_item, expected_item in zip(actual, expected, strict=True):
            _require_same_structure(actual_item, expected_item, name)
    elif not (
        expected is None
        or type(actual) is type(expected)
        or (_is_number(expected) and _is_number(actual))
    ):
        raise ValueError(
            f"the checkpoint's {name} is a {type(actual).__name__}, not a {type(expected).__name__}"
        )

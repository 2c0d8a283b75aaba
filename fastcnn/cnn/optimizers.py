"""Creates optimizers and schedulers from the arguments of `fit`. Uses fused kernels if possible."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import optim
from torch.optim.lr_scheduler import LRScheduler

OPTIMIZER_TYPES: dict[str, Callable[..., optim.Optimizer]] = {
    name.lower(): value
    for name, value in vars(optim).items()
    if isinstance(value, type) and issubclass(value, optim.Optimizer) and name != "Optimizer"
}
# These have fused or foreach kernels that a CUDA graph can replay.
CAPTURABLE_NAMES = ("sgd", "adam", "adamw", "adamax")
_DEFAULT_LR = {"sgd": 0.01, "adam": 1e-3, "adamw": 1e-3, "adamax": 1e-3}  # Otherwise torch's.

OptimizerChoice = str | optim.Optimizer | Callable[..., optim.Optimizer]
SchedulerChoice = LRScheduler | Callable[[optim.Optimizer], LRScheduler] | None


def make_optimizer(
    name: str,
    parameters: Iterable[torch.nn.Parameter],
    lr: Any,
    momentum: float | None = None,
    capturable: bool = False,
    **options: Any,
) -> optim.Optimizer:
    """For the Adam family, `momentum` is the first beta. `capturable` allows a CUDA graph."""
    if name not in OPTIMIZER_TYPES:
        raise ValueError(f"unknown optimizer {name!r}: choose from {', '.join(OPTIMIZER_TYPES)}")
    accepted = inspect.signature(OPTIMIZER_TYPES[name]).parameters
    if lr is not None:
        options["lr"] = lr
    if momentum is not None and "betas" in accepted:
        options["betas"] = (momentum, accepted["betas"].default[1])
    elif momentum is not None:
        options["momentum"] = momentum
    if unknown := options.keys() - accepted.keys():
        raise ValueError(f"optimizer={name!r} has no {' or '.join(sorted(unknown))}")
    if name in CAPTURABLE_NAMES:
        options["foreach" if name == "adamax" else "fused"] = True
        options |= {} if name == "sgd" else {"capturable": capturable}
    return OPTIMIZER_TYPES[name](parameters, **options)


def resolve_optimizer(
    choice: OptimizerChoice, module: torch.nn.Module, capturable: bool, **options: float | None
) -> optim.Optimizer:
    """`options` are lr, momentum and weight_decay. None selects the optimizer's default."""
    parameters = list(module.parameters())
    explicit_options: dict[str, Any] = {
        name: value for name, value in options.items() if value is not None
    }
    if isinstance(choice, str):
        name = choice.lower()
        lr = explicit_options.pop("lr", _DEFAULT_LR.get(name))
        if capturable and name in CAPTURABLE_NAMES:
            # A CUDA graph captures a float as a constant, but rereads a tensor.
            lr = torch.tensor(float(lr), dtype=torch.float32, device=parameters[0].device)
        return make_optimizer(name, parameters, lr, capturable=capturable, **explicit_options)
    if not isinstance(choice, optim.Optimizer):
        if not callable(choice):
            raise TypeError(f"optimizer= must be a name, an optimizer or its class, not {choice!r}")
        return choice(parameters, **explicit_options)
    if explicit_options:
        raise ValueError(
            f"optimizer= is an instance with its own settings: omit {', '.join(explicit_options)}"
        )
    if not any(p in set(parameters) for group in choice.param_groups for p in group["params"]):
        raise ValueError("the optimizer holds none of the parameters of net.module")
    return choice


def resolve_scheduler(choice: SchedulerChoice, optimizer: optim.Optimizer) -> LRScheduler | None:
    scheduler = choice(optimizer) if callable(choice) else choice
    if scheduler is not None and getattr(scheduler, "optimizer", None) is not optimizer:
        raise ValueError(
            "scheduler= belongs to another optimizer: pass that one as optimizer=, "
            "or pass a function that creates the scheduler from an optimizer"
        )
    return scheduler

"""Makes a subclass of a torch layer pass the type checks that are written for its base class."""

import copy
import functools
import inspect
import traceback
from abc import ABCMeta
from typing import Any

import torch

from .. import torch_private

# Attributes that a tool assigns to a layer before it tests `type(layer) is torch.nn.Conv2d`, which
# no subclass can pass: `qconfig` by torch.ao.quantization, and `max_batch_len` by Opacus.
_EXACT_TYPE_ATTRIBUTES = frozenset({"qconfig", "max_batch_len"})


class Replacement(ABCMeta):
    """A class that declares this metaclass is interchangeable with its base class in `isinstance`,
    `issubclass` and `==`, and as a dictionary key.

    Subclasses of a replacement class behave as ordinary classes. Deriving from ABCMeta lets them
    mix in abstract classes.
    """

    def __instancecheck__(cls, instance: object) -> bool:
        if _is_replacement(cls):
            return isinstance(instance, cls.__bases__[0])
        return super().__instancecheck__(instance)

    def __subclasscheck__(cls, subclass: type) -> bool:
        if _is_replacement(cls):
            return issubclass(subclass, cls.__bases__[0])
        return super().__subclasscheck__(subclass)

    def __eq__(cls, other: object) -> bool:
        if _is_replacement(cls) and cls.__bases__[0] is other:
            return not torch_private.is_dynamo_resolving_super()
        return True if cls is other else NotImplemented

    def __hash__(cls) -> int:
        return type.__hash__(cls.__bases__[0] if _is_replacement(cls) else cls)


def _is_replacement(cls: type) -> bool:
    bases = cls.__bases__
    return len(bases) == 1 and type(bases[0]) is not Replacement and type(cls) is Replacement


def copy_as(layer: torch.nn.Module, layer_class: type[torch.nn.Module]) -> Any:
    """Returns an instance of `layer_class` that shares the parameters and hooks of `layer`."""
    result = copy.copy(layer)
    result.__class__ = layer_class
    return result


def is_called_from(function: Any) -> bool:
    """Whether a call of the Python `function` is on this thread's stack."""
    frames = traceback.walk_stack(inspect.currentframe())
    return any(frame.f_code is function.__code__ for frame, _ in frames)


def builtin_layer[Layer: type[torch.nn.Module]](cls: Layer) -> Layer:
    """Makes torch.fx and torch.ao treat instances of exactly `cls` as layers of `torch.nn`.

    This adds no work to a call of the layer.
    """

    def mark_as_fx_leaf(layer: torch.nn.Module) -> None:
        # A tracer records one `call_module` node if `layer.__module__` starts with "torch.nn".
        # The class keeps its own `__module__`, by which pickle finds it.
        if type(layer) is cls:
            vars(layer)["__module__"] = "torch.nn"

    owner: Any = cls
    own_init, own_setattr = vars(cls).get("__init__"), vars(cls).get("__setattr__")

    @functools.wraps(cls.__init__)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        if own_init is None:
            super(owner, self).__init__(*args, **kwargs)
        else:
            own_init(self, *args, **kwargs)
        mark_as_fx_leaf(self)

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        super(owner, self).__setstate__(state)
        mark_as_fx_leaf(self)

    def __setattr__(self: Any, name: str, value: Any) -> None:
        if own_setattr is None:
            super(owner, self).__setattr__(name, value)
        else:
            own_setattr(self, name, value)
        if name in _EXACT_TYPE_ATTRIBUTES and value is not None and _is_replacement(type(self)):
            self.__class__ = type(self).__bases__[0]

    for method in (__init__, __setstate__, __setattr__):
        setattr(cls, method.__name__, method)
    return cls

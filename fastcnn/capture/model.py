"""Installs and removes the call overrides that run a model and its submodules on fastcnn's ops.

A module is captured whole or not at all. If not, its Python runs as written, and each child that
it calls decides in turn. Single layers, and Sequentials of them, need no capture.
"""

import functools
import threading
import weakref
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.jit import ScriptModule

from .. import torch_private
from ..dispatch import cached_runners, get_forced_backend
from ..nn.layer_types import LAYER_TYPES, is_known_layer
from ..nn.monkey_patches import find_patched_function
from ..nn.sequential_importer import run_layers
from ..ops.linear import LINEAR
from ..problems import TensorSpec
from ..runtime.dispatcher import is_launch_bound
from ..torch_private import (
    CALL_OVERRIDE,
    CHILDREN,
    REPLICATE,
    SCRIPT_IGNORES,
    get_saved_tensors_hooks,
    inspect_module_call,
    plain_call,
)
from .cache import CaptureCache, Session
from .redirection import REDIRECTED_LAYERS, REPLACEMENTS, RedirectionMode

_COPIER = "_fastcnn_copier"
_LAYERS_WITHOUT_KERNELS = nn.Identity, nn.Flatten


def accelerate[Model: nn.Module](model: Model) -> Model:
    """Makes the model and its submodules run on fastcnn's fused ops, in place, and returns it.

    The first call with each kind of input captures a module's code. Its class, parameters, hooks
    and results stay as they are, and code that cannot be captured runs as written.
    """
    check_model(model, "accelerate")
    attach_all(model, Session(), Accelerator)
    return model


def restore[Model: nn.Module](model: Model) -> Model:
    """Undoes `accelerate`, for the model and every module in it, and returns the model."""
    check_model(model, "restore")
    for module in model.modules():
        attributes = vars(module)
        names = [name for name, value in attributes.items() if isinstance(value, _Attachment)]
        for name in names:
            del attributes[name]
        if names:
            attributes.pop(SCRIPT_IGNORES, None)
    return model


def check_model(model: object, caller: str) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller} takes a torch.nn.Module, not {type(model).__name__}")


class _Attachment:
    """An attribute of an accelerated module. The reference back is weak, to avoid a cycle."""

    def __init__(self, module: nn.Module) -> None:
        self.get_module = weakref.ref(module)

    def reduce_to(self, constructor: Any) -> tuple[Any, ...]:
        module = self.get_module()
        # A class's own `__reduce__` may pass the attributes as arguments, which would recurse.
        if module is None or type(module).__reduce__ is not object.__reduce__:
            return type(None), ()
        return constructor, (module,)


class _DirectCall(threading.local):
    module: nn.Module | None = None


_direct_call = _DirectCall()


class Accelerator(_Attachment, torch_private.TransparentOverride):
    """Occupies the attribute that `Module.compile` sets, so that `forward` is not replaced."""

    replacements = REPLACEMENTS

    def __init__(self, module: nn.Module) -> None:
        # While it is being unpickled or copied, `module` has no attributes yet.
        super().__init__(module)
        self.session: Session | None = None
        self.needs_capture: bool | None = None
        self.hook_tables: list[dict[int, Any]] = []
        self.caches: dict[bool, CaptureCache] = {}  # By `is_replayable`.

    def __reduce__(self) -> tuple[Any, ...]:
        return self.reduce_to(Accelerator)

    def get_session(self) -> Session:
        if self.session is None:
            self.session = Session()
        return self.session

    @torch_private.skip_frame
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return plain_call(self.get_module(), *args, **kwargs)  # type: ignore[arg-type]
        module, is_observed = inspect_module_call()
        is_replica = module is not self.get_module()  # DataParallel copies the attributes.
        if (
            is_observed
            or is_replica
            or (type(module) is nn.Linear and self.is_small_call(module, args))
            or (type(module) is nn.Dropout and not (module.training and module.p))
            or find_patched_function()
        ):
            return plain_call(module, *args, **kwargs)
        return self.run(module, args, kwargs)

    def is_small_call(self, layer: nn.Linear, args: Any) -> bool:
        """Whether the dispatcher would call torch, after a longer path than the call itself."""
        x = args[0] if args else None
        if type(x) is not Tensor or not x.is_cpu or x.is_nested or get_forced_backend():
            return False
        key = LINEAR, x.shape, layer.out_features
        is_small: bool | None = cached_runners.get(key)
        if is_small is None:
            rows = TensorSpec((x.shape[:-1].numel(), layer.in_features), (), x.dtype, x.device)
            weight = rows.reshape((layer.out_features, layer.in_features))
            is_small = is_launch_bound(LINEAR, rows, weight, None)
            cached_runners.add(key, is_small)
        return is_small

    def run(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if _direct_call.module is module:  # `run_layers` could not import the module.
            return self.run_python(module, args, kwargs)
        if any(self.hook_tables):
            return self.descend(module, args, kwargs, "it or a submodule has a hook")
        is_replayable = get_saved_tensors_hooks(False) is not None
        cache = self.caches.get(is_replayable)
        if cache is not None:
            result = cache.graphs.run(module, args, kwargs)
            if result is not cache.miss:
                return result
        if self.needs_capture is None:
            self.needs_capture = not _is_known(module)
        if not self.needs_capture:
            return self.descend(module, args, kwargs, None)
        session = self.get_session()
        if cache is not None and (reason := cache.request_capture(session, module)):
            return self.descend(module, args, kwargs, reason)
        self.hook_tables = torch_private.get_hook_tables(module)
        if not self.hook_tables:
            if cache is not None:
                return cache.capture_and_run(session, module, args, kwargs, self.descend)
            self.caches[is_replayable] = session.get_cache(module, is_replayable)
        return self.run(module, args, kwargs)

    def descend(self, module: nn.Module, args: Any, kwargs: Any, reason: str | None) -> Any:
        """Runs the call without a graph. `reason` is why, or None if the module needs none."""
        if getattr(module, CHILDREN):
            _attach_children(module, self.get_session(), type(self))
        if len(args) == 1 and not kwargs:
            if type(module).forward is nn.Sequential.forward and torch_private.is_plain_call(
                module
            ):
                return run_layers(module, args[0])  # type: ignore[arg-type]
            if not self.needs_capture:
                previous, _direct_call.module = _direct_call.module, module
                try:
                    return run_layers((module,), args[0])
                finally:
                    _direct_call.module = previous
        return self.run_python(module, args, kwargs)

    def run_python(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Runs the module's hooks and `forward` as written."""
        if not isinstance(module, REDIRECTED_LAYERS):
            return plain_call(module, *args, **kwargs)
        with RedirectionMode(self.replacements):
            return plain_call(module, *args, **kwargs)


def _is_known(module: nn.Module | None) -> bool:
    """Whether `run_layers` can run all of the module."""
    if not isinstance(module, nn.Sequential):
        return is_known_layer(module)
    has_known_forward = type(module).forward is nn.Sequential.forward or is_known_layer(module)
    return has_known_forward and all(map(_is_known, torch_private.get_children(module)))


@functools.lru_cache(maxsize=256, typed=True)  # A class of `fastcnn.nn` equals its base class.
def _is_entry_point_type(module_type: type[nn.Module]) -> bool | None:
    """Whether accelerating such a submodule alone can be faster. Others get no override.

    None means that it can if the submodule has children or tensors.
    """
    if module_type.forward is nn.Module.forward or issubclass(module_type, ScriptModule):
        return False
    if issubclass(module_type, nn.Sequential):
        return True
    package = module_type.__module__
    if package.startswith("fastcnn.nn."):
        return False
    if module_type is nn.CrossEntropyLoss:
        return True
    if package == nn.utils.parametrize.__name__:  # It derives a class for each layer.
        return issubclass(module_type, REDIRECTED_LAYERS)
    if package.startswith("torch.nn."):
        is_trivial = package == nn.ReLU.__module__ or module_type in _LAYERS_WITHOUT_KERNELS
        return id(module_type) in LAYER_TYPES and not is_trivial
    return None


def attach_all(model: nn.Module, session: Session, accelerator_type: type[Accelerator]) -> None:
    """Modules that are already accelerated keep their session and their graphs."""
    override = vars(model).get(CALL_OVERRIDE)
    if not (isinstance(override, Accelerator) and override.get_module() is model):
        _attach(model, accelerator_type)
    accelerator = vars(model)[CALL_OVERRIDE]
    accelerator.session = accelerator.session or session
    for module in model.modules():
        _attach_children(module, accelerator.session, accelerator_type)


def _attach_children(
    module: nn.Module, session: Session, accelerator_type: type[Accelerator]
) -> None:
    """Attaches to the nearest entry points in `module`, which may have changed since last time."""
    for child in getattr(module, CHILDREN).values():
        if child is None:
            continue
        override = vars(child).get(CALL_OVERRIDE)
        if override is None:
            has_children = bool(getattr(child, CHILDREN))
            is_entry_point = _is_entry_point_type(type(child))  # type: ignore[arg-type]
            if is_entry_point is None:
                is_entry_point = has_children or torch_private.has_own_tensors(child)
            if is_entry_point:
                _attach(child, accelerator_type)
                override = vars(child)[CALL_OVERRIDE]
            elif has_children:
                _attach_children(child, session, accelerator_type)
        if isinstance(override, Accelerator) and override.session is None:
            override.session = session


class _Copier(_Attachment):
    """torch drops the Accelerator from a deep copy or a pickle. This attaches a new one."""

    def __reduce__(self) -> tuple[Any, ...]:
        return self.reduce_to(_attach)

    def __call__(self) -> Any:
        """Pickles of version 0.2 store the copier in place of the method `REPLICATE`."""
        module = self.get_module()
        return getattr(type(module), REPLICATE)(module)


def _attach(model: nn.Module, accelerator_type: type[Accelerator] = Accelerator) -> _Copier:
    """Saved pickles refer to this function by name."""
    copier = _Copier(model)
    ignored = [*getattr(type(model), SCRIPT_IGNORES, ()), CALL_OVERRIDE, _COPIER, SCRIPT_IGNORES]
    vars(model).update(
        {CALL_OVERRIDE: accelerator_type(model), _COPIER: copier, SCRIPT_IGNORES: ignored}
    )
    return copier

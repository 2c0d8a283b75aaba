"""The private torch APIs that fastcnn uses, except those in torch_private_dynamo.py."""

import functools
import operator
import re
import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.nn.modules import module as _module

_C = torch._C

# Absent from CPU-only builds, which never call them.
get_current_raw_stream = getattr(_C, "_cuda_getCurrentRawStream", int)
get_current_device = getattr(_C, "_cuda_getDevice", int)
is_stream_capturing = getattr(_C, "_cuda_isCurrentStreamCapturing", bool)
end_allocate_to_pool: Any = getattr(_C, "_cuda_endAllocateToPool", None)
release_pool: Any = getattr(_C, "_cuda_releasePool", None)

is_any_autocast_enabled = _C._is_any_autocast_enabled
is_cudnn_deterministic = _C._get_cudnn_deterministic
is_cudnn_enabled = _C._get_cudnn_enabled
is_deterministic = _C._get_deterministic_algorithms
disable_autocast = _C._DisableAutocast
is_functorch_active = _C._are_functorch_transforms_active
foreach_add = torch._foreach_add_
foreach_copy = torch._foreach_copy_
foreach_mul = torch._foreach_mul
get_storage_use_count = _C._storage_Use_Count
# A no-op with retain_graph=True.
clear_saved_tensors = _C._FunctionBase.maybe_clear_saved_tensors  # type: ignore[attr-defined]
is_graph_retained = _C._autograd._get_current_graph_task_keep_graph
is_jit_tracing = _C._is_tracing
get_legacy_reduction = torch.nn._reduction.legacy_get_string
get_fp32_precision = _C._get_fp32_precision_getter
conv2d_forward = torch.nn.Conv2d._conv_forward
BatchNorm = torch.nn.modules.batchnorm._BatchNorm  # The base class of all batch norms.
Conv = torch.nn.modules.conv._ConvNd  # Of all convs, including transposed ones.

# Private members that fastcnn's layers access through `self`: TorchScript cannot compile a wrapper.
INHERITED = {
    "_conv_forward": torch.nn.Conv2d,
    "_reversed_padding_repeated_twice": torch.nn.Conv2d,
    "_output_padding": torch.nn.ConvTranspose2d,
    "_check_input_dim": torch.nn.BatchNorm2d,
}

# The tensor types that torch's own tracers pass in place of real ones.
TRACER_TENSORS = (FakeTensor, FunctionalTensor)


def is_dispatch_mode_active() -> bool:
    return bool(
        _C._len_torch_dispatch_stack()
        or (
            _C._is_torch_function_mode_enabled()
            and torch._ops._len_torch_dispatch_stack_pre_dispatch()
        )
    )


def are_only_user_dispatch_modes_active() -> bool:
    """Whether a dispatch mode is active, and none is a tracer's (fake, proxy or functional)."""
    modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    return bool(modes) and not (
        any(mode.is_infra_mode() for mode in modes)
        or torch._ops._len_torch_dispatch_stack_pre_dispatch()
    )


def is_dynamo_resolving_super() -> bool:
    """Whether the calling `__eq__` was invoked by Dynamo's `__mro__.index(cls)` for `super()`.

    That search must compare classes by identity, or `super().__init__()` recurses forever.
    """
    if torch.compiler.is_dynamo_compiling():  # Dynamo is tracing a comparison in user code.
        return False
    return sys._getframe(2).f_code.co_name == "_resolved_getattr_and_source"


def is_intercepted() -> bool:
    """Whether a tracer, a dispatch mode or a function transform must see each operator.

    This runs on every call, so it repeats other predicates to avoid their Python frames.
    """
    return bool(
        _C._len_torch_dispatch_stack()
        or forward_ad._current_level >= 0
        or is_functorch_active()
        or is_jit_tracing()
        or (_C._is_torch_function_mode_enabled() and is_dispatch_mode_active())
    )


def get_native_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python wrapper, which only functorch needs."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def mark_constant(function: Callable[..., bool]) -> Callable[..., bool]:
    """`torch.compiler.assume_constant_result`, without importing Dynamo (about 1 s)."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def bind_storage_use_count(tensor: Tensor) -> Callable[[], int]:
    """Returns a function that counts the references to the storage, while the tensor lives."""
    return functools.partial(get_storage_use_count, tensor.untyped_storage()._cdata)


def is_in_backward() -> bool:
    return _C._current_graph_task_id() != -1


def is_backward_entry_frame(frame: FrameType) -> bool:
    """Whether the frame is that of the Python function which calls autograd's engine."""
    return frame.f_code is torch.autograd.graph._engine_run_backward.__code__


def stall_stream(cycles: int) -> None:
    torch.cuda._sleep(cycles)


def has_saved_tensors_hooks() -> bool:
    return _C._autograd._top_saved_tensors_default_hooks(False) is not None


def is_forward_ad_active() -> bool:
    return forward_ad._current_level >= 0


def has_global_module_hooks() -> bool:
    return bool(
        _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
    )


def is_module_call_patched() -> bool:
    """Tracers such as torch.fx patch `Module.__call__` during tracing."""
    return torch.nn.Module.__call__ is not torch.nn.Module._wrapped_call_impl


def are_module_calls_observed() -> bool:
    """Whether a global hook or a tracer must see the call of each module.

    make_fx intercepts module calls as symbolic_trace does, but it records only operators.
    """
    return bool(
        _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
        or (
            _module.Module.__call__ is not _module.Module._wrapped_call_impl
            and not (torch.compiler.is_compiling() or is_dispatch_mode_active())
        )
    )


# Attributes of `torch`.
ASSERT_FUNCTION, DYNAMO_PACKAGE = "_assert", "_dynamo"
TELEMETRY_FUNCTION = "_log_api_usage_once"  # A no-op outside Meta's builds.
# Attributes of a module.
CHILDREN, PARAMETERS, BUFFERS = "_modules", "_parameters", "_buffers"
CONV_FORWARD, PAD_AMOUNTS = "_conv_forward", "_reversed_padding_repeated_twice"
HOOK_TABLES = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"


def is_plain_call(module: torch.nn.Module) -> bool:
    """Whether a call runs the class's `forward` and nothing else, global hooks aside."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or not isinstance(module._compiled_call_impl, PLAIN_OVERRIDES)
        or "forward" in module.__dict__
    )


def get_hook_tables(model: torch.nn.Module) -> list[dict[int, Any]]:
    """The non-empty hook tables of the model and its submodules. Removing a hook updates them."""
    return [
        table
        for m in model.modules()
        for table in (
            m._forward_hooks,
            m._forward_pre_hooks,
            m._backward_hooks,
            m._backward_pre_hooks,
        )
        if table
    ]


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Whether the optimizer has a step hook, or one of its parameters has a gradient hook."""
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or any(
            parameter._backward_hooks or parameter._post_accumulate_grad_hooks
            for group in optimizer.param_groups
            for parameter in group["params"]
        )
    )


def register_script_replacement(function: Any, replacement: Any) -> None:
    """Makes TorchScript compile calls of `function` as calls of `stand_in`."""
    builtin = torch.jit._builtins._find_builtin(replacement)
    boolean_dispatched = torch._jit_internal.boolean_dispatched
    if builtin:
        torch.jit._builtins._register_builtin(function, builtin)
    elif replacement in boolean_dispatched:
        boolean_dispatched[function] = boolean_dispatched[replacement]
    else:
        function.__prepare_scriptable__ = lambda: replacement


def is_materialized(tensor: Tensor) -> bool:
    """False if the storage does not hold the values: a batched tensor (`is_grads_batched`),
    a ZeroTensor (the gradient of `sgn`), or a view with the negative bit (`conj().imag`)."""
    return _C._has_storage(tensor) and not (tensor._is_zerotensor() or tensor.is_neg())


get_version = operator.attrgetter("_version")  # Of a tensor.
# False in `autograd.grad`, and in `backward` with `inputs`.
is_full_backward = torch.autograd.Variable._execution_engine.is_checkpoint_valid
will_execute_node = _C._will_engine_execute_node


def get_unchecked_saved_tensors(ctx: Any) -> list[Tensor]:
    """`ctx.saved_tensors` without the version check, the unpack hooks and the outputs' history."""
    return [saved.data for saved in ctx._raw_saved_tensors]


# The attribute that `Module.__call__` runs instead of `plain_call`, and DataParallel's copy method.
CALL_OVERRIDE, REPLICATE = "_compiled_call_impl", "_replicate_for_data_parallel"
SCRIPT_IGNORES = "__jit_ignored_attributes__"
plain_call = torch.nn.Module._call_impl

_eval_frame = _C._dynamo.eval_frame
get_frame_callback = _eval_frame.get_eval_frame_callback


class TransparentOverride:
    """Base class of a `CALL_OVERRIDE` that is equivalent to `plain_call`, so may be bypassed."""


PLAIN_OVERRIDES = type(None), TransparentOverride


def skip_frame(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps `torch.compile` from converting `function` as a frame of its own. It may inline it."""
    action = _eval_frame._FrameAction
    strategy = _eval_frame._FrameExecStrategy(action.SKIP, action.DEFAULT)
    _eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


@skip_frame
def inspect_module_call() -> tuple[torch.nn.Module, bool]:
    """For a `CALL_OVERRIDE`: the module being called, and whether something observes the call.

    torch does not pass the module, and a copy of a module's `__dict__` shares its override. The
    observers are global hooks, tracers, dispatch modes and function transforms. This runs on every
    call, so it repeats the predicates above to avoid their Python frames.
    """
    return sys._getframe(2).f_locals["self"], bool(
        _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
        or _module.Module.__call__ is not _module.Module._wrapped_call_impl
        or forward_ad._current_level >= 0
        or get_frame_callback()
        or is_jit_tracing()
        or is_functorch_active()
        or _C._len_torch_dispatch_stack()
        or (_C._is_torch_function_mode_enabled() and is_dispatch_mode_active())
    )


get_saved_tensors_hooks = _C._autograd._top_saved_tensors_default_hooks


def get_children(module: torch.nn.Module) -> Iterable[torch.nn.Module | None]:
    """`module.children()` without its generator frames. It keeps duplicates and None."""
    return module._modules.values()


def has_own_tensors(module: torch.nn.Module) -> bool:
    return bool(module._parameters or module._buffers)


# Dynamo takes a second to import, so only the function below imports it.


def _is_fastcnn_backend() -> bool:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    backend = InstructionTranslator.current_tx().output.compiler_fn
    return str(getattr(backend, "__name__", "")).startswith("fastcnn")


_is_fastcnn_backend._dynamo_marked_constant = True  # type: ignore[attr-defined]


def is_capturing_for_fastcnn() -> bool:
    """Whether Dynamo is tracing for fastcnn's backend, which requires torch's own operators."""
    return torch.compiler.is_dynamo_compiling() and _is_fastcnn_backend()


def get_example_value(value: Any) -> Any:
    """Returns the fake tensor that Dynamo recorded as an FX node's result, or None."""
    example_value = value.meta.get("example_value") if isinstance(value, torch.fx.Node) else None
    return example_value if isinstance(example_value, Tensor) else None


def get_size_hint(size: Any) -> int:
    """A symbolic size's value in the call being captured, or 2 if it depends on data."""
    hint = size.node.hint if isinstance(size, torch.SymInt) else size
    return 2 if hint is None else int(hint)


def get_module_path(node: torch.fx.Node) -> str:
    """The dotted name, within the model, of the innermost module that made a graph node."""
    stack = node.meta.get("nn_module_stack", {}).values()
    expression = next((path for path, _ in reversed(stack)), "")  # As in L['model'].layers[0].
    return ".".join([word for word in re.findall(r"\w+", expression) if word != "_modules"][2:])


def is_checkpoint(node: torch.fx.Node) -> bool:
    return getattr(node.target, "__name__", "").endswith("_activation_checkpoint")


def get_checkpoint_context(region: torch.fx.GraphModule) -> Any:
    return region.meta.get("_checkpoint_context_fn")

"""The private TorchDynamo APIs that fastcnn uses. Importing this imports Dynamo."""

import contextlib
import functools
import itertools
import logging
import os
import random
import threading
import types
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list, set_eval_frame
from torch._dynamo import config, convert_frame, exc, guards, optimize, trace_rules, variables
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.types import ConvertFrameReturn
from torch._dynamo.variables.functions import (
    LocalGeneratorObjectVariable,
    WrapperUserFunctionVariable,
)
from torch._logging._internal import trace_log
from torch.fx import GraphModule
from torch.fx.experimental import _config as shape_config

from .locks import hold_during_fork

Backend = Callable[[GraphModule, Sequence[Any]], Callable[..., Any]]

# With these, a graph is valid whenever its guards pass, and raises what eager code would.
_SETTINGS = {
    "skip_nnmodule_hook_guards": False,  # Otherwise a hook added after the capture would never run.
    "skip_tensor_guards_with_matching_dict_tags": False,  # `Module.to` keeps the dictionaries.
    "specialize_float": True,  # Fusion needs `negative_slope` and `p` as constants.
    "rewrite_assert_with_torch_assert": False,  # It would raise RuntimeError.
    "invalidate_compile_context_weakrefs": True,  # Otherwise `swap_tensors` would raise.
}
_WHOLE_CALL_SETTINGS = {
    "optimize_ddp": False,  # Eager autograd already overlaps with DDP's communication.
    "record_runtime_overhead": False,
    "suppress_errors": False,
    "recompile_limit": 1024,  # The caller has its own limit.
    "accumulated_recompile_limit": 1024,
}

# In nodes of a size's expression tree. A ResNet needs 7. TensorFlow's "same" padding triples the
# count in each layer, and SymPy then takes minutes for one model.
MAX_SIZE_EXPRESSION_NODES = 40

# The positions of `compiler_fn` and `one_graph` among the arguments of `convert_frame._compile`.
_COMPILER_FN_INDEX, _ONE_GRAPH_INDEX = 5, 6

# A fork waits for a running capture. Otherwise the child would inherit Dynamo's locks and flags.
_lock = convert_frame.compile_lock
hold_during_fork(_lock)


class CaptureError(Exception):
    """The call cannot be captured as one graph. The message gives the reason."""


class Checker(Protocol):
    """Checks what Dynamo traces. A `get_*_violation` method returns a reason to stop, or None."""

    def is_trusted(self, code: types.CodeType) -> bool: ...
    def get_opcode_violation(self, opname: str) -> str | None: ...
    def get_value_violation(self, value: object) -> str | None: ...
    def get_type_violation(self, value_type: type) -> str | None: ...
    def get_tensor_attribute_violation(self, name: str) -> str | None: ...
    def get_node_violation(self, node: torch.fx.Node) -> str | None: ...


class Trace:
    """Applies a `Checker` to the current thread's tracing, and stops at the first violation."""

    def __init__(self, checker: Checker) -> None:
        self.checker = checker
        self.violation: str | None = None
        self.location = ""
        self.instruction_count = 0

    def report(self, violation: str | None) -> None:
        """Dynamo catches some exceptions, so every later check raises the violation again."""
        if violation is not None and self.violation is None:
            self.violation = violation + self.location
        if self.violation is not None:
            raise CaptureError(self.violation)

    def check_instruction(self, translator: Any) -> None:
        self.instruction_count += 1
        code, index = translator.f_code, translator.instruction_pointer
        if index is None or not self.is_checked(translator):
            return
        instruction = translator.instructions[index]
        line = instruction.starts_line or translator.lineno
        self.location = f" ({os.path.basename(code.co_filename)}:{line})"
        self.report(self.checker.get_opcode_violation(instruction.opname))
        # An exception that the graph raises when it runs would bypass the handler.
        if handler := instruction.exn_tab_entry:
            self.report(self.checker.get_opcode_violation(handler.target.opname))
        if instruction.opname in ("LOAD_ATTR", "STORE_ATTR") and _is_tensor(translator.stack[-1]):
            name = instruction.argval if instruction.opname == "LOAD_ATTR" else "__setattr__"
            self.report(self.get_tensor_attribute_violation(name))

    def is_checked(self, translator: Any) -> bool:
        is_generated = translator.is_tracing_resume_prologue
        return not (is_generated or self.checker.is_trusted(translator.f_code))

    def get_tensor_attribute_violation(self, name: str) -> str | None:
        return self.checker.get_tensor_attribute_violation(name)

    def check_variable(self, translator: Any, variable: Any) -> None:
        if self.is_checked(translator):
            self.report(self._get_variable_violation(variable.unwrap()))
            self.check_size(variable.unwrap())

    def check_size(self, variable: Any) -> None:
        size = vars(variable).get("sym_num")
        if isinstance(size, torch.SymInt) and (
            _count_expression_nodes(size.node.expr) > MAX_SIZE_EXPRESSION_NODES
        ):
            self.report("computes a size whose formula is too long for a graph of all sizes")

    def _get_variable_violation(self, variable: Any) -> str | None:
        # Realizing a lazy variable would add guards, so this reads only what is already there.
        if not variable.is_realized():
            return self.checker.get_value_violation(variable.peek_value())
        fields = vars(variable)
        if "name" in fields and "obj" in fields:  # An attribute that Dynamo resolves when called.
            is_tensor = _is_tensor(variable.obj)
            return self.get_tensor_attribute_violation(variable.name) if is_tensor else None
        for name in ("wrapper_obj", "value", "fn"):
            if name in fields and not _is_variable(fields[name]):
                return self.checker.get_value_violation(fields[name])
        if type(variable).__name__ in ("NullVariable", "DeletedVariable", "CellVariable"):
            return None
        if type(variable).__name__.endswith("BuiltinVariable"):
            return self.checker.get_value_violation(variable.as_python_constant())
        try:
            return self.checker.get_type_violation(variable.python_type())
        except NotImplementedError:
            return f"uses a {type(variable).__name__.removesuffix('Variable')}"

    def check_mutation(self, _side_effects: Any, variable: Any) -> None:
        if type(variable.mutation_type).__name__.endswith("Existing"):
            self.report("modifies an object that outlives the call")

    def check_wrapper_call(self, wrapper: Any, translator: Any, *_: Any) -> None:
        """Dynamo calls the function inside the wrapper. A property's getter is never pushed."""
        if self.is_checked(translator):
            self.report(self.checker.get_value_violation(wrapper.wrapper_obj))

    def check_returned_generator(self, *_: Any) -> None:
        self.report("returns a generator, which Dynamo would exhaust")

    def check_graph(self, graph_module: GraphModule) -> None:
        self.location = ""
        for node in graph_module.graph.nodes:
            self.report(self.checker.get_node_violation(node))
            if node.meta.get("unbacked_bindings"):
                self.report(f"the size or value of {node.name} depends on a tensor's data")

    @contextlib.contextmanager
    def install(self) -> Iterator[None]:
        """The caller holds `_lock`, so no other thread is tracing."""
        with (
            _call_before(InstructionTranslatorBase, "step", self.check_instruction),
            _call_before(InstructionTranslatorBase, "push", self.check_variable),
            _call_before(SideEffects, "check_allowed_side_effect", self.check_mutation),
            _call_before(WrapperUserFunctionVariable, "call_function", self.check_wrapper_call),
            _call_before(
                LocalGeneratorObjectVariable, "reconstruct", self.check_returned_generator
            ),
        ):
            yield


class _GraphBreakingTrace(Trace):
    """For `torch.compile`, where a violation is a graph break, and Python runs the construct.

    Dynamo itself breaks the graph at tensor hooks.
    """

    def report(self, violation: str | None) -> None:
        if violation is not None:
            explanation = f"A graph may not preserve what this code does: it {violation}."
            exc.unimplemented(gb_type="fastcnn", context="", explanation=explanation, hints=[])

    def get_tensor_attribute_violation(self, name: str) -> str | None:
        return None

    def check_size(self, variable: Any) -> None:
        pass


def check_compilations(backend_names: Collection[str], checker: Checker) -> None:
    """From now on, `torch.compile` with one of these backends applies `checker` and `_SETTINGS`.

    A backend is called only after tracing, which is too late for either.
    """
    compile_frame = convert_frame._compile

    def compile_checked(*args: Any, **kwargs: Any) -> Any:
        backend, is_fullgraph = args[_COMPILER_FN_INDEX], args[_ONE_GRAPH_INDEX]
        if getattr(backend, "__name__", None) not in backend_names:
            return compile_frame(*args, **kwargs)
        checks = (
            contextlib.nullcontext() if is_fullgraph else _GraphBreakingTrace(checker).install()
        )
        with _lock, _apply_settings(_SETTINGS), checks:
            return compile_frame(*args, **kwargs)

    convert_frame._compile = compile_checked


def _apply_settings(settings: dict[str, Any]) -> contextlib.AbstractContextManager[Any]:
    """Older versions of torch lack some settings, and the behaviour that they turn off."""
    return config.patch({name: value for name, value in settings.items() if hasattr(config, name)})


@functools.lru_cache(maxsize=1024)
def _count_expression_nodes(expression: Any) -> int:
    return 1 + sum(map(_count_expression_nodes, expression.args))


def _is_variable(value: object) -> bool:
    return issubclass(type(value), variables.VariableTracker)


def _is_tensor(variable: Any) -> bool:
    if not _is_variable(variable):
        return False
    if not variable.is_realized():
        return issubclass(variable.peek_type(), torch.Tensor)
    return isinstance(variable.unwrap(), variables.TensorVariable)


@contextlib.contextmanager
def _replace_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _call_before(
    owner: type, name: str, observer: Callable[..., None]
) -> contextlib.AbstractContextManager[None]:
    method = getattr(owner, name)

    def observed(*args: Any, **kwargs: Any) -> Any:
        observer(*args, *kwargs.values())
        return method(*args, **kwargs)

    return _replace_attribute(owner, name, observed)


def _ignore_conv_backend_thresholds() -> contextlib.AbstractContextManager[None]:
    """Drops the guards on the sizes at which ATen changes its convolution backend.

    Each layer has its own threshold, and a graph would be valid only between two of them.
    """
    select_backend = torch._C._select_conv_backend

    def select_unguarded(*args: Any, **kwargs: Any) -> Any:
        context = torch._guards.TracingContext.try_get()
        if context is None:  # Another thread.
            return select_backend(*args, **kwargs)
        with context.fake_mode.shape_env.suppress_guards():  # type: ignore[union-attr]
            return select_backend(*args, **kwargs)

    return _replace_attribute(torch._C, "_select_conv_backend", select_unguarded)


@contextlib.contextmanager
def _skip_log_formatting() -> Iterator[None]:
    """Dynamo formats each graph if `trace_log` has a handler, and a source line for each guard."""
    with contextlib.ExitStack() as patches:
        if "TORCH_LOGS" not in os.environ:
            patches.enter_context(_replace_attribute(trace_log, "handlers", []))
            patches.enter_context(
                _replace_attribute(guards, "get_verbose_code_part", lambda code, _: code)
            )
        yield


@contextlib.contextmanager
def _silence_logs() -> Iterator[None]:
    """Drops warnings, and the records that this thread sends to torch's loggers."""
    thread = threading.get_ident()

    def is_visible(record: logging.LogRecord) -> bool:
        return record.thread != thread or "TORCH_LOGS" in os.environ

    loggers = [
        logger
        for name, logger in list(logging.root.manager.loggerDict.items())
        if name.startswith("torch.") and isinstance(logger, logging.Logger)
    ]
    for logger in loggers:
        logger.addFilter(is_visible)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger in loggers:
            logger.removeFilter(is_visible)


class _GeneratorRewindGuard:
    """After tracing, Dynamo rewinds the global generators, so other threads would repeat draws.

    Tracing itself draws nothing. Part of the rewinding is native and outside of `_lock`.
    """

    setters = (random, "setstate"), (torch.random, "set_rng_state"), (torch.cuda, "set_rng_state")

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.thread_ids: list[int] = []
        self.patches = contextlib.ExitStack()
        hold_during_fork(self.lock)

    @contextlib.contextmanager
    def skip_rewinds(self) -> Iterator[None]:
        """Makes the setters no-ops in this thread."""
        trace_rules.get_torch_obj_rule_map()  # It must cache the original setters.
        with self.lock:
            for owner, name in () if self.thread_ids else self.setters:
                self._patch_setter(owner, name)
            self.thread_ids.append(threading.get_ident())
        try:
            yield
        finally:
            with self.lock:
                self.thread_ids.remove(threading.get_ident())
                if not self.thread_ids:
                    self.patches.close()

    def _patch_setter(self, owner: Any, name: str) -> None:
        setter = getattr(owner, name)

        def set_state(*args: Any, **kwargs: Any) -> None:
            if threading.get_ident() not in self.thread_ids:
                setter(*args, **kwargs)

        setattr(owner, name, set_state)
        self.patches.callback(setattr, owner, name, setter)


_generator_rewind_guard = _GeneratorRewindGuard()

MISS = object()  # The result of a call for which no graph exists.
_serial_numbers = itertools.count()
_plain_call = torch.nn.Module._call_impl
_DISABLE_WRAPPER_CODE = torch.compiler.disable(lambda: None).__code__
_is_tracing = torch.compiler.is_dynamo_compiling


def _call_module(module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
    """Dynamo runs a graph in place of this body if the graph's guards pass."""
    return _plain_call(module, *args, **kwargs) if _is_tracing() else MISS


class GuardedGraphs:
    """Whole-call graphs, each with the guards that Dynamo's frame hook checks natively."""

    def __init__(self) -> None:
        # Dynamo stores graphs on a code object, and their callables in its function's globals.
        code = _call_module.__code__.replace(co_name=f"accelerated_{next(_serial_numbers)}")
        self.function = types.FunctionType(code, dict(globals()))

    def count_graphs(self) -> int:
        """`torch.compiler.reset` sets this back to 0."""
        return len(_debug_get_cache_entry_list(self.function.__code__))

    def run(self, module: torch.nn.Module, args: Any, kwargs: Any, callback: Any = False) -> Any:
        """The call's result, or MISS. `callback=False` is Dynamo's run-only mode."""
        previous = set_eval_frame(callback)
        try:
            return self.function(module, args, kwargs)
        finally:
            set_eval_frame(previous)

    def capture_and_run(
        self,
        module: torch.nn.Module,
        args: Any,
        kwargs: Any,
        backend: Backend,
        trace: Trace,
        dynamic: bool | None,
    ) -> Any:
        """Adds a graph and runs it. On failure, sets `trace.violation` and returns MISS.

        `dynamic` is as in `torch.compile`. Errors that the graph raises when it runs propagate.
        """

        def fastcnn_checked(graph_module: GraphModule, inputs: Sequence[Any]) -> Any:
            trace.check_graph(graph_module)
            return backend(graph_module, inputs)

        convert = getattr(optimize(fastcnn_checked, nopython=True), "callback", None)
        settings = _SETTINGS | _WHOLE_CALL_SETTINGS
        settings["assume_static_by_default"] = not dynamic
        settings["automatic_dynamic_shapes"] = dynamic is None

        graph_count = self.count_graphs()

        def callback(frame: Any, *caches: Any) -> Any:
            if frame.f_code is not self.function.__code__ or convert is None:
                return ConvertFrameReturn(apply_to_code=False)
            with (
                _lock,
                _apply_settings(settings),
                _ignore_conv_backend_thresholds(),
                _skip_log_formatting(),
                # Otherwise a square image would make height and width one symbol.
                shape_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
                _silence_logs(),
                trace.install(),
            ):
                if self.count_graphs() != graph_count:  # Another thread held the lock.
                    return ConvertFrameReturn(apply_to_code=False)
                try:
                    converted = convert(frame, *caches)
                except Exception as error:
                    trace.violation = trace.violation or _describe_error(error) + trace.location
                else:
                    if converted.guarded_code is not None and trace.violation is None:
                        self._unwrap_graphs()
                        return converted
            return ConvertFrameReturn(apply_to_code=False)

        with _generator_rewind_guard.skip_rewinds():
            result = self.run(module, args, kwargs, callback)
        if result is MISS and trace.violation is None and self.count_graphs() != graph_count:
            result = self.run(module, args, kwargs)
            if result is MISS:
                return self.capture_and_run(module, args, kwargs, backend, trace, dynamic)
        if result is MISS and trace.violation is None:
            trace.violation = "Dynamo is disabled, or found no tensor operation"
        return result

    def _unwrap_graphs(self) -> None:
        """Dynamo wraps each graph in `torch.compiler.disable`, which costs three Python frames."""
        namespace = self.function.__globals__
        for name, value in list(namespace.items()):
            if (
                name.startswith("__compiled_fn")
                and getattr(value, "__code__", None) is _DISABLE_WRAPPER_CODE
            ):
                namespace[name] = _suspend_frame_hook(value._torchdynamo_orig_callable)


def _suspend_frame_hook(graph: Callable[..., Any]) -> Callable[..., Any]:
    def run_graph(*inputs: Any) -> Any:
        previous = set_eval_frame(None)
        try:
            return graph(*inputs)
        finally:
            set_eval_frame(previous)

    return run_graph


def _describe_error(error: Exception) -> str:
    cause = getattr(error, "inner_exception", error)  # What the backend raised, if anything.
    first_line = str(cause).strip().partition("\n")[0]
    return f"{type(cause).__name__}: {first_line}"

"""Each private name of torch's still means what fastcnn takes it to mean."""

import copy
import importlib
import inspect
import sys

import pytest
import torch
from functorch import compile as functorch_compile
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.modules import module as module_hooks
from torch.utils.checkpoint import checkpoint, noop_context_fn
from torch.utils.flop_counter import FlopCounterMode

from fastcnn import torch_private as private
from tests.support import torchscript
from tests.support.kernel_harness import use_gpu_flags

X = torch.ones(2)


def seen_inside(transform, probe):
    """What `probe(x)` returns inside the function that `transform` is given."""
    seen = []

    def function(x):
        seen.append(probe(x))
        return x + 1

    transform(function)
    return seen[0]


def is_call_observed():
    def override():
        module, is_observed = private.inspect_module_call()
        assert module is layer
        return is_observed

    layer = torch.nn.ReLU()
    setattr(layer, private.CALL_OVERRIDE, override)
    return layer._wrapped_call_impl()


@pytest.mark.parametrize(
    ("flag", "context"),
    [
        (is_call_observed, lambda: FlopCounterMode(display=False)),
        (is_call_observed, forward_ad.dual_level),
        (lambda: private.get_saved_tensors_hooks(False), torch.autograd.graph.save_on_cpu),
        (private.is_any_autocast_enabled, lambda: torch.autocast("cpu")),
        (private.is_dispatch_mode_active, lambda: FlopCounterMode(display=False)),
        (private.are_only_user_dispatch_modes_active, lambda: FlopCounterMode(display=False)),
        (private.has_saved_tensors_hooks, torch.autograd.graph.save_on_cpu),
        (private.is_forward_ad_active, forward_ad.dual_level),
    ],
)
def test_flags_of_contexts(flag, context):
    assert not flag()
    with context():
        assert flag()


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize(
    ("flag", "transform"),
    [
        (private.is_functorch_active, lambda f: torch.vmap(f)(X)),
        (private.is_jit_tracing, lambda f: torchscript.trace(f, X)),
        (private.is_dispatch_mode_active, lambda f: make_fx(f, pre_dispatch=True)(X)),
        (private.is_module_call_patched, torch.fx.symbolic_trace),
    ],
)
def test_flags_of_transforms(flag, transform):
    assert seen_inside(transform, lambda x: flag() and is_call_observed())
    assert not flag() and not is_call_observed()


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_tracer_modes_are_not_user_modes(pre_dispatch):
    def trace(function):
        with FlopCounterMode(display=False):
            make_fx(function, pre_dispatch=pre_dispatch)(X)

    assert not seen_inside(trace, lambda x: private.are_only_user_dispatch_modes_active())


def test_is_dynamo_resolving_super():
    results = set()

    class Metaclass(type):
        __hash__ = type.__hash__

        def __eq__(cls, other):
            results.add(private.is_dynamo_resolving_super())
            return cls is other

    class Subclass(torch.nn.Dropout, metaclass=Metaclass):
        pass

    assert Subclass not in [torch.nn.Dropout]
    assert results == {False}
    torch.compile(lambda x: Subclass(0.0)(x), backend="eager")(X)
    assert True in results


def test_conv2d_forward():
    conv, x = torch.nn.Conv2d(1, 1, 3, padding=1, padding_mode="circular"), torch.randn(1, 3, 3)
    assert torch.equal(private.conv2d_forward(conv, x, conv.weight, conv.bias), conv(x))


def test_tracer_tensors():
    def compile_and_run(function):
        functorch_compile.aot_function(function, functorch_compile.nop)(X)

    assert seen_inside(compile_and_run, type) in private.TRACER_TENSORS
    assert seen_inside(lambda f: make_fx(f, tracing_mode="fake")(X), type) in private.TRACER_TENSORS


def test_deterministic():
    assert not private.is_deterministic()
    torch.use_deterministic_algorithms(True)
    try:
        assert private.is_deterministic()
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("tf32", [False, True])
@pytest.mark.parametrize("op", ["conv", "matmul"])
def test_precision_setting(op, tf32):
    with use_gpu_flags(tf32=tf32):
        assert (private.get_fp32_precision("cuda", op) == "tf32") == tf32


@pytest.mark.parametrize("value", [False, True])
def test_cudnn_settings(monkeypatch, value):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", value)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", not value)
    assert (private.is_cudnn_enabled(), private.is_cudnn_deterministic()) == (value, not value)


def test_disable_autocast():
    with torch.autocast("cpu"):
        with private.disable_autocast():
            assert (X @ X).dtype == torch.float32
        assert (X @ X).dtype == torch.bfloat16


def test_mark_constant():
    is_compiling = private.mark_constant(lambda: torch.compiler.is_dynamo_compiling())
    compiled = torch.compile(lambda x: x + is_compiling(), backend="eager", fullgraph=True)
    assert torch.equal(compiled(X), X)


def test_legacy_reduction():
    with pytest.warns(UserWarning, match="deprecated"):
        assert private.get_legacy_reduction(False, None) == "sum"


def test_direct_apply_and_what_a_backward_pass_can_see():
    seen = []

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x + 1

        @staticmethod
        def backward(ctx, grad):
            seen.append((private.is_graph_retained(), private.is_materialized(grad)))
            return grad

    x = X.clone().requires_grad_()
    y = private.get_native_apply(Probe)(x)
    torch.autograd.grad(y, x, torch.eye(2), retain_graph=True, is_grads_batched=True)
    torch.autograd.grad(y, x, X)
    assert seen == [(True, False), (False, True)]


def test_what_a_partial_backward_pass_can_see():
    x, y, seen = X.clone().requires_grad_(), X.clone().requires_grad_(), []

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, y):
            ctx.save_for_backward(x)
            return x + y

        @staticmethod
        def backward(ctx, grad):
            executed = [private.will_execute_node(node) for node, _ in ctx.next_functions]
            (saved,) = private.get_unchecked_saved_tensors(ctx)
            seen.append((private.is_full_backward(), *executed, saved.tolist()))
            return grad, grad

    loss = Probe.apply(x, y).sum()
    x.detach().add_(1)
    loss.backward(inputs=[y], retain_graph=True)
    loss.backward()
    assert seen == [(False, False, True, [2, 2]), (True, True, True, [2, 2])]


def test_version():
    x = X.clone()
    before = private.get_version(x)
    assert private.get_version(x.add_(1)) > before


HOOKS = ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"]


@pytest.mark.parametrize("kind", HOOKS)
def test_hooks(kind, monkeypatch):
    # torch remembers, for the process, which sort of global backward hook was registered first.
    monkeypatch.setattr(module_hooks, "_global_is_full_backward_hook", None)
    layer = torch.nn.ReLU()
    with getattr(layer, f"register_{kind}")(print):
        (table,) = private.get_hook_tables(torch.nn.Sequential(layer))
        assert not private.is_plain_call(layer)
    with getattr(module_hooks, f"register_module_{kind}")(print):
        assert private.has_global_module_hooks()
        assert is_call_observed()
    assert not table
    assert private.is_plain_call(layer)
    assert not private.has_global_module_hooks()


def test_a_compiled_module_is_not_plain():
    layer = torch.nn.ReLU()
    layer.compile(backend="eager")
    assert not private.is_plain_call(layer)


def test_conv_internals():
    conv = torch.nn.Conv2d(1, 1, 3, padding=(1, 2))
    assert list(getattr(conv, private.PAD_AMOUNTS)) == [2, 2, 1, 1]
    setattr(conv, private.CONV_FORWARD, lambda *arguments: "patched")
    assert conv(X) == "patched"


def test_every_conv_has_one_base_class():
    kinds = torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.ConvTranspose2d
    assert all(issubclass(kind, private.Conv) for kind in kinds)


def test_names_in_torch():
    assert importlib.import_module(f"torch.{private.DYNAMO_PACKAGE}").optimize
    with pytest.raises(AssertionError, match="message"):
        getattr(torch, private.ASSERT_FUNCTION)(False, "message")


def test_module_tables():
    norm = torch.nn.BatchNorm2d(1)
    assert vars(norm)[private.PARAMETERS]["weight"] is norm.weight
    assert vars(norm)[private.BUFFERS]["running_var"] is norm.running_var
    assert list(getattr(torch.nn.Sequential(norm), private.CHILDREN).values()) == [norm]
    assert isinstance(getattr(norm, private.CALL_OVERRIDE), private.PLAIN_OVERRIDES)
    for kind in "forward", "forward_pre", "full_backward", "full_backward_pre":
        with getattr(norm, f"register_{kind}_hook")(print):
            assert sum(len(getattr(norm, name)) for name in private.HOOK_TABLES) == 1


def test_are_module_calls_observed():
    assert not private.are_module_calls_observed()
    with torch.nn.modules.module.register_module_forward_hook(print):
        assert private.are_module_calls_observed()
    seen = []
    torch.fx.symbolic_trace(lambda x: seen.append(private.are_module_calls_observed()) or x)
    assert seen == [True]


def test_is_intercepted():
    seen = [private.is_intercepted()]
    torch.vmap(lambda x: seen.append(private.is_intercepted()) or x)(X)
    for mode in torch.autograd.forward_ad.dual_level, torch._subclasses.FakeTensorMode:
        with mode():
            seen.append(private.is_intercepted())
    assert seen == [False, True, True, True]


def test_get_frame_callback():
    @torch.compiler.disable(recursive=False)
    def has_callback():
        return bool(private.get_frame_callback())

    assert not has_callback() and torch.compile(lambda x: has_callback(), backend="eager")(X)


def test_foreach_add():
    counters = [torch.tensor(1), torch.tensor(5)]
    private.foreach_add(counters, 1)
    assert counters == [2, 6]


def test_foreach_copy():
    destination = torch.zeros(2, dtype=torch.bfloat16)
    private.foreach_copy((destination,), (X,))
    assert destination.tolist() == X.tolist()


def test_foreach_mul():
    (product,) = private.foreach_mul([X], 1)
    assert torch.equal(product, X) and product.data_ptr() != X.data_ptr()


def test_bind_storage_use_count():
    tensor = X.clone()
    count_references = private.bind_storage_use_count(tensor)
    before, alias = count_references(), tensor.detach()
    assert count_references() == before + 1
    del alias
    assert count_references() == before


def test_the_frame_that_runs_a_backward_pass():
    x, seen = X.clone().requires_grad_(), []

    def hook(_):
        seen.extend((private.is_in_backward(), private.is_backward_entry_frame(sys._getframe(1))))

    x.register_hook(hook)
    x.sum().backward()
    assert seen == [True, True]
    assert not (private.is_in_backward() or private.is_backward_entry_frame(sys._getframe()))


@pytest.mark.parametrize("retain_graph", [False, True])
def test_clear_saved_tensors(retain_graph):
    are_alive = []

    class Saving(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(saved := x * 2)
            ctx.storage = StorageWeakRef(saved.untyped_storage())
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            private.clear_saved_tensors(ctx)
            are_alive.append(not ctx.storage.expired())
            return grad

    Saving.apply(torch.ones(1, requires_grad=True)).backward(retain_graph=retain_graph)
    assert are_alive == [retain_graph]


def unscriptable(x, **options):
    raise NotImplementedError


def calls_unscriptable(x):
    return unscriptable(x)


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_script_as():
    private.register_script_replacement(unscriptable, torch.neg)
    assert torch.equal(torchscript.script(calls_unscriptable)(X), -X)


def test_step_hooks():
    weight = X.clone().requires_grad_()
    optimizer = torch.optim.SGD([weight])
    for register in (
        *(optimizer.register_step_pre_hook, optimizer.register_step_post_hook),
        *(weight.register_hook, weight.register_post_accumulate_grad_hook),
    ):
        with register(print):
            assert private.has_step_hooks(optimizer)
        assert not private.has_step_hooks(optimizer)


def test_batch_norm_is_the_base_of_every_kind():
    kinds = torch.nn.BatchNorm1d, torch.nn.BatchNorm3d, torch.nn.SyncBatchNorm
    assert all(issubclass(kind, private.BatchNorm) for kind in kinds)
    assert not issubclass(torch.nn.InstanceNorm2d, private.BatchNorm)


@pytest.mark.parametrize("name", private.INHERITED)
def test_torchs_own_forward_uses_each_inherited_name(name):
    layer = private.INHERITED[name](*[1] * (1 if "dim" in name else 3))
    layer.padding_mode = "reflect" if "padding_repeated" in name else "zeros"
    layer(x := torch.ones(2, 1, 3, 3))
    setattr(layer, name, getattr(layer, name) and None)
    with pytest.raises(TypeError):
        layer(x)


def test_the_signatures_of_inherited_methods():
    names = [*inspect.signature(torch.nn.Conv2d._conv_forward).parameters]
    assert names == ["self", "input", "weight", "bias"]
    layer = torch.nn.ConvTranspose2d(1, 1, 3, 2)
    arguments = torch.ones(1, 1, 2, 2), [6, 5], (2, 2), (0, 0), (3, 3), 2, (1, 1)
    assert layer._output_padding(*arguments) == [1, 0]


def test_get_storage_use_count():
    storage = torch.UntypedStorage(8)
    assert private.get_storage_use_count(storage._cdata) == 1
    tensor = torch.empty(0).set_(storage)
    assert private.get_storage_use_count(tensor.untyped_storage()._cdata) == 2


def test_the_call_override_and_the_plain_call():
    layer = torch.nn.ReLU()
    layer.register_forward_hook(lambda _, __, y: y + 1)
    setattr(layer, private.CALL_OVERRIDE, lambda x: "overridden")
    assert layer(X) == "overridden" and torch.equal(private.plain_call(layer, X), X + 1)
    assert torch.equal(copy.deepcopy(layer)(X), X + 1)


def test_data_parallel_replicates_by_that_name():
    assert f".{private.REPLICATE}()" in inspect.getsource(torch.nn.parallel.replicate)


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_script_ignores():
    layer = torch.nn.ReLU()
    layer.kept = layer.ignored = 1
    setattr(layer, private.SCRIPT_IGNORES, ["ignored"])
    scripted = torchscript.script(layer)
    assert scripted._c.hasattr("kept") and not scripted._c.hasattr("ignored")


def captured(function):
    """The function under capture, and the graphs that it is then captured as."""
    graphs = []

    def fastcnn_probe(graph, inputs):
        graphs.append(graph)
        return graph

    return torch.compile(function, backend=fastcnn_probe), graphs


def contexts():
    return noop_context_fn()


def test_what_a_captured_graph_shows():
    def run(model, x):
        y = model(x) + private.is_capturing_for_fastcnn()
        return checkpoint(torch.sin, y, use_reentrant=False, context_fn=contexts)

    model = torch.nn.Sequential(torch.nn.Sequential(torch.nn.Identity(), torch.nn.Tanh()))
    function, graphs = captured(run)
    for size in (3, 5):
        actual = function(model, torch.zeros(size))
    assert torch.equal(actual, torch.ones(5).sin()) and not private.is_capturing_for_fastcnn()
    nodes = list(graphs[-1].graph.nodes)
    (tanh,) = (node for node in nodes if node.target is torch.tanh)
    size = private.get_example_value(tanh).shape[0]
    assert isinstance(size, torch.SymInt) and private.get_size_hint(size) == 5
    assert private.get_module_path(tanh) == "0.1"
    (region,) = filter(private.is_checkpoint, nodes)
    assert private.get_checkpoint_context(getattr(graphs[-1], region.args[0].target)) is contexts


def test_a_skipped_frame_is_not_compiled():
    function, graphs = captured(private.skip_frame(lambda x: x * 3))
    assert function(X).tolist() == [3, 3] and not graphs


def test_children_and_own_tensors():
    model = torch.nn.Sequential(layer := torch.nn.Linear(1, 1), layer)
    assert list(private.get_children(model)) == [layer, layer]
    assert private.has_own_tensors(layer) and not private.has_own_tensors(model)


@pytest.mark.gpu
def test_the_current_device_and_stream():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert private.get_current_device() == torch.cuda.current_device()
        assert private.get_current_raw_stream(private.get_current_device()) == stream.cuda_stream


@pytest.mark.gpu
def test_stall_stream():
    private.stall_stream(500_000_000)
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()


def test_telemetry_function():
    assert getattr(torch._C, private.TELEMETRY_FUNCTION)("fastcnn.test") is None


@pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch")
def test_capture_functions_exist():
    functions = private.is_stream_capturing, private.end_allocate_to_pool, private.release_pool
    assert all(function.__name__.startswith("_cuda_") for function in functions)

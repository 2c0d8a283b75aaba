"""Automatic CUDA graphs, on recorded CPU graphs and on a GPU. Two calls precede each capture."""

import concurrent.futures
import functools
import sys
import threading

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import fastcnn
from fastcnn import dispatch, nn
from fastcnn.backends import Kernel, gpu
from fastcnn.executor import Constant, ConstantPool
from fastcnn.graph import partition
from fastcnn.ops.cat import CAT
from fastcnn.problems import TensorSpec
from fastcnn.runtime.execution_plan import ExecutionPlan
from fastcnn.runtime.replay import graph_cache, runner, threads
from fastcnn.runtime.replay.capture import view_memory
from fastcnn.runtime.replay.captured_plan import InputRoles
from fastcnn.runtime.step import Step
from tests.support.kernel_harness import use_gpu_flags
from tests.support.replay import (
    compare_with_launch_loop,
    draw_batch,
    list_gradients,
    make_net,
    run_scenario,
    train,
)

from .fake_graphs import FakeGraphs

pytestmark = [pytest.mark.no_launch_threshold, pytest.mark.filterwarnings("error:fastcnn dropped")]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cpu":
        request.getfixturevalue("graphs")
    monkeypatch.setattr(runner, "_REPLAY_MICROSECONDS", 0)
    with use_gpu_flags(tf32=False):
        yield request.param
    dispatch.clear()


def train_net(device, step_count=6):
    return train(make_net(device), functools.partial(draw_batch, device), step_count)


def warm_up(net, device, step_count=3):
    for _ in range(step_count):
        net(draw_batch(device)).square().sum().backward()
    net.zero_grad()
    return net


def test_training_keeps_outputs_gradients_statistics_and_counters(device):
    assert compare_with_launch_loop(lambda: train_net(device)) == (4, 4)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("is_training", [False, True])
def test_inference_sees_updated_weights(device, mode, is_training):
    def scenario():
        net, outputs = make_net(device).train(is_training), []
        for step in range(6):
            with mode() if step < 4 else torch.no_grad():
                outputs.append(net(draw_batch(device)))
            net[0].weight.data.mul_(1.5)
        return outputs, net.state_dict()

    assert compare_with_launch_loop(scenario) == (4, 0)


@pytest.mark.parametrize("pass_count", [2, 6])
def test_several_forward_passes_before_a_backward_pass(device, pass_count):
    def scenario():
        net, history = make_net(device), []
        for _ in range(5):
            outputs = [net(draw_batch(device)) for _ in range(pass_count)]
            loss = sum(y.square().sum() for y in outputs)
            history.append([outputs, torch.autograd.grad(loss, [*net.parameters()])])
        return history, net.state_dict()

    forward_count, backward_count = compare_with_launch_loop(scenario)
    assert forward_count == backward_count >= 5
    assert len(graph_cache._entries) == min(pass_count, 4)


def test_accumulated_gradients_are_independent_tensors(device):
    def scenario():
        net = warm_up(make_net(device), device)
        for _ in range(3):
            net(draw_batch(device)).square().sum().backward()
        gradients = list_gradients(net)
        assert len({grad.untyped_storage().data_ptr() for grad in gradients}) == len(gradients)
        return gradients

    assert compare_with_launch_loop(scenario) == (4, 4)


def test_an_output_without_a_backward_pass_releases_its_graph(device):
    def scenario():
        net = make_net(device)
        return [net(draw_batch(device)).detach() for _ in range(6)]

    assert compare_with_launch_loop(scenario) == (4, 0)
    assert len(graph_cache._entries) == 1


def test_a_retained_graph_outlives_later_steps(device):
    def scenario():
        net = warm_up(make_net(device), device)
        loss = net(draw_batch(device)).square().sum()
        first = torch.autograd.grad(loss, [*net.parameters()], retain_graph=True)
        warm_up(net, device)
        second = torch.autograd.grad(loss, [*net.parameters()])
        with pytest.raises(RuntimeError, match="a second time"):
            loss.backward()
        torch.testing.assert_close(first, second)
        return first, second

    assert compare_with_launch_loop(scenario) == (3, 4)


def test_a_second_derivative_outlives_later_replays(device):
    def scenario():
        net, history = make_net(device), []
        for _ in range(4):
            x = draw_batch(device).requires_grad_()
            (dx,) = torch.autograd.grad(net(x).square().sum(), x, create_graph=True)
            net(draw_batch(device).requires_grad_()).sum().backward()
            dx.square().sum().backward()
            history.append([dx, x.grad])
        return history, list_gradients(net)

    assert compare_with_launch_loop(scenario) == (4, 1)


def test_a_differentiable_gradient_outlives_the_saved_tensors(device):
    def scenario():
        net, x = make_net(device), draw_batch(device).requires_grad_()
        net[1] = nn.BatchNorm2d(4, affine=False, device=device).eval()
        grad = torch.ones(4, 3, device=device, requires_grad=True)
        for _ in range(3):
            (dx,) = torch.autograd.grad(net(x), x, grad, create_graph=True, retain_graph=False)
        net[1].running_var.data.mul_(4)  # The next replay saves other statistics.
        net(draw_batch(device).requires_grad_())
        return torch.autograd.grad(dx, grad, torch.ones_like(dx))

    assert compare_with_launch_loop(scenario) == (2, 0)


@pytest.mark.parametrize("name", ["input", "weight", "output"])
def test_autograd_checks_the_versions_of_saved_tensors(device, name):
    def scenario():
        net = warm_up(make_net(device).append(nn.ReLU()), device)
        y = net(x := draw_batch(device))
        {"input": x, "weight": net[3].weight, "output": y}[name].detach().add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()

    assert compare_with_launch_loop(scenario) == (2, 1)


def test_a_partial_backward_pass_allows_updates_of_skipped_layers(device):
    def scenario():
        net = warm_up(make_net(device), device)
        loss = net(draw_batch(device)).square().sum()
        net[3].weight.detach().add_(1)
        loss.backward(inputs=[net[-1].weight])
        first = list_gradients(net)
        net.zero_grad()
        net(draw_batch(device)).square().sum().backward()
        return first, list_gradients(net)

    assert compare_with_launch_loop(scenario) == (3, 3)


@pytest.mark.parametrize("is_before_backward", [False, True])
def test_reallocated_parameters(device, is_before_backward):
    def scenario():
        net = warm_up(make_net(device), device)
        y, old = net(draw_batch(device)), net[3].weight.data
        if not is_before_backward:
            y.square().sum().backward()
        net[3].weight.data = old * 2
        if is_before_backward:
            y.square().sum().backward()
        return list_gradients(net), train(net, functools.partial(draw_batch, device), 4)

    assert compare_with_launch_loop(scenario) == (4, 4)


def test_a_graph_does_not_keep_the_parameters_alive(graphs):
    """The recorded CPU graph does, so it is emptied first."""

    def scenario():
        net = warm_up(make_net("cpu"), "cpu")
        for graph in graphs.graphs:
            graph.calls.clear()
        return StorageWeakRef(net[3].weight.untyped_storage())

    reference, counts = run_scenario(scenario, is_enabled=True)
    assert counts["backward"] and reference.expired()


def test_two_models_share_a_plan(device):
    def scenario():
        nets = make_net(device, 1), make_net(device, 2)
        draw = functools.partial(draw_batch, device)
        return [train(net, draw, 1)[0] for _ in range(4) for net in nets]

    assert compare_with_launch_loop(scenario) == (4, 4)


def test_a_layer_that_is_used_twice(device):
    def scenario():
        block = nn.Conv2d(2, 2, 3, padding=1), nn.BatchNorm2d(2), nn.ReLU()
        net = nn.Sequential(*block, *block).to(device)
        result = train(net, functools.partial(draw_batch, device))
        assert net[1].num_batches_tracked == 12
        return result

    assert compare_with_launch_loop(scenario) == (4, 4)


def test_each_partition_copies_its_input(device, monkeypatch):
    monkeypatch.setattr(partition, "MAX_GRADIENT_BYTES", 950)
    assert compare_with_launch_loop(lambda: train_net(device)) == (8, 8)


@pytest.mark.parametrize(
    "transform",
    [
        lambda x: x[:, :, 1:7, 1:7],
        lambda x: x[:, :1, :6, :6].expand(-1, 2, -1, -1),
        lambda x: x[:, :, :6, :6].contiguous(memory_format=torch.channels_last),
    ],
    ids=["sliced", "expanded", "channels-last"],
)
def test_strided_inputs_and_expanded_gradients(device, transform):
    def scenario():
        net, history = make_net(device), []
        for _ in range(4):
            x = transform(torch.randn(4, 2, 8, 8, device=device)).requires_grad_()
            history.append(torch.autograd.grad(net(x).sum(), [x, *net.parameters()]))
        return history, [grad.stride() for grad in history[-1]]

    assert compare_with_launch_loop(scenario) == (2, 2)


def test_a_global_pool_returns_an_expanded_gradient(device):
    def scenario():
        net = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2, 3)).to(device)
        history = []
        for _ in range(4):
            x = draw_batch(device).to(memory_format=torch.channels_last).requires_grad_()
            history += torch.autograd.grad(net(x).square().sum(), x)
        return history, history[-1].stride()

    assert compare_with_launch_loop(scenario) == (2, 2)


def test_autocast(device):
    def scenario():
        net = make_net(device)
        net.forward = torch.autocast(device, torch.bfloat16)(net.forward)
        return train(net, functools.partial(draw_batch, device))

    assert min(compare_with_launch_loop(scenario)) >= 4


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpoints(device, use_reentrant):
    def scenario():
        net = make_net(device)
        for _ in range(4):
            x = draw_batch(device).requires_grad_()
            checkpoint(net, x, use_reentrant=use_reentrant).square().sum().backward()
        return list_gradients(net), net.state_dict()

    assert compare_with_launch_loop(scenario) == ((4, 2) if use_reentrant else (0, 0))


def test_an_overflowing_gradient_does_not_drop_the_graph(device):
    def scenario():
        net = warm_up(make_net(device), device, 2)
        (net(draw_batch(device)).square().sum() * torch.inf).backward()
        return list_gradients(net)

    assert compare_with_launch_loop(scenario) == (1, 1)


def test_threads_share_a_captured_graph(device):
    def scenario():
        net, batches = make_net(device).eval(), [draw_batch(device) for _ in range(40)]
        predict = torch.no_grad()(net)
        outputs = [predict(x) for x in batches[:3]]
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            return outputs, list(pool.map(predict, batches))

    assert compare_with_launch_loop(scenario)[0] > 1


def test_no_capture_starts_while_another_thread_may_use_torch(device):
    is_finished = threading.Event()
    thread = threading.Thread(target=lambda: is_finished.wait())
    thread.start()
    try:
        assert compare_with_launch_loop(lambda: train_net(device)) == (0, 0)
    finally:
        is_finished.set()
        thread.join()


def test_a_thread_that_does_not_import_torch_allows_a_capture():
    is_finished = threading.Event()
    thread = threading.Thread(target=is_finished.wait)
    thread.start()
    assert threads.is_only_torch_thread()
    is_finished.set()
    thread.join()


def test_the_thread_that_waits_for_a_backward_pass_allows_its_capture(monkeypatch):
    x, results = torch.ones(1, requires_grad=True), []

    def check_with_caller_as_other_thread(_):
        frames = {threading.get_ident(): sys._getframe(), -1: sys._getframe(1)}
        monkeypatch.setattr(sys, "_current_frames", frames.copy)
        results.append(threads.is_only_torch_thread())

    x.register_hook(check_with_caller_as_other_thread)
    x.sum().backward()
    assert results == [True] and not threads.is_only_torch_thread()


def test_arenas_and_seeds_of_native_kernels(monkeypatch):
    """No dispatch mode records a native launch, so this replay runs the program again."""

    def capture_by_rerunning(call):
        def replay():
            for static, result in zip(results, call(), strict=True):
                if static is not None and static.data_ptr() != result.data_ptr():
                    view_memory(static).copy_(view_memory(result))

        return replay, (results := call())

    def scenario():
        net = make_net("cpu")
        net.insert(7, nn.Dropout())
        return train(net, lambda: draw_batch("cpu"))

    FakeGraphs(monkeypatch).capture = capture_by_rerunning
    monkeypatch.setattr(runner, "is_host_bound", lambda _: True)
    monkeypatch.setattr(gpu, "is_capturing", lambda: False)
    try:
        assert compare_with_launch_loop(scenario) == (4, 4)
    finally:
        dispatch.clear()
        graph_cache.empty_cache()


def test_empty_cache_frees_the_graphs_that_no_backward_pass_needs(graphs):
    def scenario():
        net = warm_up(make_net("cpu"), "cpu")
        y = net(draw_batch("cpu"))
        graph_cache.empty_cache()
        y.square().sum().backward()
        graph_cache.empty_cache()
        assert not graphs.graphs
        return list_gradients(net), train(net, functools.partial(draw_batch, "cpu"), 3)

    assert compare_with_launch_loop(scenario) == (3, 3)


def test_stale_graphs_are_evicted_to_stay_within_the_budget(graphs, monkeypatch):
    monkeypatch.setattr(runner, "_REPLAY_MICROSECONDS", 0)
    run_scenario(lambda: train_net("cpu", 3), is_enabled=True)
    budget = int(2.5 * graph_cache._entries[0].nbytes)
    graphs.total_bytes = 16 * budget

    def scenario():
        net, history = make_net("cpu").eval(), []
        for batch_size in range(4, 12):
            with torch.no_grad():
                history += [net(draw_batch("cpu", batch_size)) for _ in range(8)]
            assert sum(entry.nbytes for entry in graph_cache._entries) <= budget
            replayed_sizes.update(
                len(program.static_inputs[0])
                for entry in graph_cache._entries
                for program in entry.programs.values()
            )
        return history

    replayed_sizes = set()
    compare_with_launch_loop(scenario)
    assert replayed_sizes == set(range(4, 12))
    assert 0 < len(graphs.graphs) < 8


@pytest.mark.parametrize("total_bytes", [1 << 10, 1 << 18])
def test_a_plan_that_exceeds_the_budget_backs_off(graphs, total_bytes):
    graphs.total_bytes = total_bytes
    assert compare_with_launch_loop(lambda: train_net("cpu", 16)) == (0, 0)
    assert graphs.capture_count <= 3 and not graphs.graphs


def test_the_graphs_of_a_discarded_plan_are_freed_at_the_next_capture(graphs):
    def scenario():
        net = warm_up(make_net("cpu"), "cpu")
        dispatch.clear()
        warm_up(net, "cpu")

    assert compare_with_launch_loop(scenario) == (2, 2)
    assert len(graphs.graphs) == 2


def test_each_stream_has_its_own_graphs(graphs):
    def scenario():
        net = make_net("cpu")
        for graphs.stream_handle in 1, 2:
            warm_up(net, "cpu")

    assert compare_with_launch_loop(scenario) == (2, 2)
    assert len(graphs.graphs) == 4


def test_nothing_replays_inside_another_capture(fake, graphs):
    def scenario():
        fake.capturing = False
        net = warm_up(make_net("cpu"), "cpu")
        y = net(draw_batch("cpu"))
        fake.capturing = True
        y.square().sum().backward()
        return list_gradients(net), train(net, functools.partial(draw_batch, "cpu"))

    assert compare_with_launch_loop(scenario) == (2, 1)


def raise_capture_error(graph):
    raise RuntimeError("operation failed due to a previous error during capture")


def omit_calls(name):
    def inject_fault(graph):
        graph.calls = [call for call in graph.calls if name not in call[0].__name__]

    return inject_fault


@pytest.mark.parametrize(
    ("inject_fault", "expected_counts"),
    [
        (raise_capture_error, (0, 0)),
        (omit_calls("addmm"), (0, 0)),
        (omit_calls("_foreach_add_"), (0, 0)),
        (omit_calls("convolution_backward"), (1, 0)),
    ],
    ids=["capture error", "wrong output", "wrong counter", "wrong gradient"],
)
def test_a_faulty_graph_is_dropped_without_changing_results(graphs, inject_fault, expected_counts):
    graphs.inject_fault = inject_fault
    with pytest.warns(UserWarning, match="dropped the CUDA graph") as caught:
        assert compare_with_launch_loop(lambda: train_net("cpu", 8)) == expected_counts
    assert len(caught) == 1


def wrap_linear_kernels(fake, monkeypatch, wrap):
    """Returns `wrap(output)` from the forward kernels of linear layers, after their validation."""
    make_kernel = fake._make_kernel

    def make_wrapped_kernel(problem, config, *arguments):
        kernel = make_kernel(problem, config, *arguments)
        if problem.op_name != "linear" or config or problem.batch_size != 4:
            return kernel
        return Kernel(kernel.name, lambda *tensors: (wrap(kernel.run(*tensors)[0]), None))

    monkeypatch.setattr(fake, "_make_kernel", make_wrapped_kernel)


def test_replays_draw_the_random_bits_of_the_launch_loop(fake, graphs, monkeypatch):
    wrap_linear_kernels(fake, monkeypatch, lambda y: y * torch.rand_like(y))
    assert compare_with_launch_loop(lambda: (train_net("cpu"), torch.get_rng_state())) == (4, 4)


def test_a_step_that_reads_a_value_on_the_host_is_not_captured(fake, graphs, monkeypatch):
    wrap_linear_kernels(fake, monkeypatch, lambda y: y * float(torch.rand(())))
    with pytest.warns(UserWarning, match="not permitted"):
        assert compare_with_launch_loop(lambda: train_net("cpu")) == (0, 0)


def test_only_a_host_bound_plan_is_captured(graphs, monkeypatch):
    def train_short_net():
        net = nn.Sequential(nn.Conv2d(2, 2, 1), nn.Conv2d(2, 2, 1))
        return train(net, functools.partial(draw_batch, "cpu"))

    assert compare_with_launch_loop(train_short_net) == (0, 0)
    monkeypatch.setattr("fastcnn.autotune.cost_model._BYTE_RATE", 1e-3)
    assert compare_with_launch_loop(lambda: train_net("cpu")) == (0, 0)


def test_an_invalid_switch_is_reported(graphs, monkeypatch):
    monkeypatch.setenv("FASTCNN_CUDA_GRAPHS", "off")
    with pytest.raises(ValueError, match="FASTCNN_CUDA_GRAPHS must be '0' or '1'"):
        make_net("cpu")(draw_batch("cpu"))


class ResidualNet(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = torch.nn.ModuleList(torch.nn.Conv2d(2, 2, 3, padding=1) for _ in range(4))
        self.norms = torch.nn.ModuleList(torch.nn.BatchNorm2d(2) for _ in range(4))

    def forward(self, x):
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = torch.relu(norm(conv(x)) + x)
        return x


def test_the_roles_of_a_concatenation_and_a_frozen_weight(graphs):
    spec = TensorSpec.from_tensor(draw_batch("cpu"))
    problem = CAT.describe(spec, spec, training=False)
    step = Step(CAT, dispatch.make_plan(problem), (0, 1), 2, (False, False))
    constants = {1: Constant(spec.empty(), ConstantPool())}
    plan = ExecutionPlan([spec, spec], [step], problem.output, constants=constants)
    assert InputRoles.from_plan(plan) == ({0}, set(), set())


def test_a_frozen_network(device):
    def scenario():
        net = fastcnn.freeze(ResidualNet().to(device).eval())
        return [net(draw_batch(device)) for _ in range(6)]

    assert compare_with_launch_loop(scenario) == (4, 0)


def test_an_accelerated_residual_network(device):
    def scenario():
        net = fastcnn.accelerate(ResidualNet().to(device))
        return train(net, functools.partial(draw_batch, device))

    assert compare_with_launch_loop(scenario) == (4, 4)

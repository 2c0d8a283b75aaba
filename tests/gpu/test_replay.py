"""Automatic CUDA graphs: what only a GPU shows. tests/autotune/test_replay.py has the rest."""

import functools

import pytest
import torch
import torchvision

import fastcnn
from fastcnn import nn, torch_private
from fastcnn.autotune import validation
from fastcnn.backends.torch import cudnn_fusion
from fastcnn.problems import ConvBnInferenceProblem
from fastcnn.runtime.replay import graph_cache, runner
from tests.support import cases
from tests.support.replay import (
    compare_with_launch_loop,
    draw_batch,
    list_gradients,
    make_net,
    run_scenario,
    train,
)

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:fastcnn dropped")]

draw = functools.partial(draw_batch, "cuda")


@pytest.fixture(autouse=True)
def capture_small_plans(monkeypatch):
    monkeypatch.setattr(runner, "_REPLAY_MICROSECONDS", 0)
    yield
    fastcnn.dispatch.clear()


@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v2"])
def test_models_with_cudnn_steps_and_several_partitions(name, dtype):
    def scenario():
        model = fastcnn.accelerate(torchvision.models.get_model(name, num_classes=10).cuda())
        autocast = torch.autocast("cuda", dtype, enabled=dtype is not None)
        net = torch.nn.Sequential(model)
        net.forward = autocast(net.forward)
        return train(net, lambda: torch.randn(8, 3, 32, 32, device="cuda"), 4)

    assert min(compare_with_launch_loop(scenario)) >= 2


def test_a_nondeterministic_backward_pass_is_not_dropped(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)

    def scenario():
        model = fastcnn.accelerate(torchvision.models.resnet18(num_classes=10).cuda())
        train(model, lambda: torch.randn(32, 3, 32, 32, device="cuda"), 4)

    assert run_scenario(scenario, is_enabled=True)[1]["backward"] >= 2


def test_dropout_draws_the_bits_of_the_launch_loop():
    def scenario():
        net = make_net("cuda")
        net.insert(7, nn.Dropout())
        x = draw()
        return train(net, lambda: x), torch.cuda.get_rng_state()

    assert min(compare_with_launch_loop(scenario)) >= 4


def test_a_replay_runs_on_the_current_stream():
    def scenario():
        net, outputs = make_net("cuda").eval(), []
        for stream in torch.cuda.Stream(), torch.cuda.Stream():
            torch.cuda.synchronize()
            with torch.cuda.stream(stream), torch.no_grad():
                for _ in range(4):
                    # A kernel on any other stream runs during this stall, before its input exists.
                    torch_private.stall_stream(20_000_000)
                    outputs.append(net(draw()))
        torch.cuda.synchronize()
        return outputs

    assert compare_with_launch_loop(scenario) == (4, 0)


def test_an_outer_capture_records_the_kernels():
    def scenario():
        net, x = make_net("cuda"), draw()
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            train(net, lambda: x, 4)
        net.zero_grad()
        with torch.cuda.graph(graph, stream=stream):
            net(x).square().sum().backward()
        graph_cache.empty_cache()
        x.copy_(draw())
        graph.replay()
        return [grad.clone() for grad in list_gradients(net)]

    assert compare_with_launch_loop(scenario) == (2, 2)


def test_a_data_loader_pins_memory_during_the_captures():
    def scenario():
        loader = torch.utils.data.DataLoader(
            torch.randn(400, 2, 6, 6), 4, num_workers=1, pin_memory=True, prefetch_factor=50
        )
        batches = iter(loader)
        return train(make_net("cuda"), lambda: next(batches).cuda(non_blocking=True))

    assert compare_with_launch_loop(scenario) == (4, 4)


def test_a_graph_survives_the_release_of_the_cublas_workspaces():
    def scenario():
        sizes = (8192, 512), (512, 512)
        net = nn.Sequential(*(nn.Linear(*pair) for pair in sizes)).cuda()
        with torch.no_grad():
            outputs = [net(torch.randn(64, 8192, device="cuda")) for _ in range(3)]
            torch._C._cuda_clearCublasWorkspaces()  # As `mode="reduce-overhead"` does.
            torch.cuda.empty_cache()
            zeros = [torch.zeros(1 << 23, device="cuda") for _ in range(8)]
            outputs.append(net(torch.randn(64, 8192, device="cuda")))
        assert not any(map(torch.any, zeros))
        return outputs

    assert compare_with_launch_loop(scenario) == (2, 0)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_replay_does_not_synchronize():
    def scenario():
        train(net := make_net("cuda"), draw, 3)
        torch.cuda.set_sync_debug_mode("error")
        try:
            return train(net, draw, 2)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    assert compare_with_launch_loop(scenario) == (3, 3)


def test_empty_cache_returns_the_memory_of_the_graphs():
    run_scenario(lambda: train(make_net("cuda"), draw) and None, is_enabled=True)
    torch.cuda.empty_cache()
    reserved_bytes = torch.cuda.memory_reserved()
    fastcnn.empty_cache()
    assert not graph_cache._entries and torch.cuda.memory_reserved() < reserved_bytes


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("has_norm", [False, True])
def test_cudnn_fusion_is_accepted_only_if_it_keeps_nan(has_norm, dtype, tmp_path, monkeypatch):
    monkeypatch.setenv("FASTCNN_CACHE_DIR", str(tmp_path))
    conv = cases.to_layout(cases.make_conv(4, 64, 14, 64, 3, "none" if has_norm else "relu"), True)
    fields = vars(conv) | {"device": torch.device("cuda", 0), "dtype": dtype, "training": False}
    extra = {"activation": "relu", "has_residual": True} if has_norm else {}
    problem = (ConvBnInferenceProblem if has_norm else type(conv))(**fields, **extra)
    (kernel,) = cudnn_fusion.list_fused_kernels(problem)
    operands = [spec.empty().fill_(1) for spec in problem.operands]
    assert kernel.run(*operands)[0].unique().tolist() == pytest.approx([577 + has_norm], rel=0.02)
    operands[0].fill_(torch.nan)
    keeps_nan = bool(kernel.run(*operands)[0].isnan().all())
    assert validation.validate_fused_kernel(problem, kernel, may_run=True) == keeps_nan

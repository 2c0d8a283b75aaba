"""Streams, graphs and threads, with each backend forced."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fastcnn
import fastcnn.nn.functional as F
from fastcnn import torch_private
from tests.gpu.capture import assert_replays
from tests.support.calls import (
    RELATIVE_TOLERANCES,
    Call,
    assert_close,
    assert_same_bits,
    list_sample_calls,
    make_grad_output,
    run_forward_backward,
    to_channels_last,
)
from tests.support.kernel_harness import use_gpu_flags

pytestmark = pytest.mark.gpu

EACH = pytest.mark.parametrize("call", list_sample_calls(), ids=repr)


@EACH
def test_a_side_stream(backend, call):
    function, real = call.bind_fastcnn("cuda"), call.make_inputs("cuda")
    run_forward_backward(function, call.make_inputs("cuda"))  # Loading a kernel may synchronise.
    inputs = [torch.zeros_like(tensor, requires_grad=True) for tensor in real]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # A kernel on any other stream runs during this stall, and reads zeros.
        torch_private.stall_stream(100_000_000)
        with torch.no_grad():
            for tensor, values in zip(inputs, real, strict=True):
                tensor.copy_(values)
        results = run_forward_backward(function, inputs)
    torch.cuda.synchronize()
    assert_close(results, call.run_reference())


@EACH
@pytest.mark.parametrize("name", ["cuda", "triton"])
def test_a_backward_pass_on_autograds_own_thread(name, call):
    fastcnn.dispatch.clear()
    inputs = call.make_inputs("cuda")
    with fastcnn.use_backend(name):
        y = call.bind_fastcnn("cuda")(*inputs)
    assert_close(torch.autograd.grad(y, inputs, make_grad_output(y)), call.run_reference()[1:])
    (plan,) = fastcnn.dispatch.plans()
    assert all(kernel.startswith(f"{name}/") for kernel in plan.kernel_names)


@EACH
def test_graph_replay(backend, call):
    assert_replays(call, warm_up=True)


@EACH
def test_a_cuda_plan_made_during_capture(call):
    with fastcnn.use_backend("cuda"):
        fastcnn.dispatch.clear()
        assert_replays(call, warm_up=False)


@EACH
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_no_host_synchronisation(backend, call):
    function, inputs = call.bind_fastcnn("cuda"), call.make_inputs("cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = run_forward_backward(function, inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(results, call.run_reference())


MANY_BLOCKS = {
    "block": lambda r: Call("conv2d_relu_pool", r(256, 6, 14, 14), r(16, 6, 5, 5), r(16)),
    "wide": lambda r: Call(
        "conv2d_relu", to_channels_last(r(32, 32, 14, 14)), r(64, 32, 3, 3), r(64)
    ),
    "overlapping pool": lambda r: Call("max_pool2d", r(32, 16, 33, 33), 3, 2),
    "norm": lambda r: Call(
        "batch_norm", to_channels_last(r(64, 32, 28, 28)), None, None, r(32), r(32), True
    ),
    "linear": lambda r: Call("linear_relu", r(4096, 120), r(84, 120), r(84)),
    "loss": lambda r: Call("cross_entropy", r(50_000, 10), torch.randint(10, (50_000,))),
}


@pytest.mark.parametrize("name", MANY_BLOCKS)
def test_repeated_runs_are_bit_equal(backend, name):
    call = MANY_BLOCKS[name](torch.randn)
    function, inputs = call.bind_fastcnn("cuda"), call.make_inputs("cuda")
    first = run_forward_backward(function, inputs)
    for _ in range(20):
        assert_same_bits(run_forward_backward(function, inputs), first)


@EACH
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(call, dtype):
    with torch.autocast("cuda", dtype):
        with fastcnn.use_backend("cuda"):
            actual = run_forward_backward(call.bind_fastcnn("cuda"), call.make_inputs("cuda"))
        expected = run_forward_backward(call.bind_reference("cuda"), call.make_inputs("cuda"))
    for result, reference in zip(actual, expected, strict=True):
        assert result.dtype == reference.dtype
        assert (result - reference).abs().max() <= RELATIVE_TOLERANCES[
            dtype
        ] * reference.abs().max()


@pytest.mark.parametrize("name", ["conv2d", "linear"])
def test_tf32_is_not_used_once_torchs_flag_is_off(backend, name):
    call = list_sample_calls()[0 if name == "conv2d" else 7]
    inputs = [torch.randn_like(tensor) for tensor in call.make_inputs("cuda")]
    function = call.bind_fastcnn("cuda")
    with use_gpu_flags(tf32=True):
        function(*inputs)
    assert_close(function(*inputs), call.bind_reference()(*(tensor.cpu() for tensor in inputs)))


def test_dropout_draws_fresh_bits_at_each_replay(backend):
    x, graph = torch.ones(1000, device="cuda"), torch.cuda.CUDAGraph()
    F.dropout(x)
    with torch.cuda.graph(graph):
        y = F.dropout(x)
    graph.replay()
    first = y.clone()
    graph.replay()
    assert not torch.equal(y, first)


@EACH
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_current(backend, call):
    call.check("cuda:1")
    assert torch.cuda.current_device() == 0


BAD_TARGET = """
import sys, torch, fastcnn, fastcnn.nn.functional as F
logits = torch.randn(5, 7, device="cuda")
with fastcnn.use_backend(sys.argv[1]):
    F.cross_entropy(logits, torch.tensor([0, 1, 2, 3, 4], device="cuda")).item()
    print("a good call passed", flush=True)
    F.cross_entropy(logits, torch.tensor([0, 1, int(sys.argv[2]), 3, 4], device="cuda")).item()
"""


@pytest.mark.parametrize("target", [7, -(2**40)])
def test_a_bad_target_fails_loudly(backend, target):
    """In a process of its own, as a device-side assertion ends the CUDA context."""
    command = [sys.executable, "-c", BAD_TARGET, backend, str(target)]
    root = Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=300)
    assert "a good call passed" in done.stdout, done.stderr
    assert done.returncode != 0
    assert "device-side assert" in done.stderr, done.stderr

"""Automatic kernel selection on a real GPU, and whole training runs."""

import warnings

import pytest
import torch

import fastcnn
from fastcnn.autotune import tuner
from tests.gpu.capture import assert_replays
from tests.support import model_pairs
from tests.support.calls import (
    Call,
    assert_close,
    list_sample_calls,
    make_integers,
    run_forward_backward,
    to_channels_last,
)
from tests.support.kernel_harness import use_gpu_flags
from tests.support.plans import list_called_files

pytestmark = pytest.mark.gpu

CALLS = {
    "block": lambda r: Call("conv2d_relu_pool", r(256, 6, 14, 14), r(16, 6, 5, 5), r(16)),
    "pool": lambda r: Call("max_pool2d", to_channels_last(r(32, 64, 56, 56)), 3, 2, 1),
    "norm": lambda r: Call(
        "batch_norm", to_channels_last(r(32, 64, 14, 14)), None, None, r(64), r(64), True
    ),
    "linear": lambda r: Call("linear_relu", r(256, 400), r(120, 400), r(120)),
    "loss": lambda r: Call("cross_entropy", r(4096, 1000), torch.randint(1000, (4096,))),
}


@pytest.fixture(autouse=True)
def empty_cache(full_precision, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)  # It disables autotuning.
    monkeypatch.setenv("FASTCNN_CACHE_DIR", str(tmp_path))
    fastcnn.dispatch.clear()
    yield
    fastcnn.dispatch.clear()


@pytest.mark.parametrize("benchmark", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_selection_rejects_no_kernel_and_has_no_side_effects(
    name, benchmark, tmp_path, monkeypatch
):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", benchmark)
    call = CALLS[name](make_integers)
    function, inputs = call.bind_fastcnn("cuda"), call.make_inputs("cuda")
    states = torch.get_rng_state(), torch.cuda.get_rng_state()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = run_forward_backward(function, inputs)
    assert not [str(w.message) for w in caught if "fastcnn" in str(w.message) + w.filename]
    assert_close(results, call.run_reference())
    assert_close((torch.get_rng_state(), torch.cuda.get_rng_state()), states)
    assert all(tensor.grad is None for tensor in inputs)
    assert any(path.is_file() for path in tmp_path.rglob("*"))
    assert_replays(call, warm_up=True)


@pytest.mark.parametrize("call", list_sample_calls(), ids=repr)
def test_a_problem_first_seen_during_capture_is_not_validated_or_timed(call, tmp_path):
    assert_replays(call, warm_up=False)
    assert not any(path.is_file() for path in tmp_path.rglob("*"))


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.filterwarnings("error:fastcnn dropped")
def test_results_stay_right_while_a_recurring_problem_is_autotuned(name, tmp_path, monkeypatch):
    monkeypatch.setattr(tuner, "BUDGET_FRACTION", 1e9)
    call = CALLS[name](make_integers)
    function, inputs, expected = (
        call.bind_fastcnn("cuda"),
        call.make_inputs("cuda"),
        call.run_reference(),
    )
    for _ in range(3):
        assert_close(run_forward_backward(function, inputs), expected)
    records = "".join(path.read_text() for path in tmp_path.rglob("*.json"))
    assert all(scope.name in records for scope in tuner.Scope)
    assert_replays(call, warm_up=False)


def make_lenet(nn):
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(400, 120), nn.ReLU()),
        *(nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    ).cuda()


def train_lenet(nn):
    model, criterion = make_lenet(nn), nn.CrossEntropyLoss()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    templates, losses = torch.randn(10, 1, 28, 28, device="cuda"), []
    for _ in range(20):
        labels = torch.randint(10, (64,), device="cuda")
        loss = criterion(model(3 * templates[labels] + torch.randn_like(templates[labels])), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_small_net_is_one_node(deterministic):
    reference, optimized = (
        net.cuda() for net in model_pairs.make_model_pair(model_pairs.make_classifier)
    )
    torch.use_deterministic_algorithms(deterministic, warn_only=True)
    try:
        x = model_pairs.make_images(64, 3, 10, 13).cuda()
        model_pairs.assert_same_step(reference, optimized, x)
        assert type(optimized(x).grad_fn).__name__ == "ExecutionPlanFunctionBackward"
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_plan_launches_cuda_kernels_without_python_frames():
    model, x = make_lenet(fastcnn.nn), torch.randn(64, 1, 28, 28, device="cuda")
    with fastcnn.use_backend("cuda"):  # It also runs the backward pass on this thread.
        files = list_called_files(lambda: model(x).sum().backward())
    assert any(file.name == "execution_plan.py" for file in files)
    assert not [file for file in files if file.match("backends/cuda/*")]


def test_a_plan_follows_the_tf32_flag():
    optimized, x = make_lenet(fastcnn.nn), torch.randn(64, 1, 28, 28, device="cuda")
    with use_gpu_flags(tf32=True):
        optimized(x)
    model_pairs.assert_close(
        optimized(x).cpu(), make_lenet(torch.nn).cpu().double()(x.cpu().double()).float()
    )


@pytest.mark.parametrize("forced", ["cuda", "triton", "torch", None])
@pytest.mark.parametrize("padding", [1, torch.tensor(1)], ids=["planned", "stock"])
def test_a_padded_channels_last_average_pool_is_right_though_torchs_is_not(forced, padding):
    call = Call("avg_pool2d", to_channels_last(make_integers(2, 8, 9, 9)), 3, 2, padding)
    with fastcnn.use_backend(None if torch.is_tensor(padding) else forced):
        call.check("cuda")


@pytest.mark.parametrize("forced", ["cuda", "triton", None])
def test_lenet_losses_match_torch(forced):
    expected = train_lenet(torch.nn)
    assert expected[-1] < 0.9 * expected[0]
    with fastcnn.use_backend(forced):
        assert train_lenet(fastcnn.nn) == pytest.approx(expected, abs=5e-3)

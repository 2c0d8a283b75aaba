"""What calls wait for under default settings, counted on a fake GPU."""

import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from fastcnn import dispatch, nn
from fastcnn.autotune import cost_model, tuner, validation
from fastcnn.timing import Timing
from tests.support import cases

from .fake_gpu import add_one, raise_error, run_block

pytestmark = pytest.mark.no_launch_threshold

CALL_SECONDS = 1.0


@pytest.fixture
def call_counts(fake, monkeypatch):
    """After how many calls the block is autotuned in each scope, if every call takes a second."""
    costs = {tuner.Scope.PRECOMPILED: 0.25, tuner.Scope.ALL: 0.5}
    monkeypatch.setattr(cost_model, "estimate_min_seconds", lambda _: CALL_SECONDS)
    monkeypatch.setattr(tuner, "estimate_tuning_seconds", lambda _, scope, __: costs[scope])
    return [math.ceil(seconds / 0.05 / CALL_SECONDS) for seconds in costs.values()]


def add_three_kernels(fake):
    fake.add_kernel("cuda/first", 60)
    fake.add_kernel("cuda/faster", 40)
    fake.add_kernel("triton/fastest", 12)


def test_the_first_calls_compile_and_time_nothing(fake):
    add_three_kernels(fake)
    assert run_block(fake, repeats=50) == ["cuda/first"] * 2
    assert fake.counts == {"synchronizations": 4}  # Around the validation of each pass.


def test_new_sizes_and_later_processes_wait_for_nothing(fake):
    add_three_kernels(fake)
    run_block(fake)
    fake.counts.clear()
    for batch, size in (3, 7), (70, 9), (1, 40):
        assert run_block(fake, batch, size) == ["cuda/first"] * 2
        dispatch.clear()
    assert not fake.counts


def test_another_gpu_model_validates_again(fake):
    add_three_kernels(fake)
    run_block(fake)
    dispatch.clear()
    fake.name = "second GPU"
    run_block(fake)
    assert fake.counts == {"synchronizations": 8}


def test_validation_runs_on_a_small_problem(fake):
    shapes = []
    fake.add_kernel("cuda/a", 1, corrupt=lambda results: shapes.append(results[0].shape) or results)
    dispatch.make_plan(cases.make_norm(512, 256, 224, "relu"))
    assert shapes == [(3, 32, 16, 16)]


@pytest.mark.parametrize("problem", cases.LARGE, ids=cases.get_test_id)
def test_a_shrunk_problem_is_valid(problem):
    small = validation.shrink_problem(problem)
    assert 0 < small.output.numel <= problem.output.numel and min(small.output.shape, default=1) > 0
    assert getattr(small, "is_global", False) == getattr(problem, "is_global", False)


@pytest.mark.parametrize("corrupt", [add_one, raise_error])
def test_a_wrong_kernel_is_never_used(fake, corrupt):
    fake.add_kernel("cuda/wrong", 1, corrupt=corrupt)
    fake.add_kernel("cuda/right", 50)
    with pytest.warns(UserWarning, match="cuda/wrong") as caught:
        assert run_block(fake) == run_block(fake, size=9) == ["cuda/right"] * 2
    assert len(caught) == 1


def test_a_recurring_problem_is_autotuned_when_it_has_paid_for_it(fake, call_counts):
    add_three_kernels(fake)
    assert run_block(fake, repeats=call_counts[0] - 1) == ["cuda/first"] * 2
    assert fake.counts["timings"] == 0
    assert run_block(fake) == ["cuda/faster"] * 2
    timing_count = fake.counts["timings"]
    assert run_block(fake, repeats=call_counts[1] - 2) == ["cuda/faster"] * 2
    assert (fake.counts["timings"], fake.counts["compilations"]) == (timing_count, 0)
    assert run_block(fake) == ["triton/fastest"] * 3
    assert fake.counts["compilations"] == 3
    fake.counts.clear()
    run_block(fake, repeats=30)
    assert not fake.counts


def test_sizes_in_a_bucket_share_a_budget_and_a_result_but_no_triton_kernel(fake, call_counts):
    add_three_kernels(fake)
    for size in range(8, 8 + call_counts[0]):
        run_block(fake, size=size, repeats=1)
    assert fake.counts["timings"] > 0
    assert run_block(fake, size=8, repeats=sum(call_counts)) == ["triton/fastest"] * 3
    fake.counts.clear()
    assert run_block(fake, batch=5, size=15) == ["cuda/faster"] * 2
    assert run_block(fake, size=16) == ["cuda/first"] * 2
    assert not fake.counts


def test_a_plan_of_several_kernels_runs_the_tuned_ones(fake, call_counts):
    add_three_kernels(fake)
    net = nn.Sequential(nn.Conv2d(2, 3, 1), nn.Conv2d(3, 2, 1))
    with torch.no_grad():
        net(torch.ones(2, 2, 4, 4))
        assert fake.runs[-2:] == ["cuda/first"] * 2
        for _ in range(call_counts[0] + 4):
            net(torch.ones(2, 2, 4, 4))
    assert fake.runs[-2:] == ["cuda/faster"] * 2


def test_without_cuda_kernels_calls_run_on_torch_until_triton_is_paid_for(fake, call_counts):
    fake.add_kernel("triton/a", 12)
    assert run_block(fake, repeats=call_counts[1] - 1) == []
    assert not fake.counts
    assert run_block(fake) == ["triton/a"] * 3


def test_autotuning_waits_for_the_end_of_a_capture(fake, call_counts):
    add_three_kernels(fake)
    run_block(fake)
    fake.capturing = True
    assert run_block(fake, size=7, repeats=sum(call_counts)) == ["cuda/first"] * 2
    fake.capturing = False
    assert run_block(fake) == ["cuda/faster"] * 2


@pytest.mark.parametrize("warm_up_count", [1, 2])
def test_a_checkpoint_recomputes_on_the_dispatch_path_of_its_first_pass(
    fake, call_counts, warm_up_count
):
    fake.add_kernel("cuda/a", 50)
    fake.stock_time = Timing(1, 1)
    run_block(fake, repeats=warm_up_count)
    runs = run_block(fake, wrap=lambda *call: checkpoint(*call, use_reentrant=False), repeats=5)
    assert runs == ["cuda/a"] * 3 and fake.counts["timings"] > 0


def test_autotuning_hands_a_problem_to_torch_where_that_is_faster(fake, call_counts):
    fake.add_kernel("cuda/a", 50)
    fake.stock_time = Timing(1, 1)
    assert run_block(fake) == ["cuda/a"] * 2
    assert run_block(fake, repeats=call_counts[0]) == []


@pytest.mark.parametrize("setting", ["algorithms", "cudnn"])
def test_deterministic_selection_ignores_all_timings(fake, call_counts, monkeypatch, setting):
    add_three_kernels(fake)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    assert run_block(fake) == ["cuda/faster"] * 2
    fake.counts.clear()
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", setting == "cudnn")
    torch.use_deterministic_algorithms(setting == "algorithms")
    try:
        dispatch.clear()
        assert run_block(fake, repeats=sum(call_counts)) == ["cuda/first"] * 2
    finally:
        torch.use_deterministic_algorithms(False)
    assert not fake.counts


def test_a_registered_operator_takes_triton_in_place_of_an_unfused_reference(fake):
    fake.add_kernel("triton/a", 12)
    assert dispatch.make_plan(cases.make_conv(2, 2, 6, 3, 3)).forward.name == "torch/aten"
    problem = cases.make_norm(2, 3, 4, "relu")
    run = dispatch.make_plan(problem).forward.run
    assert not fake.counts
    for fake.capturing, expected in (True, "torch/aten"), (False, "triton/a"), (True, "triton/a"):
        run(*(spec and spec.empty().fill_(1) for spec in problem.operands))
        assert fake.runs[-1] == expected

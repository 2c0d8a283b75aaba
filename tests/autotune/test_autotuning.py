"""Autotuning at the first call, as under `cudnn.benchmark`, on a fake GPU."""

import concurrent.futures
import contextlib
import threading
import warnings

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fastcnn.nn.functional as F
from fastcnn import backends, cache, dispatch, nn, timing
from fastcnn.autotune import cache as autotune_cache
from fastcnn.autotune import isolation, samples
from fastcnn.ops.conv import CONV
from fastcnn.problems import BackwardConfig
from fastcnn.timing import Timing
from tests.support import cases
from tests.support.calls import Call, list_sample_calls, make_integers

from .fake_gpu import add_one, raise_error, run_block

pytestmark = [pytest.mark.no_launch_threshold, pytest.mark.usefixtures("eager_tuning")]


def test_each_pass_gets_its_fastest_kernel(fake):
    fake.add_kernel("cuda/a", lambda config: 60 if config else 20)
    fake.add_kernel("cuda/b", lambda config: 30 if config else 50)
    assert run_block(fake) == ["cuda/a", "cuda/b"]


def test_the_two_gradients_may_come_from_different_backends(fake):
    fake.add_kernel("cuda/a", lambda config: 90 if config and config.output_mask[1] else 15)
    fake.add_kernel("triton/b", lambda config: 90 if not config or config.output_mask[0] else 15)
    assert run_block(fake) == ["cuda/a", "cuda/a", "triton/b"]


def test_launch_cost_counts(fake):
    fake.add_kernel("cuda/quick-but-hard-to-launch", 20, host=60)
    fake.add_kernel("cuda/easy", 22, host=5)
    assert run_block(fake) == ["cuda/easy"] * 2


def test_triton_is_not_compiled_against_a_kernel_as_quick_as_a_launch(fake):
    fake.add_kernel("cuda/a", 3)
    fake.add_kernel("triton/b", 1, corrupt=lambda _: pytest.fail("it ran"))
    assert run_block(fake) == ["cuda/a"] * 2


def flip_mask(results):
    return (results[0], results[1] ^ 1) if len(results) == 2 else add_one(results)


@pytest.mark.parametrize(
    ("corrupt", "reason"),
    [(add_one, "disagrees"), (flip_mask, "disagrees"), (raise_error, "out of resources")],
)
def test_a_bad_kernel_is_dropped_with_one_warning(fake, corrupt, reason):
    fake.add_kernel("cuda/bad", 1, corrupt=corrupt)
    fake.add_kernel("cuda/good", 50)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert run_block(fake) == ["cuda/good"] * 2
    (warning,) = caught
    assert "cuda/bad" in str(warning.message) and reason in str(warning.message)


def test_torch_runs_where_it_is_faster(fake):
    fake.add_kernel("cuda/a", 50)
    fake.stock_time = Timing(40, 40)
    assert run_block(fake) == []
    assert "stock torch" in repr(dispatch.plans()[0])


@pytest.mark.parametrize(("device", "joins"), [(21, True), (30, False)])
def test_an_op_that_nearly_matches_the_fallback_is_used_in_a_plan(fake, device, joins):
    fake.add_kernel("cuda/a", device)
    fake.stock_time = Timing(40, 40)
    assert run_block(fake) == []
    assert dispatch.plans()[0].use_in_execution_plan == joins
    assert ("cuda/a (in execution plans)" in repr(dispatch.plans()[0])) == joins


def test_the_output_of_a_plan_that_ends_in_torchs_kernel_may_be_overwritten(fake):
    net = nn.Sequential(nn.Conv2d(4, 32, 3), nn.ReLU(), nn.Conv2d(32, 1, 3))
    x = make_integers(4, 4, 8, 8)
    y = net(x)
    assert type(y.grad_fn).__name__ == "ExecutionPlanFunctionBackward"
    y.sigmoid_().sum().backward()
    torch.testing.assert_close(y, torch.nn.Sequential(*net)(x).sigmoid())


def test_a_cuda_graph_selects_kernels_without_their_launch_cost(fake):
    fake.add_kernel("cuda/a", 5, host=30)
    fake.stock_time = Timing(40, 40)
    assert run_block(fake) == []
    fake.capturing = True
    assert run_block(fake) == ["cuda/a"] * 2


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_torch_is_warmed_up_on_the_callers_thread_if_only_a_graph_takes_it(fake, monkeypatch, mode):
    fake.add_kernel("cuda/a", 50)
    fake.stock_time = Timing(40, 400)
    threads, reference = [], CONV.run_fallback
    monkeypatch.setattr(
        CONV,
        "run_fallback",
        lambda *call: threads.append(threading.current_thread()) or reference(*call),
    )
    with mode():
        F.conv2d(make_integers(2, 2, 6, 6), make_integers(3, 2, 3, 3))
    assert "outside CUDA graphs" in repr(dispatch.plans()[0])
    assert threads.count(threading.current_thread()) == 1


def test_a_warm_up_is_hidden_from_checkpointing(fake):
    fake.add_kernel("cuda/a", 50)
    fake.stock_time = Timing(40, 400)
    assert (
        run_block(fake, wrap=lambda *call: checkpoint(*call, use_reentrant=False)) == ["cuda/a"] * 3
    )


def test_nothing_is_timed_during_capture(fake):
    fake.add_kernel("cuda/a", 50)
    fake.capturing = True
    assert run_block(fake) == []
    assert fake.counts["timings"] == 0
    fake.capturing = False
    assert run_block(fake) == ["cuda/a"] * 2


def test_similar_batches_and_later_processes_reuse_a_result(fake):
    fake.add_kernel("cuda/a", 50)
    run_block(fake, batch=9)
    timing_count = fake.counts["timings"]
    run_block(fake, batch=31)
    dispatch.clear()
    assert run_block(fake, batch=10) == ["cuda/a"] * 2
    assert fake.counts["timings"] == timing_count > 0


def test_another_gpu_model_is_autotuned_again(fake):
    fake.add_kernel("cuda/a", 50)
    fake.add_kernel("cuda/b", 60)
    run_block(fake)
    dispatch.clear()
    fake.name = "second GPU"
    fake.add_kernel("cuda/b", 40)
    assert run_block(fake) == ["cuda/b"] * 2


@pytest.mark.parametrize("contents", [b"", b"\xff\xfe{", b"[1]", b'{"key": 1}', b"null"])
def test_a_corrupt_cache_is_rebuilt(fake, contents):
    fake.add_kernel("cuda/a", 50)
    run_block(fake)
    timing_count = fake.counts["timings"]
    for path in cache.get_directory().rglob("*.json"):
        path.write_bytes(contents)
    dispatch.clear()
    assert run_block(fake) == ["cuda/a"] * 2
    assert fake.counts["timings"] == 2 * timing_count


def test_a_cache_that_cannot_be_written_is_no_error(fake):
    cache.get_directory().write_text("a file where the directory should be")
    fake.add_kernel("cuda/a", 50)
    assert run_block(fake) == ["cuda/a"] * 2


def test_concurrent_writers_never_leave_half_a_file(fake):
    def write_then_read(choice):
        autotune_cache.store_result("key", choice, {"padding": "x" * 100_000})
        return autotune_cache.get_path("key").read_text().endswith("}")

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(pool.map(write_then_read, "abcd" * 25))
    assert len(list(cache.get_directory().rglob("*"))) == 2


def test_autotuning_leaves_the_generator_alone(fake):
    fake.add_kernel("cuda/a", 50)
    state = torch.get_rng_state()
    run_block(fake)
    assert torch.equal(torch.get_rng_state(), state)


def test_autotuning_is_hidden_from_checkpointing(fake):
    fake.add_kernel("cuda/a", 50)
    assert (
        run_block(fake, wrap=lambda *call: checkpoint(*call, use_reentrant=False)) == ["cuda/a"] * 3
    )


def test_autotuning_without_memory_falls_back_and_stores_nothing(fake, monkeypatch):
    def refuse(*_):
        raise torch.OutOfMemoryError

    fake.add_kernel("cuda/a", 50)
    monkeypatch.setattr(samples.SampleInputs, "draw_tensor", refuse)
    assert run_block(fake) == []
    assert not list(cache.get_directory().rglob("*.json"))


def test_failed_autotuning_falls_back_to_the_cost_model_with_one_warning_and_stores_nothing(
    fake, monkeypatch
):
    fake.add_kernel("cuda/a", 50)
    monkeypatch.setattr(timing, "time_gpu_call", lambda *_: raise_error(None))
    with pytest.warns(UserWarning, match="conv autotuning .* out of resources") as caught:
        assert run_block(fake) == ["cuda/a"] * 2
    assert len(caught) == 1
    assert all("validation" in path.read_text() for path in cache.get_directory().rglob("*.json"))


def test_a_stored_triton_kernel_that_no_longer_compiles_falls_back(fake):
    fake.add_kernel("triton/a", 20)
    assert run_block(fake) == ["triton/a"] * 3  # The two kinds of gradient are chosen apart.
    dispatch.clear()
    fake.add_kernel("triton/a", 20, corrupt=raise_error)
    with pytest.warns(UserWarning, match="triton/a .* out of resources") as caught:
        assert run_block(fake) == ["torch/aten"] * 2
    assert len(caught) == 2  # The forward kernel, and the backward pair.


def test_autotuning_runs_after_executors_have_closed(fake, monkeypatch):
    closed = concurrent.futures.ThreadPoolExecutor(1)
    closed.shutdown()
    monkeypatch.setattr(isolation, "_get_executor", lambda: closed)
    fake.add_kernel("cuda/a", 50)
    assert run_block(fake) == ["cuda/a"] * 2


def test_a_fastest_kernel_that_cannot_take_the_whole_batch_is_not_tried_at_each_call(
    fake, monkeypatch
):
    fake.add_kernel("cuda/a", 20)
    kernels = backends.list_kernels
    monkeypatch.setattr(samples, "_MAX_ELEMENTS", 1)
    monkeypatch.setattr(
        backends,
        "list_kernels",
        lambda name, problem, config=None: (
            [] if name == "cuda" and problem.batch_size > 1 else kernels(name, problem, config)
        ),
    )
    assert run_block(fake) == ["torch/aten"] * 2
    timing_count = fake.counts["timings"]
    run_block(fake)
    assert fake.counts["timings"] == timing_count


@pytest.mark.parametrize(
    "call",
    [
        *list_sample_calls(),
        Call(
            "conv_transpose2d",
            make_integers(2, 3, 4, 4),
            make_integers(3, 2, 3, 3),
            make_integers(2),
            stride=2,
        ),
        Call("cross_entropy", make_integers(1, 1), torch.tensor([0]), ignore_index=0),
    ],
    ids=repr,
)
@pytest.mark.filterwarnings("error:fastcnn dropped")
def test_a_right_kernel_is_selected_for_every_op(fake, call):
    fake.add_kernel("cuda/a", 20)
    call.check("cpu")
    assert dispatch.plans()[0].kernel_names == ["cuda/a"] * 2


def test_a_scalar_loss_is_never_tried_on_a_zero_gradient():
    loss = samples.SampleInputs(cases.make_loss(4, 3))
    config = BackwardConfig((True, False, False), loss.problem.output)
    assert all(loss.make_arguments(config)[0] != 0 for _ in range(20))


def test_a_huge_problem_is_tried_on_fewer_images():
    smaller = samples.limit_batch_size(cases.make_conv(100_000, 3, 224, 64, 3))
    assert 2**25 < smaller.output.numel <= 2**26


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.filterwarnings("error:fastcnn dropped")
def test_a_norms_result_serves_every_momentum_and_leaves_its_statistics_alone(fake, training):
    fake.add_kernel("cuda/a", lambda config: 90 if config and all(config.output_mask[:2]) else 25)
    x, weight = torch.randn(2, 3, 4, 4, requires_grad=True), torch.randn(3, requires_grad=True)
    actual, expected, timing_counts = torch.ones(2, 3), torch.ones(2, 3), set()
    for momentum in (0.5, 0.25, 1 / 3):
        F.batch_norm(x, *actual, weight, None, training, momentum).sum().backward()
        torch.nn.functional.batch_norm(x, *expected, weight, None, training, momentum)
        timing_counts.add(fake.counts["timings"])
    assert len(timing_counts) == 1
    assert dispatch.plans()[-1].kernel_names == ["cuda/a", "cuda/a"]
    torch.testing.assert_close(actual, expected)


def test_a_dropouts_mask_does_not_depend_on_timings(fake):
    fake.add_kernel("cuda/a", 10_000)  # Slower than stock torch.
    x, state = torch.ones(4, 80), torch.get_rng_state()
    first = F.dropout(x)
    assert fake.counts["timings"] == 0
    assert dispatch.plans()[-1].kernel_names == ["cuda/a"]
    torch.set_rng_state(state)
    assert torch.equal(F.dropout(x.requires_grad_()), first)

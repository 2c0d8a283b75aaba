"""The benchmark's random cases, its inference mode and the inference runtimes as baselines."""

import importlib.util
import sys

import pytest
import torch

from fastcnn import cli
from fastcnn.bench import cases, implementations, jobs, report, sweep
from fastcnn.capture import FrozenModule

from .test_benchmark import CONV_BLOCK_CASE, CPU, SMALL_CASES, make_settings, verify_description


def test_a_sweep_covers_every_op_in_both_layouts_and_is_reproducible():
    generated = sweep.generate_cases(4, seed=1)
    assert {case.op for case in generated} == {
        op for op, options in cases.DEFAULT_OPTIONS.items() if "net" not in options
    }
    assert {case.channels_last for case in generated} == {False, True}
    assert all(torch.Size(case.shape).numel() <= sweep.MAX_ELEMENTS for case in generated)
    assert generated == [cases.parse_case(case.name, case.suite) for case in generated]
    assert sweep.generate_cases(1, seed=1) == generated[::4] != sweep.generate_cases(1, seed=2)


def test_the_printed_seed_repeats_a_sweep(capsys):
    arguments = ["bench", "depthwise", "--sweep", "2", "--list", "--inference"]
    assert cli.main(arguments) == 0
    first, *names = capsys.readouterr().out.splitlines()
    assert cli.main([*arguments, "--seed", first.split()[-1]]) == 0
    assert capsys.readouterr().out.splitlines()[1:] == names
    assert [name.endswith(",infer") for name in names] == [True, True]


def test_the_worst_cases_come_first(capsys):
    machine = dict.fromkeys(("cpu", "isa", "threads", "gpu"), "") | {"versions": {"torch": ""}}
    table = report.Report(
        machine | {"flops_per_second": 1, "bytes_per_second": 1}, make_settings(), None
    )
    for description, baseline_seconds in (("loss:2x3", 8), ("loss:4x5", 0.5)):
        times = {"fastcnn": 1, "eager": baseline_seconds}
        job_result = {"seconds": {"eager": times}, "peak_memory": times, "flops": 1, "bytes": 1}
        table.add_result(cases.parse_case(description), job_result)
    table.print_worst()
    assert capsys.readouterr().out.splitlines()[-3:] == [
        "Geometric mean of all 2 ratios: 2.00x. The worst:",
        "  0.50x eager --case loss:4x5",
        "  8.00x eager --case loss:2x3",
    ]


@pytest.mark.parametrize("description", SMALL_CASES)
def test_inference_is_checked_and_timed(description):
    record = jobs.run_benchmark(
        cases.make_inference_case(cases.parse_case(description)), make_settings()
    )
    assert record["errors"] == {}
    assert record["seconds"]["eager"]["fastcnn"] > 0
    assert not any("training=True" in plan["problem"] for plan in record["kernels"])


def test_inference_counts_one_pass():
    assert (
        3 * verify_description(f"{CONV_BLOCK_CASE},infer").flops
        == verify_description(CONV_BLOCK_CASE).flops
    )


@pytest.mark.parametrize(
    "description", ["step:3x1x28x28,net=dropout,infer", f"{CONV_BLOCK_CASE},nhwc,infer"]
)
@pytest.mark.parametrize("runtime", implementations.RUNTIMES)
def test_each_runtime_matches_a_frozen_model(runtime, description):
    if not all(map(importlib.util.find_spec, ("onnx", runtime))):
        pytest.skip(f"{runtime} is not installed")
    case, settings = cases.parse_case(description), make_settings(peers=(runtime,))
    data = implementations.CaseData.generate(case, CPU, torch.float32)
    expected, actual = (
        implementations.Implementation(name, case, data, torch.float32, settings.uses_freeze)
        for name in (runtime, "fastcnn")
    )
    assert isinstance(actual.forward, FrozenModule)
    torch.testing.assert_close(expected.compute_results(), actual.compute_results())
    record = jobs.run_benchmark(case, settings)
    assert set(record["seconds"]["eager"]) == {"fastcnn", runtime}
    assert not sys.modules.get("openvino.tools.ovc"), "it would send telemetry"

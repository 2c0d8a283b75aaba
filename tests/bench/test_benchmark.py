import json
import os

import pytest
import torch

from fastcnn import cli, nn, timing
from fastcnn.bench import cases, implementations, jobs, measurement, report, workers
from fastcnn.bench.verify import ResultMismatchError, verify_case

CPU = torch.device("cpu")
CONV_BLOCK_CASE = "conv:3x2x9x8,out=4,pool=max"
SMALL_CASES = [
    "step:3x1x28x28,net=dropout",
    "step:3x2x12x13,net=avg-pool",
    CONV_BLOCK_CASE,
    "conv:2x4x9x8,out=6,k=2,stride=2,pad=1,groups=2,relu=0,dx=0,nhwc",
    "convt:2x4x5x6,out=6,k=3,groups=2",
    "maxpool:2x3x9x8,k=3,pad=1,nhwc",
    "avgpool:2x3x9x8",
    "sumpool:2x3x9x8",
    "globalpool:2x3x9x8",
    "loss:9x5",
    "loss:2x5x3x4,soft=1,smoothing=0.1,nhwc",
    "linear:5x7,out=3",
    "norm:3x4x5x5,act=relu6,residual=1,nhwc",
    "dropout:40x30,p=0.2",
]


def make_settings(
    device=CPU, dtype=torch.float32, peers=("eager", "channels-last"), modes=("eager",)
):
    return jobs.Settings(device, dtype, 1, peers, modes, budget=1e-4)


def verify_description(description):
    case = cases.parse_case(description)
    return verify_case(
        case, implementations.CaseData.generate(case, CPU, torch.float32), torch.float32
    )


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_standard_cases_are_distinct_and_valid(device):
    standard = cases.list_standard_cases(torch.device(device))
    assert len({case.name for case in standard}) == len(standard)
    assert {case.op for case in standard} == set(cases.DEFAULT_OPTIONS) - {"model"}
    with torch.device("meta"):
        for case in standard:
            if case.op != "loss":
                assert case.build(torch.nn)(torch.empty(case.shape)).numel()


@pytest.mark.parametrize(
    ("description", "message"),
    [
        ("tanh:2x3", "OP must be one of"),
        ("conv:2x3", "must be 4 positive sizes"),
        ("loss:2x0", "positive sizes"),
        ("loss:2x3,nhwc", "4-D shape"),
        ("conv:2x3x4x5,filters=3", "no option 'filters'"),
        ("conv:2x3x4x5,out=many", "'many'"),
        ("step:2x1x28x28,net=vgg", "net must be one of lenet"),
    ],
)
def test_invalid_case_raises_a_clear_error(description, message):
    with pytest.raises(ValueError, match=message):
        cases.parse_case(description)


@pytest.mark.parametrize("description", SMALL_CASES)
def test_every_op_is_checked_and_timed(description):
    case = cases.parse_case(description)
    record = jobs.run_benchmark(case, make_settings())
    assert record["errors"] == {}
    assert list(record["seconds"]["eager"]) == make_settings().list_implementations(case)
    assert record["error"] < 1e-5
    assert record["peak_memory"]["fastcnn"] > 0


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("description", [*SMALL_CASES[:3], "loss:9x5"])
def test_every_implementation_runs_in_a_cuda_graph(description, dtype):
    case = cases.parse_case(description)
    settings = make_settings(torch.device("cuda"), dtype, modes=("eager", "graph"))
    record = jobs.run_benchmark(case, settings)
    assert record["tracebacks"] == {}
    assert list(record["seconds"]["graph"]) == settings.list_implementations(case)


def test_half_precision_steps_use_autocast():
    case = cases.parse_case(SMALL_CASES[1])
    implementation = implementations.Implementation(
        "eager", case, implementations.CaseData.generate(case, CPU, torch.bfloat16), torch.bfloat16
    )
    tensors = []
    implementation.module[0].register_forward_hook(
        lambda layer, _, y: tensors.extend([layer.weight, y])
    )
    implementation.make_timed_call()()
    assert [tensor.dtype for tensor in tensors] == [torch.float32, torch.bfloat16]


def test_flops_and_bytes_are_counted():
    x, weights, y = 3 * 2 * 9 * 8, 4 * 2 * 9 + 4, 3 * 4 * 3 * 3
    result = verify_description(CONV_BLOCK_CASE)
    assert result.flops == 3 * 2 * (3 * 4 * 7 * 6) * (2 * 9)
    assert result.bytes == 4 * 2 * (x + weights + y)


@pytest.mark.parametrize(
    ("layer", "description", "inject_fault", "message"),
    [
        (nn.AvgPool2d, "avgpool:2x3x8x8", lambda x, y: y * 1.001, "the output"),
        (nn.AvgPool2d, "avgpool:2x3x8x8", lambda x, y: y * torch.nan, "the output"),
        (nn.AvgPool2d, "avgpool:2x3x8x8", lambda x, y: 2 * y - y.detach(), "gradient 1"),
        (nn.Dropout, "dropout:40x30", lambda x, y: x * 2, "dropped a fraction of 0"),
        (nn.Dropout, "dropout:40x30", lambda x, y: y / 2, "the output"),
    ],
)
def test_a_wrong_result_is_not_timed(monkeypatch, layer, description, inject_fault, message):
    original_forward = layer.forward
    monkeypatch.setattr(
        layer, "forward", lambda self, x: inject_fault(x, original_forward(self, x))
    )
    with pytest.raises(ResultMismatchError, match=message):
        verify_description(description)
    record = jobs.run_benchmark(cases.parse_case(description), make_settings())
    assert record["seconds"] == {} and "ResultMismatchError" in record["errors"]["fastcnn"]


def test_a_failing_baseline_is_omitted(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda *_, **__: lambda x: 1 / 0)
    record = jobs.run_benchmark(
        cases.parse_case(CONV_BLOCK_CASE), make_settings(peers=("compile", "eager"))
    )
    assert list(record["seconds"]["eager"]) == ["fastcnn", "eager"]
    assert "ZeroDivisionError" in record["errors"]["compile, eager mode"]


def test_rounds_are_interleaved_and_return_medians(monkeypatch):
    times = {"a": iter([1, 1, 9, 1, 2, 3, 4, 5, 99]), "b": iter([1] * 9)}
    monkeypatch.setattr(timing, "time_call", lambda call, *_: next(times[call]))
    order = []
    candidates = {
        name: timing.Candidate(name, lambda name=name: order.append(name)) for name in times
    }
    assert timing.time_interleaved(candidates, CPU, budget=1) == {"a": 4, "b": 1}
    assert order == ["a", "b"] * timing.ROUND_COUNT


def test_peak_memory_counts_simultaneous_allocations():
    def call():
        torch.empty(1000) + torch.empty(1000)
        torch.empty(2000)

    assert measurement.measure_peak_memory(call, CPU) == 3 * 4000


def test_speed_ratios_and_geometric_means():
    machine = {"flops_per_second": 100, "bytes_per_second": 10}
    records = []
    for seconds in (1, 4):
        times = {"fastcnn": seconds, "eager": 16, "compile": 8}
        record = {"suite": "s", "flops": 20, "bytes": 5, "seconds": {"eager": times}}
        records.append(
            record | {"standing": {"eager": report.compare_to_baselines(record, "eager", machine)}}
        )
    assert records[0]["standing"]["eager"] == {
        "fastest_peer": "compile",
        "to_fastest": 8,
        "to_eager": 16,
        "bound": "copy",
        "share_of_peak": 0.5,
    }
    (mean,) = report.compute_geometric_means(records)
    assert (mean["to_fastest"], mean["worst_to_fastest"]) == pytest.approx((4, 2))


def crash_process(_):
    os._exit(1)


def get_process_id(_):
    return {"pid": os.getpid()}


def test_a_crash_fails_only_one_job():
    with workers.Worker(make_settings()) as worker:
        assert "BrokenProcessPool" in worker.run("crash", crash_process)["errors"]["crash"]
        assert worker.run("pid", get_process_id)["pid"] != os.getpid()


def test_the_command_continues_after_a_failure_and_writes_json(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("FASTCNN_COMMIT", "abc123")
    path = tmp_path / "new" / "bench.json"
    options = f"--device cpu --threads 1 --peers eager --budget 0.001 --profile --json {path}"
    assert cli.main(f"bench --case conv:1x1x2x2 --case {CONV_BLOCK_CASE} {options}".split()) == 1
    output = capsys.readouterr().out
    assert "FAILED conv:1x1x2x2" in output and "Geometric means" in output
    document = json.loads(path.read_text())
    assert (document["machine"]["commit"], document["machine"]["threads"]) == ("abc123", 1)
    failed, block = document["cases"]
    assert "Kernel size" in failed["errors"]["fastcnn"]
    assert block["standing"]["eager"]["fastest_peer"] == "eager" and block["profile"]
    assert block["kernels"][0]["kernels"][0].startswith("cpu/")


@pytest.mark.slow
def test_precompiling_leaves_nothing_for_inductor_to_compile(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    case, settings = cases.parse_case("step:3x1x14x14"), make_settings(peers=("compile",))
    assert workers.precompile_cases([case], settings, process_count=1, timeout=600) == (1, 1)
    graphs = set((tmp_path / "fxgraph").rglob("*"))
    with workers.Worker(settings) as worker:
        assert "compile" in worker.run("measure", jobs.run_benchmark, case)["seconds"]["eager"]
    assert graphs and set((tmp_path / "fxgraph").rglob("*")) == graphs


def test_keywords_select_cases(capsys):
    assert (
        cli.main(
            [
                "bench",
                "--list",
                "--device",
                "cpu",
                "tutorial/step:256x1x28x28,net=lenet",
                "pool-nhwc/max",
            ]
        )
        == 0
    )
    names = capsys.readouterr().out.split()
    assert names[0] == "tutorial/step:256x1x28x28,net=lenet"
    assert len(names) == 4 and all(name.endswith(",nhwc") for name in names[1:])

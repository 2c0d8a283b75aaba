"""The commands, except `fastcnn bench`."""

import re

import pytest
import torch

import fastcnn
from fastcnn import backends, check, cli, dispatch, networks, nn
from fastcnn.backends import cpu
from fastcnn.layers import Dense
from tests.cnn.support import make_net, write_photos
from tests.data.idx_files import make_split_arrays, write_split


def parse_losses(output):
    return [float(loss) for loss in re.findall(r"^epoch \S+  loss (\S+)", output, re.MULTILINE)]


@pytest.fixture
def idx_directory(tmp_path):
    write_split(tmp_path, "train", *make_split_arrays(13, size=(14, 16)))
    return tmp_path


def test_compare_trains_on_fastcnn_kernels_and_matches_the_baseline(capsys):
    dispatch.clear()
    options = "--compare --epochs 2 --batch-size 50 --lr 0.02 --device cpu"
    assert cli.main(f"train lenet {options}".split()) == 0
    output = capsys.readouterr().out
    assert "bundled sample" in output and "60,170 parameters" in output and "x the speed" in output
    fastcnn_losses, baseline_losses = parse_losses(output)[:2], parse_losses(output)[2:]
    assert (
        fastcnn_losses == pytest.approx(baseline_losses, abs=0.01)
        and fastcnn_losses[1] < 0.8 * fastcnn_losses[0]
    )
    convs = [plan for plan in dispatch.plans() if plan.problem.op_name == "conv"]
    assert convs and all(plan.kernel_names[0].startswith("cpu/") for plan in convs)


@pytest.mark.parametrize("name", networks.TUTORIAL)
def test_each_network_trains_on_an_idx_directory(name, idx_directory, capsys):
    assert cli.main(f"train {name} --data {idx_directory} --epochs 2 --device cpu".split()) == 0
    output = capsys.readouterr().out
    assert "13 training and 0 validation images of 1x14x16, in 3 classes" in output
    assert len(parse_losses(output)) == 2


def test_each_option_changes_the_run(idx_directory, capsys):
    def run_training(option):
        cli.main(f"train lenet --data {idx_directory} --epochs 3 --device cpu {option}".split())
        return tuple(parse_losses(capsys.readouterr().out))

    options = ["", "--seed 1", "--lr 0.01", "--momentum 0.9", "--batch-size 4"]
    assert len({run_training(option) for option in options}) == len(options)
    assert run_training("--seed 1") == run_training("--seed 1")


@pytest.mark.parametrize(
    ("command_line", "cause"),
    [
        ("train vgg", "invalid choice"),
        ("train lenet --epochs 0", "integer above 0"),
        ("train lenet --lr nan", "number above 0"),
        ("train lenet --momentum 1", "below 1"),
        ("train lenet --device cuda:99", "no device 'cuda:99'"),
        ("train lenet --data no/such/directory", "neither a directory"),
        ("train hf-hub:timm/resnet18", "invalid choice"),
        ("evaluate no-model photos", "no model file"),
        ("export no-model model.onnx", "no model file"),
        ("bench --peers jax", "not a list from"),
        ("bench --device cpu --modes graph", "needs a GPU"),
        ("bench nothing", "no case matches"),
    ],
)
def test_invalid_arguments_exit_with_an_error(command_line, cause, capsys):
    try:
        status = cli.main(command_line.split())
    except SystemExit as exit_request:
        status = exit_request.code
    assert status == 2 and cause in capsys.readouterr().err


def test_check_reports_each_isa_and_unavailable_backends(capsys, monkeypatch):
    for name in ("cuda", "triton"):
        monkeypatch.setattr(
            backends.load_backend(name), "get_unavailable_reason", lambda: "injected reason"
        )
    assert cli.main(["check"]) == 0
    output = capsys.readouterr().out
    assert f"cpu: active, with {cpu.get_isa()}" in output
    assert "cuda: not active: injected reason" in output
    for isa in cpu.supported_isas():
        assert f"{isa}: agrees with torch on {len(check.CASES)} cases" in output


def test_check_fails_on_a_wrong_result(capsys, monkeypatch):
    monkeypatch.setattr(check, "CASES", ["globalpool:2x3x4x4"])
    monkeypatch.setattr(nn.AdaptiveAvgPool2d, "forward", lambda _, x: x.amax((2, 3), True))
    assert cli.main(["check"]) == 1
    assert "FAILED globalpool:2x3x4x4: ResultMismatchError" in capsys.readouterr().out


def test_check_fails_if_a_backend_runs_no_kernel(monkeypatch):
    monkeypatch.setattr(cpu, "accepts_tensors", lambda device, dtype: False)
    result = check.check_target(check.Target("cpu", torch.device("cpu")))
    assert result.errors == [] and list(result.failures) == list(check.CASES)


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])
    assert capsys.readouterr().out == f"fastcnn {fastcnn.__version__}\n"


@pytest.mark.parametrize("name", ["dropout", "test_resnet"])
def test_each_command_opens_a_trained_model(name, tmp_path, monkeypatch, capsys):
    if name == "test_resnet":
        timm, requests = pytest.importorskip("timm"), []
        create = timm.create_model  # Tests download nothing.
        monkeypatch.setattr(
            timm,
            "create_model",
            lambda name, pretrained, **options: (
                requests.append(pretrained) or create(name, **options)
            ),
        )
    monkeypatch.chdir(tmp_path)
    write_photos(tmp_path / "photos/train")
    write_photos(tmp_path / "photos/test", count=2)

    def run_command(command_line):
        assert cli.main(command_line.split()) == 0
        return capsys.readouterr().out

    output = run_command(f"train {name} --data photos --size 16 --epochs 1 --save model")
    score = re.search(r"validation (loss \S+  accuracy \S+)", output)[1]
    output = run_command("evaluate model photos")
    assert "photos/test" in output and score in output and "green" in output
    lines = run_command("predict model photos/test/red --top 3").splitlines()
    expected = fastcnn.load("model").predict_proba("photos/test/red")
    assert [float(line.split("\t")[2]) for line in lines] == pytest.approx(
        expected.max(1), abs=1e-4
    )
    if name == "test_resnet":
        assert requests[0] and not any(requests[1:])
        return
    run_command("export model model.pt2")
    image = fastcnn.data.read_image(lines[0].split("\t")[0], 16)[None]
    actual = torch.export.load("model.pt2").module()(image)
    assert actual[0].tolist() == pytest.approx(expected[0], abs=1e-5)


def test_predict_prints_each_label_of_a_multi_label_model(tmp_path, capsys):
    net = make_net([Dense(3)], loss="binary_cross_entropy", classes=["a", "b", "c"])
    net.module[1].load_state_dict({"weight": torch.zeros(3, 168), "bias": torch.tensor([1, -1, 2])})
    net.save(tmp_path / "model")
    cli.main(["predict", str(tmp_path / "model"), str(write_photos(tmp_path, ["red"], 1) / "red")])
    assert capsys.readouterr().out.split()[1:] == ["c", "0.8808", "a", "0.7311"]

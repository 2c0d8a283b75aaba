"""Exported files run without fastcnn, and give the net's own results."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch

import fastcnn
import fastcnn.nn.functional as F
from fastcnn import nn, ops
from fastcnn.layers import Conv, Dense
from fastcnn.runtime import decompositions
from tests.compatibility import scenarios
from tests.compatibility.test_saved_files import load_program, requires_export_format

from .support import STOCHASTIC_LAYERS, make_examples, make_net

X, Y = make_examples()
NAMES = np.array(["ant", 'b"\n', "猫"])
RUNNER = """
import json, sys
sys.modules["fastcnn"] = None
import numpy as np
x = np.load("x.npy")
if sys.argv[1].endswith(".onnx"):
    import onnxruntime
    session = onnxruntime.InferenceSession(sys.argv[1])
    metadata = session.get_modelmeta().custom_metadata_map
    run = lambda x: session.run(["probabilities"], {"images": x})[0]
else:
    import torch
    metadata = {"classes": ""}
    module = torch.export.load(sys.argv[1], extra_files=metadata).module()
    run = lambda x: module(torch.from_numpy(x)).detach().numpy()
print(json.dumps([json.loads(metadata["classes"]), [*run(x[:1]).tolist(), *run(x[1:]).tolist()]]))
"""


@pytest.fixture
def onnxruntime():
    pytest.importorskip("onnxscript")
    return pytest.importorskip("onnxruntime")


@pytest.mark.parametrize("name", ["net.onnx", pytest.param("net.pt2", marks=pytest.mark.slow)])
def test_file_runs_in_a_process_without_fastcnn(name, tmp_path, onnxruntime):
    net = make_net(STOCHASTIC_LAYERS, normalize=True)
    net.fit(X.permute(0, 2, 3, 1), NAMES[Y], verbose=False)
    net.export(tmp_path / name)
    np.save(tmp_path / "x.npy", X)
    process = subprocess.run(
        [sys.executable, "-c", RUNNER, name], cwd=tmp_path, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    classes, probabilities = json.loads(process.stdout)
    np.testing.assert_allclose(probabilities, net.predict_proba(X), atol=1e-5)
    assert classes == net.classes and net.module.training


class SigmoidNet(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 2, 3), nn.Linear(60, 1)

    def forward(self, x):
        return self.head(self.conv(x).relu().view(len(x), -1)).sigmoid()


BCE = {"loss": "binary_cross_entropy"}
CASES = {
    "floats to 255": lambda: ([Dense(3)], {}, X.float(), Y),
    "doubles": lambda: ([Dense(3)], {"normalize": (0.5, 0.2)}, X.double() / 255, Y),
    "int64": lambda: ([Dense(3)], {}, X.long(), Y),
    "uint16": lambda: ([Dense(3)], {"normalize": True}, (X.int() * 9 + 99).to(torch.uint16), Y),
    "module": lambda: (SigmoidNet(), BCE, X, Y == 0),
    "multi-label": lambda: ([Dense(3)], BCE, X, torch.eye(3)[Y]),
    "segmentation": lambda: ([Conv(2, 1)], {}, X, X[:, 0] > 127),
    "autoencoder": lambda: ([Conv(3, 1)], {"loss": "mse"}, X, X.permute(0, 2, 3, 1)),
    "signals": lambda: (torch.nn.Conv1d(3, 3, 8), {"normalize": True}, X[..., 0].short(), Y),
}


@pytest.mark.parametrize("suffix", [".pt2", pytest.param(".onnx", marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", CASES)
def test_each_task_and_dtype_after_loading(case, suffix, tmp_path, request):
    model, options, x, y = CASES[case]()
    net = make_net(model, input_shape=None, **options)
    net.fit(x, y, verbose=False)
    net.save(tmp_path / "net")
    loaded = fastcnn.load(tmp_path / "net", None if net.layers else CASES[case]()[0], device="cpu")
    if suffix == ".onnx":
        onnxruntime = request.getfixturevalue("onnxruntime")
        loaded.export(path := tmp_path / "net.onnx")
        (actual,) = onnxruntime.InferenceSession(path).run(None, {"images": x.numpy()})
    else:
        loaded.export(path := tmp_path / "net.pt2")
        program = torch.export.load(path)
        assert "fastcnn" not in str([node.target for node in program.graph.nodes])
        actual = torch.cat([program.module()(rows).detach() for rows in (x[:1], x[1:])])
    expected = net.predict_proba(x) if net.classifies else net.predict(x)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5 if net.classifies else 1e-3)


def test_invalid_export_leaves_the_previous_file(tmp_path):
    class DataDependent(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x.flatten(1) if x.sum() > 0 else -x.flatten(1))

    (path := tmp_path / "net.pt2").write_text("previous")
    with pytest.raises(ValueError, match=r"\.onnx or \.pt2"):
        make_net().export(tmp_path / "net.h5")
    with pytest.raises(ValueError, match="call fit"):
        make_net(input_shape=None).export(path)
    with pytest.raises(ValueError, match="cannot trace"):
        make_net(DataDependent(168, 3), accelerate=False).export(path)
    assert path.read_text() == "previous"


@requires_export_format
def test_saved_program_of_fastcnn_operators_converts_to_onnx(onnxruntime):
    program, inputs = load_program("export-eval"), scenarios.make_inputs("export-eval")
    model = torch.onnx.export(program, verbose=False).model_proto
    assert {node.domain for node in model.graph.node} == {""}
    session = onnxruntime.InferenceSession(model.SerializeToString())
    feed = {spec.name: x.numpy() for spec, x in zip(session.get_inputs(), inputs, strict=True)}
    expected = program.module()(*inputs).detach()
    np.testing.assert_allclose(session.run(None, feed)[0], expected, rtol=1e-4, atol=1e-5)


@requires_export_format
def test_decomposed_training_program_updates_its_running_statistics():
    programs = [load_program("export-training") for _ in range(2)]
    programs[0] = programs[0].run_decompositions(decompositions.make_decompositions())
    assert "fastcnn" not in str([node.target for node in programs[0].graph.nodes])
    actual, expected = (scenarios.run_forward_and_backward(p.module(), "export") for p in programs)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def test_saved_net_with_every_layer_type(onnxruntime, tmp_path):
    net = fastcnn.load(scenarios.FIXTURE_DIRECTORY / "format-1.safetensors", device="cpu")
    x = torch.randint(256, (5, *net.input_shape), dtype=torch.uint8)
    net.export(path := tmp_path / "net.onnx")
    (actual,) = onnxruntime.InferenceSession(path).run(None, {"images": x.numpy()})
    np.testing.assert_allclose(actual, net.predict_proba(x), atol=1e-5)


class EveryPool(torch.nn.Module):
    def forward(self, x):
        results = [F.conv2d_relu_pool(x, torch.ones(1, 3, 1, 1), pool="sum")]
        for window in ((2, 2, 0), (3, 2, 1), ((2, 3), 3, 1), (3, 1, (0, 1))):
            for ceil_mode in (False, True):
                results += [
                    F.sum_pool2d(x, *window, ceil_mode),
                    F.avg_pool2d(x, *window, ceil_mode, False),
                    F.max_pool2d(x, *window, ceil_mode=ceil_mode),
                ]
        return results


@pytest.mark.parametrize("is_program", [False, True])
def test_pools_convert_to_onnx(onnxruntime, is_program):
    module, x = EveryPool().eval(), X[:2] / 255
    source = torch.export.export(module, (x,)) if is_program else module
    model = torch.onnx.export(source, (x,), verbose=False).model_proto
    actual = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x.numpy()})
    torch.testing.assert_close([*map(torch.from_numpy, actual)], module(x))


class EveryOperator(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.transposed = nn.ConvReLU2d(3, 4, 3), nn.ConvTranspose2d(4, 4, 2)
        self.norm, self.linear = nn.BatchNorm2d(4), nn.Linear(4, 3)
        self.factors = torch.nn.Parameter(torch.rand(4))

    def forward(self, x):
        x = ops.group_norm(self.norm(self.transposed(self.conv(x))), 2, activation="silu")
        x = ops.instance_norm(ops.upsample(x, scale_factor=2.0)) + 1
        x = ops.layer_norm(x.contiguous(memory_format=torch.channels_last), self.factors)
        x = F.avg_pool2d(F.max_pool2d(ops.scale(x, self.factors, activation="relu"), 2), 2)
        return self.linear(F.dropout(F.adaptive_avg_pool2d(x, 1).flatten(1), 1e-12))


def test_program_of_each_layer_converts_to_onnx(onnxruntime):
    module, x = EveryOperator().eval(), X / 255
    program = torch.export.export(module, (x,))
    targets = {node.target for node in program.graph.nodes}
    assert set(decompositions.make_decompositions()) - targets == {torch.ops.fastcnn.loss.default}
    model = torch.onnx.export(program, verbose=False).model_proto
    (actual,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x.numpy()})
    np.testing.assert_allclose(actual, module(x).detach(), rtol=1e-4, atol=1e-5)

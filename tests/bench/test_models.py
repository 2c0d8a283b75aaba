"""Whole models in the benchmark."""

import pytest
import torch

from fastcnn import cli, dispatch, networks
from fastcnn.bench import cases, jobs, zoo
from tests.support.model_pairs import list_planned_ops

from .test_benchmark import make_settings


class DictOutputModel(torch.nn.Module):
    """Returns a dictionary, and has a parameter that it never uses."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4)
        self.unused = torch.nn.Linear(2, 2)

    def forward(self, x):
        return {"map": self.norm(self.conv(x)).relu()}


@pytest.mark.parametrize("mode", ["", ",infer"])
def test_a_users_model_is_checked_and_timed(mode):
    case = cases.parse_case(f"model:2x3x8x8,net={__name__}:DictOutputModel{mode}")
    record = jobs.run_benchmark(case, make_settings())
    assert not record["errors"]
    assert set(record["seconds"]["eager"]) == {"fastcnn", "eager", "channels-last"}
    assert record["kernels"]


@pytest.mark.parametrize(
    ("factory", "message"),
    [("builtins:dict", "must return a torch.nn.Module"), ("no_such_file:f", "No module named")],
)
def test_invalid_factory_is_reported(factory, message):
    record = jobs.run_benchmark(cases.parse_case(f"model:2x3x8x8,net={factory}"), make_settings())
    assert message in record["errors"]["fastcnn"]


@pytest.mark.parametrize("name", networks.TUTORIAL)
def test_a_handwritten_network_runs_the_plans_of_its_sequential(name):
    from fastcnn import nn

    plans = []
    for op in ("step", "model"):
        dispatch.clear()
        cases.parse_case(f"{op}:2x1x28x28,net={name}").build(nn)(torch.randn(2, 1, 28, 28))
        plans.append([plan.problem for plan in dispatch.plans()])
    assert list_planned_ops()
    assert plans[0] == plans[1]


def test_the_models_suite_runs_only_if_named(capsys):
    def list_cases(*arguments):
        assert cli.main(["bench", "--list", *arguments]) == 0
        return capsys.readouterr().out.split()

    assert {line.split("/")[0] for line in list_cases()} & {"models", "handwritten"} == {
        "handwritten"
    }
    assert len(list_cases("models")) == 2 * len(zoo.MODELS)
    assert list_cases("dqn", "--batch", "3", "--inference") == [
        "models/model:3x4x84x84,net=dqn,infer"
    ]
    assert list_cases("--model", "a.b:c", "--image", "1x9x9") == ["custom/model:16x1x9x9,net=a.b:c"]
    with pytest.raises(ValueError, match="MODULE:FACTORY or one of resnet18"):
        cases.parse_case("model:1x3x8x8,net=resnet19")

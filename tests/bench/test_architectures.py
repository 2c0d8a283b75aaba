"""The benchmark's random architectures from timm."""

import pytest

from fastcnn import cli
from fastcnn.bench import architectures, cases, jobs

from .test_benchmark import make_settings

timm = pytest.importorskip("timm")


def test_each_family_exists():
    assert all(timm.list_models(module=family) for family in architectures.FAMILIES)


def test_the_printed_seed_repeats_a_draw(capsys, monkeypatch):
    monkeypatch.setattr(architectures, "FAMILIES", ["starnet", "selecsls"])
    monkeypatch.setattr(architectures, "IMAGE_SIZES", (32,))
    assert cli.main(["bench", "--list", "--architectures", "2"]) == 0
    first, *names = capsys.readouterr().out.splitlines()
    assert [name.partition("/")[0] for name in names] == ["timm-train", "timm-infer"] * 2
    assert cli.main(["bench", "--list", "--architectures", "1", "--seed", first.split()[-1]]) == 0
    assert capsys.readouterr().out.splitlines()[1:] == names[:2]


def test_the_image_shrinks_to_the_limits(monkeypatch):
    monkeypatch.setattr(architectures, "MAX_MULTIPLY_ADDS", 200_000_000)
    assert architectures._select_image_size("resnet10t") == 64
    assert architectures._select_image_size("vgg11") is None


def test_an_architecture_is_checked_and_timed():
    case = cases.parse_case("model:2x3x32x32,net=timm/test_resnet,infer")
    record = jobs.run_benchmark(case, make_settings())
    assert not record["errors"] and record["kernels"]
    assert set(record["seconds"]["eager"]) == {"fastcnn", "eager", "channels-last"}

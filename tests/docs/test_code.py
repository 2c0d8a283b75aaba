"""The manual's Python runs, and so do its commands."""

import re
import shlex
import shutil
import tomllib
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from fastcnn import cli
from fastcnn.data import download
from tests.cnn.support import write_photos

from . import pages
from .pages import PAGES, ROOT


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Creates the files that the pages assume the reader has."""
    write_photos(tmp_path / "photos")
    write_photos(tmp_path / "more-photos", count=1)
    for name in ("a.jpg", "b.png"):
        Image.new("RGB", (40, 30), "red").save(tmp_path / name)
    monkeypatch.chdir(tmp_path)


def run_python(page):
    """A page's blocks build on one another. A traceback gives the page's own line numbers."""
    namespace = {"__name__": "__main__"}
    for line, code in pages.list_code_blocks(page, "python"):
        if "torchvision" in code:
            pytest.importorskip("torchvision")
        exec(compile("\n" * (line - 1) + code, str(ROOT / page), "exec"), namespace)


@pytest.mark.parametrize("page", [page for page in PAGES if pages.list_code_blocks(page, "python")])
def test_python_runs(page, capsys):
    run_python(page)
    printed = capsys.readouterr().out
    for _, documented_output in pages.list_code_blocks(page, "text"):
        # The layout and the kernel, which end a row of `explain`, depend on the machine.
        for row in documented_output.splitlines():
            start = row.split()[:-2]
            assert start in [line.split()[: len(start)] for line in printed.splitlines()], row


def test_copied_keras_weights_give_keras_results():
    namespace = {}
    np.random.seed(0)
    setup = "import fastcnn\nfrom fastcnn.layers import *\n"
    exec(setup + pages.list_code_blocks("docs/migrating.md", "python")[-1][1], namespace)
    np.random.seed(0)
    kernel, conv_bias, dense, dense_bias = (
        torch.tensor(np.random.randn(*shape)) for shape in namespace["shapes"]
    )

    x = torch.rand(2, 28, 28, 1, dtype=torch.float64)  # Keras's layouts throughout.
    feature_maps = (
        torch.einsum("nhwcij,ijcf->nhwf", x.unfold(1, 3, 1).unfold(2, 3, 1), kernel) + conv_bias
    )
    expected = feature_maps.reshape(2, 13, 2, 13, 2, 8).amax((2, 4)).flatten(1) @ dense + dense_bias
    actual = namespace["net"].module.cpu()(x.permute(0, 3, 1, 2).float())
    torch.testing.assert_close(actual, expected.float(), rtol=1e-4, atol=1e-3)


def list_commands(page, program):
    """Returns the arguments of each call of `program` in shell blocks and in inline code."""
    texts = [text.replace("\\\n", "") for _, text in pages.list_code_blocks(page, "sh")]
    if program != "fastcnn":
        texts += [code.content for code in pages.list_inline_tokens(page, "code_inline")]
    lines = (line for text in texts for line in text.splitlines() if f"{program} " in line)
    command_lines = (
        shlex.split(re.sub(r"^(\w+=\S+ )*", "", line), comments=True) for line in lines
    )
    return [arguments[1:] for arguments in command_lines if arguments[:1] == [program]]


@pytest.fixture
def user_files(tmp_path, monkeypatch):
    """Provides the datasets that the commands would download, and the reader's own package."""
    for name in download.DATASETS:
        shutil.copytree(Path(download.__file__).with_name("sample"), tmp_path / "datasets" / name)
    monkeypatch.setattr(download, "SYSTEM_DIRECTORY", tmp_path / "datasets")
    (tmp_path / "my").mkdir()
    (tmp_path / "my/nets.py").write_text(
        "from torch import nn\n"
        "def build():\n"
        "    return nn.Sequential(nn.Conv2d(3, 2, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())\n"
    )
    monkeypatch.syspath_prepend(tmp_path)


@pytest.mark.parametrize("page", [page for page in PAGES if list_commands(page, "fastcnn")])
def test_fastcnn_commands_work(page, user_files, capsys):
    """`train` runs for one epoch, and `bench` only resolves its cases."""
    unavailable_commands = []
    for arguments in list_commands(page, "fastcnn"):
        runtimes = re.findall("onnxruntime|openvino", " ".join(arguments))
        if not all(map(find_spec, runtimes)):
            unavailable_commands.append(arguments)
            continue
        extra_arguments, expected_output = {
            "train": (["--epochs", "1"], r"epoch 1/1 .*loss \d"),
            "predict": ([], r"(?m)^.+\t\w+\t[01]\.\d{4}"),
            "evaluate": ([], r"accuracy \d"),
            "export": ([], "Exported"),
            "bench": (["--list"], r"(?m)^[\w-]+/\S+"),
            "check": ([], r"(?m)^torch: active"),
        }[arguments[0]]
        assert cli.main([*arguments, *extra_arguments]) == 0, arguments
        assert re.search(expected_output, capsys.readouterr().out), arguments
    if unavailable_commands:
        pytest.skip(f"a peer runtime is not installed, so {unavailable_commands} did not run")


@pytest.mark.parametrize("page", PAGES)
def test_make_targets_scripts_and_extras_exist(page):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for arguments in list_commands(page, "make"):
        assert {word for word in arguments if "=" not in word} <= set(targets), arguments
    for script, *_ in list_commands(page, "python"):
        assert not script.endswith(".py") or (ROOT / script).exists(), script
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    for arguments in list_commands(page, "pip"):
        for extras in re.findall(r"\[(.*?)\]", " ".join(arguments)):
            assert set(extras.split(",")) <= set(project["optional-dependencies"]), arguments

"""torch's private names are used in fastcnn/torch_private*.py alone, and each has a test."""

import ast
import re
from pathlib import Path

import pytest
import torch

import fastcnn
from fastcnn import torch_private

PACKAGE = Path(fastcnn.__file__).parent
HOME = Path(torch_private.__file__)
HOMES = set(PACKAGE.glob("torch_private*.py"))
# Documented names of Python's own: a named tuple's methods, and functions of `sys`.
STANDARD_NAMES = {"_replace", "_asdict", "_fields", "_make", "_getframe", "_current_frames"}
PRIVATE = re.compile(r"_(?!_)\w+")
DOTTED = re.compile(r"[\w.]+")


def defined_in(tree):
    """The names of a file's functions, variables and attributes of `self`."""
    for node in ast.walk(tree):
        match node:
            case (
                ast.FunctionDef(name=name)
                | ast.Name(id=name, ctx=ast.Store())
                | ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store())
            ):
                yield name


def foreign_names(source, own):
    """Private names in attributes, imports and strings, but for fastcnn's `own`."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), attr=name) if (
                name in torch_private.INHERITED
            ):
                matches = []
            case ast.Attribute(value=value, attr=name):
                is_torchs = re.match(r"(torch|nn|stock|Tensor)\b[\w.]*$", ast.unparse(value))
                matches = [name] if is_torchs or name not in own else []
            case ast.ImportFrom(module=module, names=names, level=0):
                matches = [*module.split("."), *(alias.name for alias in names)]
            case ast.Import(names=names):
                matches = [part for alias in names for part in alias.name.split(".")]
            case ast.Constant(value=str(text)) if DOTTED.fullmatch(text):
                is_ours = text.startswith("fastcnn.") or text in own
                matches = [] if is_ours else [name for name in text.split(".") if name in TORCHS]
            case _:
                matches = []
        yield from filter(PRIVATE.fullmatch, matches)


# A string such as "_backward" may be part of a name, so only these count in strings.
TORCHS = {
    name
    for holder in (torch, torch.Tensor, torch.nn.Conv2d(1, 1, 1), torch.optim.SGD([torch.ones(1)]))
    for name in dir(holder)
}


def test_no_other_module_uses_a_private_name():
    sources = {path: path.read_text() for path in PACKAGE.rglob("*.py") if path not in HOMES}
    own = {name for text in sources.values() for name in defined_in(ast.parse(text))}
    own = (own - TORCHS) | STANDARD_NAMES
    matches = {}
    for path, text in sources.items():
        # A file's own `self._name` may be spelled as one of torch's is.
        local = set(defined_in(ast.parse(text))) - torch_private.INHERITED.keys()
        if names := set(foreign_names(text, own | local)):
            matches[str(path.relative_to(PACKAGE))] = names
    assert len(sources) > 100 and matches == {}


@pytest.mark.parametrize(
    "source",
    [
        "torch._C.x",
        "torch.cuda._ours",
        "x._version",
        "self._modules",
        "layer._conv_forward",
        "import torch._dynamo",
        "from torch._dynamo import config",
        "from torch.nn.common_types import _size_2_t",
        "getattr(layer, '_forward_hooks')",
        "import_module('torch._C')",
    ],
)
def test_each_way_of_using_one_is_seen(source):
    assert len([*foreign_names(source, {"_ours"})]) == 1


def test_each_name_has_a_test():
    tests = Path(__file__).with_name("test_torch_private.py").read_text()
    offered = set()
    for node in ast.parse(HOME.read_text()).body:
        offered |= {node.name} if isinstance(node, ast.FunctionDef) else set(defined_in(node))
    public = {name for name in offered if not name.startswith("_")}
    assert len(public) > 30 and public - set(re.findall(r"private\.(\w+)", tests)) == set()

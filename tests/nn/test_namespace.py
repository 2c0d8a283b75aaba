"""`fastcnn.nn` is a drop-in replacement for `torch.nn`."""

import abc
import importlib
import sys

import pytest
import torch
from torch.nn.modules.lazy import LazyModuleMixin

from fastcnn import nn

REPLACED = {
    "Conv2d": (1, 2, 3),
    "ConvTranspose2d": (1, 2, 3),
    "MaxPool2d": (2,),
    "AvgPool2d": (2,),
    "AdaptiveAvgPool2d": (1,),
    "BatchNorm2d": (2,),
    "Conv1d": (1, 2, 3),
    "ConvTranspose1d": (1, 2, 3),
    "MaxPool1d": (2,),
    "AvgPool1d": (2,),
    "AdaptiveAvgPool1d": (1,),
    "BatchNorm1d": (2,),
    "GroupNorm": (2, 4),
    "InstanceNorm2d": (2,),
    "Linear": (2, 3),
    "Dropout": (),
    "CrossEntropyLoss": (),
    "Sequential": (),
}


def test_other_names_are_torchs_own():
    names = {name for name in dir(torch.nn) if not name.startswith("_")}
    replaced_names = {name for name in names if getattr(nn, name) is not getattr(torch.nn, name)}
    assert replaced_names == {*REPLACED, "functional"}
    assert nn.functional is sys.modules["fastcnn.nn.functional"]


def test_star_import():
    names = {}
    exec("from fastcnn.nn import *", names)
    assert names["Conv2d"] is nn.Conv2d
    assert names["SumPool2d"] is nn.SumPool2d
    assert names["ReLU"] is torch.nn.ReLU
    assert names["init"] is torch.nn.init


@pytest.mark.parametrize(
    "name", ["init", "utils", "utils.prune", "modules.utils", "attention.bias"]
)
def test_submodules_are_torchs_own(name):
    module = importlib.import_module(f"fastcnn.nn.{name}")
    assert module is importlib.import_module(f"torch.nn.{name}")
    assert module.__spec__.name == f"torch.nn.{name}"


def test_import_from_a_submodule():
    from fastcnn.nn.utils import clip_grad_norm_

    assert clip_grad_norm_ is torch.nn.utils.clip_grad_norm_


def test_unknown_names_raise():
    with pytest.raises(AttributeError, match=r"'fastcnn\.nn' has no attribute 'Conv4d'"):
        _ = nn.Conv4d
    for name in ("fastcnn.nn.nothing", "fastcnn.nn.utils.nothing"):
        with pytest.raises(ModuleNotFoundError, match=name):
            importlib.import_module(name)


@pytest.mark.parametrize("name", REPLACED)
def test_isinstance_holds_both_ways(name):
    fastcnn_class, torch_class = getattr(nn, name), getattr(torch.nn, name)
    assert isinstance(torch_class(*REPLACED[name]), fastcnn_class)
    assert isinstance(fastcnn_class(*REPLACED[name]), torch_class)
    assert issubclass(torch_class, fastcnn_class)
    assert issubclass(type("Subclass", (torch_class,), {}), fastcnn_class)
    assert not isinstance(torch.nn.ReLU(), fastcnn_class)
    assert not issubclass(torch.nn.Module, fastcnn_class)


def test_subclasses_claim_only_their_own_instances():
    class UserConv(nn.Conv2d):
        pass

    for subclass in (UserConv, nn.ConvReLU2d):
        assert isinstance(subclass(1, 1, 1), nn.Conv2d)
        assert not isinstance(torch.nn.Conv2d(1, 1, 1), subclass)
        assert not isinstance(nn.Conv2d(1, 1, 1), subclass)
        assert not issubclass(nn.Conv2d, subclass)
    assert not isinstance(nn.SumPool2d(2), nn.AvgPool2d)


def test_abstract_mixin():
    class Named(abc.ABC):
        @abc.abstractmethod
        def name(self): ...

    class Abstract(Named, nn.Linear):
        pass

    class Concrete(Abstract):
        def name(self):
            return "concrete"

    with pytest.raises(TypeError, match="abstract"):
        Abstract(2, 3)
    assert isinstance(Concrete(2, 3), Abstract)
    assert not isinstance(torch.nn.Linear(2, 3), (Named, Abstract))


def test_lazy_mixin():
    class Lazy(LazyModuleMixin, nn.Linear):
        cls_to_become = nn.Linear

        def __init__(self, features):
            super().__init__(1, features, bias=False)
            self.weight = nn.UninitializedParameter()

        def initialize_parameters(self, x):
            self.weight.materialize((self.out_features, x.shape[-1]))
            nn.init.ones_(self.weight)

    net = nn.Sequential(Lazy(2), nn.ReLU())
    assert not isinstance(torch.nn.Linear(2, 3), Lazy)
    assert net(torch.ones(1, 5)).tolist() == [[5, 5]]
    assert type(net[0]) is nn.Linear

"""Each layer on its own behaves as torch's."""

import copy
import inspect
import pickle

import pytest
import torch

from fastcnn import dispatch, nn
from tests.support import torchscript
from tests.support.model_pairs import (
    assert_close,
    assert_same_step,
    list_planned_ops,
    make_images,
    make_model_pair,
)

pytestmark = pytest.mark.no_launch_threshold

LAYERS = {
    "conv": lambda nn: nn.Conv2d(3, 4, (3, 2), stride=(1, 2), padding=1, dilation=(2, 1)),
    "conv grouped": lambda nn: nn.Conv2d(3, 6, 3, groups=3, bias=False),
    "conv same": lambda nn: nn.Conv2d(3, 4, 3, padding="same"),
    "conv reflect": lambda nn: nn.Conv2d(3, 4, 3, padding=(1, 2), padding_mode="reflect"),
    "conv circular": lambda nn: nn.Conv2d(3, 4, 2, padding="same", padding_mode="circular"),
    "max_pool": lambda nn: nn.MaxPool2d(3, 2, 1, ceil_mode=True),
    "avg_pool": lambda nn: nn.AvgPool2d(3, 2, 1, count_include_pad=False),
    "avg_pool global": lambda nn: nn.AdaptiveAvgPool2d(1),
    "norm": lambda nn: nn.BatchNorm2d(3, eps=2.0),
    "linear": lambda nn: nn.Linear(13, 5),
}
every_layer = pytest.mark.parametrize("name", LAYERS)


@every_layer
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_matches_torch(name, layout):
    x = make_images(4, 13) if name == "linear" else make_images().to(memory_format=layout)
    assert assert_same_step(*make_model_pair(LAYERS[name]), x) == name.split()[:1]


@every_layer
def test_same_construction(name):
    torch.manual_seed(0)
    reference = LAYERS[name](torch.nn)
    torch.manual_seed(0)
    optimized = LAYERS[name](nn)
    assert repr(optimized) == repr(reference)
    assert vars(optimized).keys() - {"__module__"} == vars(reference).keys()
    assert inspect.signature(optimized.__init__) == inspect.signature(reference.__init__)
    assert list(inspect.signature(optimized.forward).parameters) == ["input"]
    torch.testing.assert_close(optimized.state_dict(), reference.state_dict(), rtol=0, atol=0)


@every_layer
def test_copies(name):
    reference, optimized = make_model_pair(LAYERS[name])
    for duplicate in (copy.deepcopy(optimized), pickle.loads(pickle.dumps(optimized))):
        assert type(duplicate) is type(optimized)
        assert_close(duplicate(input=make_images()), reference(make_images()))


@every_layer
def test_scripts(name):
    reference, optimized = make_model_pair(LAYERS[name])
    assert_same_step(reference, torchscript.script(optimized))


def test_return_indices():
    reference, optimized = make_model_pair(lambda nn: nn.MaxPool2d(2, return_indices=True))
    for layer in (
        optimized,
        nn.Sequential(nn.Identity(), optimized),
        torchscript.script(optimized),
    ):
        torch.testing.assert_close(layer(make_images()), reference(make_images()), rtol=0, atol=0)


@pytest.mark.parametrize("mode", ["zeros", "replicate"])
def test_conv_relu(mode):
    reference, _ = make_model_pair(lambda nn: nn.Conv2d(3, 4, 3, padding=1, padding_mode=mode))
    optimized = nn.ConvReLU2d(3, 4, 3, padding=1, padding_mode=mode)
    optimized.load_state_dict(reference.state_dict())
    reference = torch.nn.Sequential(reference, torch.nn.ReLU())
    assert assert_same_step(reference, optimized) == ["conv+relu"]
    assert_same_step(reference, torchscript.script(optimized))


def test_sum_pool():
    reference = torch.nn.AvgPool2d(3, 2, 1, ceil_mode=True, divisor_override=1)
    optimized = nn.SumPool2d(3, 2, 1, ceil_mode=True)
    assert assert_same_step(reference, optimized) == ["avg_pool"]
    assert_same_step(reference, torchscript.script(optimized))
    assert repr(nn.SumPool2d(2)) == "SumPool2d(kernel_size=2, stride=2, padding=0, ceil_mode=False)"


@pytest.mark.parametrize("wrap", [lambda layer: layer, nn.Sequential, torchscript.script])
def test_dropout(wrap):
    layer, x = wrap(nn.Dropout(0.75)), torch.ones(4000)
    y = layer(x)
    assert y.unique().tolist() == [0, 4]
    assert 0.8 < y.mean() < 1.2
    assert torch.equal(layer.eval()(x), x)


def test_cross_entropy_loss():
    options = {"weight": torch.tensor([1.0, 2, 3]), "ignore_index": 1, "label_smoothing": 0.1}
    reference, optimized = make_model_pair(
        lambda nn: nn.CrossEntropyLoss(reduction="sum", **options)
    )
    logits, target = make_images(4, 3), torch.tensor([0, 1, 2, 2])
    dispatch.clear()
    for loss in (optimized(logits, target), optimized(input=logits, target=target)):
        assert_close(loss, reference(logits, target))
    assert list_planned_ops() == ["loss"]
    assert_close(torchscript.script(optimized)(logits, target), reference(logits, target))


def test_subclass_that_supplies_its_own_weight():
    def build(nn):
        class Doubled(nn.Conv2d):
            def forward(self, x):
                return self._conv_forward(x, 2 * self.weight, self.bias)

        return Doubled(3, 4, 3)

    assert assert_same_step(*make_model_pair(build)) == ["conv"]

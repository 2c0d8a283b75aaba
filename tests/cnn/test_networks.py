import math

import pytest
import torch

from fastcnn import networks, nn

PARAMETER_COUNTS = {
    "lenet": 60_170,
    "two-conv": 130_394,
    "avg-pool": 23_870,
    "mean-pool": 8_670,
    "dropout": 592_074,
    "wide": 1_199_882,
}
ALL_NETWORKS = networks.TUTORIAL | networks.OTHER


def test_parameter_counts():
    modules = {name: net.build(nn) for name, net in networks.TUTORIAL.items()}
    counts = {name: sum(p.numel() for p in net.parameters()) for name, net in modules.items()}
    assert counts == PARAMETER_COUNTS


@pytest.mark.parametrize("name", ALL_NETWORKS)
def test_fastcnn_and_torch_namespaces_build_equal_networks(name):
    modules = []
    for namespace in (nn, torch.nn):
        torch.manual_seed(1)
        modules.append(ALL_NETWORKS[name].build(namespace).eval())
    actual, expected = modules
    assert (type(actual), type(expected)) == (nn.Sequential, torch.nn.Sequential)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)
    x = torch.randn(2, *ALL_NETWORKS[name].image)
    assert actual(x).shape == (2, 10)
    torch.testing.assert_close(actual(x), expected(x))


def test_lenet_uses_xavier_initialization():
    lenet = networks.TUTORIAL["lenet"]
    first_conv = lenet.build(nn)[0]
    assert not first_conv.bias.any()
    assert 0.9 < first_conv.weight.abs().max() / math.sqrt(6 / (25 + 6 * 25)) <= 1


def test_layer_sizes_are_inferred_from_the_input_shape():
    lenet = networks.TUTORIAL["lenet"]
    assert lenet.build(nn, (3, 21, 40), class_count=7)(torch.randn(2, 3, 21, 40)).shape == (2, 7)
    with pytest.raises(ValueError, match="too small"):
        lenet.build(nn, (1, 9, 28))

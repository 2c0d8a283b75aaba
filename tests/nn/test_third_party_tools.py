"""Opacus, Captum, FLOP counters and PEFT give the same result as on `torch.nn` layers."""

import copy

import pytest
import torch
from torch.nn.modules.module import register_module_module_registration_hook

from fastcnn import nn
from fastcnn.nn.integrations import move_relu_across_peft_wrapper
from tests.support.model_pairs import assert_close, assert_same_step, make_images, make_model_pair

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


def build_model(nn):
    return nn.Sequential(
        nn.Conv2d(3, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(4, 4, 1),
        nn.AvgPool2d(2),
        nn.AdaptiveAvgPool2d((2, 2)),
        nn.Dropout(0.0),
        nn.Flatten(),
        nn.Linear(16, 3),
    ).eval()


def make_fused_pair():
    """Returns equivalent models: one of torch's layers, one with `ConvReLU2d` and `SumPool2d`."""
    pool = torch.nn.AvgPool2d(2, divisor_override=1)
    reference = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.ReLU(), pool)
    model = nn.Sequential(nn.ConvReLU2d(3, 4, 3), nn.SumPool2d(2))
    model.load_state_dict(reference.state_dict())
    return reference, model


MODEL_PAIRS = {"layers": lambda: make_model_pair(build_model), "fused": make_fused_pair}
each_model_pair = pytest.mark.parametrize("make_pair", MODEL_PAIRS.values(), ids=MODEL_PAIRS)


def test_opacus_rejects_batch_norm():
    validator = pytest.importorskip("opacus.validators").ModuleValidator
    (error,) = validator.validate(build_model(nn).train())
    assert "BatchNorm" in str(error)


@each_model_pair
def test_opacus_per_sample_gradients(make_pair):
    opacus = pytest.importorskip("opacus")

    def compute_gradients(model):
        model = opacus.GradSampleModule(opacus.validators.ModuleValidator.fix(model.train()))
        model(make_images()).square().sum().backward()
        return torch.cat([p.grad_sample.flatten() for p in model.parameters()])

    expected, actual = map(compute_gradients, make_pair())
    assert_close(actual, expected)


@each_model_pair
@pytest.mark.parametrize("method", ["DeepLift", "GuidedBackprop", "Deconvolution"])
def test_captum(make_pair, method):
    attribution_class = getattr(pytest.importorskip("captum.attr"), method)
    reference, model = make_pair()
    target = 1 if reference(make_images()).dim() == 2 else (1, 2, 2)
    expected, actual = (
        attribution_class(m).attribute(make_images().requires_grad_(), target=target)
        for m in (reference, model)
    )
    assert expected.any()
    assert_close(actual, expected)
    assert_close(model(make_images()), reference(make_images()))
    assert not model[0]._forward_hooks


def test_captum_lrp():
    lrp = pytest.importorskip("captum.attr").LRP
    expected, actual = (
        lrp(model[:-2]).attribute(make_images().requires_grad_(), target=(1, 0, 0))
        for model in make_model_pair(build_model)
    )
    assert_close(actual, expected)
    with pytest.raises(TypeError, match=r"ConvReLU2d.* has no rule"):
        lrp(make_fused_pair()[1]).attribute(make_images().requires_grad_(), target=(1, 0, 0))


def count_with_ptflops(model, backend="pytorch", **config):
    count = pytest.importorskip("ptflops").get_model_complexity_info
    options = {"as_strings": False, "print_per_layer_stat": False, "backend": backend}
    return count(model, (3, 10, 13), backend_specific_config=config, **options)[0]


def count_with_thop(model):
    return pytest.importorskip("thop").profile(model, (make_images(),), verbose=False)[0]


def count_with_torchinfo(model):
    summary = pytest.importorskip("torchinfo").summary
    return summary(model, input_data=make_images(), verbose=0).total_mult_adds


@each_model_pair
@pytest.mark.parametrize(
    "count",
    [
        lambda model: count_with_ptflops(model, "aten"),
        lambda model: count_with_ptflops(model, count_functional=False),
        count_with_thop,
        count_with_torchinfo,
    ],
    ids=["ptflops-aten", "ptflops-modules", "thop", "torchinfo"],
)
def test_flop_counters(make_pair, count):
    expected, actual = map(count, make_pair())
    assert actual == expected > 0


def test_ptflops_counts_functional_calls():
    def build(nn):
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = build_model(nn)

            def forward(self, x):
                return self.layers(nn.functional.relu(nn.functional.max_pool2d(x, 1)))

        return Model()

    expected, actual = map(count_with_ptflops, make_model_pair(build))
    assert actual == expected > 0


class AdapterWrapper(torch.nn.Module):
    """The part of PEFT's protocol that fastcnn relies on."""

    def __init__(self, base_layer):
        super().__init__()
        self.base_layer = base_layer
        self.adapter = type(self.get_base_layer())(3, 4, 3, bias=False)

    def get_base_layer(self):
        layer = self.base_layer
        return layer.get_base_layer() if isinstance(layer, AdapterWrapper) else layer

    def forward(self, x):
        return self.base_layer(x) + self.adapter(x)


@pytest.mark.parametrize("wrapper_count", [1, 2])
def test_adapter_on_conv_relu_precedes_the_relu(wrapper_count):
    reference, model = make_fused_pair()
    with register_module_module_registration_hook(move_relu_across_peft_wrapper):
        for _ in range(wrapper_count):
            wrapper = model[0] = AdapterWrapper(model[0])
        update = sum(m.adapter.weight for m in model.modules() if isinstance(m, AdapterWrapper))
        with torch.no_grad():
            reference[0].weight += update
            assert_close(model(make_images()), reference(make_images()))
            wrapper.get_base_layer().weight += update
        model[0] = wrapper.get_base_layer()
        with pytest.raises(TypeError, match="Subclass, a subclass of ConvReLU2d"):
            AdapterWrapper(type("Subclass", (nn.ConvReLU2d,), {})(3, 4, 3))
    assert type(model[0]) is nn.ConvReLU2d
    assert assert_same_step(reference, model) == ["conv+sum"]


@pytest.mark.slow
@each_model_pair
@pytest.mark.parametrize("method", ["lora", "dora", "loha"])
def test_peft(make_pair, method):
    peft = pytest.importorskip("peft")

    def train_and_merge(model):
        names = [name for name, m in model.named_children() if isinstance(m, nn.Conv2d | nn.Linear)]
        if method == "loha":
            config = peft.LoHaConfig(r=2, target_modules=names)
        else:
            config = peft.LoraConfig(r=2, target_modules=names, use_dora=method == "dora")
        torch.manual_seed(0)
        model = copy.deepcopy(peft.get_peft_model(model, config)).eval()
        initial_output = model(make_images())
        initial_output.mean().backward()
        torch.optim.SGD(model.parameters(), lr=0.01).step()
        output = model(make_images())
        assert not torch.equal(output, initial_output)
        with model.disable_adapter():
            assert_close(model(make_images()), initial_output)
        assert_close(model.merge_and_unload()(make_images()), output)
        return output

    expected, actual = map(train_and_merge, make_pair())
    assert_close(actual, expected)

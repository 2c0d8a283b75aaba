"""torch's own model tools give the same result on `fastcnn.nn` layers as on `torch.nn` layers."""

import copy
import pickle

import pytest
import torch
from torch.ao import quantization
from torch.ao.quantization import quantize_fx
from torch.fx.experimental import optimization
from torch.nn.utils import fuse_conv_bn_eval, parametrizations, parametrize, prune
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fastcnn
from fastcnn import nn
from tests.support.model_pairs import assert_close, assert_same_step, make_images, make_model_pair

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.filterwarnings("ignore::UserWarning:torch.ao"),
]
ENGINE = torch.backends.quantized.engine


def build_model(nn):
    return nn.Sequential(
        nn.Conv2d(3, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(4, 4, 1, groups=2),
        nn.BatchNorm2d(4),
        nn.AvgPool2d(2),
        nn.Dropout(0.0),
        nn.AdaptiveAvgPool2d((2, 2)),
        nn.Flatten(),
        nn.Linear(16, 5),
        nn.ReLU(),
        nn.Linear(5, 3),
    ).eval()


def calibrate(model):
    model(make_images())
    return model.eval()


def quantize_static(model):
    model = quantization.QuantWrapper(model)
    model.qconfig = quantization.get_default_qconfig(ENGINE)
    return quantization.convert(calibrate(quantization.prepare(model)))


def fuse_modules(model):
    return quantization.fuse_modules(model, [["0", "1", "2"], ["4", "5"], ["10", "11"]])


def quantize_aware(model):
    model = quantization.QuantWrapper(model.train())
    model.qconfig = quantization.get_default_qat_qconfig(ENGINE)
    return quantization.convert(calibrate(quantization.prepare_qat(model)))


def quantize_with_fx(model):
    mapping = quantization.get_default_qconfig_mapping(ENGINE)
    return quantize_fx.convert_fx(
        calibrate(quantize_fx.prepare_fx(model, mapping, (make_images(),)))
    )


def quantize_aware_with_fx(model):
    mapping = quantization.get_default_qat_qconfig_mapping(ENGINE)
    prepared = quantize_fx.prepare_qat_fx(model.train(), mapping, (make_images(),))
    return quantize_fx.convert_fx(calibrate(prepared))


def fold_batch_norm(model):
    return model.__class__(fuse_conv_bn_eval(model[0], model[1]), *model[2:])


def prune_and_trace(model):
    prune.l1_unstructured(model[0], "weight", 0.5)
    return torch.fx.symbolic_trace(model)


@pytest.mark.parametrize(
    "transform",
    [
        quantization.quantize_dynamic,
        quantize_static,
        fuse_modules,
        lambda model: quantize_static(fuse_modules(model)),
        quantize_aware,
        lambda model: quantize_aware(quantization.fuse_modules_qat(model.train(), ["0", "1", "2"])),
        quantize_with_fx,
        quantize_aware_with_fx,
        fold_batch_norm,
        optimization.fuse,
        prune_and_trace,
        torch.nn.SyncBatchNorm.convert_sync_batchnorm,
    ],
)
def test_transformed_model(transform):
    reference, model = build_model(torch.nn), build_model(nn)
    model.load_state_dict(reference.state_dict())
    expected, actual = transform(reference), transform(model)
    assert [type(m) for m in actual.modules()][1:] == [type(m) for m in expected.modules()][1:]
    assert_close(actual(make_images()), expected(make_images()))


@pytest.mark.parametrize("transform", [quantization.quantize_dynamic, quantize_static])
def test_quantizing_a_copy_leaves_the_original_on_kernels(transform):
    _, model = make_model_pair(build_model)
    transform(model)
    assert type(model) is nn.Sequential
    assert type(model[0]) is nn.Conv2d
    assert type(model[10]) is nn.Linear


@pytest.mark.parametrize("transform", [quantize_static, quantize_aware, quantize_with_fx])
def test_quantizing_fused_layers(transform):
    model = nn.Sequential(nn.ConvReLU2d(3, 4, 3), nn.SumPool2d(4), nn.Conv2d(4, 4, 1)).eval()
    expected = model(make_images())
    actual = transform(model)(make_images())
    assert (actual - expected).norm() < 0.05 * expected.norm()


def test_fuse_modules_does_not_fold_a_batch_norm_through_a_fused_relu():
    model = nn.Sequential(nn.ConvReLU2d(3, 4, 3), nn.BatchNorm2d(4)).eval()
    with pytest.raises(AssertionError, match="did not find fuser method"):
        quantization.fuse_modules(model, ["0", "1"])


@pytest.mark.parametrize(
    "reparametrize",
    [lambda layer: prune.l1_unstructured(layer, "weight", 0.5), parametrizations.weight_norm],
)
def test_reparametrized_layer_runs_kernels(reparametrize):
    reference, layer = map(reparametrize, make_model_pair(lambda nn: nn.Conv2d(3, 4, 3)))
    assert assert_same_step(reference, layer) == ["conv"]
    if parametrize.is_parametrized(layer):
        assert type(parametrize.remove_parametrizations(layer, "weight")) is nn.Conv2d


@pytest.mark.parametrize("name", ["Linear", "Sequential"])
def test_type_comparisons(name):
    arguments = (2, 3) if name == "Linear" else ()
    classes = getattr(nn, name), getattr(torch.nn, name)
    for layer_class in classes:
        layer_type = type(layer_class(*arguments))
        assert layer_type is layer_class
        for other in classes:
            assert layer_type == other
            assert (layer_type != other) is False
            assert layer_type in {other}
            assert layer_type not in [type("Subclass", (other,), {})]
        assert layer_type not in (nn.Conv2d, torch.nn.Conv2d, torch.nn.Module)


def test_subclasses_equal_only_themselves():
    class Subclass(nn.Conv2d):
        pass

    assert len({nn.Conv2d, torch.nn.Conv2d, Subclass, nn.ConvReLU2d}) == 3
    for layer in (Subclass(1, 1, 1), nn.ConvReLU2d(1, 1, 1)):
        layer_class = type(layer)
        layer.qconfig = quantization.default_qconfig
        assert type(layer) is layer_class


@pytest.mark.parametrize("namespace", [nn, torch.nn])
def test_accelerate_recognizes_either_class(namespace):
    reference, _ = make_model_pair(lambda nn: nn.Conv2d(3, 4, 3))
    layer = namespace.Conv2d(3, 4, 3)
    layer.load_state_dict(reference.state_dict())
    assert assert_same_step(reference, fastcnn.accelerate(layer)) == ["conv"]


def test_type_comparisons_compile():
    layer = nn.Linear(2, 2)

    def compare(x):
        equal = type(layer) == torch.nn.Linear and type(layer) == nn.Linear  # noqa: E721
        return x + 1 if equal and type(layer) in (torch.nn.Linear,) else x

    assert torch.compile(compare, backend="eager", fullgraph=True)(torch.zeros(())) == 1


def test_copies_are_fx_leaves():
    layer = nn.Dropout()
    del vars(layer)["__module__"]  # As in a pickle from release 0.2.
    for duplicate in (copy.copy(layer), copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.fx.Tracer().is_leaf_module(duplicate, "")


def build_flop_model(nn):
    return nn.Sequential(
        nn.Conv2d(3, 4, (3, 2), padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(4, 6, 2, stride=(2, 1), dilation=(1, 2), groups=2),
        nn.BatchNorm2d(6),
        nn.ConvTranspose2d(6, 4, 3, stride=2, groups=2),
        nn.Flatten(),
        nn.Linear(220, 5),
    )


def count_flops(model):
    with FlopCounterMode(display=False) as counter:
        output = model(make_images())
        forward_flops = counter.get_total_flops()
        output.sum().backward()
    return forward_flops, counter.get_total_flops()


@pytest.mark.parametrize(
    "convert",
    [
        lambda model: model,
        fastcnn.accelerate,
        lambda model: torch.export.export(model, (make_images(),)).module(),
    ],
    ids=["eager", "accelerated", "exported"],
)
def test_flop_counter(convert):
    reference, model = make_model_pair(build_flop_model)
    assert count_flops(convert(model)) == count_flops(reference)


def test_flop_counter_with_fused_layers():
    reference = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.AvgPool2d(2))
    model = nn.Sequential(nn.ConvReLU2d(3, 4, 3), nn.SumPool2d(2))
    assert count_flops(model) == count_flops(reference)


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.add(operator.name())
        return operator(*args, **kwargs or {})


def test_dispatch_mode_sees_aten_operators():
    with OperatorRecorder() as recorder:
        build_flop_model(nn)(make_images()).sum().backward()
    assert {"aten::convolution", "aten::convolution_backward", "aten::addmm"} <= recorder.names
    assert not any(name.startswith("fastcnn") for name in recorder.names)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpoint_recomputed_outside_a_dispatch_mode(use_reentrant):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout())
    expected, actual = make_images().requires_grad_(), make_images().requires_grad_()
    torch.manual_seed(0)
    with OperatorRecorder():
        output = checkpoint(model, actual, use_reentrant=use_reentrant)
    output.square().sum().backward()
    torch.manual_seed(0)
    model(expected).square().sum().backward()
    assert_close(actual.grad, expected.grad)


def test_fx_fusion_folds_batch_norms_but_not_across_a_relu():
    layers = nn.ConvReLU2d(3, 4, 1), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)
    fused = optimization.fuse(nn.Sequential(*layers).eval())
    assert [name for name, _ in fused.named_children()] == ["0", "1", "2"]


def test_folding_a_batch_norm_into_conv_relu_raises():
    with pytest.raises(TypeError, match="ReLU comes between"):
        fuse_conv_bn_eval(nn.ConvReLU2d(3, 4, 1).eval(), nn.BatchNorm2d(4).eval())


@pytest.mark.parametrize("activation", ["LeakyReLU", "Tanh"])
def test_linear_fuses_with_onednn_activations(activation):
    model, x = nn.Sequential(nn.Linear(4, 3), getattr(nn, activation)()), torch.randn(2, 4)
    assert_close(getattr(torch.ao.nn.intrinsic, f"Linear{activation}")(*model)(x), model(x))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.filterwarnings("ignore::FutureWarning")
@torch.no_grad()
def test_to_mkldnn_keeps_the_relu_of_conv_relu():
    from torch.utils import mkldnn  # The import emits FutureWarnings.

    model, x = nn.Sequential(nn.ConvReLU2d(3, 4, 3), nn.Conv2d(4, 2, 1)).eval(), make_images()
    expected = model(x)
    assert_close(mkldnn.to_mkldnn(model)(x.to_mkldnn()).to_dense(), expected)

"""cross_entropy against stock torch."""

import math
from math import inf, nan

import pytest
import torch

import fastcnn
import fastcnn.nn.functional as F
from tests.support import torch_functional
from tests.support.calls import Call, assert_close, run_forward_backward, to_channels_last

REDUCTIONS = pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
OPTIONS = pytest.mark.parametrize(
    "options",
    [{}, {"weight": torch.tensor([0.5, 2.0, 1.0]), "label_smoothing": 0.1}],
    ids=["plain", "weighted-smoothed"],
)
T = torch.tensor


def make_call(*args, **options):
    return Call("cross_entropy", *args, **options)


@REDUCTIONS
@OPTIONS
@pytest.mark.parametrize("trailing", [(), (5,), (2, 3), (1, 1), (2, 1, 3)], ids=str)
def test_class_and_probability_targets(device, trailing, reduction, options):
    logits, classes = torch.randn(4, 3, *trailing), torch.randint(3, (4, *trailing))
    classes[1] = -100
    for target in classes, torch.randn_like(logits):
        make_call(logits, target, reduction=reduction, **options).check(device)


@REDUCTIONS
def test_channels_last_images(device, reduction):
    logits = to_channels_last(torch.randn(2, 5, 3, 4))
    for target in torch.randint(5, (2, 3, 4)), torch.rand(2, 5, 3, 4), torch.rand_like(logits):
        make_call(logits, target, reduction=reduction).check(device)


def test_strided_operands(device):
    target, weight = torch.randint(5, (6, 2))[:, 1], torch.rand(10)[::2]
    make_call(torch.randn(5, 6).T, target, weight).check(device)


@REDUCTIONS
@pytest.mark.parametrize("target", [T(1), T([0.2, 0.3, 0.5])], ids=str)
def test_unbatched_logits(target, reduction):
    make_call(torch.randn(3), target, reduction=reduction).check("cpu")


def test_unbatched_logits_with_a_batch_of_one_target():
    logits = torch.randn(3)
    assert_close(F.cross_entropy(logits, T([1])), torch_functional.cross_entropy(logits, T([1])))


@REDUCTIONS
@OPTIONS
@pytest.mark.parametrize("trailing", [(), (2, 2)], ids=str)
def test_every_target_ignored(device, trailing, reduction, options):
    target = torch.full((2, *trailing), -100)
    call = make_call(torch.randn(2, 3, *trailing), target, reduction=reduction, **options)
    value, gradient = call.check(device)
    assert value.isnan().all() == (reduction == "mean")
    assert not gradient.any()


EDGE_CASES = {
    "all class weights zero": make_call(T([[1.0, 2, 3]]), T([0]), T([0.0, 1, 1])),
    "one class": make_call(T([[4.0], [-2.0]]), T([0, 0])),
    "a masked class": make_call(T([[0, -inf, 0]]), T([0])),
    "a masked class, smoothed": make_call(T([[0, -inf, 0]]), T([0]), label_smoothing=0.1),
    "a masked class, one-hot": make_call(T([[0, -inf, 0]]), T([[1.0, 0, 0]])),
    "a masked target": make_call(T([[-inf, 0, 0]]), T([0])),
    "a masked target of weight zero": make_call(T([[-inf, 0, 0]]), T([0]), T([0.0, 1, 1])),
    "a masked row": make_call(T([[-inf] * 3, [0, 1, 2]]), T([0, 1])),
    "inf": make_call(T([[0, inf, 0], [0, 1, 2]]), T([0, 1])),
    "nan": make_call(T([[0, nan, 0], [0, 1, 2]]), T([0, 1]), reduction="none"),
    "ignored bad rows": make_call(T([[nan] * 3, [-inf] * 3, [0, 1, 2]]), T([-100, -100, 1])),
    "one finite logit": make_call((torch.arange(300) == 200).float().log()[None], T([200])),
    "large equal logits": make_call(T([[1e8] * 3]), T([0])),
    "an overflowing difference": make_call(T([[-3e38, 3e38, 0]]), T([0])),
    "class 0 ignored": make_call(T([[1.0, 2], [3, 5]]), T([0, 1]), ignore_index=0),
    "full smoothing": make_call(T([[1.0, 2], [3, 5]]), T([0, 1]), label_smoothing=1.0),
}


@pytest.mark.parametrize("case", EDGE_CASES)
def test_edge_cases(device, case):
    EDGE_CASES[case].check(device)


UNUSUAL_CASES = {
    "negative smoothing": make_call(T([[1.0, 2]]), T([0]), label_smoothing=-0.1),
    "nan smoothing": make_call(T([[1.0, 2]]), T([0]), label_smoothing=nan),
    "uint8 targets": make_call(T([[1.0, 2]]), T([1], dtype=torch.uint8)),
    "uint8 156": make_call(
        torch.arange(200.0)[None], T([156], dtype=torch.uint8), label_smoothing=0.1
    ),
    "float64 probabilities": make_call(T([[1.0, 2]]), T([[0.5, 0.5]], dtype=torch.float64)),
    "probabilities with a negative ignore_index": make_call(
        T([[1.0]]), T([[1.0]]), ignore_index=-1
    ),
}


@pytest.mark.parametrize("case", UNUSUAL_CASES)
def test_odd_but_valid_arguments(case):
    UNUSUAL_CASES[case].check("cpu")


@pytest.mark.parametrize("options", [{"size_average": False}, {"reduce": False}], ids=str)
def test_legacy_reductions(options):
    logits, target = torch.randn(4, 3), T([0, 1, 2, 0])
    with pytest.warns(UserWarning, match="deprecated"):
        actual = F.cross_entropy(logits, target, **options)
    with pytest.warns(UserWarning, match="deprecated"):
        assert_close(actual, torch_functional.cross_entropy(logits, target, **options))


def test_probabilities_and_weights_get_gradients():
    inputs = [t.requires_grad_() for t in (torch.randn(4, 3), torch.rand(4, 3), torch.rand(3))]
    F.cross_entropy(inputs[0], inputs[1].detach(), inputs[2].detach())
    assert_close(
        run_forward_backward(F.cross_entropy, inputs),
        run_forward_backward(torch_functional.cross_entropy, inputs),
    )


@pytest.mark.parametrize("bad", [3, -1, 2**32, -100])
@pytest.mark.parametrize("trailing", [(), (2, 2)], ids=str)
@REDUCTIONS
def test_a_target_out_of_bounds(bad, trailing, reduction):
    target = torch.ones(70, *trailing, dtype=torch.int64)
    target.view(-1)[-2] = bad
    with pytest.raises(IndexError, match=f"Target {bad} is out of bounds"):
        F.cross_entropy(torch.randn(70, 3, *trailing), target, ignore_index=0, reduction=reduction)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cuda", "triton"])
def test_a_scaled_float16_gradient_does_not_underflow(backend):
    logits = torch.zeros(70_000, 1000, dtype=torch.float16, device="cuda", requires_grad=True)
    with fastcnn.use_backend(backend):
        value = F.cross_entropy(logits, torch.zeros(70_000, dtype=torch.int64, device="cuda"))
        (value * 4096).backward()
    assert value.item() == pytest.approx(math.log(1000), rel=1e-3)
    assert logits.grad[-1, -1].item() == pytest.approx(4096 / 70_000 / 1000, rel=2e-3)

"""`freeze` gives the eval-mode result of the weights that the model had when it was called."""

import copy
import gc
import io
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastcnn
from fastcnn import networks
from fastcnn.executor import ConstantPool
from tests.support.plans import list_called_files


def make_sequential():
    return nn.Sequential(
        *(nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Conv2d(32, 32, 3, padding=1, groups=32), nn.BatchNorm2d(32), nn.SiLU()),
        *(nn.Conv2d(32, 24, 1), nn.Dropout(), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        nn.Linear(24, 5),
    )


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.conv = nn.Conv2d(3, 32, 3), nn.Conv2d(32, 32, 3, padding=1)
        self.norm = nn.BatchNorm2d(32)

    def forward(self, x):
        x = F.relu(self.stem(x))
        return F.relu(self.norm(self.conv(x)) + x)


class SeveralResults(Residual):
    def forward(self, x, scale=1.0, other=None):
        y = super().forward(x if other is None else x - other)
        return {"y": y.cumsum(1) * scale, "rest": (y.flatten(1), None)}


def randomize(model):
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.running_mean.normal_()
            module.running_var.uniform_(0.5, 2)
    return model


def compute_expected(model, *args, **kwargs):
    with torch.no_grad():
        return fastcnn.restore(copy.deepcopy(model)).eval()(*args, **kwargs)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def count_frames(function):
    return len(list_called_files(function)) - 1


@pytest.fixture
def x():
    return torch.randn(2, 3, 12, 12)


@pytest.mark.parametrize("make_model", [make_sequential, Residual])
def test_it_is_an_independent_snapshot_for_any_input_size(make_model, x):
    model = randomize(make_model())
    reference = copy.deepcopy(model)
    frozen = fastcnn.freeze(model)
    assert model.training and all(p.requires_grad for p in model.parameters())
    for tensor in model.state_dict().values():
        tensor.zero_()
    for images in (x, torch.randn(5, 3, 9, 17), x.to(memory_format=torch.channels_last)):
        first, expected = frozen(images), compute_expected(reference, images)
        assert_close(first, expected)
        assert first.stride() == expected.stride() and not first.requires_grad
        assert torch.equal(frozen(images), first)
        assert_close(frozen(-images), compute_expected(reference, -images))
        assert count_frames(lambda images=images: frozen(images)) <= 10


@pytest.mark.parametrize("name", networks.TUTORIAL)
def test_tutorial_networks(name):
    model = networks.TUTORIAL[name].build(fastcnn.nn)
    frozen = fastcnn.freeze(model)
    for batch_size in (1, 70):
        images = torch.randn(batch_size, 1, 28, 28)
        with torch.inference_mode():
            frozen(images)
            assert_close(frozen(images), compute_expected(model, images))


def test_keywords_and_structured_results_are_replayed(x):
    model = fastcnn.accelerate(randomize(SeveralResults()))
    frozen = fastcnn.freeze(model)
    for kwargs in ({"other": x}, {"other": x * 3}, {"other": x * 2}, {"scale": 2.0}):
        for _ in range(2):
            assert_close(frozen(x, **kwargs), compute_expected(model, x, **kwargs))
    assert not any(
        "dynamo" in str(path) for path in list_called_files(lambda: frozen(x, scale=2.0))
    )


def test_a_layer_between_graphs_is_not_dropped(x):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(2), nn.Linear(100, 4))
    frozen = fastcnn.freeze(model)
    for _ in range(2):
        assert_close(frozen(x), compute_expected(model, x))


def test_a_patched_function_is_called(x, monkeypatch):
    monkeypatch.setattr(F, "silu", lambda x, inplace: -x)
    model = make_sequential()
    assert_close(fastcnn.freeze(model)(x), compute_expected(model, x))


class Rescaled(nn.Module):
    def __init__(self, rescale):
        super().__init__()
        self.layers, self.rescale = make_sequential(), rescale

    def forward(self, x):
        self.rescale(self.layers[0].weight)
        return self.layers(x)


@pytest.mark.parametrize("rescale", [lambda w: w.data.mul_(2), lambda w: w.mul_(2)])
def test_a_model_that_writes_its_own_weights(rescale, x):
    model = Rescaled(rescale).eval()
    frozen = fastcnn.freeze(model)
    for _ in range(3):
        with torch.no_grad():
            assert_close(frozen(x), model(x))


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 16, 3)
        self.register_buffer("mask", torch.rand(3, 3))

    def forward(self, x):
        weight = self.conv.weight * self.mask
        return F.conv2d(x, weight - weight.mean((1, 2, 3), keepdim=True), self.conv.bias)


def test_expressions_of_the_weights_run_once(x):
    frozen, model = fastcnn.freeze(Masked()), Masked()
    frozen.load_state_dict(model.state_dict())
    with torch.inference_mode():
        frozen(x)
        with torch.profiler.profile(acc_events=True) as profile:
            actual = frozen(x)
    assert_close(actual, compute_expected(model, x))
    assert {event.name for event in profile.events()} == {"aten::empty_strided"}


class Noisy(Masked):
    def forward(self, x):
        bias = self.conv.bias * 2
        bias += x.mean()
        return F.conv2d(x, self.conv.weight, bias), F.dropout(self.conv.weight * 2, 0.5, True)


def test_random_and_overwritten_expressions_run_on_every_call(x):
    model = Noisy()
    frozen = fastcnn.freeze(model)
    (first, first_noise), (second, second_noise) = frozen(x), frozen(x + 1)
    assert_close((first, second), (model(x)[0], model(x + 1)[0]))
    assert not torch.equal(first_noise, second_noise)


class WithClosure(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 16, 3)
        self.apply_conv = lambda x: self.conv(x)

    def forward(self, x):
        return self.apply_conv(x), self.conv.weight, self.conv.weight[0]


def test_neither_a_closure_nor_a_result_reaches_the_weights(x):
    model = WithClosure()
    frozen = fastcnn.freeze(model)
    with torch.no_grad():
        expected = [tensor.clone() for tensor in model(x)]
        model.conv.weight.zero_()
    for _ in range(3):
        results = frozen(x)
        assert_close(results, expected)
        for result in results:
            result.zero_()


def test_gradients_are_refused(x):
    frozen = fastcnn.freeze(make_sequential())
    expected = frozen(x)
    with pytest.raises(RuntimeError, match="computes no gradients"):
        frozen(x.requires_grad_())
    with torch.no_grad():
        assert_close(frozen(x), expected)
    with pytest.raises(RuntimeError, match="weights are constants"):
        frozen.requires_grad_()


def test_it_stays_fixed_inside_a_model_that_trains(x):
    backbone = randomize(make_sequential())
    model = nn.Sequential(fastcnn.freeze(backbone), nn.Linear(5, 2)).train()
    assert len(list(model.parameters())) == 2 and not model[0].training
    model(x).sum().backward()
    assert_close(model[1].weight.grad[0], compute_expected(backbone, x).sum(0))
    other = nn.Sequential(randomize(make_sequential()), nn.Linear(5, 2))
    assert model.state_dict().keys() == other.state_dict().keys()
    model.load_state_dict(other.state_dict())
    assert_close(model.double()(x.double()), compute_expected(other.double(), x.double()))


def test_state_dicts_hold_copies(x):
    model, other = randomize(make_sequential()), randomize(make_sequential())
    frozen = fastcnn.freeze(model)
    frozen(x)
    for tensor in frozen.state_dict(keep_vars=True).values():
        tensor.zero_()
    assert_close(frozen(x), compute_expected(model, x))
    expected = compute_expected(other, x)
    frozen.load_state_dict(other.state_dict(), assign=True)
    for tensor in other.state_dict().values():
        tensor.zero_()
    assert_close(frozen(x), expected)
    with pytest.raises(RuntimeError, match="size mismatch"):
        frozen.load_state_dict(model.state_dict() | {"0.bias": torch.zeros(1)})
    assert_close(frozen(x), expected)
    with pytest.raises(RuntimeError, match=r"Missing key.*0\.weight"):
        frozen.load_state_dict({})


def test_copies(x):
    model = randomize(make_sequential())
    frozen = fastcnn.freeze(model)
    expected, file = frozen(x), io.BytesIO()
    torch.save(frozen, file)
    file.seek(0)
    loaded = torch.load(file, weights_only=False)
    for duplicate in (loaded, copy.deepcopy(frozen), copy.copy(frozen)):
        assert torch.equal(duplicate(x), expected)
        assert count_frames(lambda duplicate=duplicate: duplicate(x)) <= 10
        assert duplicate.bfloat16()(x.bfloat16()).dtype == torch.bfloat16
    assert torch.equal(frozen(x), expected)
    assert_close(fastcnn.freeze(frozen)(x), expected)


def test_autocast_and_tracers(x):
    model = randomize(make_sequential())
    frozen = fastcnn.freeze(model)
    expected = frozen(x)
    with torch.autocast("cpu"):
        for _ in range(2):
            torch.testing.assert_close(frozen(x), compute_expected(model, x), atol=0.05, rtol=0.05)
    assert_close(torch.vmap(frozen)(x[None])[0], expected)
    assert_close(torch.func.jvp(frozen, (x,), (x,))[0], expected)
    assert_close(torch.export.export(frozen, (x,)).module()(x), expected)


def test_a_batch_that_is_tiled(set_threads):
    set_threads(2)
    model, images = randomize(make_sequential()), torch.randn(7, 3, 64, 64)
    assert_close(fastcnn.freeze(model)(images), compute_expected(model, images))


def test_threads_share_it():
    model = randomize(make_sequential())
    frozen = fastcnn.freeze(model)
    inputs = [torch.randn(1, 3, 8 + index % 2, 8) for index in range(4)]
    results = [[] for _ in inputs]

    def call_repeatedly(index):
        results[index] += [frozen(inputs[index]) for _ in range(20)]

    threads = [threading.Thread(target=call_repeatedly, args=(i,)) for i in range(len(inputs))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for images, actual in zip(inputs, results, strict=True):
        assert_close(actual, [compute_expected(model, images)] * 20)


def test_constants_are_freed_with_the_module(x, monkeypatch):
    pools = []

    class TrackedPool(ConstantPool):
        def __init__(self):
            super().__init__()
            pools.append(weakref.ref(self))

    monkeypatch.setattr("fastcnn.capture.frozen_weights.ConstantPool", TrackedPool)
    frozen = fastcnn.freeze(make_sequential())
    frozen(x)
    del frozen
    gc.collect()
    assert [pool() for pool in pools] == [None]


def test_invalid_models_are_refused():
    with pytest.raises(TypeError, match=r"freeze takes a torch\.nn\.Module"):
        fastcnn.freeze(torch.relu)
    with pytest.raises(ValueError, match="lazy layer"):
        fastcnn.freeze(nn.LazyLinear(3))


def test_functions_in_containers_and_defaults_call_the_copied_layers():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(4, 4)
            self.functions = [lambda x: self.linear(x), lambda x, layer=self.linear: layer(x)]
            self.table = {"key": (lambda x, *, layer=self.linear: layer(x),)}

        def forward(self, x):
            return [function(x) for function in (*self.functions, *self.table["key"])]

    model, x = Model(), torch.randn(2, 4)
    frozen, expected = fastcnn.freeze(model), model(x)
    model.linear.weight.data.zero_()
    torch.testing.assert_close(frozen(x), expected)


def test_running_statistics_that_a_functional_norm_updates_are_not_constants():
    class Model(nn.BatchNorm1d):
        def forward(self, x):
            y = F.batch_norm(x, self.running_mean, self.running_var, training=True)
            return y + 2 * self.running_mean

    model, x = Model(4), torch.randn(3, 4)
    frozen = fastcnn.freeze(model)
    for _ in range(3):
        torch.testing.assert_close(frozen(x), model(x))

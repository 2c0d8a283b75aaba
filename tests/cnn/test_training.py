"""`CNN`: building, training and evaluating."""

import copy
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.optim import lr_scheduler

import fastcnn
from fastcnn import layers, nn
from fastcnn.cnn import accumulator, optimizers
from fastcnn.layers import AvgPool, BatchNorm, Conv, Dense, Dropout, Flatten, MaxPool, SumPool

from .support import (
    DEVICES,
    SHAPE,
    SMALL_LAYERS,
    STOCHASTIC_LAYERS,
    fit_net,
    have_same_weights,
    make_examples,
    make_net,
)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("max_queued_elements", [1, 10**6])
def test_fit_matches_a_manual_training_loop(device, max_queued_elements, monkeypatch):
    monkeypatch.setattr(accumulator.MetricAccumulator, "MAX_QUEUED_ELEMENTS", max_queued_elements)
    x, y = make_examples()  # In batches of 10, the last has one image.
    net = make_net(device=device, normalize=(0.3, 0.2))
    reference = layers.build_sequential(SMALL_LAYERS, torch.nn, SHAPE)
    reference.load_state_dict(net.module.state_dict())
    options = {"optimizer": "sgd", "lr": 0.05, "momentum": 0.5, "shuffle": False}
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        history = net.fit(x, y, epochs=2, batch_size=10, **options)

    optimizer = torch.optim.SGD(reference.parameters(), lr=0.05, momentum=0.5)
    assert len(history) == 2
    for epoch in history:
        loss_sum = correct_count = 0
        for rows in torch.arange(21).split(10):
            optimizer.zero_grad()
            logits = reference((x[rows] / 255 - 0.3) / 0.2)
            loss = F.cross_entropy(logits, y[rows])
            loss.backward()
            optimizer.step()
            loss_sum += loss.item() * len(rows)
            correct_count += (logits.argmax(1) == y[rows]).sum().item()
        assert epoch.train == pytest.approx((loss_sum / 21, correct_count / 21), rel=1e-5)
    torch.testing.assert_close(net.module.state_dict(), reference.state_dict(), check_device=False)


def test_each_epoch_is_a_new_permutation():
    x, y = make_examples()
    recorded = []
    net = make_net()
    for _ in range(2):
        net.fit(x, y, batch_size=8, augment=lambda batch: recorded.append(batch) or batch)
    first, second = torch.cat(recorded).cpu().split(21)
    assert not torch.equal(first, second)
    for epoch in (first, second):
        torch.testing.assert_close(epoch.unique(dim=0), (x / 255).unique(dim=0))


@pytest.mark.parametrize(
    "optimizer", [*optimizers.CAPTURABLE_NAMES, torch.optim.RMSprop, torch.optim.LBFGS]
)
def test_seeded_training_is_reproducible_and_reduces_loss(optimizer, capsys):
    state = torch.get_rng_state()
    options = {"epochs": 3, "lr": 0.02, "optimizer": optimizer, "validation": make_examples()}
    (first, history), (second, _) = fit_net(**options), fit_net(**options)
    assert have_same_weights(first, second)
    assert history[-1].validation.loss < history[0].validation.loss
    assert capsys.readouterr().out == "" and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("activation", ["softmax", "log_softmax"])
def test_final_softmax_matches_logits(activation):
    logits_net, _ = fit_net()
    layer_net, _ = fit_net([*SMALL_LAYERS[:-1], Dense(3, activation=activation)])
    assert have_same_weights(logits_net, layer_net)
    module = nn.Sequential(*make_net().module, layers.ACTIVATIONS[activation]())
    module_net, _ = fit_net(module)
    torch.testing.assert_close(module_net.module.state_dict(), logits_net.module.state_dict())
    x = make_examples()[0]
    torch.testing.assert_close(module_net.predict_proba(x), logits_net.predict_proba(x))


def test_module_is_accelerated():
    class CustomModule(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.head = torch.nn.Conv2d(3, 4, 3), torch.nn.Linear(24, 3)

        def forward(self, x):
            x = F.max_pool2d(F.relu(self.conv(x)), 2)
            return F.log_softmax(self.head(x.view(len(x), -1)), 1)

    module, (x, y) = CustomModule(), make_examples()
    reference = fastcnn.CNN(copy.deepcopy(module), loss=F.nll_loss, seed=0, accelerate=False)
    net = fastcnn.CNN(module, seed=0)
    fastcnn.dispatch.clear()
    reference.fit(x, y, optimizer="sgd")
    assert fastcnn.dispatch.plans() == []
    net.fit(x, y, optimizer="sgd")
    assert net.module is module and "conv" in {p.problem.op_name for p in fastcnn.dispatch.plans()}
    torch.testing.assert_close(
        module.state_dict(), reference.module.state_dict(), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("size", [(9, 8), (6, 7)])
@pytest.mark.parametrize("stride", [1, 2, 3])
def test_same_padding_divides_by_the_stride(size, stride):
    x = torch.randn(2, 3, *size)
    expected = tuple(-(-side // stride) for side in size)
    pools = [pool(3, stride, "same") for pool in (MaxPool, AvgPool, SumPool)]
    for layer in (Conv(3, 4, stride, "same"), Conv(3, (3, 2), stride, "same", dilation=2), *pools):
        modules, shape = layer.build(nn, (3, *size))
        assert nn.Sequential(*modules)(x).shape[2:] == shape[1:] == expected
    ones = layers.build_sequential([AvgPool(3, stride, "same")], nn, (3, *size))(torch.ones_like(x))
    torch.testing.assert_close(ones, torch.ones_like(ones))


def test_same_padding_with_even_kernel_matches_torch():
    module, x = (
        layers.build_sequential([Conv(2, 4, padding="same")], nn, SHAPE),
        torch.randn(2, *SHAPE),
    )
    torch.testing.assert_close(module(x), F.conv2d(F.pad(x, (1, 2, 1, 2)), *module.parameters()))


@pytest.mark.parametrize("init", layers.INITIALIZERS)
def test_initializers(init):
    (linear,) = layers.build_sequential([Dense(100, init=init)], nn, (300,))
    variance = 2 / (400 if "xavier" in init else 300)
    assert linear.weight.var().item() == pytest.approx(variance, rel=0.05)
    assert not linear.bias.any()


def test_summary_before_fit(capsys):
    net = fastcnn.CNN(SMALL_LAYERS)
    with pytest.raises(ValueError, match="input_shape="):
        net.summary()
    net.summary(input_shape=(8, 7, 3))
    output = capsys.readouterr().out
    assert all(text in output for text in ("4x6x5", "187 parameters", "conv + relu + max_pool"))


@pytest.mark.parametrize("loss", ["mse", lambda out, y: (out - y).square().mean()])
def test_regression_does_not_broadcast(loss):
    x = make_examples()[0]
    y = x.float().mean((1, 2, 3)).numpy() / 255
    net = make_net([*SMALL_LAYERS[:-1], Dense(1)], loss=loss)
    history = net.fit(x, y, epochs=4, lr=0.01)
    assert history[-1].train.loss < history[0].train.loss and history[-1].train.accuracy is None
    expected = np.square(net.predict(x)[:, 0] - y).mean()
    assert net.evaluate(x, y, batch_size=10).loss == pytest.approx(expected, rel=1e-4)
    with pytest.raises(ValueError, match="one-hot"):
        make_net(loss=loss).fit(*make_examples())


def test_evaluate_agrees_with_scikit_learn():
    sklearn_metrics = pytest.importorskip("sklearn.metrics")
    x, y = make_examples(60)
    names = np.array(["$a^$", "[/b]\x1b[2J", "猫"])
    weight = torch.tensor([1.0, 5, 2])
    net = make_net(STOCHASTIC_LAYERS, loss=nn.CrossEntropyLoss(weight))
    net.fit(x, names[y], epochs=2, lr=0.01, batch_size=10)
    true_labels = names[torch.randint(2, (60,))]  # One class is absent.
    report, predictions = net.evaluate(x, true_labels, batch_size=7), net.predict(x)
    expected = sklearn_metrics.precision_recall_fscore_support(
        true_labels, predictions, labels=names, zero_division=0
    )
    np.testing.assert_allclose(
        (report.precision, report.recall, report.f1, report.support), expected
    )
    assert (
        report.confusion.counts
        == sklearn_metrics.confusion_matrix(true_labels, predictions, labels=names)
    ).all()
    assert report.accuracy == sklearn_metrics.accuracy_score(true_labels, predictions)
    weights = weight.numpy()[names.searchsorted(true_labels)]
    loss = sklearn_metrics.log_loss(
        true_labels, net.predict_proba(x), labels=names, sample_weight=weights
    )
    assert report.loss == pytest.approx(loss, rel=1e-4) and net.module.training
    assert "[/b]\\x1b[2J" in str(report) and "\x1b" not in str(report)


def test_plots():
    pytest.importorskip("matplotlib").use("agg")
    x, y = make_examples()
    net = make_net()
    history = net.fit(x, np.array(["$a^$", "b", "c"])[y], epochs=2, validation=0.3)
    lines = history.plot().axes[0].lines
    assert list(lines[1].get_ydata()) == [epoch.validation.loss for epoch in history]
    figure = net.evaluate(x, net.predict(x)).confusion.plot()
    figure.canvas.draw()  # This raises if the first name is parsed as mathtext.
    assert figure.axes[0].get_yticklabels()[0].get_text() == "$a^$"


def test_early_stopping_restores_the_best_weights():
    x, y = make_examples()
    validation = (x, (y + 1) % 3)
    net, history = fit_net(epochs=50, lr=0.02, validation=validation, early_stopping=2)
    losses = history.history["val_loss"]
    assert losses.index(min(losses)) == len(losses) - 3
    assert net.evaluate(validation).loss == pytest.approx(min(losses))


def test_callbacks_and_schedulers():
    _, history = fit_net(
        epochs=9,
        lr=0.1,
        scheduler=lambda optimizer: lr_scheduler.StepLR(optimizer, 1, 0.5),
        callbacks=[lambda net, history: len(history) == 3],
    )
    assert [epoch.lr for epoch in history] == pytest.approx([0.1, 0.05, 0.025])
    net = make_net()
    optimizer = torch.optim.SGD(net.module.parameters(), momentum=0.9)
    cycle = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=6)
    net.fit(*make_examples(), epochs=2, batch_size=8, optimizer=optimizer, scheduler=cycle)
    assert cycle.last_epoch == 6


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision(precision):
    net, recorded = make_net(), set()
    net.module[-1].register_forward_hook(
        lambda m, _, y: recorded.add(y.dtype) if m.training else None
    )
    history = net.fit(*make_examples(), epochs=4, batch_size=8, lr=0.01, mixed_precision=precision)
    assert (
        recorded == {getattr(torch, precision)} and history[-1].train.loss < history[0].train.loss
    )


def test_last_batch_of_one_is_merged_for_batch_norm():
    sizes = []
    net = make_net([Flatten(), BatchNorm(), Dropout(), Dense(3)])
    net.fit(*make_examples(), batch_size=10, augment=lambda x: sizes.append(len(x)) or x)
    assert sizes == [10, 11]


@pytest.fixture
def default_sigint_handler():
    """A shell starts background jobs with SIGINT ignored."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


def test_ctrl_c_finishes_the_step_and_leaves_a_usable_net(default_sigint_handler):
    x, y = make_examples()
    net = make_net()
    options = {"shuffle": False, "batch_size": 8}
    raise_sigint = lambda batch: signal.raise_signal(signal.SIGINT) or batch  # noqa: E731
    history = net.fit(x, y, epochs=3, augment=raise_sigint, **options)
    assert history.interrupted and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    one_step = make_net()
    one_step.fit(x[:8], y[:8], **options)
    assert have_same_weights(net, one_step) and net.predict(x).shape == (21,)


def test_progress_bar_appears_only_in_a_terminal(monkeypatch, capsys):
    make_net().fit(*make_examples())
    assert "\x1b" not in capsys.readouterr().out
    for name, value in (("TTY_COMPATIBLE", "1"), ("FORCE_COLOR", "1"), ("TERM", "xterm")):
        monkeypatch.setenv(name, value)
    make_net().fit(*make_examples())
    output = capsys.readouterr().out
    assert "100%" in output and "epoch 1/1  loss" in output


@pytest.mark.parametrize(
    ("get_overrides", "cause"),
    [
        (lambda x, y: {"x": x.flatten(1)}, "reshape flat rows"),
        (lambda x, y: {"x": x[:, :, :3, :3]}, "layout="),
        (lambda x, y: {"x": x[:, :2]}, "layout="),
        (lambda x, y: {"x": x[:, :, :5]}, "takes images of"),
        (lambda x, y: {"y": y[1:]}, "21 images and 20 labels"),
        (lambda x, y: {"y": None}, "labels are missing"),
        (lambda x, y: {"x": x[:0], "y": y[:0]}, "0 images"),
        (lambda x, y: {"y": y + 0.5}, "not a class"),
        (lambda x, y: {"y": F.one_hot(y) * 0.9}, "must be one-hot"),
        (lambda x, y: {"y": torch.arange(21)}, "3 outputs, but there are 21 classes"),
        (lambda x, y: {"y": ["a", None, "b"] * 7}, "missing"),
        (lambda x, y: {"validation": (x, y[1:])}, "20 labels"),
        (lambda x, y: {"validation": (x, y + 1)}, "no class 3"),
        (lambda x, y: {"validation": (x.float(), y)}, "never divided"),
        (lambda x, y: {"validation": 20}, "below 1"),
        (lambda x, y: {"batch_size": 0}, "batch_size must be at least 1"),
        (lambda x, y: {"optimizer": "lion"}, "unknown optimizer 'lion'"),
        (
            lambda x, y: {"optimizer": torch.optim.SGD(make_net().module.parameters())},
            "none of the",
        ),
    ],
)
def test_invalid_input_raises_before_training(get_overrides, cause):
    x, y = make_examples()
    net = make_net()
    with pytest.raises(ValueError, match=cause):
        net.fit(**{"x": x, "y": y} | get_overrides(x, y))
    assert have_same_weights(net, make_net())


def test_importing_fastcnn_loads_no_high_level_code():
    code = """
import sys, torch
before = set(sys.modules)
import fastcnn
heavy = {"rich", "triton", "torch._dynamo", "PIL", "safetensors", "msgspec", "pooch"}
heavy |= {"fastcnn.bench", "fastcnn.cnn", "fastcnn.data"}
assert not heavy & (set(sys.modules) - before), heavy & set(sys.modules)
assert fastcnn.data.sample and fastcnn.CNN and fastcnn.load and fastcnn.layers.Conv
assert not hasattr(fastcnn, "absent") and "matplotlib" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_numpy_scalar_arguments(tmp_path):
    x, y = make_examples()
    expected = fit_net(epochs=2, validation=0.25)[0]
    net = make_net(
        (Conv(np.int64(4), np.int64(3), activation="relu"), *SMALL_LAYERS[1:3], Dense(np.uint8(3)))
    )
    numbers = {"epochs": np.int64(2), "batch_size": np.int64(8), "validation": np.float32(0.25)}
    net.fit(x, y, **numbers, checkpoint=tmp_path / "net", verbose=False)
    assert have_same_weights(fastcnn.load(tmp_path / "net", device="cpu"), expected)
    assert (net.predict(x, batch_size=np.int64(4)) == expected.predict(x)).all()


def test_single_callback_without_a_list():
    assert len(fit_net(epochs=3, callbacks=lambda net, history: len(history) == 2)[1]) == 2


@pytest.mark.parametrize("is_module_in_eval", [False, True])
def test_frozen_batch_norm_keeps_its_statistics(is_module_in_eval):
    net = make_net(STOCHASTIC_LAYERS)
    norm = net.module[1]
    (net.module if is_module_in_eval else norm).eval()
    net.fit(*make_examples(), batch_size=8, validation=make_examples(), verbose=False)
    assert norm.num_batches_tracked == (3 if is_module_in_eval else 0)
    assert norm.running_mean.any() == is_module_in_eval
    assert not norm.training


def test_early_stopping_does_not_take_a_nan_loss_as_the_best():
    validation_losses = iter([float("nan"), 2.0, 1.0, 3.0, 3.0, 3.0])

    def compute_loss(logits, targets):
        if not logits.requires_grad:
            return torch.tensor(next(validation_losses))
        return torch.nn.functional.cross_entropy(logits, targets)

    net = make_net(loss=compute_loss, task="classification")
    assert len(net.fit(*make_examples(), epochs=6, validation=0.3, early_stopping=2)) == 5

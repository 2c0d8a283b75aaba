"""Class weights, gradient clipping, metrics, optimizer names and Keras spellings."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastcnn
from fastcnn import layers
from fastcnn.cnn import optimizers
from fastcnn.layers import Conv, Dense, Dropout, MaxPool

from .support import SMALL_LAYERS, fit_net, have_same_weights, make_examples, make_net

X, Y = make_examples()


@pytest.mark.parametrize(
    ("class_weight", "weights"), [("balanced", [0.5, 1.5, 3]), ({"b": 5, "c": 0}, [1.0, 5, 0])]
)
def test_class_weight_equals_a_weighted_loss_in_training_only(class_weight, weights):
    x, names = X[:18], np.array(["a"] * 12 + ["b"] * 4 + ["c"] * 2)
    actual, expected = make_net(), make_net(loss=nn.CrossEntropyLoss(torch.tensor(weights)))
    (epoch,) = actual.fit(x, names, class_weight=class_weight, validation=(x, names))
    assert epoch.train == pytest.approx(expected.fit(x, names)[0].train)
    torch.testing.assert_close(actual.module.state_dict(), expected.module.state_dict())
    unweighted = F.cross_entropy(actual.module(x / 255), torch.tensor([0] * 12 + [1] * 4 + [2] * 2))
    assert epoch.validation.loss == pytest.approx(unweighted.item(), rel=1e-5)


@pytest.mark.parametrize("mixed_precision", [False, "float16"])
def test_clip_grad_norm_bounds_the_update(mixed_precision):
    net = make_net([Dense(3)])
    before = nn.utils.parameters_to_vector(net.module.parameters())
    net.fit(X, Y, optimizer="sgd", lr=1, clip_grad_norm=0.01, mixed_precision=mixed_precision)
    update = nn.utils.parameters_to_vector(net.module.parameters()) - before
    assert update.norm().item() == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize("name", sorted(optimizers.OPTIMIZER_TYPES.keys() - {"sparseadam"}))
def test_each_optimizer_name_trains_and_resumes(name, tmp_path):
    model = [Dense(3, bias=False)]  # Muon takes only matrices.
    options = {"optimizer": name, "checkpoint": tmp_path / "checkpoint", "resume": True}
    expected, _ = fit_net(model, epochs=2, optimizer=name)
    fit_net(model, **options)
    actual, _ = fit_net(model, epochs=2, **options)
    assert type(actual.optimizer).__name__.lower() == name
    assert have_same_weights(actual, expected) and not have_same_weights(actual, make_net(model))


def test_momentum_reaches_other_optimizers():
    assert fit_net(optimizer="RMSprop", momentum=0.5)[0].optimizer.defaults["momentum"] == 0.5
    assert fit_net(optimizer="nadam", momentum=0.5)[0].optimizer.defaults["betas"] == (0.5, 0.999)


def test_metrics_cover_each_epoch_and_survive_resuming(tmp_path, capsys):
    torchmetrics = pytest.importorskip("torchmetrics")
    metrics = [
        "accuracy",
        torchmetrics.Accuracy("multiclass", num_classes=3),
        torchmetrics.F1Score("multiclass", num_classes=3, average=None),
        torchmetrics.AUROC("multiclass", num_classes=3),
    ]
    options = {"metrics": metrics, "validation": (X[:9], Y[:9]), "lr": 0.02, "verbose": True}
    options |= {"checkpoint": tmp_path / "checkpoint", "resume": True}
    fit_net(epochs=2, **options)
    net, history = fit_net(epochs=3, **options)
    curves = history.history
    for prefix in ("", "val_"):
        assert curves[f"{prefix}multiclass_accuracy"] == pytest.approx(curves[f"{prefix}accuracy"])
    report = net.evaluate(X[:9], Y[:9], metrics=torchmetrics.MetricCollection(metrics[1:]))
    assert curves["val_multiclass_f1_score"][-1] == pytest.approx(report.f1)
    assert report.metrics["MulticlassAUROC"] == curves["val_multiclass_auroc"][-1]
    assert "val_multiclass_auroc" in capsys.readouterr().out and not metrics[1].update_called


def test_metrics_of_binary_and_regression_tasks():
    torchmetrics = pytest.importorskip("torchmetrics")
    net = make_net([Dense(1)], loss="binary_cross_entropy")
    (epoch,) = net.fit(X, Y == 0, metrics={"own": torchmetrics.Accuracy("binary")})
    assert epoch.metrics["own"] == pytest.approx(epoch.train.accuracy)
    net = make_net([Conv(3, 1)], loss="mse")
    augment = fastcnn.data.Augment(flip=True)
    (epoch,) = net.fit(X, X, metrics=torchmetrics.MeanSquaredError(), augment=augment)
    assert epoch.metrics["mean_squared_error"] == pytest.approx(epoch.train.loss, rel=1e-5)


@pytest.mark.parametrize(
    ("invalid_call", "cause"),
    [
        (lambda: fit_net(class_weight={"cat": 2}), "by label, but the net has no class cat"),
        (lambda: fit_net(class_weight=[1, 2, 3]), "dict by label"),
        (lambda: fit_net(class_weight={0: -1}), "at least 0"),
        (lambda: fit_net(class_weight=dict.fromkeys(range(3), 0)), "every class"),
        (lambda: make_net(loss="mse").fit(X, Y, class_weight="balanced"), "regression"),
        (
            lambda: make_net(loss=F.multi_margin_loss, task="classification").fit(
                X, Y, class_weight="balanced"
            ),
            "cannot reweight",
        ),
        (lambda: fit_net(clip_grad_norm=0), "above 0"),
        (lambda: fit_net(clip_grad_norm=1, optimizer="lbfgs"), "LBFGS"),
        (lambda: fit_net(metrics=["auc"]), "torchmetrics"),
        (lambda: fit_net(optimizer="adagrad", momentum=0.9), "has no momentum"),
        (lambda: fit_net(validation_split=0.2), "use validation="),
        (lambda: fit_net(validation_data=(X, Y)), "use validation="),
        (lambda: Conv(4, kernel_size=3), "use kernel="),
        (lambda: MaxPool(pool_size=2), "use size="),
        (lambda: Dropout(rate=0.2), "use p="),
        (lambda: layers.Conv2D, "use Conv$"),
        (lambda: exec("from fastcnn.layers import MaxPooling2D"), "use MaxPool$"),
        (lambda: fastcnn.CNN(SMALL_LAYERS).compile(), r"loss=\) and fit\(optimizer="),
    ],
)
def test_invalid_option_or_keras_spelling_names_the_cause(invalid_call, cause):
    with pytest.raises((ValueError, TypeError, AttributeError, ImportError), match=cause):
        invalid_call()

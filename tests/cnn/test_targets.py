"""`fit` computes its loss from the intended outputs and targets."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset, TensorDataset

import fastcnn
from fastcnn.data import Augment, DataError
from fastcnn.layers import Conv, Dense

from .support import fit_net, have_same_weights, make_examples, make_net

IMAGES, LABELS = make_examples()
AUTOENCODER = (Conv(3, 1, activation="sigmoid"),)
ACTIVATIONS = {
    "logits": lambda x: x,
    "softmax": lambda x: x.softmax(1),
    "log_softmax": lambda x: x.log_softmax(1),
}


class ModeDependentClassifier(torch.nn.Linear):
    def __init__(self, train_output, eval_output):
        torch.manual_seed(0)
        super().__init__(IMAGES[0].numel(), 3)
        self.outputs = {True: train_output, False: eval_output}

    def forward(self, x):
        return ACTIVATIONS[self.outputs[self.training]](super().forward(x.flatten(1))).float()


def fit_classifier(train_output, eval_output, **options):
    net = make_net(ModeDependentClassifier(train_output, eval_output), accelerate=False)
    options |= {"epochs": 2, "batch_size": 8, "optimizer": "sgd", "validation": make_examples()}
    return net, net.fit(IMAGES, LABELS, **options)


@pytest.mark.parametrize("eval_output", ACTIVATIONS)
@pytest.mark.parametrize("train_output", ACTIVATIONS)
def test_softmax_is_detected_in_each_mode(train_output, eval_output):
    expected, expected_history = fit_classifier("logits", "logits")
    actual, history = fit_classifier(train_output, eval_output)
    torch.testing.assert_close(actual.module.state_dict(), expected.module.state_dict())
    torch.testing.assert_close(history.history, expected_history.history, rtol=1e-5, atol=0)
    torch.testing.assert_close(actual.predict_proba(IMAGES), expected.predict_proba(IMAGES))


def test_softmax_is_detected_under_mixed_precision():
    expected, actual = (
        fit_classifier(output, output, mixed_precision=True)[1][-1].train.loss
        for output in ("logits", "softmax")
    )
    assert actual == pytest.approx(expected, rel=0.01)


def fit_autoencoder(*data, layers=AUTOENCODER, loss="mse", **options):
    net = make_net(layers, loss=loss, input_shape=None)
    net.fit(*data, batch_size=8, shuffle=False, lr=0.05, verbose=False, **options)
    return net


@pytest.mark.parametrize("loss", ["mse", F.mse_loss])
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, torch.float32])
def test_image_targets_in_each_layout_and_dtype(tmp_path, dtype, layout, loss):
    def convert(unit_images):
        images = unit_images if layout == "NCHW" else unit_images.permute(0, 2, 3, 1)
        return images if dtype.is_floating_point else images * 255

    expected = fit_autoencoder(IMAGES, IMAGES / 255)
    targets = convert(IMAGES / 255) if dtype.is_floating_point else convert(IMAGES / 255).round()
    targets = targets.to(dtype)
    fit_autoencoder(targets, targets, loss=loss).save(tmp_path / "net")
    actual = fastcnn.load(tmp_path / "net", loss=loss, device="cpu")
    assert have_same_weights(actual, expected)
    expected_loss = expected.evaluate(IMAGES, IMAGES / 255).loss
    for net in (actual, expected):
        assert net.evaluate(IMAGES, targets).loss == expected_loss
    expected_outputs = convert(torch.from_numpy(expected.predict(IMAGES)))
    np.testing.assert_array_equal(actual.predict(IMAGES), expected_outputs)


@pytest.mark.parametrize("wrap", [lambda dataset: dataset, lambda dataset: DataLoader(dataset, 8)])
def test_image_targets_from_a_dataset(wrap):
    data = wrap(TensorDataset(IMAGES, IMAGES.permute(0, 2, 3, 1)))
    actual = fit_autoencoder(data, validation=data)
    assert have_same_weights(actual, fit_autoencoder(IMAGES, IMAGES / 255))


def test_layout_argument_applies_to_targets_of_ambiguous_shape():
    images = IMAGES[:, :, :3, :3]
    channels_last = images.permute(0, 2, 3, 1)
    actual = fit_autoencoder(channels_last, channels_last, layout="NHWC")
    assert have_same_weights(actual, fit_autoencoder(images, images / 255, layout="NCHW"))


@pytest.mark.parametrize(
    ("layers", "targets", "divisor"),
    [
        ([Conv(1, 1)], IMAGES[:, 0], 255),
        ([Dense(IMAGES[0].numel())], IMAGES.flatten(1), 255),
        ([Conv(1, 1)], (IMAGES[:, 0] > 127).byte(), 1),
        ([Conv(1, 1)], IMAGES[:, 0].int() * 4, 1),
        ([Dense(2)], IMAGES[:, 0, 0, :2], 1),
    ],
    ids=["grey", "flat image", "mask", "above 255", "not an image"],
)
def test_only_integer_images_are_divided(layers, targets, divisor):
    actual = fit_autoencoder(IMAGES, targets, layers=layers)
    expected = fit_autoencoder(IMAGES, targets / divisor, layers=layers)
    assert have_same_weights(actual, expected)
    np.testing.assert_array_equal(actual.predict(IMAGES), expected.predict(IMAGES) * divisor)


def test_deep_targets_use_the_pixel_range_of_the_inputs(tmp_path):
    deep_images = IMAGES.int() * 16 + 100
    minimum, span = deep_images.min(), deep_images.max() - deep_images.min()
    fit_autoencoder(deep_images, deep_images).save(tmp_path / "net")
    actual = fastcnn.load(tmp_path / "net", device="cpu")
    expected = fit_autoencoder(deep_images, (deep_images - minimum) / span)
    assert have_same_weights(actual, expected)
    expected_outputs = torch.from_numpy(expected.predict(deep_images)) * span + minimum
    np.testing.assert_array_equal(actual.predict(deep_images), expected_outputs)


def test_undivided_float_targets_are_rejected_after_training_on_bytes():
    with pytest.raises(DataError, match="floats up to 254"):
        fit_autoencoder(IMAGES, IMAGES).evaluate(IMAGES, IMAGES.float())


def test_augment_moves_image_targets_with_their_inputs():
    batches = []

    def record_targets(outputs, targets):
        torch.testing.assert_close(targets, batches[-1])
        return F.mse_loss(outputs, targets)

    net = make_net(AUTOENCODER, loss=record_targets)
    net.module.register_forward_pre_hook(lambda _, inputs: batches.append(inputs[0]))
    augment = Augment(flip=True, rotate=30)
    net.fit(IMAGES, IMAGES, shuffle=False, augment=augment)
    assert not torch.equal(batches[-1], IMAGES / 255)
    with pytest.raises(ValueError, match="Augment cannot keep targets"):
        fit_autoencoder(IMAGES, IMAGES[:, :, 2:, 2:], layers=[Conv(3, 3)], augment=augment)


def test_random_transform_changes_image_and_label_together():
    class RandomChannelOrder(Dataset):
        def __len__(self):
            return len(IMAGES)

        def __getitem__(self, index):
            shift = int(torch.randint(3, ()))
            return IMAGES[index].roll(shift, 0), (LABELS[index] + shift) % 3

    net, _ = fit_net([Dense(3)])
    history = net.fit(RandomChannelOrder(), epochs=12, batch_size=8, lr=0.01, verbose=False)
    assert history[-1].train.accuracy == net.evaluate(RandomChannelOrder()).accuracy == 1


def test_small_integer_maps_are_not_scaled_like_pixels():
    x = make_examples()[0]
    counts = x[:, :1] // 64
    actual, expected = (make_net([Conv(1, 1)], loss="mse") for _ in range(2))
    actual.fit(x, counts)
    expected.fit(x, counts.float())
    np.testing.assert_array_equal(actual.predict(x), expected.predict(x))


def test_batch_whose_class_weights_are_all_0_has_no_gradient():
    weighted, reference = make_net([Dense(3)]), make_net([Dense(3)], classes=[0, 1, 2])
    options = {"batch_size": 1, "optimizer": "sgd", "shuffle": False, "verbose": False}
    weighted.fit(IMAGES, LABELS, class_weight={0: 0}, **options)
    reference.fit(IMAGES[LABELS > 0], LABELS[LABELS > 0], **options)
    torch.testing.assert_close(weighted.module.state_dict(), reference.module.state_dict())


class SqueezingModel(torch.nn.Conv2d):
    def forward(self, x):
        return super().forward(x).mean((2, 3), keepdim=True).squeeze()


@pytest.mark.parametrize(("output_count", "loss"), [(3, "cross_entropy"), (1, "mse")])
def test_module_that_squeezes_a_batch_of_one(output_count, loss, tmp_path):
    net = make_net(SqueezingModel(3, output_count, 1), loss=loss, accelerate=False)
    predict = net.predict_proba if net.classifies else net.predict
    single = predict(IMAGES[:1])
    np.testing.assert_allclose(single, predict(IMAGES)[:1], atol=1e-6, strict=True)
    net.fit(IMAGES, LABELS, batch_size=4, verbose=False)
    expected = predict(IMAGES)
    np.testing.assert_allclose(predict(IMAGES, batch_size=4), expected, atol=1e-6, strict=True)
    net.export(tmp_path / "net.pt2")
    actual = torch.export.load(tmp_path / "net.pt2").module()(IMAGES[:1]).detach().numpy()
    np.testing.assert_allclose(actual, expected[:1], atol=1e-6, strict=True)


def test_export_of_an_unfitted_signal_net_takes_floats(tmp_path):
    net = make_net(torch.nn.Conv1d(2, 3, 5), input_shape=(2, 5), accelerate=False)
    net.export(tmp_path / "net.pt2")
    program, signals = torch.export.load(tmp_path / "net.pt2"), torch.randn(3, 2, 5)
    assert program.example_inputs[0][0].dtype == torch.float32
    actual = program.module()(signals).detach()
    np.testing.assert_allclose(actual, net.predict_proba(signals), atol=1e-6)


@pytest.mark.parametrize(("first_maximum", "maximum"), [(1, 5), (15, 255)])
def test_target_scale_does_not_depend_on_the_first_batch(first_maximum, maximum):
    targets = IMAGES.clamp_max(maximum)
    targets[:4].clamp_max_(first_maximum)
    nets = [make_net(AUTOENCODER, loss="mse") for _ in range(2)]
    options = {"batch_size": 4, "shuffle": False, "verbose": False}
    nets[0].fit(IMAGES, targets, **options)
    nets[1].fit(DataLoader(TensorDataset(IMAGES, targets), 4), **options)
    np.testing.assert_allclose(*(net.predict(IMAGES) for net in nets), rtol=1e-5)


def test_augment_refuses_flattened_image_targets():
    net = make_net([Dense(IMAGES[0].numel())], loss="mse")
    with pytest.raises(ValueError, match="Augment cannot keep targets"):
        net.fit(IMAGES, IMAGES.flatten(1), augment=Augment(flip=True))

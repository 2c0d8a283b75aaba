"""Invalid arguments raise or warn with their cause, and leave the model unchanged."""

import numpy as np
import pytest
import torch

import fastcnn
from fastcnn import data
from fastcnn.layers import BatchNorm, Conv, Dense, GlobalAvgPool, MaxPool

from .support import SMALL_LAYERS, have_same_weights, make_examples, make_net

X, Y = make_examples()


@pytest.mark.parametrize(
    ("invalid_call", "cause"),
    [
        (lambda: make_net(normalize=0.5), r"True or \(mean, std\)"),
        (lambda: make_net(normalize=(np.nan, 1)), "finite"),
        (lambda: make_net(normalize=True).fit(X * torch.nan, Y), "NaN or infinite"),
        (lambda: make_net(classes=3), "list of each output's label"),
        (lambda: make_net(classes={"a": 0, "b": 1, "c": 2}), "list of each output's label"),
        (lambda: make_net(classes=["a", "b", "c"]).fit(X, Y), "give the labels as names"),
        (lambda: make_net(input_shape=784), "input_shape is"),
        (lambda: make_net(input_shape=(None, 8, 8)), "input_shape is"),
        (lambda: make_net([Conv(4, 3, padding=-1), Dense(3)]), "layer 1, Conv: padding must be"),
        (lambda: make_net([MaxPool(2, padding=2), Dense(3)]), "half of the pool size"),
        (lambda: make_net([BatchNorm(momentum=99), Dense(3)]), "momentum from 0 to 1"),
        (lambda: make_net().fit(data.sample()), r"pass its \.train"),
        (lambda: make_net().fit(X, Y, augment=True), "augment= must be"),
        (lambda: make_net().fit(X, Y, augment=data.Augment), "augment= must be"),
        (lambda: make_net().fit(X, Y, callbacks=["early"]), "callbacks= must be"),
        (lambda: make_net().fit(X, Y, optimizer=None), "optimizer= must be"),
        (lambda: make_net().predict({"image": X}), "not a dict"),
        (lambda: make_net().predict(X.cfloat()), "bytes or floats"),
        (lambda: data.read_image(X, 8), "not a Tensor"),
        (lambda: data.read_image("a.png", (3, 8, 8)), "height, width"),
    ],
)
def test_invalid_argument_raises(invalid_call, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        invalid_call()


def test_mean_on_the_byte_scale_raises():
    net = make_net(normalize=(125, 60))
    for call in (lambda: net.predict(X), lambda: net.fit(X, Y)):
        with pytest.raises(ValueError, match="divide the mean and the std by 255"):
            call()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("tint", [(1, 1, 1), (1, 0.7, 0.4)])
def test_reshaped_channels_warn(tint):
    grey = torch.nn.functional.interpolate(data.sample().test.images[:6] / 255, 64, mode="bilinear")
    channels_first = grey * torch.tensor(tint).view(3, 1, 1)
    channels_last = channels_first.permute(0, 2, 3, 1).contiguous()
    net = make_net([Conv(2, 1), GlobalAvgPool(), Dense(3)], input_shape=None)
    for valid_images in (channels_first, channels_last, torch.rand(channels_first.shape)):
        net.fit(valid_images, Y[:6])
    for reshaped_images in (
        channels_last.reshape(channels_first.shape),
        channels_first.reshape(channels_last.shape),
    ):
        with pytest.warns(UserWarning, match="reshape"):
            net.fit(reshaped_images, Y[:6])


@pytest.mark.parametrize("normalize", [False, True])
def test_failed_fit_does_not_change_preprocessing(normalize):
    net, fresh = make_net(normalize=normalize), make_net(normalize=normalize)
    with pytest.raises(ValueError, match="unknown optimizer"):
        net.fit(X.float(), Y, optimizer="lion")
    net.fit(X, Y)
    fresh.fit(X, Y)
    assert have_same_weights(net, fresh)


def test_normalize_survives_saving_before_fit(tmp_path):
    net = make_net(normalize=True)
    net.save(tmp_path / "net")
    loaded = fastcnn.load(tmp_path / "net", device="cpu")
    net.fit(X, Y)
    loaded.fit(X, Y)
    assert have_same_weights(net, loaded)


def test_float_classes_and_large_seed():
    net = make_net(SMALL_LAYERS, classes=np.unique(Y.double()), seed=2**70)
    net.fit(X, Y, validation=0.3)
    assert net.classes == [0, 1, 2] and net.predict(X).dtype == np.int64


def test_load_passes_state_dict_version_metadata(tmp_path):
    class Versioned(torch.nn.Linear):  # Like torchvision's MNASNet.
        _version = 2

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            assert metadata.get("version") == 2
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    net = make_net(Versioned(2, 2), accelerate=False)
    net.save(tmp_path / "net")
    assert have_same_weights(fastcnn.load(tmp_path / "net", Versioned(2, 2), device="cpu"), net)

"""The accepted formats of arrays, labels and Datasets."""

import tracemalloc
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import fastcnn
from fastcnn.bench import measurement
from fastcnn.data import labels
from fastcnn.layers import Conv, Dense

from .support import SMALL_LAYERS, fit_net, have_same_weights, make_examples, make_net, write_photos


def make_read_only(array):
    array.flags.writeable = False
    return array


class Stream(IterableDataset):
    def __iter__(self):
        return zip(*make_examples(), strict=True)


IMAGE_CONVERTERS = {
    "numpy": lambda x: make_read_only(x.numpy()),
    "floats": lambda x: x / 255,
    "big-endian doubles": lambda x: (x / 255).numpy().astype(">f8"),
    "integers": lambda x: x.long().numpy(),
    "NHWC": lambda x: x.permute(0, 2, 3, 1).contiguous(),
    "negative strides": lambda x: x.flip(1).permute(0, 2, 3, 1).numpy()[..., ::-1],
    "a list": lambda x: list(x.numpy()),
}
LABEL_CONVERTERS = {
    "from 1": lambda y: y + 1,
    "sparse": lambda y: (y * 10 - 5).tolist(),
    "whole floats": lambda y: y.double().numpy(),
    "a column": lambda y: y[:, None].byte(),
    "one-hot": lambda y: F.one_hot(y).float(),
    "strings": lambda y: [("ant", "bee", "猫")[label] for label in y],
    "objects": lambda y: np.array(["a", "b", "c"], object)[y],
}


@pytest.mark.parametrize("form", IMAGE_CONVERTERS)
def test_image_formats_give_identical_weights(form):
    x, y = make_examples()
    data, net = IMAGE_CONVERTERS[form](x.clone()), make_net(input_shape=None)
    net.fit(data, y, batch_size=8)
    assert have_same_weights(net, fit_net()[0])
    assert (net.predict_proba(data, batch_size=4) == net.predict_proba(x, batch_size=4)).all()


@pytest.mark.parametrize("form", LABEL_CONVERTERS)
def test_label_formats_give_identical_weights_and_round_trip(form):
    x, y = make_examples()
    data, net = LABEL_CONVERTERS[form](y), make_net([Dense(3)])
    net.fit(x, data, batch_size=8, epochs=15, lr=0.01)
    assert have_same_weights(net, fit_net([Dense(3)], epochs=15, lr=0.01)[0])
    assert net.predict(x).tolist() == np.ravel(y if form == "one-hot" else data).tolist()
    assert net.evaluate(x, data).accuracy == 1


def test_channel_axis_is_optional_and_layout_resolves_ambiguity():
    x, y = make_examples()
    nets = [make_net(input_shape=None) for _ in range(3)]
    for net, images in zip(nets, (x[:, 0], x[:, :1], x[:, 0, ..., None]), strict=True):
        net.fit(images, y)
    assert have_same_weights(*nets[:2]) and have_same_weights(*nets[1:])
    net = make_net(input_shape=None)
    net.fit(x[:, :2].permute(0, 2, 3, 1), y, layout="NHWC")
    assert net.input_shape == (2, 8, 7) and len(net.predict(x[:, :2].permute(0, 2, 3, 1))) == 21


@pytest.mark.parametrize(
    ("present_labels", "classes"), [([0, 2], [0, 1, 2]), ([1, 3], [1, 2, 3]), ([7, 8], [7, 8, 9])]
)
def test_missing_integer_label_does_not_shift_classes(present_labels, classes):
    assert labels.find_classes(np.array(present_labels), 3) == classes


@pytest.mark.parametrize(
    "wrap",
    [lambda d: d, lambda d: DataLoader(d, 8), lambda d: Stream()],
    ids=["map", "loader", "it"],
)
def test_datasets_and_loaders(wrap):
    x, y = make_examples()
    data, net = wrap(TensorDataset(x, y)), make_net(input_shape=None)
    history = net.fit(data, batch_size=8, shuffle=False, validation=data)
    assert have_same_weights(net, fit_net(shuffle=False)[0])
    assert history[0].validation == pytest.approx(net.evaluate(x, y).score)
    assert (net.predict(data) == net.predict(x)).all()


def test_validation_fraction_is_stratified():
    strata = torch.tensor([0] * 50 + [1] * 10 + [3])[torch.randperm(61)]
    train_rows, validation_rows = labels.split_stratified(strata, 0.2, torch.Generator())
    assert strata[validation_rows].bincount().tolist() == [10, 2]
    assert sorted([*train_rows.tolist(), *validation_rows.tolist()]) == list(range(61))
    recorded = []
    fit_net(validation=0.3, augment=lambda x: recorded.append(len(x)) or x)
    assert sum(recorded) == 15


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("divisor", [1, 255**2])
def test_misscaled_floats_train_like_bytes(divisor, tmp_path):
    x, y = make_examples()
    net, expected = make_net(), fit_net()[0].predict_proba(x)
    net.fit(x / divisor, y, batch_size=8)
    net.save(tmp_path / "net")
    net = fastcnn.load(tmp_path / "net", device="cpu")
    for images in (x / divisor, x):
        np.testing.assert_allclose(net.predict_proba(images), expected, atol=1e-5)
    with pytest.raises(ValueError, match="the net expects float pixels from 0 to"):
        net.predict(x / 255)


def test_copied_weights_get_floats_as_they_are():
    (x, y), net, recorded = make_examples(), make_net(), []
    net.module.load_state_dict(make_net(seed=1).module.state_dict())
    with pytest.warns(UserWarning, match="used as they are"):
        net.fit(x.float(), y, augment=lambda batch: recorded.append(batch) or batch)
    assert recorded[0].max() == x.max()


def test_unusual_images_on_the_training_scale_are_accepted():
    x, net = make_examples()[0], fit_net()[0]
    with warnings.catch_warnings(action="error"):
        for dark_images in (x // 128, x // 128 / 255, x / 65535):
            assert len(net.predict(dark_images)) == len(x)
    with pytest.warns(UserWarning, match="outside 0 to 1"):
        assert len(net.predict(x / 255 + 0.3 * torch.randn(x.shape))) == len(x)


def test_images_of_mixed_dtypes_are_refused():
    x, y = make_examples()
    for last_image in (x[-1] / 255, x[-1].int() * 16):
        with pytest.raises(ValueError, match="mix the dtypes"):
            make_net().fit([*x[:-1], last_image], y)


@pytest.mark.parametrize("activation", ["sigmoid", "tanh", "relu"])
def test_last_activation_does_not_bound_the_logits(activation):
    actual, expected = (fit_net([Dense(3, name)])[0] for name in (activation, None))
    assert have_same_weights(actual, expected)


def test_saved_net_keeps_the_last_activation_that_it_was_trained_with(tmp_path):
    (x, y), layers, path = make_examples(), (Dense(3, "sigmoid"),), tmp_path / "checkpoint"
    net = make_net(layers, input_shape=None)
    net.layers = layers  # As in version 0.2.
    net.fit(x, y, checkpoint=path)
    resumed = make_net(layers)
    resumed.fit(x, y, checkpoint=path, resume=True)
    for restored in (resumed, fastcnn.load(path, device="cpu")):
        np.testing.assert_array_equal(restored.predict_proba(x), net.predict_proba(x))


def test_wrong_pixel_scale_is_refused():
    (x, y), net = make_examples(), fit_net()[0]
    for misscaled in (x / 255**2, x.float(), x * 16.0, x / 64 - 2):
        with pytest.raises(ValueError, match="scale them as the training images"):
            net.predict(misscaled)
    unscaled = make_net(normalize=True)
    with warnings.catch_warnings(action="error"):
        unscaled.fit(x.float(), y)
    with pytest.raises(ValueError, match="scale them as the training images"):
        unscaled.predict(x / 255)
    standardized = make_net()
    standardized.fit(x / 64 - 2, y)
    for unnormalized in (x, x / 255, x.float()):
        with pytest.raises(ValueError, match="scale them as the training images"):
            standardized.predict(unnormalized)
    with pytest.raises(ValueError, match="NaN for image 20"):
        fit_net()[0].predict(torch.cat([x[:20] / 255, x[20:] * torch.nan]), batch_size=8)


def test_normalize_measures_each_channel_and_writes_no_input():
    x, y = make_examples()
    floats, recorded = x / 255, []
    make_net(normalize=True).fit(floats, y, augment=lambda batch: recorded.append(batch) or batch)
    std, mean = torch.std_mean(recorded[0], (0, 2, 3), correction=0)
    torch.testing.assert_close((std, mean), (torch.ones(3), torch.zeros(3)))
    assert torch.equal(floats, x / 255)


def test_predict_converts_one_batch_at_a_time():
    net = fastcnn.CNN([Conv(1, 8, 8), Dense(2)], input_shape=(64, 64), device="cpu")
    x = np.broadcast_to(np.arange(64, dtype=np.uint8), (20_000, 64, 64))  # 328 MB as floats.
    sizes = []
    net.module.register_forward_pre_hook(lambda _, x: sizes.append(x[0].untyped_storage().nbytes()))
    assert net.predict(x).shape == (20_000,) and max(sizes) == 256 * 64 * 64 * 4


def test_invalid_layers_raise():
    for model, cause in (
        ([Conv(2, 9), Dense(3)], "layer 1, Conv: the images are too small"),
        ([Dense(4), Conv(2, 1)], "layer 2, Conv: expected an input of shape"),
        (SMALL_LAYERS[:2], "end it with Dense"),
        ([Dense(1, "sigmoid")], "two or more classes"),
    ):
        with pytest.raises(ValueError, match=cause):
            fit_net(model)
    with pytest.raises(ValueError, match="unknown activation 'rleu'"):
        Dense(3, activation="rleu")


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy, list])
def test_predict_peak_memory_is_bounded(convert):
    net, x = fit_net()[0], np.full((100_000, 3, 8, 7), 200, np.uint8)
    images, results = convert(x), []
    expected = net.predict(x[:1])
    tracemalloc.start()  # Tracks NumPy's memory. measure_peak_memory tracks torch's.
    try:
        peak = measurement.measure_peak_memory(
            lambda: results.append(net.predict(images, batch_size=1000)), net.device
        )
        peak += tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert results[0].shape == (100_000,) and (results[0] == expected).all()
    assert peak < x.nbytes / 2


def test_predict_accepts_any_image_collection(tmp_path):
    net, x = fit_net()[0], make_examples()[0].numpy()
    column = np.empty(len(x), object)  # The format of a pandas column of arrays.
    column[:] = list(x)
    for images in (list(x), column, iter(x)):
        np.testing.assert_array_equal(net.predict_proba(images), net.predict_proba(x))
    assert net.evaluate(column, make_examples()[1]).loss == net.evaluate(*make_examples()).loss
    with pytest.raises(fastcnn.data.DataError, match="differ in shape"):
        net.predict([x[0], x[1, :, 1:]], batch_size=1)

    files = fastcnn.data.image_files([write_photos(tmp_path, count=2)])
    for paths in (iter(files), np.array(files, str), [tmp_path / "blue", *files[2:]]):
        np.testing.assert_array_equal(net.predict_proba(paths), net.predict_proba(files))


@pytest.mark.filterwarnings("ignore:the pixels")
def test_dark_first_batch_does_not_determine_the_range():
    (x, y), recorded = make_examples(), []
    images = torch.cat([x[:1] // 128, x[1:]]) / 255
    loader = DataLoader(TensorDataset(images, y), 1)
    make_net().fit(loader, augment=lambda batch: recorded.append(batch) or batch)
    assert torch.equal(torch.cat(recorded), images)


def test_lazy_module_is_initialized_by_fit():
    net = fit_net(torch.nn.Sequential(torch.nn.Flatten(), torch.nn.LazyLinear(3)))[0]
    assert net.module[1].weight.shape == (3, 3 * 8 * 7)

"""ImageFolder's class indices map to class names through any wrapper."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, TensorDataset

import fastcnn
from fastcnn.data import DataError
from fastcnn.layers import Dense

from .support import make_net, write_photos

torchvision = pytest.importorskip("torchvision")

CLASS_COUNT = 12
# Image n has a bright row n, and is in the directory named n.
IMAGES = (torch.eye(CLASS_COUNT) * 255).byte()[:, None, :, None].expand(-1, 3, -1, CLASS_COUNT)
NUMBERS = torch.arange(CLASS_COUNT)


class Wrapper(Dataset):
    def __init__(self, dataset, start=0):
        self.inner, self.start = dataset, start

    def __len__(self):
        return len(self.inner) - self.start

    def __getitem__(self, index):
        return self.inner[index + self.start]


def read_directory(directory, **options):
    transform = torchvision.transforms.ToTensor()
    return torchvision.datasets.ImageFolder(directory, transform, **options)


def write_dataset(directory, numbers):
    for number in numbers:
        (directory / str(number)).mkdir()
        image = Image.fromarray(IMAGES[number].permute(1, 2, 0).numpy())
        image.save(directory / str(number) / "0.png")
    return read_directory(directory)


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("full"), range(CLASS_COUNT))


@pytest.fixture(scope="module")
def partial(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("partial"), [2, 7, 11])


def train(*data, class_count=CLASS_COUNT):
    net = make_net([Dense(class_count)], input_shape=None)
    net.fit(*data, epochs=4, lr=0.05, verbose=False)
    return net


WRAPPERS = {
    "concat": lambda full, partial: ConcatDataset([full, full]),
    "different classes": lambda full, partial: partial + full,
    "subset of concat": lambda full, partial: Subset(partial + full, torch.arange(1, 15)),
    "concat of subsets": lambda full, partial: Subset(partial, [2]) + Subset(full, range(12)),
    "custom wrapper": lambda full, partial: Wrapper(Subset(partial + full, range(15))),
    "target transform": lambda full, _: read_directory(full.root, target_transform=torch.tensor),
}


@pytest.mark.parametrize("use_loader", [False, True])
@pytest.mark.parametrize("name", WRAPPERS)
def test_numeric_names_through_wrappers(full, partial, name, use_loader):
    data = WRAPPERS[name](full, partial)
    data = DataLoader(data, 16, shuffle=True) if use_loader else data
    net = train(data)
    assert net.predict(IMAGES).tolist() == [str(number) for number in range(CLASS_COUNT)]
    for trained in (net, train(full), train(IMAGES, NUMBERS)):
        assert trained.evaluate(data).accuracy == trained.evaluate(partial).accuracy == 1


def test_report_lists_support_by_name(full, partial):
    report = train(full).evaluate(ConcatDataset([partial]))
    assert np.array(report.classes)[report.support > 0].tolist() == ["11", "2", "7"]


def test_numbers_that_may_be_indices_are_rejected(full, tmp_path):
    train(full).save(tmp_path / "net")
    net = fastcnn.load(tmp_path / "net", device="cpu")
    trained_on_names = train(IMAGES, NUMBERS.numpy().astype(str))
    for call in (
        lambda: net.evaluate(IMAGES, NUMBERS),
        lambda: net.evaluate(DataLoader(Wrapper(full, start=1))),
        lambda: trained_on_names.evaluate(Wrapper(full, start=1)),
        lambda: make_net([Dense(CLASS_COUNT)], input_shape=None).fit(
            full, validation=(IMAGES, NUMBERS)
        ),
    ):
        with pytest.raises(DataError, match="label 2 is ambiguous"):
            call()
    with pytest.raises(DataError, match="may be class indices"):
        train(Wrapper(full, start=1)).evaluate(full)


def test_explicit_numbers_match_by_name(full):
    net = train(fastcnn.data.folder(full.root, CLASS_COUNT))
    assert net.evaluate(IMAGES, NUMBERS).accuracy == 1
    assert net.evaluate(DataLoader(TensorDataset(IMAGES, NUMBERS))).accuracy == 1


def test_indices_of_other_names_stay_usable_as_labels(tmp_path):
    dataset = read_directory(write_photos(tmp_path, count=1))
    trained_on_indices, trained_on_names = (
        train(data, class_count=3) for data in (Wrapper(dataset), dataset)
    )
    assert trained_on_indices.classes == [0, 1, 2]
    assert trained_on_names.classes == ["blue", "green", "red"]
    for data in (Wrapper(dataset), ConcatDataset([dataset])):
        assert trained_on_indices.evaluate(data).loss == trained_on_names.evaluate(data).loss

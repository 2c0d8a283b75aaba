"""A resumed run equals the uninterrupted one, and a changed argument is applied or rejected."""

import random
import shutil

import numpy as np
import pytest
import torch
from torch import optim
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

import fastcnn
from fastcnn import layers
from fastcnn.cnn import ModelFileError
from fastcnn.layers import Conv, Dense
from tests.compatibility import scenarios

from .support import SHAPE, have_same_weights, make_examples, make_net


@pytest.fixture
def checkpoint(tmp_path):
    return tmp_path / "checkpoint"


def train(epochs, checkpoint=None, net=None, data=None, **options):
    net = net or make_net()
    options = {"batch_size": 8, "verbose": False, "resume": checkpoint is not None} | options
    return net, net.fit(data or make_examples(), epochs=epochs, checkpoint=checkpoint, **options)


def make_step_lr(gamma=0.5):
    return lambda optimizer: lr_scheduler.StepLR(optimizer, 1, gamma)


def make_one_cycle(max_lr=0.1, total_steps=12):
    return lambda optimizer: lr_scheduler.OneCycleLR(optimizer, max_lr, total_steps)


def make_sequential(factor=0.5):
    return lambda optimizer: lr_scheduler.SequentialLR(
        optimizer,
        [lr_scheduler.LinearLR(optimizer), lr_scheduler.ExponentialLR(optimizer, factor)],
        [1],
    )


def make_plateau(optimizer):
    return lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=1)


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "sgd", "momentum": 0.9},
        {"optimizer": "adam"},
        {"optimizer": "adamw"},
        {"optimizer": "adamax"},
        {"optimizer": lambda parameters: optim.Adam(parameters, amsgrad=True, fused=True)},
        {"optimizer": lambda parameters: optim.Adagrad(parameters, fused=True)},
        {"optimizer": optim.RMSprop, "momentum": 0.9},
    ],
)
def test_channels_last_optimizer_state(checkpoint, options):
    def make_channels_last_net():
        torch.manual_seed(0)
        module = layers.build_sequential([Conv(4, 3), Conv(4, 2), Dense(3)], torch.nn, SHAPE)
        return make_net(module.to(memory_format=torch.channels_last), accelerate=False)

    expected, _ = train(2, net=make_channels_last_net(), **options)
    train(1, checkpoint, make_channels_last_net(), **options)
    actual, _ = train(2, checkpoint, make_channels_last_net(), **options)
    assert have_same_weights(actual, expected)
    for parameter, state in actual.optimizer.state.items():
        assert {value.stride() for value in state.values() if value.dim()} == {parameter.stride()}


@pytest.mark.parametrize(
    ("optimizer", "argument", "group_update"),
    [
        ("adam", {"lr": 0.05}, {"lr": 0.05}),
        ("adam", {"momentum": 0.5}, {"betas": (0.5, 0.999)}),
        ("adamw", {"weight_decay": 0.5}, {"weight_decay": 0.5}),
        ("sgd", {"momentum": 0.5}, {"momentum": 0.5}),
        (optim.RMSprop, {"lr": 0.002}, {"lr": 0.002}),
    ],
)
def test_changed_hyperparameter_applies(checkpoint, optimizer, argument, group_update):
    def update_group(net, history):
        net.optimizer.param_groups[0].update(group_update)

    expected, _ = train(3, optimizer=optimizer, callbacks=update_group)
    train(1, checkpoint, optimizer=optimizer)
    train(2, checkpoint, optimizer=optimizer, **argument)
    actual, _ = train(3, checkpoint, optimizer=optimizer, **argument)
    assert have_same_weights(actual, expected)


def test_lr_set_by_a_callback_is_restored(checkpoint):
    def halve_lr(net, history):
        net.optimizer.param_groups[0]["lr"] /= 2

    for epochs in (1, 2, 3):
        _, history = train(epochs, checkpoint, lr=0.08, callbacks=halve_lr)
    assert [epoch.lr for epoch in history] == [0.08, 0.04, 0.02]


def test_changed_lr_applies_once_under_a_plateau_scheduler(checkpoint):
    for epochs, lr in ((2, 0.08), (3, 0.01), (4, 0.01)):
        _, history = train(epochs, checkpoint, lr=lr, scheduler=make_plateau)
    assert [epoch.lr for epoch in history] == [0.08, 0.04, 0.01, 0.005]


def test_changed_lambda_applies_from_the_first_resumed_epoch(checkpoint):
    train(1, checkpoint, lr=0.1, scheduler=lambda o: lr_scheduler.LambdaLR(o, lambda _: 1))
    _, history = train(
        2, checkpoint, lr=0.1, scheduler=lambda o: lr_scheduler.LambdaLR(o, lambda n: 0.5**n)
    )
    assert [epoch.lr for epoch in history] == [0.1, 0.05]


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        ({"scheduler": make_step_lr()}, {"lr": 0.5}, "initial_lr is 0.001, not 0.5"),
        ({"scheduler": make_step_lr()}, {"scheduler": make_step_lr(0.1)}, "gamma is 0.5, not 0.1"),
        ({"scheduler": make_step_lr()}, {"scheduler_interval": "batch"}, "epoch, not batch"),
        ({"scheduler": make_step_lr()}, {"scheduler": None}, "scheduler is StepLR"),
        ({"scheduler": make_one_cycle()}, {"scheduler": make_one_cycle(0.2)}, "_lr is"),
        ({"scheduler": make_one_cycle()}, {"scheduler": make_one_cycle(0.1, 20)}, "scheduler"),
        ({"scheduler": make_sequential()}, {"scheduler": make_sequential(0.1)}, "gamma is 0.5"),
        ({}, {"optimizer": "sgd"}, "optimizer is Adam, not SGD"),
        ({}, {"optimizer": lambda p: optim.Adam(p, amsgrad=True)}, "amsgrad is False, not True"),
        (
            {"early_stopping": 5, "validation": make_examples()},
            {"validation": None},
            "validation is",
        ),
    ],
)
def test_incompatible_fit_argument_is_rejected(checkpoint, before, after, cause):
    train(1, checkpoint, **before)
    saved_bytes = checkpoint.read_bytes()
    with pytest.raises(ModelFileError, match=cause):
        train(2, checkpoint, **before | after)
    assert checkpoint.read_bytes() == saved_bytes


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        ({}, {"seed": 1}, "seed is 0, not 1"),
        ({}, {"classes": [2, 1, 0]}, "list of classes"),
        ({}, {"normalize": True}, "normalize is False, not True"),
        ({"normalize": True}, {}, "normalize is .*, not False"),
        ({"normalize": (0.5, 0.2)}, {"normalize": (0.5, 0.3)}, "normalize is"),
    ],
)
def test_incompatible_constructor_argument_is_rejected(checkpoint, before, after, cause):
    train(1, checkpoint, make_net(**before))
    with pytest.raises(ModelFileError, match=cause):
        train(2, checkpoint, make_net(**after))


def test_changed_augmentation_applies(checkpoint):
    batch_sizes = []
    train(1, checkpoint)
    train(2, checkpoint, augment=lambda batch: batch_sizes.append(len(batch)) or batch)
    assert batch_sizes == [8, 8, 5]


@pytest.mark.parametrize(
    "make_scheduler",
    [
        make_one_cycle(),
        make_sequential(),
        make_plateau,
        lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 1, 2),
        lambda optimizer: lr_scheduler.CyclicLR(optimizer, 0.01, 0.1, 4),
    ],
)
def test_reused_optimizer_and_scheduler_objects_are_not_a_change(checkpoint, make_scheduler):
    def make_options():
        net = make_net()
        optimizer = optim.Adam(net.module.parameters(), 0.01)
        return {"net": net, "optimizer": optimizer, "scheduler": make_scheduler(optimizer)}

    expected, _ = train(4, **make_options())
    options = make_options()
    train(1, checkpoint, **options)
    train(1, **options)  # Advances both objects past the checkpoint, as an interrupted epoch does.
    train(2, checkpoint, **options)
    train(3, checkpoint, **options)
    assert have_same_weights(train(4, checkpoint, **make_options())[0], expected)


def test_python_numpy_and_loader_generators_resume_exactly(checkpoint):
    def run(*arguments):
        generator = torch.Generator().manual_seed(3)
        return train(
            *arguments,
            data=DataLoader(TensorDataset(*make_examples()), 8, shuffle=True, generator=generator),
            augment=lambda batch: batch * random.random() + np.random.rand(),
        )[0]

    python_state = random.getstate()
    run(1, checkpoint)
    assert have_same_weights(run(2, checkpoint), run(2))
    assert random.getstate() == python_state


def test_format_1_checkpoint_detects_changed_arguments(checkpoint):
    shutil.copy(scenarios.FIXTURE_DIRECTORY / "format-1-checkpoint.safetensors", checkpoint)

    def resume(gamma=0.5, **options):
        net = fastcnn.CNN(fastcnn.load(checkpoint).layers, normalize=True, device="cpu")
        options |= {"validation": 0.2, "early_stopping": 9}
        options["scheduler"] = lambda optimizer: lr_scheduler.StepLR(optimizer, 3, gamma)
        return train(3, checkpoint, net, scenarios.make_dataset(), **options)[0]

    with pytest.raises(ModelFileError, match=r"initial_lr is 0\.01, not 0\.02"):
        resume(lr=0.02)
    with pytest.raises(ModelFileError, match=r"gamma is 0\.5, not 0\.1"):
        resume(0.1, lr=0.01)
    assert resume(lr=0.01, weight_decay=0.25).optimizer.param_groups[0]["weight_decay"] == 0.25


def test_parameters_of_the_loss_are_resumed(tmp_path):
    class ScaledLoss(torch.nn.Linear):
        def forward(self, logits, targets):
            return torch.nn.functional.cross_entropy(logits * self.weight, targets)

    def train(epochs, **options):
        torch.nn.init.ones_((loss := ScaledLoss(3, 1, bias=False)).weight)
        net = make_net(loss=loss, task="classification")
        optimizer = torch.optim.Adam([*net.module.parameters(), loss.weight], 0.1)
        net.fit(*make_examples(), epochs=epochs, optimizer=optimizer, **options)
        return net

    train(1, checkpoint=tmp_path / "checkpoint")
    assert have_same_weights(train(3, checkpoint=tmp_path / "checkpoint", resume=True), train(3))


class NoisyImages(torch.utils.data.Dataset):
    """Draws from generators of its own, and from the global ones."""

    def __init__(self):
        self.images, self.labels = make_examples()
        self.state = {"python": random.Random(0), "numpy": [np.random.default_rng(0)]}
        self.legacy, self.generator = np.random.RandomState(0), torch.Generator().manual_seed(0)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, row):
        noise = self.state["python"].random() + self.state["numpy"][0].random()
        noise += self.legacy.rand() + torch.rand((), generator=self.generator)
        noise += random.random() + np.random.rand() + torch.rand(())
        return self.images[row] / 512 + noise / 16, self.labels[row]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("worker_count", [0, 1])
def test_generators_in_user_objects_and_persistent_workers_resume_exactly(checkpoint, worker_count):
    batches = []

    def run(*arguments):
        def augment(batch, generator=np.random.default_rng(1)):  # noqa: B008
            batches.append(batch)
            return batch + generator.random()

        options = {"persistent_workers": True, "multiprocessing_context": "fork"}
        loader = DataLoader(
            NoisyImages(), 21, num_workers=worker_count, **options if worker_count else {}
        )
        return train(*arguments, data=loader, augment=augment)[0]

    run(2, checkpoint)
    assert have_same_weights(run(3, checkpoint), run(3))
    assert not torch.equal(*batches[-2:])

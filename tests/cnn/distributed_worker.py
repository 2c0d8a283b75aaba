"""Runs every distributed case on one rank, and saves the results for `test_distributed.py`."""

import importlib.util
import random
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

import fastcnn

from .support import fit_net, make_examples, make_net

WORLD_SIZE = 2
EXAMPLE_COUNT = 38
BATCH_SIZE = 6
# Batches of 5 split unevenly, and the last, of one image, leaves rank 1 with none.
ARRAY_OPTIONS = {"epochs": 2, "batch_size": 5, "optimizer": "sgd", "lr": 0.1}

# The first pixel of each image encodes its index. Even and odd rows have the same labels.
IMAGES = torch.rand(EXAMPLE_COUNT, 1, 2, 2, generator=torch.Generator().manual_seed(0))
IMAGES[:, 0, 0, 0] = torch.arange(EXAMPLE_COUNT) / EXAMPLE_COUNT
LABELS = torch.arange(EXAMPLE_COUNT) // 2 % 3
DATASET = TensorDataset(IMAGES, LABELS)


class IndexRecorder(torch.nn.Linear):
    """Records the indices of the examples that contribute a gradient."""

    def __init__(self):
        super().__init__(4, 3)
        self.indices = []

    def forward(self, x):
        logits = super().forward(x.flatten(1))
        if self.training:
            indices = (x[:, 0, 0, 0] * EXAMPLE_COUNT).round().long().tolist()
            logits.register_hook(lambda grad: self.indices.extend(indices if grad.any() else []))
        return logits


class FunctionSampler:
    """A sampler without `__len__`."""

    def __init__(self, get_indices):
        self.get_indices = get_indices

    def __iter__(self):
        return iter(self.get_indices())


class Stream(IterableDataset, FunctionSampler):
    def __iter__(self):
        return (DATASET[index] for index in self.get_indices())


class UnseededNoise(TensorDataset):
    def __getitem__(self, index):
        image, label = DATASET[index]
        return image + np.random.default_rng().uniform(0, 1e-3), label


def shuffle_indices():
    return random.sample(range(EXAMPLE_COUNT), EXAMPLE_COUNT)


def make_loader(dataset=DATASET, **options):
    return DataLoader(dataset, BATCH_SIZE, **options)


def get_uneven_shard(rank):
    return [range(7), range(7, EXAMPLE_COUNT)][rank]


# These are the same on all ranks, so training must match that of one process.
REPLICATED = {
    "sequential": lambda rank: make_loader(),
    "shuffled": lambda rank: make_loader(shuffle=True),
    "generator": lambda rank: make_loader(
        shuffle=True, generator=torch.Generator().manual_seed(rank)
    ),
    "subset sampler": lambda rank: make_loader(sampler=SubsetRandomSampler(range(EXAMPLE_COUNT))),
    "weighted": lambda rank: make_loader(
        sampler=WeightedRandomSampler(range(1, EXAMPLE_COUNT + 1), EXAMPLE_COUNT, replacement=False)
    ),
    "python sampler": lambda rank: make_loader(sampler=FunctionSampler(shuffle_indices)),
    "batch sampler": lambda rank: DataLoader(
        DATASET, batch_sampler=BatchSampler(FunctionSampler(shuffle_indices), BATCH_SIZE, False)
    ),
    "iterable": lambda rank: Stream(shuffle_indices),
    "dataset": lambda rank: DATASET,
}
# These are not reproducible in one process.
OTHER = {
    "unseeded sampler": lambda rank: make_loader(
        sampler=FunctionSampler(lambda: np.random.default_rng().permutation(EXAMPLE_COUNT))
    ),
    "unseeded transform": lambda rank: make_loader(UnseededNoise(IMAGES), shuffle=True),
    "unseeded transform in a dataset": lambda rank: UnseededNoise(IMAGES),
    "distributed sampler": lambda rank: make_loader(sampler=DistributedSampler(DATASET)),
    "distributed batch sampler": lambda rank: DataLoader(
        DATASET, batch_sampler=BatchSampler(DistributedSampler(DATASET), BATCH_SIZE, False)
    ),
    "sliced permutation": lambda rank: make_loader(
        sampler=FunctionSampler(lambda: shuffle_indices()[rank::WORLD_SIZE])
    ),
    "subset for each rank": lambda rank: make_loader(
        Subset(UnseededNoise(IMAGES), range(rank, EXAMPLE_COUNT, WORLD_SIZE)), shuffle=True
    ),
    "uneven sampler": lambda rank: make_loader(sampler=get_uneven_shard(rank)),
    "uneven iterable": lambda rank: Stream(lambda: get_uneven_shard(rank)),
    "uneven dataset": lambda rank: Subset(DATASET, get_uneven_shard(rank)),
    "arrays for each rank": lambda rank: DATASET[rank::WORLD_SIZE],
    "classes for each rank": lambda rank: DATASET[LABELS.bool() == bool(rank)],
}
VALIDATION = {
    "shuffled": REPLICATED["shuffled"],
    "padded distributed sampler": lambda rank: make_loader(
        sampler=DistributedSampler(DATASET, num_replicas=3, rank=rank)
    ),
    "distributed batch sampler": OTHER["distributed batch sampler"],
    "uneven iterable": OTHER["uneven iterable"],
}


def train(data, normalize=False, seed=0, **options):
    torch.manual_seed(0)
    net = fastcnn.CNN(
        IndexRecorder(), normalize=normalize, seed=seed, device="cpu", accelerate=False
    )
    options = {"epochs": 2, "batch_size": BATCH_SIZE, "optimizer": "sgd", "lr": 0.1} | options
    return net, net.fit(data, verbose=False, **options)


def summarize(net, history):
    return {
        "indices": getattr(net.module, "indices", None),
        "weights": net.module.state_dict(),
        "history": history.history,
        "probabilities": net.predict_proba(IMAGES) if net.layers is None else None,
    }


def make_lbfgs(parameters, lr):
    return torch.optim.LBFGS(parameters, lr, max_iter=3, line_search_fn="strong_wolfe")


LBFGS_OPTIONS = {"epochs": 1, "batch_size": EXAMPLE_COUNT, "optimizer": make_lbfgs}


def train_with_class_weights():
    net = make_net(loss=torch.nn.CrossEntropyLoss(torch.tensor([1.0, 5.0, 0.2])))
    return net, net.fit(*make_examples(), verbose=False, **ARRAY_OPTIONS)


def train_segmenter():
    """The ranks differ in their ignored pixels and class weights."""
    images = make_examples()[0]
    masks = torch.where(images[:, 0] > 100, -100, images[:, 1].long() // 100)
    masks[0] = -100
    net = make_net([fastcnn.layers.Conv(3, 1)])
    options = {"class_weight": "balanced", "clip_grad_norm": 0.1, "validation": (images, masks)}
    if importlib.util.find_spec("torchmetrics"):  # A count shows any example that is merged twice.
        scores = importlib.import_module("torchmetrics").StatScores
        options["metrics"] = scores("multiclass", num_classes=3, ignore_index=-100)
    return net, net.fit(images, masks, verbose=False, **ARRAY_OPTIONS | options)


def run_resume_cases(rank, directory):
    """Each rank has a directory of its own, as without a shared file system."""

    def make_shard():
        generator = torch.Generator().manual_seed(rank)
        return make_loader(
            Subset(DATASET, get_uneven_shard(rank)), shuffle=True, generator=generator
        )

    options = {"checkpoint": directory / f"node-{rank}" / "checkpoint", "momentum": 0.9}
    results = {"uninterrupted": summarize(*train(make_shard(), momentum=0.9, epochs=3))}
    train(make_shard(), **options)
    results["resumed"] = summarize(*train(make_shard(), epochs=3, resume=True, **options))
    results["errors"] = []
    for changes in ({}, {"resume": True, "seed": 1}, {"resume": True, "shuffle": False}):
        try:
            train(make_shard(), **options | changes)
        except (FileExistsError, ValueError) as error:
            results["errors"].append(str(error))
    options["checkpoint"] = directory / "node-0" / ("checkpoint" if rank else "absent")
    results["stale"] = summarize(*train(make_shard(), epochs=3, resume=True, **options))
    return results


def main(directory):
    results = {"arrays": summarize(*fit_net(verbose=True, **ARRAY_OPTIONS))}
    rank = dist.get_rank()
    for name, make_data in (REPLICATED | OTHER).items():
        random.seed(rank)
        results[name] = summarize(*train(make_data(rank)))
    for name, make_data in VALIDATION.items():
        net, history = train(DATASET, epochs=1, validation=make_data(rank))
        results["validation", name] = history[0].validation
        if rank == 0 and name != "uneven iterable":  # `evaluate` must not wait for other ranks.
            results["evaluate", name] = net.evaluate(make_data(rank)).score
    results["normalize"] = summarize(*train(OTHER["uneven sampler"](rank), normalize=True))
    results["class weights"] = summarize(*train_with_class_weights())
    results["segmentation"] = summarize(*train_segmenter())
    results["lbfgs"] = summarize(*train(DATASET, **LBFGS_OPTIONS))
    whole_shard = DataLoader(DATASET, EXAMPLE_COUNT, sampler=get_uneven_shard(rank))
    results["uneven batch"] = summarize(*train(whole_shard))
    torch.save(results | run_resume_cases(rank, directory), directory / f"results-{rank}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

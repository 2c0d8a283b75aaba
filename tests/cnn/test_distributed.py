"""`fit` and `evaluate` on two ranks. One torchrun launch on loopback runs all cases."""

import os
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from . import distributed_worker as worker
from .distributed_worker import DATASET, EXAMPLE_COUNT, summarize, train
from .support import fit_net


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    directory = tmp_path_factory.mktemp("distributed")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launcher = f"-m torch.distributed.run --nproc-per-node {worker.WORLD_SIZE}"
    launcher += f" --master-addr 127.0.0.1 --master-port {port}"
    process = subprocess.run(
        [sys.executable, *launcher.split(), "-m", worker.__name__, str(directory)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.returncode == 0, process.stderr
    paths = [directory / f"results-{rank}.pt" for rank in range(worker.WORLD_SIZE)]
    results = [torch.load(path, weights_only=False) for path in paths]
    return SimpleNamespace(results=results, stdout=process.stdout, directory=directory)


def assert_same_model(actual, expected, **tolerances):
    for key in ("weights", "history", "probabilities"):
        torch.testing.assert_close(actual[key], expected[key], **tolerances)


def assert_ranks_match(launch, name, expected):
    first, second = (results[name] for results in launch.results)
    assert_same_model(second, first, rtol=0, atol=0)
    assert_same_model(first, expected, rtol=1e-5, atol=1e-5)


def test_arrays_match_one_process_and_only_rank_0_prints(launch):
    net, history = fit_net(**worker.ARRAY_OPTIONS)
    assert_ranks_match(launch, "arrays", summarize(net, history))
    assert launch.stdout.count("epoch 2/2") == 1 and str(history[-1].train) in launch.stdout


@pytest.mark.parametrize("name", worker.REPLICATED | worker.OTHER)
def test_each_example_is_used_once_per_epoch(launch, name):
    first, second = (results[name] for results in launch.results)
    assert sorted(first["indices"] + second["indices"]) == sorted(2 * [*range(EXAMPLE_COUNT)])
    assert first["indices"] and second["indices"]
    assert_same_model(second, first, rtol=0, atol=0)


@pytest.mark.parametrize("name", worker.REPLICATED)
def test_replicated_data_matches_one_process(launch, name):
    assert_ranks_match(launch, name, summarize(*train(worker.REPLICATED[name](0))))


@pytest.mark.parametrize("name", ["distributed sampler", "distributed batch sampler"])
def test_distributed_sampler_gets_each_epoch(launch, name):
    sampler = torch.utils.data.DistributedSampler(DATASET, worker.WORLD_SIZE, rank=0)
    expected = list(sampler)
    sampler.set_epoch(1)
    assert launch.results[0][name]["indices"] == expected + list(sampler)


def test_uneven_batches_give_the_gradient_of_their_union(launch):
    expected = summarize(*train(DATASET, batch_size=EXAMPLE_COUNT))
    assert_ranks_match(launch, "uneven batch", expected)


def test_class_weights_match_one_process(launch):
    assert_ranks_match(launch, "class weights", summarize(*worker.train_with_class_weights()))


def test_line_search_matches_one_process(launch):
    expected = summarize(*train(DATASET, **worker.LBFGS_OPTIONS))
    assert_ranks_match(launch, "lbfgs", expected)


def test_ranks_share_measured_normalization(launch):
    assert_same_model(*(results["normalize"] for results in launch.results), rtol=0, atol=0)


@pytest.mark.parametrize("name", worker.VALIDATION)
def test_validation_and_evaluate_cover_each_example_once(launch, name):
    net, _ = train(DATASET, epochs=1)
    expected = pytest.approx(net.evaluate(DATASET).score, rel=1e-5)
    assert [results["validation", name] for results in launch.results] == [expected] * 2
    if name != "uneven iterable":
        assert launch.results[0]["evaluate", name] == expected


def test_weighted_segmentation_matches_one_process(launch):
    assert_ranks_match(launch, "segmentation", summarize(*worker.train_segmenter()))


@pytest.mark.parametrize("name", ["resumed", "stale"])
def test_rank_0_decides_whether_to_resume(launch, name):
    for results in launch.results:
        assert_same_model(results[name], results["uninterrupted"], rtol=0, atol=0)
    epoch_count = sum(len(results[name]["indices"]) for results in launch.results) / EXAMPLE_COUNT
    assert epoch_count == (1 if name == "resumed" else 3)
    assert not (launch.directory / "node-1").exists()


def test_every_rank_raises_checkpoint_errors(launch):
    for results in launch.results:
        causes = ["resume=True", "seed is 0, not 1", "shuffle is True, not False"]
        for cause, message in zip(causes, results["errors"], strict=True):
            assert cause in message

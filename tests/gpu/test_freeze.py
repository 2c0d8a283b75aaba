"""A frozen model on a GPU."""

import pytest
import torch

import fastcnn
from tests.capture.test_freeze import Masked, Residual, compute_expected, make_sequential, randomize

pytestmark = pytest.mark.gpu


def assert_close(actual, expected, tolerance):
    assert actual.dtype == expected.dtype
    assert (actual - expected).float().norm() <= tolerance * expected.float().norm()


@pytest.mark.parametrize("uses_autocast", [False, True])
@pytest.mark.parametrize("make_model", [make_sequential, Residual, Masked])
def test_results_match_the_original(make_model, uses_autocast):
    model = randomize(make_model())
    frozen, model = fastcnn.freeze(model).cuda(), model.cuda()
    with torch.autocast("cuda", enabled=uses_autocast):
        for size in (12, 17) * 10:
            x = torch.randn(2, 3, size, size, device="cuda")
            assert_close(frozen(x), compute_expected(model, x), 5e-3)


def test_it_runs_in_a_cuda_graph():
    model = randomize(make_sequential()).cuda()
    frozen, x = fastcnn.freeze(model), torch.randn(2, 3, 12, 12, device="cuda")
    frozen(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = frozen(x)
    x.normal_()
    graph.replay()
    assert_close(y, compute_expected(model, x), 5e-3)

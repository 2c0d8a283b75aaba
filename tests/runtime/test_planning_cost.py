"""Planning happens once for each signature, and its cost is linear in a net's depth."""

import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fastcnn import dispatch, nn
from tests.support.model_pairs import assert_close, make_images
from tests.support.plans import list_called_files


def test_options_from_numpy_are_planned_once():
    net = nn.Sequential(
        nn.Conv2d(3, 4, 3, stride=np.int64(2)),
        nn.Dropout(np.float64(0.5)).eval(),
        nn.AdaptiveAvgPool2d(torch.Size((1, 1))),
    )
    x = make_images()
    assert "fusion.py" not in {path.name for path in list_called_files(lambda: net(x))}


def test_many_layers_of_unknown_geometry_neither_recurse_nor_hold_their_inputs(monkeypatch):
    layers = [torch.nn.Linear(4, 4) for _ in range(600)]
    x, results, linear = make_images(2, 3, 4), [], F.linear
    expected = torch.nn.Sequential(*layers)(x)

    def record_linear(*arguments):
        assert sum(result() is not None for result in results) <= 2
        results.append(weakref.ref(y := linear(*arguments)))
        return y

    monkeypatch.setattr(F, "linear", record_linear)
    with torch.no_grad():
        assert_close(nn.Sequential(*layers)(x), expected)
    assert len(results) == len(layers)


@pytest.mark.parametrize("padding_mode", ["zeros", "reflect"])
def test_planning_is_linear_in_depth(padding_mode):
    def count_calls(depth):
        net = nn.Sequential(*[nn.Conv2d(2, 2, 1, padding_mode=padding_mode)] * depth)

        def run_first_step():
            dispatch.clear()
            net(make_images(2, 2, 3, 3)).sum().backward()

        return len(list_called_files(run_first_step))

    assert count_calls(288) < 3.3 * count_calls(96)


def test_planning_does_not_grow_with_the_batch_size():
    net = nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 2)).requires_grad_(False)
    x = make_images(100_003, 2)

    def run_first_call():
        dispatch.clear()
        return net(x)

    assert len(list_called_files(run_first_call)) < 3000
    assert_close(net(x), torch.nn.Sequential(*net)(x))

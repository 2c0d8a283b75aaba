"""Accelerated models on a GPU, where every conv prefers channels-last."""

import copy

import pytest

import fastcnn
from fastcnn.bench import zoo
from tests.capture.support import make_images
from tests.capture.test_models import assert_as_accurate_as_torch
from tests.support.kernel_harness import use_gpu_flags

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("name", "shape"), [("unet", (4, 3, 16, 16)), ("dqn", (2, 4, 84, 84))])
def test_models(name, shape):
    reference, x = zoo.MODELS[name].build().cuda(), make_images(*shape).cuda()
    with use_gpu_flags(tf32=False):
        assert_as_accurate_as_torch(reference, fastcnn.accelerate(copy.deepcopy(reference)), x)
        report = fastcnn.explain(reference, x)
    assert not report.uncaptured
    assert report.chains[0].layout == "channels-last"

"""Group and layer norms, scales, upsampling, `cat` and 1-D layers in autotuned, replayed plans."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastcnn
from tests.support.replay import run_scenario, train

pytestmark = [pytest.mark.no_launch_threshold, pytest.mark.filterwarnings("error:fastcnn")]


class GatedUNet(nn.Module):
    input_shape = 2, 2, 4, 4

    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(2, 4, 3, padding=1), nn.GroupNorm(2, 4)
        self.gate, self.layer_norm = nn.Conv2d(4, 4, 1), nn.LayerNorm(4)
        self.gamma, self.head = nn.Parameter(torch.randn(4, 1, 1)), nn.Conv2d(8, 3, 1)

    def forward(self, x):
        skip = F.silu(self.norm(self.stem(x)))
        x = F.max_pool2d(skip, 2)
        x = x * self.gate(F.adaptive_avg_pool2d(x, 1)).sigmoid()
        x = self.layer_norm(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2) * self.gamma + x
        return self.head(torch.cat([F.interpolate(x, scale_factor=2.0), skip], 1))


class SequenceNet(nn.Sequential):
    input_shape = 3, 2, 12

    def __init__(self):
        super().__init__(
            *(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.ReLU(), nn.MaxPool1d(2)),
            *(nn.ConvTranspose1d(4, 4, 2), nn.GroupNorm(2, 4), nn.GELU()),
            *(nn.Flatten(), nn.Linear(24, 3)),
        )


@pytest.mark.usefixtures("graphs", "eager_tuning")
@pytest.mark.parametrize("net_type", [GatedUNet, SequenceNet])
def test_training_and_freezing_match_torch(fake, net_type):
    fake.add_kernel("triton/a", 0.5)
    torch.manual_seed(0)
    reference = net_type()

    def run(accelerate, freeze):
        torch.manual_seed(0)
        net = accelerate(copy.deepcopy(reference))
        history = train(net, lambda: torch.randn(net_type.input_shape), step_count=4)
        frozen = freeze(net.eval())
        with torch.no_grad():
            return history, [frozen(torch.randn(net_type.input_shape)) for _ in range(4)]

    actual, counts = run_scenario(lambda: run(fastcnn.accelerate, fastcnn.freeze), is_enabled=True)
    torch.testing.assert_close(actual, run(copy.copy, copy.copy))
    assert counts == {"forward": 4, "backward": 2}

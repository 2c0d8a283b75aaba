"""The training step as a CUDA graph, with a mock capture on the CPU and a real one on a GPU."""

import contextlib
import copy

import pytest
import torch
from torch.optim import lr_scheduler

from fastcnn import networks
from fastcnn.cnn import cuda_graph, optimizers
from fastcnn.data import Augment

from .support import STOCHASTIC_LAYERS, fit_net, have_same_weights, make_examples, make_net


class MockGraphCapture:
    """Like a real CUDA graph, it keeps the settings and tensor addresses from capture time."""

    fault = None
    supports_device = staticmethod(lambda device: True)
    use_side_stream = staticmethod(contextlib.nullcontext)
    get_rng_state = staticmethod(torch.get_rng_state)
    set_rng_state = staticmethod(torch.set_rng_state)

    def __init__(self, device):
        pass

    def capture(self, call):
        if self.fault == "capture error":
            raise RuntimeError("operation not permitted when stream is capturing")
        groups = self.optimizer.param_groups
        recorded, random_state = copy.copy(groups[0]), torch.get_rng_state()
        if self.fault == "constant lr":
            recorded["lr"] = recorded["lr"].clone()
        result = call()

        def replay():
            if self.fault == "constant randomness":
                torch.set_rng_state(random_state)
            current, groups[0] = groups[0], recorded
            for static_tensor, new in zip(result, call(), strict=True):
                static_tensor.copy_(new)
            groups[0] = current

        return replay, result


@pytest.fixture
def mock_capture(monkeypatch):
    resolve_optimizer = optimizers.resolve_optimizer

    def record_optimizer(*arguments, **options):
        MockGraphCapture.optimizer = resolve_optimizer(*arguments, **options)
        return MockGraphCapture.optimizer

    monkeypatch.setattr(cuda_graph, "CudaGraphCapture", MockGraphCapture)
    monkeypatch.setattr(optimizers, "resolve_optimizer", record_optimizer)
    return MockGraphCapture


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cpu":
        request.getfixturevalue("mock_capture")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield request.param


def count_replayed_steps(device, **options):
    """Trains with and without a graph, in epochs of two full batches and a partial one."""
    options = {"epochs": 3, "momentum": 0.9, "augment": Augment(flip=True, rotate=10)} | options
    net, history = fit_net(STOCHASTIC_LAYERS, device, **options)
    eager, expected = fit_net(STOCHASTIC_LAYERS, device, graph=False, **options)
    if device == "cpu":
        assert have_same_weights(net, eager) and history.history == expected.history
    states = net.module.state_dict(), eager.module.state_dict()
    torch.testing.assert_close(*states, rtol=1e-3, atol=1e-4)
    assert history.history["loss"] == pytest.approx(expected.history["loss"], rel=1e-3)
    assert expected.replayed_steps == 0
    return history.replayed_steps


@pytest.mark.parametrize("optimizer", optimizers.CAPTURABLE_NAMES)
@pytest.mark.parametrize("interval", ["epoch", "batch"])
def test_replay_matches_eager_training(device, optimizer, interval):
    if (device, optimizer) == ("cpu", "adamax"):
        pytest.skip("torch has no capturable Adamax on the CPU")
    scheduler_options = {
        "scheduler": lambda o: lr_scheduler.StepLR(o, 1, 0.5),
        "scheduler_interval": interval,
    }
    assert (
        count_replayed_steps(
            device, optimizer=optimizer, validation=make_examples(), **scheduler_options
        )
        == 5
    )


@pytest.mark.parametrize(
    ("change", "steps"),
    [
        (lambda net: net.optimizer.param_groups[0].update(lr=0.05), 5),
        (lambda net: net.optimizer.param_groups[0].update(momentum=0.1), 1),
        (lambda net: net.module[0].requires_grad_(False), 1),
        (lambda net: setattr(net.module[4], "p", 0.6), 1),
        (lambda net: net.module[0].register_forward_hook(lambda _, x, y: -y), 1),
    ],
    ids=["lr", "momentum", "frozen", "dropout", "hook"],
)
def test_change_made_by_a_callback_takes_effect(device, change, steps):
    callbacks = [lambda net, history: change(net)]
    assert count_replayed_steps(device, optimizer="sgd", callbacks=callbacks) == steps


@pytest.mark.parametrize(
    "options",
    [{"optimizer": torch.optim.SGD}, {"augment": lambda x: x * float(torch.rand(()))}],
    ids=["float lr", "custom augment"],
)
def test_uncapturable_options_run_eagerly(device, options):
    assert count_replayed_steps(device, **options) == 0


@pytest.mark.parametrize("fault", ["capture error", "constant lr", "constant randomness"])
def test_faulty_graph_falls_back_without_changing_results(mock_capture, fault, monkeypatch):
    monkeypatch.setattr(mock_capture, "fault", fault)
    with pytest.warns(UserWarning, match="without a CUDA graph"):
        assert count_replayed_steps("cpu") == 0


@pytest.mark.gpu
def test_generator_stream_and_allocator_work_after_a_failed_capture():
    torch.cuda.empty_cache()
    graph_capture = cuda_graph.CudaGraphCapture(torch.device("cuda", 0))
    torch.cuda.manual_seed(1)
    expected = torch.rand(4, device="cuda")
    with pytest.raises(RuntimeError), graph_capture.use_side_stream():
        graph_capture.capture(lambda: torch.rand(1, device="cuda").item())
    torch.cuda.manual_seed(1)
    assert torch.equal(torch.rand(4, device="cuda"), expected)
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    torch.empty(1 << 28, dtype=torch.uint8, device="cuda")
    reserved_bytes = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved_bytes - (1 << 28)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["lenet", "dropout"])
@pytest.mark.parametrize("mixed_precision", [False, True])
def test_real_networks_replay_with_default_settings(name, mixed_precision):
    x, y = torch.randint(256, (600, 28, 28), dtype=torch.uint8), torch.arange(600) % 10
    net = make_net(networks.TUTORIAL[name].list_layers(), input_shape=None, device=None)
    history = net.fit(x, y, epochs=3, batch_size=256, mixed_precision=mixed_precision)
    assert net.device.type == "cuda" and history.replayed_steps == 5
    assert history[-1].train.loss < history[0].train.loss

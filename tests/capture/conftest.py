import pytest

from fastcnn.capture import cache


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that sessions created from now on capture."""
    captured = []

    def fastcnn_recording(graph_module, inputs):
        captured.append(graph_module)
        return cache.fastcnn_backend(graph_module, inputs)

    monkeypatch.setattr(cache.Session.__init__, "__defaults__", (fastcnn_recording,))
    return captured

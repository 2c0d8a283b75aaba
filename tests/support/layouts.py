"""Makes the layout pass treat the CPU as it treats a GPU."""

from fastcnn import dispatch
from fastcnn.graph import layout


def prefer_channels_last(monkeypatch, is_preferred=True):
    monkeypatch.setattr(layout, "has_gpu_backend", lambda device, dtype: is_preferred)
    dispatch.clear()

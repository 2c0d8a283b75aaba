"""Reference implementations in ATen operators, for any device and floating-point dtype.

Each module's `compute_gradients` is differentiable, so all backends use it for `create_graph=True`.
"""

import torch


def get_unavailable_reason() -> str | None:
    return None


def accepts_tensors(device: torch.device, dtype: torch.dtype) -> bool:
    return dtype.is_floating_point

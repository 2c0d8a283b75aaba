"""Layer norm. It differs from group norm only in the values that share a statistic."""

from .group_norm import backward, compute_forward, compute_gradients, forward

__all__ = ["backward", "compute_forward", "compute_gradients", "forward"]

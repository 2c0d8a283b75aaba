"""A convolution with an eval-mode batch norm. The conv's own kernels apply it as they store."""

import functools

from . import conv

forward = functools.partial(conv.forward, norm="folded")

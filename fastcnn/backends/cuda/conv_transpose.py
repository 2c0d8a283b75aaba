"""Transposed convolution, on the conv kernels."""

import functools

from .. import transposed

forward = functools.partial(transposed.forward, "cuda")
backward = functools.partial(transposed.backward, "cuda")

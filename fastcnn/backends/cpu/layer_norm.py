"""Layer norm on the CPU."""

from .affine import list_backward_kernels, list_forward_kernels

forward, backward = list_forward_kernels, list_backward_kernels

"""Triton kernels, installed as `fastcnn.triton_kernels`. Importing a module here imports Triton.

Every kernel takes its tensors, then the batch size, then frozen dataclasses of compile-time
constants: `G` is the problem's geometry and `T` is the tile. A layer therefore compiles once for
all batch sizes, and its divisions are by constants.
"""

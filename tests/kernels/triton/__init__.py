"""Tests the Triton kernels without a GPU: they run in the interpreter, and compile for sm_90."""

"""The real CUDA sources, compiled by g++ and run on the host with a fiber for each thread.

To run a script in which the "cuda" backend takes CPU tensors, from the repository's root:

    python -m tests.kernels.cuda_emulation script.py [arguments]

Put `--sanitizer address` or `--sanitizer thread` before the script to check memory accesses or
races within a block, and `-m pytest ...` in its place to run a module. Builds are incremental, in
build/cuda_emulation. The emulator cannot see races between blocks, and runs no inline PTX.
"""

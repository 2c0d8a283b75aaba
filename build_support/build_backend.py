"""setuptools' build backend, which also asks for NVIDIA's compiler from PyPI where it is needed.

It is a build requirement only, because torch pins another version of the same packages.
"""

import ctypes
import os
import shutil
import sys

from setuptools.build_meta import *  # noqa: F403

# In the driver's encoding, 1000 * major + 10 * minor. PyPI has no complete nvcc before 13.0.
MIN_CUDA_VERSION = 13_000


def get_driver_cuda_version() -> int:
    """The newest CUDA version that the installed driver runs, or 0 without a driver."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value


def get_requires_for_build_wheel(config_settings: object = None) -> list[str]:
    requested = os.environ.get("FASTCNN_BUILD", "")
    if sys.platform != "linux" or shutil.which("nvcc") or (requested and "cuda" not in requested):
        return []
    # A module that is requested on a machine without a driver is for other machines.
    version = get_driver_cuda_version() or (MIN_CUDA_VERSION if requested else 0)
    if version < MIN_CUDA_VERSION:
        return []
    # A newer compiler would write PTX that this driver cannot load.
    limit = f"{version // 1000}.{version % 1000 // 10 + 1}"
    return [f"cuda-toolkit[nvcc,nvvm,crt,cudart,cccl]>=13.0,<{limit}"]


get_requires_for_build_editable = get_requires_for_build_wheel

"""OpenVINO as a baseline for inference on the CPU."""

import importlib
import sys
from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from .onnx_runtime import export_model

NAME = "openvino"


def _import_runtime() -> ModuleType:
    """`import openvino` also imports its converter, which sends telemetry, unless that fails."""
    sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]
    return importlib.import_module("openvino")


def create_session(module: torch.nn.Module, x: Tensor) -> Callable[[Tensor], Tensor]:
    """Exports `module` for `x`, and returns a function that runs it with torch's thread count."""
    core = _import_runtime().Core()
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",  # The default is bfloat16 where the CPU has it.
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
    }
    model = core.compile_model(core.read_model(export_model(module, x)), "CPU", settings)
    infer = model.create_infer_request().infer
    return lambda x: torch.from_numpy(infer([x.numpy()], share_inputs=True)[0])

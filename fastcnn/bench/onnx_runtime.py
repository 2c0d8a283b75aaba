"""ONNX Runtime as a baseline for inference on the CPU."""

import io
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

NAME = "onnxruntime"


def export_model(module: torch.nn.Module, x: Tensor) -> bytes:
    """Returns an ONNX model whose input, "x", has the shape of `x`."""
    model = io.BytesIO()
    # The TorchScript exporter is deprecated, but is much faster than the Dynamo exporter.
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (x,), model, input_names=["x"], dynamo=False)  # type: ignore[arg-type]
    return model.getvalue()


def create_session(module: torch.nn.Module, x: Tensor) -> Callable[[Tensor], Tensor]:
    """Exports `module` for `x`, and returns a function that runs it with torch's thread count."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    run = onnxruntime.InferenceSession(
        export_model(module, x), options, ["CPUExecutionProvider"]
    ).run
    return lambda x: torch.from_numpy(run(None, {"x": x.numpy()})[0])

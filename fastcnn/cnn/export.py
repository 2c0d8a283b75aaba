"""Writes a net and its preprocessing as an ONNX model or a `torch.export` program."""

import copy
import importlib.util
import io
import json
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram

from ..data.names import escape_unprintable
from ..data.preprocessing import Preprocessing
from ..runtime.decompositions import make_decompositions
from .atomic_write import write_atomically
from .contexts import use_mode
from .criterion import Criterion
from .serialization import FilePath, prepare_output_path


class _Pipeline(torch.nn.Module):
    """`predict_proba` of one batch, or a regression's `predict`."""

    def __init__(
        self, module: torch.nn.Module, preprocessing: Preprocessing, criterion: Criterion
    ) -> None:
        super().__init__()
        self.module, self._preprocessing, self._criterion = module, preprocessing, criterion
        self._dtype = next(module.parameters()).dtype

    def preprocess(self, images: Tensor) -> Tensor:
        return self._preprocessing(self._preprocessing.scale_by_dtype(images), self._dtype)

    def forward(self, images: Tensor) -> Tensor:
        criterion, result = self._criterion, self.module(self.preprocess(images))
        outputs = criterion.convert_outputs(result, criterion.returns_probabilities)
        if criterion.classifies:
            return criterion.predict_probabilities(outputs)
        return criterion.predict_values(outputs)


def export_net(
    file: FilePath,
    module: torch.nn.Module,
    preprocessing: Preprocessing,
    criterion: Criterion,
    input_shape: tuple[int, ...],
) -> None:
    suffix = Path(file).suffix.lower()
    if suffix not in (".onnx", ".pt2"):
        raise ValueError(f"the export path must end in .onnx or .pt2: {escape_unprintable(file)}")
    if suffix == ".onnx" and importlib.util.find_spec("onnxscript") is None:
        raise ModuleNotFoundError("an ONNX export needs onnxscript: pip install onnxscript")
    path = prepare_output_path(file)
    if not next(module.parameters()).is_cpu:
        module = copy.deepcopy(module).cpu()
    pipeline = _Pipeline(module, preprocessing, criterion)
    # The tracer would treat a batch size of 1 as a constant.
    dtype = preprocessing.get_input_dtype(is_signal=len(input_shape) == 2)
    example = torch.zeros(2, *input_shape, dtype=dtype)
    decompositions = make_decompositions() | {torch.ops.aten.squeeze.default: _squeeze_static_axes}
    metadata = {"classes": json.dumps(criterion.classes), "task": json.dumps(criterion.task)}
    with use_mode(module, training=False), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # From torch's own use of its pytrees.
        pipeline.preprocess(example)  # Caches real normalization factors, before tracing.
        program = _trace_pipeline(pipeline, example).run_decompositions(decompositions)
        if suffix == ".pt2":
            torch.export.save(program, buffer := io.BytesIO(), extra_files=metadata)
            return write_atomically(path, buffer.getvalue())
        onnx_program: Any = torch.onnx.export(
            program,
            input_names=["images"],
            output_names=["probabilities" if criterion.classifies else "outputs"],
            dynamic_shapes=({0: "batch"},),
            verbose=False,
        )
    onnx_program.model.metadata_props.update(metadata)
    write_atomically(path, onnx_program.model_proto.SerializeToString())


def _squeeze_static_axes(x: Tensor) -> Tensor:
    """Replaces `squeeze()`, which would also remove the batch axis when its size is 1."""
    return x.reshape([size for size in x.shape if not (isinstance(size, int) and size == 1)])


def _trace_pipeline(pipeline: _Pipeline, example: Tensor) -> ExportedProgram:
    """Only the strict tracer keeps `len(x)` symbolic, and only the other runs any Python code."""
    errors = []
    for strict in (False, True):
        try:
            return torch.export.export(
                pipeline, (example,), dynamic_shapes=({0: Dim.DYNAMIC},), strict=strict
            )
        except Exception as error:  # The tracers raise errors of many types.
            errors.append(error)
    cause = str(errors[0]).strip().partition("\n\n")[0]
    raise ValueError(
        f"torch.export cannot trace the module at every batch size: {cause}"
    ) from errors[0]

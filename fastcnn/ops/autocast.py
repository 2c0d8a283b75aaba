"""The autocast policy of ops that torch runs in float32 on a GPU, and as they are on the CPU."""

from collections.abc import Sequence

from ..problems import Tensors, TensorSpec
from ..runtime.op import Op


class Float32OnGpuOp(Op):
    autocast = "float32"

    def cast(self, tensors: Tensors) -> Tensors:
        is_gpu = tensors[0] is not None and tensors[0].device.type == "cuda"
        return super().cast(tensors) if is_gpu else tensors

    def cast_specs(self, specs: Sequence[TensorSpec | None]) -> Sequence[TensorSpec | None]:
        is_gpu = specs[0] is not None and specs[0].device.type == "cuda"
        return super().cast_specs(specs) if is_gpu else specs

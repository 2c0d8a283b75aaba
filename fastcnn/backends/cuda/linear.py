"""Linear layers, in one launch forward and one backward."""

from typing import Any

from ...problems import BackwardConfig, LinearProblem
from .. import Kernel
from . import load_extension, make_struct
from .launch import (
    make_forward_routine,
    make_layer_backward_routine,
    make_native_kernel,
    make_workspace_spec,
)

_TILES = {"cuda/tiled": 0, "cuda/tiled-32": 32, "cuda/tiled-64": 64}


def _list_plans(problem: LinearProblem) -> dict[str, Any]:
    # Offsets within a chunk of 128 rows are 32 bits wide.
    if max(problem.in_features, problem.out_features) >= 2**23 or problem.batch_size >= 2**30:
        return {}
    return {
        name: load_extension().plan_linear(
            problem.device.index or 0,
            make_struct(
                "LinearShape",
                dtype=problem.dtype,
                tf32=problem.tf32,
                relu=problem.relu,
                batch_size=problem.batch_size,
                in_features=problem.in_features,
                out_features=problem.out_features,
                tile=tile,
            ),
        )
        for name, tile in _TILES.items()
    }


def forward(problem: LinearProblem) -> list[Kernel]:
    def make_kernel(name: str, plan: Any) -> Kernel:
        native_kernel = make_native_kernel("linear_forward", problem, plan)
        workspace = make_workspace_spec(problem, plan.forward_workspace_floats)
        return Kernel(name, make_forward_routine(native_kernel, problem, workspace))

    return [make_kernel(name, plan) for name, plan in _list_plans(problem).items()]


def backward(problem: LinearProblem, config: BackwardConfig) -> list[Kernel]:
    def make_kernel(name: str, plan: Any) -> Kernel:
        native_kernel = make_native_kernel("linear_backward", problem, plan)
        float_count = plan.backward_workspace_floats
        return Kernel(
            name, make_layer_backward_routine(native_kernel, problem, config, float_count)
        )

    return [make_kernel(name, plan) for name, plan in _list_plans(problem).items()]

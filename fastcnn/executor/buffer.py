"""The tensors of a program that is being built, and the operations on them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from ..problems import TensorSpec
from .constants import Constant


@dataclass(eq=False, slots=True)
class Buffer:
    """A tensor of a program. Unless it has a `base`, it occupies a slot."""

    spec: TensorSpec
    is_allocated: bool = False  # By the program, which excludes inputs and callbacks' results.
    slack_bytes: int = 0  # See `make_allocator`.
    base: "Buffer | None" = None
    offset: int = 0  # In bytes, within `base`.
    is_strided_output: bool = False  # Of a `Kernel.make_strided`. It must be given a `base`.
    may_be_aliased: bool = False  # As by the result of a callback that has seen it.
    constant: Constant | None = None  # Its value in every run.
    is_folded: bool = False  # It is a constant that the program holds, and not an input.

    def locate(self) -> tuple["Buffer", int]:
        """Returns the buffer that owns the memory, and the byte offset within it."""
        root, offset = self, 0
        while root.base is not None:
            root, offset = root.base, offset + root.offset
        return root, offset


Buffers = tuple[Buffer | None, ...]


class Operation(NamedTuple):
    target: Any  # A native kernel, or a Python callable.
    arguments: Buffers
    results: Buffer | Buffers | None = None
    is_native: bool = False


def make_view(spec: TensorSpec, offset: int, base: Tensor) -> Tensor:
    """Returns the tensor at `offset` bytes into `base`. Autograd does not track it as a view."""
    if offset or base.dtype != spec.dtype:
        start = offset // base.itemsize
        base = base[start : start + spec.nbytes // base.itemsize].view(spec.dtype)
    return base.as_strided(spec.shape, spec.strides).detach()

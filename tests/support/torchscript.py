"""TorchScript, which users of older torch still call. torch 2.16 has it only under these names."""

from torch.jit._script import script
from torch.jit._serialization import load, save
from torch.jit._trace import trace

__all__ = ["load", "save", "script", "trace"]

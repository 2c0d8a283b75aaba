"""Works around a ptxas miscompilation of packed 16-bit integer arithmetic.

LLVM packs two indices into one register when it can prove them small. For sm_90, ptxas 12.8 to 13.0
then merges adds of different constants, and the kernel reads the wrong elements.
"""

import re
from typing import Any

from triton.runtime.cache import get_cache_manager

_PACKED_INSTRUCTION = re.compile(r"\b(\w+\.[su]16)x2\s+(%\w+), (%\w+), (%\w+);")
_UNPACKED_REPLACEMENT = (
    r"{ .reg .b16 a<2>, b<2>; mov.b32 {a0, a1}, \3; mov.b32 {b0, b1}, \4; "
    r"\1 a0, a0, b0; \1 a1, a1, b1; mov.b32 \2, {a0, a1}; }"
)


def get_unpacking_options(compiled: Any) -> dict[str, str]:
    """Launch options that replace each packed instruction of `compiled` by two scalar ones."""
    if "ptx" not in compiled.asm:  # TRITON_STORE_BINARY_ONLY is set.
        return {"ptx_options": "-O1"}  # This level does not merge the adds.
    ptx, count = _PACKED_INSTRUCTION.subn(_UNPACKED_REPLACEMENT, compiled.asm["ptx"])
    if not count:
        return {}
    return {"ir_override": get_cache_manager(compiled.hash).put(ptx, "unpacked.ptx")}

"""Error bounds against float64, derived from each dtype's unit roundoff."""

from typing import NamedTuple

import torch

FLOAT32_NORM_ERROR = 1e-5
FLOAT32_UNIT_ROUNDOFF = 2.0**-24
# For float32 sums in any order. Their error grows like a random walk and stays near one unit
# roundoff of the magnitude. The rest of the factor covers Winograd transforms and a fast exp.
ACCUMULATION_ERROR = 64 * FLOAT32_UNIT_ROUNDOFF
# Tensor cores may truncate each of two operands to 10 bits.
TF32_PRODUCT_ERROR = 2 * 2.0**-10
# A half-precision result may be rounded after the sum, after the bias and after the pool.
HALF_ROUNDING_COUNT = 3
# A norm over fewer elements can be small by chance.
MIN_NUMEL_FOR_NORM = 8


class Bounds(NamedTuple):
    magnitude_rtol: float = 0.0
    value_rtol: float = 0.0

    @classmethod
    def for_dtype(cls, dtype, *, tf32=False, exact_terms=False):
        """With `exact_terms`, every product and partial sum fits the type."""
        if dtype in (torch.float16, torch.bfloat16):
            rounding = HALF_ROUNDING_COUNT * torch.finfo(dtype).eps / 2
            return cls(value_rtol=rounding) if exact_terms else cls(magnitude_rtol=rounding)
        rounds_operands = tf32 and dtype == torch.float32 and not exact_terms
        return cls(magnitude_rtol=TF32_PRODUCT_ERROR if rounds_operands else 0.0)

    def get_element_bound(self, expected, dtype):
        value, magnitude = expected
        # A Winograd tile spreads its error over its elements, hence the RMS term.
        rms_magnitude = magnitude.square().mean().sqrt()
        subnormal = torch.finfo(dtype).tiny * torch.finfo(dtype).eps
        return (
            ACCUMULATION_ERROR * (magnitude + rms_magnitude)
            + self.magnitude_rtol * magnitude
            + self.value_rtol * value.abs().nan_to_num(0, 0, 0) * (magnitude > 0)
            + HALF_ROUNDING_COUNT * subnormal * (magnitude > 0)
        )

    def get_norm_bound(self, expected, dtype):
        value, magnitude = expected
        relative = FLOAT32_NORM_ERROR + self.magnitude_rtol + self.value_rtol
        subnormal = torch.finfo(dtype).tiny * torch.finfo(dtype).eps
        floor = FLOAT32_UNIT_ROUNDOFF * magnitude.norm() + subnormal * value.numel() ** 0.5
        return relative * value.nan_to_num(0, 0, 0).norm() + floor


def assert_no_mismatch(mismatches, message, **tensors):
    if mismatches.any():
        first = tuple(mismatches.nonzero()[0].tolist())
        values = ", ".join(f"{name} {tensor[first].tolist()}" for name, tensor in tensors.items())
        count = f"{int(mismatches.sum())} of {mismatches.numel()} elements"
        raise AssertionError(f"{message} in {count}, first at {first}: {values}")


def assert_within(tensor_name, actual, expected, bounds):
    dtype, actual, value = actual.dtype, actual.cpu().double(), expected.value
    same = (actual == value) | (actual.isnan() & value.isnan())
    error = (actual - value).abs().masked_fill(same, 0)
    tolerance = bounds.get_element_bound(expected, dtype)
    details = {"got": actual, "expected": value, "allowed": tolerance}
    assert_no_mismatch(
        ~(error <= tolerance), f"{tensor_name} is wrong (or unwritten, if NaN)", **details
    )
    if value.numel() >= MIN_NUMEL_FOR_NORM:
        norm, limit = float(error.norm()), float(bounds.get_norm_bound(expected, dtype))
        assert norm <= limit, f"{tensor_name} is off by a norm of {norm:.3g}, above {limit:.3g}"

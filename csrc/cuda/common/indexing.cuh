// Index arithmetic.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace fastcnn {

constexpr int kWarpSize = 32;
constexpr unsigned kFullWarpMask = 0xffffffffu;

template <typename A, typename B>
__host__ __device__ constexpr A ceil_div(A value, B divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename A, typename B>
__host__ __device__ constexpr A round_up(A value, B multiple) {
  return ceil_div(value, multiple) * multiple;
}

inline int next_power_of_two(int value) {
  int power = 1;
  while (power < value) power *= 2;
  return power;
}

// Divides values in [0, 2^31) by a launch-time constant with a multiply-add and a shift, where
// `/` takes some twenty instructions (Granlund and Montgomery, 1994).
struct Divisor {
  struct Result {
    int quotient, remainder;
  };

  Divisor() = default;
  explicit Divisor(int divisor) : value(divisor), shift(0) {
    while ((int64_t{1} << shift) < divisor) ++shift;
    magic = static_cast<uint32_t>((((uint64_t{1} << shift) - divisor) << 32) / divisor + 1);
  }

  __device__ __forceinline__ int divide(int n) const {
    return (__umulhi(n, magic) + static_cast<uint32_t>(n)) >> shift;
  }
  __device__ __forceinline__ Result divmod(int n) const {
    const int quotient = divide(n);
    return {quotient, n - quotient * value};
  }

  int value;
  int shift;
  uint32_t magic;
};

}  // namespace fastcnn

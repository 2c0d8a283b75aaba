// Vectorized exp, expm1 and log, each accurate to 2 ulp on the domain that its comment gives.
#pragma once

#include "runtime/simd.h"

namespace fastcnn::FASTCNN_ISA::vector_math {

// ln 2 as a sum of two parts. The first has few bits, so its product with an exponent is exact.
constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;

constexpr float kMinExpInput = -87.3f;

// Adding 1.5 * 2^23 leaves the nearest integer in the low bits, here with the exponent's bias.
constexpr float kRoundingBias = 12582912.0f + 127;

// exp(x) = power * (1 + r * series), where `power` is a power of two and |r| <= ln(2) / 2.
struct ExpTerms {
  Vec power, r, series;
};

FASTCNN_INLINE ExpTerms expand_exp(Vec x) {
  const Vec clamped = max(splat(kMinExpInput), x);
  const Vec rounded = clamped * 1.44269504f + kRoundingBias;
  const Vec n = rounded - kRoundingBias;
  const Vec r = clamped - n * kLn2High - n * kLn2Low;
  Vec series = splat(1.0f / 5040);
  FASTCNN_UNROLL
  for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f}) {
    series = series * r + term;
  }
  return {(Vec)((UintVec)rounded << 23), r, series};
}

// For x <= 0 or NaN. Results below the smallest normal number are zero.
FASTCNN_INLINE Vec exp(Vec x) {
  const ExpTerms terms = expand_exp(x);
  return select(x < kMinExpInput, Vec{}, (terms.series * terms.r + 1) * terms.power);
}

// exp(x) - 1, for x <= 0 or NaN.
FASTCNN_INLINE Vec expm1(Vec x) {
  const ExpTerms terms = expand_exp(x);
  return terms.series * terms.r * terms.power + (terms.power - 1);
}

// exp(x * factor), for any x. The dependency chain is half as long as that of `exp`, at an error of
// about 3 + |x * factor| ulp, which is what rounding x causes anyway.
FASTCNN_INLINE Vec exp_of_product(Vec x, float factor) {
  // The powers 2^-127 and 2^128 have the bits of zero and of infinity.
  const Vec exponent = min(splat(128), max(splat(-127), x * (factor * 1.44269504f)));
  const Vec rounded = exponent + kRoundingBias;
  const Vec f = exponent - (rounded - kRoundingBias), square = f * f;
  // A minimax polynomial for 2^f on [-1/2, 1/2], by Estrin's scheme.
  const Vec high =
      (0.240222421f + 0.0555073375f * f) + (0.00967151297f + 0.00132647274f * f) * square;
  return ((1 + 0.693146978f * f) + high * square) * (Vec)((UintVec)rounded << 23);
}

// For finite x >= 1 or NaN. With x = m * 2^n and m near 1, log m = 2 atanh((m - 1) / (m + 1)).
FASTCNN_INLINE Vec log(Vec x) {
  constexpr std::uint32_t kRootOfHalf = 0x3f3504f3;
  const UintVec exponent = ((UintVec)x - kRootOfHalf) >> 23;
  const Vec f = (Vec)((UintVec)x - (exponent << 23)) - 1;
  const Vec n = __builtin_convertvector((IntVec)exponent, Vec);
  const Vec t = f / (f + 2), u = t * t;
  const Vec remainder = u * (2.0f / 3 + u * (2.0f / 5 + u * (2.0f / 7 + u * (2.0f / 9))));
  // 2t = f - tf, in which the exact f carries most of the value.
  return select(x == x, n * kLn2High + (f + (n * kLn2Low - t * (f - remainder))), x);
}

}  // namespace fastcnn::FASTCNN_ISA::vector_math

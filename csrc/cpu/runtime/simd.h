// SIMD vectors of the instruction set that the including file is compiled for.
//
// All such code is in `fastcnn::FASTCNN_ISA` and has no dynamic initializers, which would run on
// any processor. The link order in setup.py handles the std:: templates that it instantiates.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#ifdef __SSE2__
#include <immintrin.h>
#endif

#include "runtime/runtime.h"

#define FASTCNN_INLINE inline __attribute__((always_inline))
#define FASTCNN_INLINE_LAMBDA __attribute__((always_inline))
#define FASTCNN_UNROLL _Pragma("GCC unroll 64")

namespace fastcnn::FASTCNN_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using IntVec = std::int32_t __attribute__((vector_size(4 * kLanes)));  // Also comparison results.
using UintVec = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using ByteVec = std::uint8_t __attribute__((vector_size(kLanes)));

// Calls `body(std::integral_constant<int, i>)` for each i below N.
template <int N, class Body>
FASTCNN_INLINE void unroll(const Body& body) {
  [&]<int... I>(std::integer_sequence<int, I...>) FASTCNN_INLINE_LAMBDA {
    (body(std::integral_constant<int, I>{}), ...);
  }(std::make_integer_sequence<int, N>{});
}

// Subtracting zero preserves -0.0, whereas adding zero would not.
FASTCNN_INLINE Vec splat(float value) { return value - Vec{}; }
FASTCNN_INLINE IntVec splat_int(std::int32_t value) { return value + IntVec{}; }

FASTCNN_INLINE IntVec get_lane_indices() {
  static constexpr std::int32_t kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  IntVec indices;
  std::memcpy(&indices, kIndices, sizeof indices);
  return indices;
}

// A mask of the first `count` lanes.
FASTCNN_INLINE IntVec make_prefix_mask(int count) { return get_lane_indices() < count; }

template <class V>
FASTCNN_INLINE V select(IntVec condition, V if_set, V otherwise) {
  return condition ? if_set : otherwise;
}

// Returns `b` if either is NaN, as x86's instruction does. GCC would emit a comparison and a blend.
FASTCNN_INLINE Vec max(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_maskz_max_ps(0xffff, a, b);
#elif defined(__AVX2__)
  return _mm256_max_ps(a, b);
#elif defined(__SSE2__)
  return _mm_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

// Likewise.
FASTCNN_INLINE Vec min(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_maskz_min_ps(0xffff, a, b);
#elif defined(__AVX2__)
  return _mm256_min_ps(a, b);
#elif defined(__SSE2__)
  return _mm_min_ps(a, b);
#else
  return a < b ? a : b;
#endif
}

FASTCNN_INLINE Vec abs(Vec v) { return (Vec)((UintVec)v & 0x7fffffff); }

FASTCNN_INLINE Vec sqrt(Vec v) {
#pragma omp simd
  for (int i = 0; i < kLanes; ++i) v[i] = __builtin_sqrtf(v[i]);
  return v;
}

// Propagates NaN.
FASTCNN_INLINE Vec relu(Vec v) { return max(Vec{}, v); }

// Unaligned loads and stores. Those with a `count`, from 0 to kLanes, access only that many
// elements, and loads zero the other lanes.

FASTCNN_INLINE Vec load(const float* from) {
  Vec v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

FASTCNN_INLINE void store(float* to, Vec v) { std::memcpy(to, &v, sizeof v); }

FASTCNN_INLINE bool is_known_full(int count) {
  return __builtin_constant_p(count) && count == kLanes;
}

FASTCNN_INLINE Vec load(const float* from, int count) {
  if (is_known_full(count)) return load(from);
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps(_bzhi_u32(~0u, count), from);
#elif defined(__AVX2__)
  return _mm256_maskload_ps(from, (__m256i)make_prefix_mask(count));
#else
  if (count == kLanes) return load(from);
  return Vec{count > 0 ? from[0] : 0, count > 1 ? from[1] : 0, count > 2 ? from[2] : 0, 0};
#endif
}

FASTCNN_INLINE void store(float* to, Vec v, int count) {
#if defined(__AVX512F__)
  if (is_known_full(count)) return store(to, v);
  _mm512_mask_storeu_ps(to, _bzhi_u32(~0u, count), v);
#elif defined(__AVX2__)
  // AVX2 has a masked store, but AMD's processors run it slowly.
  if (count == kLanes) return store(to, v);
  __m128 rest = _mm256_castps256_ps128(v);
  if (count & 4) _mm_storeu_ps(to, rest), rest = _mm256_extractf128_ps(v, 1);
  if (count & 2) _mm_storeu_si64(to + (count & 4), (__m128i)rest), rest = _mm_movehl_ps(rest, rest);
  if (count & 1) to[count & 6] = rest[0];
#else
  if (count == kLanes) return store(to, v);
  FASTCNN_UNROLL
  for (int i = 0; i < kLanes - 1; ++i) {
    if (i < count) to[i] = v[i];
  }
#endif
}

// One byte per lane. GCC turns the portable conversions into scalar code on x86.

FASTCNN_INLINE IntVec widen(ByteVec bytes) {
#if defined(__AVX512F__)
  return (IntVec)_mm512_maskz_cvtepu8_epi32(0xffff, (__m128i)bytes);
#elif defined(__AVX2__)
  return (IntVec)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((long long)bytes));
#elif defined(__SSE2__)
  const __m128i zero = _mm_setzero_si128();
  return (IntVec)_mm_unpacklo_epi16(_mm_unpacklo_epi8(_mm_cvtsi32_si128((int)bytes), zero), zero);
#else
  return __builtin_convertvector(bytes, IntVec);
#endif
}

// Each lane must be in [0, 255].
FASTCNN_INLINE ByteVec narrow(IntVec v) {
#if defined(__AVX512F__)
  return (ByteVec)_mm512_maskz_cvtepi32_epi8(0xffff, (__m512i)v);
#elif defined(__AVX2__)
  const __m128i words =
      _mm_packs_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1));
  return (ByteVec)_mm_cvtsi128_si64(_mm_packus_epi16(words, words));
#elif defined(__SSE2__)
  const __m128i words = _mm_packs_epi32((__m128i)v, (__m128i)v);
  return (ByteVec)_mm_cvtsi128_si32(_mm_packus_epi16(words, words));
#else
  return __builtin_convertvector(v, ByteVec);
#endif
}

FASTCNN_INLINE IntVec load_bytes(const std::uint8_t* from) {
  ByteVec bytes;
  std::memcpy(&bytes, from, sizeof bytes);
  return widen(bytes);
}

FASTCNN_INLINE void store_bytes(std::uint8_t* to, IntVec v) {
  const ByteVec bytes = narrow(v);
  std::memcpy(to, &bytes, sizeof bytes);
}

FASTCNN_INLINE IntVec load_bytes(const std::uint8_t* from, int count) {
#if defined(__AVX512F__)
  if (is_known_full(count)) return load_bytes(from);
  return widen((ByteVec)_mm_maskz_loadu_epi8(_bzhi_u32(~0u, count), from));
#else
  if (count == kLanes) return load_bytes(from);
  IntVec v{};
  FASTCNN_UNROLL
  for (int i = 0; i < kLanes - 1; ++i) {
    if (i < count) v[i] = from[i];
  }
  return v;
#endif
}

FASTCNN_INLINE void store_bytes(std::uint8_t* to, IntVec v, int count) {
#if defined(__AVX512F__)
  if (is_known_full(count)) return store_bytes(to, v);
  _mm_mask_storeu_epi8(to, _bzhi_u32(~0u, count), (__m128i)narrow(v));
#else
  if (count == kLanes) return store_bytes(to, v);
  FASTCNN_UNROLL
  for (int i = 0; i < kLanes - 1; ++i) {
    if (i < count) to[i] = static_cast<std::uint8_t>(v[i]);
  }
#endif
}

// Lane i of the result is element `source(i)` of `a` followed by `b`. `source` captures nothing.
template <class V, class Source>
FASTCNN_INLINE V shuffle(V a, V b, Source) {
  return [&]<int... I>(std::integer_sequence<int, I...>) FASTCNN_INLINE_LAMBDA {
#ifdef __clang__
    return __builtin_shufflevector(a, b, Source{}(I)...);
#else
    return __builtin_shuffle(a, b, IntVec{Source{}(I)...});
#endif
  }(std::make_integer_sequence<int, kLanes>{});
}

// The first and the second vector of the sequence a0 b0 a1 b1 ...
template <class V>
FASTCNN_INLINE V interleave_low(V a, V b) {
  return shuffle(a, b, [](int i) { return i / 2 + i % 2 * kLanes; });
}
template <class V>
FASTCNN_INLINE V interleave_high(V a, V b) {
  return shuffle(a, b, [](int i) { return kLanes / 2 + i / 2 + i % 2 * kLanes; });
}

// The even and the odd elements of `a` followed by `b`.
template <class V>
FASTCNN_INLINE V get_even_elements(V a, V b) {
  return shuffle(a, b, [](int i) { return 2 * i; });
}
template <class V>
FASTCNN_INLINE V get_odd_elements(V a, V b) {
  return shuffle(a, b, [](int i) { return 2 * i + 1; });
}

// Up to kLanes pairs of adjacent elements, one pair per lane.
struct Deinterleaved {
  Vec first, second;
};

FASTCNN_INLINE Deinterleaved load_pairs(const float* from, int count) {
  const Vec low = load(from, std::min(2 * count, kLanes));
  const Vec high = load(from + kLanes, std::max(2 * count - kLanes, 0));
  return {get_even_elements(low, high), get_odd_elements(low, high)};
}

FASTCNN_INLINE void store_pairs(float* to, Deinterleaved v, int count) {
  store(to, interleave_low(v.first, v.second), std::min(2 * count, kLanes));
  if (2 * count > kLanes)
    store(to + kLanes, interleave_high(v.first, v.second), 2 * count - kLanes);
}

// Transposes each 4×4 block within its 128 bits, where shuffles are cheapest, then swaps blocks.
template <class V>
FASTCNN_INLINE void transpose(V (&rows)[kLanes]) {
  constexpr auto low = [](int i) { return i / 4 * 4 + i % 4 / 2 + i % 2 * kLanes; };
  constexpr auto high = [](int i) { return i / 4 * 4 + i % 4 / 2 + i % 2 * kLanes + 2; };
  FASTCNN_UNROLL
  for (int r = 0; r < kLanes; r += 4) {
    const V a = shuffle(rows[r], rows[r + 2], low), b = shuffle(rows[r + 1], rows[r + 3], low);
    const V c = shuffle(rows[r], rows[r + 2], high), d = shuffle(rows[r + 1], rows[r + 3], high);
    rows[r] = shuffle(a, b, low);
    rows[r + 1] = shuffle(a, b, high);
    rows[r + 2] = shuffle(c, d, low);
    rows[r + 3] = shuffle(c, d, high);
  }
  unroll<kLanes / 8>([&](auto level) FASTCNN_INLINE_LAMBDA {
    constexpr int kBlock = 4 << level;
    FASTCNN_UNROLL
    for (int r = 0; r < kLanes; ++r) {
      if (r & kBlock) continue;
      const V a = rows[r], b = rows[r | kBlock];
      rows[r] = shuffle(a, b, [](int i) { return i & kBlock ? i - kBlock + kLanes : i; });
      rows[r | kBlock] = shuffle(a, b, [](int i) { return i & kBlock ? i + kLanes : i + kBlock; });
    }
  });
}

// Moves the selected lanes to the front of a vector, in order. The other lanes are unspecified.
class LaneCompressor {
 public:
#if defined(__AVX512F__)
  explicit LaneCompressor(IntVec set) : bits_(_mm512_movepi32_mask((__m512i)set)) {}
  FASTCNN_INLINE Vec compress(Vec v) const { return _mm512_mask_compress_ps(v, bits_, v); }
#else
  explicit LaneCompressor(IntVec set) {
#ifdef __AVX2__
    bits_ = _mm256_movemask_ps((Vec)set);
#else
    bits_ = (set[0] & 1) | (set[1] & 2) | (set[2] & 4) | (set[3] & 8);
#endif
  }

  FASTCNN_INLINE Vec compress(Vec v) const {
    // For each lane mask, the selected lanes' indices, in 4 bits each.
    static constexpr auto kPermutations = [] {
      std::array<std::int32_t, 1 << kLanes> permutations{};
      for (unsigned bits = 1; bits < permutations.size(); ++bits) {
        permutations[bits] = permutations[bits & (bits - 1)] << 4 | __builtin_ctz(bits);
      }
      return permutations;
    }();
    const std::int32_t permutation = kPermutations[bits_];
#ifdef __AVX2__
    return _mm256_permutevar8x32_ps(v, (__m256i)(splat_int(permutation) >> 4 * get_lane_indices()));
#else
    return Vec{v[permutation & 3], v[permutation >> 4 & 3], v[permutation >> 8 & 3],
               v[permutation >> 12 & 3]};
#endif
  }
#endif

  int count() const { return __builtin_popcount(bits_); }

 private:
  unsigned bits_;
};

// A tree reduction over all lanes.
template <int kDistance = kLanes / 2, class Combine>
FASTCNN_INLINE float reduce(Vec v, const Combine& combine) {
  v = combine(v, shuffle(v, v, [](int i) { return i ^ kDistance; }));
  if constexpr (kDistance == 1) {
    return v[0];
  } else {
    return reduce<kDistance / 2>(v, combine);
  }
}

FASTCNN_INLINE float reduce_sum(Vec v) {
  return reduce(v, [](Vec a, Vec b) { return a + b; });
}

// May ignore a NaN.
FASTCNN_INLINE float reduce_max(Vec v) {
  return reduce(v, [](Vec a, Vec b) { return max(a, b); });
}

// Calls `body(offset, count)` for each vector of [0, size). The body is inlined separately for full
// vectors, where `count` is the constant kLanes.
template <class Body>
FASTCNN_INLINE void for_each_vector(Index size, const Body& body) {
  Index offset = 0;
  for (; offset + kLanes <= size; offset += kLanes) body(offset, kLanes);
  if (offset < size) body(offset, static_cast<int>(size - offset));
}

}  // namespace fastcnn::FASTCNN_ISA

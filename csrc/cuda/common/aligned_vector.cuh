// Element types, and aligned vectors of them for vectorized loads and stores.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <tuple>
#include <type_traits>

#include "common/runtime.h"

namespace fastcnn {

// Calls `body` with a value of the element type: [&](auto zero) { using T = decltype(zero); }.
template <typename Body>
void dispatch_dtype(Dtype dtype, Body&& body) {
  switch (dtype) {
    case Dtype::float32:
      return body(float{});
    case Dtype::float16:
      return body(__half{});
    case Dtype::bfloat16:
      return body(__nv_bfloat16{});
  }
}

__device__ __forceinline__ float to_float(float value) { return value; }
__device__ __forceinline__ float to_float(__half value) { return __half2float(value); }
__device__ __forceinline__ float to_float(__nv_bfloat16 value) { return __bfloat162float(value); }

template <typename T>
__device__ __forceinline__ T from_float(float value) {
  return T(value);  // Rounds to the nearest, ties to even.
}

// N consecutive elements, loaded or stored with one instruction per 16 bytes.
template <typename T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) AlignedVector {
  T values[N];
  __device__ __forceinline__ T& operator[](int i) { return values[i]; }
  __device__ __forceinline__ const T& operator[](int i) const { return values[i]; }
};

// The elements in a 16-byte access.
template <typename T>
constexpr int kVectorWidth = 16 / sizeof(T);

template <int N, typename T>
__device__ __forceinline__ AlignedVector<T, N> load(const T* address) {
  return *reinterpret_cast<const AlignedVector<T, N>*>(address);
}

template <int N, typename T>
__device__ __forceinline__ void store(T* address, const AlignedVector<T, N>& vector) {
  *reinterpret_cast<AlignedVector<T, N>*>(address) = vector;
}

template <typename To, typename From, int N>
__device__ __forceinline__ AlignedVector<To, N> convert(const AlignedVector<From, N>& vector) {
  AlignedVector<To, N> result;
#pragma unroll
  for (int i = 0; i < N; ++i) result[i] = from_float<To>(to_float(vector[i]));
  return result;
}

// A null pointer is aligned.
__host__ __device__ inline bool is_aligned(const void* address, size_t bytes = 16) {
  return reinterpret_cast<uintptr_t>(address) % bytes == 0;
}

template <typename To, typename From>
__device__ __forceinline__ To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

template <int N, typename T>
__device__ __forceinline__ AlignedVector<T, N> broadcast(T value) {
  AlignedVector<T, N> vector;
#pragma unroll
  for (int i = 0; i < N; ++i) vector[i] = value;
  return vector;
}

// The integer type that has the size of an AlignedVector<T, N>.
template <typename T, int N, size_t kBytes = N * sizeof(T)>
using Words = std::tuple_element_t<(kBytes > 1) + (kBytes > 2) + (kBytes > 4) + (kBytes > 8),
                                   std::tuple<uint8_t, uint16_t, uint32_t, uint2, uint4>>;

// Returns `value` through an optimization barrier, so that the compiler neither recomputes it at
// each use nor folds it into other expressions.
template <typename T>
__device__ __forceinline__ T make_opaque(T value) {
  if constexpr (sizeof(T) >= 4) {
    auto words = bit_cast<AlignedVector<uint32_t, sizeof(T) / 4>>(value);
#pragma unroll
    for (uint32_t& word : words.values) asm volatile("" : "+r"(word));
    value = bit_cast<T>(words);
  }
  return value;
}

// A single predicated load. `condition ? load() : default_value` would compile to per-element moves
// under a branch, which serializes consecutive loads.
template <int N, typename T>
__device__ __forceinline__ AlignedVector<T, N> load_if(bool condition, const T* address,
                                                       T default_value = {}) {
  using Bits = Words<T, N>;
  // A load into part of a register would also stall, so sub-word vectors get a whole one.
  std::conditional_t<(sizeof(Bits) < 4), uint32_t, Bits> bits =
      bit_cast<Bits>(broadcast<N>(default_value));
  if (condition) bits = *reinterpret_cast<const Bits*>(address);
  if constexpr (sizeof(Bits) < 4) bits = make_opaque(bits);
  return bit_cast<AlignedVector<T, N>>(static_cast<Bits>(bits));
}

// Stores `vector` as integer words, because the compiler does not always merge element stores.
template <int N, typename T>
__device__ __forceinline__ void store_as_words(T* address, const AlignedVector<T, N>& vector) {
  *reinterpret_cast<Words<T, N>*>(address) = bit_cast<Words<T, N>>(vector);
}

}  // namespace fastcnn

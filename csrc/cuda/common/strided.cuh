// Loads and stores of a few strided elements, in tensors of any layout.
#pragma once

#include <type_traits>

#include "common/aligned_vector.cuh"
#include "common/indexing.cuh"

namespace fastcnn {

// Offsets within an image are 32 bits wide, which halves the address arithmetic.
struct Strides {
  int image, channel, row, column;

  static Strides make_dense(int channels, int height, int width, bool channels_last) {
    const int image = channels * height * width;
    if (channels_last) return {image, 1, width * channels, channels};
    return {image, height * width, width, 1};
  }

  template <typename T>
  __device__ __forceinline__ T* get_address(T* tensor, int n, unsigned c, unsigned y,
                                            unsigned x) const {
    // Unsigned, as an offset in the padding may lie far outside the tensor.
    return tensor + (int64_t{n} * image + static_cast<int>(c * channel + y * row + x * column));
  }
};

// Loads min(count, N) elements that are `stride` apart, and zeros the rest. kVectorized requires
// stride 1, an aligned address, and count <= 0 or count >= N.
template <int N, bool kVectorized, typename T>
__device__ __forceinline__ AlignedVector<T, N> load_strided(const T* first, int stride, int count) {
  AlignedVector<T, N> values{};
  if constexpr (kVectorized) {
    if (count > 0) values = load<N>(first);
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i, first += stride) {
      if (i < count) values[i] = *first;
    }
  }
  return values;
}

template <bool kVectorized, int N, typename T>
__device__ __forceinline__ void store_strided(T* first, int stride, int count,
                                              const AlignedVector<T, N>& values) {
  if constexpr (kVectorized) {
    if (count > 0) store(first, values);
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i, first += stride) {
      if (i < count) *first = values[i];
    }
  }
}

template <int N, typename T>
__device__ __forceinline__ bool is_vectorizable(const T* first, int stride, int count) {
  return stride == 1 && count >= N && is_aligned(first, sizeof(T) * N);
}

// As load_strided(), but checks at run time whether the access can be vectorized.
template <int N, typename T>
__device__ __forceinline__ AlignedVector<T, N> load_any_layout(const T* first, int stride,
                                                               int count) {
  return is_vectorizable<N>(first, stride, count) ? load<N>(first)
                                                  : load_strided<N, false>(first, stride, count);
}

template <int N, typename T>
__device__ __forceinline__ void store_any_layout(T* first, int stride, int count,
                                                 const AlignedVector<T, N>& values) {
  is_vectorizable<N>(first, stride, count) ? store(first, values)
                                           : store_strided<false>(first, stride, count, values);
}

// Passes `condition` to `body` as a compile-time constant, which hoists it out of `body`'s loops.
template <typename Body>
__device__ __forceinline__ void dispatch_bool(bool condition, Body&& body) {
  condition ? body(std::true_type{}) : body(std::false_type{});
}

}  // namespace fastcnn

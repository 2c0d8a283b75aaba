// Vectorized copies between global and shared memory, for ranges of any alignment and length.
#pragma once

#include <cuda_pipeline.h>

#include "common/aligned_vector.cuh"
#include "common/indexing.cuh"

namespace fastcnn {

// Splits a range into aligned vectors of N elements, and scalars before and after them.
template <int N>
struct AlignedSplit {
  template <typename T>
  __device__ __forceinline__ AlignedSplit(const T* start, int count) {
    head = min(static_cast<int>(-(reinterpret_cast<uintptr_t>(start) / sizeof(T)) % N), count);
    vector_count = static_cast<unsigned>(count - head) / N;
    scalar_count = count - vector_count * N;
  }
  __device__ __forceinline__ int get_vector_offset(int i) const { return head + i * N; }
  __device__ __forceinline__ int get_scalar_offset(int i) const {
    return i < head ? i : i + vector_count * N;
  }

  int head, vector_count, scalar_count;  // scalar_count <= 2N - 2.
};

// The shared memory for `count` elements at any offset from a 16-byte boundary.
template <typename T>
__host__ __device__ constexpr int get_staging_bytes(int count) {
  return round_up(count * static_cast<int>(sizeof(T)), 16) + 16;
}

// Returns the address in `buffer` that equals `global` modulo 16, as vectorized copies require.
template <typename T>
__device__ __forceinline__ T* match_alignment(unsigned char* buffer, const T* global) {
  return reinterpret_cast<T*>(buffer + reinterpret_cast<uintptr_t>(global) % 16);
}

// Starts a block-wide asynchronous copy of `count` elements, which bypasses registers so that all
// loads are in flight at once. The result is readable after wait_for_shared_copies().
template <typename T>
__device__ __forceinline__ T* copy_to_shared_async(unsigned char* buffer, const T* global,
                                                   int count) {
  T* shared = match_alignment(buffer, global);
  const AlignedSplit<kVectorWidth<T>> split(global, count);
#pragma unroll 1
  for (int i = threadIdx.x; i < split.vector_count; i += blockDim.x) {
    __pipeline_memcpy_async(shared + split.get_vector_offset(i),
                            global + split.get_vector_offset(i), 16);
  }
  // The last warp copies the scalars, because the first warps have more vectors to copy.
  if (const int i = blockDim.x - 1 - threadIdx.x; i < split.scalar_count) {
    const int offset = split.get_scalar_offset(i);
    if constexpr (sizeof(T) >= 4) {
      __pipeline_memcpy_async(shared + offset, global + offset, sizeof(T));
    } else {
      shared[offset] = global[offset];
    }
  }
  return shared;
}

__device__ __forceinline__ void wait_for_shared_copies() {
  __pipeline_commit();
  __pipeline_wait_prior(0);
  __syncthreads();
}

// Block-wide copy of `count` elements. `shared` must come from match_alignment().
template <typename T>
__device__ __forceinline__ void copy_to_global(T* global, const T* shared, int count) {
  const AlignedSplit<kVectorWidth<T>> split(global, count);
#pragma unroll 1
  for (int i = threadIdx.x; i < split.vector_count; i += blockDim.x) {
    *reinterpret_cast<uint4*>(global + split.get_vector_offset(i)) =
        *reinterpret_cast<const uint4*>(shared + split.get_vector_offset(i));
  }
  if (const int i = threadIdx.x; i < split.scalar_count) {
    global[split.get_scalar_offset(i)] = shared[split.get_scalar_offset(i)];
  }
}

}  // namespace fastcnn

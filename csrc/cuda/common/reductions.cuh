// Sums and maxima over the threads of a warp or a block, in a fixed order.
#pragma once

#include <cmath>

#include "common/indexing.cuh"

namespace fastcnn {

struct Sum {
  template <typename T>
  __device__ __forceinline__ T operator()(T a, T b) const {
    return a + b;
  }
};

// Skips NaN.
struct Max {
  __device__ __forceinline__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Reduces each group of `lanes` consecutive lanes (a power of two), and returns the result in all
// of them. The whole warp must call it.
template <typename T, typename Op = Sum>
__device__ __forceinline__ T warp_reduce(T value, Op op = {}, int lanes = kWarpSize) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    if (distance < lanes) value = op(value, __shfl_xor_sync(kFullWarpMask, value, distance));
  }
  return value;
}

// Reduces a one-dimensional block of whole warps in a fixed order, and gives every thread the
// result. The whole block must call it.
template <typename Op = Sum>
static __device__ __forceinline__ float block_reduce(float value, Op op = {}, float identity = 0) {
  __shared__ float warp_results[kWarpSize];
  const unsigned lane = threadIdx.x % kWarpSize;
  value = warp_reduce(value, op);
  __syncthreads();  // An earlier call may still be reading.
  if (lane == 0) warp_results[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return warp_reduce(lane < blockDim.x / kWarpSize ? warp_results[lane] : identity, op);
}

// The threads that cooperate on one reduction: a power of two within a warp, or the whole block.
struct ThreadGroup {
  __device__ __forceinline__ explicit ThreadGroup(const Divisor& size_divisor)
      : size_divisor(size_divisor), size(size_divisor.value) {
    const bool is_block = size > kWarpSize;
    lane = is_block ? threadIdx.x : threadIdx.x & (size - 1);
    index = is_block ? 0 : threadIdx.x >> size_divisor.shift;
    groups_per_block = is_block ? 1 : blockDim.x >> size_divisor.shift;
  }

  // Returns how many of `count` items this thread gets in a round-robin distribution.
  __device__ __forceinline__ int count_thread_items(int count) const {
    return size_divisor.divide(count + size - 1 - lane);
  }

  // Every thread of the block must call it.
  template <typename Op = Sum>
  __device__ __forceinline__ float reduce(float value, Op op = {}, float identity = 0) const {
    if (size == 1) return value;
    return size > kWarpSize ? block_reduce(value, op, identity) : warp_reduce(value, op, size);
  }

  Divisor size_divisor;
  int size, lane, index, groups_per_block;
};

}  // namespace fastcnn

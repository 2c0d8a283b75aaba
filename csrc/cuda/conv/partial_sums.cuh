// Reduces the blocks' partial weight and bias gradients, in a fixed order.
#pragma once

#include "common/strided.cuh"

namespace fastcnn {

// Each partial is [tap][out_channel]. Taps are ordered (row, column, in_channel), then the bias.
struct PartialSums {
  const float* partials;
  void* dweight;
  void* dbias;
  int partial_count;
  int taps;
  Divisor out_channels, in_channels, kernel_columns;
  Strides weight_strides;

  __host__ __device__ int get_sum_count() const { return (taps + 1) * out_channels.value; }
};

// Runs block `block` of `blocks`. `scratch` is shared memory with one float per thread.
template <typename T>
__device__ __forceinline__ void reduce_partials(const PartialSums& params, int block, int blocks,
                                                float* scratch) {
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize,
            warps = blockDim.x / kWarpSize;
  const int sum_count = params.get_sum_count();
  for (int first = block * kWarpSize; first < sum_count; first += blocks * kWarpSize) {
    const int index = first + lane;
    float sum = 0;
    if (index < sum_count) {
#pragma unroll 16
      for (int partial = warp; partial < params.partial_count; partial += warps) {
        sum += params.partials[int64_t{partial} * sum_count + index];
      }
    }
    scratch[threadIdx.x] = sum;
    __syncthreads();
    if (warp == 0 && index < sum_count) {
      for (int other = 1; other < warps; ++other) sum += scratch[other * kWarpSize + lane];
      const auto [tap, out_channel] = params.out_channels.divmod(index);
      if (tap == params.taps) {
        if (params.dbias) static_cast<T*>(params.dbias)[out_channel] = from_float<T>(sum);
      } else if (params.dweight) {
        const auto [position, channel] = params.in_channels.divmod(tap);
        const auto [row, column] = params.kernel_columns.divmod(position);
        *params.weight_strides.get_address(static_cast<T*>(params.dweight), out_channel, channel,
                                           row, column) = from_float<T>(sum);
      }
    }
    __syncthreads();
  }
}

void launch_reduce_partials(LaunchTarget target, Dtype dtype, const PartialSums& params);

}  // namespace fastcnn

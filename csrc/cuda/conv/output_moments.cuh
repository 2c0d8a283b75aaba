// Gathers a batch norm's statistics from the direct convolution's accumulators.
//
// Each thread keeps the moments of one of its channels in shared memory, over all its warp's
// pixels.
#pragma once

#include "common/moments.cuh"
#include "conv/epilogue.cuh"

namespace fastcnn {

// The index among a thread's columns of the one whose moments it keeps.
template <typename Mma>
__device__ __forceinline__ int get_owned_column() {
  return Mma::get_thread_group() * Mma::kColumnsPerLane / 8;
}

// Sums `values` over the thread groups, and returns the sum at get_owned_column(). Each step halves
// the number of values that a thread holds.
template <int N>
__device__ __forceinline__ float reduce_scatter(float (&values)[N]) {
#pragma unroll
  for (int step = 1; step <= 3; ++step) {
    const int distance = kWarpSize >> step, count = N >> step;
    const bool is_upper = threadIdx.x & distance;
#pragma unroll
    for (int i = 0; i < (count > 0 ? count : 1); ++i) {
      const float lower = values[i], upper = values[i + count];
      values[i] = (is_upper ? upper : lower) +
                  __shfl_xor_sync(kFullWarpMask, is_upper ? lower : upper, distance);
    }
  }
  return values[0];
}

// Adds the warp's outputs, as they are stored, to `moments`. Only the first `rows` x `columns` of
// this thread's 2x2 window exist. The whole warp must call it.
template <typename T, typename Mma>
__device__ __forceinline__ void accumulate_moments(Moments& moments, const Mma& mma, int rows,
                                                   int columns) {
  const auto exists = [&](int pixel) { return pixel / 2 < rows && pixel % 2 < columns; };
  const unsigned pixel_mask = __ballot_sync(kFullWarpMask, exists(Mma::get_lane_in_group()));
  if (pixel_mask == 0) return;
  const int pivot_lane = __ffs(pixel_mask) - 1 + Mma::get_lane_in_group();
  float owned_pivot = 0, sums[Mma::kColumnsPerLane] = {}, squares[Mma::kColumnsPerLane] = {};
#pragma unroll
  for (int j = 0; j < Mma::kColumnsPerLane; ++j) {
    const float pivot = __shfl_sync(kFullWarpMask, round_to<T>(mma.accumulator[0][j]), pivot_lane);
    if (j == get_owned_column<Mma>()) owned_pivot = pivot;
#pragma unroll
    for (int pixel = 0; pixel < 4; ++pixel) {
      const float deviation = exists(pixel) ? round_to<T>(mma.accumulator[pixel][j]) - pivot : 0.f;
      sums[j] += deviation;
      squares[j] += deviation * deviation;
    }
  }
  const int count = __popc(pixel_mask);
  const float sum = reduce_scatter(sums), mean = __fdividef(sum, count);
  moments.merge({owned_pivot, mean, reduce_scatter(squares) - sum * mean, count});
}

// Merges the warps' moments in a fixed order, and stores those of the first `channel_count`
// columns. It must follow a block barrier.
template <typename Mma>
__device__ __forceinline__ void store_block_moments(const Moments* thread_moments, Moments* results,
                                                    int channel_count) {
  const int column = Mma::get_column(get_owned_column<Mma>());
  const bool is_duplicate = Mma::get_thread_group() % (8 / Mma::kColumnsPerLane) != 0;
  if (threadIdx.x >= kWarpSize || is_duplicate || column >= channel_count) return;
  Moments total{};
#pragma unroll 1
  for (int i = threadIdx.x; i < blockDim.x; i += kWarpSize) total.merge(thread_moments[i]);
  results[column] = total;
}

}  // namespace fastcnn

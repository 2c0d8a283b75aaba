// The direct convolution's weight and bias gradients: [tap][out_channel], summed over pixels.
#include "conv/direct_params.cuh"

namespace fastcnn {
namespace {

__device__ __forceinline__ int get_tap_offset(const ConvWgradParams& params, int tap) {
  const int position = tap / params.input.channels, channel = tap % params.input.channels;
  const int row = position / params.columns.kernel_size,
            column = position % params.columns.kernel_size;
  return params.input_tile.get_offset(0, row * params.rows.dilation,
                                      column * params.columns.dilation) +
         channel;
}

template <typename Math, int kColumns>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize, kResidentWarps / kMaxWarps)
    conv_wgrad(const __grid_constant__ ConvWgradParams params) {
  using Mma = WarpMma<Math::kTensorCores, kColumns>;
  constexpr int kPitch = get_b_pitch(kColumns), kGroups = kColumns / 4;

  const int k_size = round_up(params.pixels.count, kMmaK);
  float* const gradient = get_dynamic_shared<float>();
  int* const offsets = reinterpret_cast<int*>(gradient + k_size * kPitch);
  float* const input = reinterpret_cast<float*>(offsets + k_size);
  const auto get_k_offset = [&](int k) { return offsets[k]; };

  const int warp = threadIdx.x / kWarpSize, warps = blockDim.x / kWarpSize;
  const int slice = warp / params.tap_warps, slices = warps / params.tap_warps;
  const int first_tap = blockIdx.z * params.tap_warps * kWarpSize,
            first_out_channel = blockIdx.y * kColumns;
  const float* a_rows[4];
#pragma unroll
  for (int row = 0; row < 4; ++row) {
    const int tap =
        first_tap + warp % params.tap_warps * kWarpSize + Mma::get_thread_group() + 8 * row;
    a_rows[row] = input + get_tap_offset(params, min(tap, params.taps - 1));
  }
  for (int i = params.pixels.count * kPitch + threadIdx.x; i < k_size * kPitch; i += blockDim.x) {
    gradient[i] = 0;
  }

  Mma mma;
  AlignedVector<float, 4> bias_sums{};
  sync_grid_dependency();
  for (int tile = blockIdx.x; tile < params.tiling.count; tile += gridDim.x) {
    const Tiling::Coordinates tile_origin = params.tiling.get_origin(tile);
    stage_masked_tile<Math, 4>(params.gradient, params.gradient_tile, tile_origin,
                               first_out_channel, gradient);
    stage_tile<Math, MaskKind::none, 4>(params.input, params.input_tile,
                                        params.get_input_origin(tile_origin), 0, input);
    params.compute_pixel_offsets(params.input_tile, tile_origin, k_size, offsets);
    __syncthreads();
#pragma unroll(Math::kTensorCores ? 2 : 1)
    for (int k = slice * kMmaK; k < k_size; k += slices * kMmaK) {
      mma.accumulate(a_rows, get_k_offset, gradient, kPitch, k);
    }
    for (int k = threadIdx.x / kGroups; k < k_size; k += blockDim.x / kGroups) {
      const auto vector = load<4>(gradient + k * kPitch + threadIdx.x % kGroups * 4);
#pragma unroll
      for (int c = 0; c < 4; ++c) bias_sums[c] += Math::truncate_operand(vector[c]);
    }
    __syncthreads();
  }

  // Each warp stores its 32 taps, and one more row with its partial bias gradient.
  constexpr int kSharedFloats = (kWarpSize + 1) * kPitch;
  float* const shared_floats = get_dynamic_shared<float>();
  mma.store_to_shared(shared_floats + warp * kSharedFloats, kPitch);
#pragma unroll
  for (int distance = kWarpSize / 2; distance >= kGroups; distance /= 2) {
#pragma unroll
    for (int c = 0; c < 4; ++c)
      bias_sums[c] += __shfl_xor_sync(kFullWarpMask, bias_sums[c], distance);
  }
  if (const int lane = threadIdx.x % kWarpSize; lane < kGroups) {
    store(shared_floats + warp * kSharedFloats + kWarpSize * kPitch + 4 * lane, bias_sums);
  }
  __syncthreads();

  const int out_channels = params.gradient.channels, column = threadIdx.x % kColumns;
  if (first_out_channel + column >= out_channels) return;
  float* const partial = params.partials + int64_t{blockIdx.x} * (params.taps + 1) * out_channels +
                         first_out_channel + column;
  const int taps = min(params.tap_warps * kWarpSize, params.taps - first_tap);
  for (int row = threadIdx.x / kColumns; row < taps + (blockIdx.z == 0);
       row += blockDim.x / kColumns) {
    const bool is_bias = row == taps;
    const float* const first_value =
        shared_floats + (is_bias ? kWarpSize : row % kWarpSize) * kPitch + column;
    float sum = 0;
    for (int other_warp = is_bias ? 0 : row / kWarpSize; other_warp < warps;
         other_warp += is_bias ? 1 : params.tap_warps) {
      sum += first_value[other_warp * kSharedFloats];
    }
    partial[(is_bias ? params.taps : first_tap + row) * out_channels] = sum;
  }
}

}  // namespace

void launch_wgrad(LaunchTarget target, const DirectConv::Passes& passes,
                  const ConvWgradParams& params) {
  const LaunchShape& shape = passes.weight_gradient_launch;
  dispatch_arithmetic(passes.dtype, passes.tf32, [&](auto math) {
    dispatch_columns(shape.block_columns, [&](auto columns) {
      launch(conv_wgrad<decltype(math), decltype(columns)::value>, shape.grid,
             shape.warps * kWarpSize, shape.shared_bytes, target, params);
    });
  });
}

}  // namespace fastcnn

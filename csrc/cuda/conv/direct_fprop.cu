// The direct convolution's forward pass and input gradient on float tiles, and its launchers.
#include "conv/fprop_block.cuh"

namespace fastcnn {
namespace {

using Phase = ConvFpropAxis::Phase;

// Fills `shared_weights` as [k][column], and offsets[k] with k's offset in the input tile. Channels
// vary fastest along k, so a thread group reads the input tile without bank conflicts.
template <typename Math, int kColumns>
__device__ __forceinline__ void stage_weights(const ConvFpropParams& params, Phase rows,
                                              Phase columns, float* shared_weights, int* offsets) {
  using T = typename Math::Element;
  const int channels = params.source.channels, positions = rows.taps * columns.taps;
  const int k_size = channels * positions, first_column = blockIdx.y * kColumns;
  const Strides& strides = params.weight_strides;
  for (int item = threadIdx.x; item < round_up(k_size, kMmaK); item += blockDim.x) {
    int k = item, count = 0, offset = 0;
    const T* weight = static_cast<const T*>(params.weight);
    if (item < k_size) {
      // Lanes follow the weight's order in memory.
      const int inner_size = strides.channel == 1 ? channels : positions;
      const int channel = strides.channel == 1 ? item % inner_size : item / inner_size;
      const int position = strides.channel == 1 ? item / inner_size : item % inner_size;
      const int row = position / columns.taps, column = position % columns.taps;
      k = position * channels + channel;
      count = params.output_channels - first_column;
      offset = params.input_tile.get_offset(0, row * params.rows.dilation,
                                            column * params.columns.dilation) +
               channel;
      weight = strides.get_address(weight, first_column, channel,
                                   rows.first_tap + row * params.rows.tap_stride,
                                   columns.first_tap + column * params.columns.tap_stride);
    }
    offsets[k] = offset;
    auto weights = convert<float>(load_strided<kColumns, false>(weight, strides.image, count));
#pragma unroll
    for (int i = 0; i < kColumns; ++i) weights[i] = Math::to_operand(weights[i]);
    store(shared_weights + k * get_b_pitch(kColumns), weights);
  }
}

template <typename Math, int kColumns>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize, kResidentWarps / kMaxWarps)
    conv_fprop(const __grid_constant__ ConvFpropParams params) {
  using T = typename Math::Element;
  using Mma = WarpMma<Math::kTensorCores, kColumns>;
  constexpr int kPitch = get_b_pitch(kColumns);

  float* const biases = get_dynamic_shared<float>();
  float* const shared_weights = biases + kColumns;
  int* const offsets = reinterpret_cast<int*>(shared_weights + params.max_k_size * kPitch);
  float* const shared_input = reinterpret_cast<float*>(offsets + params.max_k_size);

  const FpropBlock block(params, kColumns);
  const int k_size = params.source.channels * block.rows.taps * block.columns.taps;
  const auto get_k_offset = [&](int k) { return offsets[k]; };

  sync_grid_dependency();
  block.initialize<T>(biases, kColumns);
  stage_weights<Math, kColumns>(params, block.rows, block.columns, shared_weights, offsets);

  for (int tile = blockIdx.x; tile < params.tiling.count; tile += gridDim.x) {
    const Tiling::Coordinates tile_origin = params.tiling.get_origin(tile);
    const Tiling::Coordinates origin = block.get_input_origin(tile_origin);
    stage_masked_tile<Math, 2>(params.source, params.input_tile, origin, 0, shared_input);
    const int parity_mask = is_pooled(params.source.epilogue);
    const float* const start =
        shared_input +
        params.input_tile.get_offset(0, origin.row & parity_mask, origin.column & parity_mask);
    __syncthreads();

#pragma unroll 1
    for (int first = threadIdx.x / kWarpSize * 8; first < params.output_tiles.count;
         first += blockDim.x / 4) {
      const Tiling::Coordinates coordinates =
          block.get_window_coordinates(first + Mma::get_thread_group());
      const float* a_rows[4];
      Mma mma;
#pragma unroll
      for (int pixel = 0; pixel < 4; ++pixel) {
        a_rows[pixel] =
            start + params.input_tile.get_offset(
                        coordinates.image, (2 * coordinates.row + pixel / 2) * params.rows.stride,
                        (2 * coordinates.column + pixel % 2) * params.columns.stride);
      }
      int k = 0;
#pragma unroll(Math::kTensorCores ? 2 : 1)
      for (; k + kMmaK <= k_size; k += kMmaK)
        mma.accumulate(a_rows, get_k_offset, shared_weights, kPitch, k);
      if (k < k_size)
        mma.template accumulate<true>(a_rows, get_k_offset, shared_weights, kPitch, k, k_size);
      mma.add_to_rows(biases);
      block.write_windows<T>(tile_origin, first, mma);
    }
    __syncthreads();
  }
  block.finish<T, Mma>();
}

void launch_fprop(LaunchTarget target, const DirectConv::Passes& passes, const LaunchShape& shape,
                  ConvFpropParams& params) {
  const Strides& strides = params.output_strides;
  const bool aligned = is_aligned(params.output) && is_aligned(params.mask);
  const int width = passes.half_tiles ? shape.block_columns / 4 : shape.block_columns == 8 ? 2 : 4;
  params.vectorized_channels =
      aligned && strides.channel == 1 && params.output_channels % width == 0;
  params.vectorized_columns =
      aligned && strides.column == 1 && params.columns.phases[0].output_size % 2 == 0;
  if (passes.half_tiles) return launch_half_fprop(target, passes.dtype, shape, params);
  dispatch_arithmetic(passes.dtype, passes.tf32, [&](auto math) {
    dispatch_columns(shape.block_columns, [&](auto columns) {
      launch(conv_fprop<decltype(math), decltype(columns)::value>, shape.grid,
             shape.warps * kWarpSize, shape.shared_bytes, target, params);
    });
  });
}

ConvFpropParams make_forward_params(const DirectConv& plan, const void* x, const void* weight,
                                    const void* bias, void* y) {
  ConvFpropParams params = plan.passes->forward;
  bind_addresses(params.source, params.input_tile, x, nullptr);
  params.weight = weight;
  params.bias = bias;
  params.output = y;
  return params;
}

}  // namespace

void conv_forward(LaunchTarget target, const DirectConv& plan, const void* x, const void* weight,
                  const void* bias, void* y, uint8_t* mask, void* moments) {
  ConvFpropParams params = make_forward_params(plan, x, weight, bias, y);
  params.mask = mask;
  params.moments = static_cast<Moments*>(moments);
  launch_fprop(target, *plan.passes, plan.passes->forward_launch, params);
}

void conv_bn_inference_forward(LaunchTarget target, const DirectConv& plan,
                               const FoldedNorm& options, const void* x, const void* weight,
                               const void* bias, const void* mean, const void* variance,
                               const void* scale, const void* shift, const void* residual,
                               void* y) {
  ConvFpropParams params = make_forward_params(plan, x, weight, bias, y);
  params.norm = {
      options.eps, options.activation, options.negative_slope, mean, variance, scale, shift,
      residual};
  launch_fprop(target, *plan.passes, plan.passes->forward_launch, params);
}

void conv_backward(LaunchTarget target, const DirectConv& plan, const void* grad,
                   const void* activation_mask, const void* x, const void* weight, void* dx,
                   void* dweight, void* dbias, float* workspace) {
  const DirectConv::Passes& passes = *plan.passes;
  PartialSums reduction = passes.partial_sums;
  if (dweight || dbias) {
    ConvWgradParams params = passes.weight_gradient;
    bind_addresses(params.input, params.input_tile, x, nullptr);
    bind_addresses(params.gradient, params.gradient_tile, grad, activation_mask);
    reduction.partials = params.partials = workspace;
    reduction.dweight = dweight;
    reduction.dbias = dbias;
    passes.half_tiles
        ? launch_half_wgrad(target, passes.dtype, passes.weight_gradient_launch, params)
        : launch_wgrad(target, passes, params);
  }
  if (!dx) return launch_reduce_partials(target, passes.dtype, reduction);
  ConvFpropParams params = passes.input_gradient;
  bind_addresses(params.source, params.input_tile, grad, activation_mask);
  params.weight = weight;
  params.output = dx;
  params.deferred_reduction = reduction;
  launch_fprop(target, passes, passes.input_gradient_launch, params);
}

}  // namespace fastcnn

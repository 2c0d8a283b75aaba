// The direct convolution on float16 and bfloat16 tiles. While a block multiplies one tile, the copy
// of its next tile is in flight. The kernels are empty on Turing, where no plan selects them.
#include "common/shared_copy.cuh"
#include "conv/fprop_block.cuh"

namespace fastcnn {
namespace {

constexpr int kPadding = -1;

// Calls `stage(tile, buffer_index)` one tile ahead of `multiply(tile, buffer_index)`, for each of
// the block's tiles. `prepare()` runs once, while the first tile is in flight.
template <typename Stage, typename Prepare, typename Multiply>
__device__ __forceinline__ void run_pipeline(int tile_count, Stage&& stage, Prepare&& prepare,
                                             Multiply&& multiply) {
  const int step = gridDim.x;
#pragma unroll 1
  for (int tile = blockIdx.x - step, buffer = 1; tile < tile_count; tile += step, buffer ^= 1) {
    if (tile + step < tile_count) stage(tile + step, buffer ^ 1);
    tile < 0 ? prepare() : multiply(tile, buffer);
    wait_for_shared_copies();
  }
}

// Fills `shared_weights` as [column][k], where k is (tap row, tap column, channel).
template <typename Mma, typename T>
__device__ __forceinline__ void stage_weights(const ConvFpropParams& params,
                                              const FpropBlock& block,
                                              HalfVector<T>* shared_weights) {
  constexpr int kWeightsInFlight = 3;  // Vectors that a thread loads at once.
  const HalfWeights& layout = params.half_weights;
  const Strides& strides = params.weight_strides;
  struct Item {
    const T* source;
    int count, offset;  // `offset` is negative if there is no such item.
  };
  const auto get_item = [&](int index) -> Item {
    const auto [outer, middle, inner] = layout.items.get_coordinates(index);
    const auto [vector, position, column] =
        layout.innermost == WeightAxis::vector     ? int3{inner, middle, outer}
        : layout.innermost == WeightAxis::position ? int3{outer, inner, middle}
                                                   : int3{middle, outer, inner};
    const auto [tap_row, tap_column] = layout.max_tap_columns.divmod(position);
    if (index >= layout.items.count || tap_row >= block.rows.taps ||
        tap_column >= block.columns.taps) {
      return {nullptr, 0, -1};
    }
    const int output_channel = block.first_channel + Mma::get_b_column(column);
    const int tap = tap_row * block.columns.taps + tap_column;
    return {
        strides.get_address(static_cast<const T*>(params.weight), output_channel,
                            vector * kHalfWidth,
                            block.rows.first_tap + tap_row * params.rows.tap_stride,
                            block.columns.first_tap + tap_column * params.columns.tap_stride),
        output_channel < params.output_channels ? params.source.channels - vector * kHalfWidth : 0,
        column * layout.pitch + tap * params.half_tile.vectors.value + vector};
  };

  if (layout.is_async) {
#pragma unroll 1
    for (int index = threadIdx.x; index < layout.items.count; index += blockDim.x) {
      if (const Item item = get_item(index); item.offset >= 0)
        copy_vector_async(shared_weights + item.offset, item.source, item.count > 0);
    }
    return;
  }
#pragma unroll 1
  for (int first = threadIdx.x; first < layout.items.count;
       first += kWeightsInFlight * blockDim.x) {
    HalfVector<T> vectors[kWeightsInFlight];
    int offsets[kWeightsInFlight];
#pragma unroll
    for (int i = 0; i < kWeightsInFlight; ++i) {
      const Item item = get_item(first + i * blockDim.x);
      vectors[i] = load_strided<kHalfWidth, false>(item.source, strides.channel, item.count);
      offsets[i] = item.offset;
    }
#pragma unroll
    for (int i = 0; i < kWeightsInFlight; ++i) {
      if (offsets[i] >= 0) store_as_words(shared_weights[offsets[i]].values, vectors[i]);
    }
  }
}

// Sets offsets[2 * v + c] to the offset in the input tile of K's vector v, for column c of a
// window. A vector that pads K gets kPadding.
__device__ __forceinline__ void compute_tap_offsets(const ConvFpropParams& params,
                                                    const FpropBlock& block, int vector_count,
                                                    int* offsets) {
  const HalfTile& tile = params.half_tile;
#pragma unroll 1
  for (int i = threadIdx.x; i < 2 * round_up(vector_count, 2); i += blockDim.x) {
    const auto [tap, vector] = tile.vectors.divmod(i / 2);
    const int row = tap / block.columns.taps, column = tap % block.columns.taps;
    const int offset =
        tile.get_offset(0, row * params.rows.dilation,
                        column * params.columns.dilation + i % 2 * params.columns.stride);
    offsets[i] = i / 2 < vector_count ? offset + vector : kPadding;
  }
}

template <typename T, int kColumns>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize, kResidentWarps / kMaxWarps)
    conv_half_fprop(const __grid_constant__ ConvFpropParams params) {
  if constexpr (Arithmetic<T, true>::kHasHalfTiles) {
    using Mma = HalfWarpMma<kColumns, kColumns / 4>;
    const HalfTile& input_tile = params.half_tile;
    const int weight_pitch = params.half_weights.pitch;
    float* const biases = get_dynamic_shared<float>();
    int* const offsets = reinterpret_cast<int*>(biases + kColumns);
    auto* const weights = reinterpret_cast<HalfVector<T>*>(offsets + params.max_k_size / 4);
    auto* const inputs = weights + kColumns * weight_pitch;

    const FpropBlock block(params, kColumns);
    const int vector_count = block.rows.taps * block.columns.taps * input_tile.vectors.value;

    const auto stage = [&](int tile, int buffer) {
      stage_half_tile<true>(params.source, input_tile,
                            block.get_input_origin(params.tiling.get_origin(tile)), 0,
                            inputs + buffer * input_tile.size);
    };
    const auto prepare = [&] {
      stage_weights<Mma>(params, block, weights);
      if (threadIdx.x < kColumns) weights[threadIdx.x * weight_pitch + vector_count] = {};
      block.initialize<T>(biases, kColumns);
      compute_tap_offsets(params, block, vector_count, offsets);
    };
    const auto multiply = [&](int tile, int buffer) {
      const MatrixLane lane = MatrixLane::get_for_a();
      const int row_stride = params.rows.stride * input_tile.row_pitch;
#pragma unroll 1
      for (int first = threadIdx.x / kWarpSize * 8; first < params.output_tiles.count;
           first += blockDim.x / 4) {
        const Tiling::Coordinates window = block.get_window_coordinates(first + lane.row);
        const HalfVector<T>* const top =
            inputs + buffer * input_tile.size + window.column * input_tile.pixel_pitch +
            input_tile.get_offset(window.image, 2 * window.row * params.rows.stride, 0);
        const HalfVector<T>* b =
            weights + MatrixLane::get_for_b().get_offset<false>(0, 0, weight_pitch);
        const int* offset = offsets + 2 * lane.k_half + lane.outer_half;
        Mma mma;
#pragma unroll 2
        for (int i = 0; i < vector_count; i += 2, offset += 4, b += 2) {
          // Pad A with the weights' zeros too, because 0 * infinity is NaN.
          const auto get_a = [&](const HalfVector<T>* row) {
            return *offset == kPadding ? weights + vector_count : row + *offset;
          };
          mma.template accumulate<false, false>(get_a(top), get_a(top + row_stride), b,
                                                16 * weight_pitch);
        }
        mma.add_to_rows(biases);
        block.write_windows<T>(params.tiling.get_origin(tile), first, mma);
      }
    };
    sync_grid_dependency();
    run_pipeline(params.tiling.count, stage, prepare, multiply);
    block.finish<T, Mma>();
  }
}

// M counts vectors of input channels by tap. The rows after the last tap read a vector of ones,
// which makes the first of them the bias gradient.
template <typename T, int kColumns>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize, kResidentWarps / kMaxWarps)
    conv_half_wgrad(const __grid_constant__ ConvWgradParams params) {
  if constexpr (Arithmetic<T, true>::kHasHalfTiles) {
    constexpr int kGradientPitch = get_half_pitch(kColumns / kHalfWidth);
    constexpr int kWarpVectors = kWarpSize / kHalfWidth;
    const HalfTile& input_tile = params.half_input_tile;
    const int k_size = round_up(params.pixels.count, kHalfMmaK);
    auto* const ones = get_dynamic_shared<HalfVector<T>>();
    auto* const inputs = ones + 1;
    auto* const gradients = inputs + 2 * input_tile.size;
    int* const offsets = reinterpret_cast<int*>(gradients + 2 * k_size * kGradientPitch);

    const int warp = threadIdx.x / kWarpSize, warps = blockDim.x / kWarpSize;
    const int slice = warp / params.tap_warps, slices = warps / params.tap_warps;
    const int first_vector = blockIdx.z * params.tap_warps * kWarpVectors,
              first_out_channel = blockIdx.y * kColumns;
    const int vector_count =
        params.rows.kernel_size * params.columns.kernel_size * input_tile.vectors.value;
    const MatrixLane lane = MatrixLane::get_for_a();
    int tap_offsets[2], is_tap[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int index =
          first_vector + warp % params.tap_warps * kWarpVectors + 2 * half + lane.outer_half;
      const auto [tap, vector] = input_tile.vectors.divmod(min(index, vector_count - 1));
      const int row = tap / params.columns.kernel_size, column = tap % params.columns.kernel_size;
      is_tap[half] = index < vector_count;
      tap_offsets[half] = is_tap[half]
                              ? vector + input_tile.get_offset(0, row * params.rows.dilation,
                                                               column * params.columns.dilation)
                              : ones - inputs;
    }

    const auto stage = [&](int tile, int buffer) {
      const Tiling::Coordinates origin = params.tiling.get_origin(tile);
      stage_half_tile<false>(params.input, input_tile, params.get_input_origin(origin), 0,
                             inputs + buffer * input_tile.size);
      stage_half_tile<true>(params.gradient, params.half_gradient_tile, origin, first_out_channel,
                            gradients + buffer * k_size * kGradientPitch);
      params.compute_pixel_offsets(input_tile, origin, k_size, offsets + buffer * k_size);
    };
    const auto prepare = [&] {
      if (threadIdx.x < kHalfWidth) (*ones)[threadIdx.x] = from_float<T>(1);
#pragma unroll 1
      for (int i = params.pixels.count * kGradientPitch + threadIdx.x; i < k_size * kGradientPitch;
           i += blockDim.x) {
        gradients[i] = gradients[k_size * kGradientPitch + i] = {};
      }
    };
    HalfWarpMma<kColumns> mma;
    const auto multiply = [&](int, int buffer) {
      const int* const lane_offsets = offsets + buffer * k_size + 8 * lane.k_half + lane.row;
      const HalfVector<T>* const b =
          gradients + MatrixLane::get_for_b().get_offset<true>(0, buffer * k_size, kGradientPitch);
#pragma unroll 2
      for (int k = slice * kHalfMmaK; k < k_size; k += slices * kHalfMmaK) {
        const int pixel_offset = buffer * input_tile.size + lane_offsets[k];
        mma.template accumulate<true, true>(inputs + (tap_offsets[0] + is_tap[0] * pixel_offset),
                                            inputs + (tap_offsets[1] + is_tap[1] * pixel_offset),
                                            b + k * kGradientPitch, 16 / kHalfWidth);
      }
    };
    sync_grid_dependency();
    run_pipeline(params.tiling.count, stage, prepare, multiply);

    constexpr int kPitch = get_b_pitch(kColumns);
    float* const sums = get_dynamic_shared<float>();
    mma.store_to_shared(sums + warp * kWarpSize * kPitch, kPitch);
    __syncthreads();

    const int out_channels = params.gradient.channels, in_channels = params.input.channels;
    const int column = threadIdx.x % (kColumns / 4) * 4, slice_rows = params.tap_warps * kWarpSize;
    float* const partial = params.partials +
                           int64_t{blockIdx.x} * (params.taps + 1) * out_channels +
                           first_out_channel + column;
#pragma unroll 1
    for (int row = threadIdx.x / (kColumns / 4); row < slice_rows;
         row += blockDim.x / (kColumns / 4)) {
      const auto [tap, vector] = input_tile.vectors.divmod(first_vector + row / kHalfWidth);
      const int channel = vector * kHalfWidth + row % kHalfWidth;
      const int index = tap * in_channels + channel;
      if (channel >= in_channels || index > params.taps) continue;
      AlignedVector<float, 4> total{};
#pragma unroll 1
      for (int other_row = row; other_row < blockDim.x; other_row += slice_rows) {
        const auto values = load<4>(sums + other_row * kPitch + column);
#pragma unroll
        for (int i = 0; i < 4; ++i) total[i] += values[i];
      }
      store_any_layout(partial + index * out_channels, 1, out_channels - first_out_channel - column,
                       total);
    }
  }
}

template <typename Body>
void dispatch_half_kernel(Dtype dtype, int columns, Body&& body) {
  const auto dispatch_width = [&](auto zero) {
    columns == 16 ? body(zero, std::integral_constant<int, 16>{})
                  : body(zero, std::integral_constant<int, 32>{});
  };
  dtype == Dtype::float16 ? dispatch_width(__half{}) : dispatch_width(__nv_bfloat16{});
}

}  // namespace

void launch_half_fprop(LaunchTarget target, Dtype dtype, const LaunchShape& shape,
                       ConvFpropParams& params) {
  params.half_tile.is_async = can_copy_async(params.source);
  params.half_weights.is_async = params.weight_strides.channel == 1 &&
                                 params.source.channels % kHalfWidth == 0 &&
                                 is_aligned(params.weight);
  dispatch_half_kernel(dtype, shape.block_columns, [&](auto zero, auto columns) {
    launch(conv_half_fprop<decltype(zero), decltype(columns)::value>, shape.grid,
           shape.warps * kWarpSize, shape.shared_bytes, target, params);
  });
}

void launch_half_wgrad(LaunchTarget target, Dtype dtype, const LaunchShape& shape,
                       ConvWgradParams& params) {
  params.half_input_tile.is_async = can_copy_async(params.input);
  params.half_gradient_tile.is_async = can_copy_async(params.gradient);
  dispatch_half_kernel(dtype, shape.block_columns, [&](auto zero, auto columns) {
    launch(conv_half_wgrad<decltype(zero), decltype(columns)::value>, shape.grid,
           shape.warps * kWarpSize, shape.shared_bytes, target, params);
  });
}

}  // namespace fastcnn

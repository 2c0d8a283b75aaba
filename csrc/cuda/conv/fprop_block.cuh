// What the direct convolution's fprop kernels share: a block's geometry, and the epilogues.
//
// A thread group's four rows of the GEMM are a 2x2 window of outputs, so each thread applies the
// bias, ReLU and pool in its own registers.
#pragma once

#include "conv/direct_params.cuh"
#include "conv/output_moments.cuh"

namespace fastcnn {

// A 2x2 window of outputs. `rows` and `columns` are what remains of the output from there.
struct Window {
  int image, channel, row, column;
  int rows, columns;
};

// Stores this thread's channels of one pixel. `pixel` points at the first of them.
template <typename Mma, bool kVectorized, typename T>
__device__ __forceinline__ void store_channels(T* pixel, int stride, int count,
                                               const T (&values)[Mma::kColumnsPerLane]) {
#pragma unroll
  for (int lane_column = 0; lane_column < Mma::kColumnsPerLane; lane_column += Mma::kVectorWidthN) {
    const int channel = Mma::get_column(lane_column, 0);
    AlignedVector<T, Mma::kVectorWidthN> vector;
#pragma unroll
    for (int j = 0; j < Mma::kVectorWidthN; ++j) vector[j] = values[lane_column + j];
    store_strided<kVectorized>(pixel + channel * (kVectorized ? 1 : stride), stride,
                               count - channel, vector);
  }
}

template <typename T, typename Mma>
__device__ __forceinline__ void write_pooled(const ConvFpropParams& params, Window window,
                                             const Mma& mma) {
  if (window.rows < 2 || window.columns < 2) return;
  T values[Mma::kColumnsPerLane];
  uint8_t masks[Mma::kColumnsPerLane];
  dispatch_bool(params.epilogue == Epilogue::max, [&](auto is_max) {
#pragma unroll
    for (int j = 0; j < Mma::kColumnsPerLane; ++j) {
      float pixels[4];
#pragma unroll
      for (int pixel = 0; pixel < 4; ++pixel)
        pixels[pixel] = round_to<T>(mma.accumulator[pixel][j]);
      const PoolResult pooled =
          is_max ? relu_max_pool(pixels) : relu_sum_pool(params.epilogue, pixels);
      values[j] = from_float<T>(pooled.value);
      masks[j] = pooled.mask;
    }
  });
  const auto write = [&](auto vectorized, auto* tensor, const auto& results) {
    const Strides& strides = params.output_strides;
    store_channels<Mma, vectorized>(strides.get_address(tensor, window.image, window.channel,
                                                        window.row / 2, window.column / 2),
                                    strides.channel, params.output_channels - window.channel,
                                    results);
  };
  dispatch_bool(params.vectorized_channels, [&](auto vectorized) {
    write(vectorized, static_cast<T*>(params.output), values);
    if (params.mask) write(vectorized, params.mask, masks);
  });
}

template <typename T, typename Mma>
__device__ __forceinline__ void write_pixels(const ConvFpropParams& params, Window window,
                                             T* output, const Mma& mma) {
  T values[4][Mma::kColumnsPerLane];
  const float lower_bound = params.epilogue == Epilogue::relu ? 0 : -INFINITY;
#pragma unroll
  for (int pixel = 0; pixel < 4; ++pixel) {
#pragma unroll
    for (int j = 0; j < Mma::kColumnsPerLane; ++j) {
      const float sum = mma.accumulator[pixel][j];
      values[pixel][j] = from_float<T>(sum <= lower_bound ? lower_bound : sum);
    }
  }
  const Strides& strides = params.output_strides;
  const int count = params.output_channels - window.channel;
  output = strides.get_address(output, window.image, window.channel, window.row, window.column);
  if (params.vectorized_columns) {
    if (window.columns <= 0) return;
#pragma unroll
    for (int j = 0; j < Mma::kColumnsPerLane; ++j) {
      const int channel = Mma::get_column(j, 0);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const AlignedVector<T, 2> pair{{values[2 * row][j], values[2 * row + 1][j]}};
        if (channel < count && row < window.rows)
          store(output + (channel * strides.channel + row * strides.row), pair);
      }
    }
    return;
  }
  dispatch_bool(params.vectorized_channels, [&](auto vectorized) {
#pragma unroll
    for (int pixel = 0; pixel < 4; ++pixel) {
      if (pixel / 2 >= window.rows || pixel % 2 >= window.columns) continue;
      store_channels<Mma, vectorized>(
          output + (pixel / 2 * strides.row + pixel % 2 * strides.column), strides.channel, count,
          values[pixel]);
    }
  });
}

template <typename T, typename Mma>
__device__ __forceinline__ void apply_batch_norm(const ConvFpropParams& params, Window window,
                                                 Mma& mma) {
  const FoldedNorm& norm = params.norm;
#pragma unroll
  for (int j = 0; j < Mma::kColumnsPerLane; ++j) {
    const int channel = window.channel + Mma::get_column(j, 0);
    if (channel >= params.output_channels) break;
    const auto get_channel_value = [&](const void* values, float default_value) {
      return values ? to_float(static_cast<const T*>(values)[channel]) : default_value;
    };
    const float mean = get_channel_value(norm.mean, 0), shift = get_channel_value(norm.shift, 0);
    const float scale =
        get_channel_value(norm.scale, 1) / sqrtf(get_channel_value(norm.variance, 1) + norm.eps);
#pragma unroll
    for (int pixel = 0; pixel < 4; ++pixel) {
      float& value = mma.accumulator[pixel][j];
      value = (value - mean) * scale + shift;
      if (norm.residual && pixel / 2 < window.rows && pixel % 2 < window.columns) {
        value += to_float(*params.output_strides.get_address(
            static_cast<const T*>(norm.residual), window.image, channel, window.row + pixel / 2,
            window.column + pixel % 2));
      }
    }
  }
  // Rotating the rows keeps register indices constant without four copies of every activation.
#pragma unroll 1
  for (int pixel = 0; pixel < 4; ++pixel) {
    AlignedVector<float, Mma::kColumnsPerLane> values;
#pragma unroll
    for (int j = 0; j < Mma::kColumnsPerLane; ++j) values[j] = mma.accumulator[0][j];
    ActivationFunction{norm.activation, norm.negative_slope}.apply(values);
#pragma unroll
    for (int j = 0; j < Mma::kColumnsPerLane; ++j) {
#pragma unroll
      for (int row = 0; row < 3; ++row) mma.accumulator[row][j] = mma.accumulator[row + 1][j];
      mma.accumulator[3][j] = values[j];
    }
  }
}

// One block's output channels and phase.
struct FpropBlock {
  __device__ __forceinline__ FpropBlock(const ConvFpropParams& params, int block_columns)
      : params(params),
        first_channel(blockIdx.y * block_columns),
        rows(params.rows.phases[blockIdx.z / params.columns.phase_count]),
        columns(params.columns.phases[blockIdx.z % params.columns.phase_count]) {}

  __device__ __forceinline__ Tiling::Coordinates get_input_origin(
      Tiling::Coordinates tile_origin) const {
    return {tile_origin.image, tile_origin.row * params.rows.stride + rows.origin,
            tile_origin.column * params.columns.stride + columns.origin};
  }

  // Within a tile, in windows. An index past the end maps to the last window.
  __device__ __forceinline__ Tiling::Coordinates get_window_coordinates(int index) const {
    return params.output_tiles.get_coordinates(min(index, params.output_tiles.count - 1));
  }

  __device__ __forceinline__ Moments* get_thread_moments() const {
    return reinterpret_cast<Moments*>(get_dynamic_shared<char>() + params.moments_offset);
  }

  // Loads the biases and clears the moments.
  template <typename T>
  __device__ __forceinline__ void initialize(float* biases, int block_columns) const {
    if (params.moments) get_thread_moments()[threadIdx.x] = {};
    // The last warp loads the bias, because it has the fewest weights to load.
    if (const int i = blockDim.x - 1 - threadIdx.x; i < block_columns) {
      const bool exists = params.bias && first_channel + i < params.output_channels;
      biases[i] = exists ? to_float(static_cast<const T*>(params.bias)[first_channel + i]) : 0.f;
    }
  }

  // Runs the epilogue on a tile's eight windows from `first` on. The whole warp must call it.
  template <typename T, typename Mma>
  __device__ __forceinline__ void write_windows(Tiling::Coordinates tile_origin, int first,
                                                Mma& mma) const {
    const int index = first + Mma::get_thread_group();
    const Tiling::Coordinates coordinates = get_window_coordinates(index);
    Window window{tile_origin.image + coordinates.image, first_channel + Mma::get_column(0),
                  tile_origin.row + 2 * coordinates.row,
                  tile_origin.column + 2 * coordinates.column};
    window.rows = rows.output_size - window.row;
    window.columns = columns.output_size - window.column;
    const bool exists = index < params.output_tiles.count && window.image < params.source.images;
    if (params.moments) {
      accumulate_moments<T>(get_thread_moments()[threadIdx.x], mma, exists ? window.rows : 0,
                            window.columns);
    }
    if (!exists) return;
    if (is_pooled(params.epilogue)) return write_pooled<T>(params, window, mma);
    if (params.norm.mean) apply_batch_norm<T>(params, window, mma);
    write_pixels<T>(params, window,
                    static_cast<T*>(params.output) + rows.output_offset + columns.output_offset,
                    mma);
  }

  // Stores the moments, or runs the deferred reduction. It must follow a block barrier.
  template <typename T, typename Mma>
  __device__ __forceinline__ void finish() const {
    if (params.moments) {
      store_block_moments<Mma>(get_thread_moments(),
                               params.moments + blockIdx.x * params.output_channels + first_channel,
                               params.output_channels - first_channel);
    } else if (params.deferred_reduction.partials) {
      // The last blocks have the fewest tiles.
      const int blocks = gridDim.x * gridDim.y * gridDim.z;
      const int block = (blockIdx.x * gridDim.y + blockIdx.y) * gridDim.z + blockIdx.z;
      reduce_partials<T>(params.deferred_reduction, blocks - 1 - block, blocks,
                         get_dynamic_shared<float>());
    }
  }

  const ConvFpropParams& params;
  int first_channel;
  const ConvFpropAxis::Phase &rows, &columns;
};

}  // namespace fastcnn

// A thread owns kLanes channels and computes row tiles of kRowTileWidth consecutive pixels, which
// reuse input columns in registers. A block's row tiles are stacked vertically, to reuse rows in
// L1.
#include <algorithm>

#include "common/activation.cuh"
#include "common/launch.cuh"
#include "conv/depthwise.h"
#include "conv/partial_sums.cuh"

namespace fastcnn {
namespace {

constexpr int kThreads = 256;
constexpr int kLanes = 4;
constexpr int kRowTileWidth = 4;
constexpr int kMaxTileVectors = 32;
constexpr int kBlocksPerMultiprocessor = 8, kWgradBlocksPerMultiprocessor = 2;

using Floats = AlignedVector<float, kLanes>;

// blockIdx.y selects a tile of channels, and blockIdx.x strides over the row tiles.
struct RowTiling {
  int channels;
  Divisor tile_vectors;     // Vectors of kLanes channels in one tile.
  int row_tiles_per_block;  // Per iteration.
  Divisor height, row_tiles_per_row;
  int row_tile_count;
  dim3 grid;
};

RowTiling make_tiling(int device, const ConvShape& shape, int height, int width,
                      int blocks_per_multiprocessor, int grid_z = 1) {
  const int vector_count = shape.in_channels / kLanes,
            tiles = ceil_div(vector_count, kMaxTileVectors);
  const int tile_vectors = ceil_div(vector_count, tiles),
            row_tiles_per_block = kThreads / tile_vectors;
  const int row_tiles_per_row = ceil_div(width, kRowTileWidth),
            row_tile_count = shape.batch_size * height * row_tiles_per_row;
  const int max_blocks =
      std::max(blocks_per_multiprocessor * get_multiprocessor_count(device) / (tiles * grid_z), 1);
  const int steps = ceil_div(row_tile_count, row_tiles_per_block);
  const dim3 grid(ceil_div(steps, ceil_div(steps, max_blocks)), tiles, grid_z);
  return {shape.in_channels,
          Divisor(tile_vectors),
          row_tiles_per_block,
          Divisor(height),
          Divisor(row_tiles_per_row),
          row_tile_count,
          grid};
}

struct ThreadIndex {
  __device__ __forceinline__ explicit ThreadIndex(const RowTiling& tiling) {
    const auto index = tiling.tile_vectors.divmod(threadIdx.x);
    vector_index = index.remainder;
    slot = index.quotient;
    tile_channel = blockIdx.y * tiling.tile_vectors.value * kLanes;
    channel = tile_channel + vector_index * kLanes;
    is_active = slot < tiling.row_tiles_per_block && channel < tiling.channels;
  }

  // Calls visit(image, row, first_column) for each of this thread's row tiles.
  template <typename Visit>
  __device__ __forceinline__ void for_each_row_tile(const RowTiling& tiling, Visit visit) const {
    if (!is_active) return;
#pragma unroll 1
    for (int row_tile = blockIdx.x * tiling.row_tiles_per_block + slot;
         row_tile < tiling.row_tile_count; row_tile += gridDim.x * tiling.row_tiles_per_block) {
      const auto by_row = tiling.height.divmod(row_tile);
      const auto by_image = tiling.row_tiles_per_row.divmod(by_row.quotient);
      visit(by_image.quotient, by_row.remainder, by_image.remainder * kRowTileWidth);
    }
  }

  int vector_index, slot, tile_channel, channel;
  bool is_active;
};

template <typename T>
struct Images {
  T* data;
  int height, width, channels;

  __device__ __forceinline__ T* get_address(int image, int row, int column, int channel) const {
    return data + ((int64_t{image} * height + row) * width + column) * channels + channel;
  }

  __device__ __forceinline__ bool has_column(int column) const {
    return static_cast<unsigned>(column) < static_cast<unsigned>(width);
  }

  // Loads kCount pixels of a row. Those outside the image are zero.
  template <int kCount>
  __device__ __forceinline__ void load_row(
      AlignedVector<std::remove_const_t<T>, kLanes> (&pixels)[kCount], int image, int row,
      int column, int channel) const {
    const bool has_row = static_cast<unsigned>(row) < static_cast<unsigned>(height);
    const T* first = get_address(image, row, column, channel);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      pixels[i] = load_if<kLanes>(has_row && has_column(column + i), first + i * channels);
    }
  }
};

__device__ __forceinline__ void multiply_add(Floats& accumulator, const Floats& a,
                                             const Floats& b) {
#pragma unroll
  for (int i = 0; i < kLanes; ++i) accumulator[i] = fmaf(a[i], b[i], accumulator[i]);
}

template <typename T>
struct ConvParams {
  Images<const T> source;
  Images<T> result;
  const T *weight, *bias;
  int row_padding, column_padding;
  bool relu;
};

// The forward pass or, with kTransposed, the input gradient.
template <typename T, int kSize, int kStride, bool kTransposed>
__global__ void __launch_bounds__(kThreads, 2)
    depthwise_conv(const __grid_constant__ RowTiling tiling,
                   const __grid_constant__ ConvParams<T> params) {
  // A row tile reads kColumns source columns, of which kHalo precede its own first column.
  constexpr int kHalo = kTransposed ? (kSize - 1) / kStride : 0;
  constexpr int kColumns = kTransposed ? kHalo + (kRowTileWidth - 1) / kStride + 1
                                       : (kRowTileWidth - 1) * kStride + kSize;
  constexpr int kRowStep = kTransposed ? kStride : 1, kTaps = kSize * kSize;
  const ThreadIndex thread(tiling);
  const int tile_channels = tiling.tile_vectors.value * kLanes;
  float* const weights = get_dynamic_shared<float>();  // [tap][channel]
  sync_grid_dependency();
  const int weight_count = min(tile_channels, tiling.channels - thread.tile_channel) * kTaps;
#pragma unroll 4
  for (int i = threadIdx.x; i < weight_count; i += kThreads) {
    weights[i % kTaps * tile_channels + i / kTaps] =
        to_float(params.weight[thread.tile_channel * kTaps + i]);
  }
  Floats bias{};
  if (params.bias && thread.is_active) {
#pragma unroll
    for (int i = 0; i < kLanes; ++i) bias[i] = to_float(params.bias[thread.channel + i]);
  }
  __syncthreads();

  thread.for_each_row_tile(tiling, [&](int image, int row, int column) {
    // Start at a column that tap 0 maps to, so that tap indices are compile-time constants.
    if constexpr (kTransposed) column -= params.column_padding % kStride;
    const int source_column = kTransposed ? (column + params.column_padding) / kStride - kHalo
                                          : column * kStride - params.column_padding;
    const int first_tap_row = kTransposed ? (row + params.row_padding) % kStride : 0;
    const int first_source_row =
        kTransposed ? (row + params.row_padding) / kStride : row * kStride - params.row_padding;
    Floats accumulators[kRowTileWidth];
#pragma unroll
    for (Floats& accumulator : accumulators) accumulator = bias;
#pragma unroll(kSize == 3 ? 3 : 1)
    for (int step = 0; step < ceil_div(kSize, kRowStep); ++step) {
      const int tap_row = first_tap_row + step * kRowStep;
      if (kRowStep > 1 && tap_row >= kSize) break;
      AlignedVector<T, kLanes> pixels[kColumns];
      params.source.load_row(pixels, image, first_source_row + (kTransposed ? -step : step),
                             source_column, thread.channel);
#pragma unroll
      for (int tap = 0; tap < kSize; ++tap) {
        const Floats weight = load<kLanes>(weights + (tap_row * kSize + tap) * tile_channels +
                                           thread.vector_index * kLanes);
#pragma unroll
        for (int i = 0; i < kRowTileWidth; ++i) {
          if (kTransposed && (i - tap) % kStride != 0) continue;
          const int source = kTransposed ? kHalo + (i - tap) / kStride : i * kStride + tap;
          multiply_add(accumulators[i], convert<float>(pixels[source]), weight);
        }
      }
    }
    T* const first = params.result.get_address(image, row, column, thread.channel);
#pragma unroll
    for (int i = 0; i < kRowTileWidth; ++i) {
      if (!kTransposed && params.relu) ActivationFunction{Activation::relu}.apply(accumulators[i]);
      if (params.result.has_column(column + i)) {
        store_as_words(first + i * tiling.channels, convert<T>(accumulators[i]));
      }
    }
  });
}

// Returns the rows of taps that one thread accumulates. blockIdx.z selects the group of rows.
__host__ __device__ constexpr int get_tap_row_count(int size) { return size == 3 ? 3 : 1; }

template <typename T>
struct WgradParams {
  Images<const T> grad, x;
  float* partials;  // As PartialSums::partials, with one partial per blockIdx.x.
  int row_padding, column_padding;
};

template <typename T, int kSize, int kStride>
__global__ void __launch_bounds__(kThreads, 2)
    depthwise_wgrad(const __grid_constant__ RowTiling tiling,
                    const __grid_constant__ WgradParams<T> params) {
  constexpr int kTapRows = get_tap_row_count(kSize);
  const ThreadIndex thread(tiling);
  const int first_tap_row = blockIdx.z * kTapRows;
  Floats accumulators[kTapRows][kSize] = {};
  sync_grid_dependency();
  thread.for_each_row_tile(tiling, [&](int image, int row, int column) {
    AlignedVector<T, kLanes> grads[kRowTileWidth];
    params.grad.load_row(grads, image, row, column, thread.channel);
#pragma unroll
    for (int tap_row = 0; tap_row < kTapRows; ++tap_row) {
      AlignedVector<T, kLanes> pixels[(kRowTileWidth - 1) * kStride + kSize];
      params.x.load_row(pixels, image, row * kStride + first_tap_row + tap_row - params.row_padding,
                        column * kStride - params.column_padding, thread.channel);
#pragma unroll
      for (int i = 0; i < kRowTileWidth; ++i) {
        // Past the last output the gradient is zero, but 0 * inf would corrupt dweight.
        if (i > 0 && !params.grad.has_column(column + i)) continue;
#pragma unroll
        for (int tap = 0; tap < kSize; ++tap) {
          multiply_add(accumulators[tap_row][tap], convert<float>(pixels[i * kStride + tap]),
                       convert<float>(grads[i]));
        }
      }
    }
  });

  float* const scratch = get_dynamic_shared<float>();  // [tap][slot][channel]
  const int tile_channels = tiling.tile_vectors.value * kLanes;
  float* const partial =
      params.partials + int64_t{blockIdx.x} * (kSize * kSize + 1) * tiling.channels;
#pragma unroll
  for (int tap_row = 0; tap_row < kTapRows; ++tap_row) {
    if (tap_row > 0) __syncthreads();
#pragma unroll
    for (int tap = 0; tap < kSize; ++tap) {
      store(scratch + (tap * kThreads + threadIdx.x) * kLanes, accumulators[tap_row][tap]);
    }
    __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.x; i < kSize * tile_channels; i += kThreads) {
      const int tap = tiling.tile_vectors.divide(i / kLanes), channel = i - tap * tile_channels;
      if (thread.tile_channel + channel >= tiling.channels) continue;
      float sum = 0;
#pragma unroll 4
      for (int slot = 0; slot < tiling.row_tiles_per_block; ++slot) {
        sum += scratch[tap * kThreads * kLanes + slot * tile_channels + channel];
      }
      const int tap_index = (first_tap_row + tap_row) * kSize + tap;
      partial[tap_index * tiling.channels + thread.tile_channel + channel] = sum;
    }
  }
}

// Calls body(zero, size, stride) with the element type, and the window as constants.
template <typename Body>
void dispatch_depthwise(const ConvShape& shape, Body&& body) {
  dispatch_dtype(shape.dtype, [&](auto zero) {
    const auto with_size = [&](auto size) {
      shape.rows.stride == 1 ? body(zero, size, std::integral_constant<int, 1>{})
                             : body(zero, size, std::integral_constant<int, 2>{});
    };
    if (shape.rows.kernel_size == 3) return with_size(std::integral_constant<int, 3>{});
    if (shape.rows.kernel_size == 5) return with_size(std::integral_constant<int, 5>{});
    with_size(std::integral_constant<int, 7>{});
  });
}

template <typename T, typename Void>
Images<T> make_input(const ConvShape& shape, Void* data) {
  return {static_cast<T*>(data), shape.rows.input_size, shape.columns.input_size,
          shape.in_channels};
}

template <typename T, typename Void>
Images<T> make_output(const ConvShape& shape, Void* data) {
  return {static_cast<T*>(data), shape.rows.output_size, shape.columns.output_size,
          shape.in_channels};
}

template <int kSize, int kStride, bool kTransposed, typename T>
void launch_conv(LaunchTarget target, const ConvShape& shape, const ConvParams<T>& params) {
  const int width = params.result.width + (kTransposed ? params.column_padding % kStride : 0);
  const RowTiling tiling =
      make_tiling(target.device, shape, params.result.height, width, kBlocksPerMultiprocessor);
  launch(depthwise_conv<T, kSize, kStride, kTransposed>, tiling.grid, kThreads,
         kSize * kSize * tiling.tile_vectors.value * sizeof(Floats), target, tiling, params);
}

RowTiling make_wgrad_tiling(int device, const ConvShape& shape) {
  const int size = shape.rows.kernel_size;
  return make_tiling(device, shape, shape.rows.output_size, shape.columns.output_size,
                     kWgradBlocksPerMultiprocessor, size / get_tap_row_count(size));
}

}  // namespace

void depthwise_forward(LaunchTarget target, const ConvShape& shape, const void* x,
                       const void* weight, const void* bias, void* y) {
  dispatch_depthwise(shape, [&](auto zero, auto size, auto stride) {
    using T = decltype(zero);
    launch_conv<decltype(size)::value, decltype(stride)::value, false>(
        target, shape,
        ConvParams<T>{make_input<const T>(shape, x), make_output<T>(shape, y),
                      static_cast<const T*>(weight), static_cast<const T*>(bias),
                      shape.rows.padding, shape.columns.padding, shape.epilogue == Epilogue::relu});
  });
}

int64_t get_depthwise_workspace_floats(int device, const ConvShape& shape) {
  const int64_t partial_count = make_wgrad_tiling(device, shape).grid.x;
  return partial_count * (shape.rows.kernel_size * shape.rows.kernel_size + 1) * shape.in_channels;
}

void depthwise_backward(LaunchTarget target, const ConvShape& shape, const void* grad,
                        const void* x, const void* weight, void* dx, void* dweight,
                        float* workspace) {
  dispatch_depthwise(shape, [&](auto zero, auto size, auto stride) {
    using T = decltype(zero);
    constexpr int kSize = decltype(size)::value, kStride = decltype(stride)::value;
    const auto gradient = make_output<const T>(shape, grad);
    if (dx) {
      launch_conv<kSize, kStride, true>(
          target, shape,
          ConvParams<T>{gradient, make_input<T>(shape, dx), static_cast<const T*>(weight), nullptr,
                        shape.rows.padding, shape.columns.padding, false});
    }
    if (!dweight) return;
    const RowTiling tiling = make_wgrad_tiling(target.device, shape);
    launch(depthwise_wgrad<T, kSize, kStride>, tiling.grid, kThreads,
           kSize * kThreads * sizeof(Floats), target, tiling,
           WgradParams<T>{gradient, make_input<const T>(shape, x), workspace, shape.rows.padding,
                          shape.columns.padding});
    launch_reduce_partials(target, shape.dtype,
                           {workspace, dweight, nullptr, static_cast<int>(tiling.grid.x),
                            kSize * kSize, Divisor(shape.in_channels), Divisor(1), Divisor(kSize),
                            Strides::make_dense(1, kSize, kSize, false)});
  });
}

}  // namespace fastcnn

// The bias, ReLU and pool in one pass over cuDNN's output, and their backward pass.
#include <algorithm>

#include "common/launch.cuh"
#include "conv/input_tile.cuh"
#include "conv/partial_sums.cuh"

namespace fastcnn {
namespace {

constexpr int kThreads = 256;
constexpr int kInFlight = 4;  // Pixels that a thread loads at once.

// A thread owns four channels and iterates over output elements, so its bias stays in registers.
struct EpilogueParams {
  SourceTensor output;  // The geometry after the pool, of the output or its gradient.
  Strides conv_strides;
  int conv_height, conv_width;
  int groups_per_block;  // A power of two.
  Box box;               // The elements of the images of one blockIdx.z.
  int images_per_box;

  __device__ __forceinline__ int get_channel() const {
    return 4 * (blockIdx.y * groups_per_block + threadIdx.x % groups_per_block);
  }
  __device__ __forceinline__ int get_lane_count() const { return kThreads / groups_per_block; }
  __device__ __forceinline__ int get_lane() const { return threadIdx.x / groups_per_block; }

  // An index past the end maps to an out-of-range image.
  __device__ __forceinline__ Tiling::Coordinates get_coordinates(int index) const {
    Tiling::Coordinates position = box.get_coordinates(index);
    position.image =
        index < box.count ? position.image + blockIdx.z * images_per_box : output.images;
    return position;
  }
};

template <typename T, bool kPooled>
__global__ void __launch_bounds__(kThreads)
    epilogue_forward(const __grid_constant__ EpilogueParams params, const T* conv_output,
                     const T* bias, T* y, uint8_t* mask) {
  constexpr int kPixels = kPooled ? 4 : 1, kElements = kInFlight / kPixels, kSpan = kPooled ? 2 : 1;
  sync_grid_dependency();
  const int channel = params.get_channel(), count = params.output.channels - channel;
  if (count <= 0) return;
  const auto biases =
      convert<float>(load_strided<4, false>(bias ? bias + channel : bias, 1, bias ? count : 0));
  const Strides& strides = params.output.mask_strides;

  for (int first = blockIdx.x * params.get_lane_count() * kElements + params.get_lane();
       first < params.box.count; first += gridDim.x * params.get_lane_count() * kElements) {
    AlignedVector<T, 4> pixels[kElements][kPixels];
    Tiling::Coordinates positions[kElements];
#pragma unroll
    for (int i = 0; i < kElements; ++i) {
      const Tiling::Coordinates position = positions[i] =
          params.get_coordinates(first + i * params.get_lane_count());
#pragma unroll
      for (int p = 0; p < kPixels; ++p) {
        pixels[i][p] = load_any_layout<4>(
            params.conv_strides.get_address(conv_output, position.image, channel,
                                            position.row * kSpan + p / 2,
                                            position.column * kSpan + p % 2),
            params.conv_strides.channel, position.image < params.output.images ? count : 0);
      }
    }
#pragma unroll
    for (int i = 0; i < kElements; ++i) {
      if (positions[i].image >= params.output.images) break;
      AlignedVector<T, 4> results;
      AlignedVector<uint8_t, 4> masks;
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        float window[kPixels];
#pragma unroll
        for (int p = 0; p < kPixels; ++p)
          window[p] = round_to<T>(to_float(pixels[i][p][c]) + biases[c]);
        if constexpr (kPooled) {
          const PoolResult pooled = params.output.epilogue == Epilogue::max
                                        ? relu_max_pool(window)
                                        : relu_sum_pool(params.output.epilogue, window);
          results[c] = from_float<T>(pooled.value);
          masks[c] = pooled.mask;
        } else {
          results[c] =
              from_float<T>(params.output.epilogue == Epilogue::relu ? relu(window[0]) : window[0]);
        }
      }
      const Tiling::Coordinates position = positions[i];
      store_any_layout(
          strides.get_address(y, position.image, channel, position.row, position.column),
          strides.channel, count, results);
      if (kPooled && mask)
        store_any_layout(
            strides.get_address(mask, position.image, channel, position.row, position.column),
            strides.channel, count, masks);
    }
  }
}

template <typename T, MaskKind kMaskKind>
__global__ void __launch_bounds__(kThreads)
    epilogue_backward(const __grid_constant__ EpilogueParams params, T* conv_grad,
                      float* bias_partials) {
  using Element = MaskedVector<T, kMaskKind, 4>;
  constexpr int kSpan = Element::kSpan, kElements = kInFlight / kSpan;
  sync_grid_dependency();
  const int channel = params.get_channel(), count = params.output.channels - channel;
  AlignedVector<float, 4> sums{};

  for (int first = blockIdx.x * params.get_lane_count() * kElements + params.get_lane();
       first < params.box.count; first += gridDim.x * params.get_lane_count() * kElements) {
    Element elements[kElements];
    Tiling::Coordinates positions[kElements];
#pragma unroll
    for (int i = 0; i < kElements; ++i) {
      const Tiling::Coordinates position = positions[i] =
          params.get_coordinates(first + i * params.get_lane_count());
      const SourceTensor& source = params.output;
      const bool inside = position.image < source.images && position.row < source.height &&
                          position.column < source.width;
      const auto load_channels = [&](const auto* tensor, const Strides& strides) {
        return load_any_layout<4>(
            strides.get_address(tensor, position.image, channel, position.row, position.column),
            strides.channel, inside ? count : 0);
      };
      elements[i].values = load_channels(static_cast<const T*>(source.values), source.strides);
      if constexpr (kMaskKind != MaskKind::none) {
        elements[i].activation_masks =
            load_channels(static_cast<const typename Element::MaskElement*>(source.activation_mask),
                          source.mask_strides);
      }
    }
#pragma unroll
    for (int i = 0; i < kElements; ++i) {
#pragma unroll
      for (int p = 0; p < kSpan * kSpan; ++p) {
        AlignedVector<float, 4> vector;
#pragma unroll
        for (int c = 0; c < 4; ++c) {
          const bool is_active = elements[i].get_active_bits(params.output.epilogue, c) >> p & 1;
          vector[c] = is_active ? elements[i].get_value(params.output.epilogue, c) : 0.f;
          sums[c] += vector[c];
        }
        const int row = positions[i].row * kSpan + p / 2,
                  column = positions[i].column * kSpan + p % 2;
        if (conv_grad && positions[i].image < params.output.images && row < params.conv_height &&
            column < params.conv_width) {
          store_any_layout(
              params.conv_strides.get_address(conv_grad, positions[i].image, channel, row, column),
              params.conv_strides.channel, count, convert<T>(vector));
        }
      }
    }
  }
  if (!bias_partials) return;

  __shared__ AlignedVector<float, 4> thread_sums[kThreads];
  for (int half = kThreads / 2; half >= params.groups_per_block; half /= 2) {
    if (threadIdx.x >= half && threadIdx.x < 2 * half) thread_sums[threadIdx.x] = sums;
    __syncthreads();
    if (threadIdx.x < half) {
#pragma unroll
      for (int c = 0; c < 4; ++c) sums[c] += thread_sums[threadIdx.x + half][c];
    }
  }
  if (params.get_lane() == 0) {
    const int64_t partial = blockIdx.z * gridDim.x + blockIdx.x;
    store_any_layout(bias_partials + partial * params.output.channels + channel, 1, count, sums);
  }
}

struct EpiloguePlan {
  EpilogueParams params;
  dim3 grid;
};

EpiloguePlan plan_epilogue(int device, const ConvShape& shape, bool backward) {
  const bool is_conv_channels_last = shape.input_channels_last || shape.weight_channels_last;
  const bool is_output_channels_last =
      backward ? shape.grad_channels_last : shape.output_channels_last;
  const int height = shape.rows.output_size, width = shape.columns.output_size;
  EpilogueParams params{
      make_gradient_source(shape),
      Strides::make_dense(shape.out_channels, height, width, is_conv_channels_last), height, width,
      1};

  // Channels-last tensors coalesce best with more lanes along the channels.
  const int groups = ceil_div(shape.out_channels, 4);
  const int max_groups = is_conv_channels_last && is_output_channels_last   ? 64
                         : is_conv_channels_last || is_output_channels_last ? 4
                                                                            : 1;
  while (params.groups_per_block < std::min(groups, max_groups)) params.groups_per_block *= 2;

  // Backward also visits an odd last row and column, which the pool dropped, to zero them.
  const int span = is_pooled(shape.epilogue) ? 2 : 1;
  const int rows = backward ? ceil_div(height, span) : params.output.height;
  const int columns = backward ? ceil_div(width, span) : params.output.width;
  params.images_per_box = std::clamp((1 << 30) / (rows * columns), 1, shape.batch_size);
  params.box = Box(params.images_per_box, rows, columns);

  dim3 grid(1, ceil_div(groups, params.groups_per_block),
            ceil_div(shape.batch_size, params.images_per_box));
  const int required_blocks =
      ceil_div(params.box.count, kThreads / params.groups_per_block * (span == 2 ? 1 : kInFlight));
  const int max_blocks = ceil_div((backward ? 4 : 16) * get_multiprocessor_count(device),
                                  static_cast<int>(grid.y * grid.z));
  grid.x = std::min(required_blocks, max_blocks);
  return {params, grid};
}

}  // namespace

void conv_epilogue_forward(LaunchTarget target, const ConvShape& shape, const void* conv_output,
                           const void* bias, void* y, uint8_t* mask) {
  const EpiloguePlan plan = plan_epilogue(target.device, shape, false);
  dispatch_dtype(shape.dtype, [&](auto zero) {
    using T = decltype(zero);
    launch(is_pooled(shape.epilogue) ? epilogue_forward<T, true> : epilogue_forward<T, false>,
           plan.grid, kThreads, 0, target, plan.params, static_cast<const T*>(conv_output),
           static_cast<const T*>(bias), static_cast<T*>(y), mask);
  });
}

int64_t get_conv_epilogue_workspace_floats(int device, const ConvShape& shape) {
  const dim3 grid = plan_epilogue(device, shape, true).grid;
  return int64_t{grid.x} * grid.z * shape.out_channels;
}

void conv_epilogue_backward(LaunchTarget target, const ConvShape& shape, const void* grad,
                            const void* activation_mask, void* conv_grad, void* dbias,
                            float* workspace) {
  EpiloguePlan plan = plan_epilogue(target.device, shape, true);
  plan.params.output.values = grad;
  plan.params.output.activation_mask = activation_mask;
  dispatch_dtype(shape.dtype, [&](auto zero) {
    using T = decltype(zero);
    const auto kernel = is_pooled(shape.epilogue) ? epilogue_backward<T, MaskKind::pool_mask>
                        : shape.epilogue == Epilogue::relu
                            ? epilogue_backward<T, MaskKind::relu_output>
                            : epilogue_backward<T, MaskKind::none>;
    launch(kernel, plan.grid, kThreads, 0, target, plan.params, static_cast<T*>(conv_grad),
           workspace);
  });
  if (!dbias) return;
  const int partial_count = plan.grid.x * plan.grid.z;
  launch_reduce_partials(
      target, shape.dtype,
      {workspace, nullptr, dbias, partial_count, 0, Divisor(shape.out_channels)});
}

}  // namespace fastcnn

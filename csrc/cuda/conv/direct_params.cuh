// The parameters of the direct convolution's kernels, shared by the planner and the launchers.
#pragma once

#include "common/moments.cuh"
#include "conv/half_tile.cuh"
#include "conv/partial_sums.cuh"

namespace fastcnn {

constexpr int kMaxWarps = 12;       // In a block.
constexpr int kResidentWarps = 24;  // On a multiprocessor, at 80 registers a thread.
constexpr int kMaxPhases = 4;       // Along one axis.

struct LaunchShape {
  dim3 grid;
  int warps;
  int block_columns;  // The GEMM's N per block: 8, 16 or 32.
  int shared_bytes;
};

// One spatial axis of an fprop. The dgrad of a strided convolution decomposes into `stride`
// interleaved phases, each an fprop over a subset of the taps, so that no zero is multiplied.
struct ConvFpropAxis {
  struct Phase {
    int output_size, taps;
    int origin;         // The source index of the first output's first tap.
    int first_tap;      // Its index in the weight.
    int output_offset;  // Of the first output, in elements.
  };
  int stride, dilation;  // The source's index increment per output, and per tap.
  int tap_stride;        // The weight's index increment per tap.
  int phase_count;
  Phase phases[kMaxPhases];
};

// In this cyclic order, each axis is followed by the next outer one.
enum class WeightAxis { vector, position, column };

// How a block copies its weights for half tiles. An item is one vector of source channels.
struct HalfWeights {
  Box items;
  WeightAxis innermost;  // The one with the smallest stride in memory, so that loads coalesce.
  Divisor max_tap_columns;
  int pitch;  // Vectors from one column of the GEMM to the next.
  bool is_async;
};

// The forward pass (fprop), or the input gradient (dgrad) with the weight's channel axes swapped. A
// block keeps its weights in shared memory and iterates over tiles of output pixels.
struct ConvFpropParams {
  SourceTensor source;
  const void* weight;
  const void* bias;
  void* output;
  uint8_t* mask;
  Moments* moments;
  int moments_offset;      // Of the threads' moments, in bytes of shared memory.
  Strides weight_strides;  // `image` is the output channel's stride, `channel` the source's.
  Strides output_strides;
  int output_channels;
  bool vectorized_channels,
      vectorized_columns;  // Consecutive outputs can be stored in one access.
  Epilogue epilogue;
  FoldedNorm norm;  // Applied if norm.mean is not null.
  ConvFpropAxis rows, columns;
  int max_k_size;  // Taps times channels, rounded up to the K of an MMA.
  Tiling tiling;
  Box output_tiles;  // A tile's 2x2 windows of outputs.
  InputTile input_tile;
  HalfTile half_tile;  // With half tiles, in place of `input_tile`.
  HalfWeights half_weights;
  PartialSums deferred_reduction;  // Also run, if `partials` is set, to save a launch.
};

// The weight gradient, as a GEMM in which M is taps, N output channels and K pixels.
struct ConvWgradParams {
  SourceTensor input, gradient;
  float* partials;
  ConvAxis rows, columns;
  int taps;
  int tap_warps;  // Warps along M. The remaining warps split K.
  Tiling tiling;
  Box pixels;
  InputTile input_tile, gradient_tile;
  HalfTile half_input_tile, half_gradient_tile;

  __device__ __forceinline__ Tiling::Coordinates get_input_origin(
      Tiling::Coordinates origin) const {
    return {origin.image, origin.row * rows.stride - rows.padding,
            origin.column * columns.stride - columns.padding};
  }

  // Writes each output pixel's offset in the input tile to offsets[]. Out-of-range pixels use
  // offset 0, because 0 * NaN from an input that the forward pass never read would corrupt dweight.
  template <typename Tile>
  __device__ __forceinline__ void compute_pixel_offsets(const Tile& tile,
                                                        Tiling::Coordinates origin, int k_size,
                                                        int* offsets) const {
#pragma unroll 1
    for (int pixel = threadIdx.x; pixel < k_size; pixel += blockDim.x) {
      const auto [image, row, column] = pixels.get_coordinates(pixel);
      const bool exists = pixel < pixels.count && origin.row + row < rows.output_size &&
                          origin.column + column < columns.output_size;
      offsets[pixel] =
          exists ? tile.get_offset(image, row * rows.stride, column * columns.stride) : 0;
    }
  }
};

struct DirectConv::Passes {
  Dtype dtype;
  bool tf32, half_tiles;
  ConvFpropParams forward, input_gradient;
  ConvWgradParams weight_gradient;
  PartialSums partial_sums;
  LaunchShape forward_launch, input_gradient_launch, weight_gradient_launch;
};

template <typename Body>
void dispatch_columns(int columns, Body&& body) {
  if (columns == 8) return body(std::integral_constant<int, 8>{});
  if (columns == 16) return body(std::integral_constant<int, 16>{});
  body(std::integral_constant<int, 32>{});
}

void launch_wgrad(LaunchTarget target, const DirectConv::Passes& passes,
                  const ConvWgradParams& params);
void launch_half_wgrad(LaunchTarget target, Dtype dtype, const LaunchShape& shape,
                       ConvWgradParams& params);
void launch_half_fprop(LaunchTarget target, Dtype dtype, const LaunchShape& shape,
                       ConvFpropParams& params);

}  // namespace fastcnn

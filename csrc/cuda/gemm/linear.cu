#include <algorithm>

#include "common/reductions.cuh"
#include "gemm/block_gemm.cuh"
#include "gemm/linear.h"

namespace fastcnn {
namespace {

constexpr int kBiasColumns = 16;  // For one block.
constexpr int kSplitLanes = 4;    // Threads that reduce one element over the splits.

template <typename Math>
__global__ void __launch_bounds__(kGemmThreads, 2)
    linear_forward_kernel(const __grid_constant__ GemmParams params) {
  sync_grid_dependency();
  run_gemm<Math, Pass::forward>(params, blockIdx.x);
}

template <typename T>
__device__ __forceinline__ void sum_columns(const Matrix& grad, T* dbias, int block) {
  constexpr int kGroups = kBiasColumns / 4;
  const int column = block * kBiasColumns + threadIdx.x % kGroups * 4,
            count = grad.columns - column;
  AlignedVector<float, 4> accumulator{};
#pragma unroll 4
  for (int row = threadIdx.x / kGroups; row < grad.rows; row += kGemmThreads / kGroups) {
    const int64_t start = int64_t{row} * grad.columns;
    const auto values =
        load_any_layout<4>(static_cast<const T*>(grad.values) + start + column, 1, count);
    AlignedVector<T, 4> relu_outputs{};
    if (grad.relu_output)
      relu_outputs =
          load_any_layout<4>(static_cast<const T*>(grad.relu_output) + start + column, 1, count);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (!grad.relu_output || is_relu_active(to_float(relu_outputs[i])))
        accumulator[i] += to_float(values[i]);
    }
  }
  float* const thread_sums = get_dynamic_shared<float>();
  store(thread_sums + 4 * threadIdx.x, accumulator);
  __syncthreads();
  if (threadIdx.x >= kBiasColumns || block * kBiasColumns + threadIdx.x >= grad.columns) return;
  float sum = 0;
#pragma unroll 16
  for (int i = threadIdx.x; i < 4 * kGemmThreads; i += kBiasColumns) sum += thread_sums[i];
  dbias[block * kBiasColumns + threadIdx.x] = from_float<T>(sum);
}

// blockIdx.x selects the gradient: first dbias, then dweight, then dx.
template <typename Math>
__global__ void __launch_bounds__(kGemmThreads, 2)
    linear_backward_kernel(const __grid_constant__ GemmParams dx,
                           const __grid_constant__ GemmParams dweight,
                           typename Math::Element* dbias, int bias_blocks) {
  sync_grid_dependency();
  int block = blockIdx.x;
  if (block < bias_blocks) return sum_columns(dweight.a, dbias, block);
  block -= bias_blocks;
  if (block < dweight.get_block_count())
    return run_gemm<Math, Pass::weight_gradient>(dweight, block);
  run_gemm<Math, Pass::input_gradient>(dx, block - dweight.get_block_count());
}

template <typename T>
__global__ void __launch_bounds__(kGemmThreads)
    linear_reduce_split_k(const __grid_constant__ GemmParams params) {
  sync_grid_dependency();
  const int vectors_per_row = ceil_div(params.n, 4);
  const int item = (blockIdx.x * kGemmThreads + threadIdx.x) / kSplitLanes;
  const int row = item / vectors_per_row, column = item % vectors_per_row * 4;
  const int count = row < params.m ? params.n - column : 0;
  AlignedVector<float, 4> accumulator{};
#pragma unroll 8
  for (int split = threadIdx.x % kSplitLanes; split < params.splits; split += kSplitLanes) {
    const int offset = (split * params.m + row) * params.n + column;
    const auto vector = load_any_layout<4>(params.partials + offset, 1, count);
#pragma unroll
    for (int i = 0; i < 4; ++i) accumulator[i] += vector[i];
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) accumulator[i] = warp_reduce(accumulator[i], Sum{}, kSplitLanes);
  if (count > 0 && threadIdx.x % kSplitLanes == 0)
    write_result<T>(params, row, column, accumulator);
}

// Selects the tile size and the split-K factor of a GEMM, by estimated cycles.
GemmParams plan_gemm(int device, const LinearShape& shape, int m, int n, int k) {
  constexpr double kChunkLatency = 500, kSplitKLatency = 3500;
  const int multiprocessor_count = get_multiprocessor_count(device);
  const double cycles_per_multiply = shape.dtype != Dtype::float32 ? 1 / 800.
                                     : shape.tf32                  ? 1 / 400.
                                                                   : 1 / 90.;
  GemmParams best{};
  double best_cost = INFINITY;
  for (int tile : {32, 64}) {
    if (shape.tile && tile != shape.tile) continue;
    const int chunk = kChunkElements / tile, chunks = ceil_div(k, chunk);
    const int tiles_m = ceil_div(m, tile), tiles_n = ceil_div(n, tile);
    const int64_t tiles = int64_t{tiles_m} * tiles_n;
    const double tile_elements =
        std::min(tile, round_up(m, kWarpSize)) * std::min(tile, round_up(n, kWarpSize));
    for (int requested_splits = 1;
         requested_splits <= chunks &&
         (requested_splits == 1 || tiles * requested_splits <= 4 * multiprocessor_count);
         ++requested_splits) {
      const int iterations = ceil_div(chunks, requested_splits),
                splits = ceil_div(chunks, iterations);
      const double work = tile_elements * std::min(k, iterations * chunk) * cycles_per_multiply +
                          300 * iterations + 700;
      const double cost = ceil_div(tiles * splits, multiprocessor_count) * work +
                          iterations * kChunkLatency +
                          (splits > 1 ? kSplitKLatency + 20 * splits : 0);
      if (cost >= best_cost) continue;
      best_cost = cost;
      best = {{},
              {},
              nullptr,
              false,
              nullptr,
              nullptr,
              m,
              n,
              k,
              tile,
              splits,
              iterations * chunk,
              Divisor(tiles_m),
              Divisor(tiles_n)};
    }
  }
  return best;
}

GemmParams plan_gemm(int device, const LinearShape& shape, Pass pass) {
  const int batch_size = shape.batch_size, in_features = shape.in_features,
            out_features = shape.out_features;
  if (pass == Pass::forward) return plan_gemm(device, shape, batch_size, out_features, in_features);
  return pass == Pass::input_gradient
             ? plan_gemm(device, shape, batch_size, in_features, out_features)
             : plan_gemm(device, shape, out_features, in_features, batch_size);
}

int64_t count_partial_floats(const GemmParams& params) {
  return params.splits == 1 ? 0 : round_up(int64_t{params.splits} * params.m * params.n, 4);
}

void reduce_split_k(LaunchTarget target, Dtype dtype, const GemmParams& params) {
  if (!params.c || params.splits == 1) return;
  const int threads = params.m * ceil_div(params.n, 4) * kSplitLanes;
  dispatch_dtype(dtype, [&](auto zero) {
    launch(linear_reduce_split_k<decltype(zero)>, ceil_div(threads, kGemmThreads), kGemmThreads, 0,
           target, params);
  });
}

}  // namespace

struct LinearPlan::Gemms {
  GemmParams output, dx, dweight;
};

LinearPlan plan_linear(int device, const LinearShape& shape) {
  const auto gemms = std::make_shared<LinearPlan::Gemms>(LinearPlan::Gemms{
      plan_gemm(device, shape, Pass::forward), plan_gemm(device, shape, Pass::input_gradient),
      plan_gemm(device, shape, Pass::weight_gradient)});
  return {shape, gemms, count_partial_floats(gemms->output),
          count_partial_floats(gemms->dx) + count_partial_floats(gemms->dweight)};
}

void linear_forward(LaunchTarget target, const LinearPlan& plan, const void* x, const void* weight,
                    const void* bias, void* y, float* workspace) {
  const LinearShape& shape = plan.shape;
  GemmParams params = plan.gemms->output;
  params.a = Matrix::make(x, nullptr, shape.batch_size, shape.in_features);
  params.b = Matrix::make(weight, nullptr, shape.out_features, shape.in_features);
  params.bias = bias;
  params.relu = shape.relu;
  params.c = y;
  params.partials = workspace;
  dispatch_arithmetic(shape.dtype, shape.tf32, [&](auto math) {
    launch(linear_forward_kernel<decltype(math)>, params.get_block_count(), kGemmThreads,
           kGemmSharedBytes, target, params);
  });
  reduce_split_k(target, shape.dtype, params);
}

void linear_backward(LaunchTarget target, const LinearPlan& plan, const void* grad,
                     const void* relu_output, const void* x, const void* weight, void* dx,
                     void* dweight, void* dbias, float* workspace) {
  const LinearShape& shape = plan.shape;
  GemmParams dgrad = plan.gemms->dx, wgrad = plan.gemms->dweight;
  dgrad.a = wgrad.a = Matrix::make(grad, relu_output, shape.batch_size, shape.out_features);
  dgrad.b = Matrix::make(weight, nullptr, shape.out_features, shape.in_features);
  wgrad.b = Matrix::make(x, nullptr, shape.batch_size, shape.in_features);
  dgrad.c = dx;
  wgrad.c = dweight;
  dgrad.partials = workspace;
  wgrad.partials = workspace + count_partial_floats(dgrad);
  const int bias_blocks = dbias ? ceil_div(shape.out_features, kBiasColumns) : 0;
  dispatch_arithmetic(shape.dtype, shape.tf32, [&](auto math) {
    using Math = decltype(math);
    launch(linear_backward_kernel<Math>,
           bias_blocks + wgrad.get_block_count() + dgrad.get_block_count(), kGemmThreads,
           kGemmSharedBytes, target, dgrad, wgrad, static_cast<typename Math::Element*>(dbias),
           bias_blocks);
  });
  reduce_split_k(target, shape.dtype, dgrad);
  reduce_split_k(target, shape.dtype, wgrad);
}

}  // namespace fastcnn

// The forward pass: the mean's divisor, the rows, and their total.
//
// The divisor comes first because the gradient is scaled by it. For a small problem each block
// counts the targets itself, and a single block writes the total, so there is only one launch.
#include <algorithm>

#include "common/launch.cuh"
#include "loss/rows.cuh"

namespace fastcnn {
namespace loss {
namespace {

constexpr int kThreads = 256, kMaxThreads = 1024;
constexpr int kMaxPartialDivisors = 128;  // The workspace has these, then the partial losses.
constexpr int kMaxBlocks = kLossWorkspaceFloats - kMaxPartialDivisors;
constexpr int kBlocksPerMultiprocessor = 32;
constexpr int kMaxTargetsCountedPerBlock = 1024;
constexpr int kMaxStagedClasses = 256;
constexpr int kStagedPerThread = 16;
constexpr int kTileBytes = 32 * 1024;
// Subtracted from the maximum shared memory, to leave L1 capacity for the loads in flight.
constexpr int kUncachedBytes = 33 * 1024;

template <typename T>
struct Params {
  LossShape shape;
  int64_t rows;
  const T* logits;
  const void* labels;
  const T* weight;
  T* loss;
  GradLogit<T>* grad_logits;
  float* workspace;
  int partial_divisor_count;  // In the workspace.
  Divisor thread_group_size;
  int cached_vectors;  // Of a streamed row, in shared memory.

  __host__ __device__ bool needs_target_count() const {
    return shape.reduction == Reduction::mean && !shape.soft_target;
  }
  __device__ const int64_t* get_class_labels() const { return static_cast<const int64_t*>(labels); }
  __device__ const T* get_probabilities() const { return static_cast<const T*>(labels); }
};

template <typename T>
__device__ __forceinline__ float count_targets(const Params<T>& params, int64_t first, int step) {
  constexpr int kInFlight = 4;
  float count = 0;
#pragma unroll 1
  for (int64_t row = first; row < params.rows; row += kInFlight * step) {
    int64_t labels[kInFlight];
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      labels[k] = row + k * step < params.rows ? params.get_class_labels()[row + k * step] : -1;
    }
#pragma unroll
    for (const int64_t label : labels)
      count += get_label_weight(params.shape, params.weight, label);
  }
  return block_reduce(count);
}

template <typename T>
__global__ void __launch_bounds__(kMaxThreads) compute_partial_divisors(Params<T> params) {
  sync_grid_dependency();
  const float count =
      count_targets(params, blockIdx.x * kMaxThreads + threadIdx.x, gridDim.x * kMaxThreads);
  if (threadIdx.x == 0) params.workspace[blockIdx.x] = count;
}

template <typename T>
__device__ __forceinline__ float compute_divisor(const Params<T>& params) {
  if (!params.needs_target_count())
    return params.shape.reduction == Reduction::mean ? params.rows : 1;
  if (params.partial_divisor_count == 0) return count_targets(params, threadIdx.x, blockDim.x);
  float count = 0;
#pragma unroll
  for (int k = 0; k < kMaxPartialDivisors / kWarpSize; ++k) {
    const int i = k * kWarpSize + threadIdx.x % kWarpSize;
    count += i < params.partial_divisor_count ? params.workspace[i] : 0;
  }
  return warp_reduce(count);
}

// Accumulates the losses of a block's rows.
template <typename T>
struct LossAccumulator {
  __device__ __forceinline__ explicit LossAccumulator(const Params<T>& params)
      : params(params), divisor(compute_divisor(params)), scale(1 / divisor) {}

  __device__ __forceinline__ void add(int64_t row, float loss) {
    total += loss;
    if (params.shape.reduction == Reduction::none) params.loss[row] = from_float<T>(loss);
  }

  __device__ __forceinline__ void write_total() const {
    if (params.shape.reduction == Reduction::none) return;
    const float partial_loss = block_reduce(total) / divisor;
    if (threadIdx.x != 0) return;
    if (gridDim.x == 1) {
      *params.loss = from_float<T>(partial_loss);
    } else {
      params.workspace[kMaxPartialDivisors + blockIdx.x] = partial_loss;
    }
  }

  const Params<T>& params;
  float divisor, scale, total = 0;
};

template <typename T>
__global__ void __launch_bounds__(kMaxThreads) reduce_partial_losses(Params<T> params, int blocks) {
  sync_grid_dependency();
  float total = 0;
#pragma unroll
  for (int k = 0; k < kMaxBlocks / kMaxThreads; ++k) {
    const int i = k * kMaxThreads + threadIdx.x;
    total += i < blocks ? params.workspace[kMaxPartialDivisors + i] : 0;
  }
  total = block_reduce(total);
  if (threadIdx.x == 0) *params.loss = from_float<T>(total);
}

// Long rows use the largest block that does not spill registers. Fewer concurrent rows also fit the
// caches better.
template <bool kDense>
constexpr int kStreamingThreads = kDense ? kMaxThreads / 2 : kMaxThreads;

template <bool kDense, typename RowReader>
constexpr int kThreadLimit =
    RowReader::kWidth > 1 && !RowReader::kIsInRegisters ? kStreamingThreads<kDense> : kThreads;

template <bool kDense, typename RowReader>
constexpr int kMinBlocks = kThreadLimit<kDense, RowReader> > kThreads ? 1
                           : kDense                                   ? 2
                                                                      : 3;

// Thread groups read their rows from global memory.
template <typename T, bool kDense, typename RowReader>
__global__ void __launch_bounds__(kThreadLimit<kDense, RowReader>, kMinBlocks<kDense, RowReader>)
    cross_entropy_direct(Params<T> params) {
  sync_grid_dependency();
  const LossShape& shape = params.shape;
  const int stride = RowReader::kWidth > 1 ? 1 : shape.positions;
  const ThreadGroup thread_group(params.thread_group_size);
  LossAccumulator<T> accumulator(params);
  for (int64_t first = blockIdx.x * thread_group.groups_per_block; first < params.rows;
       first += gridDim.x * thread_group.groups_per_block) {
    const int64_t index = min(first + thread_group.index, params.rows - 1);
    const bool exists = first + thread_group.index < params.rows;
    const int64_t start = index + index / stride * stride * (shape.classes - 1);
    const Row<T> row{params.logits + start,
                     params.get_probabilities() + start,
                     params.get_class_labels() + index,
                     params.grad_logits ? params.grad_logits + start : nullptr,
                     exists ? shape.classes : 0,
                     stride};
    const float loss =
        compute_row_loss<kDense>(shape, params.weight, accumulator.scale, row, thread_group,
                                 RowReader(row, thread_group, params.cached_vectors));
    if (exists && thread_group.lane == 0) accumulator.add(index, loss);
  }
  accumulator.write_total();
}

struct Tile {
  int rows;
  int labels_offset, grad_logits_offset;  // Offsets in shared memory.
};

// For short rows that are not whole vectors: the block copies many rows to shared memory as one
// contiguous range.
template <typename T, bool kDense>
__global__ void __launch_bounds__(kThreads, kDense ? 3 : 4)
    cross_entropy_staged(Params<T> params, Tile tile) {
  sync_grid_dependency();
  const LossShape& shape = params.shape;
  const ThreadGroup thread_group(params.thread_group_size);
  unsigned char* buffer = get_dynamic_shared<unsigned char>();
  const bool is_soft = kDense && shape.soft_target;

  // Starts copying a tile in, and returns it as one long row.
  const auto prefetch_tile = [&](int64_t first) {
    const int rows = min(params.rows - first, int64_t{tile.rows}), count = rows * shape.classes;
    const int64_t start = first * shape.classes;
    unsigned char* labels = buffer + tile.labels_offset;
    return Row<T>{
        copy_to_shared_async(buffer, params.logits + start, count),
        copy_to_shared_async(labels, params.get_probabilities() + start, is_soft ? count : 0),
        copy_to_shared_async(labels, params.get_class_labels() + first, is_soft ? 0 : rows),
        params.grad_logits
            ? match_alignment(buffer + tile.grad_logits_offset, params.grad_logits + start)
            : nullptr,
        count,
        1};
  };

  int64_t first = int64_t{blockIdx.x} * tile.rows;
  Row<T> tile_rows = prefetch_tile(first);
  LossAccumulator<T> accumulator(params);
  while (first < params.rows) {
    wait_for_shared_copies();
#pragma unroll 1
    for (int base = 0; base * shape.classes < tile_rows.classes;
         base += thread_group.groups_per_block) {
      const int index = base + thread_group.index, start = index * shape.classes;
      const bool exists = start < tile_rows.classes;
      const Row<T> row{tile_rows.logits + start,
                       tile_rows.probabilities + start,
                       tile_rows.label + index,
                       tile_rows.grad_logits ? tile_rows.grad_logits + start : nullptr,
                       exists ? shape.classes : 0,
                       1};
      const float loss =
          compute_row_loss<kDense>(shape, params.weight, accumulator.scale, row, thread_group,
                                   RegisterReader<T, 1, kStagedPerThread>(row, thread_group));
      if (exists && thread_group.lane == 0) accumulator.add(first + index, loss);
    }
    __syncthreads();
    if (params.grad_logits)
      copy_to_global(params.grad_logits + first * shape.classes, tile_rows.grad_logits,
                     tile_rows.classes);
    first += int64_t{gridDim.x} * tile.rows;
    if (first < params.rows) tile_rows = prefetch_tile(first);
  }
  accumulator.write_total();
}

template <typename T, bool kDense>
class Launcher {
 public:
  Launcher(LaunchTarget target, const Params<T>& params) : target_(target), params_(params) {}

  void run() {
    if (params_.needs_target_count() && params_.workspace &&
        params_.rows > kMaxTargetsCountedPerBlock) {
      params_.partial_divisor_count =
          std::min<int64_t>(ceil_div(params_.rows, kMaxThreads), kMaxPartialDivisors);
      launch(compute_partial_divisors<T>, params_.partial_divisor_count, kMaxThreads, 0, target_,
             params_);
    }
    params_.shape.positions > 1 ? run_strided() : run_contiguous();
    if (blocks_ > 1 && params_.shape.reduction != Reduction::none) {
      launch(reduce_partial_losses<T>, 1, kMaxThreads, 0, target_, params_, blocks_);
    }
  }

 private:
  static constexpr int V = kLanes<T>;

  bool prefers_resident() const { return params_.shape.method == LossMethod::resident; }

  // Consecutive threads take consecutive positions, so thread groups must be small.
  void run_strided() {
    const int classes = params_.shape.classes;
    const int thread_group = next_power_of_two(ceil_div(classes, 24));
    if (!prefers_resident() || thread_group > 8)
      return run_direct<StreamingReader<T, 1, 8>>(std::min(thread_group, 4));
    classes <= 8 ? run_direct<RegisterReader<T, 1, 8>>(1)
                 : run_direct<RegisterReader<T, 1, 24>>(thread_group);
  }

  void run_contiguous() {
    const int classes = params_.shape.classes, vector_count = ceil_div(classes, V);
    const bool aligned = is_aligned(params_.logits) && is_aligned(params_.grad_logits) &&
                         (!params_.shape.soft_target || is_aligned(params_.labels));
    const bool has_remainder = classes % V != 0;
    if (classes <= kMaxStagedClasses && (has_remainder || !aligned)) return run_staged();
    if (!aligned)
      return run_direct<StreamingReader<T, 1, 8>>(
          std::min(get_thread_group_size(classes, 8), kThreads));

    // Each scalar needs a thread, and the vectors of two threads fill a 32-byte sector.
    const int min_group_size = has_remainder ? 2 * V : std::min(vector_count, 2);
    const auto thread_group = [&](int per_thread) {
      return std::max(get_thread_group_size(vector_count, per_thread), min_group_size);
    };
    if (prefers_resident()) {
      const bool needs_one_warp = vector_count > 4 * kWarpSize && vector_count <= 8 * kWarpSize;
      if (vector_count <= 4 * kThreads && !needs_one_warp)
        return run_direct<RegisterReader<T, V, 4>>(thread_group(4));
      if (vector_count <= 8 * kThreads) return run_direct<RegisterReader<T, V, 8>>(thread_group(8));
      // Caching a prefix in shared memory makes the rest of the active rows more likely to fit L2.
      const int max_bytes = get_max_shared_bytes(target_.device) - kUncachedBytes;
      params_.cached_vectors = std::min<int>(vector_count, max_bytes / (V * sizeof(T)));
    }
    run_direct<StreamingReader<T, V, 4>>(std::min(thread_group(8), kStreamingThreads<kDense>));
  }

  static int get_thread_group_size(int item_count, int per_thread) {
    const int threads = ceil_div(item_count, per_thread);
    return threads <= kWarpSize ? next_power_of_two(threads) : round_up(threads, kWarpSize);
  }

  // Sets `blocks_` so that all blocks get about the same number of tiles.
  void select_block_count(int rows_per_tile) {
    const bool is_single_block = !params_.workspace && params_.shape.reduction != Reduction::none;
    const int max_blocks =
        std::min(kBlocksPerMultiprocessor * get_multiprocessor_count(target_.device),
                 is_single_block ? 1 : kMaxBlocks);
    const int64_t tiles = ceil_div(params_.rows, rows_per_tile);
    blocks_ = ceil_div(tiles, ceil_div(tiles, max_blocks));
  }

  template <typename RowReader>
  void run_direct(int thread_group_size) {
    params_.thread_group_size = Divisor(thread_group_size);
    const int threads = thread_group_size > kWarpSize ? thread_group_size : kThreads;
    select_block_count(threads / thread_group_size);
    launch(cross_entropy_direct<T, kDense, RowReader>, blocks_, threads,
           params_.cached_vectors * V * sizeof(T), target_, params_);
  }

  void run_staged() {
    const int classes = params_.shape.classes;
    params_.thread_group_size = Divisor(get_thread_group_size(classes, kStagedPerThread));
    Tile tile;
    const int thread_group_count = kThreads / params_.thread_group_size.value;
    const int row_bytes = classes * (sizeof(T) + sizeof(GradLogit<T>)) + sizeof(int64_t);
    const int64_t rows_per_thread_group =
        params_.rows / (thread_group_count * get_multiprocessor_count(target_.device));
    tile.rows = thread_group_count *
                std::max<int64_t>(std::min<int64_t>(kTileBytes / (thread_group_count * row_bytes),
                                                    rows_per_thread_group),
                                  1);
    const int count = tile.rows * classes;
    tile.labels_offset = get_staging_bytes<T>(count);
    tile.grad_logits_offset =
        tile.labels_offset + (params_.shape.soft_target ? get_staging_bytes<T>(count)
                                                        : get_staging_bytes<int64_t>(tile.rows));
    select_block_count(tile.rows);
    launch(cross_entropy_staged<T, kDense>, blocks_, kThreads,
           tile.grad_logits_offset +
               (params_.grad_logits ? get_staging_bytes<GradLogit<T>>(count) : 0),
           target_, params_, tile);
  }

  LaunchTarget target_;
  Params<T> params_;
  int blocks_ = 0;
};

}  // namespace
}  // namespace loss

void loss_forward(LaunchTarget target, const LossShape& shape, const void* logits,
                  const void* labels, const void* weight, void* output, void* grad_logits,
                  float* workspace) {
  using namespace loss;
  dispatch_dtype(shape.dtype, [&](auto zero) {
    using T = decltype(zero);
    const Params<T> params{shape,
                           shape.batch_size * shape.positions,
                           static_cast<const T*>(logits),
                           labels,
                           static_cast<const T*>(weight),
                           static_cast<T*>(output),
                           static_cast<GradLogit<T>*>(grad_logits),
                           workspace};
    const bool is_dense = shape.soft_target || shape.smoothing > 0;
    is_dense ? Launcher<T, true>(target, params).run() : Launcher<T, false>(target, params).run();
  });
}

}  // namespace fastcnn

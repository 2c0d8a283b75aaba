// Selects a batch norm's tiling, and reduces the blocks' partial sums.
#include <algorithm>
#include <numeric>

#include "norm/tiling.cuh"

namespace fastcnn::norm {
namespace {

constexpr int kMaxPartialsPerThread = 8;  // Without a reduction kernel: one round of loads.
constexpr int kMinItemsPerThread = 4;
constexpr int64_t kMaxItemsPerBlock = 1 << 29;  // Keeps a block's indices in 32 bits.
// One block reads this much in about the time that more launches would take.
constexpr int64_t kMaxSingleLaunchGroupBytes = 192 * 1024;

__global__ void __launch_bounds__(kReduceThreads)
    reduce_partials_kernel(const Sums* partials, Sums* totals, int partial_count,
                           int all_channels) {
  sync_grid_dependency();
  const int first = blockIdx.x * kReduceChannels,
            channels = min(kReduceChannels, all_channels - first);
  const Sums total = sum_by_channel(channels, partial_count, [&](int channel, int partial) {
    return partials[int64_t{partial} * all_channels + first + channel];
  });
  if (threadIdx.x < channels) totals[first + threadIdx.x] = total;
}

// Returns the channels per group, or 0 if the shape cannot use vectors of `lanes` elements.
int select_group_channels(const NormShape& shape, int lanes, int element_bytes) {
  const NormSchedule& schedule = shape.schedule;
  // The fewest channels that fill whole vectors.
  const int unit = lanes / std::gcd(shape.inner, lanes);
  const int64_t unit_vectors = int64_t{unit} * shape.inner / lanes;
  if (shape.channels % unit != 0 || (unit > 1 && unit_vectors > schedule.threads)) return 0;
  const int max_vectors = std::min(schedule.row_bytes / (lanes * element_bytes), kWarpSize);
  const int units = shape.channels / unit, max_units = std::max<int>(max_vectors / unit_vectors, 1);
  // Groups of equal size, which start at whole 32-byte sectors where they can.
  const int even_units = round_up(ceil_div(units, ceil_div(units, max_units)), 2);
  return std::min({even_units, max_units, units}) * unit;
}

}  // namespace

Tiling make_tiling(int device, const NormShape& shape, bool aligned, double* workspace) {
  const NormSchedule& schedule = shape.schedule;
  const int element_bytes = shape.dtype == Dtype::float32 ? 4 : 2,
            vector_width = 16 / element_bytes;
  Tiling tiling{};
  tiling.lanes =
      aligned && select_group_channels(shape, vector_width, element_bytes) > 0 ? vector_width : 1;
  tiling.channels = shape.channels;
  tiling.inner = shape.inner;
  tiling.group_channels = select_group_channels(shape, tiling.lanes, element_bytes);
  tiling.groups = ceil_div(shape.channels, tiling.group_channels);

  const bool is_plane = tiling.group_channels == 1;
  tiling.channel_run = Divisor(is_plane ? tiling.lanes : shape.inner);
  tiling.vectors_per_item =
      Divisor(tiling.group_channels * tiling.channel_run.value / tiling.lanes);
  tiling.row_items = Divisor(shape.inner / tiling.channel_run.value);
  tiling.row_stride = int64_t{shape.channels} * shape.inner;
  tiling.items = shape.outer * tiling.row_items.value;
  tiling.threads = schedule.threads;
  tiling.items_in_parallel = schedule.threads / tiling.vectors_per_item.value;
  tiling.inverse_count = 1. / (shape.outer * shape.inner);

  const int multiprocessor_count = get_multiprocessor_count(device);
  const int64_t group_bytes = shape.outer * shape.inner * tiling.group_channels * element_bytes;
  const bool is_single_launch =
      schedule.whole_channels && shape.statistics == Statistics::batch_size &&
      (group_bytes <= kMaxSingleLaunchGroupBytes || 4 * tiling.groups >= 3 * multiprocessor_count);
  const int max_splits =
      std::max(schedule.blocks_per_multiprocessor * multiprocessor_count / tiling.groups, 1);
  const int64_t step = tiling.items_in_parallel * kMinItemsPerThread;
  tiling.items_per_block = std::min(
      round_up(ceil_div(tiling.items, is_single_launch ? 1 : max_splits), step), kMaxItemsPerBlock);
  tiling.partial_count = tiling.splits = ceil_div(tiling.items, tiling.items_per_block);
  tiling.partials = reinterpret_cast<Sums*>(workspace);
  return tiling;
}

void reduce_partials(LaunchTarget target, Tiling& tiling) {
  if (tiling.partial_count * tiling.group_channels <= kMaxPartialsPerThread * tiling.threads)
    return;
  Sums* totals = tiling.partials + int64_t{tiling.partial_count} * tiling.channels;
  launch(reduce_partials_kernel, ceil_div(tiling.channels, kReduceChannels), kReduceThreads, 0,
         target, tiling.partials, totals, tiling.partial_count, tiling.channels);
  tiling.partials = totals;
  tiling.partial_count = 1;
}

}  // namespace fastcnn::norm

int64_t fastcnn::get_norm_workspace_doubles(int device, const NormShape& shape) {
  const int splits = std::max(norm::make_tiling(device, shape, true, nullptr).splits,
                              norm::make_tiling(device, shape, false, nullptr).splits);
  return splits == 1 ? 0 : int64_t{splits + 1} * shape.channels * 2;
}

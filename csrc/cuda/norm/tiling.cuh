// The distribution of a batch norm's tensor over blocks, and the reduction of two sums per channel.
//
// A block takes a group of channels and a range of their items. An item is `vectors_per_item`
// consecutive vectors, so that in every layout each lane of a thread stays in one channel:
//
//   planes of whole vectors   a group is one channel, and an item is one vector of one plane
//   channels-last             an item is the group's channels of one pixel
//   small or odd planes       an item is the group's planes of one image, in whole vectors
#pragma once

#include "common/launch.cuh"
#include "common/reductions.cuh"
#include "common/shared_copy.cuh"
#include "norm/norm.h"

namespace fastcnn::norm {

constexpr int kMaxThreads = 512;
constexpr int kMaxGroupChannels = 256;
constexpr int kReduceThreads = 256, kReduceChannels = 4;  // For a block that only adds partials.

// Doubles, to limit the cancellation in E[x^2] - E[x]^2.
struct alignas(16) Sums {
  double first, second;
};

// The phases that one launch runs.
enum Phases { kReduce = 1, kApply = 2, kBoth = kReduce | kApply };

struct Tiling {
  int channels, group_channels, groups, splits;
  int inner, lanes;  // `lanes` is the elements per vector.
  int threads, items_in_parallel;
  Divisor vectors_per_item;
  Divisor channel_run;             // Consecutive elements of an item in one channel.
  Divisor row_items;               // Items that are contiguous in memory.
  int64_t row_stride;              // Between such rows.
  int64_t items, items_per_block;  // `items` is per group.
  double inverse_count;            // Of one channel's values.

  Phases phases;
  Sums* partials;  // [partial][channel]
  int partial_count;

  int get_block_count() const { return groups * splits; }
  // Padded against bank conflicts, both in writing by thread and in reading by channel.
  __host__ __device__ int get_slot(int thread, int lane) const {
    return lane * (threads + threads / 8 + 1) + thread + thread / 8;
  }
  size_t get_shared_bytes() const {
    return phases & kReduce ? get_slot(0, lanes) * sizeof(Sums) : 0;
  }
};

// Vectors have 16 bytes if the tensors are `aligned` and the shape allows it, else one element.
Tiling make_tiling(int device, const NormShape& shape, bool aligned, double* workspace);

// Reduces the partials to one in a launch of its own, if that is faster than in every block.
void reduce_partials(LaunchTarget target, Tiling& tiling);

// Runs the phases: in one launch if each block has whole channels, otherwise in two or three.
template <typename Params>
void launch_phases(void (*kernel)(Tiling, Params), LaunchTarget target, Tiling tiling,
                   const Params& params, bool reduces) {
  const auto launch_phases_once = [&](Phases phases) {
    tiling.phases = phases;
    launch(kernel, tiling.get_block_count(), tiling.threads, tiling.get_shared_bytes(), target,
           tiling, params);
  };
  if (!reduces) return launch_phases_once(kApply);
  if (tiling.splits == 1) return launch_phases_once(kBoth);
  launch_phases_once(kReduce);
  reduce_partials(target, tiling);
  launch_phases_once(kApply);
}

// Gives thread c the sum of entry(c, 0) ... entry(c, entries - 1), for each c under `channels`, in
// a fixed order. The whole block must call it.
template <typename Entry>
static __device__ __forceinline__ Sums sum_by_channel(int channels, int entries, Entry entry) {
  __shared__ Sums thread_group_sums[kMaxGroupChannels];
  int shift = 0;
  while (channels << (shift + 1) <= blockDim.x) ++shift;
  const int thread_group = 1 << shift, in_warp = min(thread_group, kWarpSize),
            warps_per_channel = ceil_div(thread_group, kWarpSize);
  const int channel = threadIdx.x >> shift, lane_in_group = threadIdx.x & (thread_group - 1);
  Sums total{};
  if (channel < channels) {
#pragma unroll 8
    for (int i = lane_in_group; i < entries; i += thread_group) {
      const Sums sums = entry(channel, i);
      total.first += sums.first;
      total.second += sums.second;
    }
  }
  total = {warp_reduce(total.first, Sum{}, in_warp), warp_reduce(total.second, Sum{}, in_warp)};
  if (channel < channels && lane_in_group % kWarpSize == 0)
    thread_group_sums[channel * warps_per_channel + lane_in_group / kWarpSize] = total;
  __syncthreads();
  total = {};
  if (threadIdx.x < channels) {
#pragma unroll 1
    for (int i = 0; i < warps_per_channel; ++i) {
      total.first += thread_group_sums[threadIdx.x * warps_per_channel + i].first;
      total.second += thread_group_sums[threadIdx.x * warps_per_channel + i].second;
    }
  }
  return total;
}

// One thread's slice of the tensor. Thread c also computes the values of the group's channel c.
template <int V>
class ThreadSlice {
 public:
  __device__ __forceinline__ explicit ThreadSlice(const Tiling& tiling) : tiling_(tiling) {
    // A second launch starts where the first one ended, with what is still in L2.
    const unsigned block = tiling.phases == kApply ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    split_ = block / tiling.groups;
    first_channel_ = block % tiling.groups * tiling.group_channels;
    channels_ = min(tiling.group_channels, tiling.channels - first_channel_);

    const auto coordinates = tiling.vectors_per_item.divmod(threadIdx.x);
    row_ = coordinates.quotient;
    column_ = coordinates.remainder * V;
    const int64_t first_item = split_ * tiling.items_per_block;
    const int64_t first_row = first_item / tiling.row_items.value;
    skipped_ = static_cast<int>(first_item - first_row * tiling.row_items.value);
    origin_ = first_row * tiling.row_stride + int64_t{first_channel_} * tiling.inner + column_;
    const bool is_active =
        row_ < tiling.items_in_parallel && tiling.channel_run.divide(column_) < channels_;
    items_ =
        is_active ? static_cast<int>(min(tiling.items_per_block, tiling.items - first_item)) : 0;
  }

  __device__ __forceinline__ int get_channel() const { return first_channel_ + threadIdx.x; }
  __device__ __forceinline__ int get_lane_channel(int lane) const {
    return first_channel_ + get_channel_in_group(lane);
  }
  __device__ __forceinline__ bool owns_channel() const { return threadIdx.x < channels_; }
  // True in one thread of the grid for each channel.
  __device__ __forceinline__ bool writes_channel() const { return owns_channel() && split_ == 0; }

  template <typename T>
  __device__ __forceinline__ AlignedVector<T, V> load_first_vector(const T* image) const {
    return load_if<V>(row_ < items_, image + get_offset(row_));
  }

  // Calls use(offset, load(exists, offset)) for each vector, with kInFlight loads in flight. kApply
  // iterates in reverse, to hit what kReduce left in the caches.
  template <Phases kPhase, int kInFlight, typename Load, typename Use>
  __device__ __forceinline__ void for_each_vector(Load load, Use use) const {
#pragma unroll 1
    for (int first = row_; first < items_; first += kInFlight * tiling_.items_in_parallel) {
      int64_t offsets[kInFlight];
      decltype(load(true, 0)) loaded[kInFlight];
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        const int item = first + k * tiling_.items_in_parallel;
        offsets[k] = get_offset(kPhase == kReduce ? item : max(items_ - 1 - item, 0));
        loaded[k] = load(item < items_, offsets[k]);
      }
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        if (first + k * tiling_.items_in_parallel < items_) use(offsets[k], loaded[k]);
      }
    }
  }

  // Sums lane_values(0 ... V - 1) by channel. A launch that only reduces also stores its partial.
  template <typename OfLane>
  __device__ __forceinline__ Sums sum_lanes(OfLane lane_values) const {
    Sums* slots = get_dynamic_shared<Sums>();
#pragma unroll
    for (int lane = 0; lane < V; ++lane)
      slots[tiling_.get_slot(threadIdx.x, lane)] = lane_values(lane);
    __syncthreads();
    const Divisor channel_run = tiling_.channel_run;
    const Sums total = sum_by_channel(
        channels_, tiling_.items_in_parallel * channel_run.value, [&](int channel, int i) {
          const auto coordinates = channel_run.divmod(i);
          const unsigned column = channel * channel_run.value + coordinates.remainder;
          return slots[tiling_.get_slot(
              coordinates.quotient * tiling_.vectors_per_item.value + column / V, column % V)];
        });
    if (tiling_.phases == kReduce && owns_channel()) {
      tiling_.partials[int64_t{split_} * tiling_.channels + get_channel()] = total;
    }
    return total;
  }

  __device__ __forceinline__ Sums sum_partials() const {
    return sum_by_channel(channels_, tiling_.partial_count, [&](int channel, int partial) {
      return tiling_.partials[int64_t{partial} * tiling_.channels + first_channel_ + channel];
    });
  }

  // Sets each of lane_values[] to the `channel_value` of the thread that owns the lane's channel.
  template <typename ChannelValue>
  __device__ __forceinline__ void broadcast_to_lanes(const ChannelValue& channel_value,
                                                     ChannelValue (&lane_values)[V],
                                                     ChannelValue* shared) const {
    if (owns_channel()) shared[threadIdx.x] = channel_value;
    __syncthreads();
#pragma unroll
    for (int lane = 0; lane < V; ++lane) lane_values[lane] = shared[get_channel_in_group(lane)];
  }

 private:
  __device__ __forceinline__ int get_channel_in_group(int lane) const {
    return min(tiling_.channel_run.divide(column_ + lane), channels_ - 1);
  }

  __device__ __forceinline__ int64_t get_offset(int item) const {
    const auto coordinates = tiling_.row_items.divmod(skipped_ + item);
    return origin_ + coordinates.quotient * tiling_.row_stride + coordinates.remainder * V;
  }

  const Tiling& tiling_;
  int split_, first_channel_, channels_;
  int row_, column_, skipped_, items_;
  int64_t origin_;
};

// A weight, a bias, their gradient or a running statistic: float32 in mixed precision, else T.
template <typename T>
struct ChannelVector {
  ChannelVector(const void* address, bool is_mixed)
      : data(const_cast<void*>(address)), is_mixed_precision(is_mixed) {}

  __device__ __forceinline__ float get(int channel, float default_value = 0) const {
    if (!data) return default_value;
    return is_mixed_precision ? static_cast<float*>(data)[channel]
                              : to_float(static_cast<T*>(data)[channel]);
  }
  __device__ __forceinline__ void set(int channel, float value) const {
    if (!data) return;
    if (is_mixed_precision) {
      static_cast<float*>(data)[channel] = value;
    } else {
      static_cast<T*>(data)[channel] = from_float<T>(value);
    }
  }

  void* data;
  bool is_mixed_precision;
};

// One channel's normalisation. Both passes use it, so they round alike.
struct Affine {
  float mean, scale, bias;
  __device__ __forceinline__ float operator()(float x) const { return fmaf(x - mean, scale, bias); }
};

// The additive identity that also preserves the sign of zero.
constexpr float kNoBias = -0.f;

}  // namespace fastcnn::norm

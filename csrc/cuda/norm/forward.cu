// Batch norm's forward pass.
#include "common/activation.cuh"
#include "common/moments.cuh"
#include "norm/tiling.cuh"

namespace fastcnn::norm {
namespace {

template <int V>
constexpr int kInFlight = V == 1 ? 8 : 4;

template <typename T>
struct ForwardParams {
  const T *x, *residual;
  T* y;
  ChannelVector<T> weight, bias, running_mean, running_var;
  float* stats;
  Statistics statistics;
  ActivationFunction activation_function;
  float eps, momentum, bessel_correction;
};

// Returns the channel's first value, by which its sums are shifted.
template <typename T>
__device__ __forceinline__ float get_channel_shift(const T* x, const Tiling& tiling, int channel) {
  return to_float(x[int64_t{channel} * tiling.inner]);
}

// Returns the sums of x - shift and of its square. The shift may be an outlier, which would cause
// cancellation in float32, so each lane first sums relative to its own first value.
template <int V, typename T>
__device__ __forceinline__ Sums sum_moments(const ThreadSlice<V>& slice, const Tiling& tiling,
                                            const T* x) {
  const AlignedVector<T, V> pivots = slice.load_first_vector(x);
  AlignedVector<float, V> shifts, sums{}, squares{};
#pragma unroll
  for (int i = 0; i < V; ++i) shifts[i] = get_channel_shift(x, tiling, slice.get_lane_channel(i));
  int count = 0;
  slice.template for_each_vector<kReduce, 8>(
      [&](bool exists, int64_t offset) { return load_if<V>(exists, x + offset); },
      [&](int64_t, const AlignedVector<T, V>& values) {
        ++count;
#pragma unroll
        for (int i = 0; i < V; ++i) {
          const float deviation = to_float(values[i]) - to_float(pivots[i]);
          sums[i] += deviation;
          squares[i] += deviation * deviation;
        }
      });
  return slice.sum_lanes([&](int i) {
    const double pivot = count > 0 ? double{to_float(pivots[i])} - shifts[i] : 0;
    const double sum = sums[i], total = sum + count * pivot;
    return Sums{total, squares[i] + pivot * (sum + total)};
  });
}

// Merges each channel's `moments` into the one partial that sum_moments() would give.
template <typename T>
__global__ void __launch_bounds__(kReduceThreads)
    merge_moments(const __grid_constant__ Tiling tiling, const T* x, const Moments* moments,
                  int moments_per_channel) {
  sync_grid_dependency();
  const int first = blockIdx.x * kReduceChannels,
            channels = min(kReduceChannels, tiling.channels - first);
  const Sums total = sum_by_channel(channels, moments_per_channel, [&](int channel, int index) {
    const Moments part = moments[index * tiling.channels + first + channel];
    const double mean =
        double{part.pivot} - get_channel_shift(x, tiling, first + channel) + part.mean;
    return Sums{part.count * mean, part.squares + part.count * mean * mean};
  });
  if (threadIdx.x < channels) tiling.partials[first + threadIdx.x] = total;
}

// One channel's normalisation. If `writes`, its statistics are saved and the running ones updated.
template <typename T>
__device__ __forceinline__ Affine finalize_statistics(const ForwardParams<T>& params,
                                                      const Tiling& tiling, int channel, Sums sums,
                                                      bool writes) {
  if (params.statistics == Statistics::none) return {0, 1, kNoBias};
  const float weight = params.weight.get(channel, 1), bias = params.bias.get(channel, kNoBias);
  const bool uses_batch_statistics = params.statistics == Statistics::batch_size;
  float old_mean = 0, old_variance = 0;
  if (writes || !uses_batch_statistics) {
    old_mean = params.running_mean.get(channel);
    old_variance = params.running_var.get(channel);
  }
  float mean = old_mean, variance = old_variance;
  if (uses_batch_statistics) {
    const double deviation = sums.first * tiling.inverse_count;
    const double raw_variance = sums.second * tiling.inverse_count - deviation * deviation;
    mean = static_cast<float>(get_channel_shift(params.x, tiling, channel) + deviation);
    variance = raw_variance < 0 ? 0 : static_cast<float>(raw_variance);
  }
  const float inverse_deviation = 1 / sqrtf(variance + params.eps);
  if (writes && params.stats) {
    params.stats[channel] = mean;
    params.stats[int64_t{tiling.channels} + channel] = inverse_deviation;
    params.stats[int64_t{tiling.channels} * 2 + channel] = variance;
  }
  if (writes && uses_batch_statistics) {
    const float decay = 1 - params.momentum;
    params.running_mean.set(channel, decay * old_mean + params.momentum * mean);
    params.running_var.set(
        channel, decay * old_variance + params.momentum * (variance * params.bessel_correction));
  }
  return {mean, weight * inverse_deviation, bias};
}

template <typename T, int V>
__global__ void __launch_bounds__(kMaxThreads)
    batch_norm_forward(const __grid_constant__ Tiling tiling,
                       const __grid_constant__ ForwardParams<T> params) {
  __shared__ Affine shared_affines[kMaxGroupChannels];
  const ThreadSlice<V> slice(tiling);
  sync_grid_dependency();
  Sums sums{};
  if (params.statistics == Statistics::batch_size) {
    sums = tiling.phases & kReduce ? sum_moments(slice, tiling, params.x) : slice.sum_partials();
  }
  if (tiling.phases == kReduce) return;

  Affine channel_value{}, affines[V];
  if (slice.owns_channel())
    channel_value =
        finalize_statistics(params, tiling, slice.get_channel(), sums, slice.writes_channel());
  slice.broadcast_to_lanes(channel_value, affines, shared_affines);

  struct Inputs {
    AlignedVector<T, V> x, residual;
  };
  slice.template for_each_vector<kApply, kInFlight<V>>(
      [&](bool exists, int64_t offset) {
        return Inputs{load_if<V>(exists, params.x + offset),
                      load_if<V>(exists && params.residual, params.residual + offset)};
      },
      [&](int64_t offset, const Inputs& inputs) {
        AlignedVector<float, V> z;
#pragma unroll
        for (int i = 0; i < V; ++i) z[i] = affines[i](to_float(inputs.x[i]));
        if (params.residual) {
#pragma unroll
          for (int i = 0; i < V; ++i) z[i] += to_float(inputs.residual[i]);
        }
        params.activation_function.apply(z);
        store_as_words(params.y + offset, convert<T>(z));
      });
}

}  // namespace
}  // namespace fastcnn::norm

void fastcnn::norm_forward(LaunchTarget target, const NormShape& shape, int moments_per_channel,
                           const void* moments, const void* x, const void* weight, const void* bias,
                           const void* residual, void* running_mean, void* running_var, void* y,
                           float* stats, double* workspace) {
  using namespace norm;
  const bool aligned = is_aligned(x) && is_aligned(residual) && is_aligned(y);
  Tiling tiling = make_tiling(target.device, shape, aligned, workspace);
  dispatch_dtype(shape.dtype, [&](auto zero) {
    using T = decltype(zero);
    const ForwardParams<T> params{static_cast<const T*>(x),
                                  static_cast<const T*>(residual),
                                  static_cast<T*>(y),
                                  {weight, shape.is_mixed_precision},
                                  {bias, shape.is_mixed_precision},
                                  {running_mean, shape.is_mixed_precision},
                                  {running_var, shape.is_mixed_precision},
                                  stats,
                                  shape.statistics,
                                  {shape.activation, shape.negative_slope},
                                  shape.eps,
                                  shape.momentum,
                                  static_cast<float>(1 / (1 - tiling.inverse_count))};
    if (moments) {
      tiling.partial_count = 1;
      launch(merge_moments<T>, ceil_div(tiling.channels, kReduceChannels), kReduceThreads, 0,
             target, tiling, params.x, static_cast<const Moments*>(moments), moments_per_channel);
    }
    launch_phases(
        tiling.lanes > 1 ? batch_norm_forward<T, kVectorWidth<T>> : batch_norm_forward<T, 1>,
        target, tiling, params, shape.statistics == Statistics::batch_size && !moments);
  });
}

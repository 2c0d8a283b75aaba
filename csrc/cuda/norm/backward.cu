// Batch norm's backward pass. z is the activation's input, and dz its gradient.
#include "common/activation.cuh"
#include "norm/tiling.cuh"

namespace fastcnn::norm {
namespace {

// With V = 8, the coefficients take 40 registers, which leaves fewer for loads.
template <int V>
constexpr int kInFlight = V == 1   ? 6
                          : V == 4 ? 4
                                   : 3;

// The tensors from which one phase computes dz. It also stores dz, unless `dz` is null.
template <typename T>
struct GradientSource {
  const T *grad, *relu_output, *x;
  T* dz;
  ActivationFunction activation_function;
};

template <typename T>
struct BackwardParams {
  GradientSource<T> reduce_source, apply_source;
  T* dx;
  ChannelVector<T> weight, bias, dweight, dbias;
  const float* stats;
  bool reduces, uses_batch_statistics;
};

// The batch statistics' term in dx, subtracted from dz: offset + (x - mean) * coefficient.
struct Correction {
  float offset, coefficient;
};

// Calls use(offset, dz, x) for each vector.
template <Phases kPhase, int V, typename T, typename Use>
__device__ __forceinline__ void for_each_gradient(const ThreadSlice<V>& slice,
                                                  const GradientSource<T>& source,
                                                  const Affine (&affines)[V], Use use) {
  struct Inputs {
    AlignedVector<T, V> grad, relu_output, x;
  };
  slice.template for_each_vector<kPhase, kInFlight<V>>(
      [&](bool exists, int64_t offset) {
        return Inputs{load_if<V>(exists, source.grad + offset),
                      load_if<V>(exists && source.relu_output, source.relu_output + offset),
                      load_if<V>(exists && source.x, source.x + offset)};
      },
      [&](int64_t offset, const Inputs& inputs) {
        AlignedVector<float, V> dz = convert<float>(inputs.grad), x = convert<float>(inputs.x);
        if (source.relu_output) {
          ActivationFunction{Activation::relu}.apply_backward(dz,
                                                              convert<float>(inputs.relu_output));
          if (source.dz) store_as_words(source.dz + offset, convert<T>(dz));
        } else if (source.activation_function.kind != Activation::none) {
          AlignedVector<float, V> z;
#pragma unroll
          for (int i = 0; i < V; ++i) z[i] = affines[i](x[i]);
          source.activation_function.apply_backward(dz, z);
        }
        use(offset, dz, x);
      });
}

// The sums of dz and of dz * (x - mean).
template <int V, typename T>
__device__ __forceinline__ Sums sum_gradient(const ThreadSlice<V>& slice,
                                             const GradientSource<T>& source,
                                             const Affine (&affines)[V]) {
  AlignedVector<float, V> sums{}, centered_sums{};
  for_each_gradient<kReduce>(slice, source, affines, [&](int64_t, const auto& dz, const auto& x) {
#pragma unroll
    for (int i = 0; i < V; ++i) {
      sums[i] += dz[i];
      centered_sums[i] += dz[i] * (x[i] - affines[i].mean);
    }
  });
  return slice.sum_lanes([&](int i) { return Sums{sums[i], centered_sums[i]}; });
}

template <typename T, int V>
__global__ void __launch_bounds__(kMaxThreads)
    batch_norm_backward(const __grid_constant__ Tiling tiling,
                        const __grid_constant__ BackwardParams<T> params) {
  __shared__ Affine affine_of_channel[kMaxGroupChannels];
  __shared__ Correction correction_of_channel[kMaxGroupChannels];
  const ThreadSlice<V> slice(tiling);
  sync_grid_dependency();
  Affine affine{0, 1, kNoBias}, affines[V];
  float inverse_deviation = 1;
  if (params.stats && slice.owns_channel()) {
    const int channel = slice.get_channel();
    inverse_deviation = params.stats[int64_t{tiling.channels} + channel];
    affine = {params.stats[channel], params.weight.get(channel, 1) * inverse_deviation,
              params.bias.get(channel, kNoBias)};
  }
  slice.broadcast_to_lanes(affine, affines, affine_of_channel);

  Sums sums{};
  if (params.reduces) {
    sums = tiling.phases & kReduce ? sum_gradient(slice, params.reduce_source, affines)
                                   : slice.sum_partials();
  }
  if (tiling.phases == kReduce) return;
  const double dweight = sums.second * inverse_deviation;
  if (slice.writes_channel()) {
    params.dweight.set(slice.get_channel(), static_cast<float>(dweight));
    params.dbias.set(slice.get_channel(), static_cast<float>(sums.first));
  }
  if (!params.dx && !params.apply_source.dz) return;

  Correction corrections[V];
  const Correction correction{
      static_cast<float>(sums.first * tiling.inverse_count),
      static_cast<float>(dweight * inverse_deviation * tiling.inverse_count)};
  slice.broadcast_to_lanes(correction, corrections, correction_of_channel);
  for_each_gradient<kApply>(
      slice, params.apply_source, affines, [&](int64_t offset, auto dx, const auto& x) {
        if (params.uses_batch_statistics) {
#pragma unroll
          for (int i = 0; i < V; ++i) {
            dx[i] -= corrections[i].offset + (x[i] - affines[i].mean) * corrections[i].coefficient;
          }
        }
#pragma unroll
        for (int i = 0; i < V; ++i) dx[i] *= affines[i].scale;
        if (params.dx) store_as_words(params.dx + offset, convert<T>(dx));
      });
}

}  // namespace
}  // namespace fastcnn::norm

void fastcnn::norm_backward(LaunchTarget target, const NormShape& shape, const void* grad,
                            const void* x, const void* weight, const void* bias,
                            const void* relu_output, const float* stats, void* dx, void* dweight,
                            void* dbias, void* dresidual, double* workspace) {
  using namespace norm;
  const bool aligned = is_aligned(grad) && is_aligned(x) && is_aligned(relu_output) &&
                       is_aligned(dx) && is_aligned(dresidual);
  const Tiling tiling = make_tiling(target.device, shape, aligned, workspace);
  const bool uses_batch_statistics = shape.statistics == Statistics::batch_size;
  const bool reduces = dweight || dbias || (uses_batch_statistics && dx);
  const bool recomputes = !relu_output && shape.activation != Activation::none;
  dispatch_dtype(shape.dtype, [&](auto zero) {
    using T = decltype(zero);
    const GradientSource<T> reduce_source{
        static_cast<const T*>(grad), static_cast<const T*>(relu_output), static_cast<const T*>(x),
        static_cast<T*>(dresidual), ActivationFunction{shape.activation, shape.negative_slope}};
    GradientSource<T> apply_source = reduce_source;
    // Reading the stored dz saves a second read of `relu_output`.
    if (reduces && dresidual)
      apply_source = {reduce_source.dz, nullptr, reduce_source.x, nullptr, {Activation::none}};
    if (!uses_batch_statistics && !recomputes) apply_source.x = nullptr;
    const BackwardParams<T> params{reduce_source,
                                   apply_source,
                                   static_cast<T*>(dx),
                                   {weight, shape.is_mixed_precision},
                                   {bias, shape.is_mixed_precision},
                                   {dweight, shape.is_mixed_precision},
                                   {dbias, shape.is_mixed_precision},
                                   stats,
                                   reduces,
                                   uses_batch_statistics};
    launch_phases(
        tiling.lanes > 1 ? batch_norm_backward<T, kVectorWidth<T>> : batch_norm_backward<T, 1>,
        target, tiling, params, reduces);
  });
}

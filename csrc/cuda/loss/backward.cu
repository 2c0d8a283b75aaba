// The backward pass: the saved gradient times the incoming gradient.
#include <algorithm>

#include "common/launch.cuh"
#include "loss/rows.cuh"

namespace fastcnn {
namespace loss {
namespace {

constexpr int kThreads = 256, kInFlight = 4;
// A single wave of blocks, so that the launch ends quickly when the factor is 1.
constexpr int kBlocksPerMultiprocessor = 4;

// Loads the incoming gradients of N consecutive logits, for Reduction::none.
template <int N, typename T>
__device__ __forceinline__ AlignedVector<float, N> load_row_factors(const LossShape& shape,
                                                                    const T* grad, int64_t first) {
  const int per_sample = shape.classes * shape.positions;
  int64_t sample = first / per_sample;
  int index_in_sample = first - sample * per_sample, position = index_in_sample % shape.positions;
  AlignedVector<float, N> factors;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    factors[i] = to_float(grad[sample * shape.positions + position]);
    if (++position == shape.positions) position = 0;
    if (++index_in_sample == per_sample) index_in_sample = 0, ++sample;
  }
  return factors;
}

template <typename T, int V, bool kPerRow>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    scale_grad_logits(LossShape shape, const T* grad, const GradLogit<T>* grad_logits, T* dlogits) {
  sync_grid_dependency();
  const float factor = to_float(*grad);
  if (!kPerRow && factor == 1 && static_cast<const void*>(grad_logits) == dlogits) return;

  const auto scale = [&](auto values, int64_t first) {
    constexpr int N = sizeof(values) / sizeof(GradLogit<T>);
    auto scaled = kPerRow ? load_row_factors<N>(shape, grad, first) : broadcast<N>(factor);
#pragma unroll
    for (int i = 0; i < N; ++i) scaled[i] *= to_float(values[i]);
    store_as_words(dlogits + first, convert<T>(scaled));
  };
  const int64_t elements = shape.batch_size * shape.classes * shape.positions;
  const int64_t vectorized_elements = elements / V * V, step = int64_t{gridDim.x} * kThreads * V;
  const int thread = blockIdx.x * kThreads + threadIdx.x;
#pragma unroll 1
  for (int64_t first = thread * V; first < vectorized_elements; first += kInFlight * step) {
    AlignedVector<GradLogit<T>, V> vectors[kInFlight];
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      vectors[k] =
          load_if<V>(first + k * step < vectorized_elements, grad_logits + first + k * step);
    }
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      if (first + k * step < vectorized_elements) scale(vectors[k], first + k * step);
    }
  }
  if (const int64_t last = vectorized_elements + thread; V > 1 && last < elements) {
    scale(load<1>(grad_logits + last), last);
  }
}

template <typename T, int V>
void launch_scale(LaunchTarget target, const LossShape& shape, const void* grad,
                  const void* grad_logits, void* dlogits) {
  const int blocks =
      std::min<int64_t>(ceil_div(shape.batch_size * shape.classes * shape.positions, kThreads * V),
                        kBlocksPerMultiprocessor * get_multiprocessor_count(target.device));
  launch(shape.reduction == Reduction::none ? scale_grad_logits<T, V, true>
                                            : scale_grad_logits<T, V, false>,
         blocks, kThreads, 0, target, shape, static_cast<const T*>(grad),
         static_cast<const GradLogit<T>*>(grad_logits), static_cast<T*>(dlogits));
}

}  // namespace
}  // namespace loss

void loss_backward(LaunchTarget target, const LossShape& shape, const void* grad,
                   const void* grad_logits, void* dlogits) {
  using namespace loss;
  dispatch_dtype(shape.dtype, [&](auto zero) {
    using T = decltype(zero);
    const bool is_vectorizable = is_aligned(grad_logits) && is_aligned(dlogits);
    (is_vectorizable ? launch_scale<T, kLanes<T>> : launch_scale<T, 1>)(target, shape, grad,
                                                                        grad_logits, dlogits);
  });
}

}  // namespace fastcnn

// The cross-entropy of one row, and the readers with which a thread group iterates over a row.
//
// Every option is a choice of target weights t: the loss is -sum(t * log p), and its gradient is
// p * sum(t) - t.
#pragma once

// An out-of-range target must fail the assertion in release builds too.
#undef NDEBUG
#include <cassert>
#include <cfloat>

#include "common/launch.cuh"
#include "common/reductions.cuh"
#include "common/shared_copy.cuh"
#include "loss/loss.h"

namespace fastcnn::loss {

template <typename T>
using GradLogit = std::conditional_t<std::is_same_v<T, __half>, float, T>;

// Elements per vector: 16 bytes of the gradient, as wider stores would each fill half a sector.
template <typename T>
constexpr int kLanes = kVectorWidth<GradLogit<T>>;

// An out-of-range row has classes = 0, and its thread group only takes part in reductions.
template <typename T>
struct Row {
  const T* logits;
  const T* probabilities;     // Null for class targets.
  const int64_t* label;       // Null for soft targets.
  GradLogit<T>* grad_logits;  // May be null.
  int classes;
  int stride;
};

// A reader's for_each(visit) calls visit(vector, first_class) on this thread's part of the row.

// Keeps up to kMaxVectors vectors and one scalar in registers.
template <typename T, int V, int kMaxVectors>
struct RegisterReader {
  static constexpr int kWidth = V;
  static constexpr bool kIsInRegisters = true;

  __device__ __forceinline__ RegisterReader(const Row<T>& row, const ThreadGroup& thread_group,
                                            int = 0)
      : split(row.logits, row.classes),
        thread_group(thread_group),
        count(thread_group.count_thread_items(split.vector_count)) {
    const T* start = row.logits + split.get_vector_offset(thread_group.lane) * row.stride;
    const int step = make_opaque(thread_group.size * V * row.stride);
#pragma unroll
    for (int k = 0; k < kMaxVectors; ++k) {
      vectors[k] = load_if<V>(k < count, start + k * step);
    }
    scalar = load_if<1>(V > 1 && thread_group.lane < split.scalar_count,
                        row.logits + split.get_scalar_offset(thread_group.lane));
  }

  template <bool kReverse = false, typename Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
    if (V > 1 && thread_group.lane < split.scalar_count)
      visit(scalar, split.get_scalar_offset(thread_group.lane));
    const int first = make_opaque(split.get_vector_offset(thread_group.lane)),
              step = make_opaque(thread_group.size * V);
#pragma unroll
    for (int k = 0; k < kMaxVectors; ++k) {
      if (k >= count) break;
      // Without the barrier, the compiler keeps float32 copies between passes and spills.
      visit(make_opaque(vectors[k]), first + k * step);
    }
  }

  AlignedSplit<V> split;
  ThreadGroup thread_group;
  int count;
  AlignedVector<T, V> vectors[kMaxVectors];
  AlignedVector<T, 1> scalar;
};

// Reads the row in each pass, kInFlight vectors at a time. The first `max_cached_vectors` are read
// from global memory only once: each thread copies its own to shared memory.
template <typename T, int V, int kInFlight>
struct StreamingReader {
  static constexpr int kWidth = V;
  static constexpr bool kIsInRegisters = false;

  __device__ __forceinline__ StreamingReader(const Row<T>& row, const ThreadGroup& thread_group,
                                             int max_cached_vectors)
      : row(row), split(row.logits, row.classes), thread_group(thread_group) {
    if constexpr (V > 1) {
      cached_vectors = min(max_cached_vectors, split.vector_count);
#pragma unroll 4
      for (int i = thread_group.lane; i < cached_vectors; i += thread_group.size) {
        __pipeline_memcpy_async(get_dynamic_shared<T>() + i * V,
                                row.logits + split.get_vector_offset(i), V * sizeof(T));
      }
      __pipeline_commit();
    }
  }

  // kReverse starts with the most recently cached elements.
  template <bool kReverse = false, typename Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
    if (V > 1 && thread_group.lane < split.scalar_count) {
      visit(load<1>(row.logits + split.get_scalar_offset(thread_group.lane)),
            split.get_scalar_offset(thread_group.lane));
    }
    const auto get_offset = [&](int i) {
      return split.get_vector_offset(kReverse ? split.vector_count - 1 + cached_vectors - i : i);
    };
#pragma unroll 1
    for (int first = cached_vectors + thread_group.lane; first < split.vector_count;
         first += kInFlight * thread_group.size) {
      AlignedVector<T, V> vectors[kInFlight];
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        const int i = first + k * thread_group.size;
        vectors[k] = load_if<V>(i < split.vector_count, row.logits + get_offset(i) * row.stride);
      }
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        const int i = first + k * thread_group.size;
        if (i < split.vector_count) visit(vectors[k], get_offset(i));
      }
    }
    if constexpr (V > 1) {
      __pipeline_wait_prior(0);
#pragma unroll 2
      for (int i = thread_group.lane; i < cached_vectors; i += thread_group.size) {
        visit(load<V>(get_dynamic_shared<T>() + i * V), split.get_vector_offset(i));
      }
    }
  }

  Row<T> row;
  AlignedSplit<V> split;
  ThreadGroup thread_group;
  int cached_vectors = 0;
};

// __expf takes three more instructions, to support denormal results.
__device__ __forceinline__ float fast_exp(float x) {
  x *= 1.44269504f;
#ifdef FASTCNN_HOST_EMULATION
  return exp2f(x);
#else
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#endif
}

// Returns a class target's contribution to a mean's divisor.
template <typename T>
__device__ __forceinline__ float get_label_weight(const LossShape& shape, const T* weight,
                                                  int64_t label) {
  if (label == shape.ignore_index || label < 0 || label >= shape.classes) return 0;
  return weight ? to_float(weight[label]) : 1;
}

// Returns the row's loss, and writes its gradient times `scale`. With kDense every class has a
// target weight, from smoothing or a soft target. Without it only the label has.
template <bool kDense, typename T, typename RowReader>
__device__ __forceinline__ float compute_row_loss(const LossShape& shape, const T* weight,
                                                  float scale, const Row<T>& row,
                                                  const ThreadGroup& thread_group,
                                                  const RowReader& reader) {
  const bool has_label = row.classes > 0 && !(kDense && shape.soft_target);
  const int64_t raw_label = has_label ? *row.label : shape.ignore_index;
  const bool is_class_index = raw_label >= 0 && raw_label < shape.classes;
  const bool target_is_class_index_or_ignore_index =
      is_class_index || raw_label == shape.ignore_index;
  const int label = is_class_index && raw_label != shape.ignore_index ? raw_label : -1;
  const float label_target_weight =
      get_label_weight(shape, weight, raw_label) * (1 - shape.smoothing);
  const float label_logit = label >= 0 ? to_float(row.logits[label * row.stride]) : 0;
  const bool is_ignored = label < 0 && (has_label || row.classes == 0);

  const float uniform = shape.smoothing / shape.classes;
  const auto load_target_weights = [&](auto logits, int first) {
    constexpr int N = sizeof(logits) / sizeof(T);
    const auto soft = load_if<N>(shape.soft_target, row.probabilities + first * row.stride);
    AlignedVector<float, N> target_weights;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      target_weights[i] = to_float(soft[i]) * (1 - shape.smoothing) + uniform;
      if (weight) target_weights[i] *= to_float(weight[first + i]);
    }
    return target_weights;
  };

  // max_logit starts finite, so that a thread that reads only -inf sums zeros and not NaN.
  float max_logit = -FLT_MAX, sum = 0, total_weight = 0;
  const auto update_max_logit = [&](auto logits, int) {
#pragma unroll
    for (const T logit : logits.values) max_logit = fmaxf(max_logit, to_float(logit));
  };
  if constexpr (RowReader::kIsInRegisters) {
    reader.for_each(update_max_logit);
    max_logit = thread_group.reduce(max_logit, Max{}, -FLT_MAX);
  }
  reader.for_each([&](auto logits, int first) {
    if constexpr (!RowReader::kIsInRegisters) {
      const float old_max_logit = max_logit;
      update_max_logit(logits, first);
      sum *= fast_exp(old_max_logit - max_logit);
    }
#pragma unroll
    for (const T logit : logits.values) sum += fast_exp(to_float(logit) - max_logit);
    if constexpr (kDense) {
      const auto target_weights = load_target_weights(logits, first);
#pragma unroll
      for (const float target_weight : target_weights.values) total_weight += target_weight;
    }
  });
  if constexpr (!RowReader::kIsInRegisters) {
    const float thread_max_logit = max_logit;
    max_logit = thread_group.reduce(max_logit, Max{}, -FLT_MAX);
    sum *= fast_exp(thread_max_logit - max_logit);
  }
  sum = thread_group.reduce(sum);
  total_weight = label_target_weight + (kDense ? thread_group.reduce(total_weight) : 0);

  // An ignored row's gradient is zero even if `scale` is infinite, but NaN logits still propagate.
  if (is_ignored) scale = 0;
  const float softmax_scale = total_weight * scale / sum;
  float weighted_distance = 0;  // sum(t * (max_logit - logit))
  if (kDense || row.grad_logits) {
    reader.template for_each<true>([&](auto logits, int first) {
      constexpr int N = sizeof(logits) / sizeof(T);
      AlignedVector<float, N> grad_logits, target_weights;
      if constexpr (kDense) target_weights = load_target_weights(logits, first);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const float shifted_logit = to_float(logits[i]) - max_logit;
        grad_logits[i] = fast_exp(shifted_logit) * softmax_scale;
        if (first + i == label) grad_logits[i] -= label_target_weight * scale;
        if constexpr (kDense) {
          grad_logits[i] -= target_weights[i] * scale;
          weighted_distance -= target_weights[i] * shifted_logit;
        }
      }
      if (row.grad_logits)
        store_as_words(row.grad_logits + first * row.stride, convert<GradLogit<T>>(grad_logits));
    });
  }
  if constexpr (kDense) weighted_distance = thread_group.reduce(weighted_distance);
  if (label >= 0) weighted_distance += label_target_weight * (max_logit - label_logit);
  const float loss = is_ignored ? 0 : total_weight * logf(sum) + weighted_distance;
  // Asserted last, when few registers are live across the call. Above, a bad target is ignored.
  assert(target_is_class_index_or_ignore_index);
  return loss;
}

}  // namespace fastcnn::loss

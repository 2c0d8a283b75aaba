// Cross-entropy and its gradient, vectorized over either classes or samples.
//
// All options reduce to a target weight t[c] per class. With p = softmax(logits) and T = sum(t),
// the loss is -sum(t * log(p)), and grad_logits is p * T - t.
#pragma once

#include <limits>

#include "runtime/vector_math.h"

namespace fastcnn::FASTCNN_ISA::cross_entropy {

enum class TargetKind { kClassIndex, kSmoothed, kProbabilities };

struct LossParams {
  Index classes;
  const float* weights;  // May be null.
  float confidence,
      uniform_weight;  // 1 - label_smoothing, and label_smoothing / classes.
  float scale;         // The reciprocal of the reduction's divisor.
};

// The samples of one vector.
struct Samples {
  const float* logits;
  const float* probabilities;  // Only for TargetKind::kProbabilities.
  float* grad_logits;          // May be null, or alias `logits`.
  IntVec target{};             // Only for class-index targets.
  Vec class_weight{};
  IntVec is_counted = splat_int(-1);
};

// Vectorizes over the classes of one sample.
struct ClassLanes {
  static constexpr Index kClassesPerVector = kLanes;

  template <class Body>
  static FASTCNN_INLINE void for_each_class(Range classes, const Body& body) {
    IntVec class_indices = get_lane_indices() + static_cast<int>(classes.begin);
    for_each_vector(classes.size(), [&](Index i, int count) FASTCNN_INLINE_LAMBDA {
      body(classes.begin + i, count, class_indices);
      class_indices += kLanes;
    });
  }
  static FASTCNN_INLINE Vec load_weights(const float* all, Index offset, int count) {
    return load(all + offset, count);
  }
  static FASTCNN_INLINE Vec reduce_total(Vec v) { return splat(reduce_sum(v)); }
  static FASTCNN_INLINE Vec reduce_maximum(Vec v) { return splat(reduce_max(v)); }
  // Prefetches the next row, which overlaps its loads with this row's arithmetic.
  static FASTCNN_INLINE void prefetch(const float* address, Index classes) {
    __builtin_prefetch(address + classes, 0, 2);
  }
};

// Vectorizes over samples, with one vector per class.
struct SampleLanes {
  static constexpr Index kClassesPerVector = 1;

  template <class Body>
  static FASTCNN_INLINE void for_each_class(Range classes, const Body& body) {
    IntVec class_indices = splat_int(static_cast<int>(classes.begin));
    for (Index c = classes.begin; c < classes.end; ++c, class_indices += 1) {
      body(c * kLanes, kLanes, class_indices);
    }
  }
  static FASTCNN_INLINE Vec load_weights(const float* all, Index offset, int) {
    return splat(all[offset / kLanes]);
  }
  static FASTCNN_INLINE Vec reduce_total(Vec v) { return v; }
  static FASTCNN_INLINE Vec reduce_maximum(Vec v) { return v; }
  static FASTCNN_INLINE void prefetch(const float*, Index) {}
};

FASTCNN_INLINE Vec pad_lanes(float padding, Vec v, int count) {
  return is_known_full(count) ? v : select(make_prefix_mask(count), v, splat(padding));
}

// Returns each lane's loss, and writes grad_logits.
template <class Lanes, TargetKind kTargetKind>
FASTCNN_INLINE Vec compute_cross_entropy(const LossParams params, const Samples samples) {
  constexpr bool kDense = kTargetKind != TargetKind::kClassIndex,
                 kHasClass = kTargetKind != TargetKind::kProbabilities;
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  const Range classes{0, params.classes};

  // The target weights of a vector of classes, excluding `label_weight`.
  const auto get_dense_weight = [&](Index offset, int count) FASTCNN_INLINE_LAMBDA {
    Vec target_weight = splat(params.uniform_weight);
    if constexpr (!kHasClass)
      target_weight += load(samples.probabilities + offset, count) * params.confidence;
    return params.weights ? target_weight * Lanes::load_weights(params.weights, offset, count)
                          : target_weight;
  };

  Vec max_logit = splat(-kInfinity);
  Lanes::for_each_class(classes, [&](Index offset, int count, IntVec) FASTCNN_INLINE_LAMBDA {
    max_logit = max(pad_lanes(-kInfinity, load(samples.logits + offset, count), count), max_logit);
  });
  max_logit = Lanes::reduce_maximum(max_logit);

  // Sum in blocks, to limit the rounding error for many classes.
  constexpr Index kBlockClasses = 64 * Lanes::kClassesPerVector;
  Vec exp_sum{}, target_weight_sum{}, weighted_sum{}, target_logit{};
  for (Index first = 0; first < classes.end; first += kBlockClasses) {
    Vec exps{}, weight_sums{}, weighted{};
    const Range block{first, std::min(first + kBlockClasses, classes.end)};
    Lanes::for_each_class(
        block, [&](Index offset, int count, IntVec class_indices) FASTCNN_INLINE_LAMBDA {
          Lanes::prefetch(samples.logits + offset, classes.end);
          const Vec shifted = load(samples.logits + offset, count) - max_logit;
          const Vec e = vector_math::exp(pad_lanes(-kInfinity, shifted, count));
          exps += e;
          if (samples.grad_logits) store(samples.grad_logits + offset, e, count);
          if constexpr (kHasClass)
            target_logit = select(class_indices == samples.target, shifted, target_logit);
          if constexpr (kDense) {
            const Vec target_weight = pad_lanes(0, get_dense_weight(offset, count), count);
            weight_sums += target_weight;
            weighted += target_weight * shifted;
          }
        });
    exp_sum += exps, target_weight_sum += weight_sums, weighted_sum += weighted;
  }

  exp_sum = Lanes::reduce_total(exp_sum);
  const Vec log_sum = vector_math::log(exp_sum),
            label_weight = samples.class_weight * params.confidence;
  Vec loss{}, total_weight{};
  if constexpr (kDense) {
    total_weight = Lanes::reduce_total(target_weight_sum);
    loss = total_weight * log_sum - Lanes::reduce_total(weighted_sum);
  }
  if constexpr (kHasClass) {
    total_weight += label_weight;
    loss += label_weight * (log_sum - Lanes::reduce_total(target_logit));
  }

  if (samples.grad_logits) {
    const Vec ratio = total_weight / exp_sum;
    // An ignored sample is multiplied by zero instead of cleared, because torch propagates its NaN.
    const Vec scale = select(samples.is_counted, splat(params.scale), Vec{});
    Lanes::for_each_class(
        classes, [&](Index offset, int count, IntVec class_indices) FASTCNN_INLINE_LAMBDA {
          Vec target_weight =
              kHasClass ? select(class_indices == samples.target, label_weight, Vec{}) : Vec{};
          if constexpr (kDense) target_weight += get_dense_weight(offset, count);
          store(samples.grad_logits + offset,
                (load(samples.grad_logits + offset, count) * ratio - target_weight) * scale, count);
        });
  }
  return select(samples.is_counted, loss, Vec{});
}

}  // namespace fastcnn::FASTCNN_ISA::cross_entropy

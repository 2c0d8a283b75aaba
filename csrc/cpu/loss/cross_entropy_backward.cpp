// The backward pass of cross-entropy, which scales the grad_logits saved by the forward pass.
#include "runtime/simd.h"

namespace fastcnn::FASTCNN_ISA {
namespace {

class CrossEntropyBackward final : public Plan {
 public:
  explicit CrossEntropyBackward(const Options& options)
      : batch_size_(options.integer("batch_size")),
        classes_(options.integer("classes")),
        positions_(options.integer("positions")),
        reduces_(options.text("reduction") != "none") {}

  void run(const Tensors& tensors, ParallelContext context) const override {
    const float* factors = tensors.get<float>(LossBackwardOperand::kGradLoss);
    const Scaling scaling{tensors.get<float>(LossBackwardOperand::kSavedGradLogits),
                          tensors.get<float>(LossBackwardOperand::kGradLogits)};
    const Index size = batch_size_ * classes_ * positions_;
    context = context.limit_by_work(size);
    if (reduces_) {
      if (*factors == 1 && scaling.grad_logits == scaling.result) return;
      context.parallel_for(size, [&](Range partition) { scaling.scale_by(*factors, partition); });
    } else if (positions_ > 1) {
      context.parallel_for(batch_size_ * classes_, [&](Range planes) {
        for (Index i = planes.begin; i < planes.end; ++i) {
          scaling.scale_by(factors + i / classes_ * positions_,
                           {i * positions_, (i + 1) * positions_});
        }
      });
    } else {
      context.parallel_for(batch_size_, [&](Range rows) { scale_rows(scaling, factors, rows); });
    }
  }

 private:
  struct Scaling {
    void scale_by(float factor, Range part) const {
      apply(part, [=](Index, int) { return splat(factor); });
    }

    void scale_by(const float* factors, Range part) const {
      apply(part, [=](Index i, int count) { return load(factors + i, count); });
    }

    template <class Factors>
    FASTCNN_INLINE void apply(Range part, const Factors& factors) const {
      const float* from = grad_logits + part.begin;
      float* to = result + part.begin;
      for_each_vector(part.size(), [&](Index i, int count) FASTCNN_INLINE_LAMBDA {
        // An ignored sample's gradient stays zero even if its factor is not finite.
        const Vec v = load(from + i, count);
        store(to + i, select(v == 0, v, v * factors(i, count)), count);
      });
    }

    const float* grad_logits;
    float* result;
  };

  void scale_rows(const Scaling& scaling, const float* factors, Range rows) const {
    const Index classes = classes_;
    if (classes > kLanes) {
      for (Index row = rows.begin; row < rows.end; ++row) {
        scaling.scale_by(factors[row], {row * classes, (row + 1) * classes});
      }
      return;
    }
    // For short rows, expand the factors to one per element, so that full vectors can be used.
    constexpr Index kRows = 128;
    float expanded_factors[kRows * kLanes];
    for (Index first = rows.begin; first < rows.end; first += kRows) {
      const Index count = std::min(kRows, rows.end - first);
      for (Index i = 0; i < count; ++i)
        store(expanded_factors + i * classes, splat(factors[first + i]));
      scaling.scale_by(expanded_factors, {first * classes, (first + count) * classes});
    }
  }

  Index batch_size_, classes_, positions_;
  bool reduces_;
};

}  // namespace

PlanPtr loss_backward(const Options& options) {
  return std::make_unique<CrossEntropyBackward>(options);
}

}  // namespace fastcnn::FASTCNN_ISA

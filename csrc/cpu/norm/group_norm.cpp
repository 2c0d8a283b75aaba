// Group norm with fused residual and activation. It runs batch norm's two passes on one image, or
// in NCHW on a few groups, at a time, so that the second pass reads from the cache.
#include "norm/passes.h"

namespace fastcnn::FASTCNN_ISA {
namespace norm {
namespace {

class GroupNormPlan : public Plan {
 public:
  explicit GroupNormPlan(const Options& options)
      : layout_(Layout::from_options(options, 1)),
        activation_(Activation::from_options(options)),
        batch_size_(options.integer("batch_size")),
        group_count_(options.integer("groups")),
        group_size_(layout_.channels / group_count_) {}

 protected:
  // One image's row in each half of the `stats` tensor.
  struct Stats {
    float *mean, *invstd;
  };

  Stats get_stats(float* stats, Index image) const {
    return {stats + image * group_count_, stats + (batch_size_ + image) * group_count_};
  }

  Range get_groups(const ChannelIterator& iterator) const {
    return {iterator.channels.begin / group_size_, iterator.channels.end / group_size_};
  }

  void fill_table(const ChannelIterator& iterator, Stats stats, const float* weight,
                  const float* bias) const {
    const CoefficientTable& table = iterator.table;
    expand_groups(get_groups(iterator), group_size_, stats.mean, table.mean);
    expand_groups(get_groups(iterator), group_size_, stats.invstd, table.scale());
    table.fill(iterator.channels, {table.mean, table.scale(), weight, bias});
  }

  Layout layout_;  // Of one image.
  Activation activation_;
  Index batch_size_, group_count_, group_size_;
};

class Forward final : public GroupNormPlan {
 public:
  explicit Forward(const Options& options)
      : GroupNormPlan(options),
        statistics_pass_(layout_, group_size_),
        eps_(static_cast<float>(options.real("eps"))) {}

  void run(const Tensors& tensors, ParallelContext context) const override {
    const auto get = [&](AffineOperand operand) { return tensors.get<float>(operand); };
    const Scratch<float> local_stats(2 * batch_size_ * group_count_);
    float* const all_stats = get(AffineOperand::kStats) ?: local_stats.data();
    const auto run_block = [&](Index image, const ChannelIterator& iterator) {
      const Index offset = image * layout_.size;
      const float* x = get(AffineOperand::kInput) + offset;
      const Stats stats = get_stats(all_stats, image);
      float* const variance = stats.invstd;
      statistics_pass_.run(iterator, x, stats.mean, variance);
      compute_invstd(get_groups(iterator), variance, eps_, stats.invstd);
      fill_table(iterator, stats, get(AffineOperand::kWeight), get(AffineOperand::kBias));
      write_output(iterator, activation_, x, advance_pointer(get(AffineOperand::kResidual), offset),
                   get(AffineOperand::kOutput) + offset);
    };
    for_each_image_block(layout_, batch_size_, group_size_, context, run_block);
  }

 private:
  StatisticsPass statistics_pass_;
  float eps_;
};

class Backward final : public GroupNormPlan {
 public:
  using GroupNormPlan::GroupNormPlan;

  void run(const Tensors& tensors, ParallelContext context) const override {
    using enum NormBackwardOperand;
    const auto get = [&](NormBackwardOperand operand) { return tensors.get<float>(operand); };
    const GradientSource batch_source{get(kGradOutput), get(kInput), get(kReluOutput)};
    // The second pass recomputes only a ReLU's gradient from x. It reads any other from `dz`.
    const bool recomputes_relu = activation_.kind == Activation::kRelu && !batch_source.output;
    const bool stores_dz = activation_.kind != Activation::kNone && !recomputes_relu;
    float* const batch_dz = stores_dz ? get(kGradResidual) ?: get(kGradInput) : nullptr;
    const Index channels = layout_.channels;
    const Scratch<DoubleSumPair> batch_totals(batch_size_ * channels);

    const auto run_block = [&](Index image, const ChannelIterator& iterator) {
      const Index offset = image * layout_.size;
      const GradientSource source = batch_source.advance(offset);
      float *dz = advance_pointer(batch_dz, offset), *dx = advance_pointer(get(kGradInput), offset);
      DoubleSumPair* totals = &batch_totals[image * channels];
      const Stats stats = get_stats(get(kStats), image);
      fill_table(iterator, stats, get(kWeight), get(kBias));
      sum_gradients(iterator, activation_, source, dz, nullptr, totals + iterator.channels.begin);
      fill_gradient_terms(iterator, stats.invstd, totals);
      if (!dx) return;
      if (recomputes_relu) return write_input_gradient<Activation::kRelu>(iterator, source, dx);
      write_input_gradient<Activation::kNone>(iterator, {dz ?: source.grad, source.x, nullptr}, dx);
    };
    for_each_image_block(layout_, batch_size_, group_size_, context, run_block);
    reduce_to_parameter(batch_totals.data(), &DoubleSumPair::first, batch_size_, channels, {0, 1},
                        get(kGradBias));
    reduce_to_parameter(batch_totals.data(), &DoubleSumPair::second, batch_size_, channels, {0, 1},
                        get(kGradWeight));
  }

 private:
  // Also scales the second sums, which makes them this image's share of the weight's gradient.
  void fill_gradient_terms(const ChannelIterator& iterator, const float* invstd,
                           DoubleSumPair* totals) const {
    const CoefficientTable& table = iterator.table;
    const double inverse_count = 1.0 / (group_size_ * layout_.pixels);
    const Range groups = get_groups(iterator);
    for (Index group = groups.begin; group < groups.end; ++group) {
      const Range channels{group * group_size_, (group + 1) * group_size_};
      DoubleSumPair sums{};
      for (Index c = channels.begin; c < channels.end; ++c) {
        totals[c].second *= invstd[group];
        sums += {totals[c].first * table.scale()[c], totals[c].second * table.scale()[c]};
      }
      for (Index c = channels.begin; c < channels.end; ++c) {
        table.grad_mean()[c] = static_cast<float>(sums.first * inverse_count);
        table.grad_slope()[c] = static_cast<float>(sums.second * inverse_count * invstd[group]);
      }
    }
  }

  // A channel's scale cannot be factored out as in batch norm: it may be zero.
  template <int kKind>
  static void write_input_gradient(const ChannelIterator& iterator, GradientSource source,
                                   float* dx) {
    iterator.map([=](const Coefficients& k, Index offset, int count) FASTCNN_INLINE_LAMBDA {
      const Vec x = load(source.x + offset, count);
      const Vec dz = FixedActivation<kKind>{}.compute_gradient(load(source.grad + offset, count),
                                                               k.normalize(x));
      store(dx + offset, dz * k.scale - k.grad_mean - (x - k.mean) * k.grad_slope, count);
    });
  }
};

}  // namespace
}  // namespace norm

PlanPtr group_norm_forward(const Options& options) {
  return std::make_unique<norm::Forward>(options);
}

PlanPtr group_norm_backward(const Options& options) {
  return std::make_unique<norm::Backward>(options);
}

}  // namespace fastcnn::FASTCNN_ISA

// Batch norm with fused residual and activation: one pass for the statistics, one for the output.
#include "norm/passes.h"

namespace fastcnn::FASTCNN_ISA {
namespace norm {
namespace {

// The rows of the `stats` tensor.
struct Stats {
  float *mean, *invstd, *variance;
};

class Forward final : public Plan {
 public:
  explicit Forward(const Options& options)
      : layout_(Layout::from_options(options, options.integer("batch_size"),
                                     options.text("statistics") != "none")),
        statistics_pass_(layout_, 1),
        activation_(Activation::from_options(options)),
        uses_batch_statistics_(options.text("statistics") == "batch"),
        has_precomputed_statistics_(options.flag("has_precomputed_statistics")),
        is_deferred_(options.flag("output_deferred")),
        eps_(static_cast<float>(options.real("eps"))),
        momentum_(options.real("momentum")) {}

  void run(const Tensors& tensors, ParallelContext context) const override {
    const float* x = tensors.get<float>(NormForwardOperand::kInput);
    float *running_mean = tensors.get<float>(NormForwardOperand::kRunningMean),
          *running_variance = tensors.get<float>(NormForwardOperand::kRunningVariance);
    const Index channels = layout_.channels;
    const Scratch<float> local_stats(3 * channels);
    float* rows = tensors.get<float>(NormForwardOperand::kStats)
                      ? tensors.get<float>(NormForwardOperand::kStats)
                      : local_stats.data();
    const Stats stats{rows, rows + channels, rows + 2 * channels};

    for_each_channel_block(
        layout_, uses_batch_statistics_ && !has_precomputed_statistics_, context,
        [&](const ChannelIterator& iterator) {
          const auto [begin, end] = iterator.channels;
          if (uses_batch_statistics_) {
            if (!has_precomputed_statistics_)
              statistics_pass_.run(iterator, x, stats.mean, stats.variance);
          } else if (running_mean) {
            std::copy(running_mean + begin, running_mean + end, stats.mean + begin);
            std::copy(running_variance + begin, running_variance + end, stats.variance + begin);
          }
          CoefficientTable::Source source{};
          if (uses_batch_statistics_ || running_mean) {
            compute_invstd(iterator.channels, stats.variance, eps_, stats.invstd);
            source = {stats.mean, stats.invstd, tensors.get<float>(NormForwardOperand::kWeight),
                      tensors.get<float>(NormForwardOperand::kBias)};
          }
          float* const y = tensors.get<float>(NormForwardOperand::kOutput);
          if (is_deferred_) {
            return CoefficientTable{y + layout_.size, channels}.fill(iterator.channels, source);
          }
          iterator.table.fill(iterator.channels, source);
          write_output(iterator, activation_, x, tensors.get<float>(NormForwardOperand::kResidual),
                       y);
        });
    // Updated last, so that an allocation failure leaves all running statistics unchanged.
    if (uses_batch_statistics_ && running_mean)
      update_running_statistics({0, channels}, stats, running_mean, running_variance);
  }

 private:
  void update_running_statistics(Range channels, Stats stats, float* mean, float* variance) const {
    const double momentum = momentum_, decay = 1 - momentum, count = layout_.get_channel_size();
    const double unbiased_momentum = momentum * count / (count - 1);
    for (Index c = channels.begin; c < channels.end; ++c) {
      mean[c] = static_cast<float>(decay * mean[c] + momentum * stats.mean[c]);
      variance[c] = static_cast<float>(decay * variance[c] + unbiased_momentum * stats.variance[c]);
    }
  }

  Layout layout_;
  StatisticsPass statistics_pass_;
  Activation activation_;
  bool uses_batch_statistics_;
  bool has_precomputed_statistics_;  // The preceding conv has stored the mean and variance.
  bool is_deferred_;  // The output is x, to which only the coefficients are appended.
  float eps_;
  double momentum_;
};

}  // namespace
}  // namespace norm

PlanPtr norm_forward(const Options& options) { return std::make_unique<norm::Forward>(options); }

}  // namespace fastcnn::FASTCNN_ISA

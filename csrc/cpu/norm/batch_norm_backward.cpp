// The backward pass of batch norm. The first pass computes `dz`, the gradient before the
// activation, and its sums. With batch statistics, a second pass uses the sums to compute `dx`.
#include "norm/passes.h"

namespace fastcnn::FASTCNN_ISA {
namespace norm {
namespace {

class Backward final : public Plan {
 public:
  explicit Backward(const Options& options)
      : layout_(Layout::from_options(options, options.integer("batch_size"),
                                     options.text("statistics") != "none")),
        activation_(Activation::from_options(options)),
        uses_batch_statistics_(options.text("statistics") == "batch") {}

  void run(const Tensors& tensors, ParallelContext context) const override {
    const float *grad = tensors.get<float>(NormBackwardOperand::kGradOutput),
                *output = tensors.get<float>(NormBackwardOperand::kReluOutput);
    const float* mean = tensors.get<float>(NormBackwardOperand::kStats);
    const float* invstd = mean ? mean + layout_.channels : nullptr;
    float *dx = tensors.get<float>(NormBackwardOperand::kGradInput),
          *dweight = tensors.get<float>(NormBackwardOperand::kGradWeight);
    float *dbias = tensors.get<float>(NormBackwardOperand::kGradBias),
          *dz = tensors.get<float>(NormBackwardOperand::kGradResidual);

    const bool two_passes = uses_batch_statistics_ && dx;
    const bool uses_x = two_passes || dweight || (activation_.kind != Activation::kNone && !output);
    // If x is unused, substitute `grad`, which is loaded anyway.
    const GradientSource source{
        grad, uses_x ? tensors.get<float>(NormBackwardOperand::kInput) : grad, output};
    // Store dz if recomputing it would need another tensor or an expensive activation.
    const bool overwrites_x = dx == source.x;
    if (two_passes && !dz && !overwrites_x && (output || activation_.is_expensive())) dz = dx;

    for_each_channel_block(layout_, two_passes, context, [&](const ChannelIterator& iterator) {
      const auto [begin, end] = iterator.channels;
      iterator.table.fill(iterator.channels,
                          {mean, invstd, tensors.get<float>(NormBackwardOperand::kWeight),
                           tensors.get<float>(NormBackwardOperand::kBias)});
      const Scratch<DoubleSumPair> totals(end - begin);
      sum_gradients(iterator, activation_, source, dz, two_passes ? nullptr : dx, totals.data());
      if (!mean) return;
      const double inverse_count = 1.0 / layout_.get_channel_size();
      for (Index c = begin; c < end; ++c) {
        const double grad_bias = totals[c - begin].first;
        const double grad_weight = totals[c - begin].second * invstd[c];
        if (dbias) dbias[c] = static_cast<float>(grad_bias);
        if (dweight) dweight[c] = static_cast<float>(grad_weight);
        iterator.table.grad_mean()[c] = static_cast<float>(grad_bias * inverse_count);
        iterator.table.grad_slope()[c] =
            static_cast<float>(grad_weight * inverse_count * invstd[c]);
      }
      if (two_passes) {
        dz ? write_input_gradient(iterator, {dz, source.x, nullptr}, Activation{}, dx)
           : write_input_gradient(iterator, source, activation_, dx);
      }
    });
  }

 private:
  static void write_input_gradient(const ChannelIterator& iterator, GradientSource source,
                                   Activation activation_config, float* dx) {
    activation_config.visit([&](auto activation) {
      iterator.map([=](const Coefficients& k, Index offset, int count) FASTCNN_INLINE_LAMBDA {
        const Vec x = load(source.x + offset, count);
        const Vec dz = source.compute_dz(activation, k.normalize(x), offset, count);
        store(dx + offset, (dz - k.grad_mean - (x - k.mean) * k.grad_slope) * k.scale, count);
      });
    });
  }

  Layout layout_;
  Activation activation_;
  bool uses_batch_statistics_;
};

}  // namespace
}  // namespace norm

PlanPtr norm_backward(const Options& options) { return std::make_unique<norm::Backward>(options); }

}  // namespace fastcnn::FASTCNN_ISA

// activation(x * scale + shift + residual), in one of batch norm's passes in each direction.
#include "norm/passes.h"

namespace fastcnn::FASTCNN_ISA {
namespace norm {
namespace {

ParameterStrides read_strides(const Options& options, const char* name) {
  const Pair strides = options.pair(name);
  return {strides.h, strides.w};
}

// If no factor varies by image, the whole batch is treated as one image. Likewise for channels.
class ScalePlan : public Plan {
 public:
  explicit ScalePlan(const Options& options)
      : scale_strides_(read_strides(options, "scale_strides")),
        shift_strides_(read_strides(options, "shift_strides")),
        image_count_(scale_strides_.image || shift_strides_.image ? options.integer("batch_size")
                                                                  : 1),
        layout_(Layout::from_options(options, options.integer("batch_size") / image_count_,
                                     scale_strides_.channel || shift_strides_.channel)),
        activation_(Activation::from_options(options)) {}

 protected:
  // Calls `body(image, iterator)` with the iterator's table filled. The factors may be null.
  template <class Body>
  void for_each_block(const float* scale, const float* shift, ParallelContext context,
                      const Body& body) const {
    const auto run_block = [&](Index image,
                               const ChannelIterator& iterator) __attribute__((noinline)) {
      const auto get_row = [&](const float* factor, ParameterStrides strides, float* storage) {
        factor = advance_pointer(factor, image * strides.image);
        if (!factor || strides.channel) return factor;
        std::fill(storage + iterator.channels.begin, storage + iterator.channels.end, *factor);
        return static_cast<const float*>(storage);
      };
      const CoefficientTable& table = iterator.table;
      table.fill(iterator.channels,
                 {nullptr, nullptr, get_row(scale, scale_strides_, table.scale()),
                  get_row(shift, shift_strides_, table.bias())});
      body(image, iterator);
    };
    if (image_count_ > 1) return for_each_image_block(layout_, image_count_, 1, context, run_block);
    for_each_channel_block(layout_, false, context,
                           [&](const ChannelIterator& iterator) { run_block(0, iterator); });
  }

  ParameterStrides scale_strides_, shift_strides_;
  Index image_count_;
  Layout layout_;
  Activation activation_;
};

class Forward final : public ScalePlan {
 public:
  using ScalePlan::ScalePlan;

  void run(const Tensors& tensors, ParallelContext context) const override {
    using enum AffineOperand;
    const auto get = [&](AffineOperand operand) { return tensors.get<float>(operand); };
    const auto run_block = [&](Index image, const ChannelIterator& iterator) {
      const Index offset = image * layout_.size;
      write_output(iterator, activation_, get(kInput) + offset,
                   advance_pointer(get(kResidual), offset), get(kOutput) + offset);
    };
    for_each_block(get(kWeight), get(kBias), context, run_block);
  }
};

class Backward final : public ScalePlan {
 public:
  using ScalePlan::ScalePlan;

  void run(const Tensors& tensors, ParallelContext context) const override {
    using enum NormBackwardOperand;
    const auto get = [&](NormBackwardOperand operand) { return tensors.get<float>(operand); };
    // If x is unused, substitute `grad`, which is loaded anyway.
    const GradientSource source{get(kGradOutput), get(kInput) ?: get(kGradOutput),
                                get(kReluOutput)};
    const Index channels = layout_.channels;
    const Scratch<DoubleSumPair> totals(image_count_ * channels);
    const auto run_block = [&](Index image, const ChannelIterator& iterator) {
      const Index offset = image * layout_.size;
      sum_gradients(iterator, activation_, source.advance(offset),
                    advance_pointer(get(kGradResidual), offset),
                    advance_pointer(get(kGradInput), offset),
                    &totals[image * channels + iterator.channels.begin]);
    };
    for_each_block(get(kWeight), get(kBias), context, run_block);
    reduce_to_parameter(totals.data(), &DoubleSumPair::first, image_count_, channels,
                        shift_strides_, get(kGradBias));
    reduce_to_parameter(totals.data(), &DoubleSumPair::second, image_count_, channels,
                        scale_strides_, get(kGradWeight));
  }
};

}  // namespace
}  // namespace norm

PlanPtr scale_forward(const Options& options) { return std::make_unique<norm::Forward>(options); }

PlanPtr scale_backward(const Options& options) { return std::make_unique<norm::Backward>(options); }

}  // namespace fastcnn::FASTCNN_ISA

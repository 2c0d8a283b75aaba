// The plans of the NHWC convolutions. The option "method" is "direct", "sparse" or "winograd". The
// last also reads the option "tile".
#include "conv/nhwc/algorithms.h"

namespace fastcnn::FASTCNN_ISA {
namespace nhwc {
namespace {

constexpr Index kMinFmasPerWorker = 1 << 15;  // Vector FMAs.

ParallelContext limit_context(ParallelContext context, const ConvShape& shape) {
  // Loading a weight costs as much as its FMAs for a few pixels.
  const Index pixels = shape.batch_size * get_unpooled_size(shape).area() + 2 * kTileRows;
  return context.limit_by_work(
      pixels * ceil_div(shape.out_channels, kLanes) * shape.get_filter_size(), kMinFmasPerWorker);
}

std::unique_ptr<ConvAlgorithm> make_conv_algorithm(const Options& options, bool transposed) {
  const ConvShape shape(options);
  const std::string method = options.text("method");
  if (method == "winograd") return make_winograd_conv(shape, transposed, options.integer("tile"));
  if (method == "sparse" && transposed) return make_sparse_input_gradient(shape);
  return make_direct_conv(shape, transposed);
}

std::unique_ptr<WeightGradient> make_weight_gradient(const Options& options) {
  const ConvShape shape(options);
  const std::string method = options.text("method");
  if (method == "winograd") return make_winograd_weight_gradient(shape, options.integer("tile"));
  return method == "sparse" ? make_sparse_weight_gradient(shape)
                            : make_direct_weight_gradient(shape);
}

class Forward final : public Plan {
 public:
  explicit Forward(const Options& options)
      : shape_(options),
        norm_(NormFusion::from_options(options)),
        input_activation_(DeferredInput::parse_options(options)),
        algorithm_(make_conv_algorithm(options, false)),
        pixel_stride_(std::max(options.integer("output_pixel_stride"), shape_.out_channels)) {}

  void run(const Tensors& tensors, ParallelContext context) const override {
    context = limit_context(context, shape_);
    const FoldedNorm folded(norm_, tensors, shape_.out_channels);
    const BatchStatistics statistics(norm_.get_stats(tensors), shape_.out_channels, context);
    float* const x = tensors.get<float>(ForwardOperand::kInput);
    const DeferredInput deferred(shape_, input_activation_, x);
    algorithm_->run(
        ImageReader::for_input(shape_, x, deferred), get_weights(tensors),
        ImageWriter::for_output(shape_, norm_, folded, tensors, statistics, pixel_stride_),
        context);
    statistics.finish();
  }

  Index get_prepared_size() const override {
    return FoldedNorm::get_size(shape_.out_channels) + algorithm_->get_prepared_size();
  }

  void prepare(const Tensors& tensors, ParallelContext context) const override {
    float* const values = tensors.get<float>(ForwardOperand::kPrepared);
    FoldedNorm::compute(norm_, tensors, shape_.out_channels, values);
    const Weights weights = get_weights(tensors);
    algorithm_->prepare(weights, weights.prepared(), context);
    const FoldedNorm folded(norm_, tensors, shape_.out_channels);
    if (folded.has_scale() && algorithm_->scale_prepared(folded.scale(), weights.prepared())) {
      FoldedNorm::remove_scale(shape_.out_channels, values);
    }
  }

 private:
  Weights get_weights(const Tensors& tensors) const {
    float* const prepared = tensors.get<float>(ForwardOperand::kPrepared);
    return Weights(shape_, tensors.get<float>(ForwardOperand::kWeight), false)
        .with_prepared(prepared ? prepared + FoldedNorm::get_size(shape_.out_channels) : nullptr);
  }

  ConvShape shape_;
  NormFusion norm_;
  std::optional<Activation> input_activation_;
  std::unique_ptr<ConvAlgorithm> algorithm_;
  Index pixel_stride_;  // Of the output.
};

class Backward final : public Plan {
 public:
  explicit Backward(const Options& options)
      : shape_(options),
        gradient_channels_last_(options.flag("grad_channels_last")),
        is_output_deferred_(options.flag("output_deferred")),
        input_activation_(DeferredInput::parse_options(options)) {
    if (options.flag("needs_dx")) input_gradient_ = make_conv_algorithm(options, true);
    if (options.flag("needs_dweight")) weight_gradient_ = make_weight_gradient(options);
  }

  void run(const Tensors& tensors, ParallelContext context) const override {
    context = limit_context(context, shape_);
    const ImageReader gradient =
        ImageReader::for_gradient(shape_, gradient_channels_last_, tensors);
    float *const x = tensors.get<float>(BackwardOperand::kInput), *const dx = tensors.get<float>(
                                                                      BackwardOperand::kGradInput);
    float* const dbias = tensors.get<float>(BackwardOperand::kGradBias);
    const DeferredInput deferred(shape_, input_activation_, x, dx, context);
    const GradientCorrection correction(shape_, tensors);
    const bool fuses_correction =
        is_output_deferred_ && weight_gradient_ && weight_gradient_->applies_correction();
    if (is_output_deferred_ && !fuses_correction) correction.apply_in_place(context);
    if (weight_gradient_) {
      BiasGradient bias(dbias, shape_.out_channels, context);
      weight_gradient_->run({ImageReader::for_input(shape_, x, deferred), gradient,
                             tensors.get<float>(BackwardOperand::kGradWeight), bias,
                             fuses_correction ? &correction : nullptr},
                            context);
      bias.finish();
    } else if (dbias) {
      BiasGradient::compute_standalone(gradient, shape_.batch_size, dbias, context);
    }
    // Computed last, so that it is in cache for the preceding layer's backward pass.
    if (input_gradient_) {
      input_gradient_->run(gradient,
                           Weights(shape_, tensors.get<float>(BackwardOperand::kWeight), true),
                           ImageWriter::for_input_gradient(shape_, dx, deferred), context);
      deferred.finish();
    }
  }

 private:
  ConvShape shape_;
  bool gradient_channels_last_, is_output_deferred_;
  std::optional<Activation> input_activation_;
  std::unique_ptr<ConvAlgorithm> input_gradient_;
  std::unique_ptr<WeightGradient> weight_gradient_;
};

}  // namespace
}  // namespace nhwc

PlanPtr nhwc_forward(const Options& options) { return std::make_unique<nhwc::Forward>(options); }

PlanPtr nhwc_backward(const Options& options) { return std::make_unique<nhwc::Backward>(options); }

}  // namespace fastcnn::FASTCNN_ISA

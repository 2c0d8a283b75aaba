// Batch norm fused into a convolution. In eval mode it is a scale and a shift per output channel.
#pragma once

#include "activation.h"

namespace fastcnn::FASTCNN_ISA {

// How a forward plan fuses a following batch norm. The default is no batch norm.
struct NormFusion {
  bool is_folded = false;
  float eps = 0;
  Activation activation;
  bool computes_statistics = false;  // For a training-mode batch norm.

  // The option "norm" is "none", "folded" for a ConvBnInferenceProblem, or "compute_statistics".
  static NormFusion from_options(const Options& options) {
    const std::string norm = options.text("norm");
    if (norm == "folded")
      return {true, static_cast<float>(options.real("eps")), Activation::from_options(options)};
    return {false, 0, {}, norm == "compute_statistics"};
  }

  // The `stats` tensor uses the mask's slot.
  float* get_stats(const Tensors& tensors) const {
    return computes_statistics ? tensors.get<float>(ForwardOperand::kMask) : nullptr;
  }
};

// The coefficients of y = activation(conv_output * scale + shift + residual) for one call. The
// shift includes the convolution's bias. They are the first part of a plan's prepared weights.
class FoldedNorm {
 public:
  FoldedNorm(const NormFusion& norm, const Tensors& tensors, Index filters)
      : stride_(get_size(filters) / 2),
        values_(tensors.get<float>(ForwardOperand::kPrepared)),
        residual_(tensors.get<float>(ForwardOperand::kResidual)) {
    if (values_) return;
    values_ = scratch_.emplace(get_size(filters)).data();
    compute(norm, tensors, filters, scratch_->data());
  }

  // In floats. It is a multiple of a cache line.
  static Index get_size(Index filters) { return 2 * round_up(filters + kLanes, 16); }

  static void compute(const NormFusion& norm, const Tensors& tensors, Index filters,
                      float* values) {
    const Index stride = get_size(filters) / 2;
    for_each_vector(filters, [&](Index k, int count) FASTCNN_INLINE_LAMBDA {
      const auto load_parameter = [&](ForwardOperand operand,
                                      float default_value) FASTCNN_INLINE_LAMBDA {
        const float* const source = tensors.get<float>(operand);
        return source ? load(source + k, count) : splat(default_value);
      };
      const Vec scale = norm.is_folded
                            ? load_parameter(ForwardOperand::kNormWeight, 1) /
                                  sqrt(load_parameter(ForwardOperand::kNormVariance, 1) + norm.eps)
                            : splat(1);
      store(values + k, scale);
      store(values + stride + k, (load_parameter(ForwardOperand::kBias, 0) -
                                  load_parameter(ForwardOperand::kNormMean, 0)) *
                                         scale +
                                     load_parameter(ForwardOperand::kNormBias, 0));
    });
    values[stride - 1] = norm.is_folded;
  }

  // For weights that already include the scale.
  static void remove_scale(Index filters, float* values) {
    std::fill_n(values, filters, 1.0f);
    values[get_size(filters) / 2 - 1] = false;
  }

  // If not, each scale is 1. The flag is the last element of their padding.
  bool has_scale() const { return values_[stride_ - 1] != 0; }

  // Both arrays are padded, so a full vector can be loaded at any channel.
  const float* scale() const { return values_; }
  const float* shift() const { return values_ + stride_; }
  const float* residual() const { return residual_; }  // In the output's layout, or null.

 private:
  Index stride_;
  std::optional<Scratch<float>> scratch_;
  const float* values_;
  const float* residual_;
};

}  // namespace fastcnn::FASTCNN_ISA

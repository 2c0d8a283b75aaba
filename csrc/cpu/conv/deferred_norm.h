// The passes of a deferred batch norm, which the convs on both sides of it run on pixels that they
// have in cache. fastcnn/problems/deferred_norm.py defines the tensors and their gradients.
#pragma once

#include "activation.h"
#include "conv/conv_shape.h"
#include "conv/pixels.h"
#include "norm/iterator.h"
#include "runtime/prefetcher.h"
#include "runtime/task_queue.h"

namespace fastcnn::FASTCNN_ISA {

// A conv's input is activation(normalize(z)), of which only z and the coefficients are stored.
// In each method, `z` points at the first of `channels`, as do the other views.
class DeferredInput {
 public:
  // Reads the option "input_deferred". If it is set, the result is the input's activation.
  static std::optional<Activation> parse_options(const Options& options) {
    if (!options.flag("input_deferred")) return std::nullopt;
    return Activation::from_options(options);
  }

  // Without an `activation`, the input is not deferred. With `grad_z`, `finish` must be called.
  DeferredInput(const ConvShape& shape, std::optional<Activation> activation, float* z,
                float* grad_z = nullptr, ParallelContext context = ParallelContext(1));

  explicit operator bool() const { return activation_.has_value(); }

  const float* data() const { return z_; }

  // Computes the input.
  void apply(Pixels<const float> z, Pair size, Range channels, Pixels<float> to) const;

  // Computes the gradient of z from that of the input, and adds to the coefficients' gradients.
  // It must be called once for each element. `to` may be `gradient`.
  void backpropagate(Index task, Pixels<const float> z, Pixels<const float> gradient, Pair size,
                     Range channels, Pixels<float> to) const;

  // Stores the coefficients' gradients.
  void finish() const;

 private:
  std::optional<Activation> activation_;
  const float* z_;
  norm::CoefficientTable table_{}, grad_table_{};
  Index totals_stride_;
  // The sums of dz, then those of dz * (z - mean).
  std::optional<TaskSums> totals_;
};

// The gradient of a deferred output z lacks the term through the batch statistics,
// offset + (z - mean) * slope. The plan deferred_norm_backward stores `offset` and `slope` in the
// two rows that follow the gradient's pixels.
class GradientCorrection {
 public:
  GradientCorrection(float* gradient, const float* z, Index pixel_count, Index channels)
      : gradient_(gradient), z_(z), pixel_count_(pixel_count), channels_(channels) {}

  // For the operands of a conv's backward plan with the option "output_deferred".
  GradientCorrection(const ConvShape& shape, const Tensors& tensors)
      : GradientCorrection(tensors.get<float>(BackwardOperand::kGradOutput),
                           tensors.get<float>(BackwardOperand::kMask),
                           shape.batch_size * shape.output_size.area(), shape.out_channels) {}

  float* offsets() const { return gradient_ + pixel_count_ * channels_; }
  float* slopes() const { return offsets() + channels_; }

  // Writes the whole gradient to `to`, which may be `gradient`. That is a view of the tensor.
  void apply(Pixels<const float> gradient, Pair size, Range channels, Pixels<float> to) const;

  // `pixels` are numbered across the batch.
  void apply_in_place(Range pixels) const;
  void apply_in_place(ParallelContext context) const;

  // The element of z that corresponds to an element of the gradient.
  const float* locate_z(const float* gradient) const { return z_ + (gradient - gradient_); }

  MemoryRegion get_z_region(Range pixels) const {
    return {z_ + pixels.begin * channels_,
            (std::min(pixels.end, pixel_count_) - pixels.begin) * channels_};
  }

 private:
  float* gradient_;
  const float* z_;
  Index pixel_count_, channels_;
};

}  // namespace fastcnn::FASTCNN_ISA

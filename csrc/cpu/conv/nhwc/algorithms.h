// The interfaces of the NHWC convolution algorithms: direct, sparse and Winograd.
#pragma once

#include "conv/nhwc/image_io.h"
#include "conv/nhwc/weights.h"

namespace fastcnn::FASTCNN_ISA::nhwc {

// The forward pass or, with transposed weights, the input gradient.
class ConvAlgorithm {
 public:
  virtual ~ConvAlgorithm() = default;
  virtual void run(const ImageReader& source, const Weights& weights, const ImageWriter& writer,
                   ParallelContext context) const = 0;

  // As in Plan. `run` finds the result in `weights.prepared()`.
  virtual Index get_prepared_size() const { return 0; }
  virtual void prepare(const Weights&, float*, ParallelContext) const {}

  // Multiplies each prepared filter by its scale, or changes nothing and returns false.
  virtual bool scale_prepared(const float*, float*) const { return false; }
};

// The maximum number of GEMMs that a weight gradient accumulates in one set of float32 sums.
constexpr Index kMaxAccumulatedGemms = 128;

class WeightGradient {
 public:
  struct Arguments {
    const ImageReader& x;
    const ImageReader& gradient;
    float* dweight;
    BiasGradient& bias;
    const GradientCorrection* correction = nullptr;  // If set, `gradient` still needs it.
  };

  virtual ~WeightGradient() = default;
  virtual void run(const Arguments& args, ParallelContext context) const = 0;

  // Whether `run` applies `Arguments::correction`.
  virtual bool applies_correction() const { return false; }
};

std::unique_ptr<ConvAlgorithm> make_direct_conv(const ConvShape& shape, bool transposed);
std::unique_ptr<WeightGradient> make_direct_weight_gradient(const ConvShape& shape);

// These skip the zeros in the gradient of a max-pool. They require groups == 1.
std::unique_ptr<ConvAlgorithm> make_sparse_input_gradient(const ConvShape& shape);
std::unique_ptr<WeightGradient> make_sparse_weight_gradient(const ConvShape& shape);

// These support the sizes of `with_winograd`, and require a stride and a dilation of 1.
std::unique_ptr<ConvAlgorithm> make_winograd_conv(const ConvShape& shape, bool transposed,
                                                  Index tile);
std::unique_ptr<WeightGradient> make_winograd_weight_gradient(const ConvShape& shape, Index tile);

}  // namespace fastcnn::FASTCNN_ISA::nhwc

// A linear layer with fused bias and ReLU, and its gradients.
#include "gemm/gemm.h"

namespace fastcnn::FASTCNN_ISA {
namespace {

// The maximum number of rows in a float32 sum of the bias gradient.
constexpr Index kRowBlock = 64;

class Linear : public Plan {
 public:
  explicit Linear(const Options& options)
      : batch_size_(options.integer("batch_size")),
        in_features_(options.integer("in_features")),
        out_features_(options.integer("out_features")),
        relu_(options.flag("relu")),
        is_input_blocked_(options.flag("input_blocked")) {}

 protected:
  Index get_block_stride() const { return in_features_ * kLanes; }

  Index batch_size_, in_features_, out_features_;
  bool relu_;
  bool is_input_blocked_;  // Its shape is then [ceil(N / kLanes)][in_features][kLanes].
};

class LinearForward final : public Linear {
 public:
  using Linear::Linear;

  void run(const Tensors& tensors, ParallelContext context) const override {
    if (is_input_blocked_) return run_blocked(tensors, context);
    run_gemm({.m = batch_size_,
              .n = out_features_,
              .k = in_features_,
              .a = {tensors.get<float>(ForwardOperand::kInput), in_features_, 1},
              .b = {tensors.get<float>(ForwardOperand::kWeight), 1, in_features_},
              .c = tensors.get<float>(ForwardOperand::kOutput),
              .c_stride = out_features_,
              .column_bias = tensors.get<float>(ForwardOperand::kBias),
              .relu = relu_},
             context);
  }

 private:
  // A blocked input is the transposed input as B needs it, so this computes the transposed output.
  void run_blocked(const Tensors& tensors, ParallelContext context) const {
    const Index padded_size = round_up(batch_size_, kLanes);
    const Scratch<float> transposed(out_features_ * padded_size);
    run_gemm({.m = out_features_,
              .n = padded_size,
              .k = in_features_,
              .a = {tensors.get<float>(ForwardOperand::kWeight), in_features_, 1},
              .b = {tensors.get<float>(ForwardOperand::kInput), kLanes, 1},
              .c = transposed.data(),
              .c_stride = padded_size,
              .row_bias = tensors.get<float>(ForwardOperand::kBias),
              .relu = relu_,
              .b_vector_stride = get_block_stride()},
             context);
    float* const output = tensors.get<float>(ForwardOperand::kOutput);
    for_each_vector(batch_size_, [&](Index image, int image_count) {
      for_each_vector(out_features_, [&](Index feature, int feature_count) {
        Vec vectors[kLanes] = {};
        for (int i = 0; i < feature_count; ++i) {
          vectors[i] = load(&transposed[(feature + i) * padded_size + image]);
        }
        transpose(vectors);
        for (int i = 0; i < image_count; ++i) {
          store(output + (image + i) * out_features_ + feature, vectors[i], feature_count);
        }
      });
    });
  }
};

class LinearBackward final : public Linear {
 public:
  using Linear::Linear;

  void run(const Tensors& tensors, ParallelContext context) const override {
    const Scratch<float> masked_gradient(relu_ ? batch_size_ * out_features_ : 0);
    const ReluBackwardArguments args{.gradient = tensors.get<float>(BackwardOperand::kGradOutput),
                                     .relu_output = tensors.get<float>(BackwardOperand::kMask),
                                     .masked_gradient = masked_gradient.data(),
                                     .dbias = tensors.get<float>(BackwardOperand::kGradBias)};
    if (relu_ || args.dbias) {
      context.limit_by_work(batch_size_ * out_features_)
          .parallel_for(ceil_div(out_features_, kLanes), [&](Range vectors) {
            mask_and_sum_gradient(
                args, {vectors.begin * kLanes, std::min(vectors.end * kLanes, out_features_)});
          });
    }
    const float* const gradient = relu_ ? args.masked_gradient : args.gradient;
    if (float* const dweight = tensors.get<float>(BackwardOperand::kGradWeight)) {
      const float* const x = tensors.get<float>(BackwardOperand::kInput);
      run_gemm({.m = out_features_,
                .n = in_features_,
                .k = batch_size_,
                .a = {gradient, 1, out_features_},
                .b = is_input_blocked_ ? Matrix{x, 1, kLanes} : Matrix{x, in_features_, 1},
                .c = dweight,
                .c_stride = in_features_,
                .b_vector_stride = is_input_blocked_ ? get_block_stride() : kLanes},
               context);
    }
    // Computed last, so that it is in cache for the preceding layer's backward pass.
    if (float* const dx = tensors.get<float>(BackwardOperand::kGradInput)) {
      const float* const weight = tensors.get<float>(BackwardOperand::kWeight);
      if (is_input_blocked_) return compute_blocked_input_gradient(gradient, weight, dx, context);
      run_gemm({.m = batch_size_,
                .n = in_features_,
                .k = out_features_,
                .a = {gradient, out_features_, 1},
                .b = {weight, in_features_, 1},
                .c = dx,
                .c_stride = in_features_},
               context);
    }
  }

 private:
  struct ReluBackwardArguments {
    const float* gradient;
    const float* relu_output;
    float* masked_gradient;
    float* dbias;  // May be null.
  };

  void compute_blocked_input_gradient(const float* gradient, const float* weight, float* dx,
                                      ParallelContext context) const {
    // The lanes past the batch must be zero, and the GEMM leaves them alone.
    if (batch_size_ % kLanes != 0) {
      std::fill_n(dx + batch_size_ / kLanes * get_block_stride(), get_block_stride(), 0.0f);
    }
    run_gemm({.m = in_features_,
              .n = batch_size_,
              .k = out_features_,
              .a = {weight, 1, in_features_},
              .b = {gradient, 1, out_features_},
              .c = dx,
              .c_stride = kLanes,
              .c_vector_stride = get_block_stride()},
             context);
  }

  void mask_and_sum_gradient(ReluBackwardArguments args, Range columns) const {
    const Index width = columns.size();
    const bool relu = relu_;
    const Scratch<float> sums(round_up(width, kLanes));
    const Scratch<double> totals(width);
    float* const block_sums = sums.data();
    std::fill_n(totals.data(), width, 0.0);
    for (Index first = 0; first < batch_size_; first += kRowBlock) {
      std::fill_n(block_sums, round_up(width, kLanes), 0.0f);
      for (Index row = first; row < std::min(first + kRowBlock, batch_size_); ++row) {
        const Index start = row * out_features_ + columns.begin;
        for_each_vector(width, [&](Index i, int count) FASTCNN_INLINE_LAMBDA {
          Vec v = load(args.gradient + start + i, count);
          if (relu) {
            v = load(args.relu_output + start + i, count) <= 0 ? Vec{} : v;
            store(args.masked_gradient + start + i, v, count);
          }
          store(block_sums + i, load(block_sums + i) + v);
        });
      }
      for (Index i = 0; i < width; ++i) totals[i] += block_sums[i];
    }
    if (args.dbias) std::copy_n(totals.data(), width, args.dbias + columns.begin);
  }
};

}  // namespace

PlanPtr linear_forward(const Options& options) { return std::make_unique<LinearForward>(options); }

PlanPtr linear_backward(const Options& options) {
  return std::make_unique<LinearBackward>(options);
}

}  // namespace fastcnn::FASTCNN_ISA

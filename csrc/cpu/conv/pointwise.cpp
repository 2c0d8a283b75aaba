// 1×1 convolution of NCHW tensors, with stride 1 or 2. An image's planes are the rows of a matrix,
// so each pass is a GEMM with pixels in the SIMD lanes and needs no transpose.
#include "conv/conv_shape.h"
#include "gemm/gemm.h"

namespace fastcnn::FASTCNN_ISA {
namespace {

// The limits of the span size, which otherwise depends on the size of L2.
constexpr Index kMinSpanPixels = 256, kMaxSpanPixels = 1024;
constexpr Index kMinFmasPerWorker = 1 << 14;  // Vector FMAs.

// A range of output pixels in one group of one image. With stride 2, it consists of whole rows.
struct Span {
  Index filter;         // The group's first output channel.
  Index input, output;  // The group's offsets in these tensors and their gradients.
  Range pixels;
};

class Pointwise : public Plan {
 public:
  explicit Pointwise(const Options& options)
      : shape_(options),
        plane_size_(shape_.output_size.area()),
        group_in_channels_(shape_.get_filter_size()),
        group_out_channels_(shape_.get_group_out_channels()),
        relu_(shape_.epilogue == Epilogue::kRelu),
        strided_(shape_.stride.w == 2),
        span_alignment_(strided_ ? shape_.output_size.w : kLanes) {
    const Index cache_capacity =
        get_l2_bytes() / 2 / sizeof(float) / (group_in_channels_ + group_out_channels_);
    max_span_pixels_ =
        round_up(std::min(std::clamp(cache_capacity, kMinSpanPixels, kMaxSpanPixels), plane_size_),
                 span_alignment_);
  }

 protected:
  ParallelContext limit_context(ParallelContext context) const {
    const Index vectors = shape_.batch_size * ceil_div(plane_size_, kLanes);
    return context.limit_by_work(vectors * shape_.out_channels * (group_in_channels_ + kTileRows),
                                 kMinFmasPerWorker);
  }

  // Calls `body(Span)` for each span in the partition of `worker`.
  template <class Body>
  void for_each_span(ParallelContext context, int worker, const Body& body) const {
    const Index matrices = shape_.batch_size * shape_.groups,
                units = ceil_div(plane_size_, span_alignment_);
    const Index min_span_count = ceil_div(plane_size_, max_span_pixels_);
    const Index span_count = std::min(
        min_span_count * context.get_balanced_split_count(matrices * min_span_count), units);
    const Range partition = context.get_partition(matrices * span_count, worker);
    for (Index item = partition.begin; item < partition.end; ++item) {
      const Index matrix = item / span_count, span_index = item % span_count;
      body(Span{.filter = matrix % shape_.groups * group_out_channels_,
                .input = matrix * group_in_channels_ * shape_.input_size.area(),
                .output = matrix * group_out_channels_ * plane_size_,
                .pixels = {units * span_index / span_count * span_alignment_,
                           std::min(units * (span_index + 1) / span_count * span_alignment_,
                                    plane_size_)}});
    }
  }

  // The buffer size for a span's inputs, which must be gathered if the stride is 2.
  Index get_scratch_floats() const { return strided_ ? group_in_channels_ * max_span_pixels_ : 0; }

  // Calls `body(input_offset, scratch_offset, row)` for each input row that a strided span reads.
  template <class Body>
  FASTCNN_INLINE void for_each_row(Span span, const Body& body) const {
    const Range rows{span.pixels.begin / span_alignment_, span.pixels.end / span_alignment_};
    for (Index channel = 0, scratch = 0; channel < group_in_channels_; ++channel) {
      for (Index row = 2 * rows.begin; row < 2 * rows.end; row += 2, scratch += span_alignment_) {
        body(span.input + (channel * shape_.input_size.h + row) * shape_.input_size.w, scratch,
             row);
      }
    }
  }

  Matrix gather_inputs(const float* x, Span span, float* scratch) const {
    if (!strided_) return {x + span.input + span.pixels.begin, plane_size_, 1};
    const Index width = shape_.input_size.w;
    for_each_row(span, [&](Index from, Index to, Index) FASTCNN_INLINE_LAMBDA {
      for_each_vector(width / 2, [&](Index i, int count) FASTCNN_INLINE_LAMBDA {
        store(scratch + to + i, load_pairs(x + from + 2 * i, count).first);
      });
      if (width % 2) scratch[to + width / 2] = x[from + width - 1];
    });
    return {scratch, span.pixels.size(), 1};
  }

  ConvShape shape_;
  Index plane_size_, group_in_channels_, group_out_channels_;  // `plane_size_` is the output's.
  bool relu_, strided_;
  Index span_alignment_, max_span_pixels_;  // In pixels.
};

class PointwiseForward final : public Pointwise {
 public:
  using Pointwise::Pointwise;

  void run(const Tensors& tensors, ParallelContext context) const override {
    const float* const bias = tensors.get<float>(ForwardOperand::kBias);
    context = limit_context(context);
    context.run([&](int worker) {
      const Scratch<float> scratch(get_scratch_floats());
      for_each_span(context, worker, [&](Span span) {
        run_gemm(
            {.m = group_out_channels_,
             .n = span.pixels.size(),
             .k = group_in_channels_,
             .a = {tensors.get<float>(ForwardOperand::kWeight) + span.filter * group_in_channels_,
                   group_in_channels_, 1},
             .b = gather_inputs(tensors.get<float>(ForwardOperand::kInput), span, scratch.data()),
             .c = tensors.get<float>(ForwardOperand::kOutput) + span.output + span.pixels.begin,
             .c_stride = plane_size_,
             .row_bias = bias ? bias + span.filter : nullptr,
             .relu = relu_},
            ParallelContext(1));
      });
    });
  }
};

class PointwiseBackward final : public Pointwise {
 public:
  using Pointwise::Pointwise;

  void run(const Tensors& tensors, ParallelContext context) const override {
    context = limit_context(context);
    float *const dweight = tensors.get<float>(BackwardOperand::kGradWeight),
                 *const dbias = tensors.get<float>(BackwardOperand::kGradBias);
    // Each worker's totals hold the weight gradient, then the bias gradient.
    const Index weights = dweight ? shape_.out_channels * group_in_channels_ : 0;
    const Index count = weights + shape_.out_channels, stride = round_up(count, 8);
    const Scratch<double> totals(context.worker_count() * stride);
    context.run([&](int worker) {
      double* const worker_totals = totals.data() + worker * stride;
      std::fill_n(worker_totals, count, 0.0);
      const Scratch<float> masked_gradient(relu_ ? group_out_channels_ * max_span_pixels_ : 0),
          scratch(get_scratch_floats());
      for_each_span(context, worker, [&](Span span) {
        const Index start = span.output + span.pixels.begin, pixels = span.pixels.size();
        Matrix gradient{tensors.get<float>(BackwardOperand::kGradOutput) + start, plane_size_, 1};
        if (relu_)
          gradient = apply_relu_mask(gradient, tensors.get<float>(BackwardOperand::kMask) + start,
                                     pixels, masked_gradient.data());
        if (dbias) add_bias_gradient(gradient, pixels, worker_totals + weights + span.filter);
        if (dweight) {
          add_weight_gradient(
              gradient,
              gather_inputs(tensors.get<float>(BackwardOperand::kInput), span, scratch.data()),
              pixels, worker_totals + span.filter * group_in_channels_);
        }
        if (float* const dx = tensors.get<float>(BackwardOperand::kGradInput)) {
          run_gemm({.m = group_in_channels_,
                    .n = pixels,
                    .k = group_out_channels_,
                    .a = {tensors.get<float>(BackwardOperand::kWeight) +
                              span.filter * group_in_channels_,
                          1, group_in_channels_},
                    .b = gradient,
                    .c = strided_ ? scratch.data() : dx + span.input + span.pixels.begin,
                    .c_stride = strided_ ? pixels : plane_size_},
                   ParallelContext(1));
          if (strided_) scatter_strided(scratch.data(), span, dx);
        }
      });
    });

    context.limit_by_work(context.worker_count() * count)
        .parallel_for(dbias ? count : weights, [&](Range part) {
          for (Index i = part.begin; i < part.end; ++i) {
            double total = 0;
            for (int worker = 0; worker < context.worker_count(); ++worker)
              total += totals[worker * stride + i];
            (i < weights ? dweight[i] : dbias[i - weights]) = total;
          }
        });
  }

 private:
  Matrix apply_relu_mask(Matrix gradient, const float* y, Index pixels,
                         float* masked_gradient) const {
    for (Index filter = 0; filter < group_out_channels_; ++filter) {
      const float *const from = gradient.at(filter, 0), *const result = y + filter * plane_size_;
      float* const to = masked_gradient + filter * pixels;
      for_each_vector(pixels, [&](Index i, int count) FASTCNN_INLINE_LAMBDA {
        store(to + i, load(result + i, count) <= 0 ? Vec{} : load(from + i, count));
      });
    }
    return {masked_gradient, pixels, 1};
  }

  void add_bias_gradient(Matrix gradient, Index pixels, double* totals) const {
    for (Index filter = 0; filter < group_out_channels_; ++filter) {
      Vec sum{};
      for_each_vector(pixels, [&](Index i, int count) FASTCNN_INLINE_LAMBDA {
        sum += load(gradient.at(filter, 0) + i, count);
      });
      totals[filter] += reduce_sum(sum);
    }
  }

  void add_weight_gradient(Matrix gradient, Matrix x, Index pixels, double* totals) const {
    const Scratch<float> sums(group_out_channels_ * group_in_channels_);
    run_gemm({.m = group_out_channels_,
              .n = group_in_channels_,
              .k = pixels,
              .a = gradient,
              .b = {x.data, 1, x.row_stride},
              .c = sums.data(),
              .c_stride = group_in_channels_},
             ParallelContext(1));
    for (Index i = 0; i < group_out_channels_ * group_in_channels_; ++i) totals[i] += sums[i];
  }

  // Stores a strided span's input gradient, with zeros for the pixels that the stride skips.
  void scatter_strided(const float* scratch, Span span, float* dx) const {
    const Index width = shape_.input_size.w;
    for_each_row(span, [&](Index to, Index from, Index row) FASTCNN_INLINE_LAMBDA {
      for_each_vector(width / 2, [&](Index i, int count) FASTCNN_INLINE_LAMBDA {
        store_pairs(dx + to + 2 * i, {load(scratch + from + i), Vec{}}, count);
      });
      if (width % 2) dx[to + width - 1] = scratch[from + width / 2];
      if (row + 1 < shape_.input_size.h) std::fill_n(dx + to + width, width, 0.0f);
    });
  }
};

}  // namespace

PlanPtr pointwise_forward(const Options& options) {
  return std::make_unique<PointwiseForward>(options);
}

PlanPtr pointwise_backward(const Options& options) {
  return std::make_unique<PointwiseBackward>(options);
}

}  // namespace fastcnn::FASTCNN_ISA

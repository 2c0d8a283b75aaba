#include "conv/deferred_norm.h"

namespace fastcnn::FASTCNN_ISA {
namespace {

// The coefficients stay in registers for this many pixels, whose cache lines stay in L1 for the
// next vector. It also bounds the length of float32 sums.
constexpr Index kChunkPixels = 32;

// Calls `body(channel, count, for_each_pixel)` for each vector of each chunk of a region, where
// `for_each_pixel(visit, views...)` calls `visit(pointers...)` for that vector of each pixel.
template <class Body>
FASTCNN_INLINE void for_each_chunk_vector(Pair size, Range channels, const Body& body) {
  for_each_pixel_chunk(size, kChunkPixels, [&](Pair origin, Pair chunk) FASTCNN_INLINE_LAMBDA {
    for_each_vector(channels.size(), [&](Index i, int count) FASTCNN_INLINE_LAMBDA {
      body(channels.begin + i, count, [&](const auto& visit, auto... views) FASTCNN_INLINE_LAMBDA {
        for (Index row = origin.h; row < origin.h + chunk.h; ++row) {
          [&](auto... pointers) FASTCNN_INLINE_LAMBDA {
            for (Index left = chunk.w; left > 0; --left, ((pointers += views.pixel_stride), ...))
              visit(pointers...);
          }(views.at(row, origin.w) + i...);
        }
      });
    });
  });
}

FASTCNN_INLINE norm::Coefficients load_coefficients(const norm::CoefficientTable& table,
                                                    Index channel, int count) {
  return {load(table.mean + channel, count), load(table.scale() + channel, count),
          load(table.bias() + channel, count), Vec{}, Vec{}};
}

FASTCNN_INLINE void add_to_totals(double* __restrict totals, Vec sums, int count) {
  float values[kLanes];
  store(values, sums);
#pragma omp simd
  for (int i = 0; i < count; ++i) totals[i] += values[i];
}

// Turns the coefficients' gradients into those of the norm's parameters, and into the rows of a
// GradientCorrection.
class DeferredNormBackward final : public Plan {
 public:
  explicit DeferredNormBackward(const Options& options)
      : pixel_count_(options.integer("batch_size") * options.pair("input_size").area()),
        channels_(options.integer("channels")) {}

  void run(const Tensors& tensors, ParallelContext) const override {
    float *const gradient = tensors.get<float>(NormBackwardOperand::kGradOutput),
                 *const z = tensors.get<float>(NormBackwardOperand::kInput);
    float *const dweight = tensors.get<float>(NormBackwardOperand::kGradWeight),
                 *const dbias = tensors.get<float>(NormBackwardOperand::kGradBias);
    const float* const invstd = tensors.get<float>(NormBackwardOperand::kStats) + channels_;
    const norm::CoefficientTable table{z + pixel_count_ * channels_, channels_},
        grad_table{gradient + pixel_count_ * channels_, channels_};
    const GradientCorrection correction(gradient, z, pixel_count_, channels_);
    const double inverse_count = 1.0 / pixel_count_;
    for (Index c = 0; c < channels_; ++c) {
      const double grad_weight = double{grad_table.scale()[c]} * invstd[c];
      if (dweight) dweight[c] = static_cast<float>(grad_weight);
      if (dbias) dbias[c] = grad_table.bias()[c];
      correction.offsets()[c] = static_cast<float>(grad_table.mean[c] * inverse_count);
      correction.slopes()[c] =
          static_cast<float>(-grad_weight * inverse_count * invstd[c] * table.scale()[c]);
    }
  }

 private:
  Index pixel_count_, channels_;
};

}  // namespace

DeferredInput::DeferredInput(const ConvShape& shape, std::optional<Activation> activation, float* z,
                             float* grad_z, ParallelContext context)
    : activation_(activation), z_(z), totals_stride_(round_up(shape.in_channels, 16)) {
  if (!activation) return;
  const Index size = shape.batch_size * shape.input_size.area() * shape.in_channels;
  table_ = {z + size, shape.in_channels};
  if (!grad_z) return;
  grad_table_ = {grad_z + size, shape.in_channels};
  totals_.emplace(context, 2 * totals_stride_);
}

void DeferredInput::apply(Pixels<const float> z, Pair size, Range channels,
                          Pixels<float> to) const {
  activation_->visit([&](auto activation) {
    for_each_chunk_vector(
        size, channels, [&](Index channel, int count, auto for_each_pixel) FASTCNN_INLINE_LAMBDA {
          const norm::Coefficients k = load_coefficients(table_, channel, count);
          const auto visit = [&](const float* value, float* result) FASTCNN_INLINE_LAMBDA {
            store(result, activation(k.normalize(load(value, count))), count);
          };
          for_each_pixel(visit, z, to);
        });
  });
}

void DeferredInput::backpropagate(Index task, Pixels<const float> z, Pixels<const float> gradient,
                                  Pair size, Range channels, Pixels<float> to) const {
  double* const totals = totals_->get(task);
  activation_->visit([&](auto activation) {
    for_each_chunk_vector(
        size, channels, [&](Index channel, int count, auto for_each_pixel) FASTCNN_INLINE_LAMBDA {
          const norm::Coefficients k = load_coefficients(table_, channel, count);
          norm::SumPair sums;
          const auto visit = [&](const float* value, const float* dy,
                                 float* result) FASTCNN_INLINE_LAMBDA {
            const Vec x = load(value, count);
            const Vec dz = activation.compute_gradient(load(dy, count), k.normalize(x));
            sums = sums + norm::SumPair{dz, dz * (x - k.mean)};
            store(result, dz * k.scale, count);
          };
          for_each_pixel(visit, z, gradient, to);
          add_to_totals(totals + channel, sums.first, count);
          add_to_totals(totals + totals_stride_ + channel, sums.second, count);
        });
  });
}

void DeferredInput::finish() const {
  if (!totals_) return;
  const double* const totals = totals_->add_up();
  for (Index c = 0; c < table_.stride; ++c) {
    grad_table_.mean[c] = static_cast<float>(-totals[c] * table_.scale()[c]);
    grad_table_.scale()[c] = static_cast<float>(totals[totals_stride_ + c]);
    grad_table_.bias()[c] = static_cast<float>(totals[c]);
  }
}

void GradientCorrection::apply(Pixels<const float> gradient, Pair size, Range channels,
                               Pixels<float> to) const {
  const Pixels<const float> z{locate_z(gradient.data), gradient.row_stride, gradient.pixel_stride};
  for_each_chunk_vector(
      size, channels, [&](Index channel, int count, auto for_each_pixel) FASTCNN_INLINE_LAMBDA {
        const Vec mean = load(locate_z(offsets()) + channel, count);
        const Vec offset = load(offsets() + channel, count),
                  slope = load(slopes() + channel, count);
        const auto visit = [&](const float* value, const float* partial,
                               float* result) FASTCNN_INLINE_LAMBDA {
          store(result, load(partial, count) + offset + (load(value, count) - mean) * slope, count);
        };
        for_each_pixel(visit, z, gradient, to);
      });
}

void GradientCorrection::apply_in_place(Range pixels) const {
  const Pixels<float> gradient{gradient_ + pixels.begin * channels_, 0, channels_};
  apply(gradient, {1, pixels.size()}, {0, channels_}, gradient);
}

void GradientCorrection::apply_in_place(ParallelContext context) const {
  context.limit_by_work(pixel_count_ * channels_).parallel_for(pixel_count_, [&](Range pixels) {
    apply_in_place(pixels);
  });
}

PlanPtr deferred_norm_backward(const Options& options) {
  return std::make_unique<DeferredNormBackward>(options);
}

}  // namespace fastcnn::FASTCNN_ISA

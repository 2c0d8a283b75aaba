// Layer norm over the channels, with fused residual and activation. All passes over a tile run
// while it is in the cache. The activation is a pass of its own, which keeps the others
// unspecialized.
#include "norm/passes.h"
#include "norm/pixel_tile.h"

namespace fastcnn::FASTCNN_ISA {
namespace norm {
namespace {

// z without the residual. Both directions call this, so that they agree on a ReLU's mask.
FASTCNN_INLINE Vec normalize(Vec x, const PixelTerms& pixel, const ChannelTerms& channel) {
  return pixel.standardize(x) * channel.weight + channel.bias;
}

__attribute__((noinline)) void activate_in_place(Activation activation, float* z, Index size) {
  activation.visit([=](auto activate) {
    for_each_vector(size, [=](Index i, int count) FASTCNN_INLINE_LAMBDA {
      store(z + i, activate(load(z + i, count)), count);
    });
  });
}

// Here `source.x` holds z. It may alias `dz`.
__attribute__((noinline)) void write_dz(Activation activation, GradientSource source, float* dz,
                                        Index size) {
  activation.visit([=](auto fixed) {
    for_each_vector(size, [=](Index i, int count) FASTCNN_INLINE_LAMBDA {
      store(dz + i, source.compute_dz(fixed, load(source.x + i, count), i, count), count);
    });
  });
}

// `residual` may be null.
template <class Tile>
__attribute__((noinline)) void write_z(const Tile& tile, const float* x, const float* residual,
                                       float* z) {
  tile.map([=](PixelTerms pixel, ChannelTerms channel, Index offset, int count)
               FASTCNN_INLINE_LAMBDA {
                 Vec value = normalize(load(x + offset, count), pixel, channel);
                 if (residual) value += load(residual + offset, count);
                 store(z + offset, value, count);
               });
}

class Forward final : public Plan {
 public:
  explicit Forward(const Options& options)
      : tiling_(options),
        activation_(Activation::from_options(options)),
        eps_(static_cast<float>(options.real("eps"))) {}

  void run(const Tensors& tensors, ParallelContext context) const override {
    using enum AffineOperand;
    const auto get = [&](AffineOperand operand) { return tensors.get<float>(operand); };
    float *y = get(kOutput), *stats = get(kStats);
    const Index pixel_count = tiling_.pixel_count;
    context.limit_by_work(pixel_count * tiling_.channels)
        .parallel_for(pixel_count, [&](Range pixels) {
          const ChannelArrays channel_arrays(tiling_.channels, get(kWeight), get(kBias));
          tiling_.for_each_tile(pixels, channel_arrays, [&](const auto& tile) {
            compute_statistics(tile, get(kInput));
            write_z(tile, get(kInput), get(kResidual), y);
            if (activation_.kind != Activation::kNone) {
              tile.for_each_run([&](Index offset, Index size) {
                activate_in_place(activation_, y + offset, size);
              });
            }
            if (!stats) return;
            const auto [begin, end] = tile.pixels;
            std::copy_n(tile.pixel_arrays.mean, end - begin, stats + begin);
            std::copy_n(tile.pixel_arrays.invstd, end - begin, stats + pixel_count + begin);
          });
        });
  }

 private:
  // As StatisticsPass::run, with a first pivot of zero. The sums are float32, so it also retries
  // sooner: where the pivot is a standard deviation from the mean.
  template <class Tile>
  void compute_statistics(const Tile& tile, const float* x) const {
    PixelArrays& arrays = tile.pixel_arrays;
    const Index size = round_up(tile.pixels.size(), kLanes);
    const float channel_count = static_cast<float>(tiling_.channels), eps = eps_;
    std::fill_n(arrays.mean, size, 0.0f);
    for (int attempt = 0; attempt < 2; ++attempt) {
      tile.template sum<false>([x](PixelTerms pixel, ChannelTerms, Index offset, int count)
                                   FASTCNN_INLINE_LAMBDA {
                                     const Vec deviation = load(x + offset, count) - pixel.mean;
                                     return TileSums{{deviation, deviation * deviation}, {}};
                                   });
      Vec retry_counts{};
      for (Index i = 0; i < size; i += kLanes) {
        const Vec mean_offset = load(arrays.first_sum + i) / channel_count;
        const Vec offset_square = mean_offset * mean_offset;
        const Vec variance = load(arrays.second_sum + i) / channel_count - offset_square;
        // A sum of squares that overflows may fit around the mean.
        const IntVec is_accurate =
            (offset_square <= variance) & (variance < activations::kInfinity);
        retry_counts += select(is_accurate, Vec{}, splat(1));
        store(arrays.mean + i, load(arrays.mean + i) + mean_offset);
        store(arrays.invstd + i, 1 / sqrt(relu(variance) + eps));
      }
      if (reduce_sum(retry_counts) == 0) break;
    }
  }

  PixelTiling tiling_;
  Activation activation_;
  float eps_;
};

class Backward final : public Plan {
 public:
  explicit Backward(const Options& options)
      : tiling_(options), activation_(Activation::from_options(options)) {}

  void run(const Tensors& tensors, ParallelContext context) const override {
    using enum NormBackwardOperand;
    const auto get = [&](NormBackwardOperand operand) { return tensors.get<float>(operand); };
    const Index channels = tiling_.channels, pixel_count = tiling_.pixel_count;
    const GradientSource source{get(kGradOutput), get(kInput), get(kReluOutput)};
    const bool has_activation = activation_.kind != Activation::kNone;
    float* const dz_storage = get(kGradResidual) ?: get(kGradInput);
    const Scratch<float> local_dz(has_activation && !dz_storage ? pixel_count * channels : 1);
    float* const dz = has_activation ? dz_storage ?: local_dz.data() : nullptr;

    context = context.limit_by_work(2 * pixel_count * channels).limit_workers(pixel_count);
    const Scratch<DoubleSumPair> totals(context.worker_count() * channels);
    context.run([&](int worker) {
      const ChannelArrays channel_arrays(channels, get(kWeight), get(kBias));
      DoubleSumPair* const worker_totals = &totals[worker * channels];
      std::fill_n(worker_totals, channels, DoubleSumPair{});
      const Range pixels = context.get_partition(pixel_count, worker);
      Index flushed_end = pixels.begin;
      tiling_.for_each_tile(pixels, channel_arrays, [&](const auto& tile) {
        run_tile(tile, source, get(kStats), dz, get(kGradInput));
        if (tile.pixels.end == pixels.end || tile.pixels.end - flushed_end >= kPixelsPerFlush) {
          flush(channel_arrays, worker_totals);
          flushed_end = tile.pixels.end;
        }
      });
    });
    reduce_to_parameter(totals.data(), &DoubleSumPair::first, context.worker_count(), channels,
                        {0, 1}, get(kGradBias));
    reduce_to_parameter(totals.data(), &DoubleSumPair::second, context.worker_count(), channels,
                        {0, 1}, get(kGradWeight));
  }

 private:
  static constexpr Index kPixelsPerFlush = 2 * Layout::kTermsPerFlush;

  // `dz` is null if there is no activation, and `dx` if it is not required.
  template <class Tile>
  void run_tile(const Tile& tile, GradientSource source, const float* stats, float* dz,
                float* dx) const {
    PixelArrays& arrays = tile.pixel_arrays;
    const Index size = tile.pixels.size();
    std::copy_n(stats + tile.pixels.begin, size, arrays.mean);
    std::copy_n(stats + tiling_.pixel_count + tile.pixels.begin, size, arrays.invstd);
    if (dz) {
      if (!source.output) write_z(tile, source.x, nullptr, dz);
      const GradientSource z_source{source.grad, source.output ?: dz, source.output};
      tile.for_each_run([&](Index offset, Index run_size) {
        write_dz(activation_, z_source.advance(offset), dz + offset, run_size);
      });
    }
    const float *x = source.x, *grad = dz ?: source.grad;
    tile.template sum<true>([=](PixelTerms pixel, ChannelTerms channel, Index offset,
                                int count) FASTCNN_INLINE_LAMBDA {
      const Vec gradient = load(grad + offset, count);
      const Vec product = gradient * pixel.standardize(load(x + offset, count));
      return TileSums{{gradient * channel.weight, product * channel.weight}, {gradient, product}};
    });
    if (!dx) return;
    const float channel_count = static_cast<float>(tiling_.channels);
    for (Index i = 0; i < size; i += kLanes) {
      store(arrays.grad_mean + i, load(arrays.first_sum + i) / channel_count);
      store(arrays.grad_slope + i, load(arrays.second_sum + i) / channel_count);
    }
    tile.map(
        [=](PixelTerms pixel, ChannelTerms channel, Index offset, int count) FASTCNN_INLINE_LAMBDA {
          const Vec x_hat = pixel.standardize(load(x + offset, count));
          const Vec centered = load(grad + offset, count) * channel.weight - pixel.grad_mean;
          store(dx + offset, (centered - x_hat * pixel.grad_slope) * pixel.invstd, count);
        });
  }

  // Moves the channels' float32 sums to `totals`.
  void flush(const ChannelArrays& arrays, DoubleSumPair* __restrict totals) const {
    const Index channels = tiling_.channels;
    float *first = arrays.first_sum(), *second = arrays.second_sum();
    for (Index c = 0; c < channels; ++c) totals[c] += {first[c], second[c]};
    std::fill_n(first, channels, 0.0f);
    std::fill_n(second, channels, 0.0f);
  }

  PixelTiling tiling_;
  Activation activation_;
};

}  // namespace
}  // namespace norm

PlanPtr layer_norm_forward(const Options& options) {
  return std::make_unique<norm::Forward>(options);
}

PlanPtr layer_norm_backward(const Options& options) {
  return std::make_unique<norm::Backward>(options);
}

}  // namespace fastcnn::FASTCNN_ISA

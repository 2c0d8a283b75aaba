// Depthwise convolution and convolution with small groups, with one channel per SIMD lane.
#include <optional>

#include "conv/batch_norm_fusion.h"
#include "conv/batch_statistics.h"
#include "conv/depthwise/plan.h"
#include "conv/pool_epilogue.h"

namespace fastcnn::FASTCNN_ISA {
namespace depthwise {
namespace {

class Forward final : public DepthwisePlan {
 public:
  Forward(const ConvShape& shape, const Options& options)
      : DepthwisePlan(shape, shape.output_channels_last, DeferredInput::parse_options(options)),
        norm_(NormFusion::from_options(options)),
        activation_(norm_.activation),
        x_extent_(get_band_extent(
            &Band::input,
            [&](const Band& band) { return rows_.get_input_range(band.conv_output); })),
        conv_extent_(get_band_extent(&Band::conv_output)),
        y_extent_(get_band_extent(&Band::output)) {
    if (shape.epilogue == Epilogue::kRelu) activation_.kind = Activation::kRelu;
  }

  Index get_prepared_size() const override { return get_norm_size() + weights_.size(); }

  void prepare(const Tensors& tensors, ParallelContext) const override {
    float* const prepared = tensors.get<float>(ForwardOperand::kPrepared);
    FoldedNorm::compute(norm_, tensors, shape_.in_channels, prepared);
    pack_weights(tensors, FoldedNorm(norm_, tensors, shape_.in_channels),
                 prepared + get_norm_size());
  }

  void run(const Tensors& tensors, ParallelContext context) const override {
    const FoldedNorm folded(norm_, tensors, shape_.in_channels);
    const float* const prepared = tensors.get<float>(ForwardOperand::kPrepared);
    const Scratch<float> packed(prepared ? 0 : weights_.size());
    if (!prepared) pack_weights(tensors, folded, packed.data());
    const float* const weights = prepared ? prepared + get_norm_size() : packed.data();
    context = limit_context(context);
    const BatchStatistics statistics(norm_.get_stats(tensors), shape_.in_channels, context);
    TaskQueue queue(context, count_items(context));
    context.run([&](int worker) {
      run_worker({tensors, weights, folded, statistics, queue}, context, worker);
    });
    statistics.finish();
  }

 private:
  struct Arguments {
    const Tensors& tensors;
    const float* weights;  // Packed.
    const FoldedNorm& folded;
    const BatchStatistics& statistics;
    TaskQueue& queue;
  };

  Index get_norm_size() const { return FoldedNorm::get_size(shape_.in_channels); }

  // Also multiplies them by the batch norm's scale.
  void pack_weights(const Tensors& tensors, const FoldedNorm& folded, float* packed) const {
    weights_.pack(tensors.get<float>(ForwardOperand::kWeight), packed);
    for (Index vector = 0; vector < get_vector_count(); ++vector) {
      float* vector_weights = packed + vector * weights_.get_vector_size();
      const Vec scale = input_.load_channels(folded.scale(), vector);
      for (Index i = 0; i < weights_.get_vector_size(); i += kLanes)
        store(vector_weights + i, load(vector_weights + i) * scale);
      weights_.swap_lanes(vector_weights);
    }
  }

  void run_worker(const Arguments& args, const ParallelContext& context, int worker) const {
    const Tensors& tensors = args.tensors;
    const LayoutAdapter x(tensors.get<float>(ForwardOperand::kInput), input_, x_extent_);
    const DeferredInput deferred(shape_, input_activation_,
                                 tensors.get<float>(ForwardOperand::kInput));
    RowCache input_cache = make_row_cache(bool(deferred), x_extent_, columns_.input);
    const LayoutAdapter y(tensors.get<float>(ForwardOperand::kOutput), output_, y_extent_);
    const LayoutAdapter mask(
        shape_.is_pooled() ? tensors.get<std::uint8_t>(ForwardOperand::kMask) : nullptr, output_,
        y_extent_);
    const LayoutAdapter residual(tensors.get<float>(ForwardOperand::kResidual), output_, y_extent_);
    // The microkernels apply a clamp. Other epilogues take a second pass over the band, in cache.
    const std::optional<Clamp> clamp = activation_.get_clamp();
    const bool is_single_pass = clamp && !residual && !shape_.is_pooled();
    BiasClamp epilogue{.clamp = is_single_pass ? *clamp : Clamp{}};
    const GroupMicrokernels microkernels =
        make_group_microkernels(conv_extent_.max_rows * columns_.output);
    const Scratch<float> sums(is_single_pass ? 0
                                             : conv_extent_.max_rows * columns_.output * kLanes);

    const auto run_band = [&](Index task, Slice slice, const Band& band) {
      const View to = y.get_destination(slice, band.output);
      const View conv_output =
          is_single_pass ? to
                         : View::make_packed(sums.data(), band.conv_output.begin, columns_.output);
      epilogue.bias = input_.load_channels(args.folded.shift(), slice.vector);
      microkernels.forward(
          read_input(x, deferred, slice, rows_.get_input_range(band.conv_output), input_cache),
          args.weights + slice.vector * weights_.get_vector_size(), epilogue, conv_output,
          band.conv_output);
      if (shape_.is_pooled()) {
        apply_pool(conv_output, to, mask ? mask.get_destination(slice, band.output).data : nullptr,
                   band.output);
        if (mask) mask.commit(slice, band.output);
      } else if (!is_single_pass) {
        apply_activation(conv_output,
                         residual ? std::optional(residual.read(slice, band.output)) : std::nullopt,
                         to, band.output);
      }
      if (args.statistics) {
        // Channels in two overlapping vectors count each pixel twice, which changes no statistic.
        args.statistics.add(task, to.get_pixels(band.output.begin),
                            {band.output.size(), shape_.output_size.w},
                            input_.get_channels(slice.vector));
      }
      y.commit(slice, band.output);
    };
    args.queue.run(worker, [&](Task task) {
      for_each_band(context, task.items,
                    [&](Slice slice, const Band& band) { run_band(task.index, slice, band); });
    });
  }

  void apply_pool(View conv_output, View y, float* mask, Range rows) const {
    const bool is_max_pool = shape_.epilogue == Epilogue::kMax;
    const float scale = shape_.get_pool_scale();
    for (Index row = rows.begin; row < rows.end; ++row) {
      for (Index column = 0; column < shape_.output_size.w; ++column) {
        const float *top = conv_output.at(2 * row, 2 * column),
                    *bottom = top + conv_output.row_stride;
        const OutputTile output_tile = {load(top), load(top + kLanes), load(bottom),
                                        load(bottom + kLanes)};
        const PoolResult pooled =
            is_max_pool ? max_pool(output_tile) : sum_pool(output_tile, scale);
        store(y.at(row, column), pooled.value);
        y.prefetch();
        if (mask) store(std::exchange(mask, mask + kLanes), (Vec)pooled.mask);
      }
    }
  }

  void apply_activation(const View& conv_output, std::optional<View> residual, View y,
                        Range rows) const {
    const Index pixels = rows.size() * shape_.output_size.w;
    const float *from = conv_output.row(rows.begin),
                *residual_row = residual ? residual->row(rows.begin) : nullptr;
    float* to = y.row(rows.begin);
    activation_.visit([&](auto activation) FASTCNN_INLINE_LAMBDA {
      for (Index i = 0; i < pixels; ++i) {
        Vec value = load(from + i * kLanes);
        if (residual_row) {
          value += load(residual_row + i * residual->pixel_stride);
          residual->prefetch();
        }
        store(to + i * y.pixel_stride, activation(value));
        y.prefetch();
      }
    });
  }

  NormFusion norm_;
  Activation activation_;
  BandExtent x_extent_, conv_extent_, y_extent_;
};

// One worker's sums: `size` floats per channel vector. Partial sums are flushed to the totals
// periodically, so the rounding error stays small for any batch size.
class TwoLevelSums {
 public:
  TwoLevelSums(float* totals, Index vectors, Index size)
      : totals_(totals), size_(size), partial_sums_(vectors * size), term_counts_(vectors) {
    std::fill_n(totals, vectors * size, 0.0f);
    std::fill_n(partial_sums_.data(), vectors * size, 0.0f);
  }

  // Returns the partial sums of `vector`, to which the caller adds one term each.
  float* get_partial_sums(Index vector) {
    if (++term_counts_[vector] % kFlushInterval == 0) flush(vector);
    return &partial_sums_[vector * size_];
  }

  void finish() {
    for (Index vector = 0; vector < std::ssize(term_counts_); ++vector) flush(vector);
  }

 private:
  static constexpr Index kFlushInterval = 64;

  void flush(Index vector) {
    for (Index i = vector * size_; i < (vector + 1) * size_; i += kLanes) {
      store(totals_ + i, load(totals_ + i) + load(&partial_sums_[i]));
      store(&partial_sums_[i], Vec{});
    }
  }

  float* totals_;
  Index size_;
  Scratch<float> partial_sums_;
  std::vector<Index> term_counts_;
};

// Computes all gradients in one pass over memory, band by band of grad_output.
class Backward final : public DepthwisePlan {
 public:
  Backward(const ConvShape& shape, const Options& options)
      : DepthwisePlan(shape, options.flag("grad_channels_last") && shape.output_channels_last,
                      DeferredInput::parse_options(options)),
        is_output_deferred_(options.flag("output_deferred")),
        gradient_{shape.in_channels, shape.output_size, options.flag("grad_channels_last")},
        x_extent_(get_band_extent(
            &Band::input,
            [&](const Band& band) { return rows_.get_input_range(band.conv_output); })),
        dx_extent_(get_band_extent(&Band::input)),
        conv_extent_(get_band_extent(&Band::conv_output,
                                     [&](const Band& band) { return get_required_rows(band); })),
        grad_extent_(get_band_extent(&Band::output, [&](const Band& band) {
          return get_pooled_rows(get_required_rows(band));
        })) {}

  void run(const Tensors& tensors, ParallelContext context) const override {
    float *dx = tensors.get<float>(BackwardOperand::kGradInput),
          *dweight = tensors.get<float>(BackwardOperand::kGradWeight);
    float* dbias = tensors.get<float>(BackwardOperand::kGradBias);
    context = limit_context(context);
    const Scratch<float> weights(dx ? weights_.size() : 0);
    if (dx) weights_.pack(tensors.get<float>(BackwardOperand::kWeight), weights.data());
    const Index worker_floats = dweight || dbias ? get_vector_count() * get_sums_size() : 0;
    const Scratch<float> totals(context.worker_count() * worker_floats);
    const DeferredInput deferred(shape_, input_activation_,
                                 tensors.get<float>(BackwardOperand::kInput), dx, context);
    context.run([&](int worker) {
      TwoLevelSums sums(&totals[worker * worker_floats], worker_floats ? get_vector_count() : 0,
                        get_sums_size());
      run_worker(tensors, weights.data(), deferred, sums, context, worker);
      sums.finish();
    });
    deferred.finish();

    for (int worker = 1; worker < context.worker_count(); ++worker) {
      for (Index i = 0; i < worker_floats; ++i) totals[i] += totals[worker * worker_floats + i];
    }
    for (Index vector = 0; worker_floats && vector < get_vector_count(); ++vector) {
      float* sums = &totals[vector * get_sums_size()];
      weights_.swap_lanes(sums);
      const Vec bias_sum = load(sums + weights_.get_vector_size());
      if (dbias) store(dbias + input_.get_first_channel(vector), bias_sum, input_.get_lane_count());
    }
    if (dweight) weights_.unpack(totals.data(), get_sums_size(), dweight);
  }

 private:
  // The weights, then the bias.
  Index get_sums_size() const { return weights_.get_vector_size() + kLanes; }

  // The rows of the unpooled gradient that `band` reads.
  Range get_required_rows(const Band& band) const {
    if (band.input.size() == 0) return band.conv_output;
    const Range readers = rows_.get_output_range(band.input);
    return {std::min(readers.begin, band.conv_output.begin),
            std::max(readers.end, band.conv_output.end)};
  }

  Range get_pooled_rows(Range rows) const {
    const Index pool = shape_.get_pool_size();
    return Axis::clamp_range({rows.begin / pool, ceil_div(rows.end, pool)}, shape_.output_size.h);
  }

  void run_worker(const Tensors& tensors, const float* weights, const DeferredInput& deferred,
                  TwoLevelSums& sums, const ParallelContext& context, int worker) const {
    const bool needs_dweight = tensors.get<float>(BackwardOperand::kGradWeight),
               needs_dbias = tensors.get<float>(BackwardOperand::kGradBias);
    const bool has_relu = shape_.epilogue == Epilogue::kRelu, has_pool = shape_.is_pooled();
    const LayoutAdapter grad_output(tensors.get<float>(BackwardOperand::kGradOutput), gradient_,
                                    grad_extent_);
    const LayoutAdapter x(
        needs_dweight || deferred ? tensors.get<float>(BackwardOperand::kInput) : nullptr, input_,
        x_extent_);
    const LayoutAdapter y(has_relu ? tensors.get<float>(BackwardOperand::kMask) : nullptr, output_,
                          grad_extent_);
    const LayoutAdapter mask(has_pool ? tensors.get<std::uint8_t>(BackwardOperand::kMask) : nullptr,
                             output_, grad_extent_);
    const LayoutAdapter dx(tensors.get<float>(BackwardOperand::kGradInput), input_, dx_extent_);
    const Scratch<float> masked_gradient(
        y || mask ? conv_extent_.max_rows * columns_.output * kLanes : 0);
    const GradientCorrection correction(shape_, tensors);
    RowCache input_cache = make_row_cache(deferred && needs_dweight, x_extent_, columns_.input);
    RowCache grad_cache = make_row_cache(is_output_deferred_, conv_extent_, columns_.output);
    const Scratch<float> input_gradient(deferred ? dx_extent_.max_rows * columns_.input * kLanes
                                                 : 0);
    const GroupMicrokernels microkernels = make_group_microkernels(
        std::max(conv_extent_.max_rows * columns_.output, dx_extent_.max_rows * columns_.input));

    for_each_band(
        context, context.get_partition(count_items(context), worker),
        [&](Slice slice, const Band& band) {
          const Range rows = dx ? get_required_rows(band) : band.conv_output;
          View grad = grad_output.read(slice, get_pooled_rows(rows));
          if (y || mask) {
            const View conv_output =
                View::make_packed(masked_gradient.data(), rows.begin, columns_.output);
            if (y) apply_relu_mask(grad, y.read(slice, rows), conv_output, rows);
            if (mask) unpool(grad, mask.read(slice, get_pooled_rows(rows)), conv_output, rows);
            grad = conv_output;
          }
          if (is_output_deferred_) {
            grad = grad_cache.read(
                grad, slice, rows, [&](Pixels<const float> from, Pair size, Pixels<float> to) {
                  correction.apply(from, size, input_.get_channels(slice.vector), to);
                });
          }
          if (dx) {
            // The weight gradient prefetches the gradient, so this prefetches what corrects it.
            View source = grad;
            if (is_output_deferred_)
              source.prefetch_address = correction.locate_z(grad.prefetch_address);
            const View to = dx.get_destination(slice, band.input);
            const View result =
                deferred ? to.make_copy(input_gradient.data(), band.input.begin, columns_.input)
                         : to;
            microkernels.input_gradient(source, weights + slice.vector * weights_.get_vector_size(),
                                        result, band.input);
            if (deferred)
              backpropagate_norm(deferred, worker, slice, band.input, x.read(slice, band.input),
                                 result, to);
            dx.commit(slice, band.input);
          }
          if (!needs_dweight && !needs_dbias) return;
          float* totals = sums.get_partial_sums(slice.vector);
          if (needs_dweight) {
            const View source = read_input(x, deferred, slice,
                                           rows_.get_input_range(band.conv_output), input_cache);
            microkernels.weight_gradient(source, grad, band.conv_output, totals);
          }
          if (needs_dbias)
            add_bias_gradient(grad, band.conv_output, totals + weights_.get_vector_size());
        });
  }

  void backpropagate_norm(const DeferredInput& deferred, int worker, Slice slice, Range rows,
                          const View& z, const View& gradient, const View& to) const {
    // A shifted last vector leaves out the channels that it shares with the one before.
    const Range channels{slice.vector * kLanes, input_.get_channels(slice.vector).end};
    const Index skipped_count = kLanes - channels.size();
    const auto get_pixels = [&](const View& view) {
      return view.get_pixels(rows.begin).from_channel(skipped_count);
    };
    deferred.backpropagate(worker, get_pixels(z), get_pixels(gradient),
                           {rows.size(), columns_.input}, channels, get_pixels(to));
  }

  void apply_relu_mask(View grad, View y, const View& conv_output, Range rows) const {
    const float *from = grad.row(rows.begin), *relu_output = y.row(rows.begin);
    float* to = conv_output.row(rows.begin);
    for (Index i = 0, pixels = rows.size() * columns_.output; i < pixels; ++i) {
      const IntVec is_masked = load(relu_output + i * y.pixel_stride) <= 0;
      store(to + i * kLanes, select(is_masked, Vec{}, load(from + i * grad.pixel_stride)));
      grad.prefetch();
      y.prefetch();
    }
  }

  void unpool(View grad, View mask, View conv_output, Range rows) const {
    const bool is_max_pool = shape_.epilogue == Epilogue::kMax;
    const float scale = shape_.get_pool_scale();
    for (Index row = rows.begin; row < rows.end; ++row) {
      float* to = conv_output.row(row);
      const Index windows = row / 2 < shape_.output_size.h ? shape_.output_size.w : 0;
      for (Index window = 0; window < windows; ++window) {
        const Vec scaled = load(grad.at(row / 2, window)) * scale;
        const IntVec bits = (IntVec)load(mask.at(row / 2, window));
        FASTCNN_UNROLL
        for (int i = 0; i < 2; ++i, to += kLanes) {
          const int position = static_cast<int>(row % 2) * 2 + i;
          const IntVec is_selected = is_max_pool ? bits == position : (bits & 1 << position) != 0;
          store(to, select(is_selected, scaled, Vec{}));
        }
      }
      std::fill(to, conv_output.row(row + 1), 0.0f);
    }
  }

  void add_bias_gradient(const View& grad, Range rows, float* total) const {
    Vec sum{};
    for (Index row = rows.begin; row < rows.end; ++row) {
      Vec part{};
      for (Index column = 0; column < columns_.output; ++column) part += load(grad.at(row, column));
      sum += part;
    }
    store(total, load(total) + sum);
  }

  bool is_output_deferred_;
  TensorLayout gradient_;
  BandExtent x_extent_, dx_extent_, conv_extent_, grad_extent_;
};

}  // namespace
}  // namespace depthwise

PlanPtr depthwise_forward(const Options& options) {
  return std::make_unique<depthwise::Forward>(ConvShape(options), options);
}

PlanPtr depthwise_backward(const Options& options) {
  return std::make_unique<depthwise::Backward>(ConvShape(options), options);
}

}  // namespace fastcnn::FASTCNN_ISA

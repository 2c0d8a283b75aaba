// The backward pass of the batch-vectorized convolution. Each tile batch of grad_output is masked
// and unpooled once, in cache, and used for both the input gradient and the weight gradient.
#include <optional>

#include "conv/batch_vectorized/grad_input_accumulator.h"
#include "conv/batch_vectorized/packer.h"

namespace fastcnn::FASTCNN_ISA {
namespace {

// The maximum number of pixels in a float32 weight-gradient sum. Their grad_output fits in L1.
constexpr Index kPixelBlock = 128;

// The packed grad_output is indexed by [output tile][filter][pixel]. Returns the first stride in
// vectors, padded so that consecutive output tiles map to different cache sets.
Index get_output_tile_stride(Index filters) {
  const Index size = filters * kOutputTileSize;
  return size % 32 == 0 ? size + 16 : size;
}

Packer make_gradient_packer(const Tiling& tiling, bool channels_last) {
  TensorTiling tensor_tiling = tiling.output;
  tensor_tiling.channels_last = channels_last;
  const Index output_tile_stride = get_output_tile_stride(tiling.shape.out_channels);
  const Index pixels_per_cell = tiling.shape.is_pooled() ? kOutputTileSize : 1;
  return Packer(tensor_tiling, [&](Index filter, Index row, Index column) {
    const Index pixel = (row * tiling.patch.w + column) * pixels_per_cell;
    return pixel / kOutputTileSize * output_tile_stride + filter * kOutputTileSize +
           pixel % kOutputTileSize;
  });
}

struct BackwardConfig {
  bool needs_dx, needs_dweight, needs_dbias;
  bool gradient_channels_last;
};

class ConvBackward final : public Plan {
 public:
  ConvBackward(const ConvShape& conv, Blocking blocking, BackwardConfig config, Index thread_count)
      : needs_dx_(config.needs_dx),
        weight_count_(config.needs_dweight ? conv.get_filter_size() : 0),
        parameter_count_(weight_count_ + config.needs_dbias),
        tiling_(Tiling::choose_fastest(
            conv, blocking,
            {.backward = true, .input_gradient = needs_dx_, .weight_gradient = weight_count_ > 0},
            thread_count)),
        output_tile_stride_(get_output_tile_stride(shape().out_channels) * kLanes),
        input_size_(shape().in_channels * tiling_.get_input_plane_size() * kLanes),
        input_(make_input_packer(tiling_)),
        gradient_(make_gradient_packer(tiling_, config.gradient_channels_last)),
        mask_(make_gradient_packer(tiling_, shape().output_channels_last)),
        tap_tiles_(shape().get_filter_size(), kTileRows),
        parameter_tiles_(std::max<Index>(parameter_count_, 1), kTileRows),
        filter_tiles_(shape().get_group_out_channels(), kTileColumns),
        pixel_blocks_(tiling_.get_pixel_count(), kPixelBlock) {
    for (const Offset32 input : tiling_.get_pixel_offsets()) {
      const Index pixel = pixels_.size();
      const Offset32 gradient =
          pixel / kOutputTileSize * output_tile_stride_ + pixel % kOutputTileSize * kLanes;
      pixels_.push_back({input, gradient});
    }
    for (Index group = 0; group < shape().groups; ++group) {
      taps_.push_back(tiling_.get_tap_offsets(group));
      taps_.back().push_back(input_size_);
    }
  }

  void run(const Tensors& tensors, ParallelContext context) const override {
    context = context.limit_workers(tiling_.worker_count);
    const Index taps = shape().get_filter_size();
    const Scratch<float> weights(needs_dx_ ? shape().out_channels * taps : 0);
    const Scratch<double> sums(context.worker_count() * get_sums_size());
    const Arguments args{
        .gradient = tensors.get<float>(BackwardOperand::kGradOutput),
        .x = weight_count_ > 0 ? tensors.get<float>(BackwardOperand::kInput) : nullptr,
        .weights = weights.data(),
        .relu_output = shape().epilogue == Epilogue::kRelu
                           ? tensors.get<float>(BackwardOperand::kMask)
                           : nullptr,
        .mask = shape().is_pooled() ? tensors.get<std::uint8_t>(BackwardOperand::kMask) : nullptr,
        .dx = tensors.get<float>(BackwardOperand::kGradInput),
        .sums = sums.data()};
    std::optional<GradInputAccumulator> dx;
    if (needs_dx_) {
      pack_weights({tensors.get<float>(BackwardOperand::kWeight), 1, taps},
                   {taps, shape().get_group_out_channels()}, shape().groups, weights.data(),
                   context);
      dx.emplace(input_, tiling_, args.dx, context);
    }
    context.run([&](int worker) {
      run_patches(args, tiling_.get_worker_patches(context, worker), worker, dx);
    });
    if (dx) dx->merge();
    if (parameter_count_ > 0)
      merge_sums(sums.data(), tensors.get<float>(BackwardOperand::kGradWeight),
                 tensors.get<float>(BackwardOperand::kGradBias), context);
  }

 private:
  // Pointers that this pass does not use are null.
  struct Arguments {
    const float* gradient;
    const float* x;
    const float* weights;  // Transposed and packed.
    const float* relu_output;
    const std::uint8_t* mask;
    float* dx;
    double* sums;  // [worker][register tile][filter][parameter]
  };

  // Per-worker buffers.
  struct PackedBuffers {
    float* input;  // Followed by a plane of ones. Reused for the input gradient.
    float* gradient;
  };

  struct Pixel {
    Offset32 input, gradient;
  };

  const ConvShape& shape() const { return tiling_.shape; }

  // Rounded up to whole cache lines, to avoid false sharing between workers.
  Index get_sums_size() const { return round_up(shape().out_channels * parameter_count_, 8); }

  void run_patches(const Arguments& args, Range patches, int worker,
                   const std::optional<GradInputAccumulator>& dx) const {
    const Index ones_size = tiling_.get_input_plane_size() * kLanes;
    const Scratch<float> memory(input_size_ + ones_size +
                                tiling_.get_output_tile_count() * output_tile_stride_);
    const PackedBuffers packed{memory.data(), memory.data() + input_size_ + ones_size};
    double* const sums = args.sums + worker * get_sums_size();
    std::fill_n(sums, get_sums_size(), 0.0);
    std::fill_n(packed.input + input_size_, ones_size, 1.0f);
    // Clear the padding pixels of the last output tile, which are never written.
    std::fill_n(packed.gradient + (tiling_.get_output_tile_count() - 1) * output_tile_stride_,
                output_tile_stride_, 0.0f);

    for_each_tile_batch(patches, [&](Range tile_batch, Range next) {
      SoftwarePrefetcher prefetcher(count_iterations(),
                                    {get_prefetch_region(args.dx, tiling_.input, tile_batch),
                                     get_prefetch_region(args.gradient, tiling_.output, next),
                                     get_prefetch_region(args.relu_output, tiling_.output, next),
                                     get_prefetch_region(args.mask, tiling_.output, next),
                                     get_prefetch_region(args.x, tiling_.input, next)});

      pack_gradient(args, tile_batch, packed.gradient);
      if (args.x) {
        const bool padding_is_stale = needs_dx_ || tile_batch.begin == patches.begin;
        if (padding_is_stale && shape().padding != Pair{0, 0}) clear_input(packed);
        input_.pack(args.x, input_.get_lane_bounds(tile_batch), packed.input);
      }
      if (parameter_count_ > 0) accumulate_parameter_gradients(packed, sums, prefetcher);
      if (dx) {
        clear_input(packed);
        scatter_gradient(packed, args.weights, prefetcher);
        dx->add(packed.input, tile_batch, worker);
      }
    });
  }

  void clear_input(PackedBuffers packed) const { std::fill_n(packed.input, input_size_, 0.0f); }

  // The number of inner-loop iterations per tile batch.
  Index count_iterations() const {
    const Index sum = filter_tiles_.count() * parameter_tiles_.count() * tiling_.get_pixel_count();
    const Index scatter =
        tap_tiles_.count() * tiling_.get_output_tile_count() * shape().get_group_out_channels();
    return shape().groups * ((parameter_count_ > 0 ? sum : 0) + (needs_dx_ ? scatter : 0));
  }

  // Packs the masks first, then overwrites each with the masked gradient at the same offset.
  void pack_gradient(const Arguments& args, Range tile_batch, float* packed) const {
    if (args.relu_output) mask_.pack(args.relu_output, mask_.get_lane_bounds(tile_batch), packed);
    if (args.mask) mask_.pack(args.mask, mask_.get_lane_bounds(tile_batch), packed);
    const LaneBounds bounds = gradient_.get_lane_bounds(tile_batch);
    const auto unpool = [&](float scale, auto is_selected) {
      gradient_.read(args.gradient, bounds, [=](Offset32 offset, Vec v) FASTCNN_INLINE_LAMBDA {
        float* const output_tile = packed + offset;
        const IntVec mask = (IntVec)load(output_tile);
        const Vec scaled = v * scale;
        FASTCNN_UNROLL
        for (int i = 0; i < kOutputTileSize; ++i)
          store(output_tile + i * kLanes, is_selected(mask, i) ? scaled : Vec{});
      });
    };
    switch (shape().epilogue) {
      case Epilogue::kNone:
        return gradient_.pack(args.gradient, bounds, packed);
      case Epilogue::kRelu:
        return gradient_.read(args.gradient, bounds,
                              [=](Offset32 offset, Vec v) FASTCNN_INLINE_LAMBDA {
                                store(packed + offset, load(packed + offset) <= 0 ? Vec{} : v);
                              });
      case Epilogue::kMax:
        return unpool(1, [](IntVec mask, int i) FASTCNN_INLINE_LAMBDA { return mask == i; });
      case Epilogue::kAverage:
      case Epilogue::kSum:
        return unpool(shape().get_pool_scale(), [](IntVec mask, int i) FASTCNN_INLINE_LAMBDA {
          return (mask & 1 << i) != 0;
        });
    }
  }

  // The operands of one register tile of the weight gradient.
  struct WeightGradientOperands {
    const float* input;
    const Offset32* taps;
    const float* gradient;
    Range pixels;
    double* sums;
  };

  Range get_filter_tile(Index group, Index i) const {
    const Index first = group * shape().get_group_out_channels();
    return {first + filter_tiles_[i].begin, first + filter_tiles_[i].end};
  }

  // The offset of a register tile in a worker's sums.
  Index get_tile_offset(Range filters, Range parameters) const {
    return filters.begin * parameter_count_ + parameters.begin * filters.size();
  }

  // A filter's parameters are its weights, then its bias. The bias is handled as an extra tap that
  // reads the plane of ones.
  void accumulate_parameter_gradients(PackedBuffers packed, double* sums,
                                      SoftwarePrefetcher& prefetcher) const {
    for (Index block = 0; block < pixel_blocks_.count(); ++block) {
      for (Index group = 0; group < shape().groups; ++group) {
        const Offset32* const taps =
            taps_[group].data() + shape().get_filter_size() - weight_count_;
        for (Index i = 0; i < filter_tiles_.count(); ++i) {
          const Range filters = get_filter_tile(group, i);
          for (Index j = 0; j < parameter_tiles_.count(); ++j) {
            const Range parameters = parameter_tiles_[j];
            const WeightGradientOperands operands{
                .input = packed.input,
                .taps = taps + parameters.begin,
                .gradient = packed.gradient + filters.begin * kOutputTileSize * kLanes,
                .pixels = pixel_blocks_[block],
                .sums = sums + get_tile_offset(filters, parameters)};
            with_tile_shape(parameters.size(), filters.size(), [&](auto rows, auto columns) {
              accumulate_tile<rows, columns>(operands,
                                             prefetcher.make_cursor(operands.pixels.size()));
            });
          }
        }
      }
    }
  }

  template <int kParameters, int kFilters>
  __attribute__((noinline)) void accumulate_tile(const WeightGradientOperands& operands,
                                                 PrefetchCursor cursor) const {
    const float* taps[kParameters];
    FASTCNN_UNROLL
    for (int t = 0; t < kParameters; ++t) taps[t] = make_opaque(operands.input + operands.taps[t]);

    RegisterTile<kParameters, kFilters> tile;
    const Pixel* pixel = pixels_.data() + operands.pixels.begin;
    const Pixel* const end = pixels_.data() + operands.pixels.end;
    do {
      const Index offset = pixel->input;
      const float* const gradient = operands.gradient + pixel->gradient;
      tile.accumulate([&](int t) FASTCNN_INLINE_LAMBDA { return load(taps[t] + offset); },
                      [&](int f) FASTCNN_INLINE_LAMBDA {
                        return load(gradient + f * kOutputTileSize * kLanes);
                      });
      cursor.advance();
    } while (++pixel != end);

    typename decltype(tile)::LaneTotals totals;
    tile.reduce_lanes(totals);
    double* const sums = operands.sums;
#pragma omp simd
    for (int i = 0; i < kParameters * kFilters; ++i) sums[i] += totals.values[i];
  }

  // Reduces the workers' sums in a fixed order, and stores them in dweight and dbias.
  void merge_sums(double* sums, float* dweight, float* dbias, ParallelContext context) const {
    const Index size = get_sums_size(), tiles = filter_tiles_.count();
    context.limit_by_work(context.worker_count() * size)
        .parallel_for(shape().groups * tiles, [&](Range partition) {
          for (Index i = partition.begin; i < partition.end; ++i) {
            const Range filters = get_filter_tile(i / tiles, i % tiles);
            const Range tile_range{filters.begin * parameter_count_,
                                   filters.end * parameter_count_};
            for (int worker = 1; worker < context.worker_count(); ++worker) {
              for (Index k = tile_range.begin; k < tile_range.end; ++k)
                sums[k] += sums[worker * size + k];
            }
            for (Index j = 0; j < parameter_tiles_.count(); ++j) {
              const Range parameters = parameter_tiles_[j];
              const double* sum = sums + get_tile_offset(filters, parameters);
              for (Index filter = filters.begin; filter < filters.end; ++filter) {
                for (Index parameter = parameters.begin; parameter < parameters.end; ++parameter) {
                  (parameter < weight_count_ ? dweight[filter * weight_count_ + parameter]
                                             : dbias[filter]) = *sum++;
                }
              }
            }
          }
        });
  }

  // Each output pixel adds its gradient to the input pixels that it read. Unlike a convolution of
  // the padded gradient, this multiplies no zeros at borders or between strides.
  void scatter_gradient(PackedBuffers packed, const float* weights,
                        SoftwarePrefetcher& prefetcher) const {
    const Index filters = shape().get_group_out_channels();
    for (Index group = 0; group < shape().groups; ++group) {
      const PackedBuffers group_buffers{
          packed.input, packed.gradient + group * filters * kOutputTileSize * kLanes};
      for (Index i = 0; i < tap_tiles_.count(); ++i) {
        const Range taps = tap_tiles_[i];
        const float* const tile_weights =
            weights + (group * shape().get_filter_size() + taps.begin) * filters;
        with_constant<kTileRows>(taps.size(), [&](auto count) {
          scatter_taps<count>(group_buffers, &taps_[group][taps.begin], tile_weights, prefetcher);
        });
      }
    }
  }

  template <int kTaps>
  __attribute__((noinline)) void scatter_taps(PackedBuffers packed, const Offset32* taps,
                                              const float* weights,
                                              SoftwarePrefetcher& prefetcher) const {
    const Index filters = shape().get_group_out_channels(),
                output_tile_count = tiling_.get_output_tile_count();
    const float* const weights_end = weights + filters * kTaps;
    for (Index output_tile = 0; output_tile < output_tile_count; ++output_tile) {
      RegisterTile<kTaps, kOutputTileSize> tile;
      PrefetchCursor cursor = prefetcher.make_cursor(filters);
      const float* gradient = packed.gradient + output_tile * output_tile_stride_;
      const float* weight = weights;
      do {
        tile.accumulate([&](int t) FASTCNN_INLINE_LAMBDA { return splat(weight[t]); },
                        [&](int i) FASTCNN_INLINE_LAMBDA { return load(gradient + i * kLanes); });
        gradient += kOutputTileSize * kLanes;
        cursor.advance();
      } while ((weight += kTaps) != weights_end);

      float* pixels[kOutputTileSize];
      FASTCNN_UNROLL
      for (int i = 0; i < kOutputTileSize; ++i) {
        pixels[i] = make_opaque(packed.input + pixels_[output_tile * kOutputTileSize + i].input);
      }
      FASTCNN_UNROLL
      for (int t = 0; t < kTaps; ++t) {
        const Index offset = taps[t];
        FASTCNN_UNROLL
        for (int i = 0; i < kOutputTileSize; ++i) {
          store(pixels[i] + offset, load(pixels[i] + offset) + tile.at[t][i]);
        }
      }
    }
  }

  bool needs_dx_;
  Index weight_count_, parameter_count_;  // Per filter.
  Tiling tiling_;
  Index output_tile_stride_, input_size_;  // In floats.
  Packer input_, gradient_, mask_;
  EvenPartition tap_tiles_, parameter_tiles_, filter_tiles_, pixel_blocks_;
  std::vector<Pixel> pixels_;
  std::vector<std::vector<Offset32>> taps_;  // Per group. The last tap is the bias.
};

}  // namespace

PlanPtr conv_backward(const Options& options) {
  const BackwardConfig config{.needs_dx = options.flag("needs_dx"),
                              .needs_dweight = options.flag("needs_dweight"),
                              .needs_dbias = options.flag("needs_dbias"),
                              .gradient_channels_last = options.flag("grad_channels_last")};
  return make_plan_per_thread_count(
      [shape = ConvShape(options), blocking = Blocking(options), config](Index thread_count) {
        return std::make_unique<ConvBackward>(shape, blocking, config, thread_count);
      });
}

}  // namespace fastcnn::FASTCNN_ISA

// The forward pass of the batch-vectorized convolution, with bias, ReLU and pooling. A register
// tile holds one output tile of several filters, so the epilogue runs in registers.
#include "conv/batch_vectorized/packer.h"
#include "conv/pool_epilogue.h"

namespace fastcnn::FASTCNN_ISA {
namespace {

constexpr float kNoBias[kTileRows] = {};

// The operands of one register tile's filters. All are packed except `bias`.
struct TileOperands {
  const float* input;
  const Offset32* taps;
  const float* weights;
  const float* bias;
  float* output;
  Index filter_stride,
      mask_offset;  // In floats. `mask_offset` is 0 without a mask.
  float pool_scale;
};

template <Epilogue kEpilogue, int kFilters>
FASTCNN_INLINE void apply_epilogue(const RegisterTile<kFilters, kOutputTileSize>& tile,
                                   const TileOperands& operands, Index output_tile) {
  constexpr bool kPooled = kEpilogue != Epilogue::kNone && kEpilogue != Epilogue::kRelu;
  float* output = operands.output + output_tile * (kPooled ? 1 : kOutputTileSize) * kLanes;
  FASTCNN_UNROLL
  for (const OutputTile& sums : tile.at) {
    output = make_opaque(output);
    if constexpr (kPooled) {
      const PoolResult pooled =
          kEpilogue == Epilogue::kMax ? max_pool(sums) : sum_pool(sums, operands.pool_scale);
      store(output, pooled.value);
      if (operands.mask_offset != 0) store(output + operands.mask_offset, (Vec)pooled.mask);
    } else {
      FASTCNN_UNROLL
      for (int i = 0; i < kOutputTileSize; ++i) {
        store(output + i * kLanes, kEpilogue == Epilogue::kRelu ? relu(sums[i]) : sums[i]);
      }
    }
    output += operands.filter_stride;
  }
}

class ConvForward final : public Plan {
 public:
  ConvForward(const ConvShape& conv, Blocking blocking, Index thread_count)
      : tiling_(Tiling::choose_fastest(conv, blocking, Pass{}, thread_count)),
        output_plane_((shape().is_pooled() ? tiling_.get_output_tile_count()
                                           : tiling_.get_output_tile_count() * kOutputTileSize) |
                      1),
        input_(make_input_packer(tiling_)),
        output_(tiling_.output,
                [&](Index filter, Index row, Index column) {
                  return filter * output_plane_ + row * tiling_.patch.w + column;
                }),
        filter_tiles_(shape().get_group_out_channels(), kTileRows),
        pixels_(tiling_.get_pixel_offsets()) {
    for (Index group = 0; group < shape().groups; ++group) {
      taps_.push_back(tiling_.get_tap_offsets(group));
    }
  }

  Index get_prepared_size() const override {
    return shape().out_channels * shape().get_filter_size();
  }

  void prepare(const Tensors& tensors, ParallelContext context) const override {
    pack_filters(tensors, tensors.get<float>(ForwardOperand::kPrepared), context);
  }

  void run(const Tensors& tensors, ParallelContext context) const override {
    context = context.limit_workers(tiling_.worker_count);
    const float* const prepared = tensors.get<float>(ForwardOperand::kPrepared);
    const Scratch<float> packed(prepared ? 0 : get_prepared_size());
    if (!prepared) pack_filters(tensors, packed.data(), context);
    const Arguments args{.x = tensors.get<float>(ForwardOperand::kInput),
                         .weights = prepared ? prepared : packed.data(),
                         .bias = tensors.get<float>(ForwardOperand::kBias),
                         .y = tensors.get<float>(ForwardOperand::kOutput),
                         .mask = tensors.get<std::uint8_t>(ForwardOperand::kMask)};
    context.run(
        [&](int worker) { run_patches(args, tiling_.get_worker_patches(context, worker)); });
  }

 private:
  struct Arguments {
    const float* x;
    const float* weights;  // Packed.
    const float* bias;
    float* y;
    std::uint8_t* mask;
  };

  const ConvShape& shape() const { return tiling_.shape; }

  void pack_filters(const Tensors& tensors, float* packed, ParallelContext context) const {
    pack_weights({tensors.get<float>(ForwardOperand::kWeight), shape().get_filter_size(), 1},
                 {shape().get_group_out_channels(), shape().get_filter_size()}, shape().groups,
                 packed, context);
  }

  void run_patches(const Arguments& args, Range patches) const {
    const Index input_size = shape().in_channels * tiling_.get_input_plane_size() * kLanes;
    const Index output_size = shape().out_channels * output_plane_ * kLanes;
    const Scratch<float> packed(input_size + (args.mask ? 2 : 1) * output_size);
    float* const input = packed.data();
    float* const output = input + input_size;
    if (shape().padding != Pair{0, 0}) std::fill_n(input, input_size, 0.0f);

    const Index taps = shape().get_filter_size();
    for_each_tile_batch(patches, [&](Range tile_batch, Range next) {
      input_.pack(args.x, input_.get_lane_bounds(tile_batch), input);

      SoftwarePrefetcher prefetcher(
          shape().groups * filter_tiles_.count() * tiling_.get_output_tile_count() * taps,
          {get_prefetch_region(args.y, tiling_.output, tile_batch),
           get_prefetch_region(args.mask, tiling_.output, tile_batch),
           get_prefetch_region(args.x, tiling_.input, next)});
      for (Index group = 0; group < shape().groups; ++group) {
        for (Index i = 0; i < filter_tiles_.count(); ++i) {
          const Index filter = group * shape().get_group_out_channels() + filter_tiles_[i].begin;
          const TileOperands operands{.input = input,
                                      .taps = taps_[group].data(),
                                      .weights = args.weights + filter * taps,
                                      .bias = args.bias ? args.bias + filter : kNoBias,
                                      .output = output + filter * output_plane_ * kLanes,
                                      .filter_stride = output_plane_ * kLanes,
                                      .mask_offset = args.mask ? output_size : 0,
                                      .pool_scale = shape().get_pool_scale()};
          with_constant<kTileRows>(filter_tiles_[i].size(), [&](auto count) {
            dispatch_epilogue<count>(operands, prefetcher);
          });
        }
      }

      const LaneBounds bounds = output_.get_lane_bounds(tile_batch);
      output_.unpack(output, bounds, args.y);
      if (args.mask) output_.unpack(output + output_size, bounds, args.mask);
    });
  }

  template <int kFilters>
  void dispatch_epilogue(const TileOperands& operands, SoftwarePrefetcher& prefetcher) const {
    switch (shape().epilogue) {
      case Epilogue::kNone:
        return convolve_filters<kFilters, Epilogue::kNone>(operands, prefetcher);
      case Epilogue::kRelu:
        return convolve_filters<kFilters, Epilogue::kRelu>(operands, prefetcher);
      case Epilogue::kMax:
        return convolve_filters<kFilters, Epilogue::kMax>(operands, prefetcher);
      case Epilogue::kAverage:
      case Epilogue::kSum:
        return convolve_filters<kFilters, Epilogue::kSum>(operands, prefetcher);
    }
  }

  template <int kFilters, Epilogue kEpilogue>
  __attribute__((noinline)) void convolve_filters(TileOperands operands,
                                                  SoftwarePrefetcher& prefetcher) const {
    const Index taps = shape().get_filter_size(),
                output_tile_count = tiling_.get_output_tile_count();

    for (Index output_tile = 0; output_tile < output_tile_count; ++output_tile) {
      RegisterTile<kFilters, kOutputTileSize> tile;
      const float* const bias = make_opaque(operands.bias);
      tile.for_each([&](int f, int i) FASTCNN_INLINE_LAMBDA { tile.at[f][i] = splat(bias[f]); });
      const float* pixels[kOutputTileSize];
      FASTCNN_UNROLL
      for (int i = 0; i < kOutputTileSize; ++i) {
        pixels[i] = make_opaque(operands.input + pixels_[output_tile * kOutputTileSize + i]);
      }

      PrefetchCursor cursor = prefetcher.make_cursor(taps);
      const float* weights = operands.weights;
      Index tap = 0;
      do {
        const Index offset = operands.taps[tap];
        tile.accumulate([&](int f) FASTCNN_INLINE_LAMBDA { return splat(weights[f]); },
                        [&](int i) FASTCNN_INLINE_LAMBDA { return load(pixels[i] + offset); });
        weights += kFilters;
        cursor.advance();
      } while (++tap < taps);

      apply_epilogue<kEpilogue>(tile, operands, output_tile);
    }
  }

  Tiling tiling_;
  Index output_plane_;  // In vectors. Odd, to avoid cache set conflicts.
  Packer input_, output_;
  EvenPartition filter_tiles_;  // Within one group.
  std::vector<Offset32> pixels_;
  std::vector<std::vector<Offset32>> taps_;  // Per group.
};

}  // namespace

PlanPtr conv_forward(const Options& options) {
  return make_plan_per_thread_count(
      [shape = ConvShape(options), blocking = Blocking(options)](Index thread_count) {
        return std::make_unique<ConvForward>(shape, blocking, thread_count);
      });
}

}  // namespace fastcnn::FASTCNN_ISA

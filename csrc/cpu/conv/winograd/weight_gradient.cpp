// The Winograd weight gradient, as one GEMM per position.
#include <atomic>

#include "conv/nhwc/algorithms.h"
#include "conv/winograd/tiles.h"

namespace fastcnn::FASTCNN_ISA::nhwc {
namespace {

// In each GEMM, M indexes output channels, N input channels and K tiles. A *sum block* is the
// sums of one chunk of output channels and one chunk of input channels.
template <class Algorithm>
class WinogradWeightGradient final : public WeightGradient {
  static constexpr Index kPositions = Algorithm::kPositions, kTaps = Algorithm::kTaps;

 public:
  explicit WinogradWeightGradient(const ConvShape& shape)
      : shape_(shape),
        group_shape_(get_group_shape(shape)),
        origin_{-shape.padding.h, -shape.padding.w},
        grid_(get_unpooled_size(shape), TileTransformer<Algorithm>::kSize, shape.batch_size),
        filters_(group_shape_.out_channels, kChunkChannels),
        channels_(group_shape_.in_channels, kChunkChannels),
        row_offsets_(make_offsets(kChunkChannels, 1)),
        k_offsets_(make_offsets(kMaxSharedTiles, filters_.max_size())),
        sum_offsets_(make_offsets(kChunkChannels, channels_.max_size())) {}

  void run(const Arguments& args, ParallelContext context) const override {
    // The large tiles round even on integers.
    if (Algorithm::kMixesWindows &&
        have_short_significands(args.x.get_elements(shape_.batch_size),
                                args.gradient.get_elements(shape_.batch_size))) {
      return make_fallback()->run(args, context);
    }
    std::atomic<bool> is_valid = true;
    for_each_group(shape_.groups, context, [&](Index group, ParallelContext group_context) {
      GroupArguments own{args, group};
      own.dweight += group * group_shape_.out_channels * shape_.get_filter_size();
      if (!run_group(own, group_context)) is_valid = false;
    });
    if (is_valid) return;
    // The first attempt has already computed the bias gradient.
    BiasGradient no_bias(nullptr, shape_.out_channels, context);
    make_fallback()->run({args.x, args.gradient, args.dweight, no_bias}, context);
  }

 private:
  // `dweight` points at the group's filters.
  struct GroupArguments : Arguments {
    Index group;
  };

  static ConvShape get_group_shape(ConvShape shape) {
    shape.in_channels /= shape.groups;
    shape.out_channels /= std::exchange(shape.groups, 1);
    return shape;
  }

  std::unique_ptr<WeightGradient> make_fallback() const {
    return Algorithm::kHasSmallerTile ? make_winograd_weight_gradient(shape_, 2)
                                      : make_direct_weight_gradient(shape_);
  }

  // The transformed operands of a block of tiles.
  struct Operands {
    MatrixSets gradients, inputs;
    PeakTable gradient_peaks, input_peaks;
  };

  Index get_sum_block_count() const { return filters_.count() * channels_.count(); }
  Index get_chunk_count() const { return filters_.count() + channels_.count(); }

  Operands allocate_operands(Index tiles) const {
    return {{filters_.count(), kPositions, tiles, filters_.max_size()},
            {channels_.count(), kPositions, tiles, channels_.max_size()},
            {filters_.count(), tiles},
            {channels_.count(), tiles}};
  }
  MatrixSets allocate_sums(Index sum_block_count) const {
    return {sum_block_count, kPositions, filters_.max_size(), channels_.max_size()};
  }

  // One channel chunk of either operand, for a range of tiles in the block that starts at `first`.
  struct Slice {
    Index chunk;
    Range tiles;
    Index first;
  };

  void transform_operand(const GroupArguments& args, int worker,
                         const TileTransformer<Algorithm>& tiles, Slice slice,
                         const Operands& operands) const {
    const Index row = slice.tiles.begin - slice.first, input = slice.chunk - filters_.count();
    if (input >= 0) {
      return tiles.transform_input(
          args.x, origin_, slice.tiles,
          get_tensor_channels(channels_[input], args.group, group_shape_.in_channels),
          operands.inputs[input].from(row), {operands.input_peaks.at(input, row)});
    }
    const Range filters =
        get_tensor_channels(filters_[slice.chunk], args.group, group_shape_.out_channels);
    tiles.transform_gradient(
        args.gradient, slice.tiles, filters, operands.gradients[slice.chunk].from(row),
        {operands.gradient_peaks.at(slice.chunk, row)}, [&](Pixels<const float> pixels, Pair size) {
          args.bias.add(worker, pixels, size, filters);
        });
  }

  static WeightGradientCheck check_tiles(const Operands& operands, Index tile_count) {
    WeightGradientCheck check;
    for (Index row = 0; Algorithm::kMixesWindows && row < tile_count; ++row) {
      check.add_tile(operands.input_peaks.merge_chunks(row),
                     operands.gradient_peaks.merge_chunks(row));
    }
    return check;
  }

  // A range of a sum block's output channels, relative to that block.
  struct Strip {
    Index sum_block;
    Range rows;
  };
  Strip get_full_strip(Index sum_block) const {
    return {sum_block, {0, filters_[sum_block / channels_.count()].size()}};
  }

  void accumulate_strip(const Operands& operands, Index tiles, Strip strip, Matrices sums,
                        bool accumulates, SoftwarePrefetcher& prefetcher) const {
    const Index filter_chunk = strip.sum_block / channels_.count(),
                channel_chunk = strip.sum_block % channels_.count();
    const Matrices gradients = operands.gradients[filter_chunk],
                   inputs = operands.inputs[channel_chunk];
    const Index calls = count_register_tiles(strip.rows.size(), channels_[channel_chunk].size());
    for (Index position = 0; position < kPositions; ++position) {
      SoftwarePrefetcher next_position(
          calls, {{gradients.at(position + 1), tiles * gradients.row_stride}});
      run_indirect_gemm({.a = gradients.at(position),
                         .a_row_offsets = row_offsets_.data() + strip.rows.begin,
                         .a_k_offsets = k_offsets_.data(),
                         .m = strip.rows.size(),
                         .k = tiles,
                         .n = channels_[channel_chunk].size(),
                         .b = inputs.at(position),
                         .b_stride = inputs.row_stride,
                         .c = sums.at(position),
                         .c_row_offsets = sum_offsets_.data() + strip.rows.begin,
                         .accumulates = accumulates,
                         .next_operand = inputs.rows(position + 1, tiles),
                         .prefetchers = {&next_position, &prefetcher}});
    }
  }

  // This and both schedules return whether the result is finite and passes the WeightGradientCheck.
  bool run_group(const GroupArguments& args, ParallelContext context) const {
    const Index size = kPositions * group_shape_.in_channels * group_shape_.out_channels;
    const bool has_few_tiles =
        grid_.cell_count() < context.worker_count() * kMinBlockTiles ||
        (grid_.cell_count() <= kMaxSharedTiles && get_sum_block_count() >= context.worker_count());
    return has_few_tiles || size > kMaxWeightsPerL2 * get_l2_floats()
               ? run_with_shared_tiles(args, context)
               : run_with_private_sums(args, context);
  }

  // Each part of the tiles accumulates into a private copy of all sums.
  bool run_with_private_sums(const GroupArguments& args, ParallelContext context) const {
    const Index channel_count = group_shape_.in_channels, filter_count = group_shape_.out_channels;
    // Size the blocks for the L2 capacity that the sums leave. If that is too small, use large
    // blocks, which access the sums less often.
    const Index available_floats =
        get_l2_floats() * 15 / 16 - kPositions * channel_count * filter_count;
    const Index cache_capacity = available_floats / (kPositions * (channel_count + filter_count));
    const Index limit = cache_capacity < kMinBlockTiles ? kMaxBlockTiles * 2 / 3
                                                        : std::min(cache_capacity, kMaxBlockTiles);
    const ParallelContext reduction_context =
        context.limit_workers(grid_.cell_count() / kMinBlockTiles);
    const Index parts = round_up(ceil_div(grid_.cell_count(), kMaxAccumulatedGemms * limit),
                                 reduction_context.worker_count());
    const MatrixSets sums = allocate_sums(parts * get_sum_block_count());
    std::vector<WeightGradientCheck> checks(parts);
    reduction_context.run([&](int worker) {
      const TileTransformer<Algorithm> tiles(grid_);
      const Operands operands =
          allocate_operands(std::min(limit, ceil_div(grid_.cell_count(), parts)));
      const Range partition = reduction_context.get_partition(parts, worker);
      for (Index part = partition.begin; part < partition.end; ++part) {
        const Range cells = ParallelContext(parts).get_partition(grid_.cell_count(), part);
        const EvenPartition blocks(cells.size(), limit);
        for (Index i = 0; i < blocks.count(); ++i) {
          const Range block = shift_range(blocks[i], cells.begin),
                      next = shift_range(block, block.size());
          for (Index chunk = 0; chunk < get_chunk_count(); ++chunk) {
            transform_operand(args, worker, tiles, {chunk, block, block.begin}, operands);
          }
          checks[part].merge(check_tiles(operands, block.size()));
          SoftwarePrefetcher prefetcher = make_block_prefetcher(
              args.x.get_new_regions(
                  grid_, next, tiles.get_input_tile_footprint(origin_),
                  get_tensor_channels({0, channel_count}, args.group, channel_count)),
              args.gradient.get_new_regions(
                  grid_, next, Footprint::make_tiling(tiles.kSize),
                  get_tensor_channels({0, filter_count}, args.group, filter_count)),
              get_sum_block_count() * kPositions *
                  count_register_tiles(filters_.max_size(), channels_.max_size()));
          for (Index sum_block = 0; sum_block < get_sum_block_count(); ++sum_block) {
            accumulate_strip(operands, block.size(), get_full_strip(sum_block),
                             sums[part * get_sum_block_count() + sum_block], i > 0, prefetcher);
          }
        }
      }
    });

    for (Index part = 1; part < parts; ++part) checks[0].merge(checks[part]);
    if (!checks[0].is_accurate()) return false;

    const Index height = filters_.max_size();
    std::atomic<bool> all_finite = true;
    context.parallel_for(get_sum_block_count() * height, [&](Range items) {
      FiniteCheck finite;
      for (Index item = items.begin; item < items.end; ++item) {
        const Index sum_block = item / height, row = item % height;
        if (row >= filters_[sum_block / channels_.count()].size()) continue;
        for (Index part = 0; part < parts; ++part) {
          finite.add(store_weight_gradient(sums[part * get_sum_block_count() + sum_block],
                                           sum_block, row, args.dweight, part > 0));
        }
      }
      if (!finite.all_finite()) all_finite = false;
    });
    return all_finite;
  }

  bool run_with_shared_tiles(const GroupArguments& args, ParallelContext context) const {
    const EvenPartition blocks(grid_.cell_count(), kMaxSharedTiles);
    const Operands operands = allocate_operands(blocks[0].size());
    const ParallelContext strips(std::min(context.get_balanced_split_count(get_sum_block_count()),
                                          ceil_div(filters_.max_size(), kTileRows)));
    WeightGradientCheck check;
    std::atomic<bool> all_finite = true;
    for (Index i = 0; i < blocks.count(); ++i) {
      const Range block = blocks[i];
      TileTransformer<Algorithm>::parallel_for_chunks(
          grid_, block, get_chunk_count(), context,
          [&](const TileTransformer<Algorithm>& tiles, Index chunk, Range part, int worker) {
            transform_operand(args, worker, tiles, {chunk, part, block.begin}, operands);
          });
      check.merge(check_tiles(operands, block.size()));
      context.parallel_for(get_sum_block_count() * strips.worker_count(), [&](Range partition) {
        FiniteCheck finite;
        const MatrixSets sums = allocate_sums(1);
        for (Index item = partition.begin; item < partition.end; ++item) {
          const Index sum_block = item / strips.worker_count();
          const Range rows = strips.get_partition(get_full_strip(sum_block).rows.size(),
                                                  item % strips.worker_count());
          if (rows.size() == 0) continue;
          const Range filters = shift_range(rows, filters_[sum_block / channels_.count()].begin);
          const Range channels = channels_[sum_block % channels_.count()];
          SoftwarePrefetcher prefetcher(
              kPositions * count_register_tiles(filters.size(), channels.size()),
              {Weights(group_shape_, args.dweight, false).get_memory_region(filters, channels)});
          accumulate_strip(operands, block.size(), {sum_block, rows}, sums[0], false, prefetcher);
          for (Index row = rows.begin; row < rows.end; ++row) {
            finite.add(store_weight_gradient(sums[0], sum_block, row, args.dweight, i > 0));
          }
        }
        if (!finite.all_finite()) all_finite = false;
      });
    }
    return all_finite && check.is_accurate();
  }

  // Stores or adds the gradient of one filter of a sum block. Returns the sum of its elements.
  Vec store_weight_gradient(Matrices sums, Index sum_block, Index row, float* dweight,
                            bool accumulates) const {
    const Range channels = channels_[sum_block % channels_.count()];
    const Index filter = filters_[sum_block / channels_.count()].begin + row;
    Vec total{};
    for (Index channel = channels.begin; channel < channels.end; channel += kLanes) {
      const int count = std::min<Index>(kLanes, channels.end - channel);
      const float* const from = make_opaque(sums.at(0, row) + channel - channels.begin);
      Vec taps[kTaps];
      transform<Algorithm, Algorithm::kInputSize, Algorithm::kKernel>(
          typename Algorithm::OutputTransform{},
          [&](int i) FASTCNN_INLINE_LAMBDA { return load(from + i * sums.position_stride); },
          [&](int tap, Vec v) FASTCNN_INLINE_LAMBDA { taps[tap] = v; });
      Vec kernel_total = taps[0];
      FASTCNN_UNROLL
      for (int tap = 1; tap < kTaps; ++tap) kernel_total += taps[tap];
      total += kernel_total;
      Vec scratch[kTaps + 1];
      store_taps(group_shape_, taps, kTaps,
                 {filter, {channel, channel + count}, dweight, accumulates}, scratch);
    }
    return total;
  }

  ConvShape shape_, group_shape_;
  Pair origin_;
  Grid grid_;
  AlignedPartition filters_, channels_;
  std::vector<Index> row_offsets_, k_offsets_, sum_offsets_;
};

}  // namespace

std::unique_ptr<WeightGradient> make_winograd_weight_gradient(const ConvShape& shape, Index tile) {
  return with_winograd(
      tile, shape.kernel_size, [&](auto algorithm) -> std::unique_ptr<WeightGradient> {
        return std::make_unique<WinogradWeightGradient<decltype(algorithm)>>(shape);
      });
}

}  // namespace fastcnn::FASTCNN_ISA::nhwc

// The Winograd forward pass and input gradient, as one GEMM per position.
#include "conv/nhwc/algorithms.h"
#include "conv/winograd/tiles.h"

namespace fastcnn::FASTCNN_ISA::nhwc {
namespace {

// Partitions tiles into blocks that are multiples of kTileRows, except for the last.
AlignedPartition partition_tiles(Index tiles, Index limit) { return {tiles, limit, kTileRows}; }

template <class Algorithm>
class WinogradConv final : public ConvAlgorithm {
  static constexpr Index kPositions = Algorithm::kPositions, kTaps = Algorithm::kTaps;

 public:
  WinogradConv(const ConvShape& shape, bool transposed)
      : shape_(shape),
        transposed_(transposed),
        k_size_((transposed ? shape.out_channels : shape.in_channels) / shape.groups),
        n_size_((transposed ? shape.in_channels : shape.out_channels) / shape.groups),
        origin_(transposed ? Pair{shape.padding.h + 1 - shape.kernel_size.h,
                                  shape.padding.w + 1 - shape.kernel_size.w}
                           : Pair{-shape.padding.h, -shape.padding.w}),
        geometry_{TileTransformer<Algorithm>::kSize,
                  shape.kernel_size,
                  k_size_,
                  n_size_,
                  origin_,
                  transposed},
        grid_(transposed ? shape.input_size : get_unpooled_size(shape),
              TileTransformer<Algorithm>::kSize, shape.batch_size),
        chunks_(k_size_, kChunkChannels),
        panels_(n_size_, kChunkChannels),
        k_offsets_(make_offsets(kChunkChannels, 1)),
        tile_offsets_(make_offsets(kMaxSharedTiles, chunks_.max_size())) {}

  // Each group's profile, then the transformed weights or what the fallback prepares.
  Index get_prepared_size() const override {
    Index size = shape_.groups * get_transformed_size();
    size = std::max(size, make_direct_conv(shape_, transposed_)->get_prepared_size());
    if (Algorithm::kHasSmallerTile)
      size = std::max(size, make_winograd_conv(shape_, transposed_, 2)->get_prepared_size());
    return shape_.groups * get_profile_size() + size;
  }

  void prepare(const Weights& weights, float* prepared, ParallelContext context) const override {
    const Profiles profiles = get_profiles(weights.with_prepared(nullptr), context);
    for (const auto& profile : profiles) {
      profile->serialize(prepared);
      prepared += get_profile_size();
    }
    if (const auto fallback = select_fallback(profiles)) {
      return fallback->prepare(weights, prepared, context);
    }
    for_each_group(shape_.groups, context, [&](Index group, ParallelContext group_context) {
      transform_all_weights(weights.select_group(group),
                            make_kernel_matrices(prepared + group * get_transformed_size()),
                            group_context);
    });
  }

  void run(const ImageReader& source, const Weights& all_weights, const ImageWriter& writer,
           ParallelContext context) const override {
    const Profiles profiles = get_profiles(all_weights, context);
    const Weights weights = all_weights.skip_prepared(shape_.groups * get_profile_size());
    if (const auto fallback = select_fallback(profiles)) {
      return fallback->run(source, weights, writer, context);
    }
    for_each_group(shape_.groups, context, [&](Index group, ParallelContext group_context) {
      const Weights own = weights.select_group(group).skip_prepared(group * get_transformed_size());
      run_group({{group, source, own, *profiles[group]}, writer}, group_context);
    });
  }

 private:
  using Profiles = std::vector<std::optional<WeightProfile>>;  // One per group.

  struct Arguments : GroupOperands {
    const ImageWriter& writer;
  };

  Index get_profile_size() const { return WeightProfile::get_serialized_size(geometry_); }

  // Of one group's weights.
  Index get_transformed_size() const {
    return get_weight_block_count() * kPositions *
           Matrices::get_padded_stride(chunks_.max_size(), panels_.max_size());
  }

  Profiles get_profiles(const Weights& weights, ParallelContext context) const {
    Profiles profiles(shape_.groups);
    const float* const prepared = weights.prepared();
    context.limit_workers(prepared ? 1 : shape_.groups / 2)
        .parallel_for(shape_.groups, [&](Range groups) {
          for (Index group = groups.begin; group < groups.end; ++group) {
            profiles[group] = prepared ? WeightProfile::deserialize(
                                             prepared + group * get_profile_size(), geometry_)
                                       : WeightProfile(weights.select_group(group), geometry_);
          }
        });
    return profiles;
  }

  // Returns null if this tile size is valid for the weights of all groups.
  std::unique_ptr<ConvAlgorithm> select_fallback(const Profiles& profiles) const {
    bool needs_direct = false, is_sparse = false;
    for (const auto& profile : profiles) {
      needs_direct |= profile->has_masked_tap() || profile->is_quantized();
      is_sparse |= profile->is_sparse();
    }
    if (!needs_direct && !is_sparse) return nullptr;
    if (needs_direct || !Algorithm::kHasSmallerTile) return make_direct_conv(shape_, transposed_);
    return make_winograd_conv(shape_, transposed_, 2);
  }

  void run_group(const Arguments& args, ParallelContext context) const {
    const Index size = kPositions * k_size_ * n_size_;
    const bool has_few_tiles =
        grid_.cell_count() <= kMaxSharedTiles && n_size_ >= context.worker_count() * 2 * kLanes &&
        (size > get_l2_floats() || grid_.cell_count() < context.worker_count() * kMinBlockTiles);
    has_few_tiles || size > kMaxWeightsPerL2* get_l2_floats()
        ? run_with_shared_tiles(args, context)
        : run_with_shared_weights(args, context);
  }

  Range get_source_channels(const Arguments& args, Range k_range) const {
    return get_tensor_channels(k_range, args.index, k_size_);
  }
  Range get_result_channels(const Arguments& args, Range columns) const {
    return get_tensor_channels(columns, args.index, n_size_);
  }

  // `first_row` is the row of the first tile in `inputs` and `peaks`.
  void transform_inputs(const Arguments& args, const TileTransformer<Algorithm>& tiles, Range range,
                        Index chunk, const MatrixSets& inputs, const PeakTable& peaks,
                        Index first_row) const {
    const Range channels = chunks_[chunk];
    tiles.transform_input(
        args.source, origin_, range, get_source_channels(args, channels),
        inputs[chunk].from(first_row),
        {peaks.at(chunk, first_row), args.profile.get_channel_scales() + channels.begin});
  }

  Index get_weight_block_count() const { return panels_.count() * chunks_.count(); }

  // One set per panel and chunk, in `memory` if that is not null.
  MatrixSets make_kernel_matrices(float* memory) const {
    return {get_weight_block_count(), kPositions, chunks_.max_size(), panels_.max_size(), memory};
  }

  void transform_all_weights(const Weights& weights, const MatrixSets& kernels,
                             ParallelContext context) const {
    const Index slices = ceil_div(chunks_.max_size(), kLanes);
    context.limit_by_work(kPositions * k_size_ * n_size_)
        .parallel_for(get_weight_block_count() * slices, [&](Range items) {
          for (Index item = items.begin; item < items.end; ++item) {
            const Index weight_block = item / slices, row = item % slices * kLanes;
            const Range chunk = chunks_[weight_block % chunks_.count()];
            const Range k_range{chunk.begin + row, std::min(chunk.begin + row + kLanes, chunk.end)};
            transform_weights(weights, panels_[weight_block / chunks_.count()], k_range,
                              kernels[weight_block].from(row));
          }
        });
  }

  // The GEMMs of some tiles with some columns of one panel of shared, transformed weights.
  struct PanelGemms {
    const MatrixSets &inputs, &kernels;
    Index panel;
    Range rows, columns;  // Of `inputs`, and within the panel.
    Matrices sums;
    const Index* sum_offsets;
  };

  void multiply_position(const PanelGemms& gemms, Index position,
                         SoftwarePrefetcher& prefetcher) const {
    for (Index chunk = 0; chunk < chunks_.count(); ++chunk) {
      const Index weight_block = gemms.panel * chunks_.count() + chunk;
      IndirectGemmParams params =
          make_gemm_params(position, gemms.inputs[chunk].from(gemms.rows.begin),
                           gemms.kernels[weight_block], gemms.sums, chunk);
      params.m = gemms.rows.size();
      params.n = gemms.columns.size();
      params.b += gemms.columns.begin;
      params.c_row_offsets = gemms.sum_offsets;
      const bool is_last_chunk = chunk + 1 == chunks_.count();
      const bool wraps_around = is_last_chunk && position + 1 < kPositions;
      params.next_operand =
          gemms.kernels[wraps_around ? weight_block - chunk : weight_block + 1].rows(
              (position + is_last_chunk) % kPositions, params.k);
      params.prefetchers = {&prefetcher};
      run_indirect_gemm(params);
    }
  }

  void run_with_shared_weights(const Arguments& args, ParallelContext context) const {
    const Index width = panels_.max_size();
    const MatrixSets kernels = make_kernel_matrices(args.weights.prepared());
    if (!args.weights.prepared()) transform_all_weights(args.weights, kernels, context);

    // Size the blocks for the L2 capacity that the weights leave, or half of L2 if they do not fit.
    const Index weights = kPositions * k_size_ * n_size_;
    const Index available_floats =
        weights < get_l2_floats() * 2 / 3 ? get_l2_floats() * 7 / 8 - weights : get_l2_floats() / 2;
    const Index limit = std::clamp(available_floats / (kPositions * (k_size_ + width)),
                                   kMinBlockTiles, kMaxBlockTiles);
    const std::vector<Index> sum_offsets = make_offsets(limit, width);
    context = context.limit_workers(grid_.cell_count());
    const AlignedPartition blocks =
        partition_tiles(ceil_div(grid_.cell_count(), context.worker_count()), limit);
    TaskQueue queue(context, context.worker_count() * blocks.count());
    context.run([&](int worker) {
      const TileTransformer<Algorithm> tiles(grid_);
      const MatrixSets inputs(chunks_.count(), kPositions, blocks.max_size(), chunks_.max_size());
      const MatrixSets sums(1, kPositions, blocks.max_size(), width);
      const PeakTable peaks(chunks_.count(), blocks.max_size());
      WindowRecomputer recomputer(geometry_, args, peaks);
      queue.run_items(worker, [&](Index item, Index task) {
        const Range partition = context.get_partition(grid_.cell_count(), item / blocks.count());
        Range block = shift_range(blocks[item % blocks.count()], partition.begin);
        block.end = std::min(block.end, partition.end);
        if (block.size() <= 0) return;
        const Range next = shift_range(block, block.size());
        for (Index chunk = 0; chunk < chunks_.count(); ++chunk) {
          transform_inputs(args, tiles, block, chunk, inputs, peaks, 0);
        }
        SoftwarePrefetcher prefetcher = make_block_prefetcher(
            args.writer.get_new_regions(grid_, block, tiles.kSize,
                                        get_result_channels(args, {0, n_size_})),
            args.source.get_new_regions(grid_, next, tiles.get_input_tile_footprint(origin_),
                                        get_source_channels(args, {0, k_size_})),
            get_weight_block_count() * kPositions * count_register_tiles(block.size(), width));
        for (Index panel = 0; panel < panels_.count(); ++panel) {
          const PanelGemms gemms{
              inputs,  kernels,           panel, {0, block.size()}, {0, panels_[panel].size()},
              sums[0], sum_offsets.data()};
          for (Index position = 0; position < kPositions; ++position) {
            multiply_position(gemms, position, prefetcher);
          }
          tiles.transform_output(sums[0], block, get_result_channels(args, panels_[panel]),
                                 args.writer.bind_task(task), recomputer, 0);
        }
      });
    });
  }

  void run_with_shared_tiles(const Arguments& args, ParallelContext context) const {
    // With more workers than panels, partition the tiles if there are enough, or use smaller
    // panels.
    const Index max_parts = std::max<Index>(grid_.cell_count() / (2 * kMinBlockTiles), 1);
    const Index parts =
        std::clamp<Index>(context.worker_count() / ceil_div(n_size_, kChunkChannels), 1, max_parts);
    const AlignedPartition panels =
        AlignedPartition::for_workers(n_size_, kChunkChannels, context.worker_count() / parts);
    const AlignedPartition blocks = partition_tiles(grid_.cell_count(), parts * kMaxSharedTiles);
    const MatrixSets inputs(chunks_.count(), kPositions, blocks.max_size(), chunks_.max_size());
    const PeakTable peaks(chunks_.count(), blocks.max_size());
    const Index sets = std::min<Index>(context.worker_count() / parts, panels.count());
    for (Index i = 0; i < blocks.count(); ++i) {
      const Range block = blocks[i];
      TileTransformer<Algorithm>::parallel_for_chunks(
          grid_, block, chunks_.count(), context,
          [&](const TileTransformer<Algorithm>& tiles, Index chunk, Range part, int) {
            transform_inputs(args, tiles, part, chunk, inputs, peaks, part.begin - block.begin);
          });
      context.limit_workers(parts * sets).run([&](int worker) {
        const Range rows = ParallelContext(parts).get_partition(block.size(), worker / sets);
        const ImageWriter writer = args.writer.bind_task(worker);
        const Arguments own{args, writer};
        const Part part{inputs, peaks, rows.begin, shift_range(rows, block.begin)};
        const Range partition = ParallelContext(sets).get_partition(panels.count(), worker % sets);
        if (!args.weights.prepared()) return run_panels(own, part, panels, partition);
        run_prepared_panels(own, part,
                            {panels[partition.begin].begin, panels[partition.end - 1].end});
      });
    }
  }

  // A range of rows of the shared matrices.
  struct Part {
    const MatrixSets& inputs;
    const PeakTable& peaks;
    Index first_row;
    Range tiles;
  };

  // Streams the transformed weights of `columns` once.
  void run_prepared_panels(const Arguments& args, const Part& part, Range columns) const {
    const Index height = part.tiles.size(), width = panels_.max_size();
    const TileTransformer<Algorithm> tiles(grid_);
    const MatrixSets kernels = make_kernel_matrices(args.weights.prepared());
    const MatrixSets sums(1, kPositions, height, width);
    const std::vector<Index> sum_offsets = make_offsets(height, width);
    const Matrices inputs = part.inputs[0].from(part.first_row);
    for (Index panel = 0; panel < panels_.count(); ++panel) {
      const Range all = panels_[panel];
      const Range own{std::max(all.begin, columns.begin), std::min(all.end, columns.end)};
      if (own.size() <= 0) continue;
      const PanelGemms gemms{part.inputs,
                             kernels,
                             panel,
                             shift_range({0, height}, part.first_row),
                             shift_range(own, -all.begin),
                             sums[0],
                             sum_offsets.data()};
      for (Index position = 0; position < kPositions; ++position) {
        SoftwarePrefetcher next_inputs(
            chunks_.count() * count_register_tiles(height, own.size()),
            {{inputs.at((position + 1) % kPositions), height * inputs.row_stride, chunks_.count(),
              part.inputs.set_stride()}});
        multiply_position(gemms, position, next_inputs);
      }
      WindowRecomputer recomputer(geometry_, args, part.peaks);
      tiles.transform_output(sums[0], part.tiles, get_result_channels(args, own), args.writer,
                             recomputer, part.first_row);
    }
  }

  // Transforms the weights of each panel and chunk immediately before their GEMMs.
  void run_panels(const Arguments& args, const Part& part, const AlignedPartition& panels,
                  Range partition) const {
    const Index height = part.tiles.size(), width = panels.max_size();
    const TileTransformer<Algorithm> tiles(grid_);
    const MatrixSets kernels(1, kPositions, chunks_.max_size(), width);
    const MatrixSets sums(1, kPositions, height, width);
    const std::vector<Index> sum_offsets = make_offsets(height, width);
    for (Index panel = partition.begin; panel < partition.end; ++panel) {
      for (Index chunk = 0; chunk < chunks_.count(); ++chunk) {
        transform_weights(args.weights, panels[panel], chunks_[chunk], kernels[0]);
        const bool is_last_chunk = chunk + 1 == chunks_.count();
        const Range next_columns = panels[std::min(panel + is_last_chunk, partition.end - 1)];
        SoftwarePrefetcher prefetcher(
            kPositions * count_register_tiles(height, width),
            {args.weights.get_memory_region(next_columns, chunks_[is_last_chunk ? 0 : chunk + 1])});
        const Matrices inputs = part.inputs[chunk].from(part.first_row);
        for (Index position = 0; position < kPositions; ++position) {
          IndirectGemmParams params =
              make_gemm_params(position, inputs, kernels[0], sums[0], chunk);
          params.m = height;
          params.n = panels[panel].size();
          params.c_row_offsets = sum_offsets.data();
          params.next_operand = inputs.rows(position + 1, height);
          params.prefetchers = {&prefetcher};
          run_indirect_gemm(params);
        }
      }
      WindowRecomputer recomputer(geometry_, args, part.peaks);
      tiles.transform_output(sums[0], part.tiles, get_result_channels(args, panels[panel]),
                             args.writer, recomputer, part.first_row);
    }
  }

  // The parameters that all schedules share.
  IndirectGemmParams make_gemm_params(Index position, Matrices inputs, Matrices kernels,
                                      Matrices sums, Index chunk) const {
    IndirectGemmParams params{};
    params.a = inputs.at(position);
    params.a_row_offsets = tile_offsets_.data();
    params.a_k_offsets = k_offsets_.data();
    params.k = chunks_[chunk].size();
    params.has_consecutive_k = true;
    params.b = kernels.at(position);
    params.b_stride = kernels.row_stride;
    params.c = sums.at(position);
    params.accumulates = chunk > 0;
    return params;
  }

  // Writes one row of the matrices per K index. It loads kMaxK kernels at a time, which fit in L1.
  void transform_weights(const Weights& weights, Range columns, Range k_range, Matrices to) const {
    constexpr Index kMaxK = 16;
    Vec taps[kMaxK][kTaps];
    Index offsets[kTaps];
    for (Index tap = 0; tap < kTaps; ++tap) {
      offsets[tap] = (transposed_ ? kTaps - 1 - tap : tap) * kLanes;
    }
    for (Index row = 0; row < k_range.size(); row += kMaxK) {
      const Index count = std::min(kMaxK, k_range.size() - row);
      for (Index column = 0; column < columns.size(); column += kLanes) {
        const Range lanes{column, std::min(column + kLanes, columns.size())};
        weights.copy(shift_range(lanes, columns.begin),
                     shift_range({row, row + count}, k_range.begin),
                     {reinterpret_cast<float*>(taps), offsets, kTaps * kLanes});
        for (Index i = 0; i < count; ++i) {
          float* const first = make_opaque(to.at(0, row + i) + column);
          transform<Algorithm, Algorithm::kKernel, Algorithm::kInputSize>(
              typename Algorithm::FilterTransform{},
              [&](int tap) FASTCNN_INLINE_LAMBDA { return taps[i][tap]; },
              [&](int position, Vec v)
                  FASTCNN_INLINE_LAMBDA { store(first + position * to.position_stride, v); });
        }
      }
    }
  }

  ConvShape shape_;
  bool transposed_;
  Index k_size_, n_size_;  // Of one group.
  Pair origin_;
  TileGeometry geometry_;
  Grid grid_;
  AlignedPartition chunks_, panels_;  // Of K, and of N in transformed weights that are shared.
  std::vector<Index> k_offsets_, tile_offsets_;
};

}  // namespace

std::unique_ptr<ConvAlgorithm> make_winograd_conv(const ConvShape& shape, bool transposed,
                                                  Index tile) {
  return with_winograd(
      tile, shape.kernel_size, [&](auto algorithm) -> std::unique_ptr<ConvAlgorithm> {
        return std::make_unique<WinogradConv<decltype(algorithm)>>(shape, transposed);
      });
}

}  // namespace fastcnn::FASTCNN_ISA::nhwc

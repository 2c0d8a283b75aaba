// The weight gradient of the direct algorithm.
#include <utility>

#include "conv/nhwc/direct.h"
#include "gemm/gemm.h"

namespace fastcnn::FASTCNN_ISA::nhwc {
namespace {

constexpr Index kPixelChunk = 128;  // K of one GEMM.
// The sums are accessed once per GEMM and are prefetched, so they need not fit in L2.
constexpr Index kSumsPerL2 = 8;
// Smaller parts let a fast worker take some from a slow one, but each has sums to clear and add.
constexpr Index kMinStolenCells = 1024, kMaxItemsPerWorker = 8;
// With so few pixels and so many weights, transposing the sums would cost more than packing both
// operands does.
constexpr Index kMaxDenseGemmPixels = 2048, kMinDenseGemmWeights = 1 << 15;

// A GEMM in which M indexes a filter's weights, N the filters and K the pixels.
class DirectWeightGradient final : public WeightGradient {
 public:
  explicit DirectWeightGradient(const ConvShape& shape)
      : shape_(shape),
        grid_(get_unpooled_size(shape), {1, 1}, shape.batch_size),
        footprint_(get_input_footprint(shape, {1, 1})),
        block_(std::min(
            get_block_cell_count(footprint_.step.area() * shape.in_channels + shape.out_channels),
            grid_.cell_count())) {}

  bool applies_correction() const override { return true; }

  void run(const Arguments& original_args, ParallelContext context) const override {
    if (is_dense_gemm(original_args)) return run_dense_gemm(original_args, context);
    const Index filters = shape_.get_group_out_channels();
    const GroupPanels panels{AlignedPartition(filters, kPanelWidth), shape_.groups, filters};
    // Each part of the pixels has private sums, so it must be large enough to amortize their
    // reduction. It processes the panels in sets of bounded size. Each set reads the part's
    // whole input.
    Index sets =
        ceil_div(shape_.out_channels * shape_.get_filter_size(), kSumsPerL2 * get_l2_floats());
    if (sets > 1 || grid_.cell_count() < context.worker_count() * kPixelChunk) {
      sets = std::min(round_up(sets, context.worker_count()), panels.count());
    }
    std::optional<StagedReader> staged;
    if (sets > 2) staged.emplace(original_args.x, shape_.batch_size, context);
    Arguments args{staged ? staged->source() : original_args.x, original_args.gradient,
                   original_args.dweight, original_args.bias, original_args.correction};

    const Index min_parts = ceil_div(grid_.cell_count(), kMaxAccumulatedGemms * kPixelChunk);
    const Index max_parts = std::max<Index>(grid_.cell_count() / kPixelChunk, 1);
    const Index balanced_parts = min_parts * context.get_balanced_split_count(min_parts * sets);
    const Index stealable_parts = context.allows_stealing()
                                      ? std::min(grid_.cell_count() / kMinStolenCells,
                                                 kMaxItemsPerWorker * context.worker_count() / sets)
                                      : 0;
    const Index parts =
        std::min(balanced_parts * std::max<Index>(stealable_parts / balanced_parts, 1), max_parts);
    const Index weight_ranges = std::min(context.get_balanced_split_count(parts * sets),
                                         ceil_div(shape_.get_filter_size(), 4 * kTileRows));

    // A work item corrects its own pixels as it reaches them, unless others read them too.
    if (args.correction && sets * weight_ranges > 1) {
      std::exchange(args.correction, nullptr)->apply_in_place(context);
    }

    const Index panel_size = shape_.get_filter_size() * panels.width(),
                part_size = panels.count() * panel_size;
    const Scratch<float> sums(parts * part_size);
    const ParallelContext reduction_context = context.limit_workers(parts * sets * weight_ranges);
    TaskQueue queue(reduction_context, parts * sets * weight_ranges);
    reduction_context.run([&](int worker) {
      queue.run_items(worker, [&](Index item, Index task) {
        const Index part = item / weight_ranges / sets;
        const WorkItem work{
            ParallelContext(parts).get_partition(grid_.cell_count(), part),
            ParallelContext(sets).get_partition(panels.count(), item / weight_ranges % sets),
            ParallelContext(weight_ranges)
                .get_partition(shape_.get_filter_size(), item % weight_ranges)};
        accumulate_partition(args, task, work, panels, sums.data() + part * part_size);
      });
    });

    const AlignedPartition chunks(shape_.get_filter_size(), 16 * kLanes);
    context.limit_by_work(parts * part_size)
        .parallel_for(panels.count() * chunks.count(), [&](Range items) {
          for (Index item = items.begin; item < items.end; ++item) {
            const Index panel = item / chunks.count(), width = panels.width();
            const Range rows = chunks[item % chunks.count()], columns = panels[panel];
            float* const total = sums.data() + panel * panel_size + rows.begin * width;
            for (Index part = 1; part < parts; ++part) {
              for (Index row = 0; row < rows.size(); ++row) {
                for (Index i = row * width; i < row * width + columns.size(); i += kLanes) {
                  store(total + i, load(total + i) + load(total + part * part_size + i));
                }
              }
            }
            for (Index row = 0; row < rows.size(); row += kLanes) {
              const int count = std::min<Index>(kLanes, rows.size() - row);
              float* const to =
                  args.dweight + columns.begin * shape_.get_filter_size() + rows.begin + row;
              for_each_transposed(
                  total + row * width, width, count, columns.size(),
                  [&, step = shape_.get_filter_size()](Index filter, Vec v)
                      FASTCNN_INLINE_LAMBDA { store(to + filter * step, v, count); });
            }
          }
        });
  }

 private:
  struct WorkItem {
    Range cells, panels;
    Range weights;  // Within each filter, in tap-major order.
  };

  bool is_dense_gemm(const Arguments& args) const {
    const bool is_pointwise = shape_.kernel_size.area() == 1 && shape_.groups == 1 &&
                              shape_.padding == Pair{0, 0} && grid_.size == shape_.input_size;
    return is_pointwise && shape_.input_channels_last && args.gradient.is_in_place() &&
           grid_.cell_count() <= kMaxDenseGemmPixels &&
           shape_.in_channels * shape_.out_channels >= kMinDenseGemmWeights;
  }

  void run_dense_gemm(const Arguments& args, ParallelContext context) const {
    const Index filters = shape_.out_channels, channels = shape_.in_channels;
    if (args.correction) args.correction->apply_in_place(context);
    const StagedReader x(args.x, shape_.batch_size, context);
    const float* const gradient = args.gradient.get_elements(shape_.batch_size).data();
    run_gemm({.m = filters,
              .n = channels,
              .k = grid_.cell_count(),
              .a = {gradient, 1, filters},
              .b = {x.source().get_elements(shape_.batch_size).data(), channels, 1},
              .c = args.dweight,
              .c_stride = channels},
             context);
    const EvenPartition chunks(grid_.cell_count(), kPixelChunk);
    for (Index i = 0; i < chunks.count(); ++i) {
      args.bias.add(0, {gradient + chunks[i].begin * filters, 0, filters}, {1, chunks[i].size()},
                    {0, filters});
    }
  }

  // A panel's rows are in the weight's memory order.
  void accumulate_partition(const Arguments& args, Index task, WorkItem work,
                            const GroupPanels& panels, float* sums) const {
    const Range cells = work.cells, partition = work.panels;
    const Index channels = shape_.in_channels / shape_.groups, taps = shape_.kernel_size.area();
    const Index height = shape_.get_filter_size(), width = panels.width();
    InputBlock input_block(grid_, footprint_, args.x, block_);
    const Scratch<Index> rows(height), sum_offsets(height);
    for (Index tap = 0; tap < taps; ++tap) {
      const Index offset = input_block.offset({tap / shape_.kernel_size.w * shape_.dilation.h,
                                               tap % shape_.kernel_size.w * shape_.dilation.w});
      for (Index c = 0, row = tap * channels; c < channels; ++c, ++row) {
        rows[row] = offset + c * input_block.channel_stride();
        sum_offsets[row] = (shape_.weight_channels_last ? row : c * taps + tap) * width;
      }
    }

    const Scratch<float> scratch(kPixelChunk * width);
    const EvenPartition blocks(cells.size(), block_);
    for (Index i = 0; i < blocks.count(); ++i) {
      const Range block = shift_range(blocks[i], cells.begin),
                  next = shift_range(block, block.size());
      const EvenPartition chunks(block.size(), kPixelChunk);
      input_block.load(block);
      ImageRegions next_gradient;
      if (partition.size() == panels.count()) {
        next_gradient = args.gradient.get_new_regions(grid_, next, Footprint::make_tiling({1, 1}));
      }
      if (args.correction) {
        args.correction->apply_in_place(block);
        next_gradient[1] = args.correction->get_z_region(next);
      }
      SoftwarePrefetcher prefetcher = make_block_prefetcher(
          args.x.get_new_regions(grid_, next, footprint_), next_gradient,
          partition.size() * chunks.count() * count_register_tiles(work.weights.size(), width));
      for (Index panel = partition.begin; panel < partition.end; ++panel) {
        for (Index j = 0; j < chunks.count(); ++j) {
          const Range chunk = shift_range(chunks[j], block.begin);
          const Pixels<const float> gradient =
              get_gradient_rows(args.gradient, chunk, panels[panel], {scratch.data(), 0, width});
          if (work.weights.begin == 0)
            args.bias.add(task, gradient, {1, chunk.size()}, panels[panel]);
          run_indirect_gemm({.a = input_block.data() +
                                  panels.group(panel) * channels * input_block.channel_stride(),
                             .a_row_offsets = rows.data() + work.weights.begin,
                             .a_k_offsets = input_block.get_cell_offsets() + chunks[j].begin,
                             .m = work.weights.size(),
                             .k = chunk.size(),
                             .n = panels[panel].size(),
                             .b = gradient.data,
                             .b_stride = gradient.pixel_stride,
                             .c = sums + panel * height * width,
                             .c_row_offsets = sum_offsets.data() + work.weights.begin,
                             .accumulates = i > 0 || j > 0,
                             .prefetchers = {&prefetcher}});
        }
      }
    }
  }

  // Returns `pixels` of the gradient as one row. With enough reuse, a dense copy is faster in L1.
  Pixels<const float> get_gradient_rows(const ImageReader& gradient, Range pixels, Range filters,
                                        Pixels<float> scratch) const {
    const bool should_copy =
        shape_.get_filter_size() > kPanelWidth && filters.size() < shape_.out_channels;
    if (gradient.is_in_place() && filters.size() % kLanes == 0 && !should_copy) {
      return gradient.get_view({}, filters, nullptr).from(0, pixels.begin);
    }
    grid_.for_each_rectangle(pixels, pixels.size(), [&](const Region& region, Index first) {
      Pixels<float> to = scratch.from(0, first - pixels.begin);
      to.row_stride = region.columns.size() * to.pixel_stride;
      gradient.gather(region, filters, to);
    });
    return scratch;
  }

  ConvShape shape_;
  Grid grid_;
  Footprint footprint_;
  Index block_;
};

}  // namespace

std::unique_ptr<WeightGradient> make_direct_weight_gradient(const ConvShape& shape) {
  return std::make_unique<DirectWeightGradient>(shape);
}

}  // namespace fastcnn::FASTCNN_ISA::nhwc

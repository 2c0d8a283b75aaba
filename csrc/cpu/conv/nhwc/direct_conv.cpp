// The forward pass and the input gradient of the direct algorithm.
#include <cmath>
#include <limits>

#include "conv/nhwc/direct.h"

namespace fastcnn::FASTCNN_ISA::nhwc {
namespace {

// Up to this pixel count, packing the weights costs more than reading the pixels again.
constexpr Index kMaxPanelMajorPixels = 2048;

// The columns of a prepared panel. With fewer, register tiles have more rows and read less of B.
constexpr Index kPreparedPanelWidth = kPanelWidth;
// Each block streams prepared weights that do not fit in L2 again, so it gets at least this many
// cells, or as many as have their input in 1 / kStreamingBlocksPerL2 of L2.
constexpr Index kMinStreamingBlockCells = 22 * kTileRows, kStreamingBlocksPerL2 = 3;
// Vector FMAs that take as long as a worker's read of one vector from outside its L2. The FMAs hide
// most of a weight's, which is prefetched. An input's may come from another core's cache.
constexpr Index kWeightReadCost = 4, kInputReadCost = 16;

// False if `a * b` is not finite or underflows. A sum of such products can then differ by more than
// rounding from the sum that is scaled afterwards.
bool is_product_in_range(float a, float b) {
  using Limits = std::numeric_limits<float>;
  const float magnitude = std::abs(a * b);
  return (magnitude <= Limits::max()) & ((magnitude >= Limits::min()) | (a == 0) | (b == 0));
}

// A *cell* is the smallest repeating block of the result: one pixel, a pooling window, or one
// stride period of the input gradient. Each pixel of a cell is a *phase*, which sums only the taps
// that contribute to it.
class DirectConv final : public ConvAlgorithm {
 public:
  DirectConv(const ConvShape& shape, bool transposed)
      : groups_(shape.groups),
        k_size_((transposed ? shape.out_channels : shape.in_channels) / groups_),
        n_size_((transposed ? shape.in_channels : shape.out_channels) / groups_),
        cell_(transposed ? Pair{std::min(shape.stride.h, shape.input_size.h),
                                std::min(shape.stride.w, shape.input_size.w)}
                         : Pair{shape.get_pool_size(), shape.get_pool_size()}),
        grid_(transposed ? shape.input_size : get_unpooled_size(shape), cell_, shape.batch_size) {
    transposed ? plan_input_gradient(shape) : plan_forward(shape);
    block_ =
        get_block_cell_count(groups_ * (footprint_.step.area() * k_size_ + cell_.area() * n_size_));
    block_ = std::min(block_, grid_.cell_count());
  }

  Index get_prepared_size() const override {
    const GroupPanels panels = make_prepared_panels();
    return panels.count() * get_panel_size(panels);
  }

  void prepare(const Weights& weights, float* prepared, ParallelContext context) const override {
    pack_panels(weights, make_prepared_panels(), prepared, context);
  }

  bool scale_prepared(const float* scales, float* prepared) const override {
    const GroupPanels panels = make_prepared_panels();
    const auto for_each_weight = [&](const auto& visit) {
      float* weights = prepared;
      for (Index panel = 0; panel < panels.count(); ++panel) {
        const Range filters = panels[panel];
        for (Index row = 0; row < tap_count_ * k_size_; ++row, weights += panels.width()) {
          for (Index i = 0; i < filters.size(); ++i) visit(weights[i], scales[filters.begin + i]);
        }
      }
    };
    Index invalid_count = 0;
    for_each_weight(
        [&](float weight, float scale) { invalid_count += !is_product_in_range(weight, scale); });
    if (invalid_count > 0) return false;
    for_each_weight([](float& weight, float scale) { weight *= scale; });
    return true;
  }

  void run(const ImageReader& source, const Weights& weights, const ImageWriter& writer,
           ParallelContext context) const override {
    if (weights.prepared()) return run_prepared(source, weights.prepared(), writer, context);
    const Index rows = tap_count_ * k_size_;
    const bool is_panel_major = groups_ == 1 && grid_.cell_count() <= kMaxPanelMajorPixels &&
                                rows * n_size_ > get_l2_floats() / 2 &&
                                n_size_ >= context.worker_count() * 2 * kLanes;
    if (is_panel_major) {
      return run_panel_major(StagedReader(source, grid_.batch_size, context).source(), weights,
                             writer, context);
    }

    // Partition the cells among the workers, and also the panels if there are few cells.
    const Index parts =
        context.get_even_group_count(std::max<Index>(grid_.cell_count() / (4 * kTileRows), 1));
    const Index workers_per_group = ceil_div(context.worker_count() / parts, groups_);
    const GroupPanels panels{AlignedPartition::for_workers(n_size_, kPanelWidth, workers_per_group),
                             groups_, n_size_};
    const Scratch<float> packed(panels.count() * get_panel_size(panels));
    pack_panels(weights, panels, packed.data(), context);
    const Index sets = std::min<Index>(context.worker_count() / parts, panels.count());
    run_block_major(source, writer, panels, packed.data(), {parts, sets, block_, sets == 1},
                    context);
  }

 private:
  struct Phase {
    Pair pixel;  // Within the cell.
    Pair shift;  // Added to its taps' source coordinates.
    Range taps;  // Indices into `taps_`.
  };

  struct Tap {
    Index index;  // Within the kernel.
    Pair pixel;   // Within the cell's source window.
  };

  // The workers form a grid, of which one axis partitions the cells and the other the panels.
  struct Schedule {
    Index cell_parts, panel_parts;
    Index block_cells;
    bool prefetches_images;
  };

  class Worker {
   public:
    Worker(const DirectConv& plan, const ImageReader& source, const ImageWriter& writer,
           const GroupPanels& panels, Index block_cells)
        : plan_(plan),
          source_(source),
          writer_(writer),
          panels_(panels),
          capacity_(block_cells + kTileRows),
          input_block_(plan.grid_, plan.footprint_, source, capacity_),
          k_offsets_(plan.taps_.size() * plan.k_size_),
          sums_(capacity_ * plan.cell_.area() * panels.width()),
          sum_offsets_(make_offsets(capacity_, plan.cell_.w * panels.width())),
          tensor_offsets_(make_offsets(capacity_, writer.pixel_stride())) {
      Index* k_offset = k_offsets_.data();
      const Index channel_stride = input_block_.channel_stride();
      for (const Tap& tap : plan.taps_) {
        const Index offset = input_block_.offset(tap.pixel);
        for (Index i = 0; i < plan.k_size_; ++i) *k_offset++ = offset + i * channel_stride;
      }
    }

    void bind_task(Index task) { writer_ = writer_.bind_task(task); }

    void load(Range block) {
      if (block == block_) return;
      block_ = block;
      input_block_.load(block);
    }

    // Computes some of the `set_size` panels that prefetch for the next block together.
    void compute_block(Range block, Range partition, Index set_size, const float* packed,
                       bool prefetches_images) {
      load(block);
      SoftwarePrefetcher prefetcher = make_block_prefetcher(
          writer_.get_new_regions(plan_.grid_, block, plan_.cell_),
          source_.get_new_regions(plan_.grid_, shift_range(block, block.size()), plan_.footprint_),
          set_size * plan_.count_tiles_per_panel(block));
      for (Index panel = partition.begin; panel < partition.end; ++panel) {
        compute_panel(panel, packed + panel * plan_.get_panel_size(panels_),
                      prefetches_images ? &prefetcher : nullptr);
      }
    }

    void compute_panel(Index panel, const float* packed, SoftwarePrefetcher* prefetcher) {
      // Row i of `sums` holds row i of all cells.
      const Pair cell = plan_.cell_;
      const Index width = panels_.width();
      const std::optional<ImageWriter::Row> in_place =
          plan_.grid_.size == writer_.size() ? writer_.get_row(block_.begin, panels_[panel])
                                             : std::nullopt;
      const Pixels<float> sums =
          in_place ? in_place->pixels
                   : Pixels<float>{sums_.data(), capacity_ * cell.w * width, width};
      const GemmEpilogue* const epilogue =
          in_place && in_place->epilogue ? &*in_place->epilogue : nullptr;
      for (const Phase& phase : plan_.phases_) {
        const Index first = phase.taps.begin * plan_.k_size_,
                    gemm_k = phase.taps.size() * plan_.k_size_;
        const AlignedPartition chunks(std::max<Index>(gemm_k, 1), kBlockK, kConsecutiveK);
        for (Index i = 0; i < chunks.count(); ++i) {
          const Range chunk =
              shift_range({chunks[i].begin, std::min(chunks[i].end, gemm_k)}, first);
          run_indirect_gemm(
              {.a = input_block_.data() + input_block_.offset(phase.shift) +
                    panels_.group(panel) * plan_.k_size_ * input_block_.channel_stride(),
               .a_row_offsets = input_block_.get_cell_offsets(),
               .a_k_offsets = k_offsets_.data() + chunk.begin,
               .m = block_.size(),
               .k = chunk.size(),
               .n = panels_[panel].size(),
               .b = packed + chunk.begin * width,
               .b_stride = width,
               .c = sums.at(phase.pixel.h, phase.pixel.w),
               .c_row_offsets = in_place ? tensor_offsets_.data() : sum_offsets_.data(),
               .has_consecutive_k =
                   plan_.k_size_ % kConsecutiveK == 0 && input_block_.channel_stride() == 1,
               .is_c_padded = !in_place,
               .accumulates = i > 0,
               .epilogue = i + 1 == chunks.count() ? epilogue : nullptr,
               .next_operand = {packed + chunk.end * width, std::size_t(chunk.size() * width)},
               .prefetchers = {prefetcher}});
        }
      }
      if (in_place) return writer_.finish_pixels(sums, {1, block_.size()}, panels_[panel]);

      // Cells of height 1 form a dense rectangle. Taller cells are written one grid row at a time.
      const Index limit = cell.h == 1 ? block_.size() : plan_.grid_.size.w;
      plan_.grid_.for_each_rectangle(block_, limit, [&](const Region& cells, Index first) {
        Pixels<float> part = sums.from(0, (first - block_.begin) * cell.w);
        if (cell.h == 1) part.row_stride = cells.columns.size() * cell.w * width;
        writer_.write(Footprint::make_tiling(cell).get_region(cells).clip_to(writer_.size()),
                      panels_[panel], part);
      });
    }

   private:
    const DirectConv& plan_;
    const ImageReader& source_;
    ImageWriter writer_;
    const GroupPanels& panels_;
    Index capacity_;
    InputBlock input_block_;
    Scratch<Index> k_offsets_;
    Scratch<float> sums_;
    std::vector<Index> sum_offsets_, tensor_offsets_;
    Range block_{};
  };

  void plan_forward(const ConvShape& shape) {
    tap_count_ = shape.kernel_size.area();
    footprint_ = get_input_footprint(shape, cell_);
    for (Index tap = 0; tap < tap_count_; ++tap) {
      const Index row = tap / shape.kernel_size.w, column = tap % shape.kernel_size.w;
      taps_.push_back({tap, {row * shape.dilation.h, column * shape.dilation.w}});
    }
    for (Index i = 0; i < cell_.area(); ++i) {
      const Pair pixel{i / cell_.w, i % cell_.w};
      phases_.push_back(
          {pixel, {pixel.h * shape.stride.h, pixel.w * shape.stride.w}, {0, tap_count_}});
    }
  }

  void plan_input_gradient(const ConvShape& shape) {
    tap_count_ = shape.kernel_size.area();
    Pair low{0, 0}, high{0, 0};
    for (Index i = 0; i < cell_.area(); ++i) {
      const Pair pixel{i / cell_.w, i % cell_.w};
      const Index first = taps_.size();
      for (Index row = 0; row < shape.kernel_size.h; ++row) {
        const Index y = pixel.h + shape.padding.h - row * shape.dilation.h;
        for (Index column = 0; y % shape.stride.h == 0 && column < shape.kernel_size.w; ++column) {
          const Index x = pixel.w + shape.padding.w - column * shape.dilation.w;
          if (x % shape.stride.w != 0) continue;
          const Pair from{y / shape.stride.h, x / shape.stride.w};
          if (taps_.empty()) low = high = from;
          low = {std::min(low.h, from.h), std::min(low.w, from.w)};
          high = {std::max(high.h, from.h), std::max(high.w, from.w)};
          taps_.push_back({row * shape.kernel_size.w + column, from});
        }
      }
      phases_.push_back({pixel, {0, 0}, {first, Index(taps_.size())}});
    }
    for (Tap& tap : taps_) tap.pixel = {tap.pixel.h - low.h, tap.pixel.w - low.w};
    footprint_ = {
        .step = {1, 1}, .origin = low, .extent = {high.h - low.h + 1, high.w - low.w + 1}};
  }

  Index count_tiles_per_panel(Range block) const {
    Index gemm_count = 0;
    for (const Phase& phase : phases_) {
      gemm_count += std::max<Index>(ceil_div(phase.taps.size() * k_size_, kBlockK), 1);
    }
    return gemm_count * count_register_tiles(block.size(), std::min(n_size_, kPanelWidth));
  }

  // A packed panel has one row per tap and K index, with the taps in the order of `taps_`.
  void pack_panel(const Weights& weights, const GroupPanels& panels, Index panel, Range k_range,
                  float* packed) const {
    const Index width = panels.width(), tap_size = k_size_ * width;
    // If a tap contributes to no pixel, the last position is unused, so the tap is discarded there.
    std::vector<Index> offsets(tap_count_, (tap_count_ - 1) * tap_size);
    for (std::size_t i = 0; i < taps_.size(); ++i) offsets[taps_[i].index] = i * tap_size;
    const Range columns = panels.get_range_in_group(panel);
    for_each_vector(columns.size(), [&](Index column, int count) {
      weights.select_group(panels.group(panel))
          .copy(shift_range({column, column + count}, columns.begin), k_range,
                {packed + k_range.begin * width + column, offsets.data(), width});
    });
  }

  GroupPanels make_prepared_panels() const {
    return {AlignedPartition(n_size_, kPreparedPanelWidth), groups_, n_size_};
  }

  Index get_panel_size(const GroupPanels& panels) const {
    return tap_count_ * k_size_ * panels.width();
  }

  void pack_panels(const Weights& weights, const GroupPanels& panels, float* packed,
                   ParallelContext context) const {
    const Index panel_size = get_panel_size(panels);
    const AlignedPartition chunks(k_size_, 4 * kLanes);
    context.limit_by_work(panels.count() * panel_size)
        .parallel_for(panels.count() * chunks.count(), [&](Range items) {
          for (Index item = items.begin; item < items.end; ++item) {
            const Index panel = item / chunks.count();
            pack_panel(weights, panels, panel, chunks[item % chunks.count()],
                       packed + panel * panel_size);
          }
        });
  }

  // One parallel region, with the grid of workers that has the least cost for the slowest.
  void run_prepared(const ImageReader& source, const float* packed, const ImageWriter& writer,
                    ParallelContext context) const {
    const GroupPanels panels = make_prepared_panels();
    const Index panel_vectors = get_panel_size(panels) / kLanes;
    const Index input_floats = groups_ * footprint_.step.area() * k_size_;  // Per cell.
    Schedule best{};
    Index best_cost = std::numeric_limits<Index>::max();
    for (Index parts = std::min<Index>(context.worker_count(), grid_.cell_count()); parts > 0;
         --parts) {
      const Index sets = std::min<Index>(context.worker_count() / parts, panels.count());
      const Index cells = ceil_div(grid_.cell_count(), parts);
      const Index weight_vectors = ceil_div(panels.count(), sets) * panel_vectors;
      const Index cost =
          weight_vectors * (std::max<Index>(cells, kTileRows) * cell_.area() + kWeightReadCost) +
          cells * ceil_div(input_floats, kLanes) * kInputReadCost;
      if (cost >= best_cost) continue;
      best_cost = cost;
      const bool fits_cache = weight_vectors * kLanes <= get_l2_floats() / 2;
      const Index streaming_cells =
          std::clamp(get_l2_floats() / kStreamingBlocksPerL2 / input_floats,
                     kMinStreamingBlockCells, kMaxBlockCells);
      best = {parts, sets,
              std::min(fits_cache ? block_ : streaming_cells, round_up(cells, kTileRows)),
              fits_cache && sets == 1};
    }
    run_block_major(source, writer, panels, packed, best, context);
  }

  void run_block_major(const ImageReader& source, const ImageWriter& writer,
                       const GroupPanels& panels, const float* packed, Schedule schedule,
                       ParallelContext context) const {
    const Index parts = schedule.cell_parts, sets = schedule.panel_parts;
    // An item is one panel of one block. All workers have equally many, of which some may be empty.
    const Index block_count =
        AlignedPartition(ceil_div(grid_.cell_count(), parts), schedule.block_cells, kTileRows)
            .count();
    const Index panel_count = ceil_div(panels.count(), sets),
                worker_items = block_count * panel_count;
    context = context.limit_workers(parts * sets);
    TaskQueue queue(context, parts * sets * worker_items);
    context.run([&](int index) {
      Worker worker(*this, source, writer, panels, schedule.block_cells);
      queue.run(index, [&](Task task) {
        const Index owner = task.items.begin / worker_items;
        const Range cells = ParallelContext(parts).get_partition(grid_.cell_count(), owner / sets);
        const Range set = ParallelContext(sets).get_partition(panels.count(), owner % sets);
        const AlignedPartition blocks(cells.size(), schedule.block_cells, kTileRows);
        const Range items = shift_range(task.items, -owner * worker_items);
        worker.bind_task(task.index);
        const Index end = std::min(ceil_div(items.end, panel_count), blocks.count());
        for (Index i = items.begin / panel_count; i < end; ++i) {
          const Range own = shift_range(items, set.begin - i * panel_count);
          worker.compute_block(shift_range(blocks[i], cells.begin),
                               {std::max(own.begin, set.begin), std::min(own.end, set.end)},
                               set.size(), packed, schedule.prefetches_images);
        }
      });
    });
  }

  // Each worker packs its own panels one at a time, so that they stay in its cache.
  void run_panel_major(const ImageReader& source, const Weights& weights, const ImageWriter& writer,
                       ParallelContext context) const {
    const Index rows = tap_count_ * k_size_;
    const Index limit =
        rows * kPanelWidth > get_l2_floats() * 3 / 4 ? kPanelWidth / 2 : kPanelWidth;
    const GroupPanels panels{AlignedPartition::for_workers(n_size_, limit, context.worker_count()),
                             1, n_size_};
    const AlignedPartition blocks(grid_.cell_count(), block_, kTileRows);
    context = context.limit_workers(panels.count());
    TaskQueue queue(context, panels.count());
    context.run([&](int index) {
      Worker worker(*this, source, writer, panels, block_);  // Panels share no sums.
      const Scratch<float> packed(rows * panels.width());
      queue.run_items(index, [&](Index panel, Index) {
        pack_panel(weights, panels, panel, {0, k_size_}, packed.data());
        for (Index i = 0; i < blocks.count(); ++i) {
          worker.load(blocks[i]);
          worker.compute_panel(panel, packed.data(), nullptr);
        }
      });
    });
  }

  Index groups_, k_size_, n_size_;  // K and N are per group.
  Pair cell_;
  Grid grid_;
  Index tap_count_ = 0, block_ = 0;
  Footprint footprint_{};
  std::vector<Tap> taps_;
  std::vector<Phase> phases_;
};

}  // namespace

std::unique_ptr<ConvAlgorithm> make_direct_conv(const ConvShape& shape, bool transposed) {
  return std::make_unique<DirectConv>(shape, transposed);
}

}  // namespace fastcnn::FASTCNN_ISA::nhwc

#include "conv/batch_vectorized/tiling.h"

#include <atomic>
#include <cmath>
#include <limits>

#include "gemm/register_tile.h"

namespace fastcnn::FASTCNN_ISA {
namespace {

// The cost model, in cycles of a core that issues two vector FMAs per cycle.
constexpr double kFmaCycles = 0.5;
constexpr double kTransposeCycles = 3.0 * kLanes;  // Per kLanes packed vectors.
constexpr double kEpilogueCycles = 1.5;            // Per accumulator.
constexpr double kLaneSumCycles = 2.5;             // Per weight and tile batch.
constexpr double kOverlapCycles = 12.0 * kLanes;   // Extra, if the lanes' stores overlap.
constexpr double kBlockedRowCycles = 6;  // Copying a row takes this, and a cycle per vector.
constexpr double kTileBatchCycles = 600;
constexpr double kSpillCycles = 6;        // Per vector over the L2 budget.
constexpr double kSpillSlowdown = 0.06;   // Per doubling of the footprint over the budget.
constexpr double kWorkerCycles = 10'000;  // The minimum work per thread.

// The fraction of L2 for packed data. The rest holds weights and the unpacked input.
constexpr double kL2Share = 0.7;
// A weight gradient alone has little reuse per packed vector, so smaller patches are faster.
constexpr double kWeightGradientL2Share = 0.35;

using Axis = Index Pair::*;

AxisTiling tile_output_axis(const ConvShape& shape, Pair patch, Axis axis) {
  const Index size = shape.output_size.*axis, extent = patch.*axis;
  return {.size = size,
          .count = ceil_div(size, extent),
          .extent = extent,
          .first = 0,
          .last = size - extent,
          .step = extent,
          .exclusive = true};
}

AxisTiling tile_input_axis(const ConvShape& shape, Pair patch, Axis axis) {
  const AxisTiling output = tile_output_axis(shape, patch, axis);
  const Index size = shape.input_size.*axis, padding = shape.padding.*axis,
              stride = shape.stride.*axis;
  const Index scale = shape.get_pool_size() * stride;
  Index extent = output.extent * scale - stride + shape.get_receptive_field(axis);
  // Pack a few unused elements if that makes consecutive rows one contiguous run.
  const Index unused_count = padding + size - extent;
  if (output.count == 1 && unused_count > 0 && unused_count <= extent / 4) extent += unused_count;
  return {.size = size,
          .count = output.count,
          .extent = extent,
          .first = -padding,
          .last = output.last * scale - padding,
          .step = output.step * scale,
          .exclusive = false};
}

// The largest evenly dividing extent that needs more windows than `extent`, or 0 if none exists.
Index get_next_extent(Index size, Index extent) {
  return extent == 1 ? 0 : ceil_div(size, ceil_div(size, extent - 1));
}

double count_transposes(const TensorTiling& tensor_tiling) {
  if (tensor_tiling.is_blocked) {
    const double row_count = 1.0 * tensor_tiling.channels * tensor_tiling.rows.extent;
    return row_count * (tensor_tiling.columns.extent + kBlockedRowCycles) / kTransposeCycles;
  }
  return static_cast<double>(tensor_tiling.get_run_count()) *
         ceil_div(tensor_tiling.get_run_length(), kLanes);
}

Index get_useful_thread_count(const ConvShape& shape, Index thread_count) {
  const double sums = 1.0 * shape.output_size.area() * shape.get_pool_size() *
                      shape.get_pool_size() * shape.out_channels;
  const double image_cycles =
      sums * (shape.get_filter_size() * kFmaCycles + kEpilogueCycles) +
      kTransposeCycles / kLanes * shape.in_channels * shape.input_size.area();
  const double useful_count = image_cycles * shape.batch_size / kLanes / kWorkerCycles;
  return static_cast<Index>(std::clamp<double>(useful_count, 1, thread_count));
}

class PerThreadCountPlan final : public Plan {
 public:
  explicit PerThreadCountPlan(std::function<PlanPtr(Index)> make) : make_(std::move(make)) {}

  ~PerThreadCountPlan() override {
    for (Entry* entry = head_; entry;) delete std::exchange(entry, entry->next);
  }

  void run(const Tensors& tensors, ParallelContext context) const override {
    get_plan(context.worker_count()).run(tensors, context);
  }

  Index get_prepared_size() const override { return get_plan(1).get_prepared_size(); }

  void prepare(const Tensors& tensors, ParallelContext context) const override {
    get_plan(1).prepare(tensors, context);
  }

 private:
  struct Entry {
    Index thread_count;
    PlanPtr plan;
    Entry* next;
  };

  // Lock-free, because after fork() a lock could be held by a thread that no longer exists.
  const Plan& get_plan(Index thread_count) const {
    for (const Entry* entry = head_; entry; entry = entry->next) {
      if (entry->thread_count == thread_count) return *entry->plan;
    }
    Entry* entry = new Entry{thread_count, make_(thread_count), head_};
    while (!head_.compare_exchange_weak(entry->next, entry)) continue;
    return *entry->plan;
  }

  std::function<PlanPtr(Index)> make_;
  mutable std::atomic<Entry*> head_ = nullptr;
};

}  // namespace

PlanPtr make_plan_per_thread_count(std::function<PlanPtr(Index thread_count)> make) {
  return std::make_unique<PerThreadCountPlan>(std::move(make));
}

Tiling::Tiling(const ConvShape& shape, Blocking blocking, Pair patch, Index thread_count)
    : shape(shape),
      patch(patch),
      input{tile_input_axis(shape, patch, &Pair::h),
            tile_input_axis(shape, patch, &Pair::w),
            shape.batch_size,
            shape.in_channels,
            shape.input_channels_last,
            blocking.input,
            blocking.input || blocking.output ? kLanes : 1},
      output{tile_output_axis(shape, patch, &Pair::h),
             tile_output_axis(shape, patch, &Pair::w),
             shape.batch_size,
             shape.out_channels,
             shape.output_channels_last,
             blocking.output,
             input.images_per_block},
      worker_count(
          std::min(thread_count,
                   ceil_div(get_patch_count(), std::max<Index>(get_patches_per_task(), kLanes)))) {}

Tiling Tiling::choose_fastest(const ConvShape& shape, Blocking blocking, Pass pass,
                              Index thread_count) {
  thread_count = get_useful_thread_count(shape, thread_count);
  Pair best{1, 1};
  double best_cost = std::numeric_limits<double>::infinity();
  for (Index h = shape.output_size.h; h > 0; h = get_next_extent(shape.output_size.h, h)) {
    for (Index w = shape.output_size.w; w > 0; w = get_next_extent(shape.output_size.w, w)) {
      const double cycles = Tiling(shape, blocking, {h, w}, thread_count).estimate_cycles(pass);
      if (cycles < best_cost) best_cost = cycles, best = {h, w};
    }
  }
  return Tiling(shape, blocking, best, thread_count);
}

double Tiling::estimate_cycles(Pass pass) const {
  const double input_vectors = 1.0 * shape.in_channels * get_input_plane_size();
  const double sums = 1.0 * get_output_tile_count() * kOutputTileSize * shape.out_channels;
  const double weights = 1.0 * shape.out_channels * shape.get_filter_size();
  const double packed = input_vectors + (shape.is_pooled() && !pass.backward ? sums / 2 : sums);
  // Offsets must fit in Offset32, with a margin for the padding between planes.
  if (packed * kLanes > std::numeric_limits<Offset32>::max() / 4) {
    return std::numeric_limits<double>::infinity();
  }

  const int gemm_count = pass.backward ? pass.input_gradient + pass.weight_gradient : 1;
  const int input_moves = pass.backward ? 2 * pass.input_gradient + pass.weight_gradient : 1;
  const int output_moves =
      1 + (pass.backward ? shape.epilogue != Epilogue::kNone : shape.is_pooled());
  double cycles = kTileBatchCycles + sums * kEpilogueCycles;
  cycles += gemm_count * sums * shape.get_filter_size() * kFmaCycles;
  cycles += (input_moves * count_transposes(input) + output_moves * count_transposes(output)) *
            kTransposeCycles;
  if (pass.weight_gradient) cycles += weights * kLaneSumCycles;
  if (pass.input_gradient && input.images_per_block == 1 && input.columns.count > 1 &&
      input.columns.step * input.column_stride() < kLanes) {
    cycles += count_transposes(input) * kOverlapCycles;
  }

  const double footprint = packed + 1.0 * output_moves * shape.out_channels * patch.area();
  const double partition =
      pass.backward && !pass.input_gradient ? kWeightGradientL2Share : kL2Share;
  const double budget = partition * get_l2_bytes() / sizeof(Vec);
  if (footprint > budget) {
    cycles += (footprint - budget) * kSpillCycles;
    cycles *= 1 + kSpillSlowdown * std::log2(footprint / budget);
  }
  const Index unit = get_patches_per_task();
  return cycles * ceil_div(ceil_div(get_patch_count() / unit, worker_count) * unit, kLanes);
}

std::vector<Offset32> Tiling::get_pixel_offsets() const {
  std::vector<Offset32> offsets;
  const Index pool = shape.get_pool_size();
  for (Index row = 0; row < patch.h; ++row) {
    for (Index column = 0; column < patch.w; ++column) {
      for (Index corner = 0; corner < pool * pool; ++corner) {
        const Index y = row * pool + corner / 2, x = column * pool + corner % 2;
        offsets.push_back(get_input_index(0, y * shape.stride.h, x * shape.stride.w) * kLanes);
      }
    }
  }
  offsets.resize(get_output_tile_count() * kOutputTileSize, Offset32{offsets.back()});
  return offsets;
}

std::vector<Offset32> Tiling::get_tap_offsets(Index group) const {
  const Index channels = shape.in_channels / shape.groups, area = shape.kernel_size.area();
  std::vector<Offset32> offsets(shape.get_filter_size());
  for (Index tap = 0; tap < shape.get_filter_size(); ++tap) {
    const Index channel =
        group * channels + (shape.weight_channels_last ? tap % channels : tap / area);
    const Index cell = shape.weight_channels_last ? tap / channels : tap % area;
    const Index row = cell / shape.kernel_size.w, column = cell % shape.kernel_size.w;
    offsets[tap] =
        get_input_index(channel, row * shape.dilation.h, column * shape.dilation.w) * kLanes;
  }
  return offsets;
}

}  // namespace fastcnn::FASTCNN_ISA

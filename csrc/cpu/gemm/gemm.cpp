// Two GEMM algorithms. The outer-product one broadcasts elements of A against packed rows of B. The
// dot-product one vectorizes over K and packs nothing. It requires that A and B are both contiguous
// in K, as they are in a linear layer's forward pass.
#include "gemm/gemm.h"

#include <limits>

#include "gemm/driver.h"

namespace fastcnn::FASTCNN_ISA {
namespace {

constexpr Index kOuterBlockK = 256;  // Also bounds the length of float32 sums.
constexpr Index kOuterBlockN = 1024;
constexpr Index kInnerBlockK = 1024;          // A register tile's operands then fit in L1.
constexpr Index kMinFmasPerWorker = 1 << 13;  // Vector FMAs.

// The L2 budget for the operand that is reused.
Index get_l2_block_floats() { return get_l2_bytes() / 3 / sizeof(float); }

// A block of a GEMM, which is itself a GEMM.
struct Block : GemmParams {
  bool accumulates = false;  // C holds the partial sums of earlier K blocks.

  const float* get_b(Index row, Index column) const {
    const auto get_offset = [&](Index i) { return i / kLanes * b_vector_stride + i % kLanes; };
    return b.column_stride == 1 ? b.at(row, get_offset(column)) : b.at(get_offset(row), column);
  }

  Block slice_m(Range part) const {
    Block block = *this;
    block.m = part.size();
    block.a = a.from(part.begin, 0);
    block.c += part.begin * c_stride;
    if (row_bias) block.row_bias += part.begin;
    return block;
  }

  Block slice_n(Range part) const {
    Block block = *this;
    block.n = part.size();
    block.b.data = get_b(0, part.begin);
    block.c += part.begin / kLanes * c_vector_stride + part.begin % kLanes;
    if (column_bias) block.column_bias += part.begin;
    return block;
  }

  Block slice_k(Range part) const {
    Block block = *this;
    block.k = part.size();
    block.a = a.from(0, part.begin);
    block.b.data = get_b(part.begin, 0);
    block.accumulates = part.begin > 0;
    if (part.end < k) block.column_bias = block.row_bias = nullptr, block.relu = false;
    return block;
  }

  GemmEpilogue make_epilogue() const {
    GemmEpilogue epilogue{.shift = column_bias, .row_shift = row_bias};
    if (relu) epilogue.clamp = Clamp{.lower = Vec{}};
    return epilogue;
  }

  StridedGemmParams make_params(const float* panels, const GemmEpilogue& epilogue) const {
    return {.a = a.data,
            .a_row_offsets = {a.row_stride},
            .a_k_stride = a.column_stride,
            .m = m,
            .k = k,
            .n = n,
            .b = panels,
            .c = c,
            .c_row_offsets = {c_stride},
            .c_vector_stride = c_vector_stride,
            .accumulates = accumulates,
            .epilogue = column_bias || row_bias || relu ? &epilogue : nullptr};
  }
};

// Partitions [0, size) evenly and calls `body(Range)` on each range. Each is at most `max(limit,
// unit)` long, and all but the last are multiples of `unit`.
template <class Body>
FASTCNN_INLINE void for_each_range(Index size, Index limit, Index unit, const Body& body) {
  const AlignedPartition ranges(size, limit, unit);
  for (Index i = 0; i < ranges.count(); ++i) body(ranges[i]);
}

// Packs B as StridedGemmParams requires.
void pack_panels(const Block& block, float* packed) {
  const Matrix b = block.b;
  const Index block_k = block.k, vector_stride = block.b_vector_stride;
  if (b.column_stride == 1) {
    // Copy 8 rows at a time, so that both reads and writes are sequential.
    for_each_range(block_k, 8, 1, [&](Range rows) {
      for_each_range(block.n, kPanelWidth, kLanes, [&](Range panel) {
        const Index width = round_up(panel.size(), kLanes);
        const float* const first_row = block.get_b(0, panel.begin);
        for (Index k = rows.begin; k < rows.end; ++k) {
          const float* from = first_row + k * b.row_stride;
          float* const to = packed + panel.begin * block_k + k * width;
          for_each_vector(panel.size(), [&](Index i, int count) FASTCNN_INLINE_LAMBDA {
            store(to + i, load(from, count));
            from += vector_stride;
          });
        }
      });
    });
    return;
  }
  for_each_range(block.n, kPanelWidth, kLanes, [&](Range panel) {
    const Index width = round_up(panel.size(), kLanes);
    for (Index column = panel.begin; column < panel.end; column += kLanes) {
      float* const to = packed + panel.begin * block_k + (column - panel.begin);
      for_each_vector(block_k, [&](Index k, int count) FASTCNN_INLINE_LAMBDA {
        const Index row = k / kLanes * vector_stride;
        Vec vectors[kLanes];
        FASTCNN_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          vectors[i] = load(b.at(row, std::min(column + i, panel.end - 1)), count);
        }
        transpose(vectors);
        FASTCNN_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          if (i < count) store(to + (k + i) * width, vectors[i]);
        }
      });
    }
  });
}

// A register tile's rows of A stay in L1 while the panels of B stream from L2.
void run_packed_panels(const Block& block, const float* panels) {
  constexpr int kMaxRows = get_tile_rows(1);
  float packed_rows[kMaxRows * kOuterBlockK];
  const Index max_vectors = EvenPartition(ceil_div(block.n, kLanes), kTileColumns)[0].size();
  for_each_range(block.m, get_tile_rows(max_vectors), 1, [&](Range rows) {
    Block slice = block.slice_m(rows);
    if (slice.a.column_stride != 1) {
      with_constant<kMaxRows>(rows.size(), [&](auto count) {
        slice.a = pack_rows<count>(slice.a, slice.k, packed_rows);
      });
    }
    const GemmEpilogue epilogue = slice.make_epilogue();
    run_strided_gemm(slice.make_params(panels, epilogue));
  });
}

void run_outer_product_gemm(const Block& block) {
  const Index k_unit = block.b_vector_stride == kLanes ? 1 : kLanes;
  const Index block_k = std::min(round_up(block.k, k_unit), kOuterBlockK);
  const Index width = std::clamp(get_l2_block_floats() / block_k / kPanelWidth * kPanelWidth,
                                 kPanelWidth, kOuterBlockN);
  const Scratch<float> panels(block_k * std::min(width, round_up(block.n, kLanes)));
  for_each_range(block.n, width, kPanelWidth, [&](Range columns) {
    for_each_range(block.k, block_k, k_unit, [&](Range k_range) {
      const Block part = block.slice_n(columns).slice_k(k_range);
      pack_panels(part, panels.data());
      run_packed_panels(part, panels.data());
    });
  });
}

// The register tile is transposed, so that the lane sums of one row of C are contiguous.
// `prefetch_target` is a column of B for a later tile.
template <int kColumns, int kRows>
__attribute__((noinline)) void run_dot_product_tile(const Block& part,
                                                    const float* prefetch_target) {
  const float *columns[kColumns], *rows[kRows];
  FASTCNN_UNROLL
  for (int i = 0; i < kColumns; ++i) columns[i] = make_opaque(part.b.at(0, i));
  FASTCNN_UNROLL
  for (int i = 0; i < kRows; ++i) rows[i] = make_opaque(part.a.at(i, 0));
  RegisterTile<kColumns, kRows> tile;
  for_each_vector(part.k, [&](Index k, int count) FASTCNN_INLINE_LAMBDA {
    tile.accumulate([&](int i) FASTCNN_INLINE_LAMBDA { return load(columns[i] + k, count); },
                    [&](int i) FASTCNN_INLINE_LAMBDA { return load(rows[i] + k, count); });
    prefetch_to_l2(prefetch_target + k);
  });

  typename decltype(tile)::LaneTotals totals;
  tile.reduce_lanes(totals);
  RegisterTile<kRows, ceil_div(kColumns, kLanes)> sums;
  sums.for_each([&](int row, int v) FASTCNN_INLINE_LAMBDA {
    sums.at[row][v] = load(totals.column(row) + v * kLanes);
  });
  const GemmEpilogue epilogue = part.make_epilogue();
  store_tile(sums, part.make_params(nullptr, epilogue), 0, 0, (kColumns - 1) % kLanes + 1);
}

// A register tile's columns of B stay in L1 while a block of rows of A streams from L2.
void run_dot_product_gemm(const Block& block) {
  const Index height = get_l2_block_floats() / std::min(block.k, kInnerBlockK);
  for_each_range(block.m, height, kTileColumns, [&](Range block_rows) {
    for_each_range(block.k, kInnerBlockK, kLanes, [&](Range k_range) {
      const Block k_block = block.slice_m(block_rows).slice_k(k_range);
      for_each_range(k_block.n, kTileRows, 1, [&](Range columns) {
        const Block slice = k_block.slice_n(columns);
        Index prefetch_target = columns.end - 1;
        const Index last_prefetch_column = std::min(prefetch_target + kTileRows, k_block.n - 1);
        for_each_range(slice.m, kTileColumns, 1, [&](Range rows) {
          prefetch_target = std::min(prefetch_target + 1, last_prefetch_column);
          const Block part = slice.slice_m(rows);
          with_tile_shape(columns.size(), rows.size(), [&](auto c, auto r) {
            run_dot_product_tile<c, r>(part, k_block.b.at(0, prefetch_target));
          });
        });
      });
    });
  });
}

// Compares estimated cycles, assuming two vector FMAs per cycle.
bool is_dot_product_faster(const Block& block) {
  if (block.a.column_stride != 1 || block.b.row_stride != 1) return false;
  if (block.b_vector_stride != kLanes || block.c_vector_stride != kLanes) return false;
  constexpr double kLaneSumCycles = 3, kTransposeCycles = 6;
  const double dot_product_cycles =
      1.0 * block.m * block.n *
      (ceil_div(block.k, kLanes) / 2.0 + ceil_div(block.k, kInnerBlockK) * kLaneSumCycles);
  const double outer_product_cycles =
      1.0 * ceil_div(block.n, kLanes) * block.k * (block.m / 2.0 + kTransposeCycles);
  return dot_product_cycles < outer_product_cycles;
}

// Returns the worker counts along M and N that minimize the cost per worker.
Pair choose_worker_grid(const GemmParams& params, Index workers) {
  constexpr Index kLoadCost = 16;  // Per operand element, in FMAs.
  const Index vectors = ceil_div(params.n, kLanes);
  Pair best{1, 1};
  Index best_cost = std::numeric_limits<Index>::max();
  for (Index m_workers = 1; m_workers <= std::min(workers, params.m); ++m_workers) {
    const Index n_partition = std::min(workers / m_workers, vectors);
    const Index rows = ceil_div(params.m, m_workers),
                columns = ceil_div(vectors, n_partition) * kLanes;
    const Index cost = rows * columns + kLoadCost * (rows + columns);
    if (cost < best_cost) best_cost = cost, best = {m_workers, n_partition};
  }
  return best;
}

}  // namespace

void run_gemm(const GemmParams& params, ParallelContext context) {
  const Block full_block{params};
  // For small M, loading B dominates. It costs about as much as kTileRows rows.
  const Index fma_count = (params.m + kTileRows) * ceil_div(params.n, kLanes) * params.k;
  context = context.limit_by_work(fma_count, kMinFmasPerWorker);
  const Pair grid = choose_worker_grid(params, context.worker_count());
  const Index vectors = ceil_div(params.n, kLanes);
  context.limit_workers(grid.area()).run([&](int worker) {
    const Range rows = ParallelContext(grid.h).get_partition(params.m, worker / grid.w);
    const Range n_partition = ParallelContext(grid.w).get_partition(vectors, worker % grid.w);
    const Block block = full_block.slice_m(rows).slice_n(
        {n_partition.begin * kLanes, std::min(n_partition.end * kLanes, params.n)});
    is_dot_product_faster(block) ? run_dot_product_gemm(block) : run_outer_product_gemm(block);
  });
}

}  // namespace fastcnn::FASTCNN_ISA

#include "gemm/driver.h"

namespace fastcnn::FASTCNN_ISA {
namespace {

template <class Params>
constexpr bool kIsIndirect = std::is_same_v<Params, IndirectGemmParams>;

// Unrolling K leaves little but FMAs and their loads, which matters most when another hardware
// thread shares the core's front end.
constexpr int kUnroll = kConsecutiveK;

// The position of one register tile in the GEMM.
struct TilePosition {
  Index row, column;
  int last_count;  // The columns of its last vector.
  PrefetchCursor cursor;
};

template <int kRows, int kVectors, class Params>
FASTCNN_INLINE void prefetch_tile(const float* matrix, const Params& params,
                                  const TilePosition& position) {
  const float* const first = matrix + params.get_c_offset(position.column);
  // Consecutive vectors may share a cache line.
  constexpr int kStep = kIsIndirect<Params> ? std::max<int>(kCacheLineFloats / kLanes, 1) : 1;
  FASTCNN_UNROLL
  for (int row = 0; row < kRows; ++row) {
    const float* const start = make_opaque(first + params.c_row_offsets[position.row + row]);
    FASTCNN_UNROLL
    for (int v = 0; v < kVectors; v += kStep)
      __builtin_prefetch(start + v * params.c_vector_stride);
  }
}

template <int kRows, int kVectors, class Params>
FASTCNN_INLINE void multiply_tile(RegisterTile<kRows, kVectors>& tile, const Params& params,
                                  const TilePosition& position) {
  // Only the edges of a GEMM have other tiles, which are not worth the code.
  constexpr bool kIsUnrolled = kRows + 1 >= get_tile_rows(kVectors);
  const float* rows[kRows];
  FASTCNN_UNROLL
  for (int row = 0; row < kRows; ++row) {
    rows[row] = make_opaque(params.a + params.a_row_offsets[position.row + row]);
  }
  const float* b = params.b + position.column * (kIsIndirect<Params> ? 1 : params.k);
  Index b_stride = kVectors * kLanes;
  if constexpr (kIsIndirect<Params>) b_stride = params.b_stride;
  const auto accumulate = [&](const float* const* a, Index offset) FASTCNN_INLINE_LAMBDA {
    tile.template accumulate<kIsUnrolled>(
        [&](int row) FASTCNN_INLINE_LAMBDA { return splat(a[row][offset]); },
        [&](int v) FASTCNN_INLINE_LAMBDA { return load(b + v * kLanes); });
    b = make_opaque(b + b_stride);
  };
  const Index unrolled_k = kIsUnrolled ? params.k / kUnroll * kUnroll : 0;
  if constexpr (kIsIndirect<Params>) {
    const Index *offset = params.a_k_offsets, *const end = offset + unrolled_k;
    PrefetchCursor cursor = position.cursor;
    if (params.has_consecutive_k) {
      for (; offset != end; offset += kUnroll, cursor.advance()) {
        const float* a[kRows];
        FASTCNN_UNROLL
        for (int row = 0; row < kRows; ++row) a[row] = make_opaque(rows[row] + *offset);
        unroll<kUnroll>([&](int i) FASTCNN_INLINE_LAMBDA { accumulate(a, i); });
      }
    } else {
      for (; offset != end; offset += kUnroll, cursor.advance()) {
        unroll<kUnroll>([&](int i) FASTCNN_INLINE_LAMBDA { accumulate(rows, offset[i]); });
      }
    }
    const Params& reloaded = *make_opaque(&params);
    for (const Index* last = reloaded.a_k_offsets + reloaded.k; offset != last; ++offset) {
      accumulate(rows, *offset);
    }
  } else {
    const Index stride = params.a_k_stride;
    Index offset = 0;
    const auto step = [&]() FASTCNN_INLINE_LAMBDA {
      accumulate(rows, offset);
      offset = make_opaque(offset + stride);
    };
    const float *const unrolled_end = b + unrolled_k * b_stride, *const end =
                                                                     b + params.k * b_stride;
    while (kIsUnrolled && b != unrolled_end) {
      unroll<kUnroll>([&](int) FASTCNN_INLINE_LAMBDA { step(); });
    }
    while (b != end) step();
  }
}

// Runs `count` tiles down from `position`, and moves it past them.
template <int kRows, int kVectors, class Params>
__attribute__((noinline)) void run_register_tiles(const Params& shared_params,
                                                  TilePosition& position, Index count) {
  for (; count > 0; --count) {
    const Params& params = *make_opaque(&shared_params);
    if constexpr (kIsIndirect<Params>) {
      for (SoftwarePrefetcher* prefetcher : params.prefetchers) {
        if (prefetcher) prefetcher->advance();
      }
    }
    prefetch_tile<kRows, kVectors>(params.c, params, position);
    if (params.epilogue && params.epilogue->residual) {
      prefetch_tile<kRows, kVectors>(params.epilogue->residual, params, position);
    }
    RegisterTile<kRows, kVectors> tile;
    multiply_tile(tile, params, position);

    // Reload the parameters, so that their addresses occupy no registers during the K loop.
    const Params& reloaded = *make_opaque(&shared_params);
    if (position.last_count == kLanes) {
      store_tile(tile, reloaded, position.row, position.column, kLanes);
    } else {
      store_tile(tile, reloaded, position.row, position.column, position.last_count);
    }
    position.row += kRows;
    position.cursor.address += position.cursor.stride * (reloaded.k / kUnroll);
  }
}

// The rows' even partition has tiles of two heights, the taller first.
template <int kVectors, class Params>
FASTCNN_INLINE void run_panel(const Params& params, TilePosition& position) {
  constexpr int kRows = get_tile_rows(kVectors);
  const Index tile_count = ceil_div(params.m, kRows);
  const Index height = params.m <= kRows ? params.m : params.m / tile_count;
  const Index taller_count = params.m - height * tile_count;
  position.row = 0;
  for (const Index extra_rows : {1, 0}) {
    const Index count = extra_rows ? taller_count : tile_count - taller_count;
    if (count == 0) continue;
    with_constant<kRows>(height + extra_rows, [&](auto rows) FASTCNN_INLINE_LAMBDA {
      run_register_tiles<rows, kVectors>(params, position, count);
    });
  }
}

template <class Params>
void run_panels(const Params& params, PrefetchCursor cursor) {
  const AlignedPartition panels(params.n, kPanelWidth);
  TilePosition position{.row = 0, .column = 0, .last_count = kLanes, .cursor = cursor};
  for (Index panel = 0; panel < panels.count(); ++panel) {
    const Range columns = panels[panel];
    const Index vector_count = ceil_div(columns.size(), kLanes);
    position.column = columns.begin;
    if (!params.is_c_padded) position.last_count = columns.size() - (vector_count - 1) * kLanes;
    with_constant<kTileColumns>(vector_count, [&](auto vectors) FASTCNN_INLINE_LAMBDA {
      run_panel<vectors>(params, position);
    });
  }
}

}  // namespace

void run_indirect_gemm(const IndirectGemmParams& params) {
  const Index iteration_count =
      std::max<Index>(count_register_tiles(params.m, params.n) * (params.k / kUnroll), 1);
  const float* const next = params.next_operand.empty() ? params.b : params.next_operand.data();
  const Index stride = ceil_div(params.next_operand.size_bytes(), iteration_count);
  run_panels(params, {reinterpret_cast<const char*>(next), std::min(stride, kCacheLineBytes)});
}

void run_strided_gemm(const StridedGemmParams& params) { run_panels(params, {}); }

std::vector<Index> make_offsets(Index count, Index stride) {
  std::vector<Index> offsets(count);
  for (Index i = 0; i < count; ++i) offsets[i] = i * stride;
  return offsets;
}

}  // namespace fastcnn::FASTCNN_ISA

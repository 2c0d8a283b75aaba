// The GEMM driver: runs one thread's block, register tile by register tile. Each tile broadcasts
// elements of A against vectors of B. A is addressed through offset tables or through strides.
#pragma once

#include <span>
#include <vector>

#include "gemm/epilogue.h"

namespace fastcnn::FASTCNN_ISA {

constexpr Index kPanelWidth = kTileColumns * kLanes;  // N of one register tile.
constexpr Index kCacheLineFloats = kCacheLineBytes / sizeof(float);

constexpr Index kBlockK = 384;  // Also bounds the length of float32 sums.

constexpr Index kConsecutiveK = 4;

inline Index get_l2_floats() { return get_l2_bytes() / sizeof(float); }

// c[c_row_offsets[i] + j] = sum over k of a[a_row_offsets[i] + a_k_offsets[k]] * B(k, j), where
// B(k, j) is b[k * b_stride + j]. So A can be an im2col matrix or a transpose without a copy.
struct IndirectGemmParams {
  const float* a;
  const Index* a_row_offsets;
  const Index* a_k_offsets;
  Index m, k;
  Index n;  // B is padded to whole vectors.
  const float* b;
  Index b_stride;
  float* c;
  const Index* c_row_offsets;
  bool has_consecutive_k = false;  // `a_k_offsets` consists of runs of kConsecutiveK offsets.
  bool is_c_padded = true;         // To whole vectors, which may be overwritten.
  bool accumulates = false;
  const GemmEpilogue* epilogue = nullptr;
  std::span<const float> next_operand = {};  // Prefetched in the K loop, for the next GEMM.
  std::array<SoftwarePrefetcher*, 2> prefetchers = {};  // Advanced once per register tile.

  static constexpr Index c_vector_stride = kLanes;
  static constexpr Index get_c_offset(Index column) { return column; }
};

void run_indirect_gemm(const IndirectGemmParams& params);

// An offset table whose entries are computed.
struct StridedOffsets {
  Index stride;
  Index operator[](Index i) const { return i * stride; }
};

// The same for matrices with constant strides, and k > 0.
struct StridedGemmParams {
  const float* a;
  StridedOffsets a_row_offsets;
  Index a_k_stride;
  Index m, k, n;
  // Packed as the ranges of `AlignedPartition(n, kPanelWidth)`, each padded to whole vectors. The
  // panel that starts at `column` has the offset `column * k`.
  const float* b;
  float* c;
  StridedOffsets c_row_offsets;
  Index c_vector_stride;  // Between consecutive vectors of a row.
  bool accumulates;
  const GemmEpilogue* epilogue;

  static constexpr bool is_c_padded = false;
  // `column` is a multiple of kLanes.
  Index get_c_offset(Index column) const { return column / kLanes * c_vector_stride; }
};

void run_strided_gemm(const StridedGemmParams& params);

constexpr Index count_register_tiles(Index height, Index width) {
  return ceil_div(height, get_tile_rows(ceil_div(width, kLanes))) * ceil_div(width, kPanelWidth);
}

// Returns 0, stride, 2 * stride, ...
std::vector<Index> make_offsets(Index count, Index stride);

// Partitions [0, size) evenly into ranges that are multiples of `unit`, except for the last.
class AlignedPartition {
 public:
  AlignedPartition(Index size, Index max_size, Index unit = kLanes)
      : size_(size),
        unit_(unit),
        units_(ceil_div(size, unit), std::max<Index>(max_size / unit, 1)) {}

  // Uses ranges smaller than `max_size` if that balances the load of `workers` workers.
  static AlignedPartition for_workers(Index size, Index max_size, Index workers) {
    const Index vectors = ceil_div(size, kLanes);
    const Index count = round_up(ceil_div(size, max_size), workers);
    return {size, ceil_div(vectors, count) * kLanes};
  }

  Index count() const { return units_.count(); }
  Index max_size() const { return units_[0].size() * unit_; }
  Range operator[](Index i) const {
    return {units_[i].begin * unit_, std::min(units_[i].end * unit_, size_)};
  }

 private:
  Index size_, unit_;
  EvenPartition units_;
};

constexpr Range shift_range(Range range, Index offset) {
  return {range.begin + offset, range.end + offset};
}

}  // namespace fastcnn::FASTCNN_ISA

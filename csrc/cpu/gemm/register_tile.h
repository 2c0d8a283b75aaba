// The register tile of all convolution and GEMM microkernels.
#pragma once

#include "runtime/prefetcher.h"

namespace fastcnn::FASTCNN_ISA {

// The accumulators, one A operand per row and one B operand use all registers but at most one.
constexpr int kTileColumns = 4;
constexpr int kTileRows = (kRegisters - 1) / (kTileColumns + 1);

// A tile with few columns gets more rows, because hiding the FMA latency takes 10 accumulators.
// With more than 8 rows, the row pointers would not stay in registers.
constexpr int get_tile_rows(Index vectors) {
  return vectors * kTileRows >= 10 ? kTileRows : std::min<Index>(8, (kRegisters - 1) / vectors - 1);
}

// An optimization barrier. Without it, the compiler recomputes the pointer in the inner loop, or
// hoists its loads into registers that the accumulators need.
template <class T>
FASTCNN_INLINE T make_opaque(T value) {
  asm volatile("" : "+r"(value));
  return value;
}

// sum += a * b. In an unrolled loop that uses every register, GCC would rotate the accumulators and
// spill some. kIsPinned prevents that, but makes the code of a plain loop worse.
template <bool kIsPinned>
FASTCNN_INLINE void add_product(Vec& sum, Vec a, Vec b) {
#ifdef __FMA__
  if constexpr (kIsPinned) {
    Vec result = sum;
    asm("vfmadd231ps %2, %1, %0" : "+v"(result) : "v"(a), "v"(b));
    sum = result;
    return;
  }
#endif
  sum += a * b;
}

// Partitions [0, size) into the fewest ranges of at most `max_size`. Their sizes differ by at most
// 1, so that no register tile is too small to hide the FMA latency.
class EvenPartition {
 public:
  EvenPartition(Index size, Index max_size)
      : count_(ceil_div(size, max_size)),
        base_size_(size <= max_size ? size : size / count_),  // Spares a division per tile.
        remainder_(size - base_size_ * count_) {}

  Index count() const { return count_; }
  Range operator[](Index i) const { return {get_start(i), get_start(i + 1)}; }

 private:
  Index get_start(Index i) const { return i * base_size_ + std::min(i, remainder_); }

  Index count_, base_size_, remainder_;
};

// Calls `body(std::integral_constant<int, size>)`, for a size from 1 to kMaxSize.
template <int kMaxSize, class Body>
FASTCNN_INLINE void with_constant(Index size, const Body& body) {
  if constexpr (kMaxSize > 1) {
    if (size < kMaxSize) return with_constant<kMaxSize - 1>(size, body);
  }
  body(std::integral_constant<int, kMaxSize>{});
}

// Calls `body(rows, columns)` with both as compile-time constants.
template <class Body>
FASTCNN_INLINE void with_tile_shape(Index rows, Index columns, const Body& body) {
  with_constant<kTileRows>(rows, [&](auto r) FASTCNN_INLINE_LAMBDA {
    with_constant<kTileColumns>(columns, [&](auto c) FASTCNN_INLINE_LAMBDA { body(r, c); });
  });
}

// Stores each vector's horizontal sum, followed by up to one vector of padding. Each round adds
// adjacent groups of kGroupLanes lanes and halves the vector count. The first two rounds shuffle
// only within 128 bits.
template <int kRound = 0, int kCount>
FASTCNN_INLINE void store_lane_sums(float* sums, const Vec (&vectors)[kCount]) {
  if constexpr (1 << kRound == kLanes) {
    unroll<kCount>([&](auto i) FASTCNN_INLINE_LAMBDA { store(sums + i * kLanes, vectors[i]); });
  } else {
    constexpr int kGroupLanes = kRound < 2 ? 1 : 4;
    static constexpr auto even = [](int i) {
      return kRound < 2 ? i / 4 * 4 + i % 2 * 2 + i / 2 % 2 * kLanes : i / 4 * 8 + i % 4;
    };
    Vec halved[(kCount + 1) / 2];
    unroll<(kCount + 1) / 2>([&](auto i) FASTCNN_INLINE_LAMBDA {
      const Vec a = vectors[2 * i], b = vectors[std::min(2 * i + 1, kCount - 1)];
      halved[i] = shuffle(a, b, even) + shuffle(a, b, [](int j) { return even(j) + kGroupLanes; });
    });
    store_lane_sums<kRound + 1>(sums, halved);
  }
}

template <int kRows, int kColumns = kTileColumns>
struct RegisterTile {
  Vec at[kRows][kColumns] = {};

  // Calls `body(row, column)` for each accumulator.
  template <class Body>
  static FASTCNN_INLINE void for_each(const Body& body) {
    FASTCNN_UNROLL
    for (int row = 0; row < kRows; ++row) {
      FASTCNN_UNROLL
      for (int column = 0; column < kColumns; ++column) body(row, column);
    }
  }

  // Adds `load_a(row) * load_b(column)` to each accumulator.
  template <bool kIsPinned = false, class LoadA, class LoadB>
  FASTCNN_INLINE void accumulate(const LoadA& load_a, const LoadB& load_b) {
    // Keep whichever operand fits in the registers that the accumulators leave free.
    if constexpr (kRows > kTileRows) {
      Vec b_vectors[kColumns];
      FASTCNN_UNROLL
      for (int column = 0; column < kColumns; ++column) b_vectors[column] = load_b(column);
      FASTCNN_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const Vec a_vector = load_a(row);
        FASTCNN_UNROLL
        for (int column = 0; column < kColumns; ++column)
          add_product<kIsPinned>(at[row][column], a_vector, b_vectors[column]);
      }
    } else {
      Vec a_vectors[kRows];
      FASTCNN_UNROLL
      for (int row = 0; row < kRows; ++row) a_vectors[row] = load_a(row);
      FASTCNN_UNROLL
      for (int column = 0; column < kColumns; ++column) {
        const Vec b_vector = load_b(column);
        FASTCNN_UNROLL
        for (int row = 0; row < kRows; ++row)
          add_product<kIsPinned>(at[row][column], a_vectors[row], b_vector);
      }
    }
  }

  struct LaneTotals {
    float values[kRows * kColumns + kLanes];
    const float* column(int column) const { return values + column * kRows; }
  };

  // Stores each accumulator's horizontal sum.
  FASTCNN_INLINE void reduce_lanes(LaneTotals& totals) const {
    Vec accumulators[kRows * kColumns];
    for_each([&](int row, int column)
                 FASTCNN_INLINE_LAMBDA { accumulators[column * kRows + row] = at[row][column]; });
    store_lane_sums(totals.values, accumulators);
  }
};

struct Matrix {
  const float* data;
  Index row_stride, column_stride;

  const float* at(Index row, Index column) const {
    return data + row * row_stride + column * column_stride;
  }
  Matrix from(Index row, Index column) const {
    return {at(row, column), row_stride, column_stride};
  }
};

// Packs kRows rows in column-major order, in which the microkernel broadcasts them.
template <int kRows>
Matrix pack_rows(Matrix matrix, Index columns, float* __restrict packed) {
  for (Index column = 0; column < columns; ++column) {
    const float* from = matrix.at(0, column);
    float* to = packed + column * kRows;
    if (matrix.row_stride == 1) {
      std::memcpy(to, from, kRows * sizeof(float));
    } else {
      FASTCNN_UNROLL
      for (int row = 0; row < kRows; ++row) to[row] = from[row * matrix.row_stride];
    }
  }
  return {packed, 1, kRows};
}

}  // namespace fastcnn::FASTCNN_ISA

// Stores a GEMM's register tile, after the operations that are fused into it.
#pragma once

#include "activation.h"
#include "gemm/register_tile.h"

namespace fastcnn::FASTCNN_ISA {

// Computes clamp(accumulator * scale + shift + row_shift + residual). Each term is optional.
struct GemmEpilogue {
  const float *scale = nullptr, *shift = nullptr;  // Per column of C. A scale requires a shift.
  const float* row_shift = nullptr;                // Per row of C.
  const float* residual = nullptr;                 // In the layout of C.
  std::optional<Clamp> clamp = {};
};

// Stores the tile whose first element is at (`first_row`, `first_column`) of C. Its last vector has
// `last_count` columns. `params` are those of gemm/driver.h.
template <int kRows, int kVectors, class Params>
FASTCNN_INLINE void store_tile(RegisterTile<kRows, kVectors>& tile, const Params& params,
                               Index first_row, Index first_column, int last_count) {
  const Index vector_stride = params.c_vector_stride;
  float* const c = params.c;
  float* c_rows[kRows];
  FASTCNN_UNROLL
  for (int row = 0; row < kRows; ++row) {
    c_rows[row] =
        make_opaque(c + params.c_row_offsets[first_row + row] + params.get_c_offset(first_column));
  }
  // Calls `body(accumulator, row, vector, column count)`.
  const auto for_each_accumulator = [&](const auto& body) FASTCNN_INLINE_LAMBDA {
    tile.for_each([&](int row, int v) FASTCNN_INLINE_LAMBDA {
      body(tile.at[row][v], row, v, v == kVectors - 1 ? last_count : kLanes);
    });
  };
  if (params.accumulates) {
    for_each_accumulator([&](Vec& sum, int row, int v, int count) FASTCNN_INLINE_LAMBDA {
      sum += load(c_rows[row] + v * vector_stride, count);
    });
  }
  if (const GemmEpilogue* const epilogue = params.epilogue) {
    if (epilogue->scale) {
      const float *scale = epilogue->scale + first_column, *shift = epilogue->shift + first_column;
      for_each_accumulator([&](Vec& sum, int, int v, int count) FASTCNN_INLINE_LAMBDA {
        sum = sum * load(scale + v * kLanes, count) + load(shift + v * kLanes, count);
      });
    } else if (epilogue->shift) {
      for_each_accumulator([&](Vec& sum, int, int v, int count) FASTCNN_INLINE_LAMBDA {
        sum += load(epilogue->shift + first_column + v * kLanes, count);
      });
    }
    if (epilogue->row_shift) {
      for_each_accumulator([&](Vec& sum, int row, int, int) FASTCNN_INLINE_LAMBDA {
        sum += epilogue->row_shift[first_row + row];
      });
    }
    if (epilogue->residual) {
      for_each_accumulator([&](Vec& sum, int row, int v, int count) FASTCNN_INLINE_LAMBDA {
        sum += load(epilogue->residual + (c_rows[row] - c) + v * vector_stride, count);
      });
    }
    if (epilogue->clamp && epilogue->clamp->upper[0] == activations::kInfinity) {
      for_each_accumulator([&](Vec& sum, int, int, int)
                               FASTCNN_INLINE_LAMBDA { sum = max(epilogue->clamp->lower, sum); });
    } else if (epilogue->clamp) {
      for_each_accumulator([&](Vec& sum, int, int, int)
                               FASTCNN_INLINE_LAMBDA { sum = (*epilogue->clamp)(sum); });
    }
  }
  for_each_accumulator([&](Vec& sum, int row, int v, int count) FASTCNN_INLINE_LAMBDA {
    store(c_rows[row] + v * vector_stride, sum, count);
  });
}

}  // namespace fastcnn::FASTCNN_ISA

// General matrix multiplication.
#pragma once

#include "gemm/register_tile.h"

namespace fastcnn::FASTCNN_ISA {

// C = A × B + bias, with an optional ReLU. One stride of each matrix must be 1.
struct GemmParams {
  Index m, n, k;
  Matrix a, b;
  float* c;
  Index c_stride;  // Between rows.
  const float *column_bias = nullptr, *row_bias = nullptr;
  bool relu = false;
  // The distance between consecutive vectors along the axis of B, and of C, whose stride is 1.
  // A batch-blocked matrix has another than kLanes.
  Index b_vector_stride = kLanes, c_vector_stride = kLanes;
};

void run_gemm(const GemmParams& params, ParallelContext context);

}  // namespace fastcnn::FASTCNN_ISA

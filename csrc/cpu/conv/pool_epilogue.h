// The pooling epilogues of a convolution, on the four accumulators of a 2x2 window.
#pragma once

#include "conv/conv_shape.h"

namespace fastcnn::FASTCNN_ISA {

using OutputTile = Vec[kOutputTileSize];

struct PoolResult {
  Vec value;
  IntVec mask;
};

// As in torch, the argmax is the last NaN if there is one, and otherwise the first maximum.
FASTCNN_INLINE PoolResult max_pool(const OutputTile& output_tile) {
  Vec maximum = output_tile[0];
  IntVec argmax{};
  FASTCNN_UNROLL
  for (int i = 1; i < kOutputTileSize; ++i) {
    const IntVec keeps_maximum = (output_tile[i] == output_tile[i]) & ~(output_tile[i] > maximum);
    argmax = keeps_maximum ? argmax : splat_int(i);
    maximum = keeps_maximum ? maximum : output_tile[i];
  }
  return {relu(maximum), maximum <= 0 ? splat_int(kNoArgmax) : argmax};
}

FASTCNN_INLINE PoolResult sum_pool(const OutputTile& output_tile, float scale) {
  // Shift the mask by doubling it, because no registers are free for one constant per bit.
  IntVec relu_mask{};
  FASTCNN_UNROLL
  for (int i = kOutputTileSize - 1; i >= 0; --i) {
    relu_mask += relu_mask;
    relu_mask = output_tile[i] <= 0 ? relu_mask : relu_mask + 1;
  }
  return {
      (relu(output_tile[0]) + relu(output_tile[1]) + relu(output_tile[2]) + relu(output_tile[3])) *
          scale,
      relu_mask};
}

}  // namespace fastcnn::FASTCNN_ISA

// The problem description that all convolution algorithms share.
#pragma once

#include "runtime/simd.h"

namespace fastcnn::FASTCNN_ISA {

enum class Epilogue { kNone, kRelu, kMax, kAverage, kSum };

constexpr int kOutputTileSize = 4;  // The pixels of a 2x2 pooling window.
constexpr int kNoArgmax = 255;      // The mask byte of a max-pool window with no gradient.

// An offset in a packed buffer, in floats.
using Offset32 = std::int32_t;

struct ConvShape {
  explicit ConvShape(const Options& options);

  bool is_pooled() const { return epilogue != Epilogue::kNone && epilogue != Epilogue::kRelu; }
  Index get_pool_size() const { return is_pooled() ? 2 : 1; }
  float get_pool_scale() const { return epilogue == Epilogue::kAverage ? 0.25f : 1.0f; }
  Index get_group_out_channels() const { return out_channels / groups; }
  // The number of weights per filter.
  Index get_filter_size() const { return in_channels / groups * kernel_size.area(); }

  Index get_receptive_field(Index Pair::* axis) const {
    return dilation.*axis * (kernel_size.*axis - 1) + 1;
  }

  Index batch_size, in_channels, out_channels, groups;
  Pair input_size, kernel_size, stride, padding, dilation;
  Pair output_size;  // After pooling.
  Epilogue epilogue;
  bool input_channels_last, weight_channels_last, output_channels_last;
};

}  // namespace fastcnn::FASTCNN_ISA

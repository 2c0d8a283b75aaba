// Dropout from a seed in device memory. Both passes multiply by the same random factors.
#pragma once

#include <cstdint>

#include "common/runtime.h"

namespace fastcnn {

// The tensor is [image][pixel][channel] in memory, and [image][channel][pixel] in row-major order.
// A contiguous tensor has one image and one channel.
struct DropoutShape {
  Dtype dtype;
  int64_t images, pixels, channels;
  uint32_t threshold;  // An element is dropped if its 32 random bits are less than this.
  float scale;
};

void apply_dropout(LaunchTarget target, const DropoutShape& shape, const void* x,
                   const uint64_t* seed, void* y);

}  // namespace fastcnn

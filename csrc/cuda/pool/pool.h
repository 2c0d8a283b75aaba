// Max and average pooling.
#pragma once

#include <cstdint>

#include "common/runtime.h"

namespace fastcnn {

struct PoolAxis {
  int input_size, output_size;
  int kernel_size, stride, padding, dilation;
};

// If a tensor's alignment excludes a method, the next supported one runs instead.
enum class PoolMethod {
  global,    // The average of a whole image.
  vectors,   // 2x2/2, 3x3/2 and 3x3/1 windows, in registers with 16-byte accesses.
  staged,    // The same windows on rows of any length, through shared memory.
  any_size,  // Any window, stride and dilation.
};

// Tensors are (images, rows, columns, channels): each plane of NCHW is an image of one channel.
struct PoolShape {
  Dtype dtype;
  PoolMethod method;
  int max_shared_bytes;  // The device's opt-in limit per block.
  int64_t images;
  int images_per_launch;  // Few enough for 32-bit offsets.
  PoolAxis rows, columns;
  int channels;
  bool is_max, relu, count_include_pad;
  float divisor;  // Zero: the window's size.
};

bool is_pool_method_supported(const PoolShape& shape);

// `mask` may be null.
void pool_forward(LaunchTarget target, const PoolShape& shape, const void* x, void* y,
                  uint8_t* mask);

void pool_backward(LaunchTarget target, const PoolShape& shape, const void* grad, void* dx,
                   uint8_t* mask);

}  // namespace fastcnn

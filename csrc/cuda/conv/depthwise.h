// Depthwise convolution of channels-last images: 3x3, 5x5 or 7x7, at stride 1 or 2.
//
// All images must be aligned to 16 bytes, and ConvShape::in_channels must be a multiple of 4.
#pragma once

#include "conv/conv.h"

namespace fastcnn {

// `bias` may be null. ConvShape::epilogue must be `none` or `relu`.
void depthwise_forward(LaunchTarget target, const ConvShape& shape, const void* x,
                       const void* weight, const void* bias, void* y);

int64_t get_depthwise_workspace_floats(int device, const ConvShape& shape);

// `grad` is the gradient before the epilogue. `dx` may be null, and so may `dweight` and `x`.
void depthwise_backward(LaunchTarget target, const ConvShape& shape, const void* grad,
                        const void* x, const void* weight, void* dx, void* dweight,
                        float* workspace);

}  // namespace fastcnn

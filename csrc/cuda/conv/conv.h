// A direct convolution for few channels, and a standalone epilogue that follows cuDNN's
// convolution.
#pragma once

#include <memory>

#include "common/activation.h"
#include "common/runtime.h"

namespace fastcnn {

enum class Epilogue { none, relu, max, avg, sum };

struct ConvAxis {
  int input_size, kernel_size, stride, padding, dilation;
  int output_size;  // Before pooling.
};

struct ConvShape {
  Dtype dtype;
  bool tf32;
  int batch_size, in_channels, out_channels;
  ConvAxis rows, columns;
  Epilogue epilogue;
  bool input_channels_last, weight_channels_last, output_channels_last, grad_channels_last;
  bool feeds_batch_norm;  // The forward pass reserves shared memory for the output's moments.
};

// The device resources that the planner may use.
struct ConvBudget {
  int multiprocessor_count;
  int shared_bytes;     // For one multiprocessor.
  int resident_blocks;  // Blocks per multiprocessor.
  bool half_tiles;      // Tiles keep their 16-bit type. Requires supports_half_tiles().
};

struct DirectConv {
  struct Passes;
  std::shared_ptr<const Passes> passes;
  bool forward_fits, input_gradient_fits, weight_gradient_fits;
  int64_t workspace_floats;  // For the weight and bias gradients.
  int moments_per_channel;
};

DirectConv plan_direct_conv(const ConvShape& shape, const ConvBudget& budget);

// Unless `moments` is null, it receives the output's Moments as [moments_per_channel][channel].
// That requires ConvShape::feeds_batch_norm and Epilogue::none.
void conv_forward(LaunchTarget target, const DirectConv& plan, const void* x, const void* weight,
                  const void* bias, void* y, uint8_t* mask, void* moments);

// An eval-mode batch norm, a residual and an activation, applied after a convolution whose epilogue
// is `none`.
struct FoldedNorm {
  float eps;
  Activation activation;
  float negative_slope;
  const void *mean, *variance, *scale, *shift, *residual;  // The last three may be null.
};

void conv_bn_inference_forward(LaunchTarget target, const DirectConv& plan,
                               const FoldedNorm& options, const void* x, const void* weight,
                               const void* bias, const void* mean, const void* variance,
                               const void* scale, const void* shift, const void* residual, void* y);

// Null gradients are skipped. Computing all three takes two launches. `activation_mask` is the
// output for Epilogue::relu, and the forward pass's `mask` for a pool.
void conv_backward(LaunchTarget target, const DirectConv& plan, const void* grad,
                   const void* activation_mask, const void* x, const void* weight, void* dx,
                   void* dweight, void* dbias, float* workspace);

// `conv_output` excludes the bias. It is channels-last if the input or the weight is.
void conv_epilogue_forward(LaunchTarget target, const ConvShape& shape, const void* conv_output,
                           const void* bias, void* y, uint8_t* mask);

int64_t get_conv_epilogue_workspace_floats(int device, const ConvShape& shape);

// `conv_grad` or `dbias` may be null.
void conv_epilogue_backward(LaunchTarget target, const ConvShape& shape, const void* grad,
                            const void* activation_mask, void* conv_grad, void* dbias,
                            float* workspace);

}  // namespace fastcnn

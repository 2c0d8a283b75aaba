// Batch norm, fused with a residual add and an activation.
#pragma once

#include <cstdint>

#include "common/activation.h"
#include "common/runtime.h"

namespace fastcnn {

enum class Statistics { batch_size, running, none };

// The distribution of work over blocks.
struct NormSchedule {
  int threads;    // A power of two, from 256 to 512.
  int row_bytes;  // A block's contiguous read in channels-last tensors. At most 512.
  int blocks_per_multiprocessor;
  bool whole_channels;  // One launch with whole channels per block, if that gives enough blocks.
};

// Images are (outer, channels, inner): the pixels are `inner` in NCHW, and part of `outer` in NHWC.
struct NormShape {
  Dtype dtype;
  bool is_mixed_precision;  // Parameters and running statistics are float32.
  int64_t outer;
  int channels, inner;  // Each at most 2^30.
  Statistics statistics;
  Activation activation;
  float negative_slope, eps, momentum;
  NormSchedule schedule;
};

// Returns 0 if each channel is reduced within one block.
int64_t get_norm_workspace_doubles(int device, const NormShape& shape);

// `stats` has rows of means, inverse deviations and variances. Absent tensors are null.
// `moments` are the Moments of `x` from its producer, as [moments_per_channel][channel]. They
// require batch statistics and a workspace.
void norm_forward(LaunchTarget target, const NormShape& shape, int moments_per_channel,
                  const void* moments, const void* x, const void* weight, const void* bias,
                  const void* residual, void* running_mean, void* running_var, void* y,
                  float* stats, double* workspace);

// If `relu_output` is null, the activation's input is recomputed, and `dresidual` must be null.
// Null gradients are skipped.
void norm_backward(LaunchTarget target, const NormShape& shape, const void* grad, const void* x,
                   const void* weight, const void* bias, const void* relu_output,
                   const float* stats, void* dx, void* dweight, void* dbias, void* dresidual,
                   double* workspace);

}  // namespace fastcnn

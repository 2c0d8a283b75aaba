// Softmax cross-entropy.
#pragma once

#include <cstdint>

#include "common/runtime.h"

namespace fastcnn {

enum class Reduction { none, mean, sum };

// Where a row is kept between the softmax's reduction and the pass that writes its gradient.
enum class LossMethod {
  resident,  // In registers or shared memory, as far as it fits.
  streamed,  // In the caches.
};

// Logits are (batch, classes, positions). A row is the classes of one position.
struct LossShape {
  Dtype dtype;
  LossMethod method;
  Reduction reduction;
  int64_t batch_size;
  int classes, positions;  // Their product is at most 2^30.
  bool soft_target;
  int64_t ignore_index;
  float smoothing;
};

constexpr int kLossWorkspaceFloats = 4096 + 128;

// `weight`, `grad_logits` and `workspace` may be null. Without a workspace, a single block computes
// a mean or a sum.
void loss_forward(LaunchTarget target, const LossShape& shape, const void* logits,
                  const void* labels, const void* weight, void* loss, void* grad_logits,
                  float* workspace);

// `dlogits` may be `grad_logits`.
void loss_backward(LaunchTarget target, const LossShape& shape, const void* grad,
                   const void* grad_logits, void* dlogits);

}  // namespace fastcnn

// A linear layer with its bias and ReLU, for sizes at which launch overhead matters.
#pragma once

#include <memory>

#include "common/runtime.h"

namespace fastcnn {

struct LinearShape {
  Dtype dtype;
  bool tf32, relu;
  int batch_size, in_features, out_features;
  int tile;  // The side of a block's tile: 32, 64, or 0 to select it for each GEMM.
};

struct LinearPlan {
  struct Gemms;
  LinearShape shape;
  std::shared_ptr<const Gemms> gemms;
  int64_t forward_workspace_floats, backward_workspace_floats;
};

LinearPlan plan_linear(int device, const LinearShape& shape);

void linear_forward(LaunchTarget target, const LinearPlan& plan, const void* x, const void* weight,
                    const void* bias, void* y, float* workspace);

// Null gradients are skipped. All three take one launch, plus a reduction for each split-K GEMM.
void linear_backward(LaunchTarget target, const LinearPlan& plan, const void* grad,
                     const void* relu_output, const void* x, const void* weight, void* dx,
                     void* dweight, void* dbias, float* workspace);

}  // namespace fastcnn

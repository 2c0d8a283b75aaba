// Every plan that the kernel files define.
#pragma once

// clang-format off
#define FASTCNN_EACH_PLAN(X, isa) \
  X(isa, cat)                     \
  X(isa, conv_forward)            \
  X(isa, conv_backward)           \
  X(isa, deferred_norm_backward)  \
  X(isa, depthwise_backward)      \
  X(isa, depthwise_forward)       \
  X(isa, group_norm_backward)     \
  X(isa, group_norm_forward)      \
  X(isa, layer_norm_backward)     \
  X(isa, layer_norm_forward)      \
  X(isa, scale_backward)          \
  X(isa, scale_forward)           \
  X(isa, upsample)                \
  X(isa, linear_forward)          \
  X(isa, linear_backward)         \
  X(isa, dropout)                 \
  X(isa, loss_backward)           \
  X(isa, loss_forward)            \
  X(isa, norm_backward)           \
  X(isa, norm_forward)            \
  X(isa, pointwise_backward)      \
  X(isa, pointwise_forward)       \
  X(isa, pool_row_vectorized)     \
  X(isa, pool_channel_vectorized) \
  X(isa, pool_global)             \
  X(isa, pool_2x2s2)              \
  X(isa, nhwc_backward)           \
  X(isa, nhwc_forward)            \
  /* One line per plan. */
// clang-format on

// The epilogue's arithmetic: ReLU and a 2x2 pool, and the activation mask for their backward pass.
#pragma once

#include <type_traits>

#include "common/activation.cuh"
#include "common/strided.cuh"
#include "conv/conv.h"

namespace fastcnn {

__host__ __device__ inline bool is_pooled(Epilogue epilogue) { return epilogue > Epilogue::relu; }

// Values are rounded to the dtype before they decide the ReLU and the pool's argmax.
template <typename T>
__device__ __forceinline__ float round_to(float value) {
  return to_float(from_float<T>(value));
}

struct PoolResult {
  float value;
  uint8_t mask;
};

__device__ __forceinline__ PoolResult relu_max_pool(const float (&window)[4]) {
  PoolResult best{0, kBlocked};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (window[i] > best.value || window[i] != window[i])
      best = {window[i], static_cast<uint8_t>(i)};
  }
  return best;
}

__device__ __forceinline__ PoolResult relu_sum_pool(Epilogue epilogue, const float (&window)[4]) {
  float sum = 0;
  int active_bits = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (is_relu_active(window[i])) sum += window[i], active_bits |= 1 << i;
  }
  return {epilogue == Epilogue::avg ? sum * 0.25f : sum, static_cast<uint8_t>(active_bits)};
}

// An input, or an output gradient that must be propagated back through `epilogue`. After a pool,
// `height` and `width` count pooled elements, each of which covers 2x2 pixels.
struct SourceTensor {
  const void* values;
  const void* activation_mask;
  Strides strides, mask_strides;
  int images, channels, height, width;
  Epilogue epilogue;
};

inline SourceTensor make_input_source(const ConvShape& shape) {
  const int height = shape.rows.input_size, width = shape.columns.input_size;
  const Strides strides =
      Strides::make_dense(shape.in_channels, height, width, shape.input_channels_last);
  return {nullptr, nullptr, strides,       {}, shape.batch_size, shape.in_channels,
          height,  width,   Epilogue::none};
}

// The activation mask has the output's strides.
inline SourceTensor make_gradient_source(const ConvShape& shape) {
  const int span = is_pooled(shape.epilogue) ? 2 : 1;
  const int height = shape.rows.output_size / span, width = shape.columns.output_size / span;
  return {nullptr,
          nullptr,
          Strides::make_dense(shape.out_channels, height, width, shape.grad_channels_last),
          Strides::make_dense(shape.out_channels, height, width, shape.output_channels_last),
          shape.batch_size,
          shape.out_channels,
          height,
          width,
          shape.epilogue};
}

enum class MaskKind { none, relu_output, pool_mask };

template <typename Body>
__device__ __forceinline__ void dispatch_mask_kind(Epilogue epilogue, Body&& body) {
  if (epilogue == Epilogue::none) return body(std::integral_constant<MaskKind, MaskKind::none>{});
  if (epilogue == Epilogue::relu)
    return body(std::integral_constant<MaskKind, MaskKind::relu_output>{});
  body(std::integral_constant<MaskKind, MaskKind::pool_mask>{});
}

// N channels of one element, with their activation mask. Loads are separate from their use, so that
// several can be in flight.
template <typename T, MaskKind kMaskKind, int N>
struct MaskedVector {
  static constexpr int kSpan = kMaskKind == MaskKind::pool_mask ? 2 : 1;
  using MaskElement = std::conditional_t<kMaskKind == MaskKind::pool_mask, uint8_t, T>;

  AlignedVector<T, N> values;
  AlignedVector<MaskElement, N> activation_masks;

  // Returns the value for the channel's active pixels.
  __device__ __forceinline__ float get_value(Epilogue epilogue, int channel) const {
    const float value = to_float(values[channel]);
    return kMaskKind == MaskKind::pool_mask && epilogue == Epilogue::avg ? value * 0.25f : value;
  }

  // Bit 2 * row + column is set if that pixel of the element's window receives the value.
  __device__ __forceinline__ unsigned get_active_bits(Epilogue epilogue, int channel) const {
    if constexpr (kMaskKind == MaskKind::pool_mask) {
      const unsigned mask = activation_masks[channel];
      return epilogue == Epilogue::max ? 1u << (mask & 7) : mask;  // kBlocked sets bit 7.
    } else if constexpr (kMaskKind == MaskKind::relu_output) {
      return is_relu_active(to_float(activation_masks[channel]));
    } else {
      return 1;
    }
  }
};

}  // namespace fastcnn

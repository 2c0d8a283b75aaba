// The activations and their derivatives. A warp-uniform branch selects one per vector.
#pragma once

#include "common/activation.h"
#include "common/aligned_vector.cuh"

namespace fastcnn {

// X(name, output, input gradient), in terms of the input z and the output gradient g. Where the
// derivative is zero, select zero: g * 0 would let a non-finite g through.
// clang-format off
#define FASTCNN_ACTIVATIONS(X)                                                       \
  X(relu, relu(z), z <= 0 ? 0 : g)                                                   \
  X(relu6, relu6(z), z <= 0 || z >= 6 ? 0 : g)                                       \
  X(leaky_relu, z > 0 ? z : z * negative_slope, z > 0 ? g : g * negative_slope)      \
  X(silu, z * sigmoid(z), silu_backward(g, z))                                       \
  X(gelu, z * normal_cdf(z), g * (normal_cdf(z) + z * normal_pdf(z)))                \
  X(hardswish, z * relu6(z + 3) * (1.f / 6),                                         \
    z <= -3 ? 0 : z >= 3 ? g : g * (z * (1.f / 3) + .5f))                            \
  X(sigmoid, sigmoid(z), g * (1 - sigmoid(z)) * sigmoid(z))                          \
  X(tanh, tanhf(z), g * (1 - tanhf(z) * tanhf(z)))                                   \
  X(hardsigmoid, relu6(z + 3) * (1.f / 6), fabsf(z) < 3 ? g * (1.f / 6) : 0)         \
  X(gelu_tanh, z * gelu_tanh_gate(z).value, gated_backward(g, z, gelu_tanh_gate(z))) \
  X(mish, z * mish_gate(z).value, gated_backward(g, z, mish_gate(z)))
// clang-format on

#define FASTCNN_ENUMERATOR(name, output, input_gradient) name,
enum class Activation : int { none, FASTCNN_ACTIVATIONS(FASTCNN_ENUMERATOR) };
#undef FASTCNN_ENUMERATOR

__device__ __forceinline__ float sigmoid(float z) { return __fdividef(1, 1 + expf(-z)); }
__device__ __forceinline__ float normal_cdf(float z) { return .5f + .5f * erff(z * .70710678f); }
__device__ __forceinline__ float normal_pdf(float z) { return .39894228f * expf(-.5f * z * z); }

__device__ __forceinline__ float silu_backward(float g, float z) {
  const float s = sigmoid(z);
  return g * s * (1 + z * (1 - s));
}

// The factor of z in an activation, and that factor's derivative.
struct Gate {
  float value, derivative;
};

__device__ __forceinline__ float gated_backward(float g, float z, Gate gate) {
  return g * (gate.value + z * gate.derivative);
}

// (1 + tanh(u)) / 2 = sigmoid(2u).
__device__ __forceinline__ Gate gelu_tanh_gate(float z) {
  constexpr float kLinear = 1.5957691216f, kCubic = kLinear * 0.044715f;
  const float square = fminf(z * z, 1e4f);  // Finite, as it is multiplied by 0.
  const float e = expf(-fabsf(z) * (kLinear + kCubic * square)), r = __fdividef(1, 1 + e);
  return {z < 0 ? e * r : r, e * r * r * (kLinear + 3 * kCubic * square)};
}

// tanh(softplus(z)), as a ratio of polynomials in exp(-|z|).
__device__ __forceinline__ Gate mish_gate(float z) {
  const float e = expf(-fabsf(z)), numerator = z < 0 ? e * (e + 2) : 1 + 2 * e;
  const float r = __fdividef(1, numerator + (z < 0 ? 2 : 2 * e * e));
  return {numerator * r, 4 * (1 + e) * (z < 0 ? e : e * e) * r * r};
}

// Unlike fmaxf and fminf, these keep NaN.
__device__ __forceinline__ float relu(float z) { return z < 0 ? 0 : z; }
__device__ __forceinline__ float relu6(float z) { return z > 6 ? 6 : relu(z); }

// ReLU passes NaN, forward and backward.
__device__ __forceinline__ bool is_relu_active(float value) { return !(value <= 0); }

struct ActivationFunction {
  Activation kind;
  float negative_slope;

  template <int V>
  __device__ __forceinline__ void apply(AlignedVector<float, V>& values) const {
    const auto apply_each = [&](auto function) {
#pragma unroll
      for (int i = 0; i < V; ++i) values[i] = function(values[i]);
    };
    switch (kind) {
      case Activation::none:
        return;
#define FASTCNN_CASE(name, output, input_gradient) \
  case Activation::name:                           \
    return apply_each([&](float z) { return output; });
        FASTCNN_ACTIVATIONS(FASTCNN_CASE)
#undef FASTCNN_CASE
    }
  }

  // Replaces the output gradients in `grads` by the input gradients.
  template <int V>
  __device__ __forceinline__ void apply_backward(AlignedVector<float, V>& grads,
                                                 const AlignedVector<float, V>& inputs) const {
    const auto apply_each = [&](auto function) {
#pragma unroll
      for (int i = 0; i < V; ++i) grads[i] = function(grads[i], inputs[i]);
    };
    switch (kind) {
      case Activation::none:
        return;
#define FASTCNN_CASE(name, output, input_gradient) \
  case Activation::name:                           \
    return apply_each([&](float g, float z) { return input_gradient; });
        FASTCNN_ACTIVATIONS(FASTCNN_CASE)
#undef FASTCNN_CASE
    }
  }
};

}  // namespace fastcnn

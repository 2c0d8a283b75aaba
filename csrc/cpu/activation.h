// Vectorized activations and their derivatives. The activations propagate NaN.
// To add an activation, add an entry to `kDefinitions`.
#pragma once

#include <optional>
#include <stdexcept>
#include <string_view>
#include <tuple>

#include "runtime/vector_math.h"

namespace fastcnn::FASTCNN_ISA {

// The activations that an epilogue can apply in registers, without a loop specialized for each.
struct Clamp {
  Vec lower = splat(-__builtin_inff()), upper = splat(__builtin_inff());

  FASTCNN_INLINE Vec operator()(Vec z) const { return min(upper, max(lower, z)); }
};

namespace activations {

FASTCNN_INLINE Vec relu6(Vec z) { return min(splat(6), relu(z)); }

FASTCNN_INLINE Vec sigmoid(Vec z) { return 1 / (1 + vector_math::exp_of_product(z, -1)); }

FASTCNN_INLINE Vec tanh(Vec z) {
  const Vec m = vector_math::expm1(-2 * abs(z));
  return (Vec)((UintVec)abs(m / (2 + m)) | ((UintVec)z & 0x80000000));
}

struct ValueAndDerivative {
  Vec value, derivative;
};

// The factor (1 + tanh(u)) / 2 = sigmoid(2u) of GELU's tanh form.
FASTCNN_INLINE ValueAndDerivative evaluate_gelu_tanh_gate(Vec z) {
  constexpr float kLinear = 1.5957691216f, kCubic = kLinear * 0.044715f;
  const Vec square = select(abs(z) > 100, splat(1e4f), z * z);  // Finite, as it is multiplied by 0.
  const Vec e = vector_math::exp_of_product(abs(z) * (kLinear + kCubic * square), -1);
  const Vec r = 1 / (1 + e);
  return {select(z < 0, e * r, r), e * r * r * (kLinear + 3 * kCubic * square)};
}

// The factor tanh(softplus(z)) of Mish, as a ratio of polynomials in exp(-|z|).
FASTCNN_INLINE ValueAndDerivative evaluate_mish_gate(Vec z) {
  const Vec e = vector_math::exp(-abs(z));
  const Vec numerator = select(z < 0, e * (e + 2), 1 + 2 * e);
  const Vec r = 1 / (numerator + select(z < 0, splat(2), 2 * e * e));
  return {numerator * r, 4 * (1 + e) * select(z < 0, e, e * e) * r * r};
}

// The standard normal distribution at a point.
struct NormalDistribution {
  Vec pdf, cdf;
};

// By formula 26.2.17 of Abramowitz and Stegun, whose error is less than 7.5e-8.
FASTCNN_INLINE NormalDistribution evaluate_normal(Vec z) {
  const Vec pdf = 0.398942280f * vector_math::exp_of_product(z * z, -0.5f);
  const Vec t = 1 / (1 + 0.2316419f * abs(z));
  Vec series = splat(1.330274429f);
  FASTCNN_UNROLL
  for (float term : {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f}) {
    series = series * t + term;
  }
  const Vec tail = pdf * t * series;
  return {pdf, select(z < 0, tail, 1 - tail)};
}

constexpr float kInfinity = __builtin_inff();

struct Bounds {
  float lower, upper;
};

struct Traits {
  std::string_view name;              // As in fastcnn/activations.py.
  std::optional<Bounds> bounds = {};  // Set if the activation is a clamp.
  bool is_expensive = false;          // Storing its gradient is faster than recomputing it.
  bool uses_output = false;           // `backward` takes the activation's output in place of z.
};

// `forward(z, negative_slope)` is the activation, and `backward(grad, z, negative_slope)` is the
// gradient of z. A zero derivative is a select, so that an infinite `grad` gives 0.
template <class Forward, class Backward>
struct Definition {
  Traits traits;
  Forward forward;
  Backward backward;
};
template <class Forward, class Backward>
Definition(Traits, Forward, Backward) -> Definition<Forward, Backward>;

// `Activation::visit` tests them in order, so the most common ones come first.
inline constexpr std::tuple kDefinitions{
    Definition{{.name = "none", .bounds = Bounds{-kInfinity, kInfinity}},
               [](Vec z, float) FASTCNN_INLINE_LAMBDA { return z; },
               [](Vec grad, Vec, float) FASTCNN_INLINE_LAMBDA { return grad; }},
    Definition{{.name = "relu", .bounds = Bounds{0, kInfinity}, .uses_output = true},
               [](Vec z, float) FASTCNN_INLINE_LAMBDA { return relu(z); },
               [](Vec grad, Vec y, float)
                   FASTCNN_INLINE_LAMBDA { return select(y <= 0, Vec{}, grad); }},
    Definition{{.name = "relu6", .bounds = Bounds{0, 6}},
               [](Vec z, float) FASTCNN_INLINE_LAMBDA { return relu6(z); },
               [](Vec grad, Vec z, float) FASTCNN_INLINE_LAMBDA {
                 return select(z <= 0, Vec{}, select(z >= 6, Vec{}, grad));
               }},
    Definition{{.name = "leaky_relu"},
               [](Vec z, float negative_slope)
                   FASTCNN_INLINE_LAMBDA { return select(z > 0, z, z * negative_slope); },
               [](Vec grad, Vec z, float negative_slope)
                   FASTCNN_INLINE_LAMBDA { return select(z > 0, grad, grad * negative_slope); }},
    Definition{{.name = "silu", .is_expensive = true},
               [](Vec z, float)
                   FASTCNN_INLINE_LAMBDA { return z / (1 + vector_math::exp_of_product(z, -1)); },
               [](Vec grad, Vec z, float) FASTCNN_INLINE_LAMBDA {
                 const Vec sigmoid_z = sigmoid(z);
                 return grad * sigmoid_z * (1 + z * (1 - sigmoid_z));
               }},
    Definition{{.name = "gelu", .is_expensive = true},
               [](Vec z, float) FASTCNN_INLINE_LAMBDA { return z * evaluate_normal(z).cdf; },
               [](Vec grad, Vec z, float) FASTCNN_INLINE_LAMBDA {
                 const NormalDistribution normal = evaluate_normal(z);
                 return grad * (normal.cdf + z * normal.pdf);
               }},
    Definition{{.name = "hardswish", .is_expensive = true},
               [](Vec z, float) FASTCNN_INLINE_LAMBDA { return z * (relu6(z + 3) * (1.0f / 6)); },
               [](Vec grad, Vec z, float) FASTCNN_INLINE_LAMBDA {
                 return select(z <= -3, Vec{}, select(z < 3, grad * (z * (1.0f / 3) + 0.5f), grad));
               }},
    Definition{{.name = "sigmoid", .is_expensive = true, .uses_output = true},
               [](Vec z, float) FASTCNN_INLINE_LAMBDA { return sigmoid(z); },
               [](Vec grad, Vec y, float) FASTCNN_INLINE_LAMBDA { return grad * (1 - y) * y; }},
    Definition{{.name = "tanh", .is_expensive = true, .uses_output = true},
               [](Vec z, float) FASTCNN_INLINE_LAMBDA { return tanh(z); },
               [](Vec grad, Vec y, float) FASTCNN_INLINE_LAMBDA { return grad * (1 - y * y); }},
    Definition{{.name = "hardsigmoid"},
               [](Vec z, float) FASTCNN_INLINE_LAMBDA { return relu6(z + 3) * (1.0f / 6); },
               [](Vec grad, Vec z, float)
                   FASTCNN_INLINE_LAMBDA { return select(abs(z) < 3, grad * (1.0f / 6), Vec{}); }},
    Definition{{.name = "gelu_tanh", .is_expensive = true},
               [](Vec z, float)
                   FASTCNN_INLINE_LAMBDA { return z * evaluate_gelu_tanh_gate(z).value; },
               [](Vec grad, Vec z, float) FASTCNN_INLINE_LAMBDA {
                 const ValueAndDerivative gate = evaluate_gelu_tanh_gate(z);
                 return grad * (gate.value + z * gate.derivative);
               }},
    Definition{{.name = "mish", .is_expensive = true},
               [](Vec z, float) FASTCNN_INLINE_LAMBDA { return z * evaluate_mish_gate(z).value; },
               [](Vec grad, Vec z, float) FASTCNN_INLINE_LAMBDA {
                 const ValueAndDerivative gate = evaluate_mish_gate(z);
                 return grad * (gate.value + z * gate.derivative);
               }},
};

inline constexpr auto kTraits = std::apply(
    [](const auto&... definitions) { return std::array{definitions.traits...}; }, kDefinitions);

// Returns the index of `name` in kDefinitions.
constexpr int find_kind(std::string_view name) {
  for (int kind = 0; kind < std::ssize(kTraits); ++kind) {
    if (kTraits[kind].name == name) return kind;
  }
  throw std::invalid_argument("The CPU backend has no activation named '" + std::string(name) +
                              "'.");
}

}  // namespace activations

// An activation that is known at compile time.
template <int kIndex>
struct FixedActivation {
  static constexpr auto kDefinition = std::get<kIndex>(activations::kDefinitions);
  static constexpr bool kUsesOutput = kDefinition.traits.uses_output;

  float negative_slope;

  FASTCNN_INLINE Vec operator()(Vec z) const { return kDefinition.forward(z, negative_slope); }

  FASTCNN_INLINE Vec compute_gradient(Vec grad, Vec z) const {
    // A clamp's input is outside its bounds where its output is on them.
    constexpr bool kNeedsOutput = kUsesOutput && !kDefinition.traits.bounds;
    return kDefinition.backward(grad, kNeedsOutput ? (*this)(z) : z, negative_slope);
  }

  // Only if kUsesOutput.
  FASTCNN_INLINE Vec compute_gradient_from_output(Vec grad, Vec y) const {
    return kDefinition.backward(grad, y, negative_slope);
  }
};

struct Activation {
  static constexpr int kNone = activations::find_kind("none");
  static constexpr int kRelu = activations::find_kind("relu");

  int kind = kNone;
  float negative_slope = 0;

  // Reads the options "activation" and "negative_slope".
  static Activation from_options(const Options& options) {
    return {activations::find_kind(options.text("activation")),
            static_cast<float>(options.real("negative_slope"))};
  }

  bool is_expensive() const { return activations::kTraits[kind].is_expensive; }

  std::optional<Clamp> get_clamp() const {
    const std::optional<activations::Bounds>& bounds = activations::kTraits[kind].bounds;
    if (!bounds) return std::nullopt;
    return Clamp{splat(bounds->lower), splat(bounds->upper)};
  }

  // Calls `body(FixedActivation<kind>)`, which specializes the loops in `body` for each kind.
  template <int kKind = 0, class Body>
  FASTCNN_INLINE void visit(const Body& body) const {
    if constexpr (kKind + 1 < std::ssize(activations::kTraits)) {
      if (kind != kKind) return visit<kKind + 1>(body);
    }
    body(FixedActivation<kKind>{negative_slope});
  }
};

}  // namespace fastcnn::FASTCNN_ISA

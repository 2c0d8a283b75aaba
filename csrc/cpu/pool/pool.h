// Definitions shared by the pooling kernels. The source and destination are x and y in the forward
// pass, and grad_output and dx in the backward pass.
#pragma once

#include <limits>

#include "runtime/simd.h"

namespace fastcnn::FASTCNN_ISA::pooling {

constexpr int kNoArgmax = 255;

// The problem as `planes` images whose pixels have `pixel_size` floats. In NCHW, each channel is a
// plane. In channels-last, `pixel_size` is the channel count.
struct Shape {
  explicit Shape(const Options& options)
      : input_size(options.pair("input_size")),
        output(options.pair("output_size")),
        kernel(options.pair("kernel_size")),
        stride(options.pair("stride")),
        padding(options.pair("padding")),
        dilation(options.pair("dilation")),
        pixel_size(options.flag("channels_last") ? options.integer("channels") : 1),
        planes(options.integer("batch_size") * options.integer("channels") / pixel_size),
        divisor(options.flag("divisor") ? options.integer("divisor") : 0),
        is_max(options.text("kind") == "max"),
        relu(options.flag("relu")),
        count_include_pad(options.flag("count_include_pad")),
        backward(options.flag("backward")) {}

  Index get_input_numel() const { return planes * input_size.area() * pixel_size; }

  // The divisor of a window that does not overlap the padding.
  float get_full_divisor() const { return static_cast<float>(divisor ? divisor : kernel.area()); }

  Pair input_size, output, kernel, stride, padding, dilation;
  Index pixel_size, planes;
  Index divisor;  // divisor_override, or 0.
  bool is_max, relu, count_include_pad, backward;
};

struct Buffers {
  static Buffers from_tensors(const Tensors& tensors) {
    return {tensors.get<float>(PoolOperand::kSource), tensors.get<float>(PoolOperand::kDestination),
            tensors.get<std::uint8_t>(PoolOperand::kMask)};
  }

  const float* source;
  float* destination;
  std::uint8_t* mask;
};

// A window's running maximum and argmax. As in torch, the argmax is the last NaN if there is one,
// and otherwise the first maximum.
struct RunningMax {
  FASTCNN_INLINE void update(Vec candidate, int candidate_index) {
    const IntVec is_greater = (candidate > value) | (candidate != candidate);
    value = select(is_greater, candidate, value);
    index = select(is_greater, splat_int(candidate_index), index);
  }

  FASTCNN_INLINE void apply_relu() {
    index = select(value <= 0, splat_int(kNoArgmax), index);
    value = relu(value);
  }

  Vec value;
  IntVec index;
};

// The gradient of the window element with the given `index`.
FASTCNN_INLINE Vec select_gradient(int index, IntVec argmax, Vec gradient) {
  return select(argmax == index, gradient, Vec{});
}

// Calls `body(offset, count)` for vectors that cover [0, size). The last overlaps the previous one,
// which is cheaper than a partial store, so `body` must not read what it writes.
template <class Body>
FASTCNN_INLINE void for_each_overlapping_vector(Index size, const Body& body) {
  if (size < kLanes) return body(0, static_cast<int>(size));
  for (Index offset = 0; offset < size; offset += kLanes) {
    body(std::min(offset, size - kLanes), kLanes);
  }
}

}  // namespace fastcnn::FASTCNN_ISA::pooling

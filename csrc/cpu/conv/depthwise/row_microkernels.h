// Depthwise microkernels for a kernel of one row, as in a 1-D convolution.
#pragma once

#include "conv/depthwise/microkernels.h"

namespace fastcnn::FASTCNN_ISA::depthwise {

// Any kernel width and dilation at stride 1. Each row is first copied with its padding, because a
// long kernel reads it many times, and the tensor's pixel stride would cause cache set conflicts.
class RowMicrokernels final : public Microkernels {
 public:
  static bool is_supported(const Axis& rows, const Axis& columns) {
    return rows.kernel == 1 && rows.stride == 1 && rows.padding == 0 && columns.stride == 1 &&
           columns.padding <= get_reach(columns);
  }

  explicit RowMicrokernels(const Axis& columns) : columns_(columns) {}

  void forward(View x, const float* weights, const BiasClamp& epilogue, View y,
               Range rows) const override {
    correlate(x, {columns_.input, columns_.padding}, weights, kLanes, epilogue, y, rows);
  }

  void input_gradient(View grad, const float* weights, View dx, Range rows) const override {
    correlate(grad, {columns_.output, get_reach(columns_) - columns_.padding},
              weights + (columns_.kernel - 1) * kLanes, -kLanes, BiasClamp{}, dx, rows);
  }

  void weight_gradient(View x, View grad, Range rows, float* sums) const override {
    const RowShape x_shape{columns_.input, columns_.padding}, grad_shape{columns_.output, 0};
    const Scratch<float> values(x_shape.get_buffer_size()), factors(grad_shape.get_buffer_size());
    const Index tap_stride = columns_.dilation * kLanes;
    const EvenPartition taps(columns_.kernel, kAccumulatorCount);
    const EvenPartition chunks(columns_.output, kMaxTermCount);
    for (Index row = rows.begin; row < rows.end; ++row) {
      copy_row(x, row, x_shape, values.data());
      copy_row(grad, row, grad_shape, factors.data());
      for (Index i = 0; i < taps.count() * chunks.count(); ++i) {
        const Range tile = taps[i % taps.count()], chunk = chunks[i / taps.count()];
        with_constant<kAccumulatorCount>(tile.size(), [&](auto count) FASTCNN_INLINE_LAMBDA {
          Vec accumulators[count] = {};
          const float* const first = &values[tile.begin * tap_stride];
          for (Index at = chunk.begin * kLanes; at < chunk.end * kLanes; at += kLanes) {
            const Vec factor = load(&factors[at]);
            unroll<count>([&](int tap) FASTCNN_INLINE_LAMBDA {
              accumulators[tap] += factor * load(first + at + tap * tap_stride);
            });
          }
          unroll<count>([&](int tap) FASTCNN_INLINE_LAMBDA {
            float* const total = sums + (tile.begin + tap) * kLanes;
            store(total, load(total) + accumulators[tap]);
          });
        });
      }
    }
  }

 private:
  static constexpr int kAccumulatorCount = 8;  // Hides the latency of an FMA.
  static constexpr Index kMaxTermCount = 256;  // Of a float32 sum.

  struct RowShape {
    Index width, padding;

    // With the overrun of the last tile of outputs.
    Index get_buffer_size() const { return (width + 2 * padding + kAccumulatorCount) * kLanes; }
  };

  static Index get_reach(const Axis& axis) { return axis.dilation * (axis.kernel - 1); }

  static void copy_row(const View& view, Index row, RowShape shape, float* to) {
    const float* const from = view.row(row);
    float* const inside = std::fill_n(to, shape.padding * kLanes, 0.0f);
    for (Index i = 0; i < shape.width; ++i) {
      store(inside + i * kLanes, load(from + i * view.pixel_stride));
    }
    std::fill(inside + shape.width * kLanes, to + shape.get_buffer_size(), 0.0f);
  }

  void correlate(const View& source, RowShape shape, const float* weights, Index weight_stride,
                 BiasClamp epilogue, View result, Range rows) const {
    const Scratch<float> values(shape.get_buffer_size());
    const Index width = shape.width + 2 * shape.padding - get_reach(columns_);
    const Index tap_count = columns_.kernel, tap_stride = columns_.dilation * kLanes;
    for (Index row = rows.begin; row < rows.end; ++row) {
      copy_row(source, row, shape, values.data());
      for (Index column = 0; column < width; column += kAccumulatorCount) {
        Vec sums[kAccumulatorCount] = {};
        const float* from = &values[column * kLanes];
        for (Index tap = 0; tap < tap_count; ++tap, from += tap_stride) {
          const Vec weight = load(weights + tap * weight_stride);
          unroll<kAccumulatorCount>(
              [&](int i) FASTCNN_INLINE_LAMBDA { sums[i] += weight * load(from + i * kLanes); });
        }
        unroll<kAccumulatorCount>([&](int i) FASTCNN_INLINE_LAMBDA {
          if (column + i >= width) return;
          store(result.at(row, column + i), epilogue.clamp(sums[i] + epilogue.bias));
        });
      }
    }
  }

  Axis columns_;
};

}  // namespace fastcnn::FASTCNN_ISA::depthwise

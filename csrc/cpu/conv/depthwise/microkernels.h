// Depthwise forward, input-gradient and weight-gradient microkernels for one channel vector.
#pragma once

#include <vector>

#include "activation.h"
#include "conv/depthwise/layout_adapter.h"

namespace fastcnn::FASTCNN_ISA::depthwise {

// One spatial axis of the convolution, before pooling.
struct Axis {
  Index input, output, kernel, stride, padding, dilation;

  Index get_input_index(Index position, Index tap) const {
    return position * stride - padding + tap * dilation;
  }

  // The inputs that `outputs` read.
  Range get_input_range(Range outputs) const {
    return clamp_range(
        {get_input_index(outputs.begin, 0), get_input_index(outputs.end - 1, kernel - 1) + 1},
        input);
  }

  // The outputs that read `inputs`.
  Range get_output_range(Range inputs) const {
    const Index first = std::max<Index>(inputs.begin - get_input_index(0, kernel - 1), 0);
    return clamp_range({ceil_div(first, stride), ceil_div(inputs.end + padding, stride)}, output);
  }

  // The outputs for which `tap` is inside the input.
  Range get_valid_outputs(Index tap) const {
    const auto first_from = [&](Index i) {
      return ceil_div(std::max<Index>(i - get_input_index(0, tap), 0), stride);
    };
    return clamp_range({first_from(0), first_from(input)}, output);
  }

  static Range clamp_range(Range range, Index size) {
    const Index begin = std::clamp<Index>(range.begin, 0, size);
    return {begin, std::clamp(range.end, begin, size)};
  }
};

FASTCNN_INLINE bool is_in_range(Index i, Index size) {
  return static_cast<std::uint64_t>(i) < static_cast<std::uint64_t>(size);
}

// GCC would otherwise load the vector again for each multiplication that uses it.
FASTCNN_INLINE Vec load_once(const float* from) {
  Vec v = load(from);
#ifdef __x86_64__
  asm("" : "+v"(v));
#endif
  return v;
}

// The epilogue of a forward microkernel.
struct BiasClamp {
  Vec bias{};
  Clamp clamp;
};

// Weights and weight gradients have one vector per tap.
class Microkernels {
 public:
  virtual ~Microkernels() = default;
  virtual void forward(View x, const float* weights, const BiasClamp&, View y,
                       Range rows) const = 0;
  virtual void input_gradient(View grad, const float* weights, View dx, Range rows) const = 0;
  // Adds to `sums`. `rows` indexes `grad`.
  virtual void weight_gradient(View x, View grad, Range rows, float* sums) const = 0;
};

// A K×K kernel with stride S. Each microkernel iterates over a row with the weights in registers
// and loads each column once. The values of overlapping windows are shifted through registers.
template <int K, int S>
class SlidingWindowMicrokernels final : public Microkernels {
 public:
  SlidingWindowMicrokernels(const Axis& rows, const Axis& columns, Index channels)
      : rows_(rows),
        columns_(columns),
        zeros_(std::max(columns.input, columns.output) * std::max<Index>(channels, kLanes)) {}

  void forward(View x, const float* weights, const BiasClamp& shared_epilogue, View y,
               Range rows) const override {
    const Axis columns = columns_;
    const BiasClamp epilogue = shared_epilogue;
    Vec w[K * K];
    FASTCNN_UNROLL
    for (int i = 0; i < K * K; ++i) w[i] = load(weights + i * kLanes);
    for (Index row = rows.begin; row < rows.end; ++row) {
      const float* from[K];
      FASTCNN_UNROLL
      for (int r = 0; r < K; ++r)
        from[r] = get_row_or_zeros(x, rows_.get_input_index(row, r), rows_.input);
      float* to = y.row(row);
      Vec sums[kWindows];  // Index 0 is the latest window.
      FASTCNN_UNROLL
      for (Vec& sum : sums) sum = epilogue.bias;
      Index column = -columns.padding, offset = column * x.pixel_stride;
      for (Index output_column = 1 - kWindows; output_column < columns.output; ++output_column) {
        FASTCNN_UNROLL
        for (int s = 0; s < S; ++s, ++column, offset += x.pixel_stride) {
          if (!is_in_range(column, columns.input)) [[unlikely]]
            continue;
          FASTCNN_UNROLL
          for (int r = 0; r < K; ++r) {
            const Vec value = load_once(from[r] + offset);
            FASTCNN_UNROLL
            for (int tap = s; tap < K; tap += S) sums[tap / S] += value * w[r * K + tap];
          }
        }
        if (output_column >= 0) [[likely]] {
          store(to, epilogue.clamp(sums[kWindows - 1]));
          to += y.pixel_stride;
          x.prefetch<S * S>();
          y.prefetch();
        }
        shift_windows(sums, epilogue.bias);
      }
    }
  }

  void input_gradient(View grad, const float* weights, View dx, Range rows) const override {
    for (Index row = rows.begin; row < rows.end; ++row) {
      unroll<S>([&](auto phase) FASTCNN_INLINE_LAMBDA {
        if ((row + rows_.padding) % S == phase) input_gradient_row<phase>(grad, weights, dx, row);
      });
    }
  }

  void weight_gradient(View x, View grad, Range rows, float* sums) const override {
    constexpr int kRows = K * K + kWindows + 1 <= kRegisters ? K : 1;
    weight_gradient_rows<kRows, true>(x, grad, rows, 0, sums);
    for (int r = kRows; r < K; ++r) weight_gradient_rows<1, false>(x, grad, rows, r, sums);
  }

 private:
  static constexpr int kWindows = ceil_div(K, S);  // Windows per input column.

  static FASTCNN_INLINE void shift_windows(Vec (&windows)[kWindows], Vec newest) {
    FASTCNN_UNROLL
    for (int i = kWindows - 1; i > 0; --i) windows[i] = windows[i - 1];
    windows[0] = newest;
  }

  FASTCNN_INLINE const float* get_row_or_zeros(const View& view, Index row, Index height) const {
    return is_in_range(row, height) ? view.row(row) : zeros_.data();
  }

  // Only the kernel rows kPhase, kPhase + S, ... contribute to `row`.
  template <int kPhase>
  FASTCNN_INLINE void input_gradient_row(View& grad, const float* weights, View& dx,
                                         Index row) const {
    constexpr int kRows = ceil_div(K - kPhase, S);
    const Axis columns = columns_;
    const float* from[kRows];
    Vec w[kRows][K];
    FASTCNN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      from[r] = get_row_or_zeros(grad, (row + rows_.padding) / S - r, rows_.output);
      FASTCNN_UNROLL
      for (int tap = 0; tap < K; ++tap) {
        w[r][tap] = load(weights + ((kPhase + r * S) * K + tap) * kLanes);
      }
    }
    float* to = dx.row(row);
    const float* const end = to + columns.input * dx.pixel_stride;
    Vec sums[K] = {};  // One per input column of a window.
    Index column = -columns.padding, offset = 0;
    for (Index window = 0; to != end; ++window, offset += grad.pixel_stride) {
      if (window < columns.output) [[likely]] {
        FASTCNN_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const Vec value = load_once(from[r] + offset);
          FASTCNN_UNROLL
          for (int tap = 0; tap < K; ++tap) sums[tap] += value * w[r][tap];
        }
        if constexpr (kPhase == 0) grad.prefetch();
      }
      FASTCNN_UNROLL
      for (int s = 0; s < S; ++s, ++column) {
        if (!is_in_range(column, columns.input)) [[unlikely]]
          continue;
        store(to, sums[s]);
        to += dx.pixel_stride;
        dx.prefetch();
      }
      FASTCNN_UNROLL
      for (int tap = 0; tap < K; ++tap) sums[tap] = tap + S < K ? sums[tap + S] : Vec{};
    }
  }

  // Accumulates the gradients of kRows kernel rows, starting at `first`.
  template <int kRows, bool kPrefetch>
  void weight_gradient_rows(View x, View grad, Range rows, int first, float* totals) const {
    const Axis columns = columns_;
    // Exclude columns that the stride skips, because 0 * NaN would corrupt the gradient.
    const Index width = columns.get_input_range({0, columns.output}).end;
    Vec sums[kRows * K] = {};
    for (Index row = rows.begin; row < rows.end; ++row) {
      const float* from[kRows];
      FASTCNN_UNROLL
      for (int r = 0; r < kRows; ++r) {
        from[r] = get_row_or_zeros(x, rows_.get_input_index(row, first + r), rows_.input);
      }
      const float* next = grad.row(row);
      Vec windows[kWindows] = {};
      Index column = -columns.padding, offset = column * x.pixel_stride;
      for (Index window = 0; column < width; ++window, next += grad.pixel_stride) {
        shift_windows(windows, window < columns.output ? load(next) : Vec{});
        if constexpr (kPrefetch) {
          x.prefetch<S * S>();
          grad.prefetch();
        }
        FASTCNN_UNROLL
        for (int s = 0; s < S; ++s, ++column, offset += x.pixel_stride) {
          if (!is_in_range(column, width)) [[unlikely]]
            continue;
          FASTCNN_UNROLL
          for (int r = 0; r < kRows; ++r) {
            const Vec value = load_once(from[r] + offset);
            FASTCNN_UNROLL
            for (int tap = s; tap < K; tap += S) sums[r * K + tap] += value * windows[tap / S];
          }
        }
      }
    }
    totals += first * K * kLanes;
    FASTCNN_UNROLL
    for (int i = 0; i < kRows * K; ++i, totals += kLanes) store(totals, load(totals) + sums[i]);
  }

  Axis rows_, columns_;
  std::vector<float> zeros_;  // A padding row that is long enough for any view.
};

// Any kernel size, stride and dilation, using precomputed lists of each position's valid taps.
class GenericMicrokernels final : public Microkernels {
 public:
  GenericMicrokernels(const Axis& rows, const Axis& columns)
      : rows_(rows),
        columns_(columns),
        forward_taps_(rows.output, columns.output),
        backward_taps_(rows.input, columns.input) {
    build_tap_lists(rows, columns.kernel * kLanes, forward_taps_.rows, backward_taps_.rows);
    build_tap_lists(columns, kLanes, forward_taps_.columns, backward_taps_.columns);
  }

  void forward(View x, const float* weights, const BiasClamp& epilogue, View y,
               Range rows) const override {
    sum_taps(forward_taps_, x, weights, epilogue, y, rows);
  }

  void input_gradient(View grad, const float* weights, View dx, Range rows) const override {
    sum_taps(backward_taps_, grad, weights, BiasClamp{}, dx, rows);
  }

  void weight_gradient(View x, View grad, Range rows, float* sums) const override {
    const Index x_stride = columns_.stride * x.pixel_stride;
    for (Index r = 0; r < rows_.kernel; ++r) {
      const Range inside = rows_.get_valid_outputs(r);
      const Range valid_rows{std::max(rows.begin, inside.begin), std::min(rows.end, inside.end)};
      for (Index c = 0; c < columns_.kernel; ++c, sums += kLanes) {
        const Range columns = columns_.get_valid_outputs(c);
        Vec accumulators[kAccumulatorCount] = {};
        for (Index row = valid_rows.begin; row < valid_rows.end; ++row) {
          const float* value =
              x.at(rows_.get_input_index(row, r), columns_.get_input_index(columns.begin, c));
          const float* factor = grad.at(row, columns.begin);
          for (Index remaining = columns.size(); remaining > 0; remaining -= kAccumulatorCount) {
            FASTCNN_UNROLL
            for (int i = 0; i < kAccumulatorCount;
                 ++i, value += x_stride, factor += grad.pixel_stride) {
              if (i < remaining) accumulators[i] += load(value) * load(factor);
            }
          }
        }
        store(sums, load(sums) + ((accumulators[0] + accumulators[1]) +
                                  (accumulators[2] + accumulators[3])));
      }
    }
  }

 private:
  static constexpr int kAccumulatorCount = 4;  // Hides the latency of an FMA.

  struct TapEntry {
    Index position, weight;
  };
  using TapLists = std::vector<std::vector<TapEntry>>;  // One list per position on an axis.

  struct TapTable {
    TapTable(Index height, Index width) : rows(height), columns(width) {}
    TapLists rows, columns;
  };

  static void build_tap_lists(const Axis& axis, Index weight_stride, TapLists& sources,
                              TapLists& readers) {
    for (Index tap = 0; tap < axis.kernel; ++tap) {
      const Range inside = axis.get_valid_outputs(tap);
      for (Index i = inside.begin; i < inside.end; ++i) {
        sources[i].push_back({axis.get_input_index(i, tap), tap * weight_stride});
        readers[axis.get_input_index(i, tap)].push_back({i, tap * weight_stride});
      }
    }
  }

  static void sum_taps(const TapTable& grid, View from, const float* weights, BiasClamp epilogue,
                       View to, Range rows) {
    for (Index row = rows.begin; row < rows.end; ++row) {
      float* target = to.row(row);
      for (const std::vector<TapEntry>& column_taps : grid.columns) {
        Vec sum = epilogue.bias;
        for (const TapEntry& row_tap : grid.rows[row]) {
          const float *values = from.row(row_tap.position), *factors = weights + row_tap.weight;
          Vec part{};
          for (const TapEntry& tap : column_taps) {
            part += load(values + tap.position * from.pixel_stride) * load(factors + tap.weight);
          }
          sum += part;
        }
        store(target, epilogue.clamp(sum));
        target += to.pixel_stride;
        from.prefetch();
        to.prefetch();
      }
    }
  }

  Axis rows_, columns_;
  TapTable forward_taps_, backward_taps_;
};

}  // namespace fastcnn::FASTCNN_ISA::depthwise

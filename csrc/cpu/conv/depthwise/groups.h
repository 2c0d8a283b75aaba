// Runs small groups as depthwise convolutions, so that all lanes are used.
//
// If the group width is a power of two below kLanes, input channel c contributes to the output
// channels c ^ j for each j < width. So the convolution is a sum of `width` depthwise terms, and
// term j has its lanes permuted by XOR with j.
#pragma once

#include "conv/depthwise/microkernels.h"

namespace fastcnn::FASTCNN_ISA::depthwise {

constexpr int kMaxGroupWidth = kLanes / 2;

// Calls `body(swap)`, where `swap(v)` has lane `i ^ j` of `v` in lane i.
template <class Body>
FASTCNN_INLINE void with_swap(Index j, const Body& body) {
  unroll<kMaxGroupWidth>([&]<int J>(std::integral_constant<int, J>) FASTCNN_INLINE_LAMBDA {
    if (j != J) return;
    body([](Vec v) FASTCNN_INLINE_LAMBDA { return shuffle(v, v, [](int i) { return i ^ J; }); });
  });
}

// Packs the weights of each channel vector as `width` terms of one vector per tap. In term j, the
// lane of output channel f holds its weight for input channel `f ^ j`.
class GroupWeights {
 public:
  GroupWeights(Index channels, Index width, Index taps, bool channels_last)
      : tensor_{channels, {1, width * taps}, false},
        width_(width),
        taps_(taps),
        source_strides_(channels_last ? Strides{1, width} : Strides{taps, 1}) {}

  Index get_vector_size() const { return width_ * taps_ * kLanes; }
  Index size() const { return tensor_.get_vector_count() * get_vector_size(); }

  void pack(const float* weight, float* packed) const {
    const Scratch<float> source(get_packed_size(width_ * taps_));
    for (Index vector = 0; vector < tensor_.get_vector_count(); ++vector) {
      gather(weight, tensor_, {0, vector}, {0, 1}, source.data());
      regroup(source.data(), source_strides_, packed + vector * get_vector_size(), {taps_, 1});
    }
  }

  void unpack(const float* packed, Index vector_stride, float* weight) const {
    const Scratch<float> source(get_packed_size(width_ * taps_));
    for (Index vector = 0; vector < tensor_.get_vector_count(); ++vector) {
      regroup(packed + vector * vector_stride, {taps_, 1}, source.data(), source_strides_);
      scatter(weight, tensor_, {0, vector}, {0, 1}, source.data());
    }
  }

  // Moves one vector's weights from output-channel lanes to input-channel lanes, or back.
  void swap_lanes(float* packed) const {
    for (Index j = 1; j < width_; ++j) {
      float* term = packed + j * taps_ * kLanes;
      with_swap(j, [&](auto swap) {
        for (Index i = 0; i < taps_ * kLanes; i += kLanes) store(term + i, swap(load(term + i)));
      });
    }
  }

 private:
  struct Strides {
    Index channel, tap;
  };

  // Converts from indexing by a channel's index in its group to indexing by term, or back.
  void regroup(const float* from, Strides from_strides, float* to, Strides to_strides) const {
    for (int j = 0; j < width_; ++j) {
      const IntVec partner = (get_lane_indices() ^ j) & static_cast<int>(width_ - 1);
      for (Index tap = 0; tap < taps_; ++tap) {
        Vec v{};
        for (int i = 0; i < width_; ++i) {
          const Vec channel =
              load(from + (i * from_strides.channel + tap * from_strides.tap) * kLanes);
          v = select(partner == i, channel, v);
        }
        store(to + (j * to_strides.channel + tap * to_strides.tap) * kLanes, v);
      }
    }
  }

  TensorLayout tensor_;
  Index width_, taps_;
  Strides source_strides_;
};

// Per-thread microkernels for any supported group width. A weight is in the lane of the element
// that it multiplies, and its gradient is in the lane of its input channel.
class GroupMicrokernels {
 public:
  // `pixels` is the maximum pixel count of an input or output band.
  GroupMicrokernels(const Microkernels& microkernels, const Axis& columns, Index width, Index taps,
                    Index pixels)
      : microkernels_(microkernels),
        columns_(columns),
        width_(width),
        term_size_(taps * kLanes),
        band_size_(width > 1 ? pixels * kLanes : 0),
        bands_(2 * band_size_) {}

  void forward(const View& x, const float* weights, const BiasClamp& epilogue, const View& y,
               Range rows) const {
    if (width_ == 1) return microkernels_.forward(x, weights, epilogue, y, rows);
    sum_terms(epilogue, y, rows, columns_.output, [&](Index j, const View& term) {
      microkernels_.forward(x, weights + j * term_size_, BiasClamp{}, term, rows);
    });
  }

  void input_gradient(const View& grad, const float* weights, const View& dx, Range rows) const {
    if (width_ == 1) return microkernels_.input_gradient(grad, weights, dx, rows);
    sum_terms(BiasClamp{}, dx, rows, columns_.input, [&](Index j, const View& term) {
      microkernels_.input_gradient(grad, weights + j * term_size_, term, rows);
    });
  }

  void weight_gradient(const View& x, const View& grad, Range rows, float* sums) const {
    microkernels_.weight_gradient(x, grad, rows, sums);
    const View swapped = View::make_packed(bands_.data(), rows.begin, columns_.output);
    const Index columns = columns_.output;
    for (Index j = 1; j < width_; ++j) {
      with_swap(j, [=](auto swap) {
        for (Index row = rows.begin; row < rows.end; ++row) {
          const float* const from = grad.row(row);
          float* const to = swapped.row(row);
          for (Index i = 0; i < columns; ++i)
            store(to + i * kLanes, swap(load(from + i * grad.pixel_stride)));
        }
      });
      microkernels_.weight_gradient(x, swapped, rows, sums + j * term_size_);
    }
  }

 private:
  template <class Microkernel>
  void sum_terms(BiasClamp epilogue, View result, Range rows, Index columns,
                 const Microkernel& microkernel) const {
    float *const total = bands_.data(), *const term = total + band_size_;
    float* const to = result.row(rows.begin);
    const Index pixels = rows.size() * columns;
    microkernel(0, View::make_packed(total, rows.begin, columns));
    for (Index j = 1; j < width_; ++j) {
      microkernel(j, View::make_packed(term, rows.begin, columns));
      const bool last = j + 1 == width_;
      with_swap(j, [&](auto swap) FASTCNN_INLINE_LAMBDA {
        for (Index i = 0; i < pixels; ++i) {
          const Vec sum = load(total + i * kLanes) + swap(load(term + i * kLanes));
          if (last) {
            store(to + i * result.pixel_stride, epilogue.clamp(sum + epilogue.bias));
            result.prefetch();
          } else {
            store(total + i * kLanes, sum);
          }
        }
      });
    }
  }

  const Microkernels& microkernels_;
  Axis columns_;
  Index width_, term_size_, band_size_;
  Scratch<float> bands_;
};

}  // namespace fastcnn::FASTCNN_ISA::depthwise

// Reads convolution weights in either memory format, with one channel axis in the SIMD lanes.
#pragma once

#include "conv/conv_shape.h"
#include "gemm/driver.h"

namespace fastcnn::FASTCNN_ISA::nhwc {

// Calls `body(i, vector)` for each i < length, where lane j is `from[j * lane_stride + i]`.
template <class Body>
FASTCNN_INLINE void for_each_transposed(const float* from, Index lane_stride, int lanes,
                                        Index length, const Body& body) {
  for (Index start = 0; start < length; start += kLanes) {
    const int count = std::min<Index>(kLanes, length - start);
    Vec vectors[kLanes];
    const float* lane = from + start;
    FASTCNN_UNROLL
    for (int j = 0; j < kLanes; ++j, lane = make_opaque(lane + lane_stride)) {
      vectors[j] = j < lanes ? load(lane, count) : Vec{};
    }
    transpose(vectors);
    FASTCNN_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if (i < count) body(start + i, vectors[i]);
    }
  }
}

// Up to kLanes input channels of one filter's gradient.
struct KernelGradientTarget {
  Index filter;
  Range channels;
  float* dweight;
  bool accumulates;
};

// `vectors` has one vector of input channels per tap. `scratch` must hold `taps + 1` vectors.
FASTCNN_INLINE void store_taps(const ConvShape& shape, const Vec* vectors, Index taps,
                               KernelGradientTarget target, Vec* scratch) {
  const auto store_vector =
      [accumulates = target.accumulates](float* to, Vec v, int count)
          FASTCNN_INLINE_LAMBDA { store(to, accumulates ? v + load(to, count) : v, count); };
  const Index channels = shape.in_channels, first = target.channels.begin;
  const int count = target.channels.size();
  float* const kernels = target.dweight + target.filter * channels * taps;
  if (shape.weight_channels_last) {
    for (Index tap = 0; tap < taps; ++tap)
      store_vector(kernels + tap * channels + first, vectors[tap], count);
    return;
  }
  // Iterate from the last taps to the first, so that each store's overrun is overwritten later.
  float* const by_channel = reinterpret_cast<float*>(scratch);
  for (Index tap = (taps - 1) / kLanes * kLanes; tap >= 0; tap -= kLanes) {
    for_each_transposed(reinterpret_cast<const float*>(vectors + tap), kLanes,
                        std::min<Index>(kLanes, taps - tap), kLanes,
                        [&](Index channel, Vec v)
                            FASTCNN_INLINE_LAMBDA { store(by_channel + channel * taps + tap, v); });
  }
  for_each_vector(count * taps, [&](Index i, int lanes) FASTCNN_INLINE_LAMBDA {
    store_vector(kernels + first * taps + i, load(by_channel + i), lanes);
  });
}

// The weights as the B operand of a GEMM. In the forward pass, K indexes input channels and N
// output channels. The input gradient swaps them. Both indices are relative to one group.
class Weights {
 public:
  Weights(const ConvShape& shape, const float* data, bool transposed)
      : data_(data),
        taps_(shape.kernel_size.area()),
        channels_(shape.in_channels / shape.groups),
        filters_(shape.get_group_out_channels()),
        channels_last_(shape.weight_channels_last || taps_ == 1),
        transposed_(transposed) {}

  // What the algorithm's `prepare` wrote, or null.
  float* prepared() const { return prepared_; }

  Weights with_prepared(float* prepared) const {
    Weights weights = *this;
    weights.prepared_ = prepared;
    return weights;
  }

  Weights skip_prepared(Index count) const {
    return with_prepared(prepared_ ? prepared_ + count : nullptr);
  }

  Weights select_group(Index group) const {
    Weights weights = *this;
    weights.data_ += group * filters_ * channels_ * taps_;
    return weights;
  }

  // The vector of tap t and index k is stored at `data + taps[t] + k * k_stride`.
  struct Target {
    float* data;
    const Index* taps;
    Index k_stride;
  };

  // `n_range` has at most kLanes indices. The remaining lanes are zeros.
  void copy(Range n_range, Range k_range, Target to) const;

  MemoryRegion get_memory_region(Range n_range, Range k_range) const;

 private:
  const float* at(Index filter, Index channel) const {
    return data_ + filter * channels_ * taps_ + channel * (channels_last_ ? 1 : taps_);
  }

  const float* data_;
  float* prepared_ = nullptr;
  Index taps_, channels_, filters_;
  bool channels_last_, transposed_;
};

}  // namespace fastcnn::FASTCNN_ISA::nhwc

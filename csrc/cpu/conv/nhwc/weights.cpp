#include "conv/nhwc/weights.h"

namespace fastcnn::FASTCNN_ISA::nhwc {

void Weights::copy(Range n_range, Range k_range, Target to) const {
  const int lanes = n_range.size();
  const Index taps = taps_, channels = channels_, filter_stride = channels * taps;
  const float* const from =
      transposed_ ? at(k_range.begin, n_range.begin) : at(n_range.begin, k_range.begin);
  const auto store_vector = [to](Index k, Index tap, Vec v) FASTCNN_INLINE_LAMBDA {
    store(to.data + to.taps[tap] + k * to.k_stride, v);
  };
  if (transposed_ && channels_last_) {
    for (Index k = 0; k < k_range.size(); ++k) {
      for (Index tap = 0; tap < taps; ++tap) {
        store_vector(k, tap, load(from + k * filter_stride + tap * channels, lanes));
      }
    }
  } else if (transposed_) {
    for (Index k = 0; k < k_range.size(); ++k) {
      for_each_transposed(from + k * filter_stride, taps, lanes, taps,
                          [&](Index tap, Vec v) FASTCNN_INLINE_LAMBDA { store_vector(k, tap, v); });
    }
  } else if (channels_last_) {
    for (Index tap = 0; tap < taps; ++tap) {
      float* const first = to.data + to.taps[tap];
      for_each_transposed(from + tap * channels, filter_stride, lanes, k_range.size(),
                          [&](Index k, Vec v)
                              FASTCNN_INLINE_LAMBDA { store(first + k * to.k_stride, v); });
    }
  } else {
    Index k = 0, tap = 0;
    for_each_transposed(from, filter_stride, lanes, k_range.size() * taps,
                        [&](Index, Vec v) FASTCNN_INLINE_LAMBDA {
                          store_vector(k, tap, v);
                          if (++tap == taps) tap = 0, ++k;
                        });
  }
}

MemoryRegion Weights::get_memory_region(Range n_range, Range k_range) const {
  const Range filters = transposed_ ? k_range : n_range, channels = transposed_ ? n_range : k_range;
  const float* const first = at(filters.begin, channels.begin);
  if (channels_last_) return {first, channels.size(), filters.size() * taps_, channels_};
  return {first, channels.size() * taps_, filters.size(), channels_ * taps_};
}

}  // namespace fastcnn::FASTCNN_ISA::nhwc
